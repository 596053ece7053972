//! Handles the results of tasks.

use super::{
    ActionPurpose, Machine, Outcome,
    Task::{self, KillProcesses, ReleaseImages, RemoveFiles, RemoveLinkAndCgroup},
    container::terminated,
    record::SetupState,
    slot::{FAILED_KILL, FAILED_SETUP, Problem},
};
use crate::{
    Error, ErrorKind, Result, Signal,
    retry::{CRASH_LOOP_BACKOFF, INTERNAL_BACKOFF, Retry},
    spec::RestartPolicy,
};

/// The kubelet's exit code for a container that could not be started.
const START_ERROR: i32 = 128;

/// Whether a task that failed with this error may still have taken effect.
pub(super) fn is_inconclusive(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::DeadlineExceeded | ErrorKind::Unavailable)
}

impl Machine {
    pub(super) fn task_finished(&mut self, task: Task, result: Result<Outcome>) {
        match (task, result) {
            (Task::Prepare, result) => self.prepared(result),
            (Task::Pull { container }, result) => self.pulled(container, result),
            (Task::Start { container, attempt }, result) => {
                self.started(container, attempt, result)
            }
            (Task::RunAction { container, purpose, .. }, result) => {
                self.action_finished(container, purpose, result.map(drop));
            }
            (Task::Signal { container, signal, .. }, Ok(_)) => self.signalled(container, signal),
            (Task::Signal { container, signal, .. }, Err(error)) => {
                self.signal_failed(container, signal, &error)
            }
            (Task::SetPaused(paused), result) => self.pause_changed(paused, result),
            (Task::Save { .. }, result) => self.saved(result),
            (Task::Restore { .. }, result) => self.restore_finished(result),
            (Task::RemoveCheckpoint, result) => self.checkpoint_removed(result),
            (Task::TakeSnapshot { snapshot, .. }, result) => self.snapshot_taken(snapshot, result),
            (Task::PullForUpdate { container }, result) => self.update_pulled(container, result),
            (Task::ApplyUpdate { .. }, result) => self.update_applied(result),
            (Task::RefreshVolumes, Ok(_)) => {}
            // The files stay as they were.
            (Task::RefreshVolumes, Err(error)) => self.warn("FailedMount", error.message()),
            (Task::MeasureVolumes, result) => {
                self.measured = Some(self.now());
                if let Ok(Outcome::PreconditionFailed(error)) = result {
                    self.evict(error.message());
                }
            }
            (KillProcesses | ReleaseImages | RemoveLinkAndCgroup | RemoveFiles, result) => {
                match result {
                    Ok(outcome) => self.teardown_step_done(task, outcome),
                    Err(error) => self.teardown_step_failed(task, &error),
                }
            }
        }
    }

    fn prepared(&mut self, result: Result<Outcome>) {
        match result {
            Ok(outcome) => {
                if let Outcome::Prepared(attachment) = outcome {
                    self.record.attachment = attachment;
                }
                self.record.setup = SetupState::Ready;
                self.generation += 1;
                self.problem = None;
            }
            Err(error) if self.is_hibernated() => self.fail_resume(error),
            Err(error) => {
                self.retries.setup.record_failure(self.clock.now(), INTERNAL_BACKOFF);
                self.note_problem(FAILED_SETUP, &error);
                self.fail_create(error);
            }
        }
    }

    pub(super) fn note_problem(&mut self, reason: &str, error: &Error) {
        let problem = Some(Problem::new(reason, error));
        if self.problem != problem {
            self.warn(reason, error.message());
            self.problem = problem;
        }
    }

    fn pulled(&mut self, index: usize, result: Result<Outcome>) {
        let now = self.now();
        let slot = &mut self.record.slots[index];
        match result {
            Ok(outcome) => {
                *slot.pulled = true;
                (slot.pulls, slot.problem) = Default::default();
                if let Outcome::Pulled { id, stop_signal } = outcome {
                    slot.stop_signal = stop_signal;
                    if std::mem::replace(&mut slot.image_id, id) != slot.image_id {
                        self.note_progress();
                    }
                }
            }
            Err(error) => {
                let wait = slot.pulls.record_failure(now, CRASH_LOOP_BACKOFF);
                let reason = if wait.is_zero() { "ErrImagePull" } else { "ImagePullBackOff" };
                slot.problem = Some(Problem::new(reason, &error));
                let attempt = slot.runs;
                self.warn(reason, error.message());
                self.roll_back_update(index, attempt, &error);
                self.fail_create(error);
            }
        }
    }

    fn started(&mut self, index: usize, attempt: u32, result: Result<Outcome>) {
        let now = self.now();
        let may_prepare_again = self.may_prepare_again(index);
        let slot = &mut self.record.slots[index];
        if slot.runs != attempt {
            // The runtime's report of this run came first.
            return;
        }
        match result {
            Ok(Outcome::MissingUserIds(_)) if may_prepare_again => {
                slot.starting = false;
                self.record.setup = SetupState::Partial;
            }
            Ok(Outcome::PreconditionFailed(error) | Outcome::MissingUserIds(error)) => {
                slot.starting = false;
                slot.start_retry.record_failure(now, INTERNAL_BACKOFF);
                let problem = Some(Problem::new("CreateContainerConfigError", &error));
                if std::mem::replace(&mut slot.problem, problem) != slot.problem {
                    self.warn("Failed", error.message());
                }
                self.roll_back_update(index, attempt, &error);
                self.fail_create(error);
            }
            Ok(outcome) => {
                self.begin_run(index, now);
                if let (Outcome::StartedWarm, Some(run)) =
                    (outcome, &mut self.record.slots[index].run)
                {
                    run.started = true;
                }
            }
            Err(error) => {
                self.warn("Failed", error.message());
                if is_inconclusive(&error) {
                    self.record.slots[index].start_retry.record_failure(now, INTERNAL_BACKOFF);
                } else if !self.record.is_provisional() {
                    self.count_run(index);
                    let end = terminated(START_ERROR, "StartError", error.message(), now);
                    self.record_exit(index, end);
                    self.roll_back_update(index, attempt, &error);
                } else {
                    self.record.slots[index].starting = false;
                }
                self.request_inspect();
                self.fail_create(error);
            }
        }
    }

    /// Whether the sandbox can be set up again for one container's sake, at no cost to another.
    fn may_prepare_again(&self, index: usize) -> bool {
        let mut slots = self.record.slots.iter().enumerate();
        let restarts = self.spec().restart_policy != RestartPolicy::Never;
        slots.all(|(other, slot)| {
            slot.run.is_none() && (other == index || !slot.starting) && (restarts || slot.runs == 0)
        })
    }

    fn action_finished(&mut self, index: usize, purpose: ActionPurpose, result: Result<()>) {
        let name = self.name(index);
        let Some(run) = &mut self.record.slots[index].run else { return };
        match (purpose, result) {
            // A runtime that does not answer says nothing about the container.
            (_, Err(error)) if is_inconclusive(&error) && purpose != ActionPurpose::PreStop => {
                run.prober_mut(purpose).began = None;
                self.retries.checks.record_failure(self.clock.now(), INTERNAL_BACKOFF);
                return self.request_inspect();
            }
            (ActionPurpose::PostStart, Ok(())) => run.post_start_done = true,
            (ActionPurpose::PostStart, Err(error)) => {
                let why = format!("its postStart hook failed: {error}");
                self.warn("FailedPostStartHook", format!("container {name}: {why}"));
                self.stop_unhealthy(index, None, &why);
            }
            (ActionPurpose::PreStop, result) => {
                run.stop.iter_mut().for_each(|stop| stop.hook_pending = false);
                if let Err(error) = result {
                    let message = format!("container {name}: its preStop hook failed: {error}");
                    self.warn("FailedPreStopHook", message);
                }
            }
            (_, result) => self.count_probe(index, purpose, result),
        }
        self.retries.checks = Retry::default();
    }

    fn signalled(&mut self, index: usize, signal: Signal) {
        let (now, name) = (self.now(), self.name(index));
        (self.retries.teardown, self.problem) = Default::default();
        let run = self.record.slots[index].run.as_mut();
        let Some(stop) = run.and_then(|run| run.stop.as_mut()) else { return };
        stop.killed |= signal == Signal::KILL;
        stop.signalled_at.get_or_insert(now);
        if std::mem::take(&mut stop.hook_pending) && !stop.grace.is_forced() {
            let message = format!("container {name}: its preStop hook outlasted the grace period");
            self.warn("FailedPreStopHook", message);
        }
    }

    fn signal_failed(&mut self, index: usize, signal: Signal, error: &Error) {
        let now = self.now();
        self.retries.teardown.record_failure(now, INTERNAL_BACKOFF);
        self.note_problem(FAILED_KILL, error);
        self.request_inspect();
        let run = self.record.slots[index].run.as_mut();
        let Some(stop) = run.and_then(|run| run.stop.as_mut()) else { return };
        // A stop signal that the runtime refuses must not put off SIGKILL for ever.
        if signal != Signal::KILL && !is_inconclusive(error) && now >= stop.grace.deadline {
            stop.signalled_at.get_or_insert(now);
            self.retries.teardown = Retry::default();
        }
    }
}
