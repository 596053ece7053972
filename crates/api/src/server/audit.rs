//! The `Audit` service.

use futures_util::TryStreamExt;
use tonic::{Request, Response};

use super::handler::{Answers, Handler, Reply};
use crate::{
    convert::Wire,
    status::to_status,
    wire::{self, audit_server::Audit},
};

#[async_trait::async_trait]
impl Audit for Handler {
    type ReadStream = Answers<wire::AuditEntry>;

    async fn read(&self, request: Request<wire::AuditRequest>) -> Reply<Self::ReadStream> {
        let entries = self.service.audit(&Wire::from_wire(request.into_inner())?).await;
        self.reply_stream(entries.map_err(to_status)?.map_ok(|entry| entry.to_wire()))
    }

    async fn get_usage(
        &self,
        request: Request<wire::GetUsageRequest>,
    ) -> Reply<wire::GetUsageResponse> {
        let totals = self.service.usage(&request.into_inner().namespace.into()).await;
        Ok(Response::new(wire::GetUsageResponse { totals: totals.map_err(to_status)?.to_wire() }))
    }
}
