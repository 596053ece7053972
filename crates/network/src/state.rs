//! The sandboxes' leases, and the firewall updates that keep in step with them.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::Ipv4Addr,
};

use cubelet_sandbox_core::{Context, Result, SandboxId};
use ipnet::Ipv4Net;

use crate::{
    connection_log::ConnectionLog,
    dns::Forwarder,
    firewall::{Firewall, sets::Member},
    host::{explain_nftables, host_addresses},
    lease::Lease,
    netlink::conntrack,
    ports::{HostPort, Mapping},
    proxy::Listener,
    subnet,
    watch::Watcher,
};

/// The parts that exist only while the host is set up.
pub(crate) struct Running {
    pub(crate) firewall: Firewall,
    pub(crate) mtu: u32,
    pub(crate) watcher: Option<Watcher>,
    pub(crate) _forwarder: Forwarder,
    pub(crate) proxy: Option<Listener>,
    pub(crate) _log: Option<ConnectionLog>,
}

#[derive(Default)]
pub(crate) struct NetworkState {
    leases: BTreeMap<SandboxId, Lease>,
    /// How many leases have each address. After a crash, one that was torn down can come back as a
    /// reservation beside the address's new holder.
    holders: HashMap<Ipv4Addr, usize>,
    last_address: Option<Ipv4Addr>,
    /// Addresses of removed sandboxes, whose connections may still be tracked. None is handed out.
    pub(crate) stale_addresses: HashSet<Ipv4Addr>,
    pub(crate) running: Option<Running>,
    pub(crate) is_closed: bool,
}

impl NetworkState {
    pub(crate) fn get(&mut self, sandbox: SandboxId) -> Option<&mut Lease> {
        self.leases.get_mut(&sandbox)
    }

    pub(crate) fn leases(&self) -> impl Iterator<Item = (SandboxId, &Lease)> {
        self.leases.iter().map(|(sandbox, lease)| (*sandbox, lease))
    }

    pub(crate) fn insert(&mut self, sandbox: SandboxId, lease: Lease) {
        self.remove(sandbox);
        *self.holders.entry(lease.address).or_default() += 1;
        self.last_address = Some(lease.address);
        self.leases.insert(sandbox, lease);
    }

    pub(crate) fn remove(&mut self, sandbox: SandboxId) {
        let Some(Lease { address, .. }) = self.leases.remove(&sandbox) else { return };
        if let Some(count @ 2..) = self.holders.remove(&address) {
            self.holders.insert(address, count - 1);
        }
    }

    pub(crate) fn free_address(&self, subnet: Ipv4Net) -> Option<Ipv4Addr> {
        subnet::next_address(subnet, self.last_address, |address| {
            self.holders.contains_key(&address)
        })
    }

    pub(crate) fn host_ports(&self) -> Vec<HostPort> {
        self.leases.values().flat_map(|lease| &lease.ports).map(|port| port.mapping.from).collect()
    }

    /// Closes this process's sockets. The sandboxes' links and rules stay.
    pub(crate) fn release(&mut self) {
        self.running = None;
        self.leases.clear();
        self.holders.clear();
    }

    pub(crate) fn subnet(&self) -> Option<Ipv4Net> {
        self.running.as_ref().map(|running| running.firewall.ruleset.subnet)
    }

    /// Applies to the firewall a change that has already been made to the leases.
    pub(crate) fn commit(&mut self, removed: &[Member], added: &[Member]) -> Result<()> {
        let Some(running) = &mut self.running else { return Ok(()) };
        if (removed.is_empty() && added.is_empty())
            || running.firewall.change(removed, added).is_ok()
        {
            return Ok(());
        }
        // Someone has changed the table, and the watcher has not got to it yet.
        self.rewrite()
    }

    /// Replaces the firewall's tables with what the leases say.
    pub(crate) fn rewrite(&mut self) -> Result<()> {
        let Some(running) = &mut self.running else { return Ok(()) };
        let members = self.leases.values().flat_map(Lease::members).collect();
        running.firewall.write(members).map_err(explain_nftables)?;
        let mappings: Vec<_> = self.leases.values().flat_map(Lease::mappings).collect();
        self.redirect_udp_flows(&mappings)
    }

    /// Deletes the UDP flows to these ports, so that their clients get the new port maps.
    pub(crate) fn redirect_udp_flows(&mut self, mappings: &[Mapping]) -> Result<()> {
        let udp: Vec<_> = mappings.iter().filter(|mapping| mapping.from.is_udp()).collect();
        if udp.is_empty() {
            return Ok(());
        }
        let own = host_addresses()?;
        let is_own = |to: Ipv4Addr| to.is_loopback() || own.contains(&to);
        self.delete_flows(|flow| {
            let asked = *flow.asked.ip();
            let misses = |Mapping { from, to, .. }: &&Mapping| {
                (from.port == flow.asked.port() && *to != flow.server)
                    && (from.address == asked || (from.address.is_unspecified() && is_own(asked)))
            };
            flow.is_udp && udp.iter().any(misses)
        })
    }

    pub(crate) fn delete_flows(&mut self, stale: impl Fn(&conntrack::Flow) -> bool) -> Result<()> {
        let Some(running) = &mut self.running else { return Ok(()) };
        conntrack::delete(running.firewall.socket(), stale)
            .context(|| "cannot clear tracked connections")
    }
}
