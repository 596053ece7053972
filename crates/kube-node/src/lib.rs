//! This machine as a node of a Kubernetes cluster.
//!
//! A [`KubeNode`] registers a Node, renews its Lease, runs the pods that are bound to it through
//! [`ClusterNode`], reports their status and events, and serves their logs and commands over TLS.
//! It only translates: the engine makes every lifecycle decision. See `docs/kubernetes.md`.

#![forbid(unsafe_code)]

mod api;
mod clock;
mod context;
mod credentials;
mod events;
mod forwarding;
mod lenient;
mod node;
mod patch;
mod pod;
mod program;
mod server;
mod settings;
mod tasks;

use std::{path::Path, sync::Arc};

use cubelet_sandbox_core::Result;
use cubelet_service::ClusterNode;

use self::{
    api::ApiServer, context::NodeContext, credentials::Providers, events::Recorder,
    pod::sources::Sources, server::Listener, tasks::Tasks,
};
pub use self::{context::PodNetwork, settings::Settings};

/// A node whose settings are checked and whose port is bound, and which has not joined yet.
pub struct PreparedNode {
    settings: Settings,
    name: String,
    api: ApiServer,
    listener: Listener,
    credentials: Providers,
    started_at: cubelet_sandbox_core::Timestamp,
}

impl PreparedNode {
    /// Reads the kubeconfig and the certificates, and binds the node's port. No request goes to the
    /// API server, which may be down.
    pub async fn new(kubeconfig: &Path, settings: Settings) -> Result<Self> {
        settings.validate()?;
        let name = settings.name()?;
        let credentials = Providers::load(&settings)?;
        let api = ApiServer::from_kubeconfig(kubeconfig).await?;
        let ip = match settings.node_ip {
            Some(ip) => ip,
            None => api.source_address().await?,
        };
        let listener = Listener::bind(&name, ip, &settings, api.authorities())?;
        let started_at = std::time::SystemTime::now().into();
        Ok(Self { settings, name, api, listener, credentials, started_at })
    }

    /// Joins the cluster in the background, and retries for as long as that takes.
    pub fn join(self, service: Arc<dyn ClusterNode>, network: impl PodNetwork) -> KubeNode {
        let Self { settings, name, api, listener, credentials, started_at } = self;
        tracing::info!(node = name, address = %listener.address, "joining the cluster");
        let tasks = Tasks::default();
        let context = Arc::new(NodeContext {
            recorder: Recorder::start(&name, &api, &tasks),
            sources: Sources::new(&api, &tasks, &settings),
            name,
            address: listener.address,
            settings,
            service,
            host_resolver: network.host_resolver().into(),
            network: Arc::new(network),
            api,
            node: Default::default(),
            pods: Default::default(),
            credentials,
            started_at,
            tasks: tasks.clone(),
        });
        tasks.spawn(listener.serve(context.clone()));
        tasks.spawn(node::run(context.clone()));
        if context.settings.open_forwarding {
            tasks.spawn(forwarding::keep_open(context.clone()));
        }
        tasks.spawn(pod::run(context));
        KubeNode(tasks)
    }
}

/// This machine as a node. Its pods keep running when it is shut down or dropped.
pub struct KubeNode(Tasks);

impl KubeNode {
    /// Stops talking to the cluster, and closes the node's port.
    pub async fn shutdown(self) {
        self.0.cancel();
        self.0.wait().await;
    }
}

impl Drop for KubeNode {
    fn drop(&mut self) {
        self.0.cancel();
    }
}
