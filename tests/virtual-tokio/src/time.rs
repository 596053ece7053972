//! Time that is virtual in a simulation, and tokio's elsewhere.

use std::{
    ops::{Add, Sub},
    sync::LazyLock,
    time::Duration,
};

use crate::simulation;

static ORIGIN: LazyLock<tokio::time::Instant> = LazyLock::new(tokio::time::Instant::now);

/// A point in time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(Duration);

impl Instant {
    /// The present.
    pub fn now() -> Self {
        Self(if simulation::is_on() { simulation::elapsed() } else { ORIGIN.elapsed() })
    }

    /// The time since this point.
    pub fn elapsed(&self) -> Duration {
        Self::now() - *self
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration))
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

/// Waits until a point in time.
pub async fn sleep_until(deadline: Instant) {
    match simulation::is_on() {
        true => simulation::wait_until(deadline.0).await,
        false => tokio::time::sleep(deadline - Instant::now()).await,
    }
}

/// Waits for some time.
pub fn sleep(duration: Duration) -> impl Future<Output = ()> {
    sleep_until(Instant::now() + duration)
}

/// The time was up first.
#[derive(Debug)]
pub struct Elapsed;

/// Gives work up after some time.
pub async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T, Elapsed> {
    tokio::select! {
        biased;
        done = work => Ok(done),
        () = sleep(limit) => Err(Elapsed),
    }
}
