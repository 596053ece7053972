//! What the engine does, and what sandboxes use.

use std::time::Instant;

use cubelet_sandbox_core::{DEFAULT_NAMESPACE, ErrorKind, Result, adapter::ProcessUsage};

use super::Engine;
use crate::{SandboxRef, Stats, metrics::Operation, now};

/// What an adapter cannot measure reads as nothing.
fn or_nothing<T: Default>(reading: Result<T>) -> Result<T> {
    match reading {
        Err(error) if error.kind() == ErrorKind::Unimplemented => Ok(T::default()),
        reading => reading,
    }
}

impl Engine {
    /// What a sandbox uses now. The time that this takes grows with the files that it has written.
    pub async fn stats(&self, target: &SandboxRef) -> Result<Stats> {
        let (sandbox, adapters) = (self.get(target)?, &self.shared.adapters);
        let id = sandbox.metadata.uid;
        let class = adapters.recorded_class(&sandbox.spec.runtime_class_name)?;
        let disk = or_nothing(class.images.rootfs_usage(id).await)?;
        let traffic = or_nothing(adapters.network.traffic(id).await)?;
        let processes = or_nothing(class.runtime.usage(id).await)?;
        Ok(Stats { sandbox, time: now(), processes, disk, traffic })
    }

    /// The part of [`Engine::stats`] that is quick to learn.
    pub async fn process_usage(&self, target: &SandboxRef) -> Result<ProcessUsage> {
        let owner = self.shared.registry.find(target)?;
        or_nothing(owner.workflows.class()?.runtime.usage(owner.id()).await)
    }

    /// Every metric, in version 0.0.4 of Prometheus' text format.
    pub fn metrics(&self) -> String {
        self.shared.scrape()
    }

    /// Lets a proxy report that it has brought a sandbox's route up to date, or failed to.
    pub fn count_route_sync(&self, namespace: &str, began: Instant, succeeded: bool) {
        self.count(Operation::RouteSync, namespace, began, succeeded);
    }

    pub(super) fn count(
        &self,
        operation: Operation,
        namespace: &str,
        began: Instant,
        succeeded: bool,
    ) {
        let namespace = if namespace.is_empty() { DEFAULT_NAMESPACE } else { namespace };
        self.shared.metrics.count(operation, namespace, self.source, began, succeeded);
    }
}
