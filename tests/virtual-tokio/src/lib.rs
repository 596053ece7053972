//! Tokio, with every part replaced that would keep a run from being repeated.
//!
//! A crate takes this in tokio's place with `extern crate cubelet_virtual_tokio as tokio`. On a
//! thread that has [begun](simulation::begin) a simulation, time is virtual, blocking work runs as a
//! task, and `select!` chooses by the seed. Tokio's own paused clock would not do: without
//! `tokio_unstable`, `select!` and `watch` draw on random numbers that cannot be seeded.

pub mod simulation;
pub mod time;

#[doc(hidden)]
pub use ::tokio as real;
pub use ::tokio::*;

/// Tokio's, with a `watch` that wakes in order.
pub mod sync {
    pub mod watch;

    pub use ::tokio::sync::*;
}

/// Tokio's, with no threads in a simulation.
pub mod task {
    pub use ::tokio::task::*;

    /// In a simulation, the work is done in one step, a moment later.
    pub fn spawn_blocking<T: Send + 'static>(
        work: impl FnOnce() -> T + Send + 'static,
    ) -> JoinHandle<T> {
        if !crate::simulation::is_on() {
            return ::tokio::task::spawn_blocking(work);
        }
        spawn(async {
            crate::simulation::jitter().await;
            work()
        })
    }
}

/// Tokio's, but the seed says which branch is asked first.
#[macro_export]
macro_rules! select {
    (biased; $($branches:tt)*) => { $crate::real::select!(biased; $($branches)*) };
    ($($branches:tt)*) => {
        $crate::real::select!(@{ start={ $crate::simulation::first_branch() }; () } $($branches)*)
    };
}
