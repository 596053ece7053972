//! The trait that connects sandboxes to a network.

use std::{
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{HostResource, Interceptor, Traffic, unsupported};
use crate::{
    Name, Namespace, Result, SandboxId, launch,
    spec::{Destination, Port, SandboxSpec},
};

/// Connects sandboxes to the world. The engine stores each [`Attachment`].
#[async_trait]
pub trait Network: Send + Sync + 'static {
    /// Has the network divert the connections that the egress proxy has to see. It is called before
    /// [`Network::restore`]. A network that cannot leaves rules about names to DNS.
    fn intercept(&self, _interceptor: Arc<dyn Interceptor>) -> Result<()> {
        unsupported("divert connections to the egress proxy")
    }

    /// Called once, first: takes over these attachments as they are, and removes any other that an
    /// earlier process left. One whose namespace is gone only keeps its address and ports reserved.
    async fn restore(&self, attached: &[(SandboxId, NetworkRequest, Attachment)]) -> Result<()>;

    /// Gives a sandbox its address, routes, port maps and egress rules.
    async fn attach(
        &self,
        sandbox: SandboxId,
        namespace: &NetworkNamespace,
        request: &NetworkRequest,
    ) -> Result<Attachment>;

    /// Frees the host ports of a sandbox whose processes are gone. This is quick, and leaves the
    /// rest to [`Network::tear_down`].
    async fn detach(&self, sandbox: SandboxId) -> Result<()>;

    /// Removes a detached sandbox's link and rules, and frees its address. It can then be attached
    /// again.
    async fn tear_down(&self, sandbox: SandboxId) -> Result<()>;

    /// Replaces the egress rules of an attached sandbox in one step, and cuts the connections that
    /// they no longer allow. The ports of `request` are as they were.
    async fn set_rules(&self, _sandbox: SandboxId, _request: &NetworkRequest) -> Result<()> {
        unsupported("change a sandbox's network rules")
    }

    /// A sandbox's traffic counters. They are zero if it has no link.
    async fn traffic(&self, _sandbox: SandboxId) -> Result<Traffic> {
        unsupported("measure traffic")
    }

    /// Lists this instance's links, rules and leases on the host, to find orphans.
    async fn host_resources(&self) -> Result<Vec<HostResource>> {
        unsupported("find orphans")
    }

    /// Removes a host resource that has no owner.
    async fn remove_orphan(&self, _resource: &HostResource) -> Result<()> {
        unsupported("find orphans")
    }

    /// Ends background work and, if no sandbox is attached, removes all that was set up on the
    /// host.
    async fn shutdown(&self) -> Result<()>;
}

/// An open network namespace.
#[derive(Clone, Debug, derive_more::From)]
#[from(OwnedFd)]
pub struct NetworkNamespace(Arc<OwnedFd>);

impl AsFd for NetworkNamespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The ports, egress rules and bandwidth that a sandbox asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct NetworkRequest {
    /// The ports to publish. Each has a `host_port`.
    pub ports: Vec<Port>,
    /// See [`crate::spec::NetworkSpec::allow`].
    pub allow: Vec<Destination>,
    /// See [`crate::spec::NetworkSpec::deny`].
    pub deny: Vec<Destination>,
    /// See [`crate::spec::NetworkSpec::except`].
    pub except: Vec<Destination>,
    /// The most bits a second that the sandbox receives. `None` is the node's default.
    pub ingress_bandwidth: Option<u64>,
    /// The most bits a second that the sandbox sends. `None` is the node's default.
    pub egress_bandwidth: Option<u64>,
    /// Whether a container has the capability `NET_RAW`, with which it writes its own IP headers.
    pub has_raw_sockets: bool,
    /// Whether all of its HTTPS has to pass the egress proxy.
    pub decrypts: bool,
    /// Whether all of its TCP has to.
    pub has_socks_proxy: bool,
    /// Set for a cluster's pod, which the cluster's network attaches.
    #[serde(skip)]
    pub pod: Option<ClusterPod>,
}

impl NetworkRequest {
    /// The ports and rules of a spec. The engine adds the bandwidth and the cluster pod.
    pub fn from_spec(spec: &SandboxSpec) -> Self {
        let masks = (spec.all_containers())
            .filter_map(|each| launch::capabilities(&each.security_context.capabilities).ok());
        Self {
            ports: spec.published_ports().cloned().collect(),
            allow: spec.network.allow.clone(),
            deny: spec.network.deny.clone(),
            except: spec.network.except.clone(),
            decrypts: spec.network.decrypts(),
            has_socks_proxy: spec.network.socks_proxy.is_some(),
            has_raw_sockets: masks.flat_map(launch::capability_names).any(|it| it == "NET_RAW"),
            ..Self::default()
        }
    }
}

/// The identity and DNS settings of a cluster pod, for the CNI plugin.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ClusterPod {
    /// The pod's namespace.
    pub namespace: Namespace,
    /// The pod's name.
    pub name: Name,
    /// The pod's UID in the cluster.
    pub uid: String,
    /// The ranges of addresses that the cluster has given the node's pods.
    pub ranges: Vec<String>,
    /// How the pod resolves names.
    pub resolver: Resolver,
}

/// The address, host ports and DNS settings that a sandbox was given.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, derive_new::new)]
#[non_exhaustive]
pub struct Attachment {
    /// The sandbox's address.
    pub ip: IpAddr,
    /// The published ports, with the host ports that were picked.
    pub ports: Vec<Port>,
    /// How the sandbox resolves names.
    pub resolver: Resolver,
}

/// The DNS settings in a sandbox's `/etc/resolv.conf`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Resolver {
    /// Name servers, in order.
    pub servers: Vec<IpAddr>,
    /// Search domains.
    pub search: Vec<String>,
    /// Options, such as `ndots:2`.
    pub options: Vec<String>,
}
