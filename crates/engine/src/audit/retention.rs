//! Chooses the entries to remove: the expired, and those of whoever holds too much.

use std::cmp::Reverse;

use cubelet_sandbox_core::audit::AuditKind;
use redb::ReadableTable;

use super::database::{Outcome, Tables};

/// In a full namespace, what one subject holds of one kind above this part of it goes first.
const SHARES: u64 = 64;
/// A trim frees this part of a namespace more than it has to, so that the next is some time off.
const SLACK: u64 = 16;
/// Bounds the time for which expiry holds up new entries.
const MAX_EXPIRED: usize = 4096;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// Entries with a lower number have expired.
    pub(super) first_sequence: u64,
    pub(super) namespace_bytes: u64,
    pub(super) total_bytes: u64,
}

/// Removes what is beyond the limits. Returns whether expired entries are left.
pub(super) fn enforce(tables: &mut Tables<'_>, limits: Limits) -> Outcome<bool> {
    let expired = tables.entries.range(..limits.first_sequence)?.take(MAX_EXPIRED);
    let expired = expired.map(|row| Ok(row?.0.value())).collect::<Outcome<Vec<_>>>()?;
    expired.iter().try_for_each(|sequence| tables.remove(*sequence).map(drop))?;

    let held = tables.namespace_bytes.iter()?.map(|row| {
        let (namespace, bytes) = row?;
        Ok((namespace.value().to_owned(), bytes.value()))
    });
    let held = held.collect::<Outcome<Vec<_>>>()?;
    let sizes = held.iter().map(|(_, bytes)| *bytes).collect();
    let limit = limits.namespace_bytes.min(level(sizes, limits.total_bytes));
    for (namespace, bytes) in held.iter().filter(|(_, bytes)| *bytes > limit) {
        trim(tables, namespace, bytes - limit + limit / SLACK, limit / SHARES)?;
    }
    Ok(expired.len() == MAX_EXPIRED)
}

/// The highest limit for each of `sizes` with which they fit into `total` together.
fn level(mut sizes: Vec<u64>, mut total: u64) -> u64 {
    sizes.sort_unstable_by_key(|size| Reverse(*size));
    while let Some(smallest) = sizes.last() {
        let even = total / sizes.len() as u64;
        if *smallest > even {
            return even;
        }
        total -= smallest;
        sizes.pop();
    }
    u64::MAX
}

/// Frees `excess` bytes of a namespace: first what holders have above `share`, then the oldest.
fn trim(tables: &mut Tables<'_>, namespace: &str, mut excess: u64, share: u64) -> Outcome<()> {
    let mut large = Vec::new();
    for row in tables.holder_bytes.range((namespace, 0, 0)..=(namespace, u64::MAX, u8::MAX))? {
        let (holder, bytes) = row?;
        let ((_, subject, kind), bytes) = (holder.value(), bytes.value());
        large.extend((bytes > share).then_some((subject, kind, bytes)));
    }
    let sizes = Vec::from_iter(large.iter().map(|(.., bytes)| *bytes));
    let rest = sizes.iter().sum::<u64>().saturating_sub(excess);
    let limit = level(sizes, rest).max(share);
    for (subject, kind, mut bytes) in large {
        let own = (subject, namespace, kind, 0)..=(subject, namespace, kind, u64::MAX);
        while bytes > limit {
            let oldest = tables.by_subject.range(own.clone())?.next().transpose()?;
            let Some(sequence) = oldest.map(|(key, _)| key.value().3) else { break };
            let freed = tables.remove(sequence)?;
            (bytes, excess) = (bytes.saturating_sub(freed), excess.saturating_sub(freed));
        }
    }
    while excess > 0
        && let Some(sequence) = oldest_of(tables, namespace)?
    {
        excess = excess.saturating_sub(tables.remove(sequence)?);
    }
    Ok(())
}

fn oldest_of(tables: &Tables<'_>, namespace: &str) -> Outcome<Option<u64>> {
    let mut firsts = Vec::new();
    for kind in AuditKind::ALL.iter().map(|kind| *kind as u8) {
        let own = (namespace, kind, 0)..=(namespace, kind, u64::MAX);
        firsts.extend(tables.by_namespace.range(own)?.next().transpose()?.map(|it| it.0.value().2));
    }
    Ok(firsts.into_iter().min())
}
