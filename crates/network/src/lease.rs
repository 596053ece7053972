//! A sandbox's lease: its address, host ports and egress rules.

use std::{net::Ipv4Addr, sync::Arc};

use cubelet_sandbox_core::adapter::NetworkRequest;
use ipnet::Ipv4Net;

use crate::{
    dns::NameRules,
    dns_firewall_entries::DnsFirewallEntries,
    firewall::sets::{self, Member},
    interface_names::Names,
    policy::{self, Clause, DnsEntry},
    ports::{Mapping, Published},
    proxy::{ProxyRules, WEB_PORTS},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Attached,
    Detached,
    TearingDown,
}

/// A sandbox's own rules, and the addresses that its lookups have added to them.
#[derive(Debug, Default)]
pub(crate) struct Egress {
    pub(crate) clauses: Vec<Clause>,
    pub(crate) names: Arc<NameRules>,
    pub(crate) dns_entries: DnsFirewallEntries,
    /// Empty if there is no proxy.
    pub(crate) proxy: Arc<ProxyRules>,
}

impl Egress {
    pub(crate) fn new(
        request: &NetworkRequest,
        subnet: Ipv4Net,
        names: NameRules,
        proxy: ProxyRules,
    ) -> Self {
        let tiers = policy::tiers(request).into_iter();
        let clauses = tiers.flat_map(|(tier, rules)| policy::clauses(tier, rules, subnet));
        Self {
            clauses: clauses.collect(),
            names: names.into(),
            proxy: proxy.into(),
            dns_entries: DnsFirewallEntries::default(),
        }
    }

    /// The new rules, with the entries from DNS answers carried over to them.
    pub(crate) fn replaced(&self, new: Self, subnet: Ipv4Net) -> Self {
        let dns_entries =
            self.dns_entries.under_rules(&self.names, &new.names, |it| it.is_safe(subnet));
        Self { dns_entries, ..new }
    }
}

#[derive(Debug)]
pub(crate) struct Lease {
    pub(crate) address: Ipv4Addr,
    pub(crate) phase: Phase,
    /// False if the namespace was gone at start. The lease then only reserves its address and ports.
    pub(crate) has_link: bool,
    pub(crate) ports: Vec<Published>,
    pub(crate) egress: Egress,
    /// The set member without which all of the sandbox's packets are dropped.
    gate: Option<Member>,
}

impl Lease {
    pub(crate) fn reserved(address: Ipv4Addr) -> Self {
        Self {
            address,
            phase: Phase::Attached,
            has_link: false,
            ports: Vec::new(),
            egress: Egress::default(),
            gate: None,
        }
    }

    pub(crate) fn linked(address: Ipv4Addr, names: &Names, egress: Egress) -> Self {
        let gate = Some(sets::sandbox(&names.link(address), address));
        Self { has_link: true, egress, gate, ..Self::reserved(address) }
    }

    /// Whether the sandbox is on the network.
    pub(crate) fn is_live(&self) -> bool {
        self.has_link && self.phase == Phase::Attached
    }

    /// The port maps that are in force.
    pub(crate) fn mappings(&self) -> impl Iterator<Item = Mapping> {
        self.ports.iter().map(|port| port.mapping).filter(|_| self.has_link)
    }

    /// All of the sandbox's members in the firewall's sets.
    pub(crate) fn members(&self) -> Vec<Member> {
        let (address, Egress { clauses, names, dns_entries, proxy }) = (self.address, &self.egress);
        let mut members = Vec::from_iter(self.gate.clone());
        members.extend(names.restrict_lookups().then(|| sets::filtered_dns(address)));
        members.extend(proxy.has_socks_proxy().then(|| sets::socks_client(address)));
        let diverted = |port| Some(sets::diverted(address, port, proxy.diversion(port)?));
        members.extend(WEB_PORTS.into_iter().filter_map(diverted));
        members.extend(clauses.iter().map(|it| sets::clause(Ipv4Net::from(address).into(), it)));
        members.extend(self.mappings().flat_map(|mapping| sets::mapping(&mapping)));
        members.extend(dns_entries.iter().map(|entry| sets::dns_entry(address, entry)));
        members
    }

    /// Clears the lease's rules, and returns the members to remove from the firewall.
    pub(crate) fn take_members(&mut self) -> Vec<Member> {
        let members = self.members();
        (self.gate, self.egress) = (None, Egress::default());
        members
    }

    /// Records a DNS answer's addresses. Returns the members to remove and to add.
    pub(crate) fn apply_answer_to_firewall(
        &mut self,
        name: &str,
        addresses: &[Ipv4Addr],
        subnet: Ipv4Net,
    ) -> [Vec<Member>; 2] {
        let mut entries = self.egress.names.entries_for(name, addresses);
        entries.retain(|entry| entry.is_safe(subnet));
        let changes: [Vec<DnsEntry>; 2] =
            self.egress.dns_entries.insert(Some(name), &entries).into();
        changes.map(|entries| entries.iter().map(|it| sets::dns_entry(self.address, it)).collect())
    }
}
