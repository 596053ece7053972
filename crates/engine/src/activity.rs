//! When a sandbox was last in use: by a caller, or by its own work.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Result,
    adapter::{BoxStream, FileCall, FileReply, Input, Process},
};
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::time::Instant;

/// A sandbox that uses less than one part in this many of a core is not at work.
const QUIET_CPU_DIVISOR: u32 = 50;
/// Nor is one that has moved at most this much between two readings. A link is never quite silent.
const QUIET_BYTES: u64 = 1024;

/// A sandbox's counters at one time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reading {
    pub(crate) at: Instant,
    pub(crate) cpu: Duration,
    pub(crate) traffic_bytes: u64,
    pub(crate) memory_bytes: u64,
}

impl Reading {
    fn shows_work_since(&self, before: &Self) -> bool {
        self.cpu.saturating_sub(before.cpu) > (self.at - before.at) / QUIET_CPU_DIVISOR
            || self.traffic_bytes.saturating_sub(before.traffic_bytes) > QUIET_BYTES
    }
}

struct State {
    open_calls: usize,
    last_use: Instant,
    last_reading: Option<Reading>,
    /// A new call has to wake the sandbox first.
    is_idle: bool,
}

pub(crate) struct Activity(Mutex<State>);

impl Default for Activity {
    fn default() -> Self {
        let last_use = Instant::now();
        Self(Mutex::new(State { open_calls: 0, last_use, last_reading: None, is_idle: false }))
    }
}

impl Activity {
    /// Opens a call, and says whether the sandbox has to be woken for it.
    pub(crate) fn open_call(self: &Arc<Self>) -> (OpenCall, bool) {
        let mut state = self.0.lock();
        state.open_calls += 1;
        (OpenCall(self.clone()), state.is_idle)
    }

    pub(crate) fn note_use(&self) {
        self.0.lock().last_use = Instant::now();
    }

    pub(crate) fn note_reading(&self, reading: Reading) {
        let mut state = self.0.lock();
        if state.last_reading.replace(reading).is_some_and(|it| reading.shows_work_since(&it)) {
            state.last_use = reading.at;
        }
    }

    pub(crate) fn last_reading(&self) -> Option<Reading> {
        self.0.lock().last_reading
    }

    pub(crate) fn has_been_unused_for(&self, time: Duration) -> bool {
        self.0.lock().has_been_unused_for(time)
    }

    /// Marks the sandbox as idle if it has been unused for `time`. No call can slip in between.
    pub(crate) fn try_set_idle(&self, time: Duration) -> bool {
        let mut state = self.0.lock();
        let is_due = state.has_been_unused_for(time);
        state.is_idle |= is_due;
        is_due
    }

    pub(crate) fn set_idle(&self, is_idle: bool) {
        let mut state = self.0.lock();
        if std::mem::replace(&mut state.is_idle, is_idle) && !is_idle {
            (state.last_use, state.last_reading) = (Instant::now(), None);
        }
    }
}

impl State {
    fn has_been_unused_for(&self, time: Duration) -> bool {
        self.open_calls == 0 && self.last_use.elapsed() >= time
    }
}

/// Keeps a sandbox from counting as idle.
pub(crate) struct OpenCall(Arc<Activity>);

impl Drop for OpenCall {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        (state.open_calls, state.last_use) = (state.open_calls - 1, Instant::now());
    }
}

/// Each method keeps the call open for as long as its result lives.
impl OpenCall {
    pub(crate) fn with_stream<T: 'static>(self, stream: BoxStream<T>) -> BoxStream<T> {
        Box::pin(stream.inspect(move |_| _ = &self.0))
    }

    pub(crate) fn with_process(self, Process { id, input, output, .. }: Process) -> Process {
        Process::new(id, input, self.with_stream(output))
    }

    pub(crate) fn with_input(self, inner: Box<dyn Input>) -> Box<dyn Input> {
        Box::new(InCall { inner, _call: self })
    }

    pub(crate) fn with_file_call(self, inner: Box<dyn FileCall>) -> Box<dyn FileCall> {
        Box::new(InCall { inner, _call: self })
    }
}

struct InCall<T: ?Sized> {
    inner: Box<T>,
    _call: OpenCall,
}

#[async_trait]
impl Input for InCall<dyn Input> {
    async fn write(&mut self, data: &[u8]) -> Result<()> {
        self.inner.write(data).await
    }
}

#[async_trait]
impl FileCall for InCall<dyn FileCall> {
    async fn send(&mut self, data: &[u8]) -> Result<()> {
        self.inner.send(data).await
    }

    async fn flush(&mut self) -> Result<()> {
        self.inner.flush().await
    }

    async fn next(&mut self) -> Result<Option<FileReply>> {
        self.inner.next().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_more_than_a_trickle_of_cpu_or_traffic_is_work() {
        let before =
            Reading { at: Instant::now(), cpu: Duration::ZERO, traffic_bytes: 0, memory_bytes: 0 };
        for (cpu_millis, traffic_bytes, is_work) in
            [(200, 1024, false), (201, 0, true), (0, 1025, true)]
        {
            let (at, cpu) =
                (before.at + Duration::from_secs(10), Duration::from_millis(cpu_millis));
            assert_eq!(
                Reading { at, cpu, traffic_bytes, ..before }.shows_work_since(&before),
                is_work
            );
        }
    }

    #[test]
    fn a_call_either_keeps_a_sandbox_from_idling_or_is_told_to_wake_it() {
        let activity = Arc::<Activity>::default();
        let (call, must_wake) = activity.open_call();
        let stream = call.with_stream(Box::pin(futures_util::stream::empty::<()>()));
        assert!(!must_wake && !activity.try_set_idle(Duration::ZERO));
        drop(stream);
        assert!(activity.try_set_idle(Duration::ZERO) && activity.open_call().1);
    }
}
