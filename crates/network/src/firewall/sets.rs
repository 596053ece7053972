//! The sets and maps that hold all that differs between sandboxes.

use std::net::{Ipv4Addr, SocketAddrV4};

use cubelet_sandbox_core::spec::Protocol;

use crate::{
    netlink::{
        array_at,
        expression::{
            Field::{self, Destination, InLink, Port, Source},
            Set,
        },
        nftables::Element,
    },
    policy::{Clause, DnsEntry, Scope, Span, Tier},
    ports::{HostPort, Mapping},
    proxy::Diversion,
};

/// An element, with the name of its set.
pub(crate) type Member = (&'static str, Element);

const fn map(name: &'static str, key: &'static [Field]) -> Set {
    Set { is_map: true, ..Set::new(name, key) }
}

/// Each link, with the one address that may send from it.
pub(super) const SANDBOXES: Set = Set::new("sandboxes", &[InLink, Source]);
/// The sandboxes whose lookups must not bypass the forwarder.
pub(super) const FILTERED_DNS: Set = Set::new("filtered_dns", &[Source]);
/// The sandboxes and ports whose connections go to the proxy: those that would be refused, or all.
pub(super) const DIVERT_REFUSED: Set = Set::new("divert_refused", &[Source, Port]);
pub(super) const DIVERT_ALL: Set = Set::new("divert_all", &[Source, Port]);
/// The sandboxes whose allowed TCP goes to the proxy.
pub(super) const SOCKS_CLIENTS: Set = Set::new("socks_clients", &[Source]);
/// The protocols that rules with a port are about.
pub(super) const TRANSPORTS: Set = Set::new("transports", &[Field::Protocol]);
/// The links that the host had before Cubelet turned forwarding on.
pub(super) const OLDER_LINKS: Set = Set::new("older_links", &[InLink]);
pub(super) const PORTS: Set = map("ports", &[Field::Protocol, Port]);
/// The members of `PORTS` on which the host's firewall decides.
pub(super) const FILTERED_PORTS: Set = Set::new("filtered_ports", &[Field::Protocol, Port]);
pub(super) const BOUND_PORTS: Set = map("bound_ports", &[Destination, Field::Protocol, Port]);

pub(super) fn egress(tier: Tier, scope: Scope, with_port: bool) -> Set {
    let [any_port, one_port] = match (tier, scope) {
        (Tier::Allow, Scope::Ranges) => ["allow", "allow_port"],
        (Tier::Allow, Scope::Host) => ["allow_host", "allow_host_port"],
        (Tier::Allow, Scope::Names) => ["allow_name", "allow_name_port"],
        (Tier::Allow, Scope::Guarded) => ["allow_guarded", "allow_guarded_port"],
        (Tier::Except, Scope::Names) => ["except_name", "except_name_port"],
        (Tier::Except, _) => ["except", "except_port"],
        (Tier::Deny, Scope::Names) => ["deny_name", "deny_name_port"],
        (Tier::Deny, _) => ["deny", "deny_port"],
        (Tier::NodeAllow, Scope::Ranges) => ["node", "node_port"],
        (Tier::NodeAllow, Scope::Guarded) => ["node_guarded", "node_guarded_port"],
        (Tier::NodeAllow, Scope::Host) => ["node_host", "node_host_port"],
        (Tier::NodeAllow, Scope::Names) => ["node_name", "node_name_port"],
    };
    let plain = match with_port {
        true => Set::new(one_port, &[Source, Destination, Port]),
        false => Set::new(any_port, &[Source, Destination]),
    };
    Set { has_ranges: scope != Scope::Names, ..plain }
}

/// A meter for each sandbox, so that none fills the log's buffer.
pub(super) const LOG_RATES: Set = Set {
    dynamic_size: Some(65_535),
    timeout: Some(std::time::Duration::from_secs(2)),
    ..Set::new("log_rates", &[Source])
};

pub(super) fn all() -> Vec<Set> {
    let mut sets =
        vec![SANDBOXES, FILTERED_DNS, TRANSPORTS, OLDER_LINKS, PORTS, FILTERED_PORTS, BOUND_PORTS];
    sets.extend([DIVERT_REFUSED, DIVERT_ALL, SOCKS_CLIENTS, LOG_RATES]);
    for tier in Tier::ALL {
        for &scope in Scope::of(tier) {
            sets.extend([false, true].map(|with_port| egress(tier, scope, with_port)));
        }
    }
    sets
}

pub(crate) fn is_denied_range((name, _): &Member) -> bool {
    [false, true].iter().any(|port| egress(Tier::Deny, Scope::Ranges, *port).name == *name)
}

fn member(set: Set, key: Vec<u8>) -> Member {
    (set.name, Element { key, ..Element::default() })
}

/// A link's name or kind, as the kernel pads it.
pub(super) fn padded_name(name: &str) -> Vec<u8> {
    name.bytes().chain(std::iter::repeat(0)).take(libc::IFNAMSIZ).collect()
}

fn padded_port(port: u16) -> [u8; 4] {
    (u32::from(port) << 16).to_be_bytes()
}

fn egress_key(from: u32, to: u32, port: Option<u16>) -> Vec<u8> {
    let addresses = [from.to_be_bytes(), to.to_be_bytes()];
    addresses.into_iter().chain(port.map(padded_port)).flatten().collect()
}

pub(super) fn protocol_number(protocol: Protocol) -> u8 {
    match protocol {
        Protocol::Tcp => libc::IPPROTO_TCP as u8,
        Protocol::Udp => libc::IPPROTO_UDP as u8,
    }
}

pub(super) fn transport(protocol: Protocol) -> Member {
    member(TRANSPORTS, vec![protocol_number(protocol)])
}

pub(super) fn older_link(name: &str) -> Member {
    member(OLDER_LINKS, padded_name(name))
}

pub(crate) fn sandbox(link: &str, address: Ipv4Addr) -> Member {
    member(SANDBOXES, [padded_name(link), address.octets().into()].concat())
}

pub(crate) fn filtered_dns(address: Ipv4Addr) -> Member {
    member(FILTERED_DNS, address.octets().into())
}

pub(crate) fn diverted(address: Ipv4Addr, port: u16, diversion: Diversion) -> Member {
    let set = if diversion == Diversion::All { DIVERT_ALL } else { DIVERT_REFUSED };
    member(set, [address.octets(), padded_port(port)].concat())
}

pub(crate) fn socks_client(address: Ipv4Addr) -> Member {
    member(SOCKS_CLIENTS, address.octets().into())
}

pub(crate) fn clause(from: Span, clause: &Clause) -> Member {
    let element = Element {
        key: egress_key(from.first, clause.to.first, clause.port),
        last: Some(egress_key(from.last, clause.to.last, clause.port)),
        mapped: None,
    };
    (egress(clause.tier, clause.scope, clause.port.is_some()).name, element)
}

pub(crate) fn dns_entry(from: Ipv4Addr, entry: &DnsEntry) -> Member {
    let set = egress(entry.tier, Scope::Names, entry.port.is_some());
    member(set, egress_key(from.to_bits(), entry.address.to_bits(), entry.port))
}

pub(super) fn parse_dns_entry(tier: Tier, element: &Element) -> Option<(Ipv4Addr, DnsEntry)> {
    let address = |offset| array_at::<4>(&element.key, offset).map(Ipv4Addr::from);
    let port = array_at(&element.key, 8).map(u16::from_be_bytes);
    Some((address(0)?, DnsEntry { tier, port, address: address(4)? }))
}

pub(crate) fn mapping(mapping: &Mapping) -> impl Iterator<Item = Member> + use<> {
    let HostPort { address, protocol, port } = mapping.from;
    let key = [address.octets(), [protocol_number(protocol), 0, 0, 0], padded_port(port)];
    let (set, key) =
        if address.is_unspecified() { (PORTS, &key[1..]) } else { (BOUND_PORTS, &key[..]) };
    let mapped = [mapping.to.ip().octets(), padded_port(mapping.to.port())].concat();
    let filtered = (!mapping.bypasses_firewall).then(|| member(FILTERED_PORTS, key.concat()));
    let element = Element { key: key.concat(), last: None, mapped: Some(mapped) };
    [(set.name, element)].into_iter().chain(filtered)
}

/// The host port of a member of a port map, and where it leads.
pub(super) fn parse_mapping(element: &Element) -> Option<(HostPort, SocketAddrV4)> {
    let (address, rest) = element.key.split_last_chunk::<8>()?;
    let mut protocols = [Protocol::Tcp, Protocol::Udp].into_iter();
    let from = HostPort {
        address: array_at::<4>(address, 0).map_or(Ipv4Addr::UNSPECIFIED, Ipv4Addr::from),
        protocol: protocols.find(|protocol| protocol_number(*protocol) == rest[0])?,
        port: u16::from_be_bytes(array_at(rest, 4)?),
    };
    let mapped = element.mapped.as_ref()?;
    let to_port = u16::from_be_bytes(array_at(mapped, 4)?);
    Some((from, SocketAddrV4::new(array_at::<4>(mapped, 0)?.into(), to_port)))
}
