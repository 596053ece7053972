//! The inputs, effects and tasks that pass between a machine and its caller.

use std::time::Duration;

use crate::{
    Digest, Error, Event, Metadata, Name, Result, SandboxId, Signal,
    adapter::{Attachment, Attempt, SandboxReport},
    object::ClaimSpec,
    spec::SandboxSpec,
};

/// An input to a [`Machine`](super::Machine): a request, a task's result or the passing of time.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Input {
    /// Time passed.
    Tick,
    /// A task ended, cancelled or not.
    Done(Task, Result<Outcome>),
    /// The runtime was asked about the sandbox.
    Observed {
        /// The value of [`super::Machine::generation`] before the runtime was asked.
        generation: u64,
        /// The sandbox's answer.
        report: Result<SandboxReport>,
    },
    /// End the sandbox and remove it. A later request can only shorten the wait.
    Delete {
        /// In place of the spec's grace period. Zero kills at once.
        grace: Option<Duration>,
    },
    /// End the sandbox and keep its record.
    Stop {
        /// In place of the spec's grace period. Zero kills at once.
        grace: Option<Duration>,
    },
    /// Kill the sandbox for the node's sake, and keep its record. The text says why.
    Evict(String),
    /// The files of one of its [dead runs](super::Record::dead_runs) are gone.
    RunRemoved(Attempt),
    /// Kill the containers that run, and start them again whatever the restart policy.
    Restart,
    /// Kill the containers, and start them on the files of the snapshot of this name. It is ignored
    /// unless [`check_rollback`](super::Machine::check_rollback) passes.
    Rollback(Name),
    /// End the sandbox's processes, and start nothing. One whose policy is not to restart ends for
    /// good. This is not stored: a recovered machine has to be told again.
    Drain {
        /// In place of the spec's grace period. Zero kills at once.
        grace: Option<Duration>,
    },
    /// Go on after a drain, as after a reboot.
    Undrain,
    /// Freeze or thaw the sandbox. A thaw also restores one that is hibernated.
    SetPaused(bool),
    /// Freeze the sandbox, save its processes, and release all but its files.
    Hibernate,
    /// Hibernate the sandbox without pausing it, for the reason given. It is ignored unless
    /// [`may_hibernate_idle`](super::Machine::may_hibernate_idle) holds.
    HibernateIdle(String),
    /// Start a hibernated sandbox from its files alone. It is ignored unless
    /// [`check_discard_memory`](super::Machine::check_discard_memory) passes.
    DiscardMemory,
    /// Take these labels and annotations, and this spec, which passed
    /// [`SandboxSpec::check_update`]. [`Effect::Updated`] answers it. It is ignored while the
    /// machine [is updating](super::Machine::is_updating).
    Update(Box<(Metadata, SandboxSpec)>),
    /// Copy the sandbox's root filesystems into the snapshot of this ID. [`Effect::SnapshotTaken`]
    /// answers it.
    TakeSnapshot(SandboxId),
    /// Like [`Input::TakeSnapshot`], and [with its processes](super::Machine::memory_to_snapshot).
    TakeSnapshotWithMemory(SandboxId),
    /// The claim of this name has taken it out of its set.
    Claimed(String, Box<ClaimSpec>),
    /// An object that the sandbox refers to has changed. Starts that wait for it are retried, and
    /// files that were made from it are out of date.
    DependencyChanged,
}

/// Work for the caller. Effects are carried out in order, after the record is handed to the store.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Let no other effect of this batch happen before the record is durable.
    Commit,
    /// Start a task, and send [`Input::Done`] when it ends.
    Perform(Task),
    /// Abandon a task. It still reports back.
    Cancel(Task),
    /// Ask the runtime about the sandbox until it answers, and send each [`Input::Observed`].
    Inspect,
    /// Tell the operator.
    EmitEvent(Event),
    /// Tell the sandbox's creator that it has started.
    Acknowledge,
    /// Tell the sandbox's creator that it failed.
    FailCreate(Error),
    /// Tell whoever asked for the update how it went. One that failed has changed nothing.
    Updated(Result<()>),
    /// Tell whoever asked for this snapshot how the copy went.
    SnapshotTaken(SandboxId, Result<()>),
    /// Nothing is left: delete the record.
    DeleteRecord,
}

/// Work that takes time. `container` is a position in [`SandboxSpec::all_containers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Task {
    /// Make the cgroup, namespaces, volumes and network. Gives [`Outcome::Prepared`].
    Prepare,
    /// Get a container's image. Gives [`Outcome::Pulled`].
    Pull {
        /// The container's index.
        container: usize,
    },
    /// Start a container on the root filesystem of its [plan](super::Machine::rootfs_plan). Gives
    /// [`Outcome::Done`], [`Outcome::StartedWarm`] or [`Outcome::PreconditionFailed`].
    Start {
        /// The container's index.
        container: usize,
        /// The number of the container's run.
        attempt: u32,
    },
    /// Run a hook or a probe. The machine cancels one that takes too long.
    RunAction {
        /// The container's index.
        container: usize,
        /// The number of the container's run.
        attempt: u32,
        /// The hook or probe to run.
        purpose: ActionPurpose,
    },
    /// Signal a container.
    Signal {
        /// The container's index.
        container: usize,
        /// The number of the container's run.
        attempt: u32,
        /// The signal to send.
        signal: Signal,
    },
    /// Freeze or thaw the sandbox.
    SetPaused(bool),
    /// Save the processes of the frozen sandbox in its checkpoint.
    Save {
        /// The container's index.
        container: usize,
        /// The number of the container's run.
        attempt: u32,
    },
    /// Restore the checkpoint on the [run's root filesystem](super::Machine::current_rootfs).
    Restore {
        /// The container's index.
        container: usize,
        /// The number of the container's run.
        attempt: u32,
    },
    /// Remove what there is of a checkpoint.
    RemoveCheckpoint,
    /// Copy the [runs' files](super::Machine::runs_to_snapshot) into a snapshot.
    TakeSnapshot {
        /// The snapshot's ID.
        snapshot: SandboxId,
        /// Freeze the sandbox first, and thaw it after.
        freeze: bool,
    },
    /// Get the image that the [target](super::Machine::target_of) has for a container.
    PullForUpdate {
        /// The container's index.
        container: usize,
    },
    /// Give the running sandbox the settings of an update's [target](super::Machine::target_of).
    ApplyUpdate {
        /// Change the containers' CPU and memory limits.
        limits: bool,
        /// Change the network rules.
        rules: bool,
    },
    /// Write the files of ConfigMap, Secret and downward API volumes again.
    RefreshVolumes,
    /// Compare volumes on disk with their size limits. Gives [`Outcome::PreconditionFailed`] if one
    /// is over.
    MeasureVolumes,
    /// Kill the sandbox's processes, then free its ports. Gives [`Outcome::Killed`].
    KillProcesses,
    /// Release the sandbox's images and volume claims, after which it counts as deleted.
    ReleaseImages,
    /// Remove the link and the cgroup.
    RemoveLinkAndCgroup,
    /// Remove the sandbox's root filesystems, volumes, logs and other files.
    RemoveFiles,
}

impl Task {
    /// Whether dropping the task halfway is harmless.
    pub(super) fn is_cancellable(self) -> bool {
        self.is_pull()
            || matches!(self, Self::RunAction { .. } | Self::Signal { .. } | Self::MeasureVolumes)
    }

    pub(super) fn is_teardown(&self) -> bool {
        use Task::{KillProcesses, ReleaseImages, RemoveFiles, RemoveLinkAndCgroup};
        matches!(self, KillProcesses | ReleaseImages | RemoveLinkAndCgroup | RemoveFiles)
    }

    pub(super) fn is_pull(&self) -> bool {
        matches!(self, Self::Pull { .. } | Self::PullForUpdate { .. })
    }
}

/// The hook or probe that an action belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ActionPurpose {
    /// The container's `postStart` hook.
    PostStart,
    /// The container's `preStop` hook.
    PreStop,
    /// The container's startup probe.
    Startup,
    /// The container's readiness probe.
    Readiness,
    /// The container's liveness probe.
    Liveness,
}

/// The result of a task that did not fail.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// The task did its work.
    Done,
    /// The sandbox can run containers.
    Prepared(Option<Attachment>),
    /// The image is on the machine.
    Pulled {
        /// The image's digest.
        id: Digest,
        /// The image's stop signal.
        stop_signal: Option<Signal>,
    },
    /// The container goes on from memory that was saved after its startup probe had passed.
    StartedWarm,
    /// A requirement of the spec is not met. Nothing was started.
    PreconditionFailed(Error),
    /// The sandbox was made without user IDs that an image has turned out to need. Nothing was
    /// started, and the next [`Task::Prepare`] provides them.
    MissingUserIds(Error),
    /// The processes are gone. This is the runtime's last word on them.
    Killed(SandboxReport),
}
