//! Hooks and probes.

use serde::{Deserialize, Serialize};

use crate::{Signal, text::is_default};

/// What runs after a container's start and before its stop.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Hooks {
    /// The container counts as running only after this. If it fails, the container is killed.
    #[serde(skip_serializing_if = "is_default")]
    pub post_start: Option<Action>,
    /// Runs before the stop signal, within the grace period.
    #[serde(skip_serializing_if = "is_default")]
    pub pre_stop: Option<Action>,
    /// The stop signal, in place of that of the image.
    #[serde(skip_serializing_if = "is_default")]
    pub stop_signal: Option<Signal>,
}

/// A repeated check of a container. A zero takes the default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Probe {
    /// The check.
    #[serde(flatten)]
    pub action: Action,
    /// How long after the container's start it first runs.
    #[serde(default)]
    pub initial_delay_seconds: u32,
    /// How often it runs. The default is 10.
    #[serde(default)]
    pub period_seconds: u32,
    /// How long it may take. The default is 1.
    #[serde(default)]
    pub timeout_seconds: u32,
    /// How many successes in a row count. The default is 1.
    #[serde(default)]
    pub success_threshold: u32,
    /// How many failures in a row count. The default is 3.
    #[serde(default)]
    pub failure_threshold: u32,
    /// The grace period of a container that it kills.
    #[serde(default, skip_serializing_if = "is_default")]
    pub termination_grace_period_seconds: Option<u64>,
}

impl Probe {
    /// A probe with the default timing.
    pub fn new(action: Action) -> Self {
        Self {
            action,
            initial_delay_seconds: 0,
            period_seconds: 0,
            timeout_seconds: 0,
            success_threshold: 0,
            failure_threshold: 0,
            termination_grace_period_seconds: None,
        }
    }
}

/// What a hook or a probe does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Action {
    /// Run a command in the container. Exit code 0 is success.
    Exec(Exec),
    /// Send a GET. A status from 200 to 399 is success.
    HttpGet(HttpGet),
    /// Open a connection. For probes only.
    TcpSocket(TcpSocket),
    /// Ask the standard gRPC health service. For probes only.
    Grpc(Grpc),
    /// Wait. For hooks only.
    Sleep(Sleep),
}

/// A command.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Exec {
    /// The program and its arguments. No shell is involved.
    pub command: Vec<String>,
}

/// An HTTP request to the sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct HttpGet {
    /// The path and query. The default is `/`.
    #[serde(skip_serializing_if = "is_default")]
    pub path: String,
    /// The port.
    pub port: PortRef,
    /// Whether TLS is used. The certificate is not verified.
    pub scheme: Scheme,
    /// More headers.
    #[serde(skip_serializing_if = "is_default")]
    pub http_headers: Vec<Header>,
}

/// Whether a request uses TLS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Scheme {
    /// It does not.
    #[default]
    Http,
    /// It does.
    Https,
}

/// A port, by its number or by the name that its container gives it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a port number up to 65535, or the name of a port")]
pub enum PortRef {
    /// Its number.
    Number(u16),
    /// Its name.
    Name(String),
}

impl Default for PortRef {
    fn default() -> Self {
        Self::Number(0)
    }
}

/// An HTTP header.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Header {
    /// Its name.
    pub name: String,
    /// Its value.
    pub value: String,
}

/// A TCP connection to the sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct TcpSocket {
    /// The port.
    pub port: PortRef,
}

/// A gRPC health check of the sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Grpc {
    /// The port.
    pub port: u16,
    /// The service to ask about.
    #[serde(skip_serializing_if = "is_default")]
    pub service: String,
}

/// A wait.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Sleep {
    /// How long.
    pub seconds: u64,
}
