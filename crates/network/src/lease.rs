//! What one sandbox holds.

use std::{collections::VecDeque, net::Ipv4Addr};

use cubelet_sandbox_core::adapter::NetworkRequest;
use ipnet::Ipv4Net;

use crate::{
    dns::NameRules,
    firewall::sets::{self, Member},
    names::Names,
    policy::{self, Learned, Tier},
    ports::{Mapping, Published},
};

const MAX_LEARNED: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Attached,
    Detached,
    Purging,
}

#[derive(Debug)]
pub(crate) struct Lease {
    pub(crate) address: Ipv4Addr,
    pub(crate) phase: Phase,
    /// False if its namespace was gone at start: it has no link and no rules, only reservations.
    pub(crate) is_wired: bool,
    pub(crate) ports: Vec<Published>,
    rules: Vec<Member>,
    /// The one that was answered longest ago is first.
    learned: VecDeque<Learned>,
}

impl Lease {
    pub(crate) fn reserved(address: Ipv4Addr) -> Self {
        Self {
            address,
            phase: Phase::Attached,
            is_wired: false,
            ports: Vec::new(),
            rules: Vec::new(),
            learned: VecDeque::new(),
        }
    }

    pub(crate) fn wired(
        address: Ipv4Addr,
        names: &Names,
        subnet: Ipv4Net,
        request: &NetworkRequest,
        name_rules: &NameRules,
    ) -> Self {
        let mut rules = vec![sets::sandbox(&names.link(address), address)];
        rules.extend(name_rules.restrict_lookups().then(|| sets::filtered_dns(address)));
        for (tier, written) in [(Tier::Allow, &request.allow), (Tier::Deny, &request.deny)] {
            let clauses = policy::clauses(tier, written, subnet);
            let from = Ipv4Net::from(address).into();
            rules.extend(clauses.iter().map(|clause| sets::clause(from, clause)));
        }
        Self { is_wired: true, rules, ..Self::reserved(address) }
    }

    /// The port maps that are in force.
    pub(crate) fn mappings(&self) -> impl Iterator<Item = Mapping> {
        self.ports.iter().map(|port| port.mapping).filter(|_| self.is_wired)
    }

    /// All that it has in the firewall.
    pub(crate) fn members(&self) -> Vec<Member> {
        let mut members = self.rules.clone();
        members.extend(self.mappings().map(|mapping| sets::mapping(&mapping)));
        members.extend(self.learned.iter().map(|learned| sets::learned(self.address, learned)));
        members
    }

    /// Gives up its place in the firewall, and returns what it had there.
    pub(crate) fn take_members(&mut self) -> Vec<Member> {
        let members = self.members();
        self.rules.clear();
        self.learned.clear();
        members
    }

    /// Notes addresses, forgetting the oldest beyond the limit. Returns the members to remove and
    /// to add.
    pub(crate) fn learn(&mut self, lessons: &[Learned]) -> (Vec<Member>, Vec<Member>) {
        let mut added = Vec::new();
        for lesson in lessons.iter().take(MAX_LEARNED) {
            match self.learned.iter().position(|known| known == lesson) {
                Some(place) => drop(self.learned.remove(place)),
                None => added.push(sets::learned(self.address, lesson)),
            }
            self.learned.push_back(*lesson);
        }
        let forgotten = self.learned.drain(..self.learned.len().saturating_sub(MAX_LEARNED));
        (forgotten.map(|old| sets::learned(self.address, &old)).collect(), added)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_that_was_answered_longest_ago_is_forgotten_first() {
        let lesson =
            |bits: usize| Learned { tier: Tier::Allow, port: None, address: (bits as u32).into() };
        let mut lease = Lease::reserved(Ipv4Addr::new(10, 0, 0, 2));
        let member = |bits| sets::learned(Ipv4Addr::new(10, 0, 0, 2), &lesson(bits));
        lease.learn(&(0..MAX_LEARNED).map(lesson).collect::<Vec<_>>());
        let changes = lease.learn(&[lesson(0), lesson(MAX_LEARNED), lesson(MAX_LEARNED)]);
        assert_eq!(changes, (vec![member(1)], vec![member(MAX_LEARNED)]));
        assert_eq!(lease.members().len(), MAX_LEARNED);
    }
}
