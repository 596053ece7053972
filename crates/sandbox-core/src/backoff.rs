//! Waits that double.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Timestamp;

/// When something that keeps failing is tried next: at once, then after waits that double.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Backoff {
    pub(crate) failures: u32,
    pub(crate) not_before: Timestamp,
}

/// The first wait that is not zero, and the longest, in seconds.
#[derive(Clone, Copy)]
pub(crate) struct Schedule(u64, u64);

/// The kubelet's, for crashes and pulls.
pub(crate) const WORKLOAD: Schedule = Schedule(10, 300);
/// For our own work: setting up, signalling, cleaning up.
pub(crate) const HOUSEKEEPING: Schedule = Schedule(1, 30);
/// For a set whose members keep ending.
pub(crate) const MEMBERS: Schedule = Schedule(1, 300);
/// This long without a failure wipes out the earlier ones.
pub(crate) const STABLE_AFTER: Duration = Duration::from_secs(600);

impl Backoff {
    /// Counts a failure, and returns the wait that follows it.
    pub(crate) fn fail(&mut self, now: Timestamp, Schedule(first, longest): Schedule) -> Duration {
        let seconds =
            self.failures.checked_sub(1).map_or(0, |doublings| first << doublings.min(16));
        let wait = Duration::from_secs(seconds.min(longest));
        self.failures = self.failures.saturating_add(1);
        self.not_before = now + wait;
        wait
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workload_restarts_at_once_then_after_ten_seconds_doubling_to_five_minutes() {
        let mut backoff = Backoff::default();
        let waits: Vec<_> =
            (0..100).map(|_| backoff.fail(Timestamp::default(), WORKLOAD).as_secs()).collect();
        assert_eq!(waits[..8], [0, 10, 20, 40, 80, 160, 300, 300]);
        assert_eq!(waits[99], 300);
    }
}
