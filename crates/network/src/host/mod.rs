//! The host's set-up, which all of an instance's sandboxes share.

pub(crate) mod baseline;
pub(crate) mod forwarding;
pub(crate) mod lock;
pub(crate) mod routing;
pub(crate) mod transit;

use std::{
    collections::HashSet,
    fs, io,
    net::{IpAddr, Ipv4Addr},
    path::Path,
};

use cubelet_sandbox_core::{Context, Error, ErrorKind, Result};
use cubelet_tree::{Durability, write_atomic};
use ipnet::Ipv4Net;

use self::lock::MachineLock;
use crate::{
    firewall,
    interface_names::Names,
    netlink::{Socket, conntrack, link, nftables, routing_socket},
    subnet,
};

const SUBNET_FILE: &str = "subnet";

pub(crate) fn remembered_subnet(dir: &Path) -> Option<Ipv4Net> {
    let text = fs::read_to_string(dir.join(SUBNET_FILE)).ok()?;
    text.trim().parse().ok().filter(|subnet| subnet::validate(*subnet).is_ok())
}

pub(crate) fn remember_subnet(dir: &Path, subnet: Ipv4Net) -> Result<()> {
    if remembered_subnet(dir) == Some(subnet) {
        return Ok(());
    }
    let text = format!("{subnet}\n");
    write_atomic(&dir.join(SUBNET_FILE), text.as_bytes(), 0o644, Durability::PowerCut)
}

/// Adds advice to an nftables error.
pub(crate) fn explain_nftables(error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::EPERM) if !nix::unistd::geteuid().is_root() => Error::new(
            ErrorKind::PermissionDenied,
            "cannot use the firewall: run as root, or use --network none",
        ),
        Some(libc::EPROTONOSUPPORT | libc::EOPNOTSUPP | libc::ENOENT | libc::EINVAL) => {
            Error::precondition(
                "this kernel lacks nftables or a part of it: load the modules nf_tables, nft_ct, \
             nft_chain_nat, nft_nat, nft_masq, nft_fib_ipv4, nft_reject_ipv4, nft_dup_ipv4, \
             nft_limit, nft_connlimit, nft_log, nfnetlink_log and nf_conntrack_netlink, in a kernel with \
             NF_CONNTRACK_ZONES and NF_CONNTRACK_TIMEOUT, or use --network none",
            )
        }
        _ => Error::from(error).context("cannot write the firewall's rules"),
    }
}

/// Fails, before anything is changed, if nftables cannot be used at all.
pub(crate) fn require_nftables() -> Result<()> {
    let listed = Socket::netfilter().and_then(|mut socket| nftables::tables(&mut socket));
    listed.map(drop).map_err(explain_nftables)
}

/// The subnet that this instance holds on the host.
pub(crate) fn claimed_subnet(socket: &mut Socket, names: &Names) -> io::Result<Option<Ipv4Net>> {
    let claims = routing::claims(socket)?;
    Ok(claims.iter().find(|claim| claim.metric == names.number).map(|claim| claim.to))
}

/// The host's own IPv4 addresses.
pub(crate) fn host_addresses() -> Result<Vec<Ipv4Addr>> {
    let all =
        link::addresses(&mut routing_socket()?).context(|| "cannot list the host's addresses");
    Ok(all?.iter().map(Ipv4Net::addr).collect())
}

/// The name servers that a subnet must not cover.
pub(crate) fn server_ranges(servers: impl Iterator<Item = IpAddr>) -> Vec<Ipv4Net> {
    let range = |server| match server {
        IpAddr::V4(address) => Some(Ipv4Net::from(address)),
        IpAddr::V6(_) => None,
    };
    servers.filter_map(range).collect()
}

/// Deletes this instance's links, except those in `kept`.
pub(crate) fn delete_links_except(
    socket: &mut Socket,
    names: &Names,
    kept: &HashSet<String>,
) -> io::Result<()> {
    let all = link::list(socket)?.into_iter().map(|link| link.name);
    let strays = all.filter(|name| name.starts_with(&names.link_prefix) && !kept.contains(name));
    link::delete(socket, &strays.collect::<Vec<_>>(), names.number)
}

/// Removes all that this instance has on the host, however far setting it up got.
pub(crate) fn tear_down(lock: &mut MachineLock, names: &Names, subnet: Ipv4Net) -> Result<()> {
    let mut routes = routing_socket()?;
    delete_links_except(&mut routes, names, &HashSet::new())
        .context(|| "cannot delete sandbox links")?;
    // Forwarding goes off before the rules that keep others from using it.
    let claims = routing::claims(&mut routes).context(|| "cannot list the host's routes")?;
    if claims.iter().all(|claim| claim.metric == names.number) {
        forwarding::restore(lock, &mut routes).context(|| "cannot restore net.ipv4.ip_forward")?;
    }
    let cleared = Socket::netfilter().and_then(|mut socket| {
        firewall::remove(&mut socket, names)?;
        conntrack::delete(&mut socket, |flow| {
            subnet.contains(flow.client.ip()) || subnet.contains(flow.server.ip())
        })
    });
    routing::remove(&mut routes, names, subnet)
        .context(|| "cannot remove the sandboxes' routes")?;
    cleared.context(|| "cannot remove the firewall's rules")
}
