//! The `Artifacts` service.

use std::future::ready;

use futures_util::{StreamExt, TryStreamExt, stream};
use tonic::{Request, Response, Streaming};

use super::{
    handler::{Answers, Handler, Reply, reply},
    streams,
};
use crate::{
    convert::field,
    status::to_status,
    wire::{self, artifacts_server::Artifacts},
};

#[async_trait::async_trait]
impl Artifacts for Handler {
    type ExportStream = Answers<wire::ExportResponse>;

    async fn export(&self, request: Request<wire::ExportRequest>) -> Reply<Self::ExportStream> {
        let wire::ExportRequest { source, files_only } = request.into_inner();
        let source = field("source", source.unwrap_or_default())?;
        let artifact = self.until_shutdown(self.service.export(&source, files_only)).await;
        self.reply_stream(artifact.map_err(to_status)?.map_ok(|data| wire::ExportResponse { data }))
    }

    async fn import(
        &self,
        request: Request<Streaming<wire::ImportRequest>>,
    ) -> Reply<wire::Object> {
        let mut requests = request.into_inner();
        let mut first = streams::first(&mut requests).await?;
        let options = field("options", first.options.take())?;
        let parts = stream::once(ready(Ok(first))).chain(requests);
        let artifact = streams::upload(parts.map_ok(|part| (part.data, part.last)));
        reply(self.until_shutdown(self.service.import(artifact, &options)).await)
    }

    async fn get_signing_key(
        &self,
        _: Request<wire::GetSigningKeyRequest>,
    ) -> Reply<wire::GetSigningKeyResponse> {
        let public_key = self.service.signing_key().await.map_err(to_status)?;
        Ok(Response::new(wire::GetSigningKeyResponse { public_key }))
    }
}
