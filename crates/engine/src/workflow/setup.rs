//! Sets up and tears down a sandbox's volumes, cgroup, namespaces, user IDs and network.

use std::sync::Arc;

use cubelet_sandbox_core::{
    Error, Result, Sandbox,
    adapter::{Attachment, Image, Limits, NetworkRequest, SandboxConfig},
    launch::{self, IdMap},
    machine::Outcome,
    spec::{NetworkMode, SandboxSpec},
};

use super::Workflows;
use crate::{
    Step, blocking,
    layout::{make_private_dir, write_file},
    stopped,
};

impl Workflows {
    /// `is_new` says that no container has files yet.
    pub(super) async fn prepare(&self, sandbox: &Arc<Sandbox>, is_new: bool) -> Result<Outcome> {
        self.pod_resources(sandbox)?;
        let _turn = self.context.permits.acquire().await.map_err(|_| stopped())?;
        self.state.lock().first_rootfs.clear();
        let files = async {
            self.timer.step(Step::Volumes, self.make_disk_volumes(sandbox)).await?;
            if is_new {
                self.make_rootfs_ahead(sandbox).await;
            }
            Ok(())
        };
        // Neither half is dropped when the other fails: an undo must not race with what it undoes.
        let (volumes, attachment) = tokio::join!(files, self.create_isolation(sandbox));
        let attachment = volumes.and(attachment)?;
        self.timer.step(Step::Volumes, self.fill_memory_volumes(sandbox)).await?;
        self.write_etc_files(sandbox, attachment.as_ref()).await?;
        Ok(Outcome::Prepared(attachment))
    }

    async fn create_isolation(&self, sandbox: &Sandbox) -> Result<Option<Attachment>> {
        let (class, spec) = (self.class()?, &sandbox.spec);
        let asked = spec.all_containers().filter_map(|each| each.resources.limits.pids.as_ref());
        let mut limits = Limits::default();
        limits.pids =
            Some(self.context.settings.pids_limit.max(asked.map(|pids| pids.units()).sum()));
        limits.cpu_request_millis = Some(spec.request().0).filter(|millis| *millis > 0);
        self.timer.step(Step::Cgroup, class.runtime.create_cgroup(self.id, &limits)).await?;

        let mut config = SandboxConfig::from_sandbox(sandbox);
        config.class.clone_from(&class.name);
        config.high_ids = self.high_ids(spec);
        config.disk_io = config.disk_io.or(&self.context.settings.disk_io);
        let namespace =
            self.timer.step(Step::Sandbox, class.runtime.create_sandbox(&config)).await?;
        if spec.network.mode == NetworkMode::None {
            return Ok(None);
        }
        let mut request = NetworkRequest::from_spec(spec);
        (request.ingress_bandwidth, request.egress_bandwidth) = sandbox.bandwidth()?;
        request.pod = self.pod_resources(sandbox)?.map(|resources| resources.pod.clone());
        let attach = self.context.adapters.network.attach(self.id, &namespace, &request);
        self.timer.step(Step::Network, attach).await.map(Some)
    }

    /// Writes `/etc/hostname`, `/etc/hosts` and `/etc/resolv.conf`.
    pub(super) async fn write_etc_files(
        &self,
        sandbox: &Sandbox,
        attachment: Option<&Attachment>,
    ) -> Result<()> {
        let resolver = attachment.map(|attachment| launch::resolver_file(&attachment.resolver));
        let resources = self.pod_resources(sandbox)?.unwrap_or_default();
        let ip = attachment.map(|attachment| attachment.ip);
        let files = [
            ("hostname", launch::hostname(sandbox) + "\n"),
            ("hosts", launch::hosts_file(sandbox, ip, &resources.domain)),
            ("resolv.conf", resolver.unwrap_or_default()),
        ];
        let (place, _allowance) =
            (self.disks.single_files().await?, self.context.storage.allow_start(self.id));
        blocking(move || {
            let directory = place.local();
            make_private_dir(&directory)?;
            (files.iter()).try_for_each(|(name, text)| {
                write_file(&directory.join(name), text.as_bytes(), 0o644)
            })
        })
        .await
    }

    pub(super) async fn kill_processes(&self, sandbox: &Sandbox) -> Result<Outcome> {
        let class = self.class()?;
        self.timer.step(Step::Kill, class.runtime.stop_sandbox(self.id)).await?;
        self.state.lock().uses_volumes = false;
        self.timer.step(Step::Detach, self.context.adapters.network.detach(self.id)).await?;
        self.inspect(sandbox).await.map(Outcome::Killed)
    }

    pub(super) async fn release_images(&self) -> Result<()> {
        self.state.lock().attached = None;
        self.timer.step(Step::ReleaseImages, self.class()?.images.release_images(self.id)).await
    }

    pub(super) async fn remove_link_and_cgroup(&self) -> Result<()> {
        let class = self.class()?;
        let (link, cgroup) = tokio::join!(
            self.timer.step(Step::RemoveLink, self.context.adapters.network.tear_down(self.id)),
            self.timer.step(Step::RemoveCgroup, class.runtime.remove_cgroup(self.id)),
        );
        link.and(cgroup)
    }

    pub(super) async fn remove_files(&self) -> Result<()> {
        let (class, logs) = (self.class()?, self.layout.logs.clone());
        let remove = async {
            class.runtime.remove_sandbox(self.id).await?;
            // A removal that is stuck must not hold up the other.
            let remove_logs = blocking(move || cubelet_tree::remove(&logs));
            let (files, logs) = tokio::join!(self.disks.remove_files(), remove_logs);
            files.and(logs)
        };
        self.timer.step(Step::RemoveFiles, remove).await
    }

    /// The user and group IDs above 65,535 of the spec, and of the images pulled so far.
    pub(super) fn high_ids(&self, spec: &SandboxSpec) -> Vec<u32> {
        let images = &self.state.lock().images;
        let known = (0..spec.all_containers().count()).filter_map(|index| images.get(&index));
        let of_images = known.flat_map(|image| image.config.high_ids.iter().copied());
        IdMap::select(launch::high_ids(spec).into_iter().chain(of_images))
    }

    /// The error for an ID that a run of `image` needs and the sandbox has not mapped. A first run
    /// checks the other containers too, since no ID can be added once it has started.
    pub(super) async fn unmapped_id(
        &self,
        spec: &SandboxSpec,
        image: &Image,
        run: u32,
    ) -> Result<Option<Error>> {
        let mut needed = self.high_ids(spec);
        if run > 0 {
            let named = launch::high_ids(spec);
            needed.retain(|id| named.contains(id) || image.config.high_ids.contains(id));
        }
        if needed.is_empty() {
            return Ok(None);
        }
        let Some(map) = self.class()?.runtime.id_map(self.id).await? else { return Ok(None) };
        Ok(needed.into_iter().find(|id| map.offset(*id).is_none()).map(unmapped))
    }

    /// The offset of an ID from the sandbox's root user, among the host's IDs.
    pub(super) async fn offset_of(&self, id: u32) -> Result<u32> {
        if !IdMap::is_high(id) {
            return Ok(id);
        }
        let map = self.class()?.runtime.id_map(self.id).await?;
        map.map_or(Some(id), |map| map.offset(id)).ok_or_else(|| unmapped(id))
    }
}

fn unmapped(id: u32) -> Error {
    Error::precondition(format_args!(
        "it needs the user or group ID {id}, which the sandbox was made without: create the \
         sandbox again"
    ))
}
