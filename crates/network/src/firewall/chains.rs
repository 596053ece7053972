//! The firewall's chains. Their rules are the same for any number of sandboxes.

use std::net::{Ipv4Addr, SocketAddrV4};

use cubelet_sandbox_core::spec::Protocol;
use ipnet::Ipv4Net;

use super::sets;
use crate::{
    connection_log, dns,
    host::baseline::Baseline,
    interface_names::{MARK, PROXY_MARK},
    netlink::{
        expression::{
            CONFIRMED, DESTINATION_TRANSLATED, ESTABLISHED_OR_RELATED, Field::*, Meter, NEW,
            RELATED, Rule, Set, UNTRACKED,
        },
        nftables::{ChainKind, Hook},
    },
    policy::{self, LOOPBACK, Scope, Tier},
    subnet,
};

// Priorities. Connections are tracked at -200, and others translate at -100 and 100.
const BEFORE_TRACKING: i32 = -300;
const BEFORE_TRANSLATION: i32 = -140;
const FORWARDER_TRANSLATION: i32 = -106;
const DESTINATION_TRANSLATION: i32 = -105;
pub(super) const FILTERING: i32 = -5;
const SOURCE_TRANSLATION: i32 = 95;
const BEFORE_ROUTING: i32 = 200;
/// Only the step that enters a connection in the table comes later.
const AFTER_FIREWALLS: i32 = i32::MAX - 1;

/// The connections of one sandbox that are logged in a second.
const LOG_RATE: u32 = 1000;

const DOCKER_LINK_PREFIXES: [&str; 2] = ["docker", "br-"];

const REFUSE: &str = "refuse";
const DENIED: &str = "denied";
const DIVERT: &str = "divert";
const DENIED_BY_ADDRESS: &str = "denied_by_address";
const TO_WEB: &str = "to_web";
const TO_HOST: &str = "to_host";
const TO_GUARDED: &str = "to_guarded";
const TO_WORLD: &str = "to_world";

pub(super) type Chain = (&'static str, ChainKind, Vec<Rule>);

/// The inputs from which the chains are generated.
#[derive(Clone, Debug)]
pub(crate) struct Ruleset {
    pub(crate) link_prefix: String,
    pub(crate) subnet: Ipv4Net,
    /// Where lookups go while the forwarder is down.
    pub(crate) fallback_dns: Option<Ipv4Addr>,
    /// The host's baseline, if it was Cubelet that turned forwarding on.
    pub(crate) baseline: Option<Baseline>,
    /// The NFLOG group that gets the first packet of each of the sandboxes' connections.
    pub(crate) log_group: Option<u16>,
}

fn member_of(rule: Rule, set: Set) -> Rule {
    rule.in_set(set.key, set.name)
}

fn with_port(rule: Rule) -> Rule {
    member_of(rule, sets::TRANSPORTS)
}

fn to_host(rule: Rule) -> Rule {
    rule.is(DestinationType, u32::from(libc::RTN_LOCAL).to_ne_bytes())
}

fn over(protocol: Protocol) -> Rule {
    Rule::new().is(Protocol, [sets::protocol_number(protocol)])
}

fn lookups(tier: Tier, scopes: &[Scope]) -> impl Iterator<Item = Rule> {
    scopes.iter().flat_map(move |scope| {
        [(Rule::new(), false), (with_port(Rule::new()), true)]
            .map(|(start, port)| member_of(start, sets::egress(tier, *scope, port)))
    })
}

/// Lookups in the egress sets, strongest first. Every deny rule counts everywhere.
fn tiers(allowing: &[Scope]) -> Vec<Rule> {
    (lookups(Tier::Allow, allowing).map(Rule::accept))
        .chain(lookups(Tier::Deny, Scope::of(Tier::Deny)).map(|rule| rule.jump(DENIED)))
        .chain(lookups(Tier::NodeAllow, allowing).map(Rule::accept))
        .collect()
}

/// An exception sends a packet back, to be judged as if no deny rule had matched.
fn denied() -> Vec<Rule> {
    let exceptions = lookups(Tier::Except, Scope::of(Tier::Except)).map(Rule::return_to_caller);
    exceptions.chain([Rule::new().goto(REFUSE)]).collect()
}

/// For a port on which a name may open what the rules about addresses do not. The proxy judges that
/// by the connection itself, so the addresses that lookups have opened do not count.
fn to_web() -> Vec<Rule> {
    let by_address = |tier| lookups(tier, &[Scope::Ranges]);
    (by_address(Tier::Allow).map(Rule::accept))
        .chain(by_address(Tier::Deny).map(|rule| rule.jump(DENIED_BY_ADDRESS)))
        .chain(by_address(Tier::NodeAllow).map(Rule::accept))
        .chain(policy::PRIVATE.map(|range| Rule::new().within(Destination, range).goto(DIVERT)))
        .collect()
}

fn denied_by_address() -> Vec<Rule> {
    let exceptions = lookups(Tier::Except, &[Scope::Ranges]).map(Rule::return_to_caller);
    exceptions.chain([Rule::new().goto(DIVERT)]).collect()
}

fn if_diverted(set: Set, chain: &str) -> Rule {
    member_of(with_port(Rule::new()), set).goto(chain)
}

fn port_maps() -> [Rule; 2] {
    [sets::BOUND_PORTS, sets::PORTS].map(|map| to_host(Rule::new()).in_map(map.key, map.name))
}

impl Ruleset {
    fn gateway(&self) -> Ipv4Addr {
        subnet::gateway(self.subnet)
    }

    fn inbound(&self) -> Rule {
        Rule::new().is(InLink, &self.link_prefix)
    }

    fn outbound(&self) -> Rule {
        Rule::new().is(OutLink, &self.link_prefix)
    }

    fn diverted(&self) -> Rule {
        over(Protocol::Tcp).is(InLink, &self.link_prefix).has_any(Mark, PROXY_MARK)
    }

    fn lookup(&self, transport: Rule) -> Rule {
        (transport.is(Port, dns::PORT.to_be_bytes()).is(InLink, &self.link_prefix))
            .is(Destination, self.gateway().octets())
    }

    fn log(&self, prefix: &str) -> Option<Rule> {
        let meter = Some(Meter::WithinRate(LOG_RATE));
        let metered = self.inbound().add_or_update(Source, &sets::LOG_RATES, meter);
        Some(metered.log(self.log_group?, prefix))
    }

    /// Follows `egress`. The forwarder and the proxy report what they get themselves.
    fn allowed(&self) -> Vec<Rule> {
        let skipped = [
            Rule::new().has_any(ConnectionStatus, CONFIRMED),
            Rule::new().has_none(ConnectionState, NEW),
            self.lookup(with_port(Rule::new())),
            self.diverted(),
        ];
        skipped.map(Rule::accept).into_iter().chain(self.log(connection_log::ALLOWED)).collect()
    }

    /// The main table's chains, each after those that it refers to.
    fn ipv4(&self) -> Vec<Chain> {
        let (filter, nat) = (ChainKind::Filter, ChainKind::Nat);
        let mut refuse = Vec::from_iter(self.log(connection_log::REFUSED));
        refuse.extend([over(Protocol::Tcp).reset(), Rule::new().reject()]);
        let closed_except = |scope| [tiers(&[scope]), vec![Rule::new().goto(REFUSE)]].concat();
        let to_host = [vec![if_diverted(sets::DIVERT_ALL, DIVERT)], closed_except(Scope::Host)];
        // QUIC is refused, so that its client falls back to TCP.
        let divert =
            vec![over(Protocol::Tcp).add_mark(PROXY_MARK).accept(), Rule::new().goto(REFUSE)];
        // With no forwarder and no fallback, a lookup must not reach a server on the host.
        let input = vec![self.lookup(with_port(Rule::new())).goto(REFUSE)];
        let mark_loopback = (Rule::new().within(Source, LOOPBACK))
            .has_any(ConnectionStatus, DESTINATION_TRANSLATED)
            .add_mark(MARK);
        // Else the host could take up again a connection that a change of the rules has cut.
        let midstream = (over(Protocol::Tcp).is(OutLink, &self.link_prefix))
            .has_any(ConnectionState, NEW)
            .lacks_syn();
        let copy = Rule::new().has_any(Mark, MARK).has_any(ConnectionState, UNTRACKED);
        let publish_locally = port_maps().map(|rule| rule.add_mark(MARK).dnat_to_mapped());
        vec![
            (REFUSE, ChainKind::Regular, refuse),
            (DENIED, ChainKind::Regular, denied()),
            (DIVERT, ChainKind::Regular, divert),
            (DENIED_BY_ADDRESS, ChainKind::Regular, denied_by_address()),
            (TO_WEB, ChainKind::Regular, to_web()),
            (TO_HOST, ChainKind::Regular, to_host.concat()),
            (TO_GUARDED, ChainKind::Regular, closed_except(Scope::Guarded)),
            (TO_WORLD, ChainKind::Regular, self.world()),
            ("sources", filter(Hook::Prerouting, BEFORE_TRACKING), self.sources()),
            ("egress", filter(Hook::Prerouting, BEFORE_TRANSLATION), self.egress()),
            ("allowed", filter(Hook::Prerouting, BEFORE_TRANSLATION + 1), self.allowed()),
            ("publish", nat(Hook::Prerouting, DESTINATION_TRANSLATION), self.publish()),
            ("ingress", filter(Hook::Prerouting, BEFORE_ROUTING), self.ingress()),
            ("input", filter(Hook::Input, FILTERING), input),
            ("admitted", filter(Hook::Input, AFTER_FIREWALLS), self.admitted()),
            ("track_admitted", filter(Hook::Output, BEFORE_TRACKING - 10), vec![copy.track()]),
            ("forward", filter(Hook::Forward, FILTERING), self.forward()),
            ("from_loopback", filter(Hook::Output, BEFORE_TRANSLATION), vec![mark_loopback]),
            ("publish_locally", nat(Hook::Output, DESTINATION_TRANSLATION), publish_locally.into()),
            ("output", filter(Hook::Output, FILTERING), vec![midstream.reset()]),
            ("source_nat", nat(Hook::Postrouting, SOURCE_TRANSLATION), self.source_nat()),
        ]
    }

    /// The chains of the IPv4 table and of the IPv6 table.
    pub(super) fn chains(&self) -> [Vec<Chain>; 2] {
        let entry = ChainKind::Filter(Hook::Prerouting, BEFORE_TRACKING);
        [self.ipv4(), vec![("sources", entry, vec![self.inbound().drop_packet()])]]
    }

    /// The chains that last as long as this process, and that a flush does not remove.
    pub(super) fn live(&self, forwarder: dns::Ports, proxy: Option<u16>) -> Vec<Chain> {
        let redirect = |protocol, port| {
            self.lookup(over(protocol)).dnat_to(SocketAddrV4::new(self.gateway(), port))
        };
        let mut redirects =
            vec![redirect(Protocol::Udp, forwarder.udp), redirect(Protocol::Tcp, forwarder.tcp)];
        redirects.extend(
            proxy.map(|port| self.diverted().dnat_to(SocketAddrV4::new(self.gateway(), port))),
        );
        let unchecked = vec![self.inbound().has_none(Mark, MARK).drop_packet()];
        vec![
            ("dns", ChainKind::Nat(Hook::Prerouting, FORWARDER_TRANSLATION), redirects),
            ("unchecked", ChainKind::Filter(Hook::Prerouting, BEFORE_ROUTING + 1), unchecked),
        ]
    }

    fn sources(&self) -> Vec<Rule> {
        let elsewhere =
            Rule::new().differs(InLink, &self.link_prefix).differs(InLink, sets::padded_name("lo"));
        vec![
            self.inbound().not_in_set(sets::SANDBOXES.key, sets::SANDBOXES.name).drop_packet(),
            self.inbound().within(Destination, LOOPBACK).drop_packet(),
            elsewhere.within(Source, self.subnet).drop_packet(),
        ]
    }

    /// Runs before any translation, so that rules are about the address that the sandbox asked for.
    ///
    /// The table can come or go while a packet is between two chains. So the chain that marks a
    /// packet as checked is the one that does every check, even if `sources` did it before.
    fn egress(&self) -> Vec<Rule> {
        vec![
            Rule::new().differs(InLink, &self.link_prefix).accept(),
            Rule::new().not_in_set(sets::SANDBOXES.key, sets::SANDBOXES.name).drop_packet(),
            // With a raw socket, a sandbox can write an ICMP error about anybody's connection.
            (Rule::new().has_any(ConnectionState, RELATED))
                .not_in_set(&[InLink, Client], sets::SANDBOXES.name)
                .not_in_set(&[InLink, Server], sets::SANDBOXES.name)
                .drop_packet(),
            Rule::new().add_mark(MARK),
            Rule::new().has_any(ConnectionState, ESTABLISHED_OR_RELATED).accept(),
            Rule::new().has_none(ConnectionState, NEW).drop_packet(),
            self.lookup(with_port(Rule::new())).accept(),
            to_host(Rule::new()).goto(TO_HOST),
            Rule::new().goto(TO_WORLD),
        ]
    }

    fn world(&self) -> Vec<Rule> {
        let refuse = |range| Rule::new().within(Destination, range).goto(REFUSE);
        let unicast = u32::from(libc::RTN_UNICAST).to_ne_bytes();
        let mut rules = vec![Rule::new().differs(DestinationType, unicast).goto(REFUSE)];
        rules.extend(policy::UNROUTABLE.map(refuse));
        let guard = |range| Rule::new().within(Destination, range).goto(TO_GUARDED);
        rules.extend(policy::guarded(self.subnet).map(guard));
        rules.push(member_of(over(Protocol::Tcp), sets::SOCKS_CLIENTS).add_mark(PROXY_MARK));
        rules.extend([
            if_diverted(sets::DIVERT_ALL, DIVERT),
            if_diverted(sets::DIVERT_REFUSED, TO_WEB),
        ]);
        rules.extend(tiers(&[Scope::Ranges, Scope::Names]));
        rules.extend(policy::PRIVATE.map(refuse));
        rules
    }

    fn publish(&self) -> Vec<Rule> {
        let lookup = self.lookup(with_port(Rule::new()));
        let unfiltered = lookup.clone().not_in_set(sets::FILTERED_DNS.key, sets::FILTERED_DNS.name);
        let fallback = self.fallback_dns.map(|server| SocketAddrV4::new(server, dns::PORT));
        let mut rules = Vec::from_iter(fallback.map(|server| unfiltered.dnat_to(server)));
        rules.push(lookup.accept());
        // A neighbour can put 127.0.0.1 in a packet, to get at ports that are for loopback only.
        rules.push(Rule::new().within(Destination, LOOPBACK).accept());
        // These meet the host's firewall first, and then come to `admitted`.
        let from_elsewhere = Rule::new().differs(InLink, &self.link_prefix);
        rules.push(member_of(from_elsewhere, sets::FILTERED_PORTS).accept());
        rules.extend(port_maps().map(Rule::dnat_to_mapped));
        rules
    }

    /// Takes the first packet of a connection to a published port, once every input chain has let
    /// it through as it would for a program of the host. The kernel cannot translate a destination
    /// this late. So a copy starts again as the host's own packet, which `publish_locally`
    /// translates. The later packets follow its tracked connection.
    fn admitted(&self) -> Vec<Rule> {
        let first = Rule::new().has_any(ConnectionState, NEW).has_none(ConnectionStatus, CONFIRMED);
        let published = member_of(to_host(first), sets::FILTERED_PORTS);
        vec![published.add_mark(MARK).duplicate_to(self.gateway()).drop_packet()]
    }

    /// Lets only answers and port maps in.
    fn ingress(&self) -> Vec<Rule> {
        let to_sandbox = || Rule::new().within(Destination, self.subnet);
        vec![
            // With no proxy to take it, a diverted connection fails.
            self.diverted().differs(Destination, self.gateway().octets()).goto(REFUSE),
            self.diverted().has_none(ConnectionStatus, DESTINATION_TRANSLATED).goto(REFUSE),
            self.inbound().accept(),
            Rule::new().is(InLink, sets::padded_name("lo")).accept(),
            to_sandbox().has_any(ConnectionState, ESTABLISHED_OR_RELATED).add_mark(MARK).accept(),
            to_sandbox().has_any(ConnectionStatus, DESTINATION_TRANSLATED).add_mark(MARK).accept(),
            to_sandbox().goto(REFUSE),
        ]
    }

    fn forward(&self) -> Vec<Rule> {
        let mut rules = vec![self.inbound().accept(), self.outbound().accept()];
        rules.extend(self.baseline.iter().flat_map(for_others));
        rules
    }

    fn source_nat(&self) -> Vec<Rule> {
        let from_sandbox = |rule: Rule| rule.within(Source, self.subnet);
        let hairpin =
            from_sandbox(self.outbound()).has_any(ConnectionStatus, DESTINATION_TRANSLATED);
        vec![
            self.outbound().within(Source, LOOPBACK).snat_to(self.gateway()),
            hairpin.snat_to(self.gateway()),
            (from_sandbox(Rule::new().differs(OutLink, &self.link_prefix)))
                .differs(Source, self.gateway().octets())
                .masquerade(),
        ]
    }
}

/// Keeps a host that was no router from becoming one. Container engines that come later find
/// forwarding on, and would have turned it on themselves: their new links are left alone.
pub(super) fn for_others(baseline: &Baseline) -> Vec<Rule> {
    let from = |link: &String| Rule::new().is(InLink, sets::padded_name(link)).accept();
    let mut rules = Vec::from_iter(baseline.forwarding_links.iter().map(from));
    let newer = |link, link_kind| {
        Baseline::CONTAINER_LINK_KINDS.map(|kind| {
            let rule = Rule::new().is(link_kind, sets::padded_name(kind));
            rule.not_in_set(&[link], sets::OLDER_LINKS.name).accept()
        })
    };
    rules.extend(newer(InLink, InLinkKind));
    // Docker guards its unpublished ports only if it has turned forwarding on itself.
    rules.extend(DOCKER_LINK_PREFIXES.map(|prefix| {
        (Rule::new().is(OutLink, prefix).has_none(ConnectionState, ESTABLISHED_OR_RELATED))
            .has_none(ConnectionStatus, DESTINATION_TRANSLATED)
            .drop_packet()
    }));
    rules.extend(newer(OutLink, OutLinkKind));
    rules.push(Rule::new().drop_packet());
    rules
}
