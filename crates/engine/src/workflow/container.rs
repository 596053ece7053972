//! Pulls a container's image, starts the container, and reads its termination message.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use cubelet_sandbox_core::{
    Context, Error, ErrorKind, Result, Sandbox,
    adapter::{ContainerConfig, Image, Mount, MountSource, RootFs, SandboxReport},
    machine::{Outcome, RootFsPlan},
    spec::{Container, TerminationMessagePolicy},
};
use cubelet_service::WARM_START;

use super::Workflows;
use crate::{
    Step, blocking,
    layout::{make_private_dir, write_file},
    logs, stopped,
    volumes::VolumePath,
};

/// The kubelet's bounds on a termination message.
const MESSAGE_BYTES: u64 = 4096;
const FALLBACK_BYTES: usize = 2048;
const FALLBACK_LINES: usize = 80;

impl Workflows {
    /// A container's image, or its files in the sandbox's snapshot.
    pub(super) async fn acquire_image(&self, sandbox: &Sandbox, index: usize) -> Result<Image> {
        let (images, container) = (&self.class()?.images, sandbox.spec.container(index));
        if let Some(key) = sandbox.spec.snapshot(&sandbox.metadata.namespace)
            && let Some(snapshot) = self.context.objects.snapshot_with_files(&key, container)?
        {
            let files = images.acquire_snapshot(snapshot, &container.name, self.id);
            return self.timer.step(Step::Image, files).await;
        }
        let progress = self.state.lock().options.progress.clone().unwrap_or_else(|| Arc::new(drop));
        let pull_context = self.pull_context(sandbox, container).await;
        let (image, policy) = (&container.image, container.image_pull_policy);
        let pull = |space| {
            let (mut context, progress) = (pull_context.clone(), progress.clone());
            context.space = space;
            async move { images.acquire(image, policy, Some(self.id), progress, &context).await }
        };
        let pull = self.context.images.with_reservation(&pull_context.namespace, pull);
        self.timer.step(Step::Image, pull).await
    }

    pub(super) async fn pull(&self, sandbox: &Sandbox, index: usize) -> Result<Outcome> {
        let image = self.acquire_image(sandbox, index).await?;
        let pulled =
            Outcome::Pulled { id: image.id.clone(), stop_signal: image.config.stop_signal };
        self.state.lock().images.insert(index, image);
        Ok(pulled)
    }

    pub(crate) async fn start(
        &self,
        sandbox: &Arc<Sandbox>,
        index: usize,
        number: u32,
        plan: RootFsPlan,
        may_restore: bool,
    ) -> Result<Outcome> {
        let _turn = self.context.permits.acquire().await.map_err(|_| stopped())?;
        let container = sandbox.spec.container(index);
        let (own, name) = (&container.name, &sandbox.metadata.name);
        let doing = || match sandbox.spec.all_containers().count() {
            1 => format!("cannot start sandbox {name}"),
            _ => format!("cannot start container {own} of sandbox {name}"),
        };
        let image = self.state.lock().images.get(&index).cloned();
        let image =
            image.ok_or_else(|| Error::internal("its image was not pulled")).context(doing)?;
        let _allowance = self.context.storage.allow_start(self.id);
        if let Some(error) = self.unmapped_id(&sandbox.spec, &image, number).await.context(doing)? {
            return Ok(Outcome::MissingUserIds(error.context(doing())));
        }
        let mut config = match self.configure(sandbox, index, number, &image).await.context(doing) {
            Ok(config) => config,
            Err(error) => return Ok(Outcome::PreconditionFailed(error)),
        };

        let images = &self.class()?.images;
        let rootfs_of = |number| self.attempt(sandbox, index, number);
        let ahead = self.state.lock().first_rootfs.remove(&index);
        let rootfs = match ahead.filter(|(made_of, _)| number == 0 && *made_of == image.id) {
            Some((_, made)) => made,
            None => self.make_rootfs(sandbox, index, number, plan, &image).await,
        };
        config.rootfs = rootfs.context(doing)?;
        // Nothing can use these files after a reboot, so they need not reach the disk.
        let is_volatile = sandbox.spec.auto_remove && !container.keep_files;
        config.rootfs.overlays.iter_mut().for_each(|overlay| overlay.volatile = is_volatile);
        let runtime = &self.class()?.runtime;
        let mut outcome = Outcome::Done;
        let start = async {
            // A caller who attaches wants the output from its first byte.
            let memory =
                (may_restore && !config.attach).then(|| self.memory_for(sandbox, container));
            match memory.transpose()?.flatten() {
                Some(dirs) => {
                    let key = sandbox.spec.snapshot(&sandbox.metadata.namespace);
                    let snapshot = key.and_then(|key| self.context.objects.get(&key));
                    if snapshot.is_some_and(|it| it.metadata.labels.contains_key(WARM_START)) {
                        outcome = Outcome::StartedWarm;
                    }
                    runtime.restore_container(&config, &dirs).await.map(|()| None)
                }
                None => runtime
                    .start_container(&config)
                    .await
                    .map_err(|error| redact_program(error, sandbox, container)),
            }
        };
        let sync = async {
            if !is_volatile && let Err(error) = images.sync_rootfs(&rootfs_of(plan.number)).await {
                tracing::warn!(%error, "a root filesystem may not survive a power cut");
            }
        };
        let (attached, ()) = tokio::join!(self.timer.step(Step::Containers, start), sync);
        // An earlier start of this run succeeded after all, so the machine has to inspect it again.
        let attached = attached.context(doing).map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => Error::new(ErrorKind::Unavailable, error),
            _ => error,
        })?;
        if let Some(old) = plan.remove_after
            && let Err(error) = images.remove_rootfs(&rootfs_of(old)).await
        {
            tracing::warn!(%error, "a replaced root filesystem stays until its run is collected");
        }

        let mut state = self.state.lock();
        state.last_start = Instant::now();
        if attached.is_some() {
            state.options.attach = false;
            state.attached = attached;
        }
        Ok(outcome)
    }

    /// Makes the first root filesystems while the network is set up, of the images that are there
    /// already. A failure is reported by the container's start.
    pub(super) async fn make_rootfs_ahead(&self, sandbox: &Sandbox) {
        let _allowance = self.context.storage.allow_start(self.id);
        for index in 0..sandbox.spec.all_containers().count() {
            let Some(image) = self.state.lock().images.get(&index).cloned() else { continue };
            let made = self.make_rootfs(sandbox, index, 0, RootFsPlan::default(), &image).await;
            self.state.lock().first_rootfs.insert(index, (image.id, made));
        }
    }

    /// Makes or reopens the root filesystem for the run of this number.
    pub(super) async fn make_rootfs(
        &self,
        sandbox: &Sandbox,
        index: usize,
        number: u32,
        plan: RootFsPlan,
        image: &Image,
    ) -> Result<RootFs> {
        let (images, container) = (&self.class()?.images, sandbox.spec.container(index));
        let make = async {
            if let Some(old) = plan.remove_before {
                images.remove_rootfs(&self.attempt(sandbox, index, old)).await?;
            }
            self.make_files(container).await?;
            let own = self.attempt(sandbox, index, plan.number);
            if own.number < number {
                match images.reopen_rootfs(&own).await {
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    // Better to start without the files than not to come back from an update.
                    Err(_) if !container.keep_files => {}
                    reopened => return reopened,
                }
            }
            images.create_rootfs(&own, image).await
        };
        self.timer.step(Step::RootFs, make).await
    }

    pub(super) async fn configure(
        &self,
        sandbox: &Arc<Sandbox>,
        index: usize,
        number: u32,
        image: &Image,
    ) -> Result<ContainerConfig> {
        let container = sandbox.spec.container(index);
        self.pod_resources(sandbox)?;
        let mut config = ContainerConfig::from_spec(&sandbox.spec, container)?;
        config.attempt = self.attempt(sandbox, index, number);
        config.log_path = self.layout.log(&container.name, number);
        config.command = self.in_scope(sandbox, |scope| scope.command(container, &image.config))?;
        config.mounts = self.mounts(sandbox, container, &mut config.disks).await?;
        config.beside_shared_mounts = super::volumes::has_shared_mounts(&sandbox.spec);
        config.limits = self.context.capacity.limits_of(container);
        config.writable_dirs.clone_from(&image.config.volumes);

        let options = &self.state.lock().options;
        config.command.terminal = container.tty.then_some(options.terminal_size);
        config.attach = options.attach && index == sandbox.spec.init_containers.len();
        Ok(config)
    }

    async fn mounts(
        &self,
        sandbox: &Arc<Sandbox>,
        container: &Container,
        disks: &mut Vec<PathBuf>,
    ) -> Result<Vec<Mount>> {
        let host = |path: &Path, target: &str, read_only| {
            Mount::new(MountSource::Host(path.to_owned()), target, read_only)
        };
        let read_only = container.security_context.read_only_root_filesystem;
        let files = self.disks.single_files().await?;
        disks.extend(files.disk_dir());
        let mut ours: Vec<_> = ["hostname", "hosts", "resolv.conf"]
            .map(|name| host(&files.join(name).mounted(), &format!("/etc/{name}"), read_only))
            .into();
        for path in self.trust_paths(sandbox) {
            ours.push(host(&self.trust_file(path).await?, path, true));
        }
        if !container.termination_message_path.is_empty() {
            let file = files.join(message_file(container)).mounted();
            ours.push(host(&file, &container.termination_message_path, false));
        }

        let mut mounts = self.volume_mounts(sandbox, container, disks).await?;
        // The engine's own mounts yield to a volume, and create no mount points in a user's data.
        ours.retain(|own| {
            !mounts.iter().any(|volume| Path::new(&own.target).starts_with(&volume.target))
        });
        mounts.extend(ours);
        mounts.sort_by_key(|mount| Path::new(&mount.target).components().count());
        Ok(mounts)
    }

    /// Makes the directory of a container's logs, and the file for its termination message.
    async fn make_files(&self, container: &Container) -> Result<()> {
        let logs = self.layout.logs.join(&container.name);
        let has_message = !container.termination_message_path.is_empty();
        let message =
            has_message.then_some(self.disks.single_files().await?.join(message_file(container)));
        blocking(move || {
            make_private_dir(&logs)?;
            let Some(file) = message.as_ref().map(VolumePath::local) else { return Ok(()) };
            file.parent().map(make_private_dir).transpose()?;
            write_file(&file, b"", 0o666)
        })
        .await
    }

    /// The runtime's report, with the termination message of each container that has ended.
    pub(crate) async fn inspect(&self, sandbox: &Sandbox) -> Result<SandboxReport> {
        let mut report = self.class()?.runtime.inspect(self.id).await?;
        for ended in &mut report.containers {
            let container = sandbox.spec.all_containers().find(|each| each.name == ended.name);
            let (Some(container), Some(exit)) = (container, ended.exit) else { continue };
            let use_log = exit.code != 0
                && container.termination_message_policy
                    == TerminationMessagePolicy::FallbackToLogsOnError;
            if container.termination_message_path.is_empty() && !use_log {
                continue;
            }
            // A disk that cannot be mounted must not hide that the container has ended.
            let files = self.disks.single_files().await.ok();
            let file = files.map(|files| files.join(message_file(container)));
            let log = use_log.then(|| self.layout.log(&ended.name, ended.attempt));
            ended.message =
                blocking(move || Ok(termination_message(file.as_ref(), log.as_deref()))).await?;
        }
        Ok(report)
    }
}

/// Hides the name of a program that could not be run, if that name may come from a Secret.
fn redact_program(error: Error, sandbox: &Sandbox, container: &Container) -> Error {
    let why = match error.kind() {
        ErrorKind::ProgramNotFound => "no such file in the container",
        ErrorKind::ProgramNotExecutable => "it is not a program",
        _ => return error,
    };
    match container.command.iter().chain(&container.args).find(|word| !word.is_empty()) {
        Some(program) if program.contains("$(") && sandbox.spec.uses_secrets() => {
            Error::new(error.kind(), format_args!("cannot run {program:?}: {why}"))
        }
        _ => error,
    }
}

fn message_file(container: &Container) -> String {
    format!("{}.message", container.name)
}

fn termination_message(file: Option<&VolumePath>, log: Option<&Path>) -> String {
    let mut words = Vec::new();
    if let Some(file) = file.and_then(|file| File::open(file.local()).ok()) {
        let _ = file.take(MESSAGE_BYTES).read_to_end(&mut words);
    }
    if let Some(log) = log.filter(|_| words.is_empty()) {
        words = logs::last_bytes(log, FALLBACK_LINES, FALLBACK_BYTES).unwrap_or_default();
    }
    String::from_utf8_lossy(&words).into_owned()
}
