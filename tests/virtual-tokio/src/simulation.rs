//! The clock and the scheduler of this thread's simulation. Its random numbers are `fastrand`'s.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker},
    time::Duration,
};

use tokio::{runtime, sync::Notify, task::JoinHandle};

/// A deadline in milliseconds, and a number that orders equal ones.
type Timer = (u64, u64);

#[derive(Default)]
struct Clock {
    millis: u64,
    timers_made: u64,
    timers: BTreeMap<Timer, Waker>,
}

thread_local! {
    static CLOCK: RefCell<Option<Clock>> = const { RefCell::new(None) };
}

fn clock<T>(use_it: impl FnOnce(&mut Clock) -> T) -> T {
    CLOCK.with_borrow_mut(|clock| use_it(clock.as_mut().expect("no simulation has begun")))
}

/// Sets this thread's clock to zero, and seeds its random numbers.
pub fn begin(seed: u64) {
    CLOCK.set(Some(Clock::default()));
    fastrand::seed(seed);
}

/// Whether this thread has begun a simulation.
pub fn is_on() -> bool {
    CLOCK.with_borrow(Option::is_some)
}

/// The time since the beginning.
pub fn elapsed() -> Duration {
    Duration::from_millis(clock(|clock| clock.millis))
}

/// Moves the clock on to the next timer, but not past `limit`, and fires the timers that are due.
pub fn advance_towards(limit: Duration) {
    let due = clock(|clock| {
        let next = clock.timers.keys().next().map_or(u64::MAX, |(millis, _)| *millis);
        clock.millis = next.min(millis(limit)).max(clock.millis);
        let mut due = Vec::new();
        while let Some(timer) = clock.timers.first_entry().filter(|it| it.key().0 <= clock.millis) {
            due.push(timer.remove());
        }
        due
    });
    due.into_iter().for_each(Waker::wake);
}

/// Takes no time, or a few milliseconds.
pub async fn jitter() {
    if let millis @ 1.. = fastrand::u64(..6).saturating_sub(2) {
        wait_until(elapsed() + Duration::from_millis(millis)).await;
    }
}

#[doc(hidden)]
pub fn first_branch() -> u32 {
    fastrand::u32(..60)
}

fn millis(time: Duration) -> u64 {
    time.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}

/// Takes at least a millisecond, so that a loop around it cannot stop the clock.
pub(crate) async fn wait_until(time: Duration) {
    struct Cancel(Timer);
    impl Drop for Cancel {
        fn drop(&mut self) {
            drop(clock(|clock| clock.timers.remove(&self.0)));
        }
    }
    let timer = Cancel(clock(|clock| {
        clock.timers_made += 1;
        (millis(time).max(clock.millis + 1), clock.timers_made)
    }));
    poll_fn(|context| {
        clock(|clock| {
            if clock.millis >= timer.0.0 {
                return Poll::Ready(());
            }
            clock.timers.insert(timer.0, context.waker().clone());
            Poll::Pending
        })
    })
    .await;
}

/// The tasks of one simulated process. Dropping it ends them all where they stand.
#[derive(Debug)]
pub struct Scheduler {
    runtime: runtime::Runtime,
    idle: Arc<Notify>,
}

impl Default for Scheduler {
    fn default() -> Self {
        let idle = Arc::new(Notify::new());
        let report = idle.clone();
        let mut builder = runtime::Builder::new_current_thread();
        let runtime = builder.on_thread_park(move || report.notify_one()).build();
        Self { runtime: runtime.expect("a runtime with no drivers needs nothing"), idle }
    }
}

impl Scheduler {
    /// Adds a task.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.runtime.spawn(task)
    }

    /// Runs tasks until each of them waits. No time passes.
    pub fn run_until_idle(&self) {
        self.runtime.block_on(self.idle.notified());
    }
}
