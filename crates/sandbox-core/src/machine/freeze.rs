//! Freezing a sandbox: for a pause, or for the instant of a snapshot.

use super::{
    Effect, Machine, Outcome, Task, container::Role, record::SetupState, state::RuntimeView,
};
use crate::{
    Error, ErrorKind, Result, SandboxId,
    adapter::Attempt,
    retry::{INTERNAL_BACKOFF, Retry},
    spec::ShutdownPolicy,
};

impl Machine {
    /// Whether a pause or a resume is under way.
    pub fn is_changing_pause(&self) -> bool {
        self.wants_paused.is_some() || (self.is_hibernated() && !self.is_dormant())
    }

    /// Whether the sandbox's files are being copied for a snapshot. A command would have to wait
    /// for that.
    pub fn is_taking_snapshot(&self) -> bool {
        self.is_doing(|task| matches!(task, Task::TakeSnapshot { .. }))
    }

    pub(super) fn is_pausing(&self) -> bool {
        self.is_doing(|task| matches!(task, Task::SetPaused(_)))
    }

    /// Whether processes are frozen, or about to be frozen or thawed.
    pub(super) fn may_be_frozen(&self) -> bool {
        self.record.paused_since.is_some()
            || self.wants_paused.is_some()
            || self.wants_hibernation
            || self.is_pausing()
            || !self.pending_snapshots.is_empty()
    }

    pub(super) fn pause_task(&self) -> Option<Task> {
        let is_copied = self.is_taking_snapshot() || self.is_saving() || self.is_hibernated();
        let undisturbed = !(self.is_pausing() || self.is_start_in_flight() || is_copied);
        self.wants_paused
            .filter(|_| undisturbed && self.is_due(self.retries.pause))
            .map(Task::SetPaused)
    }

    pub(super) fn pause_changed(&mut self, paused: bool, result: Result<Outcome>) {
        self.wants_paused.take_if(|wanted| *wanted == paused);
        self.record.pause_after_drain &= !paused;
        self.record.unfinished_pause = result.is_err().then_some(paused);
        match result {
            Ok(_) => {
                self.generation += 1;
                self.retries.pause = Retry::default();
                self.clear_needs_thaw();
                self.set_paused(paused);
            }
            Err(error) => {
                let reason = if paused { "FailedPause" } else { "FailedResume" };
                self.warn(reason, error.message());
                self.retries.pause.record_failure(self.clock.now(), INTERNAL_BACKOFF);
                self.request_inspect();
                if paused && self.wants_hibernation {
                    self.fail_hibernation(error);
                }
            }
        }
    }

    pub(super) fn set_paused(&mut self, paused: bool) {
        let now = self.now();
        self.record.unfinished_pause.take_if(|wanted| *wanted == paused);
        match (self.record.paused_since, paused) {
            (None, true) => {
                self.record.paused_since = Some(now);
                self.inform("Paused", "its processes are frozen");
            }
            (Some(_), false) => {
                self.end_pause();
                self.inform("Resumed", "its processes go on");
            }
            _ => {}
        }
    }

    /// Ends a pause, whose time does not count towards the progress deadline.
    pub(super) fn end_pause(&mut self) {
        self.record.hibernation_problem = None;
        let now = self.now();
        if let (Some(since), Some(at)) =
            (self.record.paused_since.take(), &mut self.record.last_progress)
        {
            *at = now.min(*at + now.since(since));
        }
    }

    /// Pauses the sandbox at its shutdown time, which is then used up.
    pub(super) fn pause_at_shutdown_time(&mut self) {
        let is_due = self.spec().shutdown_time.is_some_and(|time| self.clock.reached(time));
        // Nothing starts in a paused sandbox, so its creator would wait for ever.
        let is_awaited = self.record.is_provisional();
        if !is_due || is_awaited || self.is_ending() || self.is_changing_pause() {
            return;
        }
        self.end_idleness();
        match self.record.paused_since {
            _ if self.spec().shutdown_policy == ShutdownPolicy::Hibernate => {
                self.wants_hibernation = true
            }
            Some(_) => self.record.sandbox.spec.shutdown_time = None,
            None => self.wants_paused = Some(true),
        }
    }

    /// The runs whose root filesystems a snapshot holds.
    pub fn runs_to_snapshot(&self) -> Result<Vec<Attempt>> {
        let slots = self.record.slots.iter().enumerate();
        let lasting = slots.filter(|(index, _)| self.role(*index) != Role::Init);
        let runs = lasting.map(|(index, slot)| {
            let number = self.current_rootfs(index);
            let container = self.name(index);
            if slot.rolling_back {
                let message = format_args!("container {container} is being rolled back");
                return Err(Error::precondition(message));
            }
            if slot.run.is_none() && !slot.dead_runs.iter().any(|(kept, _)| *kept == number) {
                let why = if slot.runs == 0 { "has not started" } else { "has been collected" };
                let message = format_args!("container {container} {why}");
                return Err(Error::precondition(message));
            }
            Ok(Attempt { sandbox: self.sandbox().metadata.uid, container, number })
        });
        runs.collect()
    }

    /// Refuses the snapshots that cannot be taken, and thaws what a failed one left frozen.
    pub(super) fn advance_snapshots(&mut self) {
        if self.is_taking_snapshot() {
            return;
        }
        if self.record.needs_thaw && self.record.setup == SetupState::Ready {
            self.wants_paused.get_or_insert(false);
        }
        if self.pending_snapshots.is_empty() {
            return;
        }
        let refusal = match self.runtime_view {
            _ if self.is_deleted() => Error::new(ErrorKind::Aborted, "it is being deleted"),
            RuntimeView::Unreachable => {
                Error::new(ErrorKind::Unavailable, "the runtime does not answer")
            }
            _ if self.is_start_in_flight() => return,
            _ => match self.runs_to_snapshot() {
                Ok(_) => return,
                Err(error) => error,
            },
        };
        self.snapshots_with_memory.clear();
        let refused = self.pending_snapshots.drain(..);
        self.effects.extend(refused.map(|id| Effect::SnapshotTaken(id, Err(refusal.clone()))));
    }

    pub(super) fn snapshot_task(&self) -> Option<Task> {
        let snapshot = *self.pending_snapshots.front().filter(|_| !self.is_taking_snapshot())?;
        if self.snapshots_with_memory.contains(&snapshot)
            && self.is_doing(|task| *task == Task::RemoveCheckpoint)
        {
            return None;
        }
        if !self.may_have_processes() {
            return Some(Task::TakeSnapshot { snapshot, freeze: false });
        }
        let is_steady = self.record.setup == SetupState::Ready
            && self.runtime_view == RuntimeView::Current
            && !(self.is_ending() || self.is_changing_pause() || self.is_pausing())
            && !(self.is_start_in_flight() || self.is_saving());
        is_steady
            .then_some(Task::TakeSnapshot { snapshot, freeze: self.record.paused_since.is_none() })
    }

    pub(super) fn snapshot_taken(&mut self, snapshot: SandboxId, result: Result<Outcome>) {
        self.pending_snapshots.retain(|waiting| *waiting != snapshot);
        self.snapshots_with_memory.remove(&snapshot);
        // What the runtime said while it was frozen is out of date.
        self.generation += 1;
        if result.is_ok() {
            self.clear_needs_thaw();
        }
        self.effects.push(Effect::SnapshotTaken(snapshot, result.map(drop)));
    }

    /// Durable at once, or a restart would undo a pause that came after.
    fn clear_needs_thaw(&mut self) {
        if std::mem::take(&mut self.record.needs_thaw) {
            self.effects.push(Effect::Commit);
        }
    }
}
