//! The `Cleanup` service.

use cubelet_engine::Engine;
use tonic::Request;

use super::streams::{Reply, reply};
use crate::wire::{
    self,
    cleanup_server::{Cleanup, CleanupServer},
};

pub(super) struct CleanupService(Engine);

pub(super) fn service(engine: &Engine) -> CleanupServer<CleanupService> {
    CleanupServer::new(CleanupService(engine.clone()))
}

#[async_trait::async_trait]
impl Cleanup for CleanupService {
    async fn clean_up(&self, request: Request<wire::CleanUpRequest>) -> Reply<wire::CleanupReport> {
        reply(self.0.clean_up(request.get_ref().dry_run).await)
    }

    async fn get_space(&self, _: Request<wire::GetSpaceRequest>) -> Reply<wire::SpaceReport> {
        reply(self.0.space().await)
    }
}
