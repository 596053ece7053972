//! The `Usage` service.

use cubelet_engine::{Engine, SandboxRef};
use tonic::Request;

use super::streams::{Reply, reply};
use crate::wire::{
    self,
    usage_server::{Usage, UsageServer},
};

pub(super) struct UsageService(Engine);

pub(super) fn service(engine: &Engine) -> UsageServer<UsageService> {
    UsageServer::new(UsageService(engine.clone()))
}

#[async_trait::async_trait]
impl Usage for UsageService {
    async fn get_stats(&self, request: Request<wire::GetStatsRequest>) -> Reply<wire::Stats> {
        let wire::GetStatsRequest { namespace, name } = request.into_inner();
        reply(self.0.stats(&SandboxRef::new(namespace, name)).await)
    }
}
