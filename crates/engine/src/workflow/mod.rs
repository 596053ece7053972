//! Carries out a machine's tasks, as steps that can each be undone.

mod action;
mod change;
mod container;
mod deleted_files;
mod environment;
mod volumes;

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Instant,
};

use cubelet_sandbox_core::{
    Error, Result, Sandbox, SandboxId, Source,
    adapter::{Attempt, Image, Process, Progress, TerminalSize},
    machine::{Outcome, Task},
};
use tracing::{Instrument, Span};

pub(crate) use self::environment::network_request;
use crate::{RuntimeClass, Supplies, Timing, crash_point, engine::Shared, layout::Layout, lock};

/// Lists the steps once, so that a test which walks [`Step::ALL`] cannot miss a new one.
macro_rules! steps {
    ($($step:ident = $name:literal,)*) => {
        /// One step of a workflow.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub enum Step { $($step,)* }

        impl Step {
            /// Every step: those that make a sandbox, then those that undo them.
            pub const ALL: &[Self] = &[$(Self::$step,)*];

            /// The step's name in timings.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$step => $name,)* }
            }
        }
    };
}

steps! {
    Image = "image",
    Volumes = "volumes",
    Cgroup = "cgroup",
    Sandbox = "sandbox",
    Network = "network",
    RootFs = "rootfs",
    Containers = "containers",
    Kill = "kill",
    Detach = "detach",
    Vacate = "vacate",
    RemoveLink = "remove-link",
    RemoveCgroup = "remove-cgroup",
    RemoveFiles = "remove-files",
}

/// When a fault strikes a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// It has done nothing.
    Before,
    /// It has done all its work.
    After,
}

/// Is asked before and after each step whether that should fail.
pub type FaultInjector = Arc<dyn Fn(Step, Moment) -> Result<()> + Send + Sync>;

pub(crate) fn step_span(name: &str, subject: SandboxId) -> Span {
    tracing::debug_span!("step", otel.name = name, id = %subject)
}

/// What a sandbox's creator wants beyond the spec. None of it outlasts the create.
#[derive(Default)]
pub(crate) struct Wishes {
    pub(crate) attach: bool,
    pub(crate) terminal_size: TerminalSize,
    pub(crate) progress: Option<Progress>,
    pub(crate) waits_for_ready: bool,
}

struct Notes {
    wishes: Wishes,
    attached: Option<Process>,
    images: HashMap<usize, Image>,
    /// The directory for volumes on its own disk, once that is known to be mounted.
    disk: Option<PathBuf>,
    timings: Vec<Timing>,
    began: Instant,
    last_start: Instant,
}

/// The workflows of one sandbox.
pub(crate) struct Workflows {
    pub(crate) id: SandboxId,
    pub(crate) layout: Layout,
    pub(crate) supplies: Mutex<Option<Arc<Supplies>>>,
    source: Source,
    class: String,
    shared: Arc<Shared>,
    notes: Mutex<Notes>,
}

impl Workflows {
    pub(crate) fn new(shared: Arc<Shared>, sandbox: &Sandbox, wishes: Wishes) -> Self {
        let (now, metadata) = (Instant::now(), &sandbox.metadata);
        let notes = Notes {
            wishes,
            attached: None,
            images: HashMap::new(),
            disk: None,
            timings: Vec::new(),
            began: now,
            last_start: now,
        };
        let layout = Layout::new(&shared.root, metadata);
        let (id, source) = (metadata.uid, metadata.source);
        let class = sandbox.spec.runtime_class_name.clone();
        Self {
            id,
            layout,
            supplies: Mutex::default(),
            source,
            class,
            shared,
            notes: Mutex::new(notes),
        }
    }

    pub(crate) fn class(&self) -> Result<&RuntimeClass> {
        self.shared.adapters.recorded_class(&self.class)
    }

    pub(crate) async fn perform(
        self: Arc<Self>,
        task: Task,
        sandbox: Arc<Sandbox>,
    ) -> Result<Outcome> {
        let runtime = &self.class()?.runtime;
        match task {
            Task::Prepare => return self.prepare(&sandbox).await,
            Task::Pull { container } => return self.pull(&sandbox, container).await,
            Task::Fetch { container } => self.acquire_image(&sandbox, container).await.map(drop),
            Task::Adjust { limits, rules } => self.adjust(&sandbox, limits, rules).await,
            Task::Capture { .. } | Task::Start { .. } => {
                Err(Error::internal("this task needs more than the sandbox"))
            }
            Task::Measure => return self.measure(&sandbox).await,
            Task::Release => return self.release(&sandbox).await,
            Task::Act { container, attempt, purpose } => {
                self.act(&sandbox, container, attempt, purpose).await
            }
            Task::Signal { container, attempt, signal } => {
                runtime.signal_container(&self.attempt(&sandbox, container, attempt), signal).await
            }
            Task::SetPaused(paused) => {
                let name = if paused { "freeze" } else { "thaw" };
                self.timed(name, runtime.set_paused(self.id, paused)).await
            }
            // Its files stay as they are until it is supplied again.
            Task::Refresh if self.shared.supplies(&sandbox).is_err() => Ok(()),
            Task::Refresh => self.fill_memory_volumes(&sandbox).await,
            Task::Vacate => self.vacate().await,
            Task::Sweep => self.sweep().await,
            Task::Purge => self.purge().await,
        }
        .map(|()| Outcome::Done)
    }

    fn attempt(&self, sandbox: &Sandbox, container: usize, number: u32) -> Attempt {
        Attempt {
            sandbox: self.id,
            container: sandbox.spec.container(container).name.clone(),
            number,
        }
    }

    async fn step<T>(&self, step: Step, work: impl Future<Output = Result<T>>) -> Result<T> {
        let faults = self.shared.adapters.faults.as_ref();
        let strike = |moment| faults.map_or(Ok(()), |faults| faults(step, moment));
        strike(Moment::Before)?;
        let done = self.timed(step.name(), work).await?;
        strike(Moment::After).map(|()| done)
    }

    /// Gives `work` a span and crash points, and adds its time to the timing and the metric of that name.
    pub(crate) async fn timed<T>(&self, name: &str, work: impl Future<Output = T>) -> T {
        let began = Instant::now();
        let result = crash_point::during(name, work).instrument(step_span(name, self.id)).await;
        self.shared.metrics.step(name, self.source, began.elapsed());
        let timings = &mut lock(&self.notes).timings;
        match timings.iter_mut().find(|timing| timing.step == name) {
            Some(timing) => timing.duration += began.elapsed(),
            None => timings.push(Timing::new(name, began.elapsed())),
        }
        result
    }

    pub(crate) fn restart_timings(&self) {
        let mut notes = lock(&self.notes);
        notes.timings.clear();
        notes.began = Instant::now();
    }

    pub(crate) fn timings(&self) -> Vec<Timing> {
        let notes = lock(&self.notes);
        [&notes.timings[..], &[Timing::new("total", notes.began.elapsed())]].concat()
    }

    /// What the creator is handed.
    pub(crate) fn finish_create(&self) -> (Vec<Timing>, Option<Process>) {
        let mut notes = lock(&self.notes);
        if std::mem::take(&mut notes.wishes).waits_for_ready {
            let waited = notes.last_start.elapsed();
            notes.timings.push(Timing::new("probe", waited));
        }
        let attached = notes.attached.take();
        drop(notes);
        (self.timings(), attached)
    }
}
