//! Reports the connections that the firewall has decided, each with the rule that did.

use std::{
    collections::HashMap,
    io,
    net::Ipv4Addr,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use cubelet_sandbox_core::adapter::{Observation, ObservationKind};
use ipnet::Ipv4Net;
use tokio::{
    io::{Interest, unix::AsyncFd},
    runtime::Handle,
    task::{JoinSet, spawn_blocking},
};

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
    _task: JoinSet<()>,
}

impl ConnectionLog {
    pub(crate) fn start(
        runtime: &Handle,
        subnet: Ipv4Net,
        instance: Arc<Instance>,
    ) -> io::Result<Self> {
        let (_entered, mut task) = (runtime.enter(), JoinSet::new());
        let (socket, group) = packet_log::bind(instance.names.number as u16)?;
        let ready = socket.as_fd().try_clone_to_owned()?;
        let ready = AsyncFd::with_interest(ready, Interest::READABLE)?;
        task.spawn(read(socket, ready, subnet, instance));
        Ok(Self { group, _task: task })
    }
}

async fn read(
    mut socket: Socket,
    ready: AsyncFd<OwnedFd>,
    subnet: Ipv4Net,
    instance: Arc<Instance>,
) {
    while let Ok(mut guard) = ready.ready(Interest::READABLE | Interest::ERROR).await {
        guard.clear_ready();
        let mut by_sandbox = HashMap::<_, Vec<_>>::new();
        let drained = socket.drain(|message| {
            if let Some((prefix, packet)) = packet_log::parse(&message) {
                by_sandbox.entry(packet.source).or_default().push((packet, prefix == ALLOWED));
            }
        });
        if let Err(error) = drained {
            tracing::warn!(%error, "some connections are missing from the audit record");
        }
        let instance = instance.clone();
        let report_all = move || {
            let host = [host_addresses().unwrap_or_default(), vec![subnet::gateway(subnet)]];
            for (source, packets) in by_sandbox {
                report(&instance, source, &packets, subnet, host.concat());
            }
        };
        if spawn_blocking(report_all).await.is_err() {
            return;
        }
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
