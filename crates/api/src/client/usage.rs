//! Calls of the `Usage` service.

use cubelet_engine::{SandboxRef, Stats};
use cubelet_sandbox_core::Result;

use super::{Client, names, read, streams::answer};
use crate::wire::{self, usage_client::UsageClient};

impl Client {
    /// What a sandbox uses now.
    pub async fn stats(&self, target: &SandboxRef) -> Result<Stats> {
        let (namespace, name) = names(target);
        let request = wire::GetStatsRequest { namespace, name };
        read(answer(stub!(self, UsageClient).get_stats(request).await)?)
    }
}
