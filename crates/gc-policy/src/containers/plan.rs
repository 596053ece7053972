//! The plan for dead containers.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Container, ContainerPolicy, ContainerReason, ContainerRemoval};

impl ContainerPolicy {
    /// Chooses the dead containers to remove at the time `now`, oldest first, in O(n log n).
    ///
    /// First go those past the TTL, then those over the limit per container. If the node is still
    /// over its limit, every history is cut to an equal share of at least one, and then the oldest
    /// go. Containers below the minimum age count towards the limits, but stay.
    ///
    /// Of two that ended at the same time, the later in `containers` is the newer.
    pub fn plan<Id: Clone, History: Ord>(
        &self,
        containers: &[Container<Id, History>],
        now: Duration,
    ) -> Vec<ContainerRemoval<Id>> {
        let mut dead = Dead::among(containers, now, self.minimum_age);
        if let Some(ttl) = self.ttl {
            dead.expire(ttl);
        }
        if let Some(limit) = self.per_container {
            dead.cut_histories(limit, ContainerReason::ContainerLimit { limit });
        }
        if let Some(limit) = self.per_node.filter(|limit| dead.kept > *limit) {
            let share = (limit / dead.histories()).max(1);
            dead.cut_histories(share, ContainerReason::NodeShare { share });
            dead.cut_node(limit);
        }
        let removal =
            |run: Run<Id>| Some(ContainerRemoval { reason: run.verdict?, id: run.id.clone() });
        dead.runs.into_iter().filter_map(removal).collect()
    }
}

struct Dead<'a, Id> {
    /// Oldest first.
    runs: Vec<Run<'a, Id>>,
    /// How many runs have no verdict: in each history, and in all.
    kept_by_history: Vec<usize>,
    kept: usize,
    minimum_age: Duration,
}

struct Run<'a, Id> {
    id: &'a Id,
    history: usize,
    age: Duration,
    can_expire: bool,
    verdict: Option<ContainerReason>,
}

impl<'a, Id> Dead<'a, Id> {
    fn among<History: Ord>(
        containers: &'a [Container<Id, History>],
        now: Duration,
        minimum_age: Duration,
    ) -> Self {
        let mut ended: Vec<_> =
            containers.iter().filter_map(|it| Some((it.ended_at?, it))).collect();
        ended.sort_by_key(|(ended_at, _)| *ended_at);

        let mut numbers = BTreeMap::new();
        let mut kept_by_history = Vec::new();
        let mut runs = Vec::with_capacity(ended.len());
        for (ended_at, container) in ended.into_iter().rev() {
            let history = *numbers.entry(&container.history).or_insert_with(|| {
                kept_by_history.push(0);
                kept_by_history.len() - 1
            });
            let is_newest = kept_by_history[history] == 0;
            kept_by_history[history] += 1;
            runs.push(Run {
                id: &container.id,
                history,
                age: now.saturating_sub(ended_at),
                can_expire: !(container.retained || (container.in_live_sandbox && is_newest)),
                verdict: None,
            });
        }
        runs.reverse();
        Self { kept: runs.len(), runs, kept_by_history, minimum_age }
    }

    fn histories(&self) -> usize {
        self.kept_by_history.iter().filter(|kept| **kept > 0).count()
    }

    fn expire(&mut self, ttl: Duration) {
        self.judge(|_, run| {
            (run.can_expire && run.age >= ttl)
                .then_some(ContainerReason::Expired { dead_for: run.age })
        });
    }

    fn cut_histories(&mut self, limit: usize, reason: ContainerReason) {
        self.judge(|dead, run| (dead.kept_by_history[run.history] > limit).then_some(reason));
    }

    fn cut_node(&mut self, limit: usize) {
        self.judge(|dead, _| (dead.kept > limit).then_some(ContainerReason::NodeLimit { limit }));
    }

    /// Applies `rule` to each run that is still kept and old enough to go, oldest first.
    fn judge(&mut self, rule: impl Fn(&Self, &Run<Id>) -> Option<ContainerReason>) {
        for index in 0..self.runs.len() {
            let run = &self.runs[index];
            if run.verdict.is_none()
                && run.age >= self.minimum_age
                && let Some(reason) = rule(self, run)
            {
                self.kept_by_history[run.history] -= 1;
                self.kept -= 1;
                self.runs[index].verdict = Some(reason);
            }
        }
    }
}
