//! One Cubelet's network. Everything here blocks.

mod repair;
mod resources;
mod rules;
mod sandboxes;
mod setup;

use std::{
    collections::HashMap,
    net::Ipv4Addr,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use cubelet_sandbox_core::{
    InstanceId, Result, SandboxId,
    adapter::{Interceptor, NetworkRequest, Observation},
};
use ipnet::Ipv4Net;
use parking_lot::Mutex;
use tokio::runtime::Handle;

pub(crate) use self::sandboxes::AttachOutcome;
use crate::{
    Settings,
    connections::{ConnectionLimiter, Shares},
    dns::{Backend, Client, NameRules, Upstream},
    interface_names::Names,
    lease::{Egress, Phase},
    netlink::Socket,
    policy::DnsEntry,
    proxy::ProxyRules,
    state::NetworkState,
};

pub(crate) struct Instance {
    pub(crate) names: Names,
    pub(crate) settings: Settings,
    pub(crate) state: Mutex<NetworkState>,
    pub(crate) connections: Arc<ConnectionLimiter>,
    pub(crate) interceptor: OnceLock<Arc<dyn Interceptor>>,
    dir: PathBuf,
    runtime: Handle,
    upstream: Upstream,
    /// Outside `state`, so that a lookup never waits for the kernel.
    clients: Mutex<HashMap<Ipv4Addr, Arc<Client>>>,
    /// For long walks of the connection table, which must not hold the lock on `state`.
    conntrack_socket: Mutex<Option<Socket>>,
}

impl Instance {
    pub(crate) fn new(dir: PathBuf, instance: InstanceId, settings: Settings) -> Self {
        Self {
            names: Names::new(instance),
            connections: ConnectionLimiter::new(Names::new(instance), settings.connections),
            upstream: Upstream::new(&settings),
            settings,
            state: Mutex::default(),
            interceptor: OnceLock::new(),
            dir,
            runtime: Handle::current(),
            clients: Mutex::default(),
            conntrack_socket: Mutex::default(),
        }
    }

    fn egress(&self, request: &NetworkRequest, subnet: Ipv4Net) -> Egress {
        let allow = &self.settings.allow;
        let proxy = self.interceptor.get().map(|_| ProxyRules::new(request, allow));
        Egress::new(request, subnet, NameRules::new(request, allow), proxy.unwrap_or_default())
    }

    /// The addresses that a sandbox's lookups have put under its rules.
    pub(crate) fn dns_entries(&self, sandbox: SandboxId) -> Vec<DnsEntry> {
        let mut state = self.state.lock();
        state.get(sandbox).iter().flat_map(|it| it.egress.dns_entries.iter().copied()).collect()
    }
}

impl Backend for Instance {
    fn client(&self, address: Ipv4Addr) -> Option<Arc<Client>> {
        self.clients.lock().get(&address).cloned()
    }

    fn observe(&self, sandbox: SandboxId, observation: Observation) {
        if let Some(interceptor) = self.interceptor.get() {
            interceptor.observe(sandbox, observation);
        }
    }

    fn upstream(&self) -> &Upstream {
        &self.upstream
    }

    fn lookup_rate(&self) -> Shares {
        self.connections.shares().lookup_rate()
    }

    fn apply_answer_to_firewall(
        &self,
        sandbox: SandboxId,
        name: &str,
        addresses: &[Ipv4Addr],
    ) -> Result<()> {
        let mut state = self.state.lock();
        let (Some(subnet), Some(lease)) = (state.subnet(), state.get(sandbox)) else {
            return Ok(());
        };
        if lease.phase != Phase::Attached {
            return Ok(());
        }
        let [removed, added] = lease.apply_answer_to_firewall(name, addresses, subnet);
        state.commit(&removed, &added)
    }
}
