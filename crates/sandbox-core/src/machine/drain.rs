//! Draining: a sandbox's processes stop gracefully, and start again as after a reboot.

use std::time::Duration;

use super::{
    Effect, Machine,
    record::Ending,
    slot::Problem,
    state::RuntimeView,
    stop::{Grace, StopCause},
};
use crate::{Error, ErrorKind, spec::RestartPolicy};

pub(super) const REASON: &str = "Drained";
pub(super) const MESSAGE: &str = "the node was drained";

impl Machine {
    /// Whether the sandbox was told to drain, and may still have processes.
    pub fn is_draining(&self) -> bool {
        self.is_drained() && self.may_have_processes()
    }

    pub(super) fn is_drained(&self) -> bool {
        self.drain.is_some()
    }

    /// Whether the sandbox's processes are to end, for good or for a drain.
    pub(super) fn is_ending_or_drained(&self) -> bool {
        self.is_ending() || self.is_drained()
    }

    pub(super) fn begin_drain(&mut self, asked: Option<Duration>) {
        self.fail_create(Error::new(ErrorKind::Unavailable, MESSAGE));
        let grace = Grace::new(self.now(), self.grace(asked));
        self.drain.get_or_insert(grace).shorten(grace);
        if self.is_ending() && self.may_have_processes() {
            self.end(self.grace(asked), None, false);
        }
    }

    /// The drain's grace period. It waits for a fresh report, since work may have finished unseen.
    pub(super) fn drain_in_force(&self) -> Option<Grace> {
        self.drain.filter(|_| self.runtime_view != RuntimeView::Stale && !self.is_ending())
    }

    pub(super) fn advance_drain(&mut self) {
        let Some(grace) = self.drain_in_force() else { return self.pause_again() };
        if self.is_dormant() {
            return;
        }
        let slots = &self.record.slots;
        let has_begun = slots.iter().any(|slot| slot.runs > 0 || slot.starting);
        if has_begun && self.spec().restart_policy == RestartPolicy::Never {
            let cause = Some(Problem::new(REASON, MESSAGE));
            self.record.ending = Some(Ending { grace, cause, failed: true });
            return self.effects.push(Effect::Commit);
        }
        // Or else a crash could take an exit at our signal for the end of the work.
        if slots.iter().any(|slot| slot.run.as_ref().is_some_and(|run| run.stop.is_none())) {
            self.effects.push(Effect::Commit);
        }
        let is_paused = self.record.paused_since.is_some() || self.wants_paused == Some(true);
        self.record.pause_after_drain |= is_paused && !self.record.idle && self.keeps_files();
        self.stop_all(grace, StopCause::Replaced, MESSAGE);
    }

    /// A sandbox that a drain has thawed comes back as it would after a reboot.
    fn pause_again(&mut self) {
        if self.record.pause_after_drain && !self.is_ending_or_drained() && !self.any_running() {
            self.wants_paused = Some(true);
        }
    }
}
