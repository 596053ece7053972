//! Metrics, traces and what sandboxes use.

mod stats;
mod traces;
