//! Changes that follow from the state and the time alone.

use std::time::Duration;

use super::{
    Admission, Effect, Machine, Task,
    container::Role,
    probe::PROBES,
    record::SetupState,
    slot::{ContainerSlot, Problem},
    state::RuntimeView,
    stop::{Grace, StopCause},
};
use crate::{Error, ErrorKind, Timestamp, spec::ShutdownPolicy, status::Phase};

impl Machine {
    pub(super) fn advance(&mut self) {
        self.time_out_probes();
        self.acknowledge_if_started();
        self.enforce_active_deadline();
        self.advance_update();
        self.enforce_shutdown_time();
        self.end_if_done();
        self.advance_hibernation();
        self.advance_idleness();
        self.advance_drain();
        self.advance_update();
        self.stop_containers();
        if self.is_ready() {
            self.record.last_progress = None;
        }
        if self.has_ended() && self.spec().auto_remove && !self.is_deleted() {
            self.mark_deleted(Duration::ZERO);
        }
        self.advance_snapshots();
    }

    pub(super) fn is_deleted(&self) -> bool {
        self.sandbox().metadata.deletion_timestamp.is_some()
    }

    /// Whether the sandbox is over, and its processes are known to be gone.
    pub(super) fn has_ended(&self) -> bool {
        self.is_ending() && !self.may_have_processes()
    }

    pub(super) fn is_ready(&self) -> bool {
        let serving = |(index, slot): (usize, &ContainerSlot)| {
            self.role(index) == Role::Init || slot.run.as_ref().is_some_and(|run| run.is_ready())
        };
        self.record.setup == SetupState::Ready
            && !self.is_ending()
            && !self.is_hibernated()
            && self.record.slots.iter().enumerate().all(serving)
    }

    pub(super) fn note_progress(&mut self) {
        let now = self.now();
        self.record.last_progress.iter_mut().for_each(|at| *at = now);
    }

    /// Ends the sandbox as failed, unless it is ending already.
    pub(super) fn fail(&mut self, reason: &str, message: &str) {
        if !self.is_ending() {
            self.warn(reason, message);
            self.end(self.grace(None), Some(Problem::new(reason, message)), true);
            self.effects.push(Effect::Commit);
        }
    }

    fn time_out_probes(&mut self) {
        for container in 0..self.record.slots.len() {
            for purpose in PROBES {
                let Some(limit) = self.probe_timed_out(container, purpose) else { continue };
                let attempt = self.record.slots[container].attempt();
                let error =
                    Error::new(ErrorKind::DeadlineExceeded, format_args!("no answer in {limit}s"));
                self.count_probe(container, purpose, Err(error));
                self.cancel(Task::RunAction { container, attempt, purpose });
            }
        }
    }

    fn acknowledge_if_started(&mut self) {
        if !self.record.is_provisional() || self.is_deleted() {
            return;
        }
        let admitted = match self.record.admission {
            Admission::OnceReady(_) => self.is_ready(),
            _ => self.main_slots().iter().all(ContainerSlot::has_run),
        };
        // The creator is handed what the start returns, so the start has to have returned.
        if admitted && !self.is_start_in_flight() {
            self.record.admission = Admission::Persistent;
            self.effects.extend([Effect::Commit, Effect::Acknowledge]);
        } else if let Admission::OnceReady(deadline) = self.record.admission
            && self.clock.reached(deadline)
        {
            let message =
                format_args!("the sandbox was not ready in time: {}", self.not_ready_reason());
            self.fail_create(Error::new(ErrorKind::DeadlineExceeded, message));
        }
    }

    fn enforce_active_deadline(&mut self) {
        let Some(seconds) = self.spec().active_deadline_seconds else { return };
        let deadline = self.sandbox().metadata.creation_timestamp + Duration::from_secs(seconds);
        // The work may have finished in time, unseen.
        let is_known = self.runtime_view != RuntimeView::Stale;
        if !self.is_ending()
            && self.clock.reached(deadline)
            && is_known
            && !self.finished_by(deadline)
        {
            self.fail("DeadlineExceeded", &format!("it was active for more than {seconds}s"));
        }
    }

    fn finished_by(&self, time: Timestamp) -> bool {
        self.main_slots().iter().all(|slot| {
            slot.complete && slot.last_exits[0].as_ref().is_some_and(|end| end.finished_at <= time)
        })
    }

    fn enforce_shutdown_time(&mut self) {
        let (shutdown, policy) = (self.spec().shutdown_time, self.spec().shutdown_policy);
        let matters = match policy {
            ShutdownPolicy::Retain => !self.is_ending(),
            ShutdownPolicy::Delete => !self.is_deleted(),
            ShutdownPolicy::Pause | ShutdownPolicy::Hibernate => {
                return self.pause_at_shutdown_time();
            }
        };
        if let Some(time) = shutdown.filter(|time| matters && self.clock.reached(*time)) {
            let message = format!("its shutdown time, {time}, has passed");
            self.inform("SandboxExpired", &message);
            self.end(self.grace(None), Some(Problem::new("SandboxExpired", &message)), false);
            if policy == ShutdownPolicy::Delete {
                self.mark_deleted(self.grace(None));
            }
            self.effects.push(Effect::Commit);
        }
    }

    fn end_if_done(&mut self) {
        if !self.is_ending() && !self.is_start_in_flight() {
            let init_failed = (self.record.slots.iter().enumerate()).any(|(index, slot)| {
                self.role(index) == Role::Init && slot.complete && !slot.succeeded
            });
            if init_failed || self.main_slots().iter().all(|slot| slot.complete) {
                self.end(self.grace(None), None, init_failed);
            }
        }
        if let Some(ending) = &self.record.ending
            && self.create_error.is_none()
        {
            let why = ending.cause.as_ref().map_or("its containers exited", |cause| &cause.message);
            let message = format_args!("the sandbox ended before it was ready: {why}");
            self.fail_create(Error::precondition(message));
        }
    }

    fn stop_containers(&mut self) {
        let Some(ending) = &self.record.ending else { return };
        let grace = ending.grace;
        let why = match &ending.cause {
            Some(cause) => cause.message.clone(),
            None if self.is_deleted() => "the sandbox is being deleted".to_owned(),
            None => "the sandbox has finished".to_owned(),
        };
        self.stop_all(grace, StopCause::Ending, &why);
    }

    pub(super) fn stop_all(&mut self, grace: Grace, cause: StopCause, why: &str) {
        for index in 0..self.record.slots.len() {
            self.stop_container(index, grace, cause, why);
        }
        // A frozen process cannot act on its stop signal.
        let thaw = self.record.paused_since.is_some()
            && !grace.is_forced()
            && !self.clock.reached(grace.deadline);
        self.wants_paused = thaw.then_some(false);
    }

    pub(super) fn final_phase(&self) -> Phase {
        let failed = self.record.ending.as_ref().is_some_and(|ending| ending.failed);
        let succeeded = self.main_slots().iter().all(|slot| slot.succeeded);
        if succeeded && !failed { Phase::Succeeded } else { Phase::Failed }
    }
}
