//! The [`Artifacts`] trait.

mod export;
mod import;
mod received;

use async_trait::async_trait;
use cubelet_sandbox_core::{Context, Result, adapter::ByteStream, object::ObjectKey};
use cubelet_service::{Artifacts, ImportRequest, Manifest};

use super::Engine;

#[async_trait]
impl Artifacts for Engine {
    async fn export(&self, source: &ObjectKey, files_only: bool) -> Result<ByteStream> {
        self.export_artifact(source, files_only).await.context(|| format!("cannot export {source}"))
    }

    async fn import(&self, artifact: ByteStream, request: &ImportRequest) -> Result<Manifest> {
        self.import_artifact(artifact, request).await.context(|| "cannot import the artifact")
    }

    async fn signing_key(&self) -> Result<String> {
        Ok(self.parts.keyring.own().await?.public().to_string())
    }
}
