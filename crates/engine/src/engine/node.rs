//! The traits about the node as a whole: [`Node`], [`Monitoring`] and [`ClusterNode`].

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use cubelet_sandbox_core::{
    DEFAULT_NAMESPACE, Metadata, Namespace, Origin, Result, Sandbox, Source,
    adapter::{Attempt, ProcessUsage, Reservation},
    machine::{Admission, Input, Machine},
    status::ContainerStatus,
};
use cubelet_service::{
    CleanupReport, ClusterNode, CreateRequest, Monitoring, Node, NodeReport, PodResources,
    SandboxRef, SpaceReport,
};

use super::{Engine, parts::Parts};
use crate::{
    Operation, blocking, cleanup::space::space_report, if_supported, metrics::gauges::gauges, now,
    storage::FsKind, workflow::CreateOptions,
};

#[async_trait]
impl Node for Engine {
    async fn drain(&self, grace: Option<Duration>) -> Result<usize> {
        let drain = self.run_to_completion(self.parts.drain.clone().drain(grace, true));
        self.node_change("drain", "node", "").watch(drain).await
    }

    async fn undrain(&self) -> Result<()> {
        let undrain = self.run_to_completion(self.parts.drain.clone().undrain());
        self.node_change("undrain", "node", "").watch(undrain).await
    }

    async fn clean_up(&self, dry_run: bool) -> Result<CleanupReport> {
        self.run_to_completion(self.parts.cleanup.clone().run_now(dry_run)).await
    }

    async fn space(&self) -> Result<SpaceReport> {
        space_report(&self.parts.stats, &self.parts.adapters, &self.parts.sandboxes).await
    }
}

#[async_trait]
impl ClusterNode for Engine {
    async fn admit_pod(
        &self,
        request: CreateRequest,
        resources: PodResources,
    ) -> Result<Arc<Sandbox>> {
        let parts = &self.parts;
        let (mut metadata, spec) = self.normalize(request.metadata, request.spec)?;
        (metadata.origin, metadata.source) = (Origin::Apply, Source::K8s);
        parts.validator.check_applied_spec(&spec, "spec")?;
        parts.cleanup.free_space_for_create(&metadata.namespace).await;
        parts.admission.check_available()?;

        let machine = Machine::new(metadata, spec, Admission::Persistent, now());
        let options =
            CreateOptions { pod_resources: Some(Arc::new(resources)), ..Default::default() };
        let sandbox = parts.supervisor.create(machine, options, None)?.sandbox();
        self.record_ownership("create", &sandbox);
        Ok(sandbox)
    }

    async fn set_pod_resources(&self, target: &SandboxRef, resources: PodResources) -> Result<()> {
        let owner = self.owner(target)?;
        let resources = Some(Arc::new(resources));
        let before =
            std::mem::replace(&mut *owner.workflows.pod_resources.lock(), resources.clone());
        if before != resources {
            owner.send(Input::DependencyChanged).await;
        }
        Ok(())
    }

    async fn container_usage(
        &self,
        target: &SandboxRef,
        container: &ContainerStatus,
    ) -> Result<ProcessUsage> {
        let owner = self.owner(target)?;
        let (container, number) = (container.name.clone(), container.restart_count);
        let run = Attempt { sandbox: owner.id(), container, number };
        owner.workflows.class()?.runtime.container_usage(&run).await
    }

    async fn node_report(&self) -> Result<NodeReport> {
        let admission = self.parts.admission.clone();
        blocking(move || admission.node_report()).await
    }
}

#[async_trait]
impl Monitoring for Engine {
    async fn process_usage(&self, target: &SandboxRef) -> Result<ProcessUsage> {
        let owner = self.owner(target)?;
        if_supported(owner.workflows.class()?.runtime.usage(owner.id()).await)
    }

    async fn default_disk_limit(&self) -> Result<Option<u64>> {
        self.parts.storage.default_disk_bytes()
    }

    fn reserve_disk(&self, namespace: &Namespace) -> Arc<dyn Reservation> {
        Arc::new(self.parts.storage.reservation(namespace, FsKind::Node))
    }

    fn metrics(&self) -> String {
        let Parts { sandboxes, objects, runtime_events, metrics, .. } = &*self.parts;
        let mut current = gauges(sandboxes, objects, runtime_events.depth());
        metrics.add_usage(&mut current, &self.parts.usage.totals());
        metrics.encode(&current)
    }

    fn count_route_sync(&self, namespace: &Namespace, began: Instant, succeeded: bool) {
        self.count(Operation::RouteSync, namespace, began, succeeded);
    }
}

impl Engine {
    /// Like [`Node::drain`], but the next engine on this root starts sandboxes again.
    pub async fn drain_for_shutdown(&self, grace: Option<Duration>) -> Result<usize> {
        self.run_to_completion(self.parts.drain.clone().drain(grace, false)).await
    }

    pub(super) fn count(
        &self,
        operation: Operation,
        namespace: &str,
        began: Instant,
        succeeded: bool,
    ) {
        let namespace = if namespace.is_empty() { DEFAULT_NAMESPACE } else { namespace };
        let mut about = Metadata::default();
        (about.namespace, about.source) = (namespace.into(), self.source);
        self.parts.metrics.count(operation, &about, began, succeeded);
    }
}
