//! Serves the E2B SDKs from a [`FullService`](cubelet_service::FullService), such as the engine:
//! their control API, commands and files, and a proxy to the ports of sandboxes, on one HTTP port.
//!
//! Bind a [`Listener`], then start a [`Server`] on it. All that the server knows of a sandbox is in
//! that sandbox's record, so a new server goes on where the last one stopped.

#![forbid(unsafe_code)]

mod activity;
mod admission;
mod api_key;
mod app;
mod attributes;
mod base_template;
mod budget;
mod builds;
mod clock;
mod connections;
mod control;
mod cors;
mod crypto;
mod dialer;
mod discard_body;
mod endings;
mod envd;
mod error;
mod events;
mod http2;
mod key_auth;
mod lifecycle;
mod listener;
mod live_builds;
mod locks;
mod monitoring;
mod private_file;
mod quota;
mod sandbox_table;
mod server;
mod settings;
mod sizes;
mod snapshots;
mod spool;
mod template_store;
mod templates;
mod tls;
mod token_auth;
mod tokens;
mod traffic;
mod upload_store;
mod usage;
mod volume_content;
mod volumes;
mod warm_starts;
mod webhooks;

#[doc(hidden)]
pub use self::{
    api_key::{KEY_LABEL, Key},
    base_template::check_base,
    listener::Serving,
    monitoring::serve_monitoring,
};
pub use self::{
    listener::Listener,
    server::{Options, Server},
    settings::{Alias, Settings, Tls},
};
