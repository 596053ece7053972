//! The destination of an egress rule.

use std::{fmt, net::Ipv4Addr, str::FromStr};

use ipnet::Ipv4Net;

use crate::{
    Error, Result,
    text::{is_not, serde_as_text},
};

/// The destination of an egress rule: `TARGET` or `TARGET:PORT`, as in `10.1.0.0/16` or
/// `example.com:443`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Destination {
    /// The hosts.
    pub target: Target,
    /// One TCP and UDP port. `None` is every port and protocol.
    pub port: Option<u16>,
}

/// The hosts of a [`Destination`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Target {
    /// An address, or a range of them.
    Range(Ipv4Net),
    /// A host name, in lower case. `*.example.com` is every name below that one.
    Name(String),
}

fn parse_target(text: &str) -> Option<Target> {
    if let Ok(address) = text.parse::<Ipv4Addr>() {
        return Some(Target::Range(address.into()));
    }
    if let Ok(range) = text.parse::<Ipv4Net>() {
        return Some(Target::Range(range.trunc()));
    }
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let labels = name.strip_prefix("*.").unwrap_or(&name);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    // A mistyped address must not pass for a name.
    let numeric = labels.rsplit('.').next()?.bytes().all(|byte| byte.is_ascii_digit());
    (name.len() <= 253 && !numeric && labels.split('.').all(is_label)).then_some(Target::Name(name))
}

impl FromStr for Destination {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parsed = match text.split_once(':') {
            Some((target, port)) => (port.parse().ok().filter(|port| *port != 0))
                .and_then(|port| Some(Self { target: parse_target(target)?, port: Some(port) })),
            None => parse_target(text).map(|target| Self { target, port: None }),
        };
        let how = "write an IPv4 address, a range or a host name, with :PORT if you like";
        parsed.ok_or_else(|| is_not(text, format_args!("a destination: {how}")))
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.target {
            Target::Range(range) => write!(f, "{range}")?,
            Target::Name(name) => f.write_str(name)?,
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

serde_as_text!(Destination);
