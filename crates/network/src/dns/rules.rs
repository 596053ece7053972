//! A sandbox's egress rules about DNS names.

use std::net::Ipv4Addr;

use cubelet_sandbox_core::{
    adapter::NetworkRequest,
    spec::{Destination, Target, host_matches},
};

use crate::policy::{self, DnsEntry, Tier};

#[derive(Debug, PartialEq)]
struct NameRule {
    tier: Tier,
    pattern: String,
    port: Option<u16>,
}

impl NameRule {
    fn matches(&self, name: &str) -> bool {
        host_matches(&self.pattern, name)
    }

    fn hides_name(&self) -> bool {
        self.tier == Tier::Deny && self.port.is_none()
    }
}

#[derive(Debug, Default)]
pub(crate) struct NameRules {
    rules: Vec<NameRule>,
    /// With the internet off, any other lookup would be a way out.
    only_allowed_names: bool,
}

impl NameRules {
    pub(crate) fn new(request: &NetworkRequest, node_allow: &[Destination]) -> Self {
        let tiers = policy::tiers(request).into_iter().chain([(Tier::NodeAllow, node_allow)]);
        let rules = tiers.flat_map(|(tier, rules)| {
            rules.iter().filter_map(move |rule| match &rule.target {
                Target::Name(name) => {
                    Some(NameRule { tier, pattern: name.clone(), port: rule.port })
                }
                _ => None,
            })
        });
        let opened = [&request.allow[..], &request.except].concat();
        let only_allowed_names = policy::cover_everything(&request.deny, |port| port.is_none())
            && !policy::cover_everything(&opened, |_| true);
        Self { rules: rules.collect(), only_allowed_names }
    }

    /// Whether a lookup that bypassed the forwarder would bypass a rule.
    pub(crate) fn restrict_lookups(&self) -> bool {
        self.only_allowed_names || self.rules.iter().any(|rule| rule.tier == Tier::Deny)
    }

    /// Whether some rule has this entry's tier and port.
    pub(crate) fn could_produce(&self, entry: &DnsEntry) -> bool {
        self.rules.iter().any(|rule| (rule.tier, rule.port) == (entry.tier, entry.port))
    }

    /// Whether an entry that `old` made, for an unknown name, may stay. In doubt, what it
    /// closed stays closed and what it opened does not stay open.
    pub(crate) fn keeps(&self, old: &Self, entry: &DnsEntry) -> bool {
        let mut sources =
            old.rules.iter().filter(|rule| (rule.tier, rule.port) == (entry.tier, entry.port));
        match entry.tier {
            Tier::Deny => self.could_produce(entry),
            _ => sources.all(|rule| self.rules.contains(rule)),
        }
    }

    fn matching(&self, name: &str) -> impl Iterator<Item = &NameRule> {
        self.rules.iter().filter(move |rule| rule.matches(name))
    }

    /// Whether a name resolves, given the aliases that it is known to lead through.
    pub(super) fn resolves(&self, name: &str, aliases: &[String]) -> bool {
        let hidden = |name: &str| self.matching(name).any(NameRule::hides_name);
        self.matching(name).any(|rule| matches!(rule.tier, Tier::Allow | Tier::Except))
            || !(self.only_allowed_names || hidden(name) || aliases.iter().any(|name| hidden(name)))
    }

    /// The entries that the firewall needs before the sandbox gets these addresses.
    pub(crate) fn entries_for(&self, name: &str, addresses: &[Ipv4Addr]) -> Vec<DnsEntry> {
        let entries = self.matching(name).flat_map(|&NameRule { tier, port, .. }| {
            addresses.iter().map(move |&address| DnsEntry { tier, port, address })
        });
        entries.collect()
    }
}
