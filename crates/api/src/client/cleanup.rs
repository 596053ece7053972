//! Calls of the `Cleanup` service.

use cubelet_engine::{CleanupReport, SpaceReport};
use cubelet_sandbox_core::Result;

use super::{Client, read, streams::answer};
use crate::wire::{self, cleanup_client::CleanupClient};

impl Client {
    /// Does now what the collectors would do in time, evictions included. A dry run only plans.
    pub async fn clean_up(&self, dry_run: bool) -> Result<CleanupReport> {
        read(answer(stub!(self, CleanupClient).clean_up(wire::CleanUpRequest { dry_run }).await)?)
    }

    /// Measures where the space is.
    pub async fn space(&self) -> Result<SpaceReport> {
        read(answer(stub!(self, CleanupClient).get_space(wire::GetSpaceRequest {}).await)?)
    }
}
