//! Images, and the trait that provides them.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{ByteStream, DiskUsage, PullContext, Reservation, unsupported};
use crate::{Digest, ImageRef, Namespace, Result, SandboxId, Signal, Timestamp, spec::PullPolicy};

/// A callback for the progress of a pull. It must not block.
pub type Progress = Arc<dyn Fn(PullProgress) + Send + Sync>;

/// Finds, pulls, imports and removes images.
#[async_trait]
pub trait Images: Send + Sync + 'static {
    /// Refuses a malformed reference, with no I/O.
    fn check_reference(&self, reference: &ImageRef) -> Result<()>;

    /// Finds an image, or pulls it as `policy` allows, with the rights, logins and space of
    /// `context`. A store that cannot keep tenants apart must refuse a tenant. With a `holder`, the
    /// image cannot be removed until [`Images::release_images`]. The future can be dropped at any
    /// point.
    async fn acquire(
        &self,
        reference: &ImageRef,
        policy: PullPolicy,
        holder: Option<SandboxId>,
        progress: Progress,
        context: &PullContext,
    ) -> Result<Image>;

    /// Ends all holds of a sandbox that never starts again, on images and on snapshots. This is
    /// quick, and leaves the sandbox's root filesystems in place.
    async fn release_images(&self, sandbox: SandboxId) -> Result<()>;

    /// Imports the images in an OCI layout or a `docker save` archive: a directory, or a tar file
    /// that may be compressed. `name` replaces the names in the source. `space` admits every write.
    async fn import(
        &self,
        source: &Path,
        name: Option<&ImageRef>,
        space: Arc<dyn Reservation>,
    ) -> Result<Vec<Image>>;

    /// Lists every image.
    async fn list(&self) -> Result<Vec<Image>>;

    /// Removes a name or, given an ID, every name of that image, and then the unused layers.
    /// Refuses to remove an image that a sandbox holds.
    async fn remove(&self, reference: &ImageRef) -> Result<()>;

    /// Pins an image, which exempts it from garbage collection, or unpins it. An imported image
    /// starts out pinned.
    async fn set_pinned(&self, _reference: &ImageRef, _pinned: bool) -> Result<Image> {
        unsupported("pin images")
    }

    /// Imports a tar file, which may be compressed, of a root filesystem.
    async fn import_rootfs(
        &self,
        _source: &Path,
        _name: &ImageRef,
        _space: Arc<dyn Reservation>,
    ) -> Result<Image> {
        unsupported("import a root filesystem")
    }

    /// Gives an image one more name, and pins it.
    async fn tag(&self, _source: &ImageRef, _name: &ImageRef) -> Result<Image> {
        unsupported("tag images")
    }

    /// An image as a tar archive of an OCI layout.
    async fn export(&self, _reference: &ImageRef) -> Result<ByteStream> {
        unsupported("export images")
    }

    /// Sends an image to the registry in its name, and returns the digest of its manifest. The
    /// future can be dropped at any point.
    async fn push(&self, _name: &ImageRef) -> Result<Digest> {
        unsupported("push images")
    }
}

/// An image that is on the machine.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Image {
    /// The digest of the image's configuration, or `host`.
    pub id: Digest,
    /// The image's names, as full references.
    pub names: Vec<ImageRef>,
    /// The size of the unpacked layers.
    pub size_bytes: u64,
    /// When the image was pulled or imported.
    pub added_at: Timestamp,
    /// The defaults for the image's containers.
    pub config: ImageConfig,
    /// The image is exempt from garbage collection.
    pub pinned: bool,
}

/// The content of an image store, for the garbage collector.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImageInventory {
    /// A directory on the filesystem that holds the layers.
    pub directory: PathBuf,
    /// The images and snapshots.
    pub images: Vec<StoredImage>,
}

/// An image or a snapshot, with its layers and its use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredImage {
    /// The image. [`StorageGc::collect`](super::StorageGc::collect) takes its `id`.
    pub image: Image,
    /// The snapshot that the image belongs to. Such an image is always in use.
    pub snapshot: Option<SandboxId>,
    /// The namespace that pulled the image and is charged for it. Empty for the operator.
    pub namespace: Namespace,
    /// The name and size of each layer. A shared layer has the same name in every image.
    pub layers: Vec<(String, DiskUsage)>,
    /// The sandboxes whose disks share blocks with these layers, each with the most bytes that it
    /// shares with all snapshots. To overwrite those takes space, though the disk does not grow.
    pub shared_bytes: Vec<(SandboxId, u64)>,
    /// When a sandbox last used the image. This survives a restart.
    pub last_used_at: Option<Timestamp>,
    /// A sandbox holds the image, or a snapshot is based on it.
    pub in_use: bool,
}

/// An image's defaults for its containers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct ImageConfig {
    /// `USER` or `USER:GROUP`; empty for root.
    pub user: String,
    /// The environment variables.
    pub env: Vec<(String, String)>,
    /// The program, and its fixed arguments.
    pub entrypoint: Vec<String>,
    /// The arguments that a caller can replace.
    pub cmd: Vec<String>,
    /// The working directory; empty for `/`.
    pub working_dir: String,
    /// The stop signal, if not SIGTERM.
    pub stop_signal: Option<Signal>,
    /// The absolute paths of the directories that must stay writable.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<String>,
    /// The [high IDs](crate::launch::IdMap) of the image's user, files and accounts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub high_ids: Vec<u32>,
    /// The image's labels.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// The ports that the image declares, such as `80/tcp`. None is published for that.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub exposed_ports: Vec<String>,
    /// The shell of a Dockerfile that builds on the image, if not `/bin/sh -c`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shell: Vec<String>,
    /// The instructions that a Dockerfile which builds on the image runs first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub on_build: Vec<String>,
    /// Docker's `Healthcheck` object as JSON, or empty. Cubelet passes it on, and does not run it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub healthcheck: String,
}

/// The progress of one layer of a pull.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct PullProgress {
    /// The layer's digest.
    pub layer: Digest,
    /// The layer's stage.
    pub stage: PullStage,
    /// Bytes received.
    pub done_bytes: u64,
    /// The layer's compressed size.
    pub total_bytes: u64,
}

/// The stage of a layer in a pull.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum PullStage {
    /// The layer is being downloaded.
    #[default]
    Downloading,
    /// The layer is being unpacked.
    Unpacking,
    /// The layer is on the machine.
    Done,
}
