//! Cleaning the node on request.

use cubelet_sandbox_core::Result;

use super::Engine;
use crate::{CleanupReport, SpaceReport, stopped};

impl Engine {
    /// Does now what the collectors would do in time, evictions included. A dry run only plans.
    pub async fn clean_up(&self, dry_run: bool) -> Result<CleanupReport> {
        let shared = self.shared.clone();
        self.to_its_end(async move {
            let report = shared.clean_up(dry_run).await;
            if shared.stopping.is_cancelled() { Err(stopped()) } else { Ok(report) }
        })
        .await
    }

    /// Measures where the space is. This walks the files of every sandbox.
    pub async fn space(&self) -> Result<SpaceReport> {
        self.shared.space().await
    }
}
