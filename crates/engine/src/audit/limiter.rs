//! Turns a flood of entries into counts.

use std::{collections::BTreeMap, time::Duration};

use cubelet_sandbox_core::{
    Namespace, SandboxId, Timestamp,
    audit::{AuditEntry, AuditKind},
};

/// How many different entries of one flood get a count of their own in each summary.
const MAX_DISTINCT: usize = 16;

/// How many entries can come at once, and the time after which one more can.
fn allowance(kind: AuditKind) -> (u32, Duration) {
    match kind {
        // Only a caller causes these, and each is wanted.
        AuditKind::Change | AuditKind::Lifecycle | AuditKind::Command | AuditKind::File => {
            (10_000, Duration::from_millis(5))
        }
        _ => (500, Duration::from_millis(200)),
    }
}

/// The action is a part of it, so that a flood of allowed connections hides no denied one.
type Key = (SandboxId, Namespace, AuditKind, String);

/// A token bucket for each subject, kind and action.
#[derive(Default)]
pub(super) struct Limiter(BTreeMap<Key, Bucket>);

#[derive(Default)]
struct Bucket {
    /// When the bucket will have all its tokens again.
    full_at: Timestamp,
    /// The entries that were held back, each with its count.
    held: Vec<AuditEntry>,
}

impl Limiter {
    /// Returns the entry, unless it is counted for a summary, as one that `must_wait` is.
    pub(super) fn admit(
        &mut self,
        entry: AuditEntry,
        now: Timestamp,
        must_wait: bool,
    ) -> Option<AuditEntry> {
        let key = (entry.uid, entry.namespace.clone(), entry.kind, entry.action.clone());
        let (bucket, (burst, interval)) = (self.0.entry(key).or_default(), allowance(entry.kind));
        // The upper bound is for a clock that was set back.
        let owed = bucket.full_at.since(now).min(interval * burst);
        let is_admitted = owed + interval <= interval * burst && !must_wait;
        bucket.full_at = now + if is_admitted { owed + interval } else { owed };
        if is_admitted {
            return Some(entry);
        }
        bucket.hold(entry);
        None
    }

    /// Takes about `max` summaries, those of the quietest first, and frees the buckets that are full.
    pub(super) fn take_summaries(&mut self, now: Timestamp, max: usize) -> Vec<AuditEntry> {
        let mut waiting = Vec::from_iter(self.0.values_mut().filter(|it| !it.held.is_empty()));
        waiting.sort_by_key(|bucket| bucket.held.len());
        let mut summaries = Vec::new();
        for bucket in waiting {
            if summaries.len() < max {
                summaries.append(&mut bucket.held);
            }
        }
        self.0.retain(|_, bucket| bucket.full_at > now || !bucket.held.is_empty());
        summaries
    }

    /// Frees a subject's buckets, and returns their summaries.
    pub(super) fn forget(&mut self, subject: SandboxId) -> Vec<AuditEntry> {
        let first = (subject, Namespace::default(), AuditKind::ALL[0], String::new());
        let keys = self.0.range(first..).map(|(key, _)| key).take_while(|key| key.0 == subject);
        let keys = Vec::from_iter(keys.cloned());
        keys.iter().filter_map(|key| self.0.remove(key)).flat_map(|bucket| bucket.held).collect()
    }

    #[cfg(test)]
    pub(super) fn subjects(&self) -> std::collections::BTreeSet<SandboxId> {
        self.0.keys().map(|key| key.0).filter(|id| *id != SandboxId::default()).collect()
    }
}

impl Bucket {
    fn hold(&mut self, mut entry: AuditEntry) {
        entry.time = Timestamp::default();
        let is_same = |held: &AuditEntry| {
            entry.count = held.count;
            *held == entry
        };
        if let Some(index) = self.held.iter().position(is_same) {
            self.held[index].count += 1;
        } else if let Some(others) = self.held.get_mut(MAX_DISTINCT) {
            others.count += 1;
        } else {
            if self.held.len() == MAX_DISTINCT {
                (entry.command, entry.file, entry.network) = (None, None, None);
                (entry.actor, entry.details) = Default::default();
                entry.message = "others, too many to list".to_owned();
            }
            entry.count = 1;
            self.held.push(entry);
        }
    }
}
