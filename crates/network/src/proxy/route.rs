//! Judges a diverted connection, and dials for it from the host.

use std::{
    net::{Ipv4Addr, SocketAddrV4, TcpStream, UdpSocket},
    sync::Arc,
};

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Error, ErrorKind, Result,
    adapter::{Route, Ruling, Server},
};
use ipnet::Ipv4Net;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::{
    net::TcpSocket,
    sync::{Mutex, watch},
    task::spawn_blocking,
};

use super::{Permit, ProxyRules};
use crate::{
    dns::{self, Client},
    host::host_addresses,
    instance::Instance,
    interface_names::PROXY_MARK,
    policy::Tier,
    subnet,
};

pub(super) struct SandboxRoute {
    instance: Arc<Instance>,
    client: Arc<Client>,
    subnet: Ipv4Net,
    changes: Mutex<watch::Receiver<Arc<ProxyRules>>>,
    permit: Permit,
}

/// Whether an address is in a range that is local to the host, or is another Cubelet's sandbox. The
/// host would then send from an address that none of its links has. Nothing is sent.
fn is_on_this_machine(address: Ipv4Addr, host: &[Ipv4Addr]) -> bool {
    let source = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).and_then(|socket| {
        socket.connect((address, 9))?;
        socket.local_addr()
    });
    source.is_ok_and(|source| !host.iter().any(|own| source.ip() == *own))
}

impl SandboxRoute {
    pub(super) fn new(
        instance: Arc<Instance>,
        client: Arc<Client>,
        subnet: Ipv4Net,
        permit: Permit,
    ) -> Self {
        Self { changes: client.proxy_rules.subscribe().into(), instance, client, subnet, permit }
    }

    async fn try_judge(&self, server: Server<'_>, port: u16) -> Result<Ruling> {
        let rules = self.client.proxy_rules.borrow().clone();
        let (name, dialled) = match server {
            Server::Name(name) => (Some(name), None),
            Server::Dialled(name, address) => {
                (Some(name), Some(address).filter(|_| !rules.is_about(name, port)))
            }
            Server::Resolved(name, address) => (Some(name), Some(address)),
            Server::Address(address) | Server::LookedUp(address) => (None, Some(address)),
        };
        let (addresses, aliases) = match (dialled, name) {
            (None, Some(name)) => dns::resolve(&*self.instance, &self.client, name).await?,
            _ => (Vec::from_iter(dialled), Vec::new()),
        };
        let names = Vec::from_iter(name.into_iter().chain(aliases.iter().map(String::as_str)));
        let mut entries = rules.entries_for(&names, &addresses);
        if name.is_none() {
            let (instance, sandbox) = (self.instance.clone(), self.client.sandbox);
            entries = spawn_blocking(move || instance.dns_entries(sandbox))
                .await
                .map_err(Error::internal)?;
            entries
                .retain(|entry| entry.tier == Tier::Deny || matches!(server, Server::LookedUp(_)));
        }
        let mut host = host_addresses()?;
        let hidden = addresses
            .iter()
            .filter(|it| !self.subnet.contains(*it) && is_on_this_machine(**it, &host));
        let hidden = Vec::from_iter(hidden.copied());
        host.extend(hidden.into_iter().chain([subnet::gateway(self.subnet)]));
        let mut evaluator = rules.evaluator(self.subnet, host);
        evaluator.dns_entries.extend(entries);

        let mut ruling = Ruling::default();
        ruling.addresses.extend(addresses.iter().filter(|it| evaluator.permits(**it, Some(port))));
        let unknown = || Error::new(ErrorKind::NotFound, "the name has no address");
        let first = *ruling.addresses.first().or(addresses.first()).ok_or_else(unknown)?;
        ruling.rule = rules.explain(evaluator.decide(first, Some(port)), &names, first, Some(port));
        ruling.is_by_name = name.is_some_and(|name| rules.is_about(name, port));
        ruling.names_matter = rules.name_tiers(port).next().is_some();
        Ok(ruling)
    }
}

#[async_trait]
impl Route for SandboxRoute {
    async fn judge(&self, server: Server<'_>, port: u16) -> Ruling {
        self.try_judge(server, port).await.unwrap_or_else(|error| {
            let mut denied = Ruling::default();
            denied.rule = error.message().to_owned();
            denied
        })
    }

    async fn connect(&self, address: SocketAddrV4) -> Result<TcpStream> {
        let connect = async {
            let socket = TcpSocket::new_v4()?;
            // The mark gives its tracked connection short timeouts.
            setsockopt(&socket, sockopt::Mark, &PROXY_MARK)?;
            self.permit.configure(&socket)?;
            socket.connect(address.into()).await?.into_std()
        };
        let failed = |error| {
            Error::new(ErrorKind::Unavailable, format_args!("cannot connect to {address}: {error}"))
        };
        connect.await.map_err(failed)
    }

    async fn changed(&self) {
        // The client, which this route holds, has the sender.
        let _ = self.changes.lock().await.changed().await;
    }

    fn has_large_buffers(&self) -> bool {
        self.permit.large.is_some()
    }
}
