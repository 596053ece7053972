//! Which tasks should be running.

use std::collections::BTreeSet;

use super::{
    Effect, Machine, Purpose, Sight, Task,
    container::{Role, Slot},
    probe::PROBES,
    record::Environment,
    stop::Move,
};
use crate::{
    Signal,
    spec::{Medium, VolumeSource},
};

impl Machine {
    /// Cancels what is no longer wanted, and starts what is.
    pub(super) fn schedule(&mut self) {
        let wanted = self.wanted();
        let unwanted = self.in_flight.keys().filter(|task| !wanted.contains(task));
        for task in unwanted.copied().collect::<Vec<_>>() {
            self.cancel(task);
        }
        for task in wanted {
            if !self.in_flight.contains_key(&task) {
                self.perform(task);
            }
        }
    }

    pub(super) fn cancel(&mut self, task: Task) {
        if !task.is_cancellable() || self.in_flight.get(&task) != Some(&false) {
            return;
        }
        self.in_flight.insert(task, true);
        self.effects.push(Effect::Cancel(task));
        self.note_probe(task, false);
    }

    fn perform(&mut self, task: Task) {
        match task {
            Task::Prepare => {
                self.record.environment = Environment::Dirty;
                self.files_outdated = false;
            }
            Task::Refresh => self.files_outdated = false,
            Task::Start { container, .. } => {
                self.record.slots[container].starting = true;
                self.record.slots[container].outdated = false;
                if !self.record.is_provisional() {
                    self.effects.push(Effect::Commit);
                }
            }
            _ => self.note_probe(task, true),
        }
        self.in_flight.insert(task, false);
        self.effects.push(Effect::Perform(task));
    }

    fn note_probe(&mut self, task: Task, began: bool) {
        let now = self.now();
        if let Task::Act { container, attempt, purpose } = task
            && PROBES.contains(&purpose)
            && self.record.slots[container].attempt() == attempt
            && let Some(run) = &mut self.record.slots[container].run
        {
            run.prober_mut(purpose).began = began.then_some(now);
            // Sets the alarm for its time-out.
            self.probe_timed_out(container, purpose);
        }
    }

    fn is_doing(&self, matches: impl Fn(&Task) -> bool) -> bool {
        self.in_flight.keys().any(matches)
    }

    fn wanted(&self) -> BTreeSet<Task> {
        let mut wanted = BTreeSet::new();
        let is_pull = |task: &Task| matches!(task, Task::Pull { .. });
        let ending = self.record.ending.is_some();
        let may_retry = || self.clock.reached(self.housekeeping.not_before);
        if !ending {
            wanted.extend(self.pulls());
        }
        match self.record.environment {
            Environment::Absent if !ending && self.clock.reached(self.setup.not_before) => {
                wanted.insert(Task::Prepare);
            }
            Environment::Absent => {}
            Environment::Ready if !self.only_killing_is_left() => self.run_containers(&mut wanted),
            Environment::Ready | Environment::Dirty => {
                let undisturbed = !self.is_doing(|task| !is_pull(task));
                wanted.extend((undisturbed && may_retry()).then_some(Task::Release));
            }
            Environment::Released => wanted.extend(may_retry().then_some(Task::Sweep)),
        }
        if self.is_deleted() && self.has_ended() && !self.is_doing(is_pull) && may_retry() {
            if !self.record.gone {
                wanted.insert(Task::Vacate);
            } else if self.record.environment == Environment::Absent {
                wanted.insert(Task::Purge);
            }
        }
        wanted
    }

    fn pulls(&self) -> impl Iterator<Item = Task> {
        let due = |slot: &Slot| {
            let idle = !slot.complete && !slot.starting && slot.run.is_none() && !*slot.pulled;
            idle && self.clock.reached(slot.pulls.not_before.max(slot.crashes.not_before))
        };
        let slots = self.record.slots.iter().enumerate();
        slots.filter(move |(_, slot)| due(slot)).map(|(container, _)| Task::Pull { container })
    }

    fn only_killing_is_left(&self) -> bool {
        let Some(ending) = &self.record.ending else { return false };
        // A start that is under way may yet give a container that is owed its grace.
        let starting = self.record.slots.iter().any(|slot| slot.starting);
        let running = (0..self.record.slots.len()).filter_map(|index| self.next_move(index));
        ending.grace.is_forced()
            || (!starting && running.into_iter().all(|next| next == Move::Kill))
    }

    fn run_containers(&self, wanted: &mut BTreeSet<Task>) {
        let starting = self.is_doing(|task| matches!(task, Task::Start { .. }));
        let pausing = self.is_doing(|task| matches!(task, Task::SetPaused(_)));
        let may_retry = || self.clock.reached(self.housekeeping.not_before);
        if let Some(paused) = self.wants_paused.filter(|_| !starting && !pausing && may_retry()) {
            wanted.insert(Task::SetPaused(paused));
        }
        let frozen = self.record.paused_since.is_some() || self.wants_paused.is_some() || pausing;
        let clear = self.sight == Sight::Clear;
        for (container, slot) in self.record.slots.iter().enumerate() {
            let attempt = slot.attempt();
            let act = |purpose| Task::Act { container, attempt, purpose };
            // A hook that has begun is not run twice for a pause or a moment of doubt.
            let hook = |purpose| {
                let may_begin = || clear && !frozen && may_retry();
                Some(act(purpose)).filter(|task| self.in_flight.contains_key(task) || may_begin())
            };
            let signal =
                |signal| may_retry().then_some(Task::Signal { container, attempt, signal });
            match (&slot.run, self.next_move(container)) {
                (None, _) if clear && !frozen && self.may_start(container) => {
                    wanted.insert(Task::Start { container, attempt: slot.runs });
                }
                (None, _) | (_, Some(Move::Wait)) => {}
                (_, Some(Move::Hook)) => wanted.extend(hook(Purpose::PreStop)),
                (_, Some(Move::Signal)) => wanted.extend(signal(self.stop_signal(container))),
                (Some(run), Some(Move::Kill)) => {
                    let sent = run.stop.as_ref().is_some_and(|stop| stop.killed);
                    wanted.extend(signal(Signal::KILL).filter(|_| !sent));
                }
                (Some(run), None) if !run.hooked => wanted.extend(hook(Purpose::PostStart)),
                (Some(_), None) if clear && !frozen => {
                    let due = PROBES.into_iter().filter(|each| self.wants_probe(container, *each));
                    wanted.extend(
                        due.map(act)
                            .filter(|task| self.in_flight.contains_key(task) || may_retry()),
                    );
                }
                (Some(_), None) => {}
            }
        }
        let has_files = || self.spec().volumes.iter().any(|volume| volume.source.is_generated());
        if self.record.ending.is_none() && self.files_outdated && clear && has_files() {
            wanted.insert(Task::Refresh);
        }
        if self.record.ending.is_none()
            && self.has_limited_disk()
            && self.clock.reached(self.next_measurement)
        {
            wanted.insert(Task::Measure);
        }
    }

    fn has_limited_disk(&self) -> bool {
        self.spec().volumes.iter().any(|volume| {
            matches!(&volume.source, VolumeSource::EmptyDir(dir) if dir.medium == Medium::Disk && dir.size_limit.is_some())
        })
    }

    fn stop_signal(&self, index: usize) -> Signal {
        let own = self.spec().container(index).lifecycle.stop_signal;
        own.or(self.record.slots[index].stop_signal).unwrap_or(Signal::TERM)
    }

    /// `None` unless the container is being stopped.
    fn next_move(&self, index: usize) -> Option<Move> {
        let stop = self.record.slots[index].run.as_ref()?.stop.as_ref()?;
        let serves_others = self.role(index) == Role::Sidecar
            && self.record.ending.is_some()
            && self.record.slots[index + 1..]
                .iter()
                .any(|slot| slot.run.is_some() || slot.starting);
        Some(stop.next_move(&self.clock, !serves_others))
    }

    fn may_start(&self, index: usize) -> bool {
        let slots = &self.record.slots;
        let slot = &slots[index];
        self.record.ending.is_none()
            && *slot.pulled
            && !slot.complete
            && !slot.starting
            && (0..index).all(|earlier| self.makes_way(earlier, index))
            && self.clock.reached(slot.unmet.not_before)
    }

    /// Whether a container lets a later one start.
    pub(super) fn makes_way(&self, index: usize, later: usize) -> bool {
        let slot = &self.record.slots[index];
        let is_restart = self.record.slots[later].runs > 0;
        match self.role(index) {
            Role::Init => slot.complete && slot.succeeded,
            // A sidecar that is down holds up no restart, unless the whole sandbox starts over.
            Role::Sidecar => {
                slot.run.as_ref().is_some_and(|run| run.is_up())
                    || (is_restart && slot.problem.is_some())
            }
            // Containers start in order, but one that is in trouble is passed over.
            Role::Main => is_restart || slot.has_run() || slot.problem.is_some(),
        }
    }
}
