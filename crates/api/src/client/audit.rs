//! The client's calls on the audit record.

use async_trait::async_trait;
use cubelet_sandbox_core::{Namespace, Result, adapter::BoxStream, audit::AuditEntry};
use cubelet_service::{Audit, AuditRequest, UsageTotal};

use super::{
    Client, read,
    streams::{answer, answers},
};
use crate::{
    convert::Wire,
    wire::{self, audit_client::AuditClient},
};

#[async_trait]
impl Audit for Client {
    async fn audit(&self, request: &AuditRequest) -> Result<BoxStream<Result<AuditEntry>>> {
        let request: wire::AuditRequest = request.to_wire();
        answers(stub!(self, AuditClient).read(request).await, read)
    }

    async fn usage(&self, namespace: &Namespace) -> Result<Vec<UsageTotal>> {
        let request = wire::GetUsageRequest { namespace: namespace.to_string() };
        read(answer(stub!(self, AuditClient).get_usage(request).await)?.totals)
    }
}
