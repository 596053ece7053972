//! The client's calls on artifacts.

use async_trait::async_trait;
use cubelet_sandbox_core::{Result, adapter::ByteStream, object::ObjectKey};
use cubelet_service::{Artifacts, ImportRequest, Manifest};
use futures_util::StreamExt;

use super::{
    Client, read,
    streams::{Outgoing, answer, answers, upload},
};
use crate::{
    convert::Wire,
    wire::{self, artifacts_client::ArtifactsClient},
};

#[async_trait]
impl Artifacts for Client {
    async fn export(&self, source: &ObjectKey, files_only: bool) -> Result<ByteStream> {
        let request = wire::ExportRequest { source: Some(source.to_wire()), files_only };
        answers(stub!(self, ArtifactsClient).export(request).await, |part| Ok(part.data))
    }

    async fn import(&self, artifact: ByteStream, request: &ImportRequest) -> Result<Manifest> {
        let mut options: Option<wire::ImportOptions> = request.to_wire();
        let mut artifacts = stub!(self, ArtifactsClient);
        let imported = upload(artifact, |parts| {
            let part =
                move |(data, last)| wire::ImportRequest { options: options.take(), data, last };
            artifacts.import(Outgoing::new(parts.map(part)))
        });
        read(imported.await?)
    }

    async fn signing_key(&self) -> Result<String> {
        let request = wire::GetSigningKeyRequest {};
        Ok(answer(stub!(self, ArtifactsClient).get_signing_key(request).await)?.public_key)
    }
}
