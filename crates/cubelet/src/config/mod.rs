//! The config: its keys, its file, and the flags that find it.

mod address;
mod classes;
mod file;
#[cfg(feature = "cli")]
mod flags;
mod node;
mod proxy;
mod settings;

pub(crate) use self::proxy::destination as proxy_destination;
pub use self::{
    address::ListenAddress,
    classes::ClassConfig,
    proxy::Proxy,
    settings::{AuditExport, Config, Log, LogFormat, LogLevel},
};
#[cfg(feature = "cli")]
pub(crate) use self::{flags::ConfigFlags, node::KEYS as NODE_KEYS, settings::NodeKeys};
