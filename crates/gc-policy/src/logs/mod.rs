//! Which of a container's rotated log files to remove.

mod policy;

use std::{fmt, time::Duration};

pub use self::policy::LogPolicy;

/// However long they are to be retained, no more rotated files than this are.
const MOST_FILES: usize = 1000;

/// A log file that is no longer written to.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RotatedLog<Id> {
    /// The caller's name for it.
    pub id: Id,
    /// Its size as it is stored.
    pub bytes: u64,
    /// When it was rotated.
    pub rotated_at: Duration,
}

impl<Id> RotatedLog<Id> {
    /// Describes a file.
    pub fn new(id: Id, bytes: u64, rotated_at: Duration) -> Self {
        Self { id, bytes, rotated_at }
    }
}

/// Why a log file is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LogReason {
    /// There are more files than are kept, and it is past the minimum retention.
    TooManyFiles,
    /// The log would pass its hard cap, which no retention outweighs.
    OverCap,
}

impl fmt::Display for LogReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::TooManyFiles => "over the limit on a log's files",
            Self::OverCap => "over the log's hard cap",
        })
    }
}

/// A log file to remove.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogRemoval<Id> {
    /// Which.
    pub id: Id,
    /// Why.
    pub reason: LogReason,
}

/// What to do about one log's rotated files.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogPlan<Id> {
    /// The oldest files, oldest first, so that what is left has no hole.
    pub removals: Vec<LogRemoval<Id>>,
    /// When to plan again, if a file is left only for its minimum retention.
    pub next: Option<Duration>,
}

impl LogPolicy {
    /// Plans for one log's rotated files, which are given oldest first.
    pub fn plan<Id: Clone>(&self, files: &[RotatedLog<Id>], now: Duration) -> LogPlan<Id> {
        // The rest of the cap is for the live file, and for the draft of one that is compressed.
        let room = u128::from(self.total_size().saturating_sub(self.size.saturating_mul(2)));
        let mut bytes: u128 = files.iter().map(|file| u128::from(file.bytes)).sum();
        let mut plan = LogPlan { removals: Vec::new(), next: None };
        for (index, file) in files.iter().enumerate() {
            let left = files.len() - index;
            let expiry = file.rotated_at.saturating_add(self.retention);
            let is_retained = !self.retention.is_zero() && now < expiry;
            let reason = if left >= self.files && !is_retained {
                LogReason::TooManyFiles
            } else if bytes > room || left > MOST_FILES {
                LogReason::OverCap
            } else {
                plan.next = (left >= self.files).then_some(expiry);
                break;
            };
            bytes -= u128::from(file.bytes);
            plan.removals.push(LogRemoval { id: file.id.clone(), reason });
        }
        plan
    }
}
