//! Hibernation: a paused sandbox's processes are saved, and all but its files is released.
//!
//! The container's run goes on in the record meanwhile. A resume sets the sandbox up again, and
//! restores that run. A checkpoint fits the files only until its processes run again, so a sandbox
//! that is lost during a restore is treated as one that was lost just after it.

use serde::{Deserialize, Serialize};

use super::{
    Effect, Machine, Outcome, Task,
    container::{KILLED, Role, terminated},
    outcome::is_inconclusive,
    record::SetupState,
    slot::Problem,
    state::RuntimeView,
    stop::{Grace, StopCause},
};
use crate::{
    Error, ErrorKind, Result, SandboxId,
    adapter::Attempt,
    retry::{INTERNAL_BACKOFF, Retry},
    spec::{Medium, ShutdownPolicy, Volume, VolumeSource},
};

/// The state of a sandbox's saved memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Checkpoint {
    #[default]
    None,
    /// Files may be there that nothing will restore.
    Obsolete,
    /// The checkpoint holds the run. Any process that is left is frozen, and is to be killed.
    Saved,
    /// A restore was asked for, so the processes may have run since.
    Restoring,
}

/// Where a snapshot gets a sandbox's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Memory {
    /// This run has to be saved in the sandbox's checkpoint first.
    Running(Attempt),
    /// The sandbox is hibernated, so its checkpoint has it.
    Saved,
}

impl Machine {
    /// Whether the sandbox's processes are in a checkpoint.
    pub fn is_hibernated(&self) -> bool {
        matches!(self.record.checkpoint, Checkpoint::Saved | Checkpoint::Restoring)
    }

    /// Whether the sandbox is hibernated, and is not being resumed.
    pub fn is_dormant(&self) -> bool {
        self.record.checkpoint == Checkpoint::Saved && self.wants_paused != Some(false)
    }

    /// Whether a hibernation is under way, up to the end of the processes.
    pub fn is_hibernating(&self) -> bool {
        self.wants_hibernation || (self.is_dormant() && self.may_have_processes())
    }

    /// Why the last hibernation, or the last resume from one, failed.
    pub fn hibernation_error(&self) -> Option<&Error> {
        self.hibernation_error.as_ref()
    }

    /// The number of the root filesystem that a container's current or last run has.
    pub fn current_rootfs(&self, index: usize) -> u32 {
        if self.spec().container(index).keep_files { 0 } else { self.record.slots[index].rootfs() }
    }

    /// The index of the first container that runs. A hibernated sandbox has no other.
    pub fn running_container(&self) -> Option<usize> {
        self.record.slots.iter().position(|slot| slot.run.is_some())
    }

    /// The memory for a snapshot that is being taken. `None` if it is to have files alone.
    pub fn memory_to_snapshot(&self, snapshot: SandboxId) -> Result<Option<Memory>> {
        if !self.snapshots_with_memory.contains(&snapshot) {
            return Ok(None);
        }
        let has_scratch = |it: &Volume| matches!(&it.source, VolumeSource::EmptyDir(dir) if dir.medium == Medium::Disk);
        let index = match self.running_container() {
            _ if self.spec().lasting_containers().count() > 1 => Err("it has several containers"),
            _ if self.spec().volumes.iter().any(has_scratch) => {
                Err("a snapshot would lack its emptyDir")
            }
            found => {
                found.filter(|index| self.role(*index) != Role::Init).ok_or("no container runs")
            }
        };
        let index = index
            .map_err(|why| Error::precondition(format_args!("cannot save its memory: {why}")))?;
        let (sandbox, number) = (self.sandbox().metadata.uid, self.record.slots[index].attempt());
        Ok(Some(match self.is_hibernated() {
            true => Memory::Saved,
            false => Memory::Running(Attempt { sandbox, container: self.name(index), number }),
        }))
    }

    /// Whether a container's next run is to go on from the memory in the sandbox's snapshot, if that
    /// has any. After a start that failed, it gets the files alone.
    pub fn starts_from_snapshot(&self, index: usize) -> bool {
        let slot = &self.record.slots[index];
        let has_failed = slot.last_exits[0].as_ref().is_some_and(|end| end.reason == "StartError");
        (slot.runs == 0 || slot.rolling_back) && !has_failed
    }

    pub(super) fn is_saving(&self) -> bool {
        self.is_doing(|task| matches!(task, Task::Save { .. }))
    }

    pub(super) fn ask_hibernation(&mut self) {
        self.end_idleness();
        (self.wants_hibernation, self.hibernation_error) = (true, None);
    }

    pub(super) fn ask_paused(&mut self, paused: bool) {
        if paused {
            self.end_idleness();
        }
        (self.wants_paused, self.record.pause_after_drain) = (Some(paused), false);
        self.hibernation_error = None;
        if !paused && self.wants_hibernation {
            self.end_hibernation_request();
        }
    }

    pub(super) fn advance_hibernation(&mut self) {
        if self.wants_hibernation {
            self.advance_request();
        }
        if self.record.checkpoint != Checkpoint::Saved {
            return;
        }
        if self.is_ending() {
            return self.discard_checkpoint();
        }
        if self.is_drained() && !self.is_dormant() {
            self.fail_resume(Error::precondition("the node is drained"));
        }
        self.wants_paused.take_if(|paused| *paused);
        if self.is_dormant() && self.record.setup == SetupState::Ready {
            self.record.setup = SetupState::Partial;
        }
    }

    fn advance_request(&mut self) {
        let is_paused = self.record.paused_since.is_some() && !self.is_pausing();
        let mut runs = self.record.slots.iter().filter_map(|slot| slot.run.as_ref());
        let refusal = match (self.record.checkpoint, runs.next(), runs.next()) {
            (Checkpoint::Saved, ..) => {
                self.wants_paused = None;
                return self.end_hibernation_request();
            }
            _ if self.is_ending_or_drained() => "it is being stopped",
            (Checkpoint::Restoring, ..) => return,
            _ if !is_paused => return self.wants_paused = Some(true),
            (_, None, _) => "no container runs",
            (_, _, Some(_)) => "several containers run",
            (_, Some(run), _) if run.stop.is_some() => "its container is being stopped",
            (_, Some(run), _) if !run.post_start_done => "its postStart hook has not returned",
            _ => return,
        };
        self.fail_hibernation(Error::precondition(refusal));
    }

    /// Uses up the shutdown time, if that is what asked for the hibernation.
    fn end_hibernation_request(&mut self) {
        self.wants_hibernation = false;
        let is_due = self.spec().shutdown_time.is_some_and(|time| time <= self.now());
        let is_paused = self.record.paused_since.is_some();
        if is_due
            && is_paused
            && !self.record.idle
            && self.spec().shutdown_policy == ShutdownPolicy::Hibernate
        {
            self.record.sandbox.spec.shutdown_time = None;
        }
    }

    pub(super) fn fail_hibernation(&mut self, error: Error) {
        self.end_hibernation_request();
        if self.record.paused_since.is_some() && !self.is_ending_or_drained() {
            self.note_hibernation_problem("NotHibernated", &error);
        }
        self.hibernation_error = Some(error);
    }

    /// The sandbox stays hibernated.
    pub(super) fn fail_resume(&mut self, error: Error) {
        (self.wants_paused, self.problem) = (None, None);
        (self.record.checkpoint, self.retries.setup) = (Checkpoint::Saved, Retry::default());
        self.record.slots.iter_mut().flat_map(|slot| &mut slot.run).for_each(|run| run.stop = None);
        self.note_hibernation_problem("FailedResume", &error);
        self.hibernation_error = Some(error);
        self.effects.push(Effect::Commit);
    }

    fn note_hibernation_problem(&mut self, reason: &str, error: &Error) {
        self.warn(reason, error.message());
        self.record.hibernation_problem = Some(Problem::new(reason, error));
    }

    pub(super) fn checkpoint_task(&self) -> Option<Task> {
        let is_busy = self.is_taking_snapshot() || self.is_start_in_flight() || self.is_pausing();
        let is_steady = self.record.setup == SetupState::Ready
            && self.runtime_view == RuntimeView::Current
            && !(is_busy || self.is_saving() || self.is_applying_update())
            && !self.is_ending_or_drained()
            && !self.is_doing(|task| *task == Task::RemoveCheckpoint);
        let run = self.running_container().filter(|_| is_steady);
        let run = run.map(|container| (container, self.record.slots[container].attempt()));
        let is_in_use = self.is_saving() || self.is_taking_snapshot();
        let is_due = || self.is_due(self.retries.checkpoint);
        match self.record.checkpoint {
            Checkpoint::Saved | Checkpoint::Restoring => {
                let wanted = run.filter(|_| !self.is_dormant() && is_due());
                wanted.map(|(container, attempt)| Task::Restore { container, attempt })
            }
            _ if self.wants_hibernation => {
                let is_paused = self.record.paused_since.is_some() && self.wants_paused.is_none();
                run.filter(|_| is_paused)
                    .map(|(container, attempt)| Task::Save { container, attempt })
            }
            Checkpoint::Obsolete if !(is_in_use || self.is_deleted()) && is_due() => {
                Some(Task::RemoveCheckpoint)
            }
            Checkpoint::Obsolete | Checkpoint::None => None,
        }
    }

    pub(super) fn saved(&mut self, result: Result<Outcome>) {
        // What the runtime said meanwhile is out of date.
        self.generation += 1;
        let was_disturbed = self.record.setup != SetupState::Ready || !self.any_running();
        match result {
            // A resume came between, so the processes may be about to run.
            _ if !self.wants_hibernation || self.wants_paused.is_some() => {}
            Err(error) => self.fail_hibernation(error),
            Ok(_) if was_disturbed => {
                self.fail_hibernation(Error::precondition("its processes ended"))
            }
            Ok(_) => {
                (self.record.checkpoint, self.record.setup) =
                    (Checkpoint::Saved, SetupState::Partial);
                (self.record.hibernation_problem, self.hibernation_error) = (None, None);
                self.inform("Hibernated", "its memory is on the disk");
            }
        }
    }

    pub(super) fn restore_finished(&mut self, result: Result<Outcome>) {
        match result {
            // The runtime's report of the restored run came first.
            _ if self.record.checkpoint != Checkpoint::Restoring => {}
            Ok(_) => self.restored(),
            Err(error) if is_inconclusive(&error) => {
                self.retries.checkpoint.record_failure(self.clock.now(), INTERNAL_BACKOFF);
                self.request_inspect();
            }
            Err(error) => {
                self.end_idleness();
                let advice = "its memory is kept, and 'cubelet resume --discard-memory' starts it \
                              from its files alone";
                self.fail_resume(Error::new(error.kind(), format_args!("{error}; {advice}")));
            }
        }
    }

    pub(super) fn restored(&mut self) {
        (self.record.checkpoint, self.retries.checkpoint) =
            (Checkpoint::Obsolete, Retry::default());
        self.wants_paused.take_if(|paused| !*paused);
        self.generation += 1;
        self.set_paused(false);
        self.effects.push(Effect::Commit);
    }

    pub(super) fn checkpoint_removed(&mut self, result: Result<Outcome>) {
        match result {
            Ok(_) => (self.record.checkpoint, self.retries.checkpoint) = Default::default(),
            Err(error) => {
                self.retries.checkpoint.record_failure(self.clock.now(), INTERNAL_BACKOFF);
                self.warn("CleanupFailed", error.message());
            }
        }
    }

    /// Fails if [`Input::DiscardMemory`](super::Input::DiscardMemory) would be ignored now.
    pub fn check_discard_memory(&self) -> Result<()> {
        match self.record.checkpoint {
            Checkpoint::None | Checkpoint::Obsolete => {
                Err(Error::precondition("it is not hibernated"))
            }
            _ if self.is_dormant() && !self.may_have_processes() => Ok(()),
            _ => Err(Error::new(
                ErrorKind::Unavailable,
                "it is being resumed or hibernated; try again",
            )),
        }
    }

    /// Ends the saved run, and starts another on the same files whatever the restart policy.
    pub(super) fn discard_memory(&mut self) {
        let Some(index) = self.running_container().filter(|_| self.check_discard_memory().is_ok())
        else {
            return;
        };
        let grace = Grace::new(self.now(), Default::default());
        self.stop_container(index, grace, StopCause::Replaced, "its memory is discarded");
        let slot = &mut self.record.slots[index];
        slot.spare_rootfs = Some(slot.rootfs());
        self.discard_checkpoint();
    }

    fn discard_checkpoint(&mut self) {
        (self.record.checkpoint, self.wants_paused) = (Checkpoint::Obsolete, None);
        self.end_pause();
        if let Some(index) = self.running_container() {
            let run = self.record.slots[index].run.as_ref();
            let started_at = run.map_or(self.now(), |run| run.started_at);
            let mut end =
                terminated(KILLED, "Error", "it was hibernated, and not resumed", self.now());
            end.started_at = started_at;
            self.record_exit(index, end);
        }
        self.effects.push(Effect::Commit);
    }
}
