//! Storage that containers mount.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Quantity, text::is_default};

/// Storage that a sandbox's containers can mount.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Volume {
    /// Unique in the sandbox.
    pub name: String,
    /// What backs it.
    #[serde(flatten)]
    pub source: VolumeSource,
}

impl Volume {
    /// Makes a volume.
    pub fn new(name: impl Into<String>, source: VolumeSource) -> Self {
        Self { name: name.into(), source }
    }
}

/// What backs a volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum VolumeSource {
    /// A file or directory of the host.
    HostPath(HostPath),
    /// A directory that starts empty, and goes with the sandbox.
    EmptyDir(EmptyDir),
}

/// A file or directory of the host. Its user IDs are the same inside.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct HostPath {
    /// An absolute path that exists.
    pub path: PathBuf,
}

impl HostPath {
    /// Names a file or directory of the host.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into() }
    }
}

/// A directory that starts empty, and goes with the sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct EmptyDir {
    /// Where its files are kept.
    #[serde(skip_serializing_if = "is_default")]
    pub medium: Medium,
    /// The most that it holds.
    #[serde(skip_serializing_if = "is_default")]
    pub size_limit: Option<Quantity>,
}

/// Where the files of an [`EmptyDir`] are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Medium {
    /// Under the engine's root directory.
    #[default]
    #[serde(rename = "")]
    Disk,
    /// In a tmpfs, charged to the container that writes them.
    Memory,
}

/// Where a volume appears in a container.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct VolumeMount {
    /// The volume's name.
    pub name: String,
    /// An absolute path in the container.
    pub mount_path: String,
    /// Refuse writes.
    #[serde(skip_serializing_if = "is_default")]
    pub read_only: bool,
}

impl VolumeMount {
    /// A writable mount.
    pub fn new(name: impl Into<String>, mount_path: impl Into<String>) -> Self {
        Self { name: name.into(), mount_path: mount_path.into(), ..Self::default() }
    }
}
