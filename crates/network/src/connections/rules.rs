//! The tables that hold sandboxes and pods to their shares of the connection table.

use std::{net::IpAddr, time::Duration};

use ipnet::Ipv4Net;

use super::shares::Shares;
use crate::{
    dns,
    interface_names::{MARK, Names, PROXY_MARK},
    netlink::{
        expression::{CONFIRMED, Field, Meter, NEW, Rule, Set, octets},
        nftables::{ChainKind, Hook, IPV4, IPV6, Table, Timeouts, Transaction},
    },
    subnet,
};

/// After every filter, so that refused packets do not count, and before sources are translated.
const PRIORITY: i32 = 90;
/// How long an audit's result holds. After that, the kernel counts by itself.
const AUDIT_LIFETIME: Duration = Duration::from_secs(5);
/// A meter that has been idle for this long is as good as new.
const METER_LIFETIME: Duration = Duration::from_secs(2);
const MAX_METERS: u32 = 65_535;
/// The new connections a second that a sandbox gets whatever the others do.
const RESERVED_RATE: u32 = 16;
/// The next hops a second that a sandbox makes the host resolve. One that does not answer holds an
/// entry of the machine's neighbour table for three seconds, and cannot be evicted.
const NEXT_HOP_RATE: u32 = 48;
const NEXT_HOP_LIFETIME: Duration = Duration::from_secs(1);

const PODS: &str = "pods";
const FULL: &str = "full";
/// A set that has a member only while audits run.
const AUDITED: Set =
    Set { timeout: Some(AUDIT_LIFETIME), ..Set::new("audited", &[Field::EtherType]) };

const FROM_SANDBOX: &str = "from_sandbox";
const TO_SANDBOX: &str = "to_sandbox";
const ALL_TOGETHER: &str = "all_together";
const NEXT_HOPS: &str = "next_hops";
const ADMIT: &str = "admit";

const SYN_SENT: u16 = 1;
const SYN_RECEIVED: u16 = 2;
const TIME_WAIT: u16 = 7;
const CLOSE: u16 = 8;
const UNREPLIED: u16 = 1;
const REPLIED: u16 = 2;
/// By default, a closed connection holds its entry for two minutes.
const TCP_TIMEOUTS: Timeouts = Timeouts {
    name: "tcp_timeouts",
    protocol: libc::IPPROTO_TCP,
    seconds: &[(SYN_SENT, 10), (SYN_RECEIVED, 10), (TIME_WAIT, 2), (CLOSE, 2)],
};
const LOOKUP_TIMEOUTS: Timeouts = Timeouts {
    name: "lookup_timeouts",
    protocol: libc::IPPROTO_UDP,
    seconds: &[(UNREPLIED, 6), (REPLIED, 6)],
};

/// An IP version. Each has its own table, since a table makes the host track its version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    V4,
    V6,
}

impl Family {
    pub(super) const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub(super) fn has(self, address: &IpAddr) -> bool {
        address.is_ipv4() == (self == Self::V4)
    }

    pub(super) fn table(self, names: &Names) -> Table {
        let family = if self == Self::V4 { IPV4 } else { IPV6 };
        Table { family, name: format!("{}-connections", names.table) }
    }

    fn source_and_destination(self) -> &'static [Field; 2] {
        match self {
            Self::V4 => &[Field::Source, Field::Destination],
            Self::V6 => &[Field::Source6, Field::Destination6],
        }
    }

    /// The next hops that some sandbox has just sent to.
    fn recent_hops(self) -> Set {
        let key: &[_] = if self == Self::V4 { &[Field::NextHop] } else { &[Field::NextHop6] };
        let (dynamic_size, timeout) = (Some(MAX_METERS), Some(NEXT_HOP_LIFETIME));
        Set { dynamic_size, timeout, ..Set::new("recent_hops", key) }
    }

    fn address_set(self, name: &'static str) -> Set {
        Set::new(name, &self.source_and_destination()[..1])
    }
}

/// The inputs from which one table is generated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ruleset {
    pub(super) family: Family,
    pub(super) subnet: Option<Ipv4Net>,
    pub(super) shares: Shares,
}

impl Ruleset {
    /// The sets that hold a meter for each address.
    fn meters(&self) -> [Set; 5] {
        let meters = |name, timeout| Set {
            dynamic_size: Some(MAX_METERS),
            timeout,
            ..self.family.address_set(name)
        };
        let rates = |name| meters(name, Some(METER_LIFETIME));
        let counts = meters("counts", None);
        [rates("rates"), rates("reserves"), rates("lookups"), rates("hop_rates"), counts]
    }

    /// The chains, each after those that it refers to.
    fn chains(&self) -> Vec<(&'static str, ChainKind, Vec<Rule>)> {
        let [rates, reserves, lookups, hop_rates, counts] = self.meters();
        let [source, destination] = *self.family.source_and_destination();
        let (rate, unaudited) = (self.shares.connection_rate(), self.shares.unaudited());
        let not_audited = || Rule::new().not_in_set(AUDITED.key, AUDITED.name);
        let over = |protocol: i32| Rule::new().is(Field::Protocol, [protocol as u8]);
        let lookup = |protocol| over(protocol).is(Field::OriginalPort, dns::PORT.to_be_bytes());

        let admit = vec![
            over(libc::IPPROTO_TCP).use_timeouts(TCP_TIMEOUTS.name),
            lookup(libc::IPPROTO_UDP).use_timeouts(LOOKUP_TIMEOUTS.name),
        ];
        // A packet is dropped and not refused, so that its sender tries again.
        let all_together = vec![
            Rule::new().meter(Meter::OverRate(rate.total)).drop_packet(),
            not_audited().meter(Meter::OverConnections(unaudited.total)).drop_packet(),
            Rule::new().goto(ADMIT),
        ];
        let each = |address| {
            let metered = |rule: Rule, set, meter| rule.add_or_update(address, set, Some(meter));
            vec![
                Rule::new().in_set(&[address], FULL).drop_packet(),
                metered(Rule::new(), &rates, Meter::OverRate(rate.each)).drop_packet(),
                metered(not_audited(), &counts, Meter::OverConnections(unaudited.each))
                    .drop_packet(),
                metered(Rule::new(), &reserves, Meter::WithinRate(RESERVED_RATE)).goto(ADMIT),
                Rule::new().goto(ALL_TOGETHER),
            ]
        };

        let recent = self.family.recent_hops();
        let unknown_hop = Rule::new().not_in_set(recent.key, recent.name);
        let next_hops = vec![
            unknown_hop
                .add_or_update(source, &hop_rates, Some(Meter::OverRate(NEXT_HOP_RATE)))
                .drop_packet(),
            Rule::new().add_once(recent.key[0], &recent),
        ];

        let of_sandbox = |address| {
            let in_subnet = self.subnet.map(|subnet| {
                let gateway = subnet::gateway(subnet).octets();
                Rule::new().within(address, subnet).differs(address, gateway)
            });
            in_subnet.into_iter().chain([Rule::new().in_set(&[address], PODS)])
        };
        let answered = Rule::new().has_none(Field::ConnectionState, NEW).accept();
        // A connection counts to its client if that is a sandbox, and else to its server.
        let first_packets = || {
            [Rule::new().has_any(Field::ConnectionStatus, CONFIRMED).accept()]
                .into_iter()
                .chain(of_sandbox(source).map(|rule| rule.goto(FROM_SANDBOX)))
                .chain(of_sandbox(destination).map(|rule| rule.goto(TO_SANDBOX)))
        };
        // The DNS forwarder marks its own lookups.
        let forwarded = [libc::IPPROTO_TCP, libc::IPPROTO_UDP]
            .map(|protocol| lookup(protocol).has_any(Field::Mark, MARK).goto(ADMIT));
        // All sandboxes' lookups wait in one socket's buffer.
        let flood = self.subnet.map(|subnet| {
            let meter = Meter::OverRate(2 * self.shares.lookup_rate().each);
            let lookup = lookup(libc::IPPROTO_UDP).within(source, subnet);
            lookup.add_or_update(source, &lookups, Some(meter)).drop_packet()
        });
        let input = flood.into_iter().chain([answered.clone()]).chain(first_packets()).collect();
        let mut postrouting = vec![answered];
        postrouting.extend(of_sandbox(source).map(|rule| rule.jump(NEXT_HOPS)));
        postrouting.extend(first_packets().chain(forwarded));
        // Each of the proxy's connections stands for one that a sandbox was admitted for.
        postrouting.push(Rule::new().has_any(Field::Mark, PROXY_MARK).goto(ADMIT));
        vec![
            (ADMIT, ChainKind::Regular, admit),
            (ALL_TOGETHER, ChainKind::Regular, all_together),
            (FROM_SANDBOX, ChainKind::Regular, each(source)),
            (TO_SANDBOX, ChainKind::Regular, each(destination)),
            (NEXT_HOPS, ChainKind::Regular, next_hops),
            ("input", ChainKind::Filter(Hook::Input, PRIORITY), input),
            ("postrouting", ChainKind::Filter(Hook::Postrouting, PRIORITY), postrouting),
        ]
    }

    pub(super) fn rule_count(&self) -> usize {
        self.chains().iter().map(|(_, _, rules)| rules.len()).sum()
    }

    /// Replaces the table with one whose sets are empty.
    pub(super) fn write(&self, transaction: &mut Transaction, table: &Table) {
        transaction.reset_table(table);
        let full = Set { timeout: Some(AUDIT_LIFETIME), ..self.family.address_set(FULL) };
        let plain = [self.family.address_set(PODS), full, AUDITED, self.family.recent_hops()];
        for set in plain.iter().chain(&self.meters()) {
            transaction.add_set(table, set);
        }
        transaction.add_timeouts(table, &TCP_TIMEOUTS);
        transaction.add_timeouts(table, &LOOKUP_TIMEOUTS);
        for (name, entry, rules) in self.chains() {
            transaction.add_chain(table, name, entry, &rules);
        }
    }

    /// Sets the addresses of pods and those that are full, and notes that an audit has run.
    pub(super) fn fill(
        &self,
        transaction: &mut Transaction,
        table: &Table,
        pods: &[IpAddr],
        full: &[IpAddr],
    ) {
        for (set, addresses) in [(PODS, pods), (FULL, full)] {
            let own = addresses.iter().filter(|address| self.family.has(address));
            transaction.replace_keys(table, set, own.copied().map(octets));
        }
        let ether_types = [libc::ETH_P_IP, libc::ETH_P_IPV6];
        let keys = ether_types.map(|ether_type| (ether_type as u16).to_be_bytes().into());
        transaction.replace_keys(table, AUDITED.name, keys);
    }
}
