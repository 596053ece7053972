//! Adds the readings of sandboxes up into totals by namespace and actor.

use std::{collections::BTreeMap, time::Duration};

use cubelet_sandbox_core::{Metadata, Namespace, SandboxId, Timestamp};
use cubelet_service::UsageTotal;
use serde::{Deserialize, Serialize};

/// With so many totals in a namespace, further actors share one.
const MAX_ACTORS: usize = 256;
const OTHER_ACTORS: &str = "_other";

/// What was measured of a sandbox. What is `None` could not be, and stays as it was.
#[derive(Clone, Copy, Default)]
pub(super) struct Reading {
    pub(super) cpu_nanos: Option<u64>,
    pub(super) sent_bytes: Option<u64>,
    pub(super) memory_bytes: Option<u64>,
    pub(super) disk_bytes: Option<u64>,
}

/// A sandbox's last reading, and how far it has been counted.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Account {
    namespace: Namespace,
    actor: String,
    counted_to: Timestamp,
    is_running: bool,
    cpu_nanos: u64,
    sent_bytes: u64,
    memory_bytes: u64,
    disk_bytes: u64,
}

/// The accounts and the totals are stored together, so nothing is counted twice after a crash.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Accounts {
    sandboxes: BTreeMap<SandboxId, Account>,
    totals: BTreeMap<Namespace, BTreeMap<String, UsageTotal>>,
}

/// How far a counter has grown. One that is lower than before has started again from 0.
fn advance(last: &mut u64, reading: Option<u64>) -> u64 {
    let Some(reading) = reading else { return 0 };
    reading.checked_sub(std::mem::replace(last, reading)).unwrap_or(reading)
}

impl Accounts {
    pub(super) fn has(&self, id: SandboxId) -> bool {
        self.sandboxes.contains_key(&id)
    }

    pub(super) fn ids(&self) -> Vec<SandboxId> {
        self.sandboxes.keys().copied().collect()
    }

    pub(super) fn totals(&self) -> Vec<UsageTotal> {
        self.totals.values().flat_map(BTreeMap::values).cloned().collect()
    }

    /// Counts a sandbox up to `now`, and returns its account, which is opened if need be.
    fn settled(&mut self, sandbox: &Metadata, now: Timestamp) -> &mut Account {
        self.add(sandbox.uid, Reading::default(), now);
        self.sandboxes.entry(sandbox.uid).or_insert_with(|| Account {
            namespace: sandbox.namespace.clone(),
            actor: sandbox.source.to_string(),
            counted_to: now,
            ..Account::default()
        })
    }

    pub(super) fn set_actor(&mut self, sandbox: &Metadata, actor: &str, now: Timestamp) {
        actor.clone_into(&mut self.settled(sandbox, now).actor);
    }

    pub(super) fn set_running(&mut self, sandbox: &Metadata, is_running: bool, now: Timestamp) {
        if self.sandboxes.get(&sandbox.uid).is_none_or(|own| own.is_running != is_running) {
            self.settled(sandbox, now).is_running = is_running;
        }
    }

    /// Leaves the time up to `now` uncounted for a sandbox of which nothing is known meanwhile.
    pub(super) fn skip(&mut self, id: SandboxId, now: Timestamp) {
        self.sandboxes.entry(id).and_modify(|account| account.counted_to = now);
    }

    /// Counts none of the processes in the accounts that are older than the machine's boot.
    pub(super) fn skip_older_than(&mut self, uptime: Duration, now: Timestamp) {
        for account in self.sandboxes.values_mut().filter(|it| now.since(it.counted_to) > uptime) {
            (account.is_running, account.memory_bytes) = (false, 0);
            (account.cpu_nanos, account.sent_bytes) = (0, 0);
        }
    }

    /// Notes that a sandbox's cgroup and link are gone, with their counters.
    pub(super) fn reset_counters(&mut self, id: SandboxId) {
        self.sandboxes.entry(id).and_modify(|it| (it.cpu_nanos, it.sent_bytes) = (0, 0));
    }

    pub(super) fn close(&mut self, id: SandboxId, now: Timestamp) {
        self.add(id, Reading::default(), now);
        self.sandboxes.remove(&id);
    }

    /// Counts a sandbox up to `now`. Memory and disk count as the mean of this reading and the last.
    pub(super) fn add(&mut self, id: SandboxId, reading: Reading, now: Timestamp) {
        let Some(account) = self.sandboxes.get_mut(&id) else { return };
        let seconds = now.since(std::mem::replace(&mut account.counted_to, now)).as_secs_f64();
        let over_time = |last: &mut u64, new: Option<u64>| {
            let before = std::mem::replace(last, new.unwrap_or(*last));
            (before as f64).midpoint(*last as f64) * seconds
        };
        let running = if account.is_running { seconds } else { 0.0 };
        let cpu = advance(&mut account.cpu_nanos, reading.cpu_nanos) as f64 / 1e9;
        let memory = over_time(&mut account.memory_bytes, reading.memory_bytes);
        let disk = over_time(&mut account.disk_bytes, reading.disk_bytes);
        let sent = advance(&mut account.sent_bytes, reading.sent_bytes);
        if running + cpu + memory + disk == 0.0 && sent == 0 {
            return;
        }
        let totals = self.totals.entry(account.namespace.clone()).or_default();
        let has_room = totals.len() < MAX_ACTORS || totals.contains_key(&account.actor);
        let actor = if has_room { &account.actor } else { OTHER_ACTORS };
        let total = totals.entry(actor.to_owned()).or_default();
        (total.namespace, total.actor) = (account.namespace.clone(), actor.to_owned());
        total.sandbox_seconds += running;
        total.cpu_seconds += cpu;
        total.memory_byte_seconds += memory;
        total.disk_byte_seconds += disk;
        total.sent_bytes += sent;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_a_claim_and_new_counters_are_each_counted_to_whom_they_belong() {
        let at = |seconds: i64| Timestamp::from_unix_nanos(seconds * 1_000_000_000);
        let reading = |cpu_seconds: u64, sent_bytes| Reading {
            cpu_nanos: Some(cpu_seconds * 1_000_000_000),
            sent_bytes: Some(sent_bytes),
            memory_bytes: Some(100),
            disk_bytes: None,
        };
        let (mut accounts, own) = (Accounts::default(), Metadata::default());
        accounts.set_running(&own, true, at(0));
        accounts.add(own.uid, reading(2, 10), at(10));
        accounts.set_actor(&own, "e2b:key", at(20));
        accounts.set_running(&own, false, at(25));
        accounts.set_running(&own, true, at(50));
        accounts.add(own.uid, reading(3, 30), at(55));
        accounts.reset_counters(own.uid);
        let mut accounts: Accounts = serde_json::from_value(serde_json::json!(accounts)).unwrap();
        accounts.add(own.uid, reading(4, 5), at(60));
        accounts.close(own.uid, at(60));
        let totals = accounts.totals().into_iter().map(|it| {
            (it.actor, it.sandbox_seconds, it.cpu_seconds, it.memory_byte_seconds, it.sent_bytes)
        });
        let expected =
            [("e2b:key".into(), 15.0, 5.0, 4000.0, 25), ("library".into(), 20.0, 2.0, 1500.0, 10)];
        assert_eq!(Vec::from_iter(totals), expected);
    }
}
