//! The [`Artifacts`] trait.

mod export;
mod import;
mod received;

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Context, Result,
    adapter::ByteStream,
    object::{Kind, ObjectKey},
};
use cubelet_service::{Artifacts, ImportRequest, Manifest};

use super::Engine;

#[async_trait]
impl Artifacts for Engine {
    async fn export(&self, source: &ObjectKey, files_only: bool) -> Result<ByteStream> {
        let mut change = self.object_change("export", source);
        change
            .watch(self.export_artifact(source, files_only))
            .await
            .context(|| format!("cannot export {source}"))
    }

    async fn import(&self, artifact: ByteStream, request: &ImportRequest) -> Result<Manifest> {
        let mut change = self.node_change("import", "artifact", &request.name);
        let namespace = ObjectKey::new(Kind::Snapshot, &request.namespace, "").namespace;
        change.edit(|entry| entry.namespace = namespace);
        let imported = change.watch(self.import_artifact(artifact, request)).await;
        if let Ok(Manifest { key, .. }) = &imported {
            change.edit(|entry| entry.message = format!("as {key}"));
        }
        imported.context(|| "cannot import the artifact")
    }

    async fn signing_key(&self) -> Result<String> {
        Ok(self.parts.keyring.own().await?.public().to_string())
    }
}
