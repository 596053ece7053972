//! Posts to a tenant's URL, at an address that the tenant may reach. It follows no redirect.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use axum::http::{Request, StatusCode, Uri, header};
use cubelet_addresses::Scope;
use cubelet_sandbox_core::{
    Context, Error, ErrorKind, Result,
    spec::{Destination, Target},
};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::OnceCell,
    time::timeout,
};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        ClientConfig, RootCertStore,
        pki_types::{CertificateDer, ServerName, pem::PemObject},
    },
};

use crate::sandbox_table::SandboxTable;

const MAX_URL_BYTES: usize = 2048;
const POST_TIMEOUT: Duration = Duration::from_secs(15);
/// For each address, and for the lookup that a webhook's create waits for.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A webhook's URL.
#[derive(Debug)]
pub(crate) struct Endpoint {
    uri: Uri,
    is_tls: bool,
    /// In lower case, and without brackets.
    host: String,
    port: u16,
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let uri: Uri = text.parse().ok().filter(|_| text.len() <= MAX_URL_BYTES)?;
            let is_tls =
                ["http", "https"].iter().position(|it| Some(*it) == uri.scheme_str())? == 1;
            let port = match uri.authority()?.as_str().strip_prefix(uri.host()?)? {
                "" if is_tls => 443,
                "" => 80,
                port => port.strip_prefix(':')?.parse().ok().filter(|port| *port != 0)?,
            };
            let host = uri.host()?.trim_matches(['[', ']']).to_ascii_lowercase();
            ServerName::try_from(host.as_str()).ok()?;
            Some(Self { uri, is_tls, host, port })
        };
        parse().ok_or_else(|| {
            Error::invalid("write an http or https URL of at most 2,048 bytes, with no user name")
        })
    }
}

/// What the operator lets webhooks reach, and the CAs to trust.
pub(crate) struct Dialer {
    allow: Vec<Destination>,
    extra_cas: Vec<PathBuf>,
    /// Made at the first use, since reading the trust store takes time.
    tls: OnceCell<TlsConnector>,
}

impl Dialer {
    pub(crate) fn new(allow: Vec<Destination>, extra_cas: Vec<PathBuf>) -> Self {
        Self { allow, extra_cas, tls: OnceCell::new() }
    }

    /// As for a sandbox, a name or a wide range opens private networks and nothing else.
    fn allows(&self, endpoint: &Endpoint, address: IpAddr, scope: Scope) -> bool {
        let name = endpoint.host.trim_end_matches('.');
        let opens = |rule: &Destination| match (&rule.target, address.to_canonical()) {
            _ if rule.port.is_some_and(|port| port != endpoint.port) => false,
            (Target::Range(range), IpAddr::V4(address)) => {
                range.contains(&address) && (scope == Scope::Private || range.prefix_len() == 32)
            }
            (Target::Name(own), _) => {
                let is_below = own.strip_prefix('*').is_some_and(|parent| name.ends_with(parent));
                scope == Scope::Private && (is_below || name == own)
            }
            _ => false,
        };
        scope == Scope::Public || self.allow.iter().any(opens)
    }

    async fn tls(&self) -> Result<&TlsConnector> {
        let extra_cas = self.extra_cas.clone();
        let build = move || {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            let extras = extra_cas.iter().flat_map(CertificateDer::pem_file_iter).flatten();
            roots.add_parsable_certificates(extras.flatten());
            #[allow(
                deprecated,
                reason = "ring lacks post-quantum key exchange, but needs no cmake"
            )]
            let provider = tokio_rustls::rustls::crypto::ring::default_provider();
            let builder = ClientConfig::builder_with_provider(Arc::new(provider));
            let builder = builder.with_safe_default_protocol_versions().map_err(Error::internal)?;
            Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()).into())
        };
        let built = async || tokio::task::spawn_blocking(build).await.map_err(Error::internal)?;
        self.tls.get_or_try_init(built).await
    }

    /// Refuses an endpoint that is closed now. One that does not resolve yet may do so later.
    pub(crate) async fn check(&self, endpoint: &Endpoint, sandboxes: &SandboxTable) -> Result<()> {
        match timeout(CONNECT_TIMEOUT, self.open_addresses(endpoint, sandboxes)).await {
            Ok(Err(error)) if error.kind() == ErrorKind::PermissionDenied => Err(error),
            _ => Ok(()),
        }
    }

    /// The addresses of an endpoint that may be dialled. There is at least one.
    async fn open_addresses(
        &self,
        endpoint: &Endpoint,
        sandboxes: &SandboxTable,
    ) -> Result<Vec<SocketAddr>> {
        let Endpoint { host, port, .. } = endpoint;
        let found = cubelet_addresses::look_up(host).await;
        let found = found.context(|| format!("cannot resolve {host}"))?;
        let open = found.into_iter().filter(|&(address, scope)| {
            let is_sandbox = sandboxes.is_sandbox(address.to_canonical());
            let scope = if is_sandbox { Scope::Restricted } else { scope };
            self.allows(endpoint, address, scope)
        });
        let open = Vec::from_iter(open.map(|(address, _)| SocketAddr::new(address, *port)));
        let why = format_args!(
            "{host} is on this machine, in a sandbox or on a private network: a webhook can go \
             there only if the node's network.allow opens it"
        );
        Some(open)
            .filter(|it| !it.is_empty())
            .ok_or_else(|| Error::new(ErrorKind::PermissionDenied, why))
    }

    /// Posts JSON. Any answer but 2xx is an error.
    pub(crate) async fn post(
        &self,
        endpoint: &Endpoint,
        sandboxes: &SandboxTable,
        headers: &[(&str, String)],
        body: String,
    ) -> Result<()> {
        let Endpoint { uri, is_tls, host, .. } = endpoint;
        let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        let request = Request::post(format!("{}{query}", uri.path()))
            .header(header::HOST, uri.authority().map_or("", |it| it.as_str()))
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::USER_AGENT, concat!("cubelet/", env!("CARGO_PKG_VERSION")));
        let request = headers.iter().fold(request, |all, (name, value)| all.header(*name, value));
        let request = request.body(body).map_err(Error::internal)?;
        let exchange = async {
            let stream = connect(&self.open_addresses(endpoint, sandboxes).await?).await?;
            if !is_tls {
                return send(stream, request).await;
            }
            let name = ServerName::try_from(host.clone()).map_err(Error::invalid)?;
            send(self.tls().await?.connect(name, stream).await?, request).await
        };
        match timeout(POST_TIMEOUT, exchange).await.map_err(|_| late())?? {
            status if status.is_success() => Ok(()),
            status => Err(Error::new(ErrorKind::Unavailable, format_args!("it answered {status}"))),
        }
    }
}

fn late() -> Error {
    Error::new(ErrorKind::DeadlineExceeded, "it did not answer in time")
}

async fn connect(addresses: &[SocketAddr]) -> Result<TcpStream> {
    let mut failure = late();
    for address in addresses {
        match timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await {
            Ok(Ok(stream)) => return Ok(stream),
            Ok(Err(error)) => failure = error.into(),
            Err(_) => failure = late(),
        }
    }
    Err(failure.context("cannot connect"))
}

/// Reads no more of the answer than its head.
async fn send(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<String>,
) -> Result<StatusCode> {
    let broken = |error| Error::new(ErrorKind::Unavailable, error);
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(broken)?;
    let _connection = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(connection));
    Ok(sender.send_request(request).await.map_err(broken)?.status())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rule_for_one_address_opens_the_host_or_metadata() {
        let own = ["10.0.0.1".parse().unwrap()];
        let is_open = |rule: &str, address: &str| {
            let dialer = Dialer::new(rule.parse().into_iter().collect(), Vec::new());
            let (endpoint, address) =
                ("https://a.b.test/x".parse().unwrap(), address.parse().unwrap());
            dialer.allows(&endpoint, address, Scope::of(address, &own))
        };
        let restricted = "10.0.0.1 127.0.0.1 0.0.0.0 169.254.169.254 100.100.100.200 ::1 \
            ::ffff:10.0.0.1 fd00:ec2::254 64:ff9b::a9fe:a9fe";
        for rule in ["", "0.0.0.0/0", "10.0.0.0/8", "a.b.test", "*.test"] {
            restricted.split(' ').for_each(|it| assert!(!is_open(rule, it), "{rule} opens {it}"));
            assert_eq!(is_open(rule, "10.0.0.2"), !rule.is_empty(), "{rule}");
            assert!(is_open(rule, "203.0.113.1"));
        }
        assert!(is_open("10.0.0.1", "10.0.0.1") && is_open("10.0.0.1:443", "10.0.0.1"));
        for rule in ["10.0.0.2:80", "a.b.test:80", "*.a.b.test", "b.test", "10.0.0.3"] {
            assert!(!is_open(rule, "10.0.0.2"), "{rule}");
        }
    }

    #[test]
    fn fuzzed_urls_name_the_host_that_they_show() {
        for bad in
            ["ftp://a.test", "a.test", "http://a.test@b.test", "http://a.test:99999", "http://"]
        {
            assert!(bad.parse::<Endpoint>().is_err(), "{bad}");
        }
        cubelet_fuzz::fuzz_text(&["https://A.test/x?y=1", "http://[::1]:8080"], |text| {
            let Ok(Endpoint { host, port, .. }) = text.parse() else { return false };
            assert!(port != 0 && !host.contains(['@', '/']));
            assert!(text.to_ascii_lowercase().contains(&host));
            true
        });
    }
}
