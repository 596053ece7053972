//! The control API: each request has a key, and sees that key's namespace.

mod builds;
mod create;
mod describe;
mod events;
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
mod webhooks;

pub(crate) use self::{middleware::normalize_path, router::router};
