//! The machine's state, and its entry points.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use super::{
    Admission, Effect, Input, Record, Task,
    record::SetupState,
    slot::{ContainerSlot, Problem},
    stop::Grace,
};
use crate::{
    Error, ErrorKind, Event, Metadata, Sandbox, SandboxId, Severity, Timestamp,
    clock::Clock,
    retry::Retry,
    spec::{RestartPolicy, SandboxSpec},
};

/// How far the machine can trust what it knows of the runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RuntimeView {
    Current,
    /// Something may have happened unseen. Nothing is started until the runtime has been asked.
    Stale,
    /// The runtime was asked, and did not answer.
    Unreachable,
}

/// When our own work is tried again. Each kind waits apart, so that trouble with a probe or a pause
/// cannot hold up a kill.
#[derive(Clone, Debug, Default)]
pub(super) struct Retries {
    pub(super) setup: Retry,
    /// Probes and `postStart` hooks that the runtime could not run.
    pub(super) checks: Retry,
    pub(super) pause: Retry,
    pub(super) update: Retry,
    /// Restoring and removing a checkpoint.
    pub(super) checkpoint: Retry,
    /// Signals and cleanup.
    pub(super) teardown: Retry,
}

/// Decides the life of one sandbox.
#[derive(Clone, Debug)]
pub struct Machine {
    pub(super) record: Record,
    /// Tasks that have not reported back, and whether each was cancelled.
    pub(super) in_flight: BTreeMap<Task, bool>,
    pub(super) runtime_view: RuntimeView,
    pub(super) generation: u64,
    pub(super) wants_paused: Option<bool>,
    pub(super) wants_hibernation: bool,
    pub(super) hibernation_error: Option<Error>,
    /// While the node is drained, when its processes have to be gone.
    pub(super) drain: Option<Grace>,
    /// The snapshots that are being taken, or wait their turn.
    pub(super) pending_snapshots: VecDeque<SandboxId>,
    /// Those of them that are to have the sandbox's memory.
    pub(super) snapshots_with_memory: BTreeSet<SandboxId>,
    /// Why a create that is being rolled back failed.
    pub(super) create_error: Option<Error>,
    pub(super) create_error_sent: bool,
    pub(super) retries: Retries,
    pub(super) problem: Option<Problem>,
    pub(super) measured: Option<Timestamp>,
    pub(super) files_outdated: bool,
    pub(super) record_deleted: bool,
    pub(super) clock: Clock,
    pub(super) effects: Vec<Effect>,
}

impl Machine {
    /// A new sandbox, with a valid spec whose defaults are filled. Store its record, then send
    /// [`Input::Tick`].
    pub fn new(
        metadata: Metadata,
        spec: SandboxSpec,
        admission: Admission,
        now: Timestamp,
    ) -> Self {
        let slots = spec.all_containers().map(|_| ContainerSlot::default()).collect();
        let metadata = Metadata { creation_timestamp: now, deletion_timestamp: None, ..metadata };
        let sandbox = Sandbox { metadata, spec, ..Sandbox::default() };
        let mut machine = Self::with(Record::new(sandbox, slots, admission, now), now);
        machine.update_status();
        machine
    }

    /// A sandbox whose record an earlier process stored. Send [`Input::Tick`].
    pub fn recover(record: Record, now: Timestamp) -> Self {
        let mut machine = Self::with(record, now);
        let ended = machine.sandbox().status.phase.is_terminal() || machine.record.gone;
        match machine.record.setup {
            SetupState::Ready => machine.request_inspect(),
            // The record may lag behind what was made, and undoing nothing is harmless.
            SetupState::Absent | SetupState::Killed if !ended => {
                machine.record.setup = SetupState::Partial;
            }
            _ => {}
        }
        machine.fail_create(Error::new(ErrorKind::Aborted, "the engine stopped during the create"));
        machine
    }

    fn with(record: Record, now: Timestamp) -> Self {
        Self {
            record,
            in_flight: BTreeMap::new(),
            runtime_view: RuntimeView::Current,
            generation: 0,
            wants_paused: None,
            wants_hibernation: false,
            hibernation_error: None,
            drain: None,
            pending_snapshots: VecDeque::new(),
            snapshots_with_memory: BTreeSet::new(),
            create_error: None,
            create_error_sent: false,
            retries: Retries::default(),
            problem: None,
            measured: None,
            files_outdated: true,
            record_deleted: false,
            clock: Clock::at(now),
            effects: Vec::new(),
        }
    }

    /// Handles one input, and returns the effects to carry out.
    pub fn handle(&mut self, input: Input, now: Timestamp) -> Vec<Effect> {
        self.clock = Clock::at(now);
        match input {
            Input::Tick => {}
            Input::Done(task, result) => {
                if self.in_flight.remove(&task) == Some(false) {
                    self.task_finished(task, result);
                }
            }
            Input::Observed { generation, report } => self.observe(generation, report),
            Input::Delete { grace } => self.delete(grace),
            Input::Stop { grace } => self.stop(grace),
            Input::Evict(why) => self.evict(&why),
            Input::RunRemoved(run) => self.run_removed(&run),
            Input::Restart => self.restart(),
            Input::Rollback(snapshot) => self.begin_rollback(snapshot),
            Input::Drain { grace } => self.begin_drain(grace),
            Input::Undrain => self.drain = None,
            Input::SetPaused(paused) => self.ask_paused(paused),
            Input::Hibernate => self.ask_hibernation(),
            Input::HibernateIdle(why) => self.hibernate_idle(&why),
            Input::DiscardMemory => self.discard_memory(),
            Input::Update(update) => self.begin_update(*update),
            Input::TakeSnapshot(snapshot) => self.pending_snapshots.push_back(snapshot),
            Input::TakeSnapshotWithMemory(snapshot) => {
                self.pending_snapshots.push_back(snapshot);
                self.snapshots_with_memory.insert(snapshot);
            }
            Input::Claimed(claim, spec) => self.apply_claim(&claim, &spec),
            Input::DependencyChanged => self.dependency_changed(),
        }
        if !self.record_deleted {
            let was_final = self.sandbox().status.phase.is_terminal() || self.is_deleted();
            self.advance();
            self.schedule();
            self.update_status();
            if !was_final && self.sandbox().status.phase.is_terminal() {
                self.commit_end();
            }
        }
        std::mem::take(&mut self.effects)
    }

    /// The record that the caller has to store.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// The sandbox as callers see it.
    pub fn sandbox(&self) -> &Sandbox {
        &self.record.sandbox
    }

    /// When the next [`Input::Tick`] is due, if ever.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.clock.alarm()
    }

    /// Read this before asking the runtime, and pass it back in [`Input::Observed`]. It tells an
    /// answer that is out of date from one that is not.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Whether the sandbox is busy with something short: catching up with the runtime, or cleaning
    /// up.
    pub fn is_settling(&self) -> bool {
        self.runtime_view == RuntimeView::Stale
            || self.is_doing(Task::is_teardown)
            || self.create_error.is_some() && self.problem.is_none()
    }

    /// An end that was shown must not be decided anew from an older record.
    fn commit_end(&mut self) {
        // Such a sandbox would only be removed again, so its caller is spared the wait.
        let is_one_off = self.is_deleted() && self.spec().restart_policy == RestartPolicy::Never;
        if !is_one_off {
            self.effects.push(Effect::Commit);
        }
    }

    pub(super) fn spec(&self) -> &SandboxSpec {
        &self.record.sandbox.spec
    }

    pub(super) fn now(&self) -> Timestamp {
        self.clock.now()
    }

    pub(super) fn grace(&self, asked: Option<Duration>) -> Duration {
        asked.unwrap_or(self.spec().grace_period())
    }

    pub(super) fn is_doing(&self, matches: impl Fn(&Task) -> bool) -> bool {
        self.in_flight.keys().any(matches)
    }

    pub(super) fn is_start_in_flight(&self) -> bool {
        self.is_doing(|task| matches!(task, Task::Start { .. } | Task::Restore { .. }))
    }

    pub(super) fn is_due(&self, retry: Retry) -> bool {
        self.clock.reached(retry.not_before)
    }

    pub(super) fn is_ending(&self) -> bool {
        self.record.ending.is_some()
    }

    pub(super) fn may_have_processes(&self) -> bool {
        matches!(self.record.setup, SetupState::Ready | SetupState::Partial)
    }

    pub(super) fn keeps_files(&self) -> bool {
        self.spec().containers.iter().all(|container| container.keep_files)
    }

    pub(super) fn any_running(&self) -> bool {
        self.record.slots.iter().any(|slot| slot.run.is_some())
    }

    pub(super) fn request_inspect(&mut self) {
        if self.runtime_view == RuntimeView::Current {
            self.runtime_view = RuntimeView::Stale;
        }
        self.generation += 1;
        self.effects.push(Effect::Inspect);
    }

    pub(super) fn inform(&mut self, reason: &str, message: impl AsRef<str>) {
        self.emit_event(Severity::Normal, reason, message.as_ref());
    }

    pub(super) fn warn(&mut self, reason: &str, message: impl AsRef<str>) {
        self.emit_event(Severity::Warning, reason, message.as_ref());
    }

    pub(super) fn emit_event(&mut self, severity: Severity, reason: &str, message: &str) {
        let event = Event::new(self.now(), &self.sandbox().metadata, severity, reason, message);
        self.effects.push(Effect::EmitEvent(event));
    }
}
