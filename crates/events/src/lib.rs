//! Runtime events, and a queue that keeps them ordered per key.

#![forbid(unsafe_code)]

mod event;

pub use event::{Event, EventKind};
