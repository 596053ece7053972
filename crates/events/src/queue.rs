//! A work queue that is ordered per key, drops duplicates and backs off.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::Policy;

/// What became of an event that was pushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a full queue drops the event"]
#[non_exhaustive]
pub enum Pushed {
    /// It will be handed out.
    Queued,
    /// It was dropped, because an equal event of its key is waiting.
    Duplicate,
    /// It was dropped, because its key has too many waiting. Look at that key afresh.
    Full,
}

/// Hands out events `E` in order for each key `K`, one of a key at a time, with keys taking turns.
///
/// Each `now` is the time since any fixed instant. With n keys, every operation takes O(log n),
/// and [`push`](Self::push) also compares the event with those that wait for its key.
#[derive(Clone, Debug)]
pub struct Queue<K, E> {
    policy: Policy,
    /// Only keys that have events.
    lanes: BTreeMap<K, Lane<E>>,
    schedule: Schedule<K>,
    len: usize,
}

#[derive(Clone, Debug)]
struct Lane<E> {
    /// Never empty. An event stays in front until it has succeeded.
    events: VecDeque<E>,
    state: State,
    /// The wait that followed the front event's last failure.
    last_wait: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Ready(Turn),
    InFlight,
    BackingOff(Duration, Turn),
}

/// A place in line.
type Turn = u64;

/// The keys that are not in flight, indexed by their [`State`].
#[derive(Clone, Debug)]
struct Schedule<K> {
    ready: BTreeMap<Turn, K>,
    backing_off: BTreeMap<(Duration, Turn), K>,
    last_turn: Turn,
}

impl<K> Schedule<K> {
    fn line_up(&mut self, key: K) -> State {
        self.last_turn += 1;
        self.ready.insert(self.last_turn, key);
        State::Ready(self.last_turn)
    }

    fn back_off(&mut self, key: K, until: Duration) -> State {
        self.last_turn += 1;
        self.backing_off.insert((until, self.last_turn), key);
        State::BackingOff(until, self.last_turn)
    }

    fn take_due(&mut self, now: Duration) -> Option<K> {
        self.backing_off.first_entry().filter(|first| first.key().0 <= now).map(|due| due.remove())
    }
}

impl<K: Ord + Clone, E: PartialEq + Clone> Queue<K, E> {
    /// Makes an empty queue.
    pub fn new(policy: Policy) -> Self {
        let schedule =
            Schedule { ready: BTreeMap::new(), backing_off: BTreeMap::new(), last_turn: 0 };
        Self { policy, lanes: BTreeMap::new(), schedule, len: 0 }
    }

    /// Adds an event behind the others of its key.
    ///
    /// An event that waits for its retry makes an equal one a duplicate. An event in flight does
    /// not, since its handler may have looked too early.
    pub fn push(&mut self, key: K, event: E) -> Pushed {
        match self.lanes.get_mut(&key) {
            Some(lane) => {
                let in_flight = lane.state == State::InFlight;
                if lane.events.iter().skip(in_flight.into()).any(|waiting| *waiting == event) {
                    return Pushed::Duplicate;
                }
                let attempted = usize::from(in_flight || lane.last_wait.is_some());
                if lane.events.len() - attempted >= self.policy.max_waiting_per_key {
                    return Pushed::Full;
                }
                lane.events.push_back(event);
            }
            None if self.policy.max_waiting_per_key == 0 => return Pushed::Full,
            None => {
                let state = self.schedule.line_up(key.clone());
                self.lanes.insert(key, Lane { events: [event].into(), state, last_wait: None });
            }
        }
        self.len += 1;
        Pushed::Queued
    }

    /// Hands out the first event of the key whose turn it is. It is then in flight, and its key
    /// yields no other, until you call [`succeeded`](Self::succeeded), [`failed`](Self::failed) or
    /// [`forget`](Self::forget).
    pub fn pop(&mut self, now: Duration) -> Option<(K, E)> {
        // One retry for each call is enough to keep the line moving, and bounds the work.
        if let Some(key) = self.schedule.take_due(now) {
            let lane = self.lanes.get_mut(&key)?;
            lane.state = self.schedule.line_up(key);
        }
        let (_, key) = self.schedule.ready.pop_first()?;
        let lane = self.lanes.get_mut(&key)?;
        lane.state = State::InFlight;
        Some((key, lane.events.front()?.clone()))
    }

    /// Ends the key's event in flight, and its back-off. Does nothing if it has none in flight.
    pub fn succeeded(&mut self, key: &K) {
        let Some(lane) = in_flight(&mut self.lanes, key) else { return };
        lane.events.pop_front();
        self.len -= 1;
        if lane.events.is_empty() {
            self.lanes.remove(key);
        } else {
            lane.last_wait = None;
            lane.state = self.schedule.line_up(key.clone());
        }
    }

    /// Has the key's event in flight retried after a wait, ahead of its later events. Other keys go
    /// on. Does nothing if the key has none in flight.
    pub fn failed(&mut self, key: &K, now: Duration) {
        let Some(lane) = in_flight(&mut self.lanes, key) else { return };
        let wait = self.policy.wait_after(lane.last_wait);
        lane.last_wait = Some(wait);
        lane.state = self.schedule.back_off(key.clone(), now.saturating_add(wait));
    }

    /// When the next retry is due. Once [`pop`](Self::pop) has returned `None`, time alone changes
    /// nothing before then.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.schedule.backing_off.first_key_value().map(|((deadline, _), _)| *deadline)
    }

    /// Drops all that is known of a key, its event in flight included. That event needs no report.
    /// If the key will be used again, stop its handler first.
    pub fn forget(&mut self, key: &K) {
        let Some(lane) = self.lanes.remove(key) else { return };
        self.len -= lane.events.len();
        match lane.state {
            State::Ready(turn) => self.schedule.ready.remove(&turn),
            State::BackingOff(until, turn) => self.schedule.backing_off.remove(&(until, turn)),
            State::InFlight => None,
        };
    }

    /// How many events wait or are in flight.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no event waits or is in flight.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

fn in_flight<'a, K: Ord, E>(
    lanes: &'a mut BTreeMap<K, Lane<E>>,
    key: &K,
) -> Option<&'a mut Lane<E>> {
    lanes.get_mut(key).filter(|lane| lane.state == State::InFlight)
}
