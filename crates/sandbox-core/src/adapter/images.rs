//! Images, and the root filesystems that rest on them.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::Attempt;
use crate::{Result, SandboxId, Signal, Timestamp, spec::PullPolicy};

/// Is told how a pull goes. It must not block.
pub type Progress = Arc<dyn Fn(PullProgress) + Send + Sync>;

/// A store of images.
#[async_trait]
pub trait Images: Send + Sync + 'static {
    /// Refuses a malformed reference, with no I/O.
    fn check_reference(&self, reference: &str) -> Result<()>;

    /// Finds an image, or pulls it as `policy` allows. With a `holder`, the image cannot be removed
    /// until [`Images::release`]. This can be dropped at any point.
    async fn acquire(
        &self,
        reference: &str,
        policy: PullPolicy,
        holder: Option<SandboxId>,
        progress: Progress,
    ) -> Result<Image>;

    /// Imports the images in an OCI layout or a `docker save` archive: a directory, or a tar file
    /// that may be compressed. `name` replaces the name that is in it.
    async fn import(&self, source: &Path, name: Option<&str>) -> Result<Vec<Image>>;

    /// Every image.
    async fn list(&self) -> Result<Vec<Image>>;

    /// Removes a name or, given an ID, every name of that image; then whatever nothing else needs.
    /// Refuses to take an image from under a sandbox.
    async fn remove(&self, reference: &str) -> Result<()>;

    /// Makes a fresh writable root filesystem on an image. It holds the image, across restarts
    /// too.
    async fn create_rootfs(&self, container: &Attempt, image: &Image) -> Result<RootFs>;

    /// Removes one root filesystem that nothing runs on.
    async fn remove_rootfs(&self, container: &Attempt) -> Result<()>;

    /// Lets go of the images of a sandbox that is never started again. This is quick, and leaves
    /// its root filesystems to [`Images::purge`].
    async fn release(&self, sandbox: SandboxId) -> Result<()>;

    /// Removes all of a sandbox's root filesystems.
    async fn purge(&self, sandbox: SandboxId) -> Result<()>;
}

/// An image that is on the machine.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Image {
    /// The digest of its configuration, or `host`.
    pub id: String,
    /// The full references that name it.
    pub names: Vec<String>,
    /// The size of its unpacked layers.
    pub size_bytes: u64,
    /// When it came to this machine.
    pub added_at: Timestamp,
    /// How it wants to be run.
    pub config: ImageConfig,
}

/// How an image wants to be run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct ImageConfig {
    /// `USER` or `USER:GROUP`; empty for root.
    pub user: String,
    /// Names and values.
    pub env: Vec<(String, String)>,
    /// The program, and the arguments that it always gets.
    pub entrypoint: Vec<String>,
    /// The arguments that a caller can replace.
    pub cmd: Vec<String>,
    /// Empty for `/`.
    pub working_dir: String,
    /// What asks it to stop, if not SIGTERM.
    pub stop_signal: Option<Signal>,
}

/// A root filesystem, as the mounts that make it. The runtime mounts them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RootFs {
    /// The mounts in order. The first is at `/`.
    pub overlays: Vec<Overlay>,
}

/// An overlayfs mount. Its directories hold the user IDs that are seen inside, and mark opaque
/// directories with `trusted.overlay.opaque`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Overlay {
    /// Where it goes in the container.
    pub target: String,
    /// The read-only layers, topmost first. There is at least one, and none comes twice.
    pub lower: Vec<PathBuf>,
    /// The writable layer.
    pub upper: PathBuf,
    /// Overlayfs's scratch directory, beside `upper`.
    pub work: PathBuf,
    /// Use the read-only layers unmapped if their filesystem cannot be ID-mapped.
    pub may_be_unmapped: bool,
}

/// How far one layer of a pull is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct PullProgress {
    /// The layer's digest.
    pub layer: String,
    /// What is happening to it.
    pub stage: PullStage,
    /// Bytes received.
    pub done_bytes: u64,
    /// Its compressed size.
    pub total_bytes: u64,
}

/// What is happening to a layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum PullStage {
    /// It is being received.
    #[default]
    Downloading,
    /// It is being unpacked.
    Unpacking,
    /// It is on the machine.
    Done,
}
