//! Reports the connections that the firewall has decided, each with the rule that did.

use std::{
    collections::HashMap,
    io,
    net::Ipv4Addr,
    os::{fd::AsFd, unix::net::UnixStream},
    sync::Arc,
    thread,
};

use cubelet_sandbox_core::adapter::{Observation, ObservationKind};
use ipnet::Ipv4Net;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::{
    dns::Backend,
    host::host_addresses,
    instance::Instance,
    netlink::{
        Socket,
        packet_log::{self, Packet},
    },
    subnet,
};

/// The prefixes of the firewall's log rules.
pub(crate) const ALLOWED: &str = "allowed";
pub(crate) const REFUSED: &str = "refused";

/// Reads the firewall's log until it is dropped.
pub(crate) struct ConnectionLog {
    pub(crate) group: u16,
    _stop: UnixStream,
}

impl ConnectionLog {
    pub(crate) fn start(subnet: Ipv4Net, instance: Arc<Instance>) -> io::Result<Self> {
        let (mut socket, group) = packet_log::bind(instance.names.number as u16)?;
        let (_stop, stopped) = UnixStream::pair()?;
        thread::Builder::new().name("cubelet-flows".to_owned()).spawn(move || {
            loop {
                let mut both =
                    [stopped.as_fd(), socket.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
                if poll(&mut both, PollTimeout::NONE).is_ok() && both[0].any() == Some(true) {
                    return;
                }
                report_queued(&mut socket, subnet, &instance);
            }
        })?;
        Ok(Self { group, _stop })
    }
}

fn report_queued(socket: &mut Socket, subnet: Ipv4Net, instance: &Instance) {
    let mut by_sandbox = HashMap::<_, Vec<_>>::new();
    let drained = socket.drain(|message| {
        if let Some((prefix, packet)) = packet_log::parse(&message) {
            by_sandbox.entry(packet.source).or_default().push((packet, prefix == ALLOWED));
        }
    });
    if let Err(error) = drained {
        tracing::warn!(%error, "some connections are missing from the audit record");
    }
    let host = [host_addresses().unwrap_or_default(), vec![subnet::gateway(subnet)]];
    for (source, packets) in by_sandbox {
        report(instance, source, &packets, subnet, host.concat());
    }
}

fn report(
    instance: &Instance,
    source: Ipv4Addr,
    packets: &[(Packet, bool)],
    subnet: Ipv4Net,
    host: Vec<Ipv4Addr>,
) {
    let Some(client) = instance.client(source) else { return };
    let rules = client.proxy_rules.borrow().clone();
    let mut evaluator = rules.evaluator(subnet, host);
    evaluator.dns_entries.extend(instance.dns_entries(client.sandbox));
    for &(Packet { destination, protocol, port, .. }, is_allowed) in packets {
        let decision = evaluator.decide(destination, port);
        let rule = match protocol {
            _ if decision.0 == is_allowed => rules.explain(decision, &[], destination, port),
            libc::IPPROTO_UDP if !is_allowed => "UDP to a port that goes by name".to_owned(),
            _ => "rules that have changed since".to_owned(),
        };
        let (kind, host) = (ObservationKind::Connection, destination.to_string());
        instance.observe(client.sandbox, Observation::new(kind, host, port, is_allowed, rule));
    }
}
