//! The hibernation of an idle sandbox, which nobody has asked to pause.
//!
//! Callers see such a sandbox as running and ready. It is never left frozen in memory: if it cannot
//! be saved, it is thawed.

use super::{Effect, Machine, Task, state::RuntimeView};

impl Machine {
    /// Whether the sandbox is hibernated, or is being hibernated, because it was idle. A thaw wakes it.
    pub fn is_idle(&self) -> bool {
        self.record.idle
    }

    /// Whether the sandbox's processes are frozen or hibernated, for any cause but a snapshot.
    pub fn is_frozen(&self) -> bool {
        self.record.paused_since.is_some()
    }

    pub(super) fn is_paused(&self) -> bool {
        self.is_frozen() && !self.record.idle
    }

    /// Whether [`Input::HibernateIdle`](super::Input::HibernateIdle) would be heeded now.
    pub fn may_hibernate_idle(&self) -> bool {
        self.is_ready()
            && self.runtime_view == RuntimeView::Current
            && self.rollback_result().is_some()
            && !(self.record.is_provisional() || self.record.idle || self.is_drained())
            && !(self.may_be_frozen() || self.is_updating())
            // A probe that is under way could not be saved.
            && !self.is_doing(|task| matches!(task, Task::RunAction { .. }))
    }

    pub(super) fn hibernate_idle(&mut self, why: &str) {
        if self.may_hibernate_idle() {
            (self.record.idle, self.wants_hibernation, self.hibernation_error) = (true, true, None);
            self.inform("Idle", why);
            // Or else a restart would take the freeze for a pause.
            self.effects.push(Effect::Commit);
        }
    }

    /// Turns the freeze of an idle sandbox into a pause that was asked for.
    pub(super) fn end_idleness(&mut self) {
        if std::mem::take(&mut self.record.idle) {
            self.wants_hibernation = false;
            self.effects.push(Effect::Commit);
        }
    }

    pub(super) fn advance_idleness(&mut self) {
        if !self.record.idle || self.wants_hibernation || self.is_hibernated() {
            return;
        }
        self.wants_paused.take_if(|paused| *paused);
        if self.is_pausing() || self.runtime_view != RuntimeView::Current {
            return;
        }
        if !self.is_frozen() && self.record.unfinished_pause.is_none() {
            self.record.idle = false;
            // Or else a restart would undo a later pause.
            self.effects.push(Effect::Commit);
        } else if !self.is_ending_or_drained() {
            self.wants_paused = Some(false);
        }
    }
}
