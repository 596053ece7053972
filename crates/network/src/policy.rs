//! Turns egress rules into members of the firewall's sets.

use std::{
    collections::{BTreeMap, HashSet},
    net::Ipv4Addr,
};

use cubelet_sandbox_core::{
    Error, Result,
    adapter::NetworkRequest,
    spec::{Destination, Target},
};
use ipnet::Ipv4Net;

const MAX_ENTRIES: usize = 1024;

pub(crate) const fn range([a, b, c, d]: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

pub(crate) const LOOPBACK: Ipv4Net = range([127, 0, 0, 0], 8);
pub(crate) const LINK_LOCAL: Ipv4Net = range([169, 254, 0, 0], 16);
/// No rule opens these. The last is multicast, the reserved block and broadcast.
pub(crate) const UNROUTABLE: [Ipv4Net; 3] =
    [range([0, 0, 0, 0], 8), LOOPBACK, range([224, 0, 0, 0], 3)];
/// Closed by default, and opened by any rule that covers them.
pub(crate) const PRIVATE: [Ipv4Net; 4] = [
    range([10, 0, 0, 0], 8),
    range([100, 64, 0, 0], 10),
    range([172, 16, 0, 0], 12),
    range([192, 168, 0, 0], 16),
];

/// Where clouds serve a machine's credentials. Alibaba and Azure do so outside link-local.
pub(crate) const METADATA: [Ipv4Net; 3] =
    [LINK_LOCAL, range([100, 100, 100, 200], 32), range([168, 63, 129, 16], 32)];

/// Closed by default, and opened only by a rule that lies within one of them: other sandboxes, and
/// the metadata addresses.
pub(crate) fn guarded(subnet: Ipv4Net) -> [Ipv4Net; 4] {
    let [link_local, alibaba, azure] = METADATA;
    [subnet, link_local, alibaba, azure]
}

pub(crate) fn check_request(request: &NetworkRequest) -> Result<()> {
    check_count("the list of ports", request.ports.len())?;
    check_count("the allow list", request.allow.len())?;
    check_count("the deny list", request.deny.len())?;
    check_count("the except list", request.except.len())
}

/// The rules that a sandbox brings, strongest first.
pub(crate) fn tiers(request: &NetworkRequest) -> [(Tier, &[Destination]); 3] {
    [(Tier::Allow, &request.allow), (Tier::Except, &request.except), (Tier::Deny, &request.deny)]
}

pub(crate) fn check_count(what: &str, count: usize) -> Result<()> {
    if count > MAX_ENTRIES {
        return Err(Error::invalid(format_args!(
            "{what} has {count} entries: give at most {MAX_ENTRIES}"
        )));
    }
    Ok(())
}

/// The list that a rule is in. An earlier tier beats a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Tier {
    Allow,
    /// Cancels a match of `Deny`, and opens nothing itself.
    Except,
    Deny,
    NodeAllow,
}

impl Tier {
    pub(crate) const ALL: [Self; 4] = [Self::Allow, Self::Except, Self::Deny, Self::NodeAllow];
}

/// Which destinations a rule is consulted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    /// To allow, those that are neither guarded nor the host. To deny or except, all.
    Ranges,
    Guarded,
    Host,
    /// As `Ranges`, for addresses that came from a lookup.
    Names,
}

impl Scope {
    /// The scopes that a tier has.
    pub(crate) fn of(tier: Tier) -> &'static [Self] {
        match tier {
            Tier::Deny | Tier::Except => &[Self::Ranges, Self::Names],
            _ => &[Self::Ranges, Self::Guarded, Self::Host, Self::Names],
        }
    }
}

/// The addresses from `first` to `last`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Span {
    pub(crate) first: u32,
    pub(crate) last: u32,
}

impl From<Ipv4Net> for Span {
    fn from(range: Ipv4Net) -> Self {
        Self { first: range.network().to_bits(), last: range.broadcast().to_bits() }
    }
}

/// The same addresses in spans that neither overlap, which the kernel refuses, nor touch.
fn merge(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort_unstable();
    spans.dedup_by(|next, kept| {
        let joins = next.first <= kept.last.saturating_add(1);
        if joins {
            kept.last = kept.last.max(next.last);
        }
        joins
    });
    spans
}

fn ranges(rules: &[Destination]) -> impl Iterator<Item = (Ipv4Net, Option<u16>)> {
    rules.iter().filter_map(|rule| match rule.target {
        Target::Range(range) => Some((range, rule.port)),
        _ => None,
    })
}

/// Whether the rules whose port is wanted cover every address between them.
pub(crate) fn cover_everything(rules: &[Destination], wanted: fn(Option<u16>) -> bool) -> bool {
    let spans = ranges(rules).filter(|(_, port)| wanted(*port)).map(|(range, _)| range.into());
    merge(spans.collect()) == [Span { first: 0, last: u32::MAX }]
}

/// One address range of a tier, as the firewall's sets hold it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Clause {
    pub(crate) tier: Tier,
    pub(crate) scope: Scope,
    pub(crate) port: Option<u16>,
    pub(crate) to: Span,
}

/// Flattens one tier's rules. Rules about names are left to the DNS forwarder.
pub(crate) fn clauses(tier: Tier, rules: &[Destination], subnet: Ipv4Net) -> Vec<Clause> {
    let mut groups = BTreeMap::<(Scope, Option<u16>), Vec<Span>>::new();
    for (range, port) in ranges(rules) {
        // Ranges stay whole. One with holes cut out costs the kernel a hundred times as much.
        let scopes = Scope::of(tier).iter().filter(|scope| match scope {
            Scope::Ranges => true,
            Scope::Guarded => guarded(subnet).iter().any(|guarded| guarded.contains(&range)),
            Scope::Host => range.prefix_len() == 32,
            Scope::Names => false,
        });
        for scope in scopes {
            groups.entry((*scope, port)).or_default().push(range.into());
        }
    }
    let flatten = |((scope, port), spans)| {
        merge(spans).into_iter().map(move |to| Clause { tier, scope, port, to })
    };
    groups.into_iter().flat_map(flatten).collect()
}

/// An address that a name in a rule resolved to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DnsEntry {
    pub(crate) tier: Tier,
    pub(crate) port: Option<u16>,
    pub(crate) address: Ipv4Addr,
}

impl DnsEntry {
    /// Whoever owns a name chooses its addresses, so a name opens nothing that is guarded.
    pub(crate) fn is_safe(&self, subnet: Ipv4Net) -> bool {
        self.tier == Tier::Deny
            || !guarded(subnet).iter().any(|range| range.contains(&self.address))
    }
}

/// Evaluates the egress rules for an open connection, as the firewall does for a new one.
#[derive(Clone)]
pub(crate) struct PolicyEvaluator {
    /// The clauses of one sandbox and of the node.
    pub(crate) clauses: Vec<Clause>,
    pub(crate) dns_entries: HashSet<DnsEntry>,
    /// The host's own addresses.
    pub(crate) host: Vec<Ipv4Addr>,
    pub(crate) subnet: Ipv4Net,
}

impl PolicyEvaluator {
    /// `port` is `None` for protocols other than TCP and UDP.
    pub(crate) fn permits(&self, address: Ipv4Addr, port: Option<u16>) -> bool {
        self.decide(address, port).0
    }

    /// Also returns the tier that decides, unless the defaults do.
    pub(crate) fn decide(&self, address: Ipv4Addr, port: Option<u16>) -> (bool, Option<Tier>) {
        let within = |ranges: &[Ipv4Net]| ranges.iter().any(|range| range.contains(&address));
        if within(&UNROUTABLE) {
            return (false, None);
        }
        let (allowing, is_open): (&[Scope], _) = if self.host.contains(&address) {
            (&[Scope::Host], false)
        } else if within(&guarded(self.subnet)) {
            (&[Scope::Guarded], false)
        } else {
            (&[Scope::Ranges, Scope::Names], !within(&PRIVATE))
        };
        let matches = |tier, scopes: &[Scope]| {
            let by_name = |port| self.dns_entries.contains(&DnsEntry { tier, port, address });
            let by_range = |clause: &Clause| {
                (clause.tier == tier && scopes.contains(&clause.scope))
                    && (clause.port.is_none() || clause.port == port)
                    && (clause.to.first..=clause.to.last).contains(&address.to_bits())
            };
            (scopes.contains(&Scope::Names) && (by_name(None) || by_name(port)))
                || self.clauses.iter().any(by_range)
        };
        let [is_denied, is_excepted] =
            [Tier::Deny, Tier::Except].map(|tier| matches(tier, Scope::of(tier)));
        match () {
            () if matches(Tier::Allow, allowing) => (true, Some(Tier::Allow)),
            () if is_denied && !is_excepted => (false, Some(Tier::Deny)),
            () if is_open => (true, is_denied.then_some(Tier::Except)),
            () if matches(Tier::NodeAllow, allowing) => (true, Some(Tier::NodeAllow)),
            () => (false, None),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};

    use super::*;

    const SUBNET: Ipv4Net = range([10, 212, 0, 0], 20);

    /// Addresses close to the edges that matter.
    fn address() -> impl Strategy<Value = Ipv4Addr> {
        let edges = guarded(SUBNET).into_iter().chain([Ipv4Net::default()]);
        let edges: Vec<_> = edges.flat_map(|range| [range.network(), range.broadcast()]).collect();
        (select(edges), -3..=3)
            .prop_map(|(edge, step)| edge.to_bits().wrapping_add_signed(step).into())
    }

    fn rules() -> impl Strategy<Value = Vec<Destination>> {
        let rule = (address(), prop_oneof![0..=32, 30..=32], select(&["", ":1", ":2"][..]))
            .prop_map(|(address, prefix, port)| {
                format!("{address}/{prefix}{port}").parse().unwrap()
            });
        prop::collection::vec(rule, 0..12)
    }

    proptest! {
        #![proptest_config(cubelet_fuzz::seeded())]

        #[test]
        fn exceptions_permit_nothing_that_no_rules_would(
            deny in rules(),
            except in rules(),
            host in address(),
            probes in prop::collection::vec((address(), select(&[None, Some(1)][..])), 30),
        ) {
            let evaluator = |clauses| PolicyEvaluator { clauses, dns_entries: [].into(), host: vec![host], subnet: SUBNET };
            let denying = clauses(Tier::Deny, &deny, SUBNET);
            let excepting = [denying.clone(), clauses(Tier::Except, &except, SUBNET)].concat();
            let evaluators = [denying, excepting, Vec::new()].map(evaluator);
            for (address, port) in probes {
                prop_assert!(evaluators.iter().map(|evaluator| evaluator.permits(address, port)).is_sorted());
            }
        }

        #[test]
        fn exactly_one_clause_matches_where_some_rule_applies(
            rules in rules(),
            scope in select(&[Scope::Ranges, Scope::Guarded, Scope::Host][..]),
            probes in prop::collection::vec((address(), select(&[None, Some(1)][..])), 30),
        ) {
            let clauses = clauses(Tier::Allow, &rules, SUBNET);
            prop_assert!(clauses.len() <= 3 * rules.len());
            for (address, port) in probes {
                let narrow_enough = |range: Ipv4Net| match scope {
                    Scope::Host => range == address.into(),
                    Scope::Guarded => guarded(SUBNET).iter().any(|guarded| {
                        guarded.contains(&address) && guarded.prefix_len() <= range.prefix_len()
                    }),
                    _ => true,
                };
                let applies = ranges(&rules).any(|(range, rule_port)| {
                    rule_port == port && range.contains(&address) && narrow_enough(range)
                });
                let matching = clauses.iter().filter(|clause| {
                    (clause.scope, clause.port) == (scope, port)
                        && (clause.to.first..=clause.to.last).contains(&address.to_bits())
                });
                prop_assert_eq!(matching.count(), usize::from(applies), "{}", address);
            }
        }
    }
}
