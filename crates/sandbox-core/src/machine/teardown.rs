//! Handles the results of a sandbox's teardown steps.

use std::time::Duration;

use super::{
    Effect, Machine, Outcome, Task,
    container::Role,
    hibernation::Checkpoint,
    outcome::is_inconclusive,
    record::SetupState,
    slot::{ContainerSlot, FAILED_SETUP},
    state::RuntimeView,
};
use crate::{
    Error,
    adapter::SandboxReport,
    retry::{INTERNAL_BACKOFF, Retry},
    spec::RestartPolicy,
};

impl Machine {
    pub(super) fn teardown_step_failed(&mut self, task: Task, error: &Error) {
        self.retries.teardown.record_failure(self.clock.now(), INTERNAL_BACKOFF);
        self.note_problem("CleanupFailed", error);
        if task == Task::KillProcesses && is_inconclusive(error) {
            self.request_inspect();
        }
        // The creator should not wait for a cleanup that may take any time.
        if self.retries.teardown.failures >= 2 {
            self.send_create_error();
        }
    }

    pub(super) fn teardown_step_done(&mut self, task: Task, outcome: Outcome) {
        self.retries.teardown = Retry::default();
        self.problem.take_if(|problem| problem.reason != FAILED_SETUP);
        match (task, outcome) {
            (Task::KillProcesses, Outcome::Killed(report)) => self.processes_killed(&report),
            (Task::KillProcesses, _) => self.processes_killed(&SandboxReport::default()),
            (Task::ReleaseImages, _) => {
                self.record.gone = true;
                self.inform("Deleted", "it is gone");
            }
            (Task::RemoveLinkAndCgroup, _) => self.record.setup = SetupState::Absent,
            _ => {
                self.record_deleted = true;
                self.effects.push(Effect::DeleteRecord);
                self.send_create_error();
                self.create_error = None;
            }
        }
    }

    fn send_create_error(&mut self) {
        if let Some(error) = self.create_error.clone().filter(|_| !self.create_error_sent) {
            self.create_error_sent = true;
            self.effects.push(Effect::FailCreate(error));
        }
    }

    fn processes_killed(&mut self, report: &SandboxReport) {
        report.containers.iter().for_each(|container| self.merge_report(container));
        if self.record.checkpoint == Checkpoint::Restoring {
            self.restored();
        }
        let is_saved = self.is_hibernated();
        for index in (0..self.record.slots.len()).filter(|_| !is_saved) {
            let slot = &mut self.record.slots[index];
            slot.passed = false;
            if slot.starting {
                // With no report of a start that was asked for, it must not be repeated.
                self.count_run(index);
                self.end_unseen(index);
            } else if slot.run.is_some() {
                self.end_unseen(index);
            }
        }
        self.record.setup = SetupState::Killed;
        self.record.attachment = None;
        (self.record.unfinished_pause, self.record.needs_thaw) = (None, false);
        self.runtime_view = RuntimeView::Current;
        self.generation += 1;
        if is_saved {
            return;
        }
        let was_paused = self.is_paused();
        self.end_pause();
        self.recover_from_loss();
        // A paused sandbox that keeps its files comes back paused.
        if was_paused && !self.is_ending() && self.keeps_files() {
            self.wants_paused = Some(true);
        }
    }

    /// Decides what follows the loss of the sandbox's processes, for a sandbox that was not ending.
    fn recover_from_loss(&mut self) {
        let nothing_ran = self.record.slots.iter().all(|slot| slot.runs == 0);
        if self.is_ending() || nothing_ran {
            return;
        }
        if self.spec().restart_policy == RestartPolicy::Never {
            if !self.main_slots().iter().all(ContainerSlot::is_done) {
                self.end(Duration::ZERO, None, true);
            }
        } else if !self.main_slots().iter().all(|slot| slot.complete) {
            // The work of the init containers was lost with the old sandbox.
            for index in 0..self.record.slots.len() {
                if self.role(index) == Role::Init {
                    self.record.slots[index].complete = false;
                }
            }
        }
    }
}
