//! Keeps a tenant's pull away from this machine, from private networks and from metadata services.

use std::net::{IpAddr, SocketAddr};

use cubelet_addresses::Scope;
use cubelet_sandbox_core::{Error, ErrorKind};
use reqwest::{
    Url,
    dns::{Addrs, Name, Resolve, Resolving},
};

use super::endpoint::host_of;
use crate::{Settings, reference::canonical_registry};

/// A host has an address that a tenant's pull may not go to.
#[derive(Debug, thiserror::Error)]
#[error("its address is private")]
pub(super) struct PrivateAddress;

pub(super) fn refusal(host: &str) -> Error {
    let why = format!(
        "{host} is on this machine or on a private network: a tenant can pull from there only if \
         the image setting tenantRegistries lists it"
    );
    Error::new(ErrorKind::PermissionDenied, why)
}

/// Whether the operator lets tenants reach this host and port, wherever it is.
pub(super) fn is_listed(url: &Url, settings: &Settings) -> bool {
    let (host, port) = (url.host_str().unwrap_or_default(), url.port_or_known_default());
    let spellings = [canonical_registry(&host_of(url)), format!("{host}:{}", port.unwrap_or(0))];
    settings.tenant_registries.iter().any(|listed| spellings.contains(&canonical_registry(listed)))
}

/// The address that a URL gives in place of a name. No resolver sees it.
pub(super) fn literal(url: &Url) -> Option<IpAddr> {
    url.host_str()?.trim_matches(['[', ']']).parse().ok()
}

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The addresses of a name or of a literal. Fails with [`PrivateAddress`] if any is not public, or
/// is the machine's own.
pub(super) async fn look_up_public(host: &str) -> Result<Vec<SocketAddr>, Failure> {
    let found = cubelet_addresses::look_up(host).await?;
    match found.iter().all(|(_, scope)| *scope == Scope::Public) {
        true => Ok(found.into_iter().map(|(address, _)| (address, 0).into()).collect()),
        false => Err(PrivateAddress.into()),
    }
}

async fn look_up(host: &str) -> Result<Vec<SocketAddr>, Failure> {
    Ok(tokio::net::lookup_host((host.trim_matches(['[', ']']), 0)).await?.collect())
}

/// Checks the very addresses that a connection is made to, so a name gains nothing by changing.
pub(super) struct PublicResolver {
    /// The names of the operator's proxies, which may be anywhere.
    pub(super) proxies: Vec<String>,
}

impl Resolve for PublicResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let is_proxy = self.proxies.iter().any(|proxy| proxy == name.as_str());
        Box::pin(async move {
            let host = name.as_str();
            let found = if is_proxy { look_up(host).await } else { look_up_public(host).await };
            Ok(Box::new(found?.into_iter()) as Addrs)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_a_private_or_metadata_address_is_public() {
        let is_open = |host: &str| {
            let address = literal(&Url::parse(&format!("https://{host}/")).unwrap()).unwrap();
            Scope::of(address, &[]) == Scope::Public
        };
        let closed = "127.0.0.1 0x7f.1 2130706433 0.0.0.0 10.1.2.3 172.31.0.1 192.168.0.1 \
            169.254.169.254 100.100.100.200 168.63.129.16 192.0.0.192 255.255.255.255 [::] [::1] \
            [::ffff:127.0.0.1] [::10.0.0.1] [fe80::1] [fd00:ec2::254] [64:ff9b::a9fe:a9fe] \
            [64:ff9b:1::1] [2002:7f00:1::] [2001::1] [ff02::1]";
        closed.split(' ').for_each(|host| assert!(!is_open(host), "{host}"));
        let open = "203.0.113.1 172.32.0.1 [2001:db8::1] [::ffff:203.0.113.1] [64:ff9b::cb00:7101]";
        open.split(' ').for_each(|host| assert!(is_open(host), "{host}"));
    }

    #[test]
    fn a_listed_registry_opens_only_its_own_port() {
        let tenant_registries = ["A.test", "b.test:443", "c.test:5000"].map(String::from).into();
        let settings = Settings { tenant_registries, ..Settings::default() };
        let listed = |url: &str| is_listed(&Url::parse(url).unwrap(), &settings);
        assert!(["https://a.test", "https://b.test", "http://c.test:5000"].into_iter().all(listed));
        let others = ["https://a.test:22", "http://b.test", "https://c.test", "https://x.a.test"];
        assert!(!others.into_iter().any(listed));
    }
}
