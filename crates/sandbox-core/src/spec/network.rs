//! A sandbox's egress rules and ports.

use std::{collections::BTreeMap, net::Ipv4Addr, ops::RangeInclusive};

use serde::{Deserialize, Serialize};
use strum_macros::Display;

use super::{Destination, HeaderRule, SecretRule, SocksProxy, egress::check_host, host_matches};
use crate::{
    Quantity, Result,
    text::is_default,
    validation::{at_most, check_each, object_name, require, unique, within},
};

const MAX_HOSTS: usize = 64;
const MAX_TOKENS: usize = 16;

/// A sandbox's network mode and egress rules. `allow` beats `deny`, which beats the node's
/// defaults.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct NetworkSpec {
    /// Whether the sandbox has a network at all.
    pub mode: NetworkMode,
    /// Destinations that the sandbox can reach, whatever other rules say.
    pub allow: Vec<Destination>,
    /// Destinations that the sandbox cannot reach, besides the ranges that are denied by default.
    pub deny: Vec<Destination>,
    /// Exceptions to `deny`. Unlike `allow`, it opens nothing that is closed by default,
    /// so it can come from someone who is not trusted with the node's network.
    pub except: Vec<Destination>,
    /// The most bits a second that the sandbox receives. `None` is the node's default.
    pub ingress_bandwidth: Option<Quantity>,
    /// The most bits a second that the sandbox sends. `None` is the node's default.
    pub egress_bandwidth: Option<Quantity>,
    /// Headers that the egress proxy sets on HTTPS requests, by host.
    pub header_rules: Vec<HeaderRule>,
    /// Secrets that the egress proxy puts in place of their stand-ins, by host.
    pub secrets: Vec<SecretRule>,
    /// The audience of each identity token that a header rule can use, by the token's name.
    pub identity_tokens: BTreeMap<String, String>,
    /// The server through which the sandbox's TCP goes.
    pub socks_proxy: Option<SocksProxy>,
    /// The sandbox's programs trust the egress proxy's CA. A header rule or a secret sets this.
    pub trust_proxy: bool,
}

impl NetworkSpec {
    /// Whether the proxy decrypts the sandbox's HTTPS to some host.
    pub fn decrypts(&self) -> bool {
        !(self.header_rules.is_empty() && self.secrets.is_empty())
    }

    /// Whether the sandbox has a rule that only the egress proxy can apply.
    pub fn needs_proxy(&self) -> bool {
        self.decrypts() || self.socks_proxy.is_some()
    }

    /// The rule for a host: its own, or else that of the longest wildcard.
    pub fn header_rule(&self, name: &str) -> Option<&HeaderRule> {
        let matching = self.header_rules.iter().filter(|rule| host_matches(&rule.host, name));
        matching.max_by_key(|rule| (rule.host == name, rule.host.len()))
    }

    /// The secrets whose stand-ins are replaced for a host.
    pub fn secrets_for(&self, name: &str) -> impl Iterator<Item = &SecretRule> {
        self.secrets.iter().filter(move |rule| host_matches(&rule.host, name))
    }

    pub(super) fn fill_proxy_defaults(&mut self) {
        self.trust_proxy |= self.decrypts();
        let headers = self.header_rules.iter_mut().map(|rule| &mut rule.host);
        for host in headers.chain(self.secrets.iter_mut().map(|rule| &mut rule.host)) {
            *host = host.trim_end_matches('.').to_ascii_lowercase();
        }
    }

    pub(super) fn check_proxy_rules(&self) -> Result<()> {
        at_most("headerRules", self.header_rules.len(), MAX_HOSTS)?;
        unique("headerRules", "host", self.header_rules.iter().map(|rule| rule.host.as_str()))?;
        check_each("headerRules", &self.header_rules, |rule| rule.validate(&self.identity_tokens))?;
        at_most("secrets", self.secrets.len(), MAX_HOSTS)?;
        check_each("secrets", &self.secrets, |rule| {
            object_name("name", &rule.name).and(check_host(&rule.host))
        })?;
        at_most("identityTokens", self.identity_tokens.len(), MAX_TOKENS)?;
        for (name, audience) in &self.identity_tokens {
            object_name("identityTokens", name)?;
            require(
                (1..=1024).contains(&audience.len()),
                format_args!("identityTokens.{name}"),
                "an audience has 1 to 1,024 bytes",
            )?;
        }
        self.socks_proxy.iter().try_for_each(|proxy| within("socksProxy", proxy.validate()))
    }
}

/// Whether a sandbox has a network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum NetworkMode {
    /// An address of its own, with outbound NAT.
    #[default]
    Routed,
    /// Loopback alone.
    None,
}

/// A transport protocol.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Display,
)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "lowercase")]
pub enum Protocol {
    /// TCP.
    #[default]
    Tcp,
    /// UDP.
    Udp,
}

/// A port of a container, and the host port that leads to it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Port {
    /// A name to refer to it by.
    #[serde(skip_serializing_if = "is_default")]
    pub name: String,
    /// The port inside.
    pub container_port: u16,
    /// The port on the host. `None` publishes nothing; 0 picks a free one.
    #[serde(skip_serializing_if = "is_default")]
    pub host_port: Option<u16>,
    /// The host address to publish on, whatever the host's firewall says; 0.0.0.0 is all of them.
    /// `None` is all of them, for the clients that the firewall lets in.
    #[serde(rename = "hostIP", skip_serializing_if = "is_default")]
    pub host_ip: Option<Ipv4Addr>,
    /// TCP or UDP.
    pub protocol: Protocol,
}

impl Port {
    /// A port that is published on every host address.
    pub fn published(host_port: u16, container_port: u16, protocol: Protocol) -> Self {
        Self { container_port, host_port: Some(host_port), protocol, ..Self::default() }
    }
}

/// In bits a second, as in Kubernetes.
const BANDWIDTH_RANGE: RangeInclusive<u64> = 1_000..=1_000_000_000_000_000;

/// Refuses a number of bits a second that is no usable limit. The error starts with `field`.
pub fn check_bandwidth(field: &str, rate: Option<&Quantity>) -> Result<()> {
    let Some(rate) = rate else { return Ok(()) };
    let problem = format_args!("{rate} is not from 1k to 1P bits a second");
    require(BANDWIDTH_RANGE.contains(&rate.units()), field, problem)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_closest_header_rule_wins() {
        let rule = |host: &str| HeaderRule { host: host.to_owned(), ..HeaderRule::default() };
        let header_rules = ["*.test", "a.b.test", "*.b.test"].map(rule).into();
        let network = NetworkSpec { header_rules, ..NetworkSpec::default() };
        let chosen = ["a.b.test", "c.b.test", "b.test", "test", "atest"]
            .map(|name| network.header_rule(name).map(|rule| &*rule.host));
        assert_eq!(chosen, [Some("a.b.test"), Some("*.b.test"), Some("*.test"), None, None]);
    }
}
