//! Workflows: they perform a state machine's tasks, as steps that can each be undone.

mod action;
mod container;
mod diff;
mod disks;
mod hibernation;
mod import;
mod pull_context;
mod setup;
mod snapshot_memory;
mod timer;
mod trust;
mod update;
mod volumes;

use std::{
    collections::HashMap,
    future::ready,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use cubelet_sandbox_core::{
    Digest, Error, Result, Sandbox, SandboxId, Source,
    adapter::{Attempt, Image, Process, Progress, RootFs, TerminalSize},
    launch::{LaunchContext, Node},
    machine::{Machine, Outcome, Task},
    status::ContainerState,
};
use cubelet_service::{PodResources, Timing};
use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub(crate) use self::{disks::Footprint, timer::step_span, trust::trust_variables};
use self::{disks::SandboxDisks, timer::StepTimer};
use crate::{
    Adapters, Capacity, ImageCollector, Metrics, ObjectRegistry, RuntimeClass, Settings, Storage,
    activity::Activity, controllers::volumes::VolumeController, host::address_towards,
    layout::Layout, logs, throttle::Throttle,
};

type Work = BoxFuture<'static, Result<Outcome>>;

/// Work whose only outcome is that it is done.
fn done(work: impl Future<Output = Result<()>> + Send + 'static) -> Work {
    work.map_ok(|()| Outcome::Done).boxed()
}

/// The options of a create that are not in the spec, and are not stored.
#[derive(Default)]
pub(crate) struct CreateOptions {
    pub(crate) attach: bool,
    pub(crate) terminal_size: TerminalSize,
    pub(crate) progress: Option<Progress>,
    pub(crate) waits_for_ready: bool,
    pub(crate) pod_resources: Option<Arc<PodResources>>,
}

/// The state that one sandbox's tasks pass on to each other.
struct WorkflowState {
    options: CreateOptions,
    attached: Option<Process>,
    /// The image of each container, by its index.
    images: HashMap<usize, Image>,
    /// The root filesystems that were made during the set-up, each with the ID of its image.
    first_rootfs: HashMap<usize, (Digest, Result<RootFs>)>,
    /// Whether the containers have their volumes mounted, or are about to.
    uses_volumes: bool,
    last_start: Instant,
}

/// The parts that workflows use, for all sandboxes.
pub(crate) struct WorkflowContext {
    pub(crate) settings: Arc<Settings>,
    pub(crate) adapters: Arc<Adapters>,
    pub(crate) node: Arc<Node>,
    pub(crate) capacity: Arc<Capacity>,
    pub(crate) storage: Arc<Storage>,
    pub(crate) images: Arc<ImageCollector>,
    pub(crate) volumes: Arc<VolumeController>,
    pub(crate) objects: Arc<ObjectRegistry>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) proxy: Arc<cubelet_egress::Proxy>,
    pub(crate) root: PathBuf,
    /// One permit for each of `maxConcurrentWorkflows`.
    pub(crate) permits: Semaphore,
}

/// The workflows of one sandbox.
pub(crate) struct Workflows {
    pub(crate) id: SandboxId,
    pub(crate) layout: Layout,
    pub(crate) disks: SandboxDisks,
    pub(crate) timer: StepTimer,
    /// `None` until the cluster has sent them, and for a sandbox that is no pod of a cluster.
    pub(crate) pod_resources: Mutex<Option<Arc<PodResources>>>,
    /// One for each [`Purpose`](crate::throttle::Purpose).
    pub(crate) throttles: [Arc<Throttle>; 3],
    pub(crate) activity: Arc<Activity>,
    context: Arc<WorkflowContext>,
    state: Mutex<WorkflowState>,
    log_pacer: logs::Pacer,
}

impl Workflows {
    pub(crate) fn new(
        context: Arc<WorkflowContext>,
        sandbox: &Sandbox,
        mut options: CreateOptions,
    ) -> Self {
        let (metadata, adapters) = (&sandbox.metadata, &context.adapters);
        let class = adapters.recorded_class(&sandbox.spec.runtime_class_name).cloned();
        let (layout, storage) = (Layout::new(&context.root, metadata), context.storage.clone());
        Self {
            id: metadata.uid,
            disks: SandboxDisks::new(metadata, layout.clone(), class, storage),
            timer: StepTimer::new(metadata, context.metrics.clone(), adapters.faults.clone()),
            pod_resources: Mutex::new(options.pod_resources.take()),
            state: Mutex::new(WorkflowState {
                options,
                attached: None,
                images: HashMap::new(),
                first_rootfs: HashMap::new(),
                uses_volumes: !sandbox.status.phase.is_terminal(),
                last_start: Instant::now(),
            }),
            throttles: Default::default(),
            activity: Arc::default(),
            log_pacer: logs::Pacer::default(),
            layout,
            context,
        }
    }

    /// `None` unless the sandbox is a cluster's pod. After a restart of the engine, a pod has to
    /// wait until the cluster sends its resources again.
    fn pod_resources(&self, sandbox: &Sandbox) -> Result<Option<Arc<PodResources>>> {
        if sandbox.metadata.source != Source::K8s {
            return Ok(None);
        }
        let why = "the cluster has not been heard from since the daemon's start";
        self.pod_resources.lock().clone().map(Some).ok_or_else(|| Error::precondition(why))
    }

    /// Resolves the ConfigMaps, Secrets and fields that a spec refers to.
    fn in_scope<T>(&self, sandbox: &Sandbox, resolve: impl FnOnce(LaunchContext<'_>) -> T) -> T {
        let resources = self.pod_resources(sandbox);
        let lookup = |kind, name: &str| match resources.as_ref().ok()? {
            Some(resources) => resources.data(kind, name),
            None => self.context.objects.data(kind, &sandbox.metadata.namespace, name),
        };
        let mut node = Node::clone(&self.context.node);
        node.ip = sandbox.status.ip.and_then(address_towards);
        if self.needs_ca_bundle(&sandbox.spec) {
            node.environment.extend(trust_variables(&Default::default()));
        }
        resolve(LaunchContext::new(sandbox, &node, &lookup))
    }

    pub(crate) fn class(&self) -> Result<&RuntimeClass> {
        self.disks.class()
    }

    /// How long a follower of the logs has to wait after a read that `took` this long.
    pub(crate) fn log_delay(&self, sandbox: &Sandbox, took: Duration) -> Duration {
        let delay = |millis| self.log_pacer.charge(took, millis, Instant::now());
        self.cpu_limit_millis(sandbox).map_or(Duration::ZERO, delay)
    }

    /// The sum of the running containers' CPU limits. `None` if one of them has none.
    pub(crate) fn cpu_limit_millis(&self, sandbox: &Sandbox) -> Option<u64> {
        let state = |name: &str| sandbox.status.container(name).map(|it| &it.state);
        let is_running = |name: &str| matches!(state(name), Some(ContainerState::Running(_)));
        let running = sandbox.spec.all_containers().filter(|it| is_running(&it.name));
        let limits = running.map(|it| self.context.capacity.limits_of(it).cpu_millis);
        limits.sum::<Option<u64>>().filter(|millis| *millis > 0)
    }

    /// Reads what a task needs from the machine now, and returns the work.
    pub(crate) fn perform(
        self: Arc<Self>,
        task: Task,
        machine: &Machine,
        shown: Arc<Sandbox>,
    ) -> Work {
        let runtime = match self.class() {
            Ok(class) => class.runtime.clone(),
            Err(error) => return ready(Err(error)).boxed(),
        };
        let sandbox = machine.target_of(task).map_or(shown, Arc::new);
        match task {
            Task::Prepare => {
                let is_new = machine.is_before_first_start();
                let saved = machine.running_container().filter(|_| machine.is_hibernated());
                async move {
                    if let Some(container) = saved {
                        self.prepare_to_restore(&sandbox, container).await?;
                    }
                    self.prepare(&sandbox, is_new).await
                }
                .boxed()
            }
            Task::Pull { container } => async move { self.pull(&sandbox, container).await }.boxed(),
            Task::Start { container, attempt } => {
                let (rootfs, may_restore) =
                    (machine.rootfs_plan(container), machine.starts_from_snapshot(container));
                async move {
                    if attempt > 0 {
                        self.disks.close_failed_disks().await?;
                    }
                    self.start(&sandbox, container, attempt, rootfs, may_restore).await
                }
                .boxed()
            }
            Task::TakeSnapshot { snapshot, freeze } => {
                let (runs, memory) =
                    (machine.runs_to_snapshot(), machine.memory_to_snapshot(snapshot));
                async move {
                    self.take_snapshot(&sandbox, &runs?, snapshot, freeze, memory?.as_ref()).await
                }
                .boxed()
            }
            Task::Save { container, attempt } => {
                done(async move { self.save(&self.attempt(&sandbox, container, attempt)).await })
            }
            Task::Restore { container, attempt } => {
                let numbers = [attempt, machine.current_rootfs(container)];
                done(async move { self.restore(&sandbox, container, numbers).await })
            }
            Task::RemoveCheckpoint => done(async move { self.remove_checkpoint().await }),
            Task::MeasureVolumes => async move { self.enforce_size_limits(&sandbox).await }.boxed(),
            Task::KillProcesses => async move { self.kill_processes(&sandbox).await }.boxed(),
            Task::PullForUpdate { container } => {
                done(async move { self.acquire_image(&sandbox, container).await.map(drop) })
            }
            Task::ApplyUpdate { limits, rules } => {
                let before = machine.sandbox().clone();
                done(async move {
                    self.add_trust(&before, &sandbox).await?;
                    self.apply_update(&sandbox, limits, rules).await
                })
            }
            Task::RunAction { container, attempt, purpose } => {
                done(async move { self.run_action(&sandbox, container, attempt, purpose).await })
            }
            Task::Signal { container, attempt, signal } => {
                let run = self.attempt(&sandbox, container, attempt);
                done(async move { runtime.signal_container(&run, signal).await })
            }
            Task::SetPaused(paused) => {
                let name = if paused { "freeze" } else { "thaw" };
                let id = self.id;
                done(async move { self.timer.timed(name, runtime.set_paused(id, paused)).await })
            }
            Task::RefreshVolumes => done(async move {
                match self.pod_resources(&sandbox) {
                    Ok(_) => self.fill_memory_volumes(&sandbox).await,
                    // The files stay as they are until the cluster sends the pod's resources again.
                    Err(_) => Ok(()),
                }
            }),
            Task::ReleaseImages => done(async move { self.release_images().await }),
            Task::RemoveLinkAndCgroup => done(async move { self.remove_link_and_cgroup().await }),
            Task::RemoveFiles => done(async move { self.remove_files().await }),
        }
    }

    fn attempt(&self, sandbox: &Sandbox, container: usize, number: u32) -> Attempt {
        let container = sandbox.spec.container(container).name.clone();
        Attempt { sandbox: self.id, container, number }
    }

    /// The timings of the create, and the attached process if that was asked for.
    pub(crate) fn finish_create(&self) -> (Vec<Timing>, Option<Process>) {
        let mut state = self.state.lock();
        if std::mem::take(&mut state.options).waits_for_ready {
            self.timer.add("probe", state.last_start.elapsed());
        }
        let attached = state.attached.take().map(|it| self.activity.open_call().0.with_process(it));
        (self.timer.timings(), attached)
    }
}
