//! Requests to update a sandbox, and to clone one.

use std::{collections::BTreeMap, time::Duration};

use cubelet_sandbox_core::{
    Error, ErrorKind, Metadata, Quantity, Result, Timestamp,
    object::ObjectKey,
    spec::{Container, Destination, SandboxSpec, ShutdownPolicy},
};

use crate::request::CreateRequest;

/// The default timeout for a clone with a readiness or startup probe to be ready.
const READY_TIMEOUT: Duration = Duration::from_secs(60);

/// What to change in a sandbox. What is left out stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Changes {
    /// The container that `image`, `memory` and `cpu` are for. Empty for the first.
    pub container: String,
    /// A new image, which restarts that container on fresh files.
    pub image: Option<String>,
    /// A new memory limit. A higher request is lowered to it.
    pub memory: Option<Quantity>,
    /// A new CPU limit. A higher request is lowered to it.
    pub cpu: Option<Quantity>,
    /// Labels to set.
    pub labels: BTreeMap<String, String>,
    /// The keys of labels to remove.
    pub remove_labels: Vec<String>,
    /// Annotations to set.
    pub annotations: BTreeMap<String, String>,
    /// The keys of annotations to remove.
    pub remove_annotations: Vec<String>,
    /// Variables to set for the commands that are started from now on.
    pub command_env: BTreeMap<String, String>,
    /// Replaces the destinations that the sandbox may reach.
    pub allow: Option<Vec<Destination>>,
    /// Replaces the destinations that the sandbox may not reach.
    pub deny: Option<Vec<Destination>>,
    /// A new shutdown time.
    pub shutdown_time: Option<Timestamp>,
    /// Removes the shutdown time.
    pub clear_shutdown_time: bool,
    /// What happens to the sandbox at its shutdown time.
    pub shutdown_policy: Option<ShutdownPolicy>,
    /// A new [`SandboxSpec::hibernate_after_idle_seconds`].
    pub hibernate_after_idle_seconds: Option<u64>,
}

impl Changes {
    /// Makes the changes in a sandbox's metadata and spec.
    pub fn apply(self, metadata: &mut Metadata, spec: &mut SandboxSpec) -> Result<()> {
        if self.clear_shutdown_time && self.shutdown_time.is_some() {
            return Err(Error::invalid("give shutdown_time or clear_shutdown_time, not both"));
        }
        let container = find_container(spec, &self.container)?;
        if let Some(image) = self.image {
            container.image = image.into();
        }
        let (limits, requests) =
            (&mut container.resources.limits, &mut container.resources.requests);
        set_limit(self.memory, &mut limits.memory, &mut requests.memory);
        set_limit(self.cpu, &mut limits.cpu, &mut requests.cpu);
        metadata.labels.retain(|key, _| !self.remove_labels.contains(key));
        metadata.labels.extend(self.labels);
        metadata.annotations.retain(|key, _| !self.remove_annotations.contains(key));
        metadata.annotations.extend(self.annotations);
        spec.command_env.extend(self.command_env);
        if let Some(allow) = self.allow {
            spec.network.allow = allow;
        }
        if let Some(deny) = self.deny {
            spec.network.deny = deny;
        }
        spec.shutdown_time =
            self.shutdown_time.or(spec.shutdown_time).filter(|_| !self.clear_shutdown_time);
        spec.shutdown_policy = self.shutdown_policy.unwrap_or(spec.shutdown_policy);
        spec.hibernate_after_idle_seconds =
            self.hibernate_after_idle_seconds.or(spec.hibernate_after_idle_seconds);
        Ok(())
    }
}

fn set_limit(new: Option<Quantity>, limit: &mut Option<Quantity>, request: &mut Option<Quantity>) {
    let Some(new) = new else { return };
    if request.as_ref().is_some_and(|request| request.millis() > new.millis()) {
        *request = Some(new.clone());
    }
    *limit = Some(new);
}

fn find_container<'a>(spec: &'a mut SandboxSpec, name: &str) -> Result<&'a mut Container> {
    let known = spec.all_containers().map(|each| each.name.as_str()).collect::<Vec<_>>().join(", ");
    let mut containers = spec.containers.iter_mut().chain(&mut spec.init_containers);
    containers.find(|each| name.is_empty() || each.name == name).ok_or_else(|| {
        Error::new(
            ErrorKind::NotFound,
            format_args!("it has no container {name:.64}, only {known}"),
        )
    })
}

/// Asks for a sandbox of a snapshot or a template.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CloneRequest {
    /// The snapshot or template. The clone is made in its namespace.
    pub source: ObjectKey,
    /// The clone's name. Generated if empty.
    pub name: String,
    /// Labels to add to the source's.
    pub labels: BTreeMap<String, String>,
    /// Annotations to add to the source's.
    pub annotations: BTreeMap<String, String>,
    /// Replaces the first container's program and arguments.
    pub command: Vec<String>,
    /// Answer only once the clone is ready, and fail after this timeout. Zero does not wait. By
    /// default a clone with a readiness or startup probe gets a minute; others are not waited for.
    pub ready_within: Option<Duration>,
}

impl CloneRequest {
    /// A clone that is like its source.
    pub fn new(source: ObjectKey) -> Self {
        let (labels, annotations) = Default::default();
        let (name, command, ready_within) = Default::default();
        Self { source, name, labels, annotations, command, ready_within }
    }

    /// Puts this request's settings on top of the request that its source gives.
    pub fn adapt(self, mut request: CreateRequest) -> CreateRequest {
        request.metadata.name = self.name.into();
        request.metadata.labels.extend(self.labels);
        request.metadata.annotations.extend(self.annotations);
        let spec = &mut request.spec;
        if let Some(first) = spec.containers.first_mut().filter(|_| !self.command.is_empty()) {
            let literal = |word: String| match spec.expand_variables {
                true => word.replace('$', "$$"),
                false => word,
            };
            first.command = self.command.into_iter().map(literal).collect();
            (first.args, first.stay_up) = (Vec::new(), false);
        }
        let is_probed = (spec.all_containers())
            .any(|each| each.readiness_probe.is_some() || each.startup_probe.is_some());
        request.ready_within =
            self.ready_within.or(is_probed.then_some(READY_TIMEOUT)).filter(|time| !time.is_zero());
        request
    }
}
