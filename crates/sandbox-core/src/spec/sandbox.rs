//! A sandbox's spec, with its defaults and its validation.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    Container, DiskIo, EnvSource, NetworkMode, NetworkSpec, Port, Projection, RestartPolicy,
    SandboxSecurityContext, Volume, VolumeSource, check_bandwidth,
    container::{MAX_PORTS, PodContext},
    volume::check_volume,
};
use crate::{
    Name, Quantity, Result, Timestamp,
    launch::DataKind,
    text::is_default,
    validation::{
        at_most, check_each, check_variables, dns_label, host_name, object_name, require, unique,
        user_id, within,
    },
};

const GRACE_SECONDS: u64 = 30;
const SHM_BYTES: u64 = 64 << 20;
const MAX_CONTAINERS: usize = 32;
const MAX_VOLUMES: usize = 64;
const MAX_RULES: usize = 256;
const MAX_ALIASES: usize = 256;
const MAX_GROUPS: usize = 64;

/// The spec of a sandbox: its desired state.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct SandboxSpec {
    /// Run one after another before `containers`. Sidecars among them go on running.
    pub init_containers: Vec<Container>,
    /// The containers. There is at least one.
    #[serde_with(skip_apply)]
    pub containers: Vec<Container>,
    /// The volumes that containers can mount.
    pub volumes: Vec<Volume>,
    /// Whether a container that ends is started again.
    #[serde_with(skip_apply)]
    pub restart_policy: RestartPolicy,
    /// How long containers get between the stop signal and SIGKILL. The default is 30.
    pub termination_grace_period_seconds: Option<u64>,
    /// The host name inside. The default is the sandbox's name.
    pub hostname: String,
    /// More lines for `/etc/hosts`.
    pub host_aliases: Vec<HostAlias>,
    /// The default user and groups of the sandbox's containers.
    pub security_context: SandboxSecurityContext,
    /// The sandbox's network mode and egress rules.
    pub network: NetworkSpec,
    /// The size of the `/dev/shm` that its containers share. The default is 64Mi.
    pub shm_size: Option<Quantity>,
    /// How fast the sandbox may read and write its disks.
    pub disk_io: DiskIo,
    /// Delete the sandbox as soon as it has ended.
    pub auto_remove: bool,
    /// Fail the sandbox this long after its creation.
    pub active_deadline_seconds: Option<u64>,
    /// Report a stall after this long with no progress towards being ready. Nothing is stopped.
    pub progress_deadline_seconds: Option<u64>,
    /// End the sandbox at this time.
    pub shutdown_time: Option<Timestamp>,
    /// Whether the sandbox is stopped, deleted or paused at `shutdown_time`.
    pub shutdown_policy: ShutdownPolicy,
    /// Hibernate the sandbox when it has been idle this long. Any use wakes it. 0 is never, not even
    /// when memory is short. The default is the machine's.
    pub hibernate_after_idle_seconds: Option<u64>,
    /// Expand `$(VAR)` and `$$` in commands, arguments and variables, as Kubernetes does.
    pub expand_variables: bool,
    /// Variables for the commands that are started in it from now on.
    pub command_env: BTreeMap<String, String>,
    /// A snapshot, as `NAME` or `NAMESPACE/NAME`. A container starts from the files that the
    /// snapshot has for its name and image.
    pub snapshot_name: Name,
    /// The runtime class that runs the sandbox. The default is the machine's.
    pub runtime_class_name: String,
}

impl SandboxSpec {
    /// A sandbox of one container.
    pub fn new(container: Container) -> Self {
        Self { containers: vec![container], ..Self::default() }
    }

    /// Init containers, then the others.
    pub fn all_containers(&self) -> impl Iterator<Item = &Container> {
        self.init_containers.iter().chain(&self.containers)
    }

    pub(crate) fn all_containers_mut(&mut self) -> impl Iterator<Item = &mut Container> {
        self.init_containers.iter_mut().chain(&mut self.containers)
    }

    /// Each container with the path of its field, such as `spec.containers[0]`.
    pub fn containers_by_path(&self) -> impl Iterator<Item = (String, &Container)> {
        let lists = [("initContainers", &self.init_containers), ("containers", &self.containers)];
        lists.into_iter().flat_map(|(list, all)| {
            all.iter().enumerate().map(move |(index, each)| (format!("spec.{list}[{index}]"), each))
        })
    }

    /// The ports that are published on the host.
    pub fn published_ports(&self) -> impl Iterator<Item = &Port> {
        self.all_containers().flat_map(|each| &each.ports).filter(|port| port.host_port.is_some())
    }

    /// Why the sandbox cannot hibernate unnoticed, if it cannot.
    pub fn obstacle_to_idling(&self) -> Option<&'static str> {
        if self.lasting_containers().count() > 1 {
            Some("a sandbox with several containers cannot hibernate")
        } else if self.published_ports().next().is_some() {
            Some("a connection to a host port cannot wake a sandbox; use port-forward instead")
        } else {
            None
        }
    }

    /// The ConfigMaps and Secrets that reach any container, as variables or files.
    pub fn references(&self) -> impl Iterator<Item = (DataKind, &str)> {
        let mut all = Vec::<(_, &String)>::new();
        for container in self.all_containers() {
            for source in &container.env_from {
                all.extend(
                    source.config_map_ref.as_ref().map(|it| (DataKind::ConfigMap, &it.name)),
                );
                all.extend(source.secret_ref.as_ref().map(|it| (DataKind::Secret, &it.name)));
            }
            all.extend(container.env.iter().filter_map(|each| match each.value_from.as_ref()? {
                EnvSource::ConfigMapKeyRef(key) => Some((DataKind::ConfigMap, &key.name)),
                EnvSource::SecretKeyRef(key) => Some((DataKind::Secret, &key.name)),
                _ => None,
            }));
        }
        for volume in &self.volumes {
            match &volume.source {
                VolumeSource::ConfigMap(keys) => all.push((DataKind::ConfigMap, &keys.name)),
                VolumeSource::Secret(keys) => all.push((DataKind::Secret, &keys.name)),
                VolumeSource::Projected(projected) => {
                    all.extend(projected.sources.iter().filter_map(|source| match source {
                        Projection::ConfigMap(keys) => Some((DataKind::ConfigMap, &keys.name)),
                        Projection::Secret(keys) => Some((DataKind::Secret, &keys.name)),
                        _ => None,
                    }));
                }
                _ => {}
            }
        }
        all.into_iter().map(|(kind, name)| (kind, name.as_str()))
    }

    /// Whether a Secret reaches any container, as a variable or a file.
    pub fn uses_secrets(&self) -> bool {
        self.references().any(|(kind, _)| kind == DataKind::Secret)
    }

    /// The container at a position of [`SandboxSpec::all_containers`].
    ///
    /// # Panics
    /// If there are not that many.
    pub fn container(&self, index: usize) -> &Container {
        match index.checked_sub(self.init_containers.len()) {
            Some(index) => &self.containers[index],
            None => &self.init_containers[index],
        }
    }

    /// Spells out the defaults, so that specs which mean the same are equal.
    pub fn fill_defaults(&mut self) {
        self.termination_grace_period_seconds.get_or_insert(GRACE_SECONDS);
        if let [only] = &mut self.containers[..]
            && only.name.is_empty()
        {
            only.name = "main".to_owned();
        }
        self.all_containers_mut().for_each(Container::fill_defaults);
        self.network.fill_proxy_defaults();
    }

    /// How long containers get between the request to stop and SIGKILL.
    pub(crate) fn grace_period(&self) -> Duration {
        Duration::from_secs(self.termination_grace_period_seconds.unwrap_or(GRACE_SECONDS))
    }

    /// The size of `/dev/shm`.
    pub fn shm_bytes(&self) -> u64 {
        self.shm_size.as_ref().map_or(SHM_BYTES, |size| size.units())
    }

    /// Checks a spec whose defaults are filled. An error starts with the field's path, such as
    /// `spec.containers[0].image`.
    pub fn validate(&self) -> Result<()> {
        require(!self.containers.is_empty(), "spec.containers", "there has to be at least one")?;
        at_most("spec.containers", self.all_containers().count(), MAX_CONTAINERS)?;
        at_most("spec.volumes", self.volumes.len(), MAX_VOLUMES)?;
        let names = Vec::from_iter(self.all_containers().map(|each| each.name.as_str()));
        unique("spec.containers", "name", names.iter().copied())?;
        unique("spec.volumes", "name", self.volumes.iter().map(|each| each.name.as_str()))?;
        let has_network = self.network.mode != NetworkMode::None;
        let pod = PodContext { containers: &names, volumes: &self.volumes, has_network };
        check_each("spec.initContainers", &self.init_containers, |each| each.validate(&pod, true))?;
        check_each("spec.containers", &self.containers, |each| each.validate(&pod, false))?;
        check_each("spec.volumes", &self.volumes, |each| check_volume(&names, each))?;
        within("spec", self.check_names())?;
        within("spec", self.check_network())?;
        within("spec.securityContext", self.check_users())?;
        self.disk_io.validate("spec.diskIo")?;
        if let Some(size) = &self.shm_size {
            require(size.units() >= 4096, "spec.shmSize", format_args!("{size} is below 4Ki"))?;
        }
        if let (Some(1..), Some(why)) =
            (self.hibernate_after_idle_seconds, self.obstacle_to_idling())
        {
            require(false, "spec.hibernateAfterIdleSeconds", why)?;
        }
        let rule = "has to be above 0";
        require(self.active_deadline_seconds != Some(0), "spec.activeDeadlineSeconds", rule)?;
        require(self.progress_deadline_seconds != Some(0), "spec.progressDeadlineSeconds", rule)
    }

    fn check_names(&self) -> Result<()> {
        if !self.hostname.is_empty() {
            host_name("hostname", &self.hostname, 63)?;
        }
        if !self.runtime_class_name.is_empty() {
            host_name("runtimeClassName", &self.runtime_class_name, 253)?;
        }
        if !self.snapshot_name.is_empty() {
            let (namespace, name) =
                self.snapshot_name.split_once('/').unwrap_or(("", &self.snapshot_name));
            if !namespace.is_empty() {
                dns_label("snapshotName", namespace)?;
            }
            object_name("snapshotName", name)?;
        }
        check_variables("commandEnv", &self.command_env)?;
        at_most("hostAliases", self.host_aliases.len(), MAX_ALIASES)?;
        check_each("hostAliases", &self.host_aliases, |alias| {
            alias.hostnames.iter().try_for_each(|name| host_name("hostnames", name, 253))
        })
    }

    fn check_network(&self) -> Result<()> {
        let network = &self.network;
        let rules = network.allow.len() + network.deny.len() + network.except.len();
        at_most("network", rules, MAX_RULES)?;
        check_bandwidth("network.ingressBandwidth", network.ingress_bandwidth.as_ref())?;
        check_bandwidth("network.egressBandwidth", network.egress_bandwidth.as_ref())?;
        within("network", network.check_proxy_rules())?;
        let published: Vec<_> = self.published_ports().collect();
        at_most("containers[*].ports", published.len(), MAX_PORTS)?;
        let needs_none = published.is_empty() && network.allow.is_empty() && !network.needs_proxy();
        let rule =
            "a sandbox with no network can neither publish ports nor be allowed a destination";
        require(network.mode != NetworkMode::None || needs_none, "network.mode", rule)?;
        for (index, port) in published.iter().enumerate() {
            let Some(number) = port.host_port.filter(|number| *number != 0) else { continue };
            let clashes = published[..index].iter().any(|other| {
                let same_address = (port.host_ip.zip(other.host_ip))
                    .is_none_or(|(a, b)| a == b || a.is_unspecified() || b.is_unspecified());
                other.host_port == port.host_port && other.protocol == port.protocol && same_address
            });
            let problem = format_args!("host port {number}/{} is given twice", port.protocol);
            require(!clashes, "containers[*].ports", problem)?;
        }
        Ok(())
    }

    fn check_users(&self) -> Result<()> {
        let context = &self.security_context;
        user_id("runAsUser", context.run_as_user)?;
        user_id("runAsGroup", context.run_as_group)?;
        user_id("fsGroup", context.fs_group)?;
        at_most("supplementalGroups", context.supplemental_groups.len(), MAX_GROUPS)?;
        (context.supplemental_groups.iter())
            .try_for_each(|group| user_id("supplementalGroups", Some(*group)))
    }
}

/// Names for an address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, derive_new::new)]
#[non_exhaustive]
pub struct HostAlias {
    /// The address.
    pub ip: IpAddr,
    /// The address's names.
    #[serde(default)]
    pub hostnames: Vec<String>,
}

/// Whether a sandbox is stopped, deleted or paused at its shutdown time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ShutdownPolicy {
    /// The sandbox ends, and its record stays, with the reason `SandboxExpired`.
    #[default]
    Retain,
    /// The sandbox is deleted.
    Delete,
    /// The sandbox is paused, and its shutdown time is cleared.
    Pause,
    /// Like `Pause`, and the sandbox then hibernates. If it cannot, it stays paused and shows why.
    Hibernate,
}
