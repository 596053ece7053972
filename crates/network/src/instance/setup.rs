//! Setting the host up, taking over from an earlier process, and leaving.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use cubelet_sandbox_core::{
    Context, Error, ErrorKind, Result, SandboxId,
    adapter::{Attachment, NetworkRequest},
};
use ipnet::Ipv4Net;

use super::{Instance, repair};
use crate::{
    connection_log::ConnectionLog,
    dns::{self, Client, Forwarder},
    firewall::{self, Firewall, Inherited, Ruleset, foreign, legacy, sets},
    host::{self, explain_nftables, forwarding, lock::MachineLock, routing, transit},
    lease::Lease,
    netlink::{Socket, link, routing_socket},
    policy::{self, Tier},
    ports::{Mapping, Published},
    proxy::Listener,
    state::{NetworkState, Running},
    subnet, veth,
    watch::Notifications,
};

pub(crate) type Stored = (SandboxId, NetworkRequest, Attachment);

impl Instance {
    /// Sets the host up for the first sandbox, and returns the subnet. A failure leaves nothing.
    pub(super) fn ensure_running(self: &Arc<Self>, state: &mut NetworkState) -> Result<Ipv4Net> {
        if state.is_closed {
            return Err(Error::new(ErrorKind::Unavailable, "the network is shutting down"));
        }
        if let Some(subnet) = state.subnet() {
            return Ok(subnet);
        }
        host::require_nftables()?;
        let (mut lock, mut socket) = (MachineLock::take()?, routing_socket()?);
        if let Some(left) = host::claimed_subnet(&mut socket, &self.names)? {
            host::tear_down(&mut lock, &self.names, left)?;
        }
        let mut in_use = routing::ranges_in_use(&mut socket, |_| true)
            .context(|| "cannot list the host's routes")?;
        in_use.extend(host::server_ranges(self.upstream.current().servers.iter().map(|s| s.ip())));
        let remembered = host::remembered_subnet(&self.dir);
        let subnet = subnet::choose(self.settings.subnet, remembered, &in_use)?;
        host::remember_subnet(&self.dir, subnet)?;
        if let Err(error) = self.start(state, &lock, &mut socket, subnet) {
            state.running = None;
            let undone = host::tear_down(&mut lock, &self.names, subnet);
            if let Err(error) = undone.and(self.connections.set_subnet(None)) {
                tracing::warn!(%error, "cannot undo a failed network set-up");
            }
            return Err(error);
        }
        Ok(subnet)
    }

    fn start(
        self: &Arc<Self>,
        state: &mut NetworkState,
        lock: &MachineLock,
        socket: &mut Socket,
        subnet: Ipv4Net,
    ) -> Result<()> {
        let (names, gateway) = (&self.names, subnet::gateway(subnet));
        routing::install(socket, names, subnet).context(|| format!("cannot route {subnet}"))?;
        let forwarder = Forwarder::start(&self.runtime, gateway, self.clone())
            .context(|| format!("cannot serve DNS on {gateway}"))?;
        let proxy = self
            .interceptor
            .get()
            .map(|it| Listener::start(&self.runtime, subnet, self.clone(), it.clone()));
        let proxy = proxy.transpose().context(|| format!("cannot serve the proxy on {gateway}"))?;
        let log = proxy.as_ref().map(|_| ConnectionLog::start(subnet, self.clone()));
        let log = log.transpose().map_err(explain_nftables)?;
        let ruleset = Ruleset {
            log_group: log.as_ref().map(|it| it.group),
            link_prefix: names.link_prefix.clone(),
            subnet,
            fallback_dns: self.upstream.fallback(),
            baseline: forwarding::prepare(lock, socket)?,
        };
        transit::guard(socket, ruleset.baseline.as_ref())
            .context(|| "cannot keep the host from forwarding for others")?;
        let clauses = policy::clauses(Tier::NodeAllow, &self.settings.allow, subnet);
        let node_rules = clauses.iter().map(|clause| sets::clause(subnet.into(), clause)).collect();
        let mut firewall = Firewall::start(
            names,
            ruleset,
            node_rules,
            forwarder.ports,
            proxy.as_ref().map(|it| it.port),
        )
        .map_err(explain_nftables)?;
        // Listening starts before anything is read, so that no change falls in between.
        let notifications =
            Notifications::open(firewall.socket()).context(|| "cannot watch the firewall")?;
        foreign::add_accept_rules(firewall.socket(), names)
            .context(|| "cannot read the host's firewall")?;
        if let Err(error) = legacy::add_accept_rules(names) {
            tracing::warn!(%error, "cannot let sandboxes through the legacy iptables rules");
        }
        let mtu = routing::uplink_mtu(socket).context(|| "cannot find the uplink's MTU")?;
        state.running =
            Some(Running { firewall, mtu, watcher: None, _forwarder: forwarder, proxy, _log: log });
        self.connections.set_subnet(Some(subnet))?;
        state.rewrite()?;
        if let Some(running) = &mut state.running {
            firewall::remove_forwarding_guard(running.firewall.socket())
                .map_err(explain_nftables)?;
        }

        let linked = state.leases().filter(|(_, lease)| lease.has_link);
        let linked: HashSet<_> = linked.map(|(_, lease)| lease.address).collect();
        veth::repair_routes(socket, names, gateway, linked.clone())
            .and_then(|()| routing::remove_older_rule(socket, subnet))
            .context(|| format!("cannot route {subnet}"))?;
        let is_stray = |address: &Ipv4Addr| {
            subnet.contains(address) && *address != gateway && !linked.contains(address)
        };
        state.delete_flows(|flow| {
            let is_lookup =
                flow.is_udp && (*flow.asked.ip(), flow.asked.port()) == (gateway, dns::PORT);
            is_lookup || is_stray(flow.client.ip()) || is_stray(flow.server.ip())
        })?;
        forwarding::turn_on(lock)?;
        let watcher = repair::start_watcher(self.clone(), notifications)
            .context(|| "cannot watch the firewall")?;
        if let Some(running) = &mut state.running {
            running.watcher = Some(watcher);
        }
        Ok(())
    }

    pub(crate) fn restore(self: &Arc<Self>, stored: &[Stored]) -> Result<()> {
        let (mut state, mut socket) = (self.state.lock(), routing_socket()?);
        let (mut linked, mut gone) = (Vec::new(), Vec::new());
        for record @ (sandbox, _, attachment) in stored {
            let IpAddr::V4(address) = attachment.ip else { continue };
            let link = link::by_name(&mut socket, &self.names.link(address))
                .context(|| format!("cannot look for the link of sandbox {sandbox}"))?;
            let has_link = link.is_some_and(|link| link.mac == Some(veth::host_mac(*sandbox)));
            if has_link { &mut linked } else { &mut gone }.push((address, record));
        }
        let claimed = host::claimed_subnet(&mut socket, &self.names)
            .context(|| "cannot list the host's routes")?;
        if linked.is_empty() {
            if let Some(left) = claimed {
                host::tear_down(&mut MachineLock::take()?, &self.names, left)?;
            }
        } else {
            let known = claimed.or_else(|| host::remembered_subnet(&self.dir));
            let subnet = known.or(self.settings.subnet).ok_or_else(|| {
                Error::internal(
                    "cannot tell which subnet the running sandboxes use: set network.subnet",
                )
            })?;
            if self.settings.subnet.is_some_and(|configured| configured != subnet) {
                tracing::warn!(%subnet, "network.subnet changes only at a start with no sandbox running");
            }
            let kept = linked.iter().map(|(address, _)| self.names.link(*address)).collect();
            host::delete_links_except(&mut socket, &self.names, &kept)
                .context(|| "cannot delete stray links")?;
            let inherited = firewall::inherited(&self.names).map_err(explain_nftables)?;
            self.adopt(&mut state, subnet, &linked, &inherited);
            self.start(&mut state, &MachineLock::take()?, &mut socket, subnet)?;
        }
        for (address, (sandbox, ..)) in &gone {
            state.insert(*sandbox, Lease::reserved(*address));
        }
        adopt_ports(&mut state, &gone, |_| true);
        self.connections.remove_unused_tables()
    }

    fn adopt(
        &self,
        state: &mut NetworkState,
        subnet: Ipv4Net,
        linked: &[(Ipv4Addr, &Stored)],
        inherited: &Inherited,
    ) {
        let mut dns_entries = HashMap::<_, Vec<_>>::new();
        for (address, entry) in &inherited.dns_entries {
            dns_entries.entry(*address).or_default().push(*entry);
        }
        for (address, (sandbox, request, _)) in linked {
            let mut egress = self.egress(request, subnet);
            let mut entries = dns_entries.remove(address).unwrap_or_default();
            // The node's rules may have changed since.
            entries.retain(|entry| egress.names.could_produce(entry));
            egress.dns_entries.insert(None, &entries);
            let client = Client::new(*sandbox, egress.names.clone(), egress.proxy.clone());
            state.insert(*sandbox, Lease::linked(*address, &self.names, egress));
            self.clients.lock().insert(*address, Arc::new(client));
        }
        // A sandbox that was detached may still be on record with a port that another has now.
        adopt_ports(state, linked, |mapping| {
            inherited.mappings.contains(&(mapping.from, mapping.to))
        });
        adopt_ports(state, linked, |_| true);
    }

    /// Ends background work. Returns the subnet if the host has one that no sandbox needs.
    pub(crate) fn stop(&self) -> Option<Ipv4Net> {
        let watcher = {
            let mut state = self.state.lock();
            state.is_closed = true;
            state.running.as_mut().and_then(|running| running.watcher.take())
        };
        // The watcher may be waiting for the lock.
        drop(watcher);
        self.connections.stop();
        let mut state = self.state.lock();
        let is_needed = state.leases().any(|(_, lease)| lease.is_live());
        let unused = state.subnet().filter(|_| !is_needed);
        state.release();
        unused
    }

    pub(crate) fn shut_down(&self) -> Result<()> {
        let Some(subnet) = self.stop() else { return Ok(()) };
        let torn_down = host::tear_down(&mut MachineLock::take()?, &self.names, subnet);
        torn_down.and(self.connections.set_subnet(None))
    }
}

/// Gives sandboxes the wanted ones of their recorded ports, where no other has them.
fn adopt_ports(
    state: &mut NetworkState,
    records: &[(Ipv4Addr, &Stored)],
    wanted: impl Fn(&Mapping) -> bool,
) {
    let mut taken = state.host_ports();
    for (address, (sandbox, _, attachment)) in records {
        let Some(lease) = state.get(*sandbox) else { continue };
        for mapping in attachment.ports.iter().filter_map(|port| Mapping::of(port, *address)) {
            if wanted(&mapping) && !taken.iter().any(|other| other.collides(&mapping.from)) {
                taken.push(mapping.from);
                lease.ports.push(Published::adopt(mapping));
            }
        }
    }
}
