//! The format of `resolv.conf`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};

use super::PORT;

/// As many as the C library reads.
const MAX_SERVERS: usize = 3;
const MAX_WORDS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ResolvConf {
    pub(crate) servers: Vec<SocketAddr>,
    pub(crate) search: Vec<String>,
    pub(crate) options: Vec<String>,
}

fn server(text: &str, link_index: &impl Fn(&str) -> Option<u32>) -> Option<SocketAddr> {
    let Some((address, zone)) = text.split_once('%') else {
        return Some(SocketAddr::new(text.parse::<IpAddr>().ok()?, PORT));
    };
    let zone = zone.parse().ok().or_else(|| link_index(zone))?;
    Some(SocketAddrV6::new(address.parse().ok()?, PORT, 0, zone).into())
}

impl ResolvConf {
    /// Skips what it does not understand, and defaults to a server on loopback, as the C library does.
    pub(super) fn parse(text: &str, link_index: impl Fn(&str) -> Option<u32>) -> Self {
        let mut conf = Self::default();
        for line in text.trim_start_matches('\u{feff}').lines() {
            let content = line.split(['#', ';']).next().unwrap_or_default();
            let mut words = (content.split_whitespace()).filter(|word| {
                word.len() < 256 && word.bytes().all(|byte| byte.is_ascii_graphic())
            });
            match words.next() {
                Some("nameserver") => {
                    conf.servers.extend(words.next().and_then(|word| server(word, &link_index)));
                }
                Some("search" | "domain") => {
                    conf.search = words.filter(|word| *word != ".").map(str::to_owned).collect();
                }
                Some("options") => conf.options.extend(words.map(str::to_owned)),
                _ => {}
            }
        }
        if conf.servers.is_empty() {
            conf.servers.push((Ipv4Addr::LOCALHOST, PORT).into());
        }
        conf.servers.truncate(MAX_SERVERS);
        conf.search.truncate(MAX_WORDS);
        conf.options.truncate(MAX_WORDS);
        conf
    }
}
