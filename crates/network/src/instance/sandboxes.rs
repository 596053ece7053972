//! Attaching, detaching and tearing down sandboxes.

use std::{collections::HashSet, net::Ipv4Addr, sync::Arc};

use cubelet_sandbox_core::{
    Context, Error, ErrorKind, Result, SandboxId,
    adapter::{Attachment, NetworkNamespace, NetworkRequest, Resolver},
    spec::Port,
};

use super::Instance;
use crate::{
    bandwidth::Bandwidth,
    dns::Client,
    firewall::sets,
    lease::{Lease, Phase},
    netlink::{Socket, conntrack, link},
    ports::{Mapping, Published},
    proxy::ProxyRules,
    state::NetworkState,
    subnet,
    veth::Veth,
};

/// The result of an attempt to attach that did not fail.
pub(crate) enum AttachOutcome {
    Attached(Attachment),
    /// The remains of the sandbox's last attachment have to be torn down first.
    NeedsTeardown,
    /// The next address still has the tracked connections of its last holder.
    NeedsFlowCleanup,
    /// No address is free, but one will be after a teardown.
    MustWait,
}

/// Reserves the host ports, and returns the request's ports with those that were picked.
fn reserve_ports(
    state: &mut NetworkState,
    lease: &mut Lease,
    wanted: &[Port],
) -> Result<Vec<Port>> {
    let mut ports = wanted.to_vec();
    if ports.is_empty() {
        return Ok(ports);
    }
    let mut taken = state.host_ports();
    if let Some(running) = &mut state.running {
        let others = running.firewall.ports_of_others();
        taken.extend(others.context(|| "cannot read other Cubelets' ports")?);
    }
    // Named ports go first, so that a picked one cannot take the place of one of them.
    let mut in_order: Vec<_> = ports.iter_mut().collect();
    in_order.sort_by_key(|port| port.host_port == Some(0));
    for port in in_order {
        let Some(mapping) = Mapping::of(port, lease.address) else { continue };
        let published = Published::reserve(mapping, &taken)?;
        port.host_port = Some(published.mapping.from.port);
        taken.push(published.mapping.from);
        lease.ports.push(published);
    }
    Ok(ports)
}

impl Instance {
    /// After a failure the sandbox may hold a lease that is marked for teardown.
    pub(crate) fn attach(
        self: &Arc<Self>,
        sandbox: SandboxId,
        namespace: &NetworkNamespace,
        request: &NetworkRequest,
    ) -> Result<AttachOutcome> {
        let mut state = self.state.lock();
        match state.get(sandbox) {
            Some(lease) if lease.is_live() => {
                let message =
                    format!("sandbox {sandbox} has a network already: tear it down first");
                return Err(Error::new(ErrorKind::AlreadyExists, message));
            }
            Some(_) => return Ok(AttachOutcome::NeedsTeardown),
            None => {}
        }
        let subnet = self.ensure_running(&mut state)?;
        let Some(address) = state.free_address(subnet) else {
            if state.leases().any(|(_, lease)| lease.phase != Phase::Attached) {
                return Ok(AttachOutcome::MustWait);
            }
            let count = subnet::capacity(subnet);
            let message = format_args!(
                "subnet {subnet} is full, with {count} in use: remove a sandbox, or set a \
                 larger network.subnet"
            );
            return Err(Error::new(ErrorKind::ResourceExhausted, message));
        };
        if state.stale_addresses.contains(&address) {
            return Ok(AttachOutcome::NeedsFlowCleanup);
        }
        let mut lease = Lease::linked(address, &self.names, self.egress(request, subnet));
        let client = Client::new(sandbox, lease.egress.names.clone(), lease.egress.proxy.clone());
        let ports = reserve_ports(&mut state, &mut lease, &request.ports)?;
        let (members, mappings) = (lease.members(), lease.mappings().collect::<Vec<_>>());
        state.insert(sandbox, lease);
        // The rules come before the link, so that no packet is ever judged without them.
        if let Err(error) = state.commit(&[], &members) {
            state.remove(sandbox);
            return Err(error);
        }
        let redirected = state.redirect_udp_flows(&mappings);
        let uplink_mtu = state.running.as_ref().map(|running| running.mtu);
        drop(state);

        self.clients.lock().insert(address, Arc::new(client));
        let gateway = subnet::gateway(subnet);
        let mtu = self.settings.mtu.or(uplink_mtu).unwrap_or_default();
        let bandwidth = Bandwidth::new(request, &self.settings);
        let (has_ports, has_raw_sockets) = (!mappings.is_empty(), request.has_raw_sockets);
        let veth = Veth { sandbox, address, gateway, mtu, has_ports, has_raw_sockets, bandwidth };
        if let Err(error) = redirected.and_then(|()| veth.create(&self.names, namespace)) {
            self.detach(sandbox, Phase::TearingDown)?;
            return Err(error);
        }
        Ok(AttachOutcome::Attached(Attachment::new(address.into(), ports, self.resolver(gateway))))
    }

    fn resolver(&self, gateway: Ipv4Addr) -> Resolver {
        let conf = self.upstream.current();
        let mut resolver = Resolver::default();
        resolver.servers.push(gateway.into());
        resolver.search.clone_from(&conf.search);
        resolver.options.clone_from(&conf.options);
        resolver
    }

    /// Frees the host ports, and moves the lease on to a later phase.
    pub(crate) fn detach(&self, sandbox: SandboxId, phase: Phase) -> Result<()> {
        let mut state = self.state.lock();
        let Some(lease) = state.get(sandbox) else { return Ok(()) };
        if lease.phase != Phase::TearingDown {
            lease.phase = phase;
        }
        let mappings: Vec<_> = lease.mappings().collect();
        let ports = std::mem::take(&mut lease.ports);
        let members: Vec<_> = mappings.iter().flat_map(sets::mapping).collect();
        if let Err(error) = state.commit(&members, &[]) {
            // The maps still stand, so another try must find them.
            if let Some(lease) = state.get(sandbox) {
                lease.ports = ports;
            }
            return Err(error);
        }
        for Published { mapping, holder } in ports {
            if let Some(holder) = holder {
                drop(holder);
                mapping.from.await_release();
            }
        }
        let udp: Vec<_> = mappings.iter().filter(|mapping| mapping.from.is_udp()).collect();
        if udp.is_empty() {
            return Ok(());
        }
        state.delete_flows(|flow| flow.is_udp && udp.iter().any(|gone| gone.to == flow.server))
    }

    /// Tears down every sandbox that is marked for it, together. One call runs at a time.
    pub(crate) fn tear_down_marked(&self) -> Result<()> {
        let (mut sandboxes, mut addresses) = (Vec::new(), HashSet::new());
        for (sandbox, lease) in self.state.lock().leases() {
            if lease.phase == Phase::TearingDown && lease.ports.is_empty() {
                sandboxes.push(sandbox);
                addresses.extend(lease.has_link.then_some(lease.address));
            }
        }
        if !addresses.is_empty() {
            self.remove_links(&sandboxes, &addresses)?;
        }
        let mut state = self.state.lock();
        sandboxes.into_iter().for_each(|sandbox| state.remove(sandbox));
        Ok(())
    }

    fn remove_links(&self, sandboxes: &[SandboxId], addresses: &HashSet<Ipv4Addr>) -> Result<()> {
        let links: Vec<_> = addresses.iter().map(|address| self.names.link(*address)).collect();
        Socket::route()
            .and_then(|mut socket| link::delete(&mut socket, &links, self.names.number))
            .context(|| "cannot delete a sandbox's link")?;
        for address in addresses {
            let client = self.clients.lock().remove(address);
            client.iter().for_each(|it| it.set_rules(Arc::default(), ProxyRules::closed().into()));
        }

        let mut state = self.state.lock();
        let mut members = Vec::new();
        for sandbox in sandboxes {
            members.extend(state.get(*sandbox).map(Lease::take_members).unwrap_or_default());
        }
        state.stale_addresses.extend(addresses);
        state.commit(&members, &[])
    }

    /// Deletes the tracked connections of removed sandboxes. That takes a walk of the machine's
    /// whole table, so it is put off until the watcher's next poll, or until an address is needed.
    pub(crate) fn delete_stale_flows(&self) -> Result<()> {
        let mut kept = self.conntrack_socket.lock();
        let addresses = self.state.lock().stale_addresses.clone();
        if addresses.is_empty() {
            return Ok(());
        }
        let removed = kept.take().map_or_else(Socket::netfilter, Ok).and_then(|socket| {
            conntrack::delete(kept.insert(socket), |flow| {
                addresses.contains(flow.client.ip()) || addresses.contains(flow.server.ip())
            })
        });
        removed.context(|| "cannot clear tracked connections")?;
        self.state.lock().stale_addresses.retain(|address| !addresses.contains(address));
        Ok(())
    }
}
