//! Changing the rules of a sandbox that runs.

use std::{collections::HashSet, net::SocketAddrV4};

use cubelet_sandbox_core::{Error, Result, SandboxId, adapter::NetworkRequest};
use ipnet::Ipv4Net;

use super::Instance;
use crate::{
    dns,
    firewall::sets::{self, Member},
    host::host_addresses,
    policy::{self, PolicyEvaluator, Tier},
    proxy::WEB_PORTS,
    state::NetworkState,
    subnet,
};

impl Instance {
    pub(crate) fn set_rules(&self, sandbox: SandboxId, request: &NetworkRequest) -> Result<()> {
        let mut state = self.state.lock();
        let subnet = state.subnet();
        let lease = state.get(sandbox).filter(|it| it.is_live());
        let (subnet, lease) = subnet
            .zip(lease)
            .ok_or_else(|| Error::precondition("the sandbox is not on the network"))?;
        let address = lease.address;
        let new = lease.egress.replaced(self.egress(request, subnet), subnet);
        let (name_rules, proxy_rules) = (new.names.clone(), new.proxy.clone());
        let before = lease.members();
        let old = std::mem::replace(&mut lease.egress, new);
        let after = lease.members();

        let gate = sets::sandbox(&self.names.link(address), address);
        if let Err(error) = switch(&mut state, gate, &before, &after) {
            if let Some(lease) = state.get(sandbox) {
                lease.egress = old;
            }
            if let Err(error) = state.rewrite() {
                tracing::warn!(%sandbox, %error, "cannot put the old network rules back");
            }
            return Err(error);
        }
        if let Some(client) = self.clients.lock().get(&address) {
            client.set_rules(name_rules, proxy_rules);
        }
        self.cut_denied_flows(&mut state, sandbox, subnet)
    }

    /// Once a flow is deleted, the sandbox's next packet is checked again, and no answer gets in.
    fn cut_denied_flows(
        &self,
        state: &mut NetworkState,
        sandbox: SandboxId,
        subnet: Ipv4Net,
    ) -> Result<()> {
        let Some(lease) = state.get(sandbox) else { return Ok(()) };
        let (address, gateway) = (lease.address, subnet::gateway(subnet));
        let node = policy::clauses(Tier::NodeAllow, &self.settings.allow, subnet);
        let evaluator = PolicyEvaluator {
            clauses: [&lease.egress.clauses[..], &node].concat(),
            dns_entries: lease.egress.dns_entries.iter().copied().collect(),
            host: [host_addresses()?, vec![gateway]].concat(),
            subnet,
        };
        let diverted = WEB_PORTS.map(|port| lease.egress.proxy.diversion(port).map(|_| port));
        let by_address = PolicyEvaluator { dns_entries: [].into(), ..evaluator.clone() };
        let proxy = state.running.as_ref().and_then(|it| it.proxy.as_ref());
        let proxy = proxy.map(|it| SocketAddrV4::new(gateway, it.port));
        state.delete_flows(|flow| {
            let to = *flow.asked.ip();
            let port = (flow.is_tcp || flow.is_udp).then_some(flow.asked.port());
            let is_lookup = (to, port) == (gateway, Some(dns::PORT));
            // The proxy cuts its own.
            let is_ours = is_lookup || Some(flow.server) == proxy;
            let evaluator =
                if port.is_some() && diverted.contains(&port) { &by_address } else { &evaluator };
            *flow.client.ip() == address && !is_ours && !evaluator.permits(to, port)
        })
    }
}

/// Goes from one list of members to another. `gate` is the member that lets the sandbox send.
fn switch(
    state: &mut NetworkState,
    gate: Member,
    before: &[Member],
    after: &[Member],
) -> Result<()> {
    let only_in = |one: &[Member], other: &[Member]| -> Vec<Member> {
        let other: HashSet<_> = other.iter().collect();
        one.iter().filter(|member| !other.contains(member)).cloned().collect()
    };
    let (mut removed, added) = (only_in(before, after), only_in(after, before));
    if !added.iter().any(sets::is_denied_range) {
        return state.commit(&removed, &added);
    }
    // The kernel fills sets of ranges a moment after the rest. Meanwhile no packet may pass.
    removed.push(gate.clone());
    state.commit(&removed, &added)?;
    state.commit(&[], &[gate])
}
