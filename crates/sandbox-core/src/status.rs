//! The status of a sandbox: its observed state.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use crate::{Digest, ImageRef, Timestamp, spec::Port, text::is_default};

/// Where a sandbox is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Phase {
    /// A container has yet to start for the first time.
    #[default]
    Pending,
    /// Every container has started, and one runs or will run again.
    Running,
    /// Every container ended with code 0, for good.
    Succeeded,
    /// The sandbox ended for good, and not well.
    Failed,
    /// The runtime does not answer. Nothing is released meanwhile.
    Unknown,
}

impl Phase {
    /// Whether the sandbox has ended. Such a phase never changes.
    pub fn is_terminal(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

/// The status of a sandbox: its observed state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct SandboxStatus {
    /// Where the sandbox is in its life.
    pub phase: Phase,
    /// A machine-readable reason why the sandbox ended or is stuck.
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    /// One line on why the sandbox ended or is stuck.
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
    /// `Initialized`, `ContainersReady` and `Ready`.
    pub conditions: Vec<Condition>,
    /// The sandbox's address, while it holds one.
    #[serde(rename = "podIP", skip_serializing_if = "is_default")]
    pub ip: Option<IpAddr>,
    /// The host ports that lead to it, while it holds them.
    #[serde(skip_serializing_if = "is_default")]
    pub ports: Vec<Port>,
    /// Whether the sandbox's processes are frozen.
    #[serde(skip_serializing_if = "is_default")]
    pub paused: bool,
    /// Whether the sandbox's processes are on the disk, and not in memory. Unless it is also paused,
    /// it was idle, and any use wakes it.
    #[serde(skip_serializing_if = "is_default")]
    pub hibernated: bool,
    /// One for each init container, in the order of the spec.
    #[serde(skip_serializing_if = "is_default")]
    pub init_container_statuses: Vec<ContainerStatus>,
    /// One for each container, in the order of the spec.
    pub container_statuses: Vec<ContainerStatus>,
}

impl SandboxStatus {
    /// The status of the container or init container of that name.
    pub fn container(&self, name: &str) -> Option<&ContainerStatus> {
        let mut all = self.init_container_statuses.iter().chain(&self.container_statuses);
        all.find(|status| status.name == name)
    }

    /// Why the sandbox is not ready, if that is known.
    pub(crate) fn not_ready_reason(&self) -> Option<String> {
        let conditions = self.conditions.iter().map(|condition| &condition.message);
        let mut messages = [&self.message].into_iter().chain(conditions);
        messages.find(|message| !message.is_empty()).cloned().or_else(|| self.cause_of_end())
    }

    /// Why the sandbox ended, or else how a container last did, though that may be starting again.
    pub(crate) fn cause_of_end(&self) -> Option<String> {
        let own =
            (self.phase.is_terminal() && !self.message.is_empty()).then(|| self.message.clone());
        own.or_else(|| {
            self.container_statuses.iter().find_map(|each| {
                let mut states = [&each.state].into_iter().chain(&each.last_state);
                states.find_map(|state| match state {
                    ContainerState::Terminated(end) if end.message.is_empty() => {
                        Some(format!("container {} exited with code {}", each.name, end.exit_code))
                    }
                    ContainerState::Terminated(end) => Some(crate::printable(&end.message)),
                    _ => None,
                })
            })
        })
    }

    /// Whether the `Ready` condition holds.
    pub fn is_ready(&self) -> bool {
        self.conditions.iter().any(|condition| condition.kind == "Ready" && condition.status)
    }
}

/// A Kubernetes condition of a sandbox, such as Ready.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Condition {
    /// The condition's name.
    #[serde(rename = "type")]
    pub kind: String,
    /// Whether the condition holds. Written as `"True"` or `"False"`.
    #[serde(with = "true_or_false")]
    pub status: bool,
    /// When `status` last changed.
    pub last_transition_time: Timestamp,
    /// A machine-readable reason why the condition does not hold.
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    /// One line on why the condition does not hold.
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
}

impl Condition {
    /// A condition that keeps its time of transition if it is as it was `before`.
    pub(crate) fn following(before: &[Self], kind: &str, status: bool, now: Timestamp) -> Self {
        let unchanged = before.iter().find(|each| each.kind == kind && each.status == status);
        let last_transition_time = unchanged.map_or(now, |each| each.last_transition_time);
        Self { kind: kind.to_owned(), status, last_transition_time, ..Self::default() }
    }

    pub(crate) fn because(self, reason: &str, message: &str) -> Self {
        Self { reason: reason.to_owned(), message: message.to_owned(), ..self }
    }
}

mod true_or_false {
    use serde::{Deserialize, Deserializer, Serializer};

    pub(super) fn serialize<S: Serializer>(holds: &bool, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(if *holds { "True" } else { "False" })
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<bool, D::Error> {
        Ok(String::deserialize(from)? == "True")
    }
}

/// The status of one container.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct ContainerStatus {
    /// The container's name.
    pub name: String,
    /// The image, as the spec names it.
    pub image: ImageRef,
    /// The image's digest, once it is on the machine.
    #[serde(rename = "imageID")]
    pub image_id: Digest,
    /// The container's current state.
    pub state: ContainerState,
    /// How the container's previous run ended.
    #[serde(skip_serializing_if = "is_default")]
    pub last_state: Option<ContainerState>,
    /// Whether the container can serve.
    pub ready: bool,
    /// Whether the container runs, and is past its startup probe.
    pub started: bool,
    /// How often the container was started again.
    pub restart_count: u32,
}

/// The state of a container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, SmartDefault)]
#[serde(rename_all = "camelCase")]
pub enum ContainerState {
    /// The container does not run yet, or not again yet.
    #[default]
    Waiting(Waiting),
    /// The container runs.
    Running(Running),
    /// The container ended.
    Terminated(Terminated),
}

/// Why a container does not run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Waiting {
    /// A machine-readable reason, such as `ContainerCreating` or `CrashLoopBackOff`.
    pub reason: String,
    /// A one-line message.
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
}

/// A container that runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Running {
    /// When the container started.
    pub started_at: Timestamp,
}

/// How a container ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Terminated {
    /// The container's exit code; 128+N for death by signal N.
    pub exit_code: i32,
    /// `Completed`, `Error`, `OOMKilled`, `StartError` or `ContainerStatusUnknown`.
    pub reason: String,
    /// More about the end, if anything is known.
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
    /// When the container started.
    pub started_at: Timestamp,
    /// When the container ended.
    pub finished_at: Timestamp,
}
