//! What is wanted of a sandbox.

mod container;
mod network;
mod volume;

use serde::{Deserialize, Serialize};

pub use self::{
    container::{Container, EnvVar, PullPolicy, ResourceList, Resources, SecurityContext},
    network::{Destination, NetworkMode, NetworkSpec, Port, Protocol, Target},
    volume::{EmptyDir, HostPath, Medium, Volume, VolumeMount, VolumeSource},
};
use crate::{Quantity, text::is_default};

/// What is wanted of a sandbox.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct SandboxSpec {
    /// The containers. There is at least one.
    pub containers: Vec<Container>,
    /// What containers can mount.
    #[serde(skip_serializing_if = "is_default")]
    pub volumes: Vec<Volume>,
    /// Whether a container that ends is started again.
    pub restart_policy: RestartPolicy,
    /// How long containers get between the stop signal and SIGKILL. The default is 30.
    #[serde(skip_serializing_if = "is_default")]
    pub termination_grace_period_seconds: Option<u64>,
    /// The host name inside. The default is the sandbox's name.
    #[serde(skip_serializing_if = "is_default")]
    pub hostname: String,
    /// What it can reach.
    #[serde(skip_serializing_if = "is_default")]
    pub network: NetworkSpec,
    /// The size of the `/dev/shm` that its containers share. The default is 64Mi.
    #[serde(skip_serializing_if = "is_default")]
    pub shm_size: Option<Quantity>,
    /// Delete the sandbox as soon as it has ended.
    #[serde(skip_serializing_if = "is_default")]
    pub auto_remove: bool,
}

impl SandboxSpec {
    /// A sandbox of one container.
    pub fn new(container: Container) -> Self {
        Self { containers: vec![container], ..Self::default() }
    }
}

/// Whether a container that ends is started again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum RestartPolicy {
    /// It is not.
    #[default]
    Never,
    /// Unless its exit code was 0.
    OnFailure,
    /// Whatever its exit code.
    Always,
}
