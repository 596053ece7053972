//! Carrying snapshots and hibernated sandboxes between roots.

use async_trait::async_trait;
use cubelet_sandbox_core::{Name, Namespace, Result, adapter::ByteStream, object::ObjectKey};

use crate::manifests::Manifest;

/// Exports and imports artifacts. An artifact has all that another root needs, the image included,
/// and is signed by the root that exported it.
#[async_trait]
pub trait Artifacts: Send + Sync {
    /// A snapshot or a hibernated sandbox as an artifact. The source stays as it is. With
    /// `files_only` the artifact has no memory, and the sandbox need not be hibernated.
    async fn export(&self, source: &ObjectKey, files_only: bool) -> Result<ByteStream>;

    /// Makes the snapshot or the hibernated sandbox of an artifact, and answers once that is durable.
    /// A failure leaves nothing.
    ///
    /// Memory is `PermissionDenied` unless the artifact's key is trusted. A sandbox keeps its ID if
    /// that is free.
    async fn import(&self, artifact: ByteStream, request: &ImportRequest) -> Result<Manifest>;

    /// The public key of this root's artifacts, as the setting `trustedKeys` of another takes it.
    async fn signing_key(&self) -> Result<String>;
}

/// The options of an import.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImportRequest {
    /// The namespace to import into, or empty for the default one. The artifact's own does not count.
    pub namespace: Namespace,
    /// The new name, or empty for that in the artifact.
    pub name: Name,
    /// Leave the memory out. The result is then a snapshot, also of a hibernated sandbox.
    pub files_only: bool,
}
