//! Tells public addresses from those that a tenant must not make the daemon dial.
//!
//! This crate is plumbing between Cubelet's own crates. Any release may change it.

#![forbid(unsafe_code)]

use std::{
    io,
    net::{IpAddr, Ipv4Addr},
};

/// Where an address leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The internet.
    Public,
    /// A private IPv4 network.
    Private,
    /// This machine, a metadata service, or anything else that is neither of those.
    Restricted,
}

impl Scope {
    /// The scope of an address, on a machine that has the addresses `own`.
    pub fn of(address: IpAddr, own: &[IpAddr]) -> Self {
        match address.to_canonical() {
            address if own.contains(&address) => Self::Restricted,
            IpAddr::V4(address) => match address.octets() {
                // The metadata of Alibaba, of Azure, and Oracle's old one.
                [100, 100, 100, 200] | [168, 63, 129, 16] | [192, 0, 0, _] => Self::Restricted,
                [0 | 127 | 224.., ..] | [169, 254, ..] => Self::Restricted,
                [10, ..] | [100, 64..128, ..] | [172, 16..32, ..] | [192, 168, ..] => Self::Private,
                [198, 18 | 19, ..] => Self::Private,
                _ => Self::Public,
            },
            IpAddr::V6(address) => match address.segments() {
                // NAT64.
                [0x64, 0xff9b, 0, 0, 0, 0, ..] => {
                    Self::of(Ipv4Addr::from_bits(address.to_bits() as u32).into(), own)
                }
                // Teredo and 6to4, which lead to any IPv4 address.
                [0x2001, 0, ..] | [0x2002, ..] => Self::Restricted,
                [0x2000..0x4000, ..] => Self::Public,
                _ => Self::Restricted,
            },
        }
    }
}

/// The addresses of a name or of a literal, each with its scope. Dial these, and not the name again.
pub async fn look_up(host: &str) -> io::Result<Vec<(IpAddr, Scope)>> {
    let found = tokio::net::lookup_host((host.trim_matches(['[', ']']), 0)).await?;
    let found = Vec::from_iter(found.map(|address| address.ip()));
    let own = tokio::task::spawn_blocking(own_addresses).await??;
    Ok(found.into_iter().map(|address| (address, Scope::of(address, &own))).collect())
}

fn own_addresses() -> nix::Result<Vec<IpAddr>> {
    let all = nix::ifaddrs::getifaddrs()?.filter_map(|interface| {
        let address = interface.address?;
        let v4 = address.as_sockaddr_in().map(|it| it.ip().into());
        v4.or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))
    });
    Ok(all.collect())
}
