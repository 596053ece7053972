//! One container across its runs.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Machine, Purpose,
    probe::Prober,
    record::{Problem, Volatile},
    stop::{Cause, Grace, Stop},
};
use crate::{
    Error, ErrorKind, Severity, Signal, Timestamp,
    adapter::ContainerReport,
    backoff::{Backoff, STABLE_AFTER, WORKLOAD},
    spec::RestartPolicy,
    status::Terminated,
};

pub(super) const KILLED: i32 = 128 + Signal::KILL.number();

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Slot {
    /// How many runs there were, which is also the number of the next.
    pub(super) runs: u32,
    /// The next run was asked for, and may exist.
    pub(super) starting: bool,
    /// The image changed while that run was being started.
    pub(super) outdated: bool,
    pub(super) run: Option<Run>,
    /// The last two runs that ended, the later one first.
    pub(super) ends: [Option<Terminated>; 2],
    /// It does not run again.
    pub(super) complete: bool,
    pub(super) succeeded: bool,
    pub(super) image_id: String,
    pub(super) stop_signal: Option<Signal>,
    pub(super) crashes: Backoff,
    pub(super) pulls: Backoff,
    /// Why it waits, if not for its turn.
    pub(super) problem: Option<Problem>,
    #[serde(skip)]
    pub(super) pulled: Volatile<bool>,
    #[serde(skip)]
    pub(super) unmet: Volatile<Backoff>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Run {
    pub(super) started_at: Timestamp,
    /// It is past its `postStart` hook.
    pub(super) hooked: bool,
    /// It is past its startup probe.
    pub(super) started: bool,
    /// Its readiness probe passes, or it has none.
    pub(super) ready: bool,
    pub(super) oom_kills: u64,
    pub(super) stop: Option<Stop>,
    #[serde(skip)]
    probers: Volatile<[Prober; 3]>,
}

fn prober_index(purpose: Purpose) -> usize {
    usize::from(purpose == Purpose::Readiness) + 2 * usize::from(purpose == Purpose::Liveness)
}

impl Run {
    pub(super) fn prober(&self, purpose: Purpose) -> &Prober {
        &self.probers[prober_index(purpose)]
    }

    pub(super) fn prober_mut(&mut self, purpose: Purpose) -> &mut Prober {
        &mut self.probers[prober_index(purpose)]
    }

    pub(super) fn is_up(&self) -> bool {
        self.hooked && self.started
    }

    pub(super) fn is_ready(&self) -> bool {
        self.is_up() && self.ready && self.stop.is_none()
    }
}

impl Slot {
    /// The number of the current run, or else of the last.
    pub(super) fn attempt(&self) -> u32 {
        self.runs.saturating_sub(1)
    }

    /// Whether its program has run, at least past `postStart`.
    pub(super) fn has_run(&self) -> bool {
        self.ends[0].is_some() || self.run.as_ref().is_some_and(|run| run.hooked)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Init,
    Sidecar,
    Main,
}

pub(super) fn terminated(code: i32, reason: &str, message: &str, at: Timestamp) -> Terminated {
    Terminated {
        exit_code: code,
        reason: reason.to_owned(),
        message: message.to_owned(),
        started_at: at,
        finished_at: at,
    }
}

impl Machine {
    pub(super) fn role(&self, index: usize) -> Role {
        match self.spec().init_containers.get(index) {
            None => Role::Main,
            Some(container) if container.restart_policy.is_some() => Role::Sidecar,
            Some(_) => Role::Init,
        }
    }

    pub(super) fn name(&self, index: usize) -> String {
        self.spec().container(index).name.clone()
    }

    pub(super) fn main_slots(&self) -> &[Slot] {
        &self.record.slots[self.spec().init_containers.len()..]
    }

    /// Uses up the number of a run.
    pub(super) fn count_run(&mut self, index: usize) {
        let slot = &mut self.record.slots[index];
        slot.runs += 1;
        slot.starting = false;
        slot.problem = None;
        *slot.pulled = false;
        *slot.unmet = Backoff::default();
    }

    pub(super) fn begin_run(&mut self, index: usize, started_at: Timestamp) {
        self.count_run(index);
        let container = self.record.sandbox.spec.container(index);
        let run = Run {
            started_at,
            hooked: container.lifecycle.post_start.is_none(),
            started: container.startup_probe.is_none(),
            ready: container.readiness_probe.is_none(),
            ..Run::default()
        };
        self.record.slots[index].run = Some(run);
        if self.record.slots[index].runs == 1 {
            self.note_progress();
        }
        self.tell(Severity::Normal, "Started", format!("started container {}", self.name(index)));
        if std::mem::take(&mut self.record.slots[index].outdated) {
            self.replace_image(index);
        }
    }

    /// Takes in the runtime's word on a container. Old news changes nothing.
    pub(super) fn absorb(&mut self, report: &ContainerReport) {
        let Some(index) = self.spec().all_containers().position(|each| each.name == report.name)
        else {
            return;
        };
        let slot = &self.record.slots[index];
        if slot.starting && report.attempt == slot.runs {
            self.begin_run(index, report.started_at);
        }
        let slot = &mut self.record.slots[index];
        if slot.runs == 0 || report.attempt != slot.attempt() {
            return;
        }
        let out_of_memory = |code| code == KILLED && report.oom_kills > 0;
        let Some(run) = &mut slot.run else {
            // The kernel's count of kills can trail the exit.
            let end = slot.ends[0].as_mut().filter(|end| end.reason == "Error");
            if let Some(end) = end.filter(|end| out_of_memory(end.exit_code)) {
                end.reason = "OOMKilled".to_owned();
            }
            return;
        };
        // A kill from before we sent SIGKILL is not what ended it.
        let we_killed = run.stop.is_some() && report.oom_kills == run.oom_kills;
        if report.oom_kills > run.oom_kills {
            run.oom_kills = report.oom_kills;
            let message =
                format!("container {} ran out of memory; a process was killed", report.name);
            self.tell(Severity::Warning, "OOMKilled", message);
        }
        if let Some(exit) = report.exit {
            let reason = match exit.code {
                0 => "Completed",
                code if out_of_memory(code) && !we_killed => "OOMKilled",
                _ => "Error",
            };
            let end = terminated(exit.code, reason, &report.message, exit.at);
            self.end_run(index, Terminated { started_at: report.started_at, ..end });
        }
    }

    /// Records the end of a run, and decides whether there is another.
    pub(super) fn end_run(&mut self, index: usize, end: Terminated) {
        let (name, role, policy) = (self.name(index), self.role(index), self.spec().restart_policy);
        let severity = if end.exit_code == 0 { Severity::Normal } else { Severity::Warning };
        let how = format!("container {name} exited with code {} ({})", end.exit_code, end.reason);
        self.tell(severity, "Exited", &how);

        let ending = self.record.ending.is_some();
        let slot = &mut self.record.slots[index];
        let cause = slot.run.take().and_then(|run| run.stop).map(|stop| stop.cause);
        slot.succeeded = end.exit_code == 0 && cause != Some(Cause::Unhealthy);
        let replaced = cause == Some(Cause::Replaced);
        slot.complete = match (role, policy) {
            _ if ending => true,
            _ if replaced => false,
            (Role::Sidecar, _) | (Role::Main, RestartPolicy::Always) => false,
            (_, RestartPolicy::Never) => true,
            _ => slot.succeeded,
        };
        if replaced || end.finished_at.since(end.started_at) >= STABLE_AFTER {
            slot.crashes = Backoff::default();
        }
        let mut wait = Duration::ZERO;
        if !slot.complete && !replaced {
            wait = slot.crashes.fail(end.finished_at, WORKLOAD);
        }
        slot.ends = [Some(end), slot.ends[0].take()];
        let blocks_the_rest = role != Role::Main && !slot.succeeded;
        if !wait.is_zero() {
            let message = format!("back-off {}s restarting container {name}", wait.as_secs());
            slot.problem = Some(Problem::new("CrashLoopBackOff", &message));
            self.tell(Severity::Warning, "BackOff", message);
        }
        if blocks_the_rest {
            self.refuse(Error::new(ErrorKind::FailedPrecondition, format_args!("init {how}")));
        }
    }

    /// Begins to stop a container that runs, or shortens a stop that has begun.
    pub(super) fn stop_container(&mut self, index: usize, grace: Grace, cause: Cause, why: &str) {
        let hook_pending = self.spec().container(index).lifecycle.pre_stop.is_some();
        let Some(run) = &mut self.record.slots[index].run else { return };
        if let Some(stop) = &mut run.stop {
            return stop.grace.shorten(grace);
        }
        run.stop = Some(Stop { grace, cause, hook_pending, signalled_at: None, killed: false });
        let message = format!("stopping container {}: {why}", self.name(index));
        self.tell(Severity::Normal, "Killing", message);
    }

    pub(super) fn stop_unhealthy(&mut self, index: usize, grace: Option<Duration>, why: &str) {
        let message = format!("container {} was stopped: {why}", self.name(index));
        self.refuse(Error::new(ErrorKind::FailedPrecondition, message));
        let grace = Grace::new(self.now(), self.grace(grace));
        self.stop_container(index, grace, Cause::Unhealthy, why);
    }
}
