//! The checks that what callers were promised holds.

use std::fs;

use cubelet_sandbox_core::{
    Metadata, Origin, Sandbox, SandboxId, State,
    adapter::Attempt,
    machine::Record,
    object::{Body, Kind, Object},
    spec::RestartPolicy,
    status::ContainerState,
};

use super::{
    machine::Resources,
    promises::Account,
    specs::VERSION,
    world::{World, require},
};
use crate::{engine::parts::Internals, layout, owner::KEY_PREFIX};

fn version_of(metadata: &Metadata) -> u64 {
    metadata.annotations.get(VERSION).map_or(0, |text| text.parse().unwrap())
}

/// The checks of single effects.
impl World {
    pub(super) fn require_record(&mut self, id: SandboxId) {
        let is_durable = self.disk.records.contains_key(&format!("{KEY_PREFIX}{id}"));
        require!(self, is_durable, "something is made for {id}, which has no durable record");
    }

    pub(super) fn is_durably_hibernated(&mut self, id: SandboxId) -> bool {
        let record = self.disk.records.get(&format!("{KEY_PREFIX}{id}"));
        let record = record.and_then(|it| serde_json::from_slice::<Record>(it).ok());
        record.is_some_and(|it| it.sandbox().status.hibernated)
            && self.machine.of(id).checkpoint.is_some()
    }

    pub(super) fn check_kill(&mut self, id: SandboxId) {
        let is_untouched = self.promises.of(id).is_untouched();
        require!(self, !is_untouched, "{id} is signalled with no cause");
    }

    pub(super) fn check_start(&mut self, run: &Attempt, is_one_off: bool) {
        let starts =
            self.machine.started.range(Attempt { number: 0, ..run.clone() }..=run.clone()).count();
        let account = self.promises.of(run.sandbox);
        let (is_over, most) =
            (account.destroyed || account.stopped_as.is_some(), 1 + account.reruns_asked);
        require!(self, !is_over, "{run:?} starts after the end of its sandbox");
        require!(self, !is_one_off || starts <= most, "{run:?} runs a one-off program again");
    }

    /// The collector of orphans would hide a leak, so it is looked for as the record goes.
    pub(super) fn check_removal(&mut self, key: &str) {
        if let Some(id) = key.strip_prefix(KEY_PREFIX) {
            let held = self.machine.sandboxes.remove(&id.parse().unwrap()).unwrap_or_default();
            let is_clean = held == Resources::default();
            require!(self, is_clean, "{id} has no record, and still has {held:?}");
            let parents = layout::PER_SANDBOX.map(|name| fs::read_dir(self.root.join(name)));
            let mut entries = parents.into_iter().flatten().flatten().flatten();
            let has_files = entries.any(|entry| entry.file_name().to_string_lossy().ends_with(id));
            require!(self, !has_files, "{id} has no record, and still has a directory");
        }
    }
}

/// The checks of the whole.
impl World {
    /// The invariants while an engine serves.
    pub(super) fn check_promises(&mut self, engine: &Internals) {
        let mut accounts = std::mem::take(&mut self.promises.sandboxes);
        accounts.retain(|id, account| {
            let sandbox = engine.sandboxes.owner(*id).map(|owner| owner.sandbox());
            let staying = sandbox.as_ref().filter(|it| it.state() != State::Terminating);
            match staying {
                Some(sandbox) => self.check_sandbox(sandbox, account),
                None => require!(self, !account.must_exist(), "{id} was acknowledged, and is gone"),
            }
            // A crash can bring back whatever still has a record, and an answer can be overtaken.
            let may_be_answered = account.may_go && !account.acknowledged;
            may_be_answered
                || sandbox.is_some()
                || self.disk.records.contains_key(&format!("{KEY_PREFIX}{id}"))
        });
        self.promises.sandboxes = accounts;

        let objects = std::mem::take(&mut self.promises.objects);
        for (key, account) in &objects {
            let Some(promised) = account.promised else { continue };
            let object = engine.objects.find(key).ok();
            let found = object.as_ref().map(|object| version_of(&object.metadata));
            require!(self, found == promised, "{key} has version {found:?}, not {promised:?}");
            if let Some(object) = object.filter(|_| key.kind == Kind::Snapshot) {
                let is_whole = self.machine.snapshots.get(&object.metadata.uid) == Some(&true);
                require!(self, is_whole, "{key} was acknowledged, and has no files");
            }
        }
        self.promises.objects = objects;
        engine.objects.of_kind(Kind::SandboxClaim).iter().for_each(|claim| self.check_claim(claim));
    }

    fn check_sandbox(&mut self, sandbox: &Sandbox, account: &Account) {
        let (id, status) = (sandbox.metadata.uid, &sandbox.status);
        let is_frozen = self.machine.of(id).is_still();
        let is_in_set = matches!(sandbox.metadata.origin, Origin::Set(_));
        let has_changed = account.stopped_as.is_some_and(|phase| phase != status.phase);
        let must_be_frozen = account.is_untouched() && account.paused == Some(true);
        let broken = [
            (account.destroyed, "was destroyed, and is back"),
            (has_changed, "was stopped, and has changed since"),
            (version_of(&sandbox.metadata) < account.version, "has lost an update"),
            (account.acknowledged && is_in_set, "was claimed, and is back in its set"),
            (account.is_untouched() && status.phase.is_terminal(), "has ended with no cause"),
            (
                account.hibernated
                    && !account.may_go
                    && !status.hibernated
                    && account.is_untouched(),
                "has lost its memory",
            ),
            (must_be_frozen && !is_frozen, "was paused, and runs"),
        ];
        for (is_broken, how) in broken {
            require!(self, !is_broken, "{id} {how}");
        }
    }

    pub(super) fn check_claim(&mut self, object: &Object) {
        let Body::SandboxClaim(claim) = &object.body else { return };
        for id in claim.status.sandboxes.keys() {
            let first = *self.promises.of(*id).claim.get_or_insert(object.metadata.uid);
            require!(self, first == object.metadata.uid, "{id} is given to two claims");
        }
    }

    /// The invariants after a long time with no request and no fault.
    pub(super) fn check_settled(&mut self, sandbox: &Sandbox) {
        let (id, state) = (sandbox.metadata.uid, sandbox.state());
        let account = self.promises.of(id);
        let promised_pause = account.paused.filter(|_| account.is_untouched());
        let held = self.machine.of(id);
        let has_ended = sandbox.status.phase.is_terminal();
        let is_hibernated = sandbox.status.hibernated;
        let saved = held.checkpoint.as_ref().filter(|_| is_hibernated);
        let is_frozen = held.frozen || (saved.is_some() && sandbox.status.paused);
        let mut broken = vec![
            (is_hibernated && (held.cgroup || held.link), "is hibernated, and keeps its place"),
            (matches!(state, State::Terminating | State::Unknown), "is stuck"),
            (sandbox.status.paused != is_frozen, "is not as frozen as it says"),
            (promised_pause == Some(!is_frozen), "is not as frozen as was promised"),
            (!held.processes.is_empty() && !held.link, "runs with no network"),
            (has_ended && (held.cgroup || held.link), "has ended, and keeps its place"),
        ];
        for container in sandbox.spec.all_containers() {
            let status = sandbox.status.container(&container.name).unwrap();
            let process = held.processes.get(&container.name);
            let waits_for = match &status.state {
                ContainerState::Waiting(waiting) => waiting.reason.as_str(),
                _ => "",
            };
            let is_said_to_run =
                matches!(status.state, ContainerState::Running(_)) || waits_for == "PostStartHook";
            let limit = container.resources.limits.memory.as_ref().map(|limit| limit.units());
            let is_due = state == State::Running
                && sandbox.spec.restart_policy == RestartPolicy::Always
                && sandbox.spec.all_containers().count() == 1
                && sandbox.status.reason.is_empty();
            let has_other_limit = process.is_some_and(|it| it.memory_limit != limit);
            broken.extend([
                (
                    is_said_to_run
                        != (process.is_some() || saved.is_some_and(|it| it.0 == container.name)),
                    "is wrong about what runs",
                ),
                (has_other_limit, "has other limits than its spec"),
                (is_due && waits_for == "ContainerCreating", "does not start again"),
            ]);
        }
        for (is_broken, how) in broken {
            require!(self, !is_broken, "once settled, {id} {how}: {:?}", sandbox.status);
        }
    }
}
