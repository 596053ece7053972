//! Eviction before the sandboxes together reach their memory limit.
//!
//! At that limit the kernel kills the largest process of any tenant. It does not see who holds
//! memory in files or in many small processes, so that tenant's neighbours would die first.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    time::Duration,
};

use super::{PressurePolicy, Signal};

/// One part in this many of the limit is kept free, for what is taken during an eviction.
const MARGIN: u64 = 20;
/// Memory is taken as fast on a small machine, so its margin is at least this or an eighth.
const MIN_MARGIN: u64 = 256 << 20;
/// About the most that one core can take.
const BYTES_PER_MILLISECOND: u64 = 4 << 20;
const MIN_READING_INTERVAL: Duration = Duration::from_millis(10);

/// The memory limit of all sandboxes together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SharedMemory {
    limit: u64,
}

/// How near sandboxes are to the limit that they share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryLevel {
    /// Far from it.
    Ample,
    /// Within two margins of the threshold. Growth counts from here.
    Low,
    /// Above the threshold.
    Short,
    /// Half of the margin is gone too.
    Critical,
}

impl PressurePolicy {
    /// The policy for sandboxes that share `limit` bytes. `None` if nothing is evicted for memory.
    pub fn shared_memory(&self, limit: u64) -> Option<SharedMemory> {
        let threshold = self.thresholds.get(&Signal::Memory)?;
        (threshold.of(limit) > 0).then_some(SharedMemory { limit })
    }
}

impl SharedMemory {
    /// The bytes that sandboxes can hold before one is evicted.
    pub fn threshold(self) -> u64 {
        self.limit - (self.limit / MARGIN).max(MIN_MARGIN.min(self.limit / 8))
    }

    /// The bytes that sandboxes can hold before memory is [low](MemoryLevel::Low).
    pub fn ample(self) -> u64 {
        self.limit - (self.limit - self.threshold()) * 3
    }

    /// The level at which sandboxes hold `held` bytes.
    pub fn level(self, held: u64) -> MemoryLevel {
        let (left, margin) = (self.limit.saturating_sub(held), self.limit - self.threshold());
        match left {
            _ if left < margin / 2 => MemoryLevel::Critical,
            _ if left < margin => MemoryLevel::Short,
            _ if held > self.ample() => MemoryLevel::Low,
            _ => MemoryLevel::Ample,
        }
    }

    /// How soon to measure again: before `cores` can pass the threshold.
    pub fn reading_interval(self, held: u64, cores: u64) -> Duration {
        let millis = self.threshold().saturating_sub(held) / BYTES_PER_MILLISECOND / cores.max(1);
        Duration::from_millis(millis).max(MIN_READING_INTERVAL)
    }

    /// Chooses whom to evict, by position, given the memory that all sandboxes hold.
    ///
    /// Each comes from the namespace that is then furthest above its requests, and is the sandbox
    /// that is furthest above its own. At the critical level, those that have caused nine tenths of
    /// the largest namespace's growth go at once, since they would outrun single evictions.
    ///
    /// A sandbox that keeps to its request, or has no neighbour, is never chosen. Nor is any if
    /// evictions cannot bring `held` down to the threshold.
    pub fn plan<Namespace: Ord>(self, held: u64, all: &[MemoryHolder<Namespace>]) -> Vec<usize> {
        let ending = all.iter().filter(|it| it.ending).map(|it| u128::from(it.memory)).sum();
        let mut missing = u128::from(held.saturating_sub(self.threshold())).saturating_sub(ending);
        let mut tenants = BTreeMap::<_, Tenant>::new();
        for (index, sandbox) in all.iter().enumerate().filter(|(_, it)| !it.ending) {
            let tenant = tenants.entry(&sandbox.namespace).or_default();
            tenant.excess += sandbox.excess();
            tenant.sandboxes.extend((sandbox.excess() > 0).then_some((sandbox.excess(), index)));
        }
        if all.len() < 2 || missing > tenants.values().map(|it| it.excess).sum() {
            return Vec::new();
        }
        let mut chosen = Vec::new();
        if self.level(held) == MemoryLevel::Critical
            && let Some(largest) = largest_namespace(all)
            && let Some(tenant) = tenants.get_mut(largest)
        {
            for index in fastest_growing(all, largest) {
                let excess = all[index].excess();
                if tenant.sandboxes.remove(&(excess, index)) {
                    tenant.excess -= excess;
                    missing = missing.saturating_sub(all[index].memory.into());
                    chosen.push(index);
                }
            }
        }
        let mut tenants = BinaryHeap::from_iter(tenants.into_values());
        while missing > 0
            && let Some(mut tenant) = tenants.peek_mut()
            && let Some((excess, index)) = tenant.sandboxes.pop_last()
        {
            tenant.excess -= excess;
            missing = missing.saturating_sub(all[index].memory.into());
            chosen.push(index);
        }
        chosen
    }
}

/// A namespace's sandboxes that are above their requests, each with its excess and position.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Tenant {
    excess: u128,
    sandboxes: BTreeSet<(u128, usize)>,
}

/// Sandboxes that are ending count too, or a tenant could hide behind its own evictions.
fn largest_namespace<Namespace: Ord>(all: &[MemoryHolder<Namespace>]) -> Option<&Namespace> {
    let mut totals = BTreeMap::<_, u128>::new();
    all.iter().for_each(|it| *totals.entry(&it.namespace).or_default() += it.excess());
    totals.into_iter().max_by_key(|(_, total)| *total).map(|(namespace, _)| namespace)
}

/// The fewest sandboxes of a namespace that account for nine tenths of its growth.
fn fastest_growing<Namespace: Ord>(all: &[MemoryHolder<Namespace>], of: &Namespace) -> Vec<usize> {
    let mut own = Vec::from_iter((0..all.len()).filter(|index| all[*index].namespace == *of));
    own.sort_by_key(|index| Reverse(all[*index].grown));
    let grown = |index: &usize| u128::from(all[*index].grown);
    let mut left = own.iter().map(grown).sum::<u128>() * 9 / 10;
    own.retain(|index| {
        let is_needed = left > 0;
        left = left.saturating_sub(grown(index));
        is_needed
    });
    own
}

/// A sandbox, and the memory that the kernel cannot reclaim from it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemoryHolder<Namespace> {
    namespace: Namespace,
    memory: u64,
    request: u64,
    grown: u64,
    ending: bool,
}

impl<Namespace> MemoryHolder<Namespace> {
    /// A sandbox that holds `memory` bytes, is not growing, and requested nothing.
    pub fn new(namespace: Namespace, memory: u64) -> Self {
        Self { namespace, memory, request: 0, grown: 0, ending: false }
    }

    /// Says how many bytes it requested.
    #[must_use]
    pub fn requesting(self, request: u64) -> Self {
        Self { request, ..self }
    }

    /// Says how many bytes it has taken since memory became [low](MemoryLevel::Low).
    #[must_use]
    pub fn grown(self, grown: u64) -> Self {
        Self { grown, ..self }
    }

    /// Says whether it is being killed already.
    #[must_use]
    pub fn ending(self, ending: bool) -> Self {
        Self { ending, ..self }
    }

    fn excess(&self) -> u128 {
        self.memory.saturating_sub(self.request).into()
    }
}
