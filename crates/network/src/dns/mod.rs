//! Name lookup for sandboxes.

mod forwarder;
mod message;
mod rate_limit;
mod resolv_conf;
mod rules;
mod upstream;

pub use self::upstream::host_resolver;
pub(crate) use self::{
    forwarder::{Backend, Client, Forwarder, Ports, resolve},
    rules::NameRules,
    upstream::Upstream,
};

pub(crate) const PORT: u16 = 53;
