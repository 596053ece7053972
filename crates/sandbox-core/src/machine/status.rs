//! Derives what callers see from the machine's state.

use std::time::Duration;

use super::{
    Machine,
    container::Role,
    drain,
    record::SetupState,
    slot::{ContainerSlot, FAILED_SETUP, Problem},
    state::RuntimeView,
};
use crate::status::{
    Condition, ContainerState, ContainerStatus, Phase, Running, SandboxStatus, Waiting,
};

const STALLED: &str = "ProgressDeadlineExceeded";

impl Machine {
    pub(super) fn update_status(&mut self) {
        let mut statuses: Vec<_> =
            (0..self.record.slots.len()).map(|index| self.container_status(index)).collect();
        let cause = self.record.ending.as_ref().and_then(|ending| ending.cause.as_ref());
        // Why it ends matters more than a setup that is not tried again.
        let problem =
            self.problem.as_ref().filter(|each| cause.is_none() || each.reason != FAILED_SETUP);
        let unfinished = self.record.unfinished_pause.map(|paused| match paused {
            true => Problem::new("PauseIncomplete", "the last pause did not finish"),
            false => Problem::new("ResumeIncomplete", "the last resume did not finish"),
        });
        let why =
            problem.or(cause).or(self.record.hibernation_problem.as_ref()).cloned().or(unfinished);
        let attachment = self.record.attachment.as_ref();
        let status = SandboxStatus {
            phase: self.phase(),
            reason: why.as_ref().map(|why| why.reason.clone()).unwrap_or_default(),
            message: why.map(|why| why.message).unwrap_or_default(),
            conditions: self.conditions(),
            ip: attachment.map(|attachment| attachment.ip),
            ports: attachment.map(|attachment| attachment.ports.clone()).unwrap_or_default(),
            paused: self.is_paused(),
            hibernated: self.is_hibernated(),
            container_statuses: statuses.split_off(self.spec().init_containers.len()),
            init_container_statuses: statuses,
        };
        let stall = |status: &SandboxStatus| {
            let found = status.conditions.iter().find(|condition| condition.reason == STALLED);
            found.map(|condition| condition.message.clone())
        };
        if let (None, Some(message)) = (stall(&self.sandbox().status), stall(&status)) {
            self.warn(STALLED, message);
        }
        self.record.sandbox.status = status;
    }

    fn phase(&self) -> Phase {
        match self.sandbox().status.phase {
            phase if phase.is_terminal() => phase,
            _ if self.has_ended() => self.final_phase(),
            _ if self.runtime_view == RuntimeView::Unreachable => Phase::Unknown,
            _ if self.main_slots().iter().all(ContainerSlot::has_run) => Phase::Running,
            _ => Phase::Pending,
        }
    }

    fn is_initialized(&self) -> bool {
        let inits = self.spec().init_containers.len();
        self.main_slots().iter().any(|slot| slot.runs > 0)
            || (0..inits).all(|index| self.lets_start(index, inits))
    }

    fn conditions(&self) -> Vec<Condition> {
        let unready = |reason: &str| Some(Problem::new(reason, self.not_ready_reason()));
        let containers = match self.phase() {
            Phase::Succeeded => Some(Problem::new("PodCompleted", "")),
            Phase::Failed => Some(Problem::new("PodFailed", "")),
            Phase::Unknown => {
                Some(Problem::new("RuntimeUnreachable", "the runtime does not answer"))
            }
            _ if self.is_ending() => Some(Problem::new("Terminating", "")),
            _ if self.is_ready() || (self.is_idle() && self.is_hibernated()) => None,
            _ if self.is_hibernated() => Some(Problem::new("Hibernated", "")),
            _ => unready("ContainersNotReady"),
        };
        let ready = match self.stalled_for() {
            Some(seconds) => Some(Problem::new(
                STALLED,
                format_args!("no progress for {seconds}s: {}", self.not_ready_reason()),
            )),
            None if containers.is_none() && self.is_paused() => Some(Problem::new("Paused", "")),
            None => containers.clone(),
        };
        let initialized = unready("ContainersNotInitialized").filter(|_| !self.is_initialized());
        [("Initialized", initialized), ("ContainersReady", containers), ("Ready", ready)]
            .map(|(kind, problem)| self.condition(kind, problem))
            .into()
    }

    fn condition(&self, kind: &str, problem: Option<Problem>) -> Condition {
        let before = &self.sandbox().status.conditions;
        let condition = Condition::following(before, kind, problem.is_none(), self.now());
        match problem {
            Some(problem) => condition.because(&problem.reason, &problem.message),
            None => condition,
        }
    }

    /// The progress deadline, if it has passed. Time stands still during a pause.
    fn stalled_for(&self) -> Option<u64> {
        let seconds = self.spec().progress_deadline_seconds.filter(|_| !self.is_ending())?;
        let deadline = self.record.last_progress? + Duration::from_secs(seconds);
        let passed = match self.record.paused_since {
            Some(since) => since >= deadline,
            None => self.clock.reached(deadline),
        };
        passed.then_some(seconds)
    }

    /// The first step that keeps the sandbox from being ready.
    pub(super) fn not_ready_reason(&self) -> String {
        if self.is_drained() && !self.is_ending() {
            return drain::MESSAGE.to_owned();
        }
        if self.record.setup != SetupState::Ready && !self.is_ending() {
            return match &self.problem {
                Some(problem) => format!("setting up the sandbox: {}", problem.message),
                None => "setting up the sandbox".to_owned(),
            };
        }
        let mut steps = self.record.slots.iter().enumerate().filter_map(|(index, slot)| {
            let container = self.spec().container(index);
            let step = match (&slot.run, &slot.problem) {
                _ if self.role(index) == Role::Init && slot.is_done() => {
                    return None;
                }
                (None, Some(problem)) => format!("{}: {}", problem.reason, problem.message),
                (None, None) if slot.complete => "it has ended".to_owned(),
                (None, None) if !*slot.pulled && !slot.starting => {
                    format!("pulling image {}", container.image)
                }
                (None, None) => "starting".to_owned(),
                (Some(_), _) if self.role(index) == Role::Init => "it has not finished".to_owned(),
                (Some(run), _) if run.stop.is_some() => "stopping".to_owned(),
                (Some(run), _) if !run.post_start_done => {
                    "its postStart hook has not returned".to_owned()
                }
                (Some(run), _) if !run.started => "its startup probe has not passed".to_owned(),
                (Some(run), _) if !run.ready => "its readiness probe has not passed".to_owned(),
                (Some(_), _) => return None,
            };
            Some(format!("container {}: {step}", container.name))
        });
        steps.next().unwrap_or_default()
    }

    fn container_status(&self, index: usize) -> ContainerStatus {
        let (container, slot) = (self.spec().container(index), &self.record.slots[index]);
        let waiting = |reason: &str, message: &str| {
            ContainerState::Waiting(Waiting { reason: reason.into(), message: message.into() })
        };
        let [last, before_last] =
            slot.last_exits.clone().map(|end| end.map(ContainerState::Terminated));
        let over = slot.complete || self.is_ending();
        let (state, last_state) = match (&slot.run, last, &slot.problem) {
            (Some(run), last, _) if run.post_start_done => {
                (ContainerState::Running(Running { started_at: run.started_at }), last)
            }
            (Some(_), last, _) => {
                (waiting("PostStartHook", "its postStart hook has not returned"), last)
            }
            (None, Some(last), _) if over => (last, before_last),
            (None, last, _) if self.is_drained() && !over => {
                (waiting(drain::REASON, drain::MESSAGE), last)
            }
            (None, last, Some(problem)) => (waiting(&problem.reason, &problem.message), last),
            (None, last, None) if self.is_initialized() => (waiting("ContainerCreating", ""), last),
            (None, last, None) => (waiting("PodInitializing", ""), last),
        };
        let run = slot.run.as_ref();
        ContainerStatus {
            name: container.name.clone(),
            image: container.image.clone(),
            image_id: slot.image_id.clone(),
            state,
            last_state,
            ready: match self.role(index) {
                Role::Init => slot.is_done(),
                Role::Sidecar | Role::Main => run.is_some_and(|run| run.is_ready()),
            },
            started: run.is_some_and(|run| run.is_up()),
            restart_count: slot.attempt(),
        }
    }
}
