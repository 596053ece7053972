//! Which tasks should be running.

use std::{collections::BTreeSet, time::Duration};

use super::{
    ActionPurpose, Effect, Machine, Task,
    container::Role,
    hibernation::{Checkpoint, Memory},
    probe::PROBES,
    record::SetupState,
    slot::{ContainerSlot, Run},
    state::RuntimeView,
    stop::StopStep,
};
use crate::{
    Signal,
    spec::{Medium, VolumeSource},
};

const MEASURE_EVERY: Duration = Duration::from_secs(5);

/// As in Kubernetes, a limit of zero is none.
fn is_limited_disk(source: &VolumeSource) -> bool {
    let VolumeSource::EmptyDir(dir) = source else { return false };
    dir.medium == Medium::Disk && dir.size_limit.as_ref().is_some_and(|limit| limit.units() > 0)
}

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
                // An older record would take this set-up for the one that it replaces.
                let is_first = self.generation == 0;
                if !is_first && !self.record.is_provisional() {
                    self.effects.push(Effect::Commit);
                }
                self.record.setup = SetupState::Partial;
                self.files_outdated = false;
            }
            Task::TakeSnapshot { snapshot, freeze } => {
                let saves =
                    matches!(self.memory_to_snapshot(snapshot), Ok(Some(Memory::Running(_))));
                if saves {
                    self.record.checkpoint = Checkpoint::Obsolete;
                }
                self.record.needs_thaw |= freeze;
                self.effects.extend((freeze || saves).then_some(Effect::Commit));
            }
            Task::Save { .. } => {
                self.record.checkpoint = Checkpoint::Obsolete;
                self.effects.push(Effect::Commit);
            }
            Task::Restore { .. } => {
                (self.record.checkpoint, self.files_outdated) = (Checkpoint::Restoring, true);
                self.effects.push(Effect::Commit);
            }
            // The processes must not end before their checkpoint is known to count.
            Task::KillProcesses if self.is_hibernated() => self.effects.push(Effect::Commit),
            // An older record may count on the checkpoint.
            Task::RemoveCheckpoint => self.effects.push(Effect::Commit),
            Task::RefreshVolumes => self.files_outdated = false,
            Task::Start { container, .. } => {
                self.record.pause_after_drain = false;
                self.record.slots[container].starting = true;
                self.record.slots[container].outdated = false;
                self.record.slots[..container].iter_mut().for_each(|slot| slot.passed = true);
                if !self.record.is_provisional() {
                    self.effects.push(Effect::Commit);
                }
            }
            Task::Signal { container, signal: Signal::KILL, .. } => {
                self.record.slots[container].note_kill()
            }
            Task::KillProcesses => self.record.slots.iter_mut().for_each(ContainerSlot::note_kill),
            _ => self.note_probe(task, true),
        }
        self.in_flight.insert(task, false);
        self.effects.push(Effect::Perform(task));
    }

    fn note_probe(&mut self, task: Task, began: bool) {
        let now = self.now();
        if let Task::RunAction { container, attempt, purpose } = task
            && PROBES.contains(&purpose)
            && self.record.slots[container].attempt() == attempt
            && let Some(run) = &mut self.record.slots[container].run
        {
            run.prober_mut(purpose).began = began.then_some(now);
            // Sets the alarm for its time-out.
            self.probe_timed_out(container, purpose);
        }
    }

    fn wanted(&self) -> BTreeSet<Task> {
        let mut wanted: BTreeSet<_> =
            self.update_tasks().into_iter().chain(self.snapshot_task()).collect();
        // A snapshot and a checkpoint take turns.
        let is_copied = wanted
            .iter()
            .any(|task| matches!(task, Task::TakeSnapshot { .. } | Task::ApplyUpdate { .. }));
        wanted.extend(self.checkpoint_task().filter(|_| !is_copied));
        let ending = self.is_ending_or_drained();
        let may_retry = || self.is_due(self.retries.teardown);
        if !ending {
            wanted.extend(self.pulls());
        }
        match self.record.setup {
            SetupState::Absent
                if !ending && !self.is_dormant() && self.is_due(self.retries.setup) =>
            {
                wanted.insert(Task::Prepare);
            }
            SetupState::Absent => {}
            SetupState::Ready if self.is_hibernated() && !ending => {}
            SetupState::Ready if !self.only_killing_is_left() => self.run_containers(&mut wanted),
            SetupState::Ready | SetupState::Partial => {
                let undisturbed = !self.is_doing(|task| !task.is_pull());
                wanted.extend((undisturbed && may_retry()).then_some(Task::KillProcesses));
            }
            SetupState::Killed => wanted.extend(may_retry().then_some(Task::RemoveLinkAndCgroup)),
        }
        let uses_files = self.is_doing(|task| task.is_pull() || *task == Task::RemoveCheckpoint)
            || self.is_taking_snapshot();
        if self.is_deleted() && self.has_ended() && !uses_files && may_retry() {
            if !self.record.gone {
                wanted.insert(Task::ReleaseImages);
            } else if self.record.setup == SetupState::Absent {
                wanted.insert(Task::RemoveFiles);
            }
        }
        wanted
    }

    fn pulls(&self) -> impl Iterator<Item = Task> {
        let due = |slot: &ContainerSlot| {
            let idle = !slot.complete && !slot.starting && slot.run.is_none() && !*slot.pulled;
            idle && self.clock.reached(slot.pulls.not_before.max(slot.crashes.not_before))
        };
        let slots = self.record.slots.iter().enumerate();
        slots.filter(move |(_, slot)| due(slot)).map(|(container, _)| Task::Pull { container })
    }

    fn only_killing_is_left(&self) -> bool {
        let ending = self.record.ending.as_ref().map(|ending| ending.grace);
        let Some(grace) = ending.or(self.drain_in_force()) else { return false };
        // A start that is under way may yet give a container that is owed its grace.
        let starting = self.record.slots.iter().any(|slot| slot.starting);
        let running = (0..self.record.slots.len()).filter_map(|index| self.next_stop_step(index));
        grace.is_forced() || (!starting && running.into_iter().all(|next| next == StopStep::Kill))
    }

    fn run_containers(&self, wanted: &mut BTreeSet<Task>) {
        wanted.extend(self.pause_task());
        let frozen = self.may_be_frozen();
        let clear = self.runtime_view == RuntimeView::Current;
        for container in 0..self.record.slots.len() {
            self.run_container(container, clear && !frozen, wanted);
        }
        if self.is_ending_or_drained() {
            return;
        }
        let mut volumes = self.spec().volumes.iter().map(|volume| &volume.source);
        if self.files_outdated && clear && volumes.clone().any(VolumeSource::is_generated) {
            wanted.insert(Task::RefreshVolumes);
        }
        let is_old = |measured| self.clock.has_passed(MEASURE_EVERY, measured);
        if volumes.any(is_limited_disk) && self.measured.is_none_or(is_old) {
            wanted.insert(Task::MeasureVolumes);
        }
    }

    /// Unless the sandbox is known to be `awake`, nothing new is run in it.
    fn run_container(&self, container: usize, awake: bool, wanted: &mut BTreeSet<Task>) {
        let slot = &self.record.slots[container];
        let Some(run) = &slot.run else {
            if awake && self.may_start(container) {
                wanted.insert(Task::Start { container, attempt: slot.runs });
            }
            return;
        };
        let attempt = slot.attempt();
        // What has begun goes on: a hook is not run twice for a pause or a moment of doubt.
        let act = |purpose| {
            let task = Task::RunAction { container, attempt, purpose };
            let is_due = || purpose == ActionPurpose::PreStop || self.is_due(self.retries.checks);
            (self.in_flight.contains_key(&task) || (awake && is_due())).then_some(task)
        };
        let signal = |signal| {
            let task = Task::Signal { container, attempt, signal };
            (self.in_flight.contains_key(&task) || self.is_due(self.retries.teardown))
                .then_some(task)
        };
        match self.next_stop_step(container) {
            Some(StopStep::Hook) => wanted.extend(act(ActionPurpose::PreStop)),
            Some(StopStep::Signal) => wanted.extend(signal(self.stop_signal(container))),
            Some(StopStep::Kill) if run.stop.as_ref().is_some_and(|stop| !stop.killed) => {
                wanted.extend(signal(Signal::KILL));
            }
            None if !run.post_start_done => wanted.extend(act(ActionPurpose::PostStart)),
            None if awake => {
                let due = PROBES.into_iter().filter(|each| self.wants_probe(container, *each));
                wanted.extend(due.filter_map(act));
            }
            Some(StopStep::Kill | StopStep::Wait) | None => {}
        }
    }

    fn stop_signal(&self, index: usize) -> Signal {
        let own = self.spec().container(index).lifecycle.stop_signal;
        own.or(self.record.slots[index].stop_signal).unwrap_or(Signal::TERM)
    }

    /// `None` unless the container is being stopped.
    fn next_stop_step(&self, index: usize) -> Option<StopStep> {
        let stop = self.record.slots[index].run.as_ref()?.stop.as_ref()?;
        let serves_others = self.role(index) == Role::Sidecar
            && self.is_ending_or_drained()
            && self.record.slots[index + 1..]
                .iter()
                .any(|slot| slot.run.is_some() || slot.starting);
        Some(stop.next_stop_step(&self.clock, !serves_others))
    }

    fn may_start(&self, index: usize) -> bool {
        let slots = &self.record.slots;
        let slot = &slots[index];
        !self.is_ending_or_drained()
            && !self.is_applying_update()
            && *slot.pulled
            && !slot.complete
            && !slot.starting
            && (0..index).all(|earlier| self.lets_start(earlier, index))
            && self.is_due(*slot.start_retry)
            && !self.awaits_first_pulls()
    }

    /// A sandbox's user IDs depend on all of its images, and are fixed once a container runs.
    fn awaits_first_pulls(&self) -> bool {
        let slots = &self.record.slots;
        slots.iter().all(|slot| slot.runs == 0)
            && self.pulls().any(|task| {
                matches!(task, Task::Pull { container } if slots[container].problem.is_none())
            })
    }

    /// Whether a container lets a later one start.
    pub(super) fn lets_start(&self, index: usize, later: usize) -> bool {
        let slot = &self.record.slots[index];
        match self.role(index) {
            Role::Init => slot.is_done(),
            // A sidecar holds up the rest only until it has been up once in this set-up of the
            // sandbox.
            Role::Sidecar => slot.passed || slot.run.as_ref().is_some_and(Run::is_up),
            // Containers start in order, but one that is in trouble is passed over.
            Role::Main => {
                self.record.slots[later].runs > 0 || slot.has_run() || slot.problem.is_some()
            }
        }
    }
}
