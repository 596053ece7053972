//! The state that the node's tasks share.

use std::{net::SocketAddr, sync::Arc};

use cubelet_sandbox_core::{Result, adapter::Resolver};
use cubelet_service::ClusterNode;
use k8s_openapi::api::core::v1::Node;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{
    api::ApiServer,
    credentials::Providers,
    events::Recorder,
    pod::{sources::Sources, table::PodTable},
    settings::Settings,
    tasks::Tasks,
};

/// The network that the engine attaches pods to. Both methods block.
pub trait PodNetwork: Send + Sync + 'static {
    /// Says why a pod could not be attached now, on a node that has these pod CIDRs.
    fn check(&self, ranges: &[String]) -> Result<()>;

    /// The machine's own name servers, search domains and options.
    fn host_resolver(&self) -> Resolver;
}

pub(crate) struct NodeContext {
    pub(crate) name: String,
    /// The node's InternalIP, and the port of its kubelet API.
    pub(crate) address: SocketAddr,
    pub(crate) settings: Settings,
    pub(crate) service: Arc<dyn ClusterNode>,
    pub(crate) network: Arc<dyn PodNetwork>,
    pub(crate) api: ApiServer,
    /// This node's object, once the cluster has one.
    pub(crate) node: watch::Sender<Option<Arc<Node>>>,
    /// The resolver of pods with no cluster DNS. Each status update reads it again.
    pub(crate) host_resolver: Mutex<Resolver>,
    pub(crate) pods: PodTable,
    pub(crate) sources: Sources,
    pub(crate) credentials: Providers,
    /// When the daemon started. Older events are an earlier one's to relay.
    pub(crate) started_at: cubelet_sandbox_core::Timestamp,
    pub(crate) recorder: Recorder,
    pub(crate) tasks: Tasks,
}

pub(crate) fn pod_cidrs(node: &Node) -> Vec<String> {
    node.spec.as_ref().and_then(|spec| spec.pod_cidrs.clone()).unwrap_or_default()
}
