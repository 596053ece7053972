//! What the ends of tasks, and the runtime's reports, mean.

use std::time::Duration;

use super::{
    Machine, Outcome, Purpose, Sight, Task,
    container::{KILLED, Role, terminated},
    record::{Environment, Problem},
};
use crate::{
    Error, ErrorKind, Result, Severity, Signal,
    adapter::SandboxReport,
    backoff::{Backoff, HOUSEKEEPING, WORKLOAD},
    spec::RestartPolicy,
    status::Terminated,
};

const MEASURE_EVERY: Duration = Duration::from_secs(5);
/// What the kubelet reports for a container that could not be started.
const START_ERROR: i32 = 128;

/// Whether the work may have happened all the same.
fn is_inconclusive(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::DeadlineExceeded | ErrorKind::Unavailable)
}

impl Machine {
    pub(super) fn conclude(&mut self, task: Task, result: Result<Outcome>) {
        match (task, result) {
            (Task::Prepare, result) => self.prepared(result),
            (Task::Pull { container }, result) => self.pulled(container, result),
            (Task::Start { container, attempt }, result) => {
                self.started(container, attempt, result)
            }
            (Task::Act { container, purpose, .. }, result) => {
                self.acted(container, purpose, result.map(drop));
            }
            (Task::Signal { container, signal, .. }, Ok(_)) => self.signalled(container, signal),
            (Task::SetPaused(paused), result) => self.pause_changed(paused, result),
            (Task::Refresh, Ok(_)) => {}
            // The files stay as they were.
            (Task::Refresh, Err(error)) => {
                self.tell(Severity::Warning, "FailedMount", error.message())
            }
            (Task::Measure, result) => {
                self.next_measurement = self.now() + MEASURE_EVERY;
                if let Ok(Outcome::Unmet(error)) = result {
                    self.fail("Evicted", error.message());
                }
            }
            (_, Err(error)) => self.housekeeping_failed(task, &error),
            (Task::Release | Task::Vacate | Task::Sweep | Task::Purge, Ok(outcome)) => {
                self.cleaned(task, outcome);
            }
        }
    }

    fn prepared(&mut self, result: Result<Outcome>) {
        match result {
            Ok(outcome) => {
                if let Outcome::Prepared(attachment) = outcome {
                    self.record.attachment = attachment;
                }
                self.record.environment = Environment::Ready;
                self.generation += 1;
                (self.setup, self.problem) = Default::default();
            }
            Err(error) => {
                self.setup.fail(self.clock.now(), HOUSEKEEPING);
                self.note_problem("FailedCreateSandbox", &error);
                self.refuse(error);
            }
        }
    }

    fn note_problem(&mut self, reason: &str, error: &Error) {
        let problem = Some(Problem::new(reason, error));
        if self.problem != problem {
            self.tell(Severity::Warning, reason, error.message());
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
                let wait = slot.pulls.fail(now, WORKLOAD);
                let reason = if wait.is_zero() { "ErrImagePull" } else { "ImagePullBackOff" };
                slot.problem = Some(Problem::new(reason, &error));
                self.tell(Severity::Warning, reason, error.message());
                self.refuse(error);
            }
        }
    }

    fn started(&mut self, index: usize, attempt: u32, result: Result<Outcome>) {
        let now = self.now();
        let slot = &mut self.record.slots[index];
        if slot.runs != attempt {
            // The runtime's report of this run came first.
            return;
        }
        match result {
            Ok(Outcome::Unmet(error)) => {
                slot.starting = false;
                slot.unmet.fail(now, HOUSEKEEPING);
                let problem = Some(Problem::new("CreateContainerConfigError", &error));
                if std::mem::replace(&mut slot.problem, problem) != slot.problem {
                    self.tell(Severity::Warning, "Failed", error.message());
                }
                self.refuse(error);
            }
            Ok(_) => self.begin_run(index, now),
            Err(error) => {
                self.tell(Severity::Warning, "Failed", error.message());
                if is_inconclusive(&error) {
                    self.record.slots[index].unmet.fail(now, HOUSEKEEPING);
                } else if !self.record.is_provisional() {
                    self.count_run(index);
                    self.end_run(
                        index,
                        terminated(START_ERROR, "StartError", error.message(), now),
                    );
                } else {
                    self.record.slots[index].starting = false;
                }
                self.look_again();
                self.refuse(error);
            }
        }
    }

    fn acted(&mut self, index: usize, purpose: Purpose, result: Result<()>) {
        let name = self.name(index);
        let Some(run) = &mut self.record.slots[index].run else { return };
        match (purpose, result) {
            // A runtime that does not answer says nothing about the container.
            (_, Err(error)) if is_inconclusive(&error) && purpose != Purpose::PreStop => {
                run.prober_mut(purpose).began = None;
                self.housekeeping.fail(self.clock.now(), HOUSEKEEPING);
                self.look_again();
            }
            (Purpose::PostStart, Ok(())) => run.hooked = true,
            (Purpose::PostStart, Err(error)) => {
                let why = format!("its postStart hook failed: {error}");
                self.tell(
                    Severity::Warning,
                    "FailedPostStartHook",
                    format!("container {name}: {why}"),
                );
                self.stop_unhealthy(index, None, &why);
            }
            (Purpose::PreStop, result) => {
                run.stop.iter_mut().for_each(|stop| stop.hook_pending = false);
                if let Err(error) = result {
                    let message = format!("container {name}: its preStop hook failed: {error}");
                    self.tell(Severity::Warning, "FailedPreStopHook", message);
                }
            }
            (_, result) => self.count_probe(index, purpose, result),
        }
    }

    fn signalled(&mut self, index: usize, signal: Signal) {
        let (now, name) = (self.now(), self.name(index));
        (self.housekeeping, self.problem) = Default::default();
        let run = self.record.slots[index].run.as_mut();
        let Some(stop) = run.and_then(|run| run.stop.as_mut()) else { return };
        stop.killed |= signal == Signal::KILL;
        stop.signalled_at.get_or_insert(now);
        if std::mem::take(&mut stop.hook_pending) && !stop.grace.is_forced() {
            let message = format!("container {name}: its preStop hook outlasted the grace period");
            self.tell(Severity::Warning, "FailedPreStopHook", message);
        }
    }

    fn pause_changed(&mut self, paused: bool, result: Result<Outcome>) {
        self.wants_paused.take_if(|wanted| *wanted == paused);
        match result {
            Ok(_) => {
                self.generation += 1;
                self.set_paused(paused);
            }
            Err(error) => {
                let reason = if paused { "FailedPause" } else { "FailedResume" };
                self.tell(Severity::Warning, reason, error.message());
                self.housekeeping.fail(self.clock.now(), HOUSEKEEPING);
                self.look_again();
            }
        }
    }

    fn set_paused(&mut self, paused: bool) {
        let now = self.now();
        match (self.record.paused_since, paused) {
            (None, true) => {
                self.record.paused_since = Some(now);
                self.tell(Severity::Normal, "Paused", "its processes are frozen");
            }
            (Some(since), false) => {
                self.record.paused_since = None;
                let progress = self.record.last_progress.as_mut();
                progress.into_iter().for_each(|at| *at = now.min(*at + now.since(since)));
                self.tell(Severity::Normal, "Resumed", "its processes go on");
            }
            _ => {}
        }
    }

    fn housekeeping_failed(&mut self, task: Task, error: &Error) {
        self.housekeeping.fail(self.clock.now(), HOUSEKEEPING);
        let is_signal = matches!(task, Task::Signal { .. });
        self.note_problem(if is_signal { "FailedKill" } else { "CleanupFailed" }, error);
        if is_signal || (task == Task::Release && is_inconclusive(error)) {
            self.look_again();
        }
        // The creator should not wait for a cleanup that may take any time.
        if self.housekeeping.failures == 2 {
            self.effects.extend(self.refusal.clone().map(super::Effect::Refuse));
        }
    }

    fn cleaned(&mut self, task: Task, outcome: Outcome) {
        self.housekeeping = Backoff::default();
        self.problem.take_if(|problem| problem.reason != "FailedCreateSandbox");
        match (task, outcome) {
            (Task::Release, Outcome::Released(report)) => self.released(&report),
            (Task::Release, _) => self.released(&SandboxReport::default()),
            (Task::Vacate, _) => {
                self.record.gone = true;
                self.tell(Severity::Normal, "Deleted", "it is gone");
            }
            (Task::Sweep, _) => self.record.environment = Environment::Absent,
            _ => {
                self.forgotten = true;
                self.effects.push(super::Effect::Forget);
                self.effects.extend(self.refusal.take().map(super::Effect::Refuse));
            }
        }
    }

    fn released(&mut self, report: &SandboxReport) {
        report.containers.iter().for_each(|container| self.absorb(container));
        let now = self.now();
        for index in 0..self.record.slots.len() {
            // With no word of a start that was asked for, it must not be repeated.
            if self.record.slots[index].starting {
                self.count_run(index);
            } else if self.record.slots[index].run.is_none() {
                continue;
            }
            let run = self.record.slots[index].run.as_ref();
            let started_at = run.map_or(now, |run| run.started_at);
            let why = "its end was not seen: the machine restarted, or its monitor was killed";
            let end = terminated(KILLED, "ContainerStatusUnknown", why, now);
            self.end_run(index, Terminated { started_at, ..end });
        }
        self.record.environment = Environment::Released;
        self.record.attachment = None;
        self.record.paused_since = None;
        self.sight = Sight::Clear;
        self.generation += 1;
        self.start_over();
    }

    /// Decides what follows the loss of the environment, for a sandbox that was not ending.
    fn start_over(&mut self) {
        let nothing_ran = self.record.slots.iter().all(|slot| slot.runs == 0);
        if self.record.ending.is_some() || nothing_ran {
            return;
        }
        if self.spec().restart_policy == RestartPolicy::Never {
            if !self.main_slots().iter().all(|slot| slot.complete && slot.succeeded) {
                self.end(Duration::ZERO, None, true);
            }
        } else if !self.main_slots().iter().all(|slot| slot.complete) {
            // What init containers set up in the old environment went with it.
            for index in (0..self.record.slots.len())
                .filter(|index| self.role(*index) == Role::Init)
                .collect::<Vec<_>>()
            {
                self.record.slots[index].complete = false;
            }
        }
    }

    pub(super) fn observe(&mut self, generation: u64, report: Result<SandboxReport>) {
        let has_processes =
            matches!(self.record.environment, Environment::Ready | Environment::Dirty);
        let report = match report {
            Ok(report) => report,
            Err(error) => {
                if has_processes && std::mem::replace(&mut self.sight, Sight::Blind) != Sight::Blind
                {
                    self.tell(Severity::Warning, "RuntimeUnreachable", error.message());
                }
                return;
            }
        };
        report.containers.iter().for_each(|container| self.absorb(container));
        if generation != self.generation {
            if has_processes {
                self.effects.push(super::Effect::Inspect);
            }
            return;
        }
        if std::mem::replace(&mut self.sight, Sight::Clear) == Sight::Blind {
            self.housekeeping = Backoff::default();
        }
        if self.record.environment != Environment::Ready {
            return;
        }
        if report.alive {
            self.set_paused(report.paused);
            for container in 0..self.record.slots.len() {
                let attempt = self.record.slots[container].runs;
                let asking = self.in_flight.contains_key(&Task::Start { container, attempt });
                self.record.slots[container].starting &= asking;
            }
        } else {
            self.record.environment = Environment::Dirty;
            if self.any_running() && self.record.ending.is_none() {
                let message = "the machine restarted, or the sandbox's monitor was killed";
                self.tell(Severity::Warning, "SandboxLost", message);
                self.refuse(Error::internal(message));
            }
        }
    }
}
