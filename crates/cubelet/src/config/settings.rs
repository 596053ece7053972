//! The keys of the config, and their defaults.

use std::{collections::BTreeMap, path::PathBuf};

use serde::Deserialize;
use smart_default::SmartDefault;

use super::{ClassConfig, ListenAddress, Proxy};

/// The section `node`, as it was written. Values are checked once all sources are merged.
pub(crate) type NodeKeys = serde_json::Map<String, serde_json::Value>;

/// The settings of a daemon, or of an embedded engine. `docs/configuration.md` describes each key.
#[derive(Clone, Debug, Deserialize, SmartDefault)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// The directory that holds all state.
    #[default = "/var/lib/cubelet"]
    pub root: PathBuf,
    /// The daemon's Unix socket.
    #[default = "/run/cubelet/cubelet.sock"]
    pub socket: PathBuf,
    /// A group, by name or number, that can use the socket. Its members are as good as root.
    pub socket_group: Option<String>,
    /// Where the daemon serves the E2B API.
    pub listen: Option<ListenAddress>,
    /// Where the daemon serves `/metrics` and `/healthz`.
    pub metrics_listen: Option<ListenAddress>,
    /// The E2B API's settings.
    #[cfg(feature = "e2b")]
    pub e2b: cubelet_e2b::Settings,
    /// Lets a program without that feature read the daemon's file.
    #[cfg(not(feature = "e2b"))]
    #[serde(rename = "e2b")]
    pub(super) _e2b: serde::de::IgnoredAny,
    /// The daemon's settings as a node of a cluster.
    #[cfg(feature = "kubernetes")]
    pub kubernetes: cubelet_kube_node::Settings,
    #[cfg(not(feature = "kubernetes"))]
    #[serde(rename = "kubernetes")]
    pub(super) _kubernetes: serde::de::IgnoredAny,
    /// The daemon's own log.
    pub log: Log,
    /// The HTTP address of an OTLP collector for the daemon's traces.
    pub otlp_endpoint: Option<String>,
    /// Where the daemon sends its audit record.
    pub audit_export: AuditExport,
    /// The proxy that pulls and sandboxes go through.
    pub proxy: Proxy,
    /// PEM files of CAs that pulls and sandboxes trust, besides the system's.
    pub extra_cas: Vec<PathBuf>,
    /// A `KubeletConfiguration`, whose keys are overridden by those of `node`.
    pub(crate) kubelet_config: Option<PathBuf>,
    /// The node's keys, which [`Config::load`] turns into `engine.node` and `runtime.logs`.
    pub(super) node: Option<NodeKeys>,
    /// The engine's settings.
    pub engine: cubelet_engine::Settings,
    /// The built-in runtime's settings.
    pub runtime: cubelet_runtime_oci::Settings,
    /// Runtime classes besides `builtin`, and changes to `runc`, `crun` and `runsc`.
    pub runtime_classes: BTreeMap<String, ClassConfig>,
    /// The containerd that serves the class of that name, and those with a shim.
    #[cfg(feature = "containerd")]
    pub containerd: Option<cubelet_runtime_containerd::Settings>,
    /// Lets a program without that feature read the daemon's file.
    #[cfg(not(feature = "containerd"))]
    #[serde(rename = "containerd")]
    pub(super) _containerd: serde::de::IgnoredAny,
    /// The image store's settings.
    pub images: cubelet_images::Settings,
    /// The network's settings.
    pub network: cubelet_network::Settings,
}

/// Where the daemon sends its audit record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
#[non_exhaustive]
pub struct AuditExport {
    /// A file or a named pipe, which gets JSON lines.
    pub file: Option<PathBuf>,
    /// The HTTP address of an OTLP collector, which gets logs.
    pub otlp_endpoint: Option<String>,
}

/// The daemon's own log.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Log {
    /// The lowest level that is logged.
    pub level: LogLevel,
    /// How a line is written.
    pub format: LogFormat,
}

/// The lowest level that is logged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LogLevel {
    /// Failures of the daemon.
    Error,
    /// Also problems that may need attention.
    Warn,
    /// Also each request.
    #[default]
    Info,
    /// Also each step.
    Debug,
    /// Everything, with the logs of libraries.
    Trace,
}

/// How a line of the log is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LogFormat {
    /// For people, with `key=value` fields.
    #[default]
    Text,
    /// One object on each line.
    Json,
}
