//! The control API: each request has a key, and sees that key's namespace.

mod builds;
mod create;
mod describe;
mod lifecycle;
mod list;
mod logs;
mod metrics;
mod middleware;
mod network;
mod proxy_rules;
mod request;
mod router;
mod secrets;
mod snapshots;
mod templates;
mod uploads;
mod volumes;

pub(crate) use self::{middleware::normalize_path, router::router};
