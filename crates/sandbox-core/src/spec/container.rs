//! What is wanted of one container.

use serde::{Deserialize, Serialize};

use super::{Port, VolumeMount};
use crate::{Quantity, text::is_default};

/// A program, with the image that it runs in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Container {
    /// Unique in the sandbox. A sandbox's only container is `main` by default.
    pub name: String,
    /// An image reference, or `host`.
    pub image: String,
    /// When the registry is asked for the image.
    pub image_pull_policy: PullPolicy,
    /// Replaces the image's entrypoint, and drops its arguments. A lone empty string only drops.
    #[serde(skip_serializing_if = "is_default")]
    pub command: Vec<String>,
    /// Replaces the image's arguments.
    #[serde(skip_serializing_if = "is_default")]
    pub args: Vec<String>,
    /// Replaces the image's working directory.
    #[serde(skip_serializing_if = "is_default")]
    pub working_dir: String,
    /// Replaces the image's user: `USER` or `USER:GROUP`, by name or number.
    #[serde(skip_serializing_if = "is_default")]
    pub user: String,
    /// Added to the image's environment.
    #[serde(skip_serializing_if = "is_default")]
    pub env: Vec<EnvVar>,
    /// Ports that it listens on.
    #[serde(skip_serializing_if = "is_default")]
    pub ports: Vec<Port>,
    /// What it may use.
    #[serde(skip_serializing_if = "is_default")]
    pub resources: Resources,
    /// Where the sandbox's volumes appear.
    #[serde(skip_serializing_if = "is_default")]
    pub volume_mounts: Vec<VolumeMount>,
    /// Its privileges.
    #[serde(skip_serializing_if = "is_default")]
    pub security_context: SecurityContext,
    /// Keep its standard input open.
    #[serde(skip_serializing_if = "is_default")]
    pub stdin: bool,
    /// Give it a terminal.
    #[serde(skip_serializing_if = "is_default")]
    pub tty: bool,
    /// Run it under the built-in init, which reaps orphans and forwards signals.
    #[serde(skip_serializing_if = "is_default")]
    pub init: bool,
}

impl Container {
    /// A container that runs an image with these arguments, or with its own if there are none.
    pub fn new<A: Into<String>>(
        image: impl Into<String>,
        args: impl IntoIterator<Item = A>,
    ) -> Self {
        let args = args.into_iter().map(Into::into).collect();
        Self { image: image.into(), args, ..Self::default() }
    }
}

/// When the registry is asked for an image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum PullPolicy {
    /// Only if the machine lacks it.
    #[default]
    IfNotPresent,
    /// At every start.
    Always,
    /// Not at all.
    Never,
}

/// An environment variable.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct EnvVar {
    /// Its name.
    pub name: String,
    /// Its value.
    pub value: String,
}

impl EnvVar {
    /// Makes a variable.
    pub fn new(name: impl Into<String>, value: impl Into<String>) -> Self {
        Self { name: name.into(), value: value.into() }
    }
}

/// What a container may use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Resources {
    /// What the kernel holds it to.
    #[serde(skip_serializing_if = "is_default")]
    pub limits: ResourceList,
}

/// Amounts of each resource.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ResourceList {
    /// Cores.
    #[serde(skip_serializing_if = "is_default")]
    pub cpu: Option<Quantity>,
    /// Bytes of memory. Swap does not add to it.
    #[serde(skip_serializing_if = "is_default")]
    pub memory: Option<Quantity>,
    /// Processes and threads.
    #[serde(skip_serializing_if = "is_default")]
    pub pids: Option<Quantity>,
}

/// A container's privileges inside its sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct SecurityContext {
    /// Whether set-user-ID programs such as `sudo` work. They do by default.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_privilege_escalation: Option<bool>,
    /// Mount the image read-only.
    #[serde(skip_serializing_if = "is_default")]
    pub read_only_root_filesystem: bool,
}
