//! The newest entries, in memory: all that the database lacks, and a few more for followers.

use std::{
    collections::{VecDeque, vec_deque},
    sync::Arc,
    time::Duration,
};

use cubelet_sandbox_core::{Timestamp, audit::AuditEntry};
use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use crate::now;

/// Beyond this, the oldest entry goes even if it is not stored.
const MAX_ENTRIES: usize = 8192;
/// How many entries stay although they are stored.
const MIN_ENTRIES: usize = 256;

/// An entry's number is at least its time in microseconds. So a time gives a place in the record,
/// and no number is used again after a crash that has lost entries.
pub(super) fn sequence_at(time: Timestamp) -> u64 {
    crate::since_epoch(time).as_micros() as u64
}

pub(super) struct Backlog {
    state: Mutex<State>,
    /// Wakes the writer.
    pushed: Condvar,
    /// Holds whether the record is closed, and ticks at each entry.
    pub(super) changed: watch::Sender<bool>,
}

#[derive(Default)]
struct State {
    entries: VecDeque<Arc<AuditEntry>>,
    /// Entries up to this number are only in the database, and all later ones are here.
    floor: u64,
    /// The writer has taken the entries up to this number.
    taken: u64,
    /// How many entries went before the writer had taken them.
    lost: u64,
    is_closed: bool,
}

impl State {
    fn latest(&self) -> u64 {
        self.entries.back().map_or(self.floor, |last| last.sequence)
    }

    fn after(&self, sequence: u64) -> vec_deque::Iter<'_, Arc<AuditEntry>> {
        self.entries.range(self.entries.partition_point(|entry| entry.sequence <= sequence)..)
    }

    fn drop_oldest(&mut self) {
        self.floor = self.entries.pop_front().map_or(self.floor, |oldest| oldest.sequence);
        self.lost += u64::from(self.floor > self.taken);
    }
}

impl Default for Backlog {
    fn default() -> Self {
        Self { state: Mutex::default(), pushed: Condvar::new(), changed: watch::Sender::new(false) }
    }
}

impl Backlog {
    /// Goes on from the database's last number, and from the journal's entries behind that.
    pub(super) fn restore(&self, stored: u64, journaled: &[Arc<AuditEntry>]) {
        let mut state = self.state.lock();
        (state.floor, state.entries) = (stored, journaled.iter().cloned().collect());
        state.taken = state.latest();
    }

    pub(super) fn push(&self, mut entry: AuditEntry) {
        let mut state = self.state.lock();
        let now = now();
        if entry.time == Timestamp::default() {
            entry.time = now;
        }
        entry.sequence = sequence_at(now).max(state.latest() + 1);
        if state.entries.len() >= MAX_ENTRIES {
            state.drop_oldest();
        }
        state.entries.push_back(Arc::new(entry));
        drop(state);
        self.pushed.notify_one();
        if self.changed.receiver_count() > 0 {
            self.changed.send_modify(|_| {});
        }
    }

    pub(super) fn latest(&self) -> u64 {
        self.state.lock().latest()
    }

    /// How many more entries can wait for the writer, with half the space left for those of callers.
    pub(super) fn room(&self) -> usize {
        let state = self.state.lock();
        (MAX_ENTRIES / 2).saturating_sub(state.after(state.taken).len())
    }

    /// Up to `max` entries from one end of a range of numbers, and the number up to which entries
    /// are only in the database.
    pub(super) fn read(
        &self,
        (after, up_to): (u64, u64),
        newest_first: bool,
        max: usize,
    ) -> (Vec<Arc<AuditEntry>>, u64) {
        let state = self.state.lock();
        let within = state.after(after).filter(|entry| entry.sequence <= up_to).cloned();
        match newest_first {
            true => (within.rev().take(max).collect(), state.floor),
            false => (within.take(max).collect(), state.floor),
        }
    }

    /// The writer's next entries, which it waits for up to `timeout`. `None` follows the last ones.
    pub(super) fn take(&self, timeout: Duration) -> Option<Vec<Arc<AuditEntry>>> {
        let mut state = self.state.lock();
        let is_idle = |state: &mut State| state.latest() <= state.taken && !state.is_closed;
        self.pushed.wait_while_for(&mut state, is_idle, timeout);
        let new = Vec::from_iter(state.after(state.taken).cloned());
        state.taken = state.latest();
        (!new.is_empty() || !state.is_closed).then_some(new)
    }

    /// Frees the entries up to a number, which the database now has. Returns how many entries were
    /// lost since the last call.
    pub(super) fn release(&self, stored: u64) -> u64 {
        let mut state = self.state.lock();
        while state.entries.len() > MIN_ENTRIES && state.entries[0].sequence <= stored {
            state.drop_oldest();
        }
        std::mem::take(&mut state.lost)
    }

    pub(super) fn close(&self) {
        self.state.lock().is_closed = true;
        self.pushed.notify_one();
        self.changed.send_replace(true);
    }
}
