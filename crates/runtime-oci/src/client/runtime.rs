//! [`BuiltinRuntime`], and its implementation of [`Runtime`].

use std::{
    collections::BTreeMap,
    fs,
    os::{fd::OwnedFd, unix::net::UnixListener},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use cubelet_events::{Event, EventKind};
use cubelet_gc_policy::LogPolicy;
use cubelet_sandbox_core::{
    Context, Error, ErrorKind, InstanceId, Result, SandboxId, Signal,
    adapter::{
        Attempt, BoxStream, CheckpointDirs, ContainerConfig, DeletedFile, Feature, HeldMemory,
        HostResource, Limits, MemoryVolume, NetworkNamespace, Process, ProcessUsage, Runtime,
        SandboxConfig, SandboxReport, Verdict,
    },
    launch::IdMap,
};

use super::{
    attached,
    connection::{
        CALL_TIMEOUT, Connection, MONITOR, await_pidfd, blocking, not_running, unexpected,
    },
    helper::Helper,
    host_resources,
    parents::Parents,
    throttle::Throttles,
    watch::Watches,
};
use crate::{
    ExternalRuntime, KeyedMutex, Settings,
    cgroup::{Cgroup, SANDBOXES},
    container::checkpoint::Criu,
    criu_version::find_criu,
    procfs,
    protocol::{MonitorConfig, Reply, Request},
    records::{SandboxDir, Socket},
    runc_version::rejects_mappings_with_path,
    step::{Step, unless_missing},
    user_ids::{self, UserIds},
};

/// How long a save waits for file operations to end.
const BUSY_TIMEOUT: Duration = Duration::from_secs(1);

/// The built-in runtime: a [`Runtime`] and a [`Guest`](cubelet_sandbox_core::adapter::Guest).
///
/// Sandboxes go on when it is dropped, and another on the same directory finds them again.
#[derive(derive_more::Debug)]
#[debug("BuiltinRuntime {{ dir: {dir:?}, .. }}")]
pub struct BuiltinRuntime {
    dir: PathBuf,
    pub(super) helper: Helper,
    logs: LogPolicy,
    criu: Option<Criu>,
    /// The features of the class `builtin`.
    features: Vec<Feature>,
    external: BTreeMap<String, ExternalRuntime>,
    pub(super) parents: Arc<Parents>,
    pub(super) user_ids: Arc<UserIds>,
    watches: Watches,
    pub(super) throttles: Throttles,
    /// Copies come at any time, and may start a monitor. So they share this lock with whatever else
    /// starts or ends one.
    pub(super) locks: KeyedMutex<SandboxId>,
}

impl BuiltinRuntime {
    /// The class whose containers it starts itself.
    pub const CLASS: &str = "builtin";

    /// Starts the runtime's helper. `dir` is the runtime's own, and is made if it is missing.
    ///
    /// Fails if the machine fails one of the [`checks`](crate::checks).
    pub async fn start(dir: &Path, instance: InstanceId, settings: Settings) -> Result<Self> {
        let helper = Helper::new(instance, &settings)?;
        let (dir, logs, external) = (dir.to_owned(), settings.logs, settings.external.clone());
        let (parents, dir, user_ids, criu) = blocking(move || {
            let checks = crate::checks(&dir, &settings);
            if let Some(failed) = checks.iter().find(|check| check.verdict == Verdict::Failed) {
                return Err(match rustix::process::geteuid().is_root() {
                    true => Error::precondition(&failed.detail),
                    false => Error::new(ErrorKind::PermissionDenied, &failed.detail),
                });
            }
            let made = fs::create_dir_all(dir.join("stage")).and_then(|()| dir.canonicalize());
            let dir = made.step(|| format!("cannot make {}", dir.display()))?;
            Ok((
                Parents::load(&dir),
                dir,
                UserIds::available(&settings)?,
                find_criu(&settings).ok(),
            ))
        })
        .await?;
        let mut features = crate::Dialect::features(None).to_vec();
        features.extend(criu.is_some().then_some(Feature::Checkpoints));
        parents.note(helper.parent_cgroup().await?);
        Ok(Self {
            criu: criu.map(|program| Criu { program, cache: dir.join("criu") }),
            features,
            dir,
            helper,
            logs,
            external,
            parents: parents.into(),
            user_ids: user_ids.into(),
            watches: Watches::new(),
            throttles: Throttles::default(),
            locks: KeyedMutex::default(),
        })
    }

    async fn external_runtime(&self, class: &str) -> Result<Option<ExternalRuntime>> {
        match self.external.get(class) {
            Some(runtime) => {
                let mut runtime = runtime.located().context(|| format!("runtime class {class}"))?;
                blocking(move || {
                    runtime.joins_without_mappings = rejects_mappings_with_path(&runtime);
                    Ok(Some(runtime))
                })
                .await
            }
            None if class.is_empty() || class == Self::CLASS => Ok(None),
            None => Err(Error::invalid(format_args!("this runtime has no class {class}"))),
        }
    }

    pub(super) fn sandbox_dir(&self, sandbox: SandboxId) -> SandboxDir {
        SandboxDir::new(self.dir.join("sandboxes").join(sandbox.to_string()))
    }

    /// Runs blocking work on a sandbox's directory.
    pub(super) async fn in_dir<T: Send + 'static>(
        &self,
        sandbox: SandboxId,
        work: impl FnOnce(SandboxDir) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let dir = self.sandbox_dir(sandbox);
        blocking(move || work(dir)).await
    }

    /// Runs blocking work on a run's cgroup. A sandbox without a cgroup gives the default.
    pub(super) async fn in_cgroup<T: Default + Send + 'static>(
        &self,
        run: &Attempt,
        work: impl FnOnce(Cgroup) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (dir, run) = (self.sandbox_dir(run.sandbox), run.clone());
        blocking(move || dir.container_cgroup(&run)?.map_or_else(|| Ok(T::default()), work)).await
    }

    /// A sandbox's directory for an undo, which must follow no link and enter no mount.
    async fn own_dir(&self, sandbox: SandboxId) -> Result<SandboxDir> {
        self.in_dir(sandbox, |dir| dir.remove_unless_plain_dir().map(|()| dir)).await
    }

    /// Sends a request to a sandbox's monitor. `None` if there is no monitor.
    pub(super) async fn ask(
        &self,
        sandbox: SandboxId,
        request: &Request,
    ) -> Result<Option<(Reply, Connection)>> {
        Connection::call(&self.sandbox_dir(sandbox), Socket::Monitor, request).await
    }

    /// Like [`Self::ask`], but a sandbox without a monitor is an error.
    pub(super) async fn ask_running(
        &self,
        sandbox: SandboxId,
        request: &Request,
    ) -> Result<(Reply, Connection)> {
        self.ask(sandbox, request).await?.ok_or_else(not_running)
    }

    /// Like [`Self::ask_running`], for a request that is answered with a descriptor.
    pub(super) async fn ask_for_fd(
        &self,
        sandbox: SandboxId,
        request: &Request,
    ) -> Result<(OwnedFd, Connection)> {
        let (reply, mut connection) = self.ask_running(sandbox, request).await?;
        Ok((connection.take_fd().ok_or_else(|| unexpected(&reply))?, connection))
    }

    /// Asks the monitor whether a run is alive. The record of a run whose monitor died shows no exit.
    async fn is_running(&self, run: &Attempt) -> Result<bool> {
        match self.ask(run.sandbox, &Request::Inspect).await? {
            Some((Reply::Report(live), _)) => Ok(live.iter().any(|each| {
                (&each.name, each.attempt, each.exit) == (&run.container, run.number, None)
            })),
            Some((other, _)) => Err(unexpected(&other)),
            None => Ok(false),
        }
    }

    /// Starts a monitor that listens on `socket`: the sandbox's own, or one for copies. Returns its
    /// subscription, and the network namespace.
    pub(super) async fn launch_monitor(
        &self,
        sandbox: SandboxConfig,
        socket: Socket,
    ) -> Result<(Connection, OwnedFd)> {
        let (id, dir) = (sandbox.id, self.sandbox_dir(sandbox.id));
        let external = self.external_runtime(&sandbox.class).await?;
        let spare = self.helper.take_spare().await;
        let (user_ids, high_ids) = (self.user_ids.clone(), sandbox.high_ids.clone());
        let wanted = spare.as_ref().map(|spare| spare.first_id);
        let prepared = self.in_dir(id, move |dir| {
            let cgroup = (socket == Socket::Monitor).then(|| dir.require_cgroup()).transpose()?;
            let high_ids = user_ids::add_high_ids(&dir, high_ids)?;
            Ok((cgroup, user_ids.lease(id, &dir, wanted)?, high_ids, listen(&dir, socket)?))
        });
        let (cgroup, first_id, high_ids, listener) = prepared.await?;
        let mut spare = spare.filter(|spare| spare.first_id == first_id && high_ids.is_empty());
        let (dir, stage) = (dir.path().to_owned(), self.dir.join("stage"));
        let (logs, criu) = (self.logs, self.criu.clone().filter(|_| external.is_none()));
        let config = MonitorConfig { sandbox, dir, stage, cgroup, logs, external, criu };

        // A launcher that has just died takes the first request with it.
        for _ in 0..3 {
            let monitor = match spare.take() {
                Some(spare) => spare,
                None => self.helper.launch(first_id, &high_ids).await?,
            };
            let copy = listener.try_clone().step(|| "cannot pass on a socket")?;
            if let Some(assigned) = monitor.assign(&config, copy.into()).await? {
                return Ok(assigned);
            }
        }
        Err(Error::new(ErrorKind::Unavailable, format!("{MONITOR} died as it started: try again")))
    }
}

#[async_trait]
impl Runtime for BuiltinRuntime {
    type Event = Event<SandboxId>;

    fn events(&self) -> BoxStream<Self::Event> {
        self.watches.events()
    }

    fn features(&self, class: &str) -> &[Feature] {
        let external = self.external.get(class);
        external.map_or(&self.features, |runtime| crate::Dialect::features(Some(runtime.dialect)))
    }

    async fn create_cgroup(&self, sandbox: SandboxId, limits: &Limits) -> Result<()> {
        let (parent, parents) = (self.helper.parent_cgroup().await?, self.parents.clone());
        let (dir, limits) = (self.sandbox_dir(sandbox), limits.clone());
        blocking(move || {
            let fresh = parents.prepare(parent)?.child(&sandbox.to_string());
            dir.create()?;
            if let Some(old) = dir.cgroup()?.filter(|old| *old != fresh) {
                old.remove()?;
            }
            dir.record_cgroup(&fresh)?;
            fresh.create(&limits)?;
            fresh.delegate()
        })
        .await
    }

    async fn create_sandbox(&self, config: &SandboxConfig) -> Result<NetworkNamespace> {
        let dir = self.sandbox_dir(config.id);
        let _lock = self.locks.lock(config.id).await;
        if Connection::connect(&dir, Socket::Monitor).await?.is_some() {
            let why = "the sandbox runs already: stop it first";
            return Err(Error::new(ErrorKind::AlreadyExists, why));
        }
        shut_down(&dir, Socket::Copies).await?;
        let (subscription, network) = self.launch_monitor(config.clone(), Socket::Monitor).await?;
        self.watches.follow(config.id, subscription);
        Ok(network.into())
    }

    async fn id_map(&self, sandbox: SandboxId) -> Result<Option<IdMap>> {
        self.in_dir(sandbox, |dir| Ok(Some(IdMap::new(&user_ids::high_ids(&dir))))).await
    }

    async fn open_memory_volume(
        &self,
        sandbox: SandboxId,
        name: &str,
        bytes: Option<u64>,
    ) -> Result<MemoryVolume> {
        let request = Request::OpenVolume { name: name.to_owned(), bytes };
        let (reply, mut connection) = self.ask_running(sandbox, &request).await?;
        match (&reply, connection.take_fd()) {
            (Reply::Volume(first_id), Some(top)) => Ok(MemoryVolume::new(top, *first_id)),
            _ => Err(unexpected(&reply)),
        }
    }

    async fn start_container(&self, config: &ContainerConfig) -> Result<Option<Process>> {
        let (sandbox, request) = (config.attempt.sandbox, Request::Start(Box::new(config.clone())));
        let (reply, connection) = self.ask_running(sandbox, &request).await?;
        self.helper.prefork_soon(self.user_ids.clone());
        let dir = config.attach.then(|| self.sandbox_dir(sandbox));
        dir.map(|dir| attached::attach(reply, connection, Some(dir))).transpose()
    }

    async fn signal_container(&self, container: &Attempt, signal: Signal) -> Result<()> {
        let request = Request::SignalContainer(container.clone(), signal);
        self.ask(container.sandbox, &request).await.map(drop)
    }

    async fn set_paused(&self, sandbox: SandboxId, paused: bool) -> Result<()> {
        let dir = self.sandbox_dir(sandbox);
        blocking(move || {
            dir.await_save(CALL_TIMEOUT)?;
            dir.require_cgroup()?.set_frozen(paused, CALL_TIMEOUT)
        })
        .await?;
        self.watches.hint(sandbox, if paused { EventKind::Paused } else { EventKind::Resumed });
        Ok(())
    }

    async fn save_container(&self, container: &Attempt, dirs: &CheckpointDirs) -> Result<()> {
        self.in_dir(container.sandbox, |dir| dir.await_save(CALL_TIMEOUT)).await?;
        let request = Request::Save(container.clone(), dirs.clone());
        let (dir, deadline) = (self.sandbox_dir(container.sandbox), Instant::now() + BUSY_TIMEOUT);
        loop {
            match Connection::call_for_checkpoint(&dir, &request).await {
                Err(error)
                    if error.kind() == ErrorKind::Unavailable && Instant::now() < deadline => {}
                saved => return saved,
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    async fn restore_container(
        &self,
        config: &ContainerConfig,
        dirs: &CheckpointDirs,
    ) -> Result<()> {
        let mut config = Box::new(config.clone());
        config.attach = false;
        let own = self.sandbox_dir(config.attempt.sandbox);
        Connection::call_for_checkpoint(&own, &Request::Restore(config, dirs.clone())).await?;
        self.helper.prefork_soon(self.user_ids.clone());
        Ok(())
    }

    async fn inspect(&self, sandbox: SandboxId) -> Result<SandboxReport> {
        let subscribe = !self.watches.has(sandbox);
        let request = if subscribe { Request::Subscribe } else { Request::Inspect };
        let live = match self.ask(sandbox, &request).await? {
            Some((Reply::Report(containers), connection)) => {
                if subscribe && !self.watches.has(sandbox) {
                    self.watches.follow(sandbox, connection);
                }
                Some(containers)
            }
            Some((other, _)) => return Err(unexpected(&other)),
            None => None,
        };
        self.in_dir(sandbox, move |dir| {
            let mut report = SandboxReport::default();
            report.alive = live.is_some();
            // A save that ends between two of these has frozen the cgroup again.
            let is_frozen = |cgroup: Cgroup| {
                dir.is_being_saved() || cgroup.is_fully_frozen() || dir.is_being_saved()
            };
            report.paused = report.alive && dir.cgroup()?.is_some_and(is_frozen);
            // The records also know of runs from before the sandbox was last stopped.
            let mut recorded = dir.runs()?;
            report.containers = live.unwrap_or_default();
            recorded.retain(|name, _| report.containers.iter().all(|known| known.name != *name));
            report.containers.extend(recorded.into_values().map(|run| run.report));
            report.containers.sort_by(|a, b| a.name.cmp(&b.name));
            Ok(report)
        })
        .await
    }

    async fn stop_sandbox(&self, sandbox: SandboxId) -> Result<()> {
        let _lock = self.locks.lock(sandbox).await;
        let (dir, parents) = (self.own_dir(sandbox).await?, self.parents.clone());
        shut_down(&dir, Socket::Monitor).await?;
        shut_down(&dir, Socket::Copies).await?;
        blocking(move || {
            if !dir.has_socket() {
                host_resources::kill_monitors(&parents, sandbox)?;
            }
            let recorded = dir.cgroup()?;
            recorded.iter().try_for_each(|cgroup| cgroup.kill_all(CALL_TIMEOUT))?;
            (parents.cgroups_of(sandbox).iter().filter(|found| Some(*found) != recorded.as_ref()))
                .try_for_each(|found| found.kill_in_each_hierarchy(CALL_TIMEOUT))?;
            user_ids::release_by_name(&dir)
        })
        .await
    }

    async fn remove_cgroup(&self, sandbox: SandboxId) -> Result<()> {
        let (dir, parents) = (self.own_dir(sandbox).await?, self.parents.clone());
        let current = self.helper.current_parent_cgroup().await;
        blocking(move || {
            dir.cgroup()?.iter().try_for_each(Cgroup::remove)?;
            parents.cgroups_of(sandbox).iter().try_for_each(Cgroup::remove)?;
            // An earlier daemon may have had another parent, which goes with its last sandbox.
            parents.remove_unused(current.as_ref());
            dir.forget_cgroup()
        })
        .await
    }

    async fn remove_sandbox(&self, sandbox: SandboxId) -> Result<()> {
        let dir = self.own_dir(sandbox).await?;
        let _lock = self.locks.lock(sandbox).await;
        if Connection::connect(&dir, Socket::Monitor).await?.is_some() {
            return Err(Error::precondition("the sandbox still runs: stop it first"));
        }
        shut_down(&dir, Socket::Copies).await?;
        self.throttles.forget(sandbox);
        blocking(move || user_ids::release(&dir).and_then(|()| dir.remove())).await
    }

    async fn limit_node(&self, limits: &Limits) -> Result<()> {
        let (parent, parents) = (self.helper.parent_cgroup().await?, self.parents.clone());
        let limits = limits.clone();
        blocking(move || parents.limit(parent, limits)).await
    }

    async fn held_memory(&self, each: &[SandboxId]) -> Result<HeldMemory> {
        let tops = Vec::from_iter(self.parents.all().iter().map(|it| it.child(SANDBOXES)));
        let names = Vec::from_iter(each.iter().map(ToString::to_string));
        blocking(move || {
            let own = |name: &String| tops.iter().map(|top| top.child(name).held_memory()).sum();
            let each = names.iter().map(own).collect();
            Ok(HeldMemory::new(tops.iter().map(Cgroup::held_memory).sum(), each))
        })
        .await
    }

    async fn resize_container(&self, container: &Attempt, limits: &Limits) -> Result<()> {
        let limits = limits.clone();
        self.in_cgroup(container, move |cgroup| match cgroup.resize(&limits) {
            // The monitor removes the cgroup of a container that ends.
            Err(_) if cgroup.processes().is_empty() => Ok(()),
            resized => resized,
        })
        .await
    }

    async fn remove_container(&self, container: &Attempt) -> Result<()> {
        let report = self.inspect(container.sandbox).await?;
        let latest = report.containers.iter().find(|latest| latest.name == container.container);
        let Some(latest) = latest.filter(|latest| latest.attempt >= container.number) else {
            return Ok(());
        };
        let has_no_end = latest.attempt == container.number && latest.exit.is_none();
        if has_no_end && self.is_running(container).await? {
            let why = format_args!("the container {} still runs: stop it first", latest.name);
            return Err(Error::precondition(why));
        }
        let (dir, run) = (self.sandbox_dir(container.sandbox), container.clone());
        blocking(move || {
            if let Some(cgroup) = dir.container_cgroup(&run)?.filter(Cgroup::exists) {
                cgroup.kill_frozen_container();
                cgroup.kill_in_each_hierarchy(CALL_TIMEOUT)?;
                cgroup.remove()?;
            }
            dir.forget_earlier_run(&run)
        })
        .await
    }

    async fn usage(&self, sandbox: SandboxId) -> Result<ProcessUsage> {
        let dir = self.sandbox_dir(sandbox);
        blocking(move || Ok(dir.cgroup()?.as_ref().map(Cgroup::usage).unwrap_or_default())).await
    }

    async fn has_outside_connection(&self, container: &Attempt) -> Result<bool> {
        self.in_cgroup(container, |cgroup| {
            // A process can end before it is asked.
            let mut answers = cgroup.processes().into_iter().map(procfs::has_outside_connection);
            answers.find_map(Result::ok).ok_or_else(|| Error::precondition("it has ended"))
        })
        .await
    }

    async fn container_usage(&self, container: &Attempt) -> Result<ProcessUsage> {
        self.in_cgroup(container, |cgroup| Ok(cgroup.usage())).await
    }

    async fn deleted_files(&self, sandbox: SandboxId) -> Result<Vec<DeletedFile>> {
        self.in_dir(sandbox, |dir| {
            let made = dir.path().metadata().and_then(|dir| dir.created());
            let since = made.unwrap_or(std::time::UNIX_EPOCH);
            Ok(dir.cgroup()?.map(|cgroup| cgroup.deleted_files(since)).unwrap_or_default())
        })
        .await
    }

    async fn host_resources(&self) -> Result<Vec<HostResource>> {
        let (sandboxes, parents) = (self.dir.join("sandboxes"), self.parents.clone());
        blocking(move || host_resources::find(&sandboxes, &parents)).await
    }

    async fn shutdown(&self) -> Result<()> {
        self.watches.stop();
        self.helper.stop().await?;
        let parents = self.parents.clone();
        blocking(move || {
            parents.remove_unused(None);
            user_ids::remove_claims_dir();
            Ok(())
        })
        .await
    }
}

/// Has a monitor, if there is one, kill its processes, and waits until it has ended itself.
async fn shut_down(dir: &SandboxDir, socket: Socket) -> Result<()> {
    await_pidfd(Connection::call(dir, socket, &Request::Shutdown).await?).await
}

/// The daemon binds a monitor's socket, so that there is no moment when it runs and cannot be found.
fn listen(dir: &SandboxDir, socket: Socket) -> Result<UnixListener> {
    let bound = dir.socket_path(socket).and_then(|(_dir, path)| {
        unless_missing(fs::remove_file(&path))?;
        UnixListener::bind(path)
    });
    bound.step(|| format!("cannot make a socket in {}", dir.path().display()))
}
