//! The `Claims` service.

use cubelet_engine::Engine;
use tonic::Request;

use super::streams::{Reply, reply};
use crate::{
    convert::field,
    limits::MAX_MESSAGE,
    wire::{
        self,
        claims_server::{Claims, ClaimsServer},
    },
};

pub(super) struct ClaimService(Engine);

pub(super) fn service(engine: &Engine) -> ClaimsServer<ClaimService> {
    ClaimsServer::new(ClaimService(engine.clone())).max_decoding_message_size(MAX_MESSAGE)
}

#[async_trait::async_trait]
impl Claims for ClaimService {
    async fn claim(&self, request: Request<wire::ClaimRequest>) -> Reply<wire::ClaimResponse> {
        let wire::ClaimRequest { namespace, spec } = request.into_inner();
        reply(self.0.claim(&namespace, field("spec", spec)?).await)
    }
}
