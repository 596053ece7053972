//! Which of a sandbox's connections go to the proxy, and what its rules say of each.

use std::net::Ipv4Addr;

use cubelet_sandbox_core::{
    adapter::NetworkRequest,
    spec::{Destination, Target, host_matches},
};
use ipnet::Ipv4Net;

use crate::policy::{self, DnsEntry, PolicyEvaluator, Tier};

const HTTPS_PORT: u16 = 443;
/// The ports on which a name is read from the connection.
pub(crate) const WEB_PORTS: [u16; 2] = [80, HTTPS_PORT];

/// Which connections to a port go to the proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Diversion {
    /// Those that the rules about addresses would refuse, since a name may open them.
    Refused,
    All,
}

#[derive(Debug, Default)]
pub(crate) struct ProxyRules {
    /// The sandbox's and the node's, strongest first.
    listed: Vec<(Tier, Destination)>,
    decrypts: bool,
    has_socks_proxy: bool,
}

fn is_about(rule: &Destination, name: &str, port: Option<u16>) -> bool {
    matches!(&rule.target, Target::Name(pattern) if host_matches(pattern, name))
        && (rule.port.is_none() || port.is_none() || rule.port == port)
}

fn describe(tier: Tier, rule: &Destination) -> String {
    let list = match tier {
        Tier::Allow => "allow",
        Tier::Except => "except",
        Tier::Deny => "deny",
        Tier::NodeAllow => "the node's allow",
    };
    format!("{list} {rule}")
}

impl ProxyRules {
    pub(crate) fn new(request: &NetworkRequest, node_allow: &[Destination]) -> Self {
        let tiers = policy::tiers(request).into_iter().chain([(Tier::NodeAllow, node_allow)]);
        let listed = tiers.flat_map(|(tier, rules)| rules.iter().map(move |it| (tier, it.clone())));
        Self {
            listed: listed.collect(),
            decrypts: request.decrypts,
            has_socks_proxy: request.has_socks_proxy,
        }
    }

    /// The rules of a sandbox that has left the network.
    pub(crate) fn closed() -> Self {
        let everything = "0.0.0.0/0".parse().into_iter();
        Self { listed: everything.map(|rule| (Tier::Deny, rule)).collect(), ..Self::default() }
    }

    pub(crate) fn has_socks_proxy(&self) -> bool {
        self.has_socks_proxy
    }

    /// The tiers of the rules about names that hold for a port.
    pub(super) fn name_tiers(&self, port: u16) -> impl Iterator<Item = Tier> {
        let holds = move |rule: &Destination| {
            matches!(rule.target, Target::Name(_)) && rule.port.is_none_or(|it| it == port)
        };
        self.listed.iter().filter(move |(_, rule)| holds(rule)).map(|(tier, _)| *tier)
    }

    pub(crate) fn diversion(&self, port: u16) -> Option<Diversion> {
        let denies_names = self.name_tiers(port).any(|tier| tier == Tier::Deny);
        match denies_names || (self.decrypts && port == HTTPS_PORT) {
            true => Some(Diversion::All),
            false => self.name_tiers(port).next().map(|_| Diversion::Refused),
        }
    }

    pub(super) fn is_about(&self, name: &str, port: u16) -> bool {
        self.listed.iter().any(|(_, rule)| is_about(rule, name, Some(port)))
    }

    /// The rule that decides whether a name resolves, in words.
    pub(crate) fn explain_lookup(&self, names: &[&str], resolves: bool) -> String {
        let mut fitting = self.listed.iter().filter(|(tier, _)| (*tier == Tier::Deny) != resolves);
        match fitting.find(|(_, rule)| names.iter().any(|name| is_about(rule, name, None))) {
            Some((tier, rule)) => describe(*tier, rule),
            None if resolves => "the default".to_owned(),
            None => "deny 0.0.0.0/0".to_owned(),
        }
    }

    pub(crate) fn evaluator(&self, subnet: Ipv4Net, host: Vec<Ipv4Addr>) -> PolicyEvaluator {
        let clauses = Tier::ALL.into_iter().flat_map(|tier| {
            let own = self.listed.iter().filter(|it| it.0 == tier).map(|it| it.1.clone());
            policy::clauses(tier, &Vec::from_iter(own), subnet)
        });
        PolicyEvaluator { clauses: clauses.collect(), dns_entries: [].into(), host, subnet }
    }

    /// What the rules about a name, and the denials of its aliases, say of its addresses.
    pub(super) fn entries_for(&self, names: &[&str], addresses: &[Ipv4Addr]) -> Vec<DnsEntry> {
        let matching = self.listed.iter().filter(|(tier, rule)| {
            let counted = if *tier == Tier::Deny { names.len() } else { 1 };
            names.iter().take(counted).any(|name| is_about(rule, name, None))
        });
        let entries = matching.flat_map(|(tier, rule)| {
            addresses.iter().map(|&address| DnsEntry { tier: *tier, port: rule.port, address })
        });
        entries.collect()
    }

    /// The rule of the tier that has decided, in words.
    pub(crate) fn explain(
        &self,
        (is_allowed, tier): (bool, Option<Tier>),
        names: &[&str],
        address: Ipv4Addr,
        port: Option<u16>,
    ) -> String {
        let covers = |rule: &Destination| match &rule.target {
            Target::Range(range) => {
                range.contains(&address) && (rule.port.is_none() || rule.port == port)
            }
            _ => names.iter().any(|name| is_about(rule, name, port)),
        };
        match (self.listed.iter().find(|(own, rule)| Some(*own) == tier && covers(rule)), tier) {
            (Some((tier, rule)), _) => describe(*tier, rule),
            (None, Some(_)) => format!("a rule about a name that resolved to {address}"),
            (None, None) if is_allowed => "the default".to_owned(),
            (None, None) => format!("{address} is closed by default"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::range;

    #[test]
    fn a_tenants_name_opens_public_addresses_alone() {
        let mut request = NetworkRequest::default();
        request.except = vec!["*.test".parse().unwrap()];
        request.deny = vec!["0.0.0.0/0".parse().unwrap()];
        let (rules, subnet) = (ProxyRules::new(&request, &[]), range([198, 19, 0, 0], 20));
        for (address, name, expected) in [
            ("203.0.113.5", "a.test", (true, "except *.test")),
            ("203.0.113.5", "a.example", (false, "deny 0.0.0.0/0")),
            ("10.0.0.1", "a.test", (false, "10.0.0.1 is closed by default")),
            ("203.0.113.1", "a.test", (false, "203.0.113.1 is closed by default")),
            ("198.19.0.2", "a.test", (false, "198.19.0.2 is closed by default")),
            ("169.254.169.254", "a.test", (false, "169.254.169.254 is closed by default")),
            ("127.0.0.1", "a.test", (false, "127.0.0.1 is closed by default")),
            ("0.0.0.0", "a.test", (false, "0.0.0.0 is closed by default")),
        ] {
            let address = address.parse().unwrap();
            let mut evaluator = rules.evaluator(subnet, vec!["203.0.113.1".parse().unwrap()]);
            evaluator.dns_entries.extend(rules.entries_for(&[name], &[address]));
            let decision = evaluator.decide(address, Some(443));
            assert_eq!(
                (decision.0, &*rules.explain(decision, &[name], address, Some(443))),
                expected
            );
        }
    }
}
