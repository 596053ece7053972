//! Metrics, traces and what sandboxes use.

mod metrics;
mod stats;
mod traces;
