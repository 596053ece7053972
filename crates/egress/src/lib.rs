//! The egress proxy. It takes the connections that a rule about a host name concerns, learns the
//! name from TLS or HTTP, and passes on those that are allowed. For a host with a header rule or a
//! secret, it decrypts them.

#![forbid(unsafe_code)]

mod authority;
mod connection;
mod dial;
mod encrypted_hello;
mod greeting;
mod http;
mod identity;
mod key_file;
mod redact;
mod relay;
mod response;
mod rewrite;
mod tls;
mod trust;

use std::{
    net::SocketAddrV4,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use cubelet_sandbox_core::{
    Error, Result, Sandbox,
    adapter::{Observation, Route},
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::rustls::{ClientConfig, pki_types::CertificateDer};

pub use self::trust::TrustFiles;
use self::{
    authority::Authority, connection::Connection, encrypted_hello::Probes, identity::Issuer,
};

/// The sandbox that a connection comes from.
pub trait Caller: Send + Sync + 'static {
    /// The sandbox as it is now.
    fn sandbox(&self) -> Arc<Sandbox>;

    /// The current value of a secret of its namespace.
    fn secret(&self, name: &str) -> Option<Vec<u8>>;

    /// Records what it did.
    fn observe(&self, observation: Observation);
}

/// A connection's stream.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

/// The proxy of one node. It makes its keys and files when they are first needed.
pub struct Proxy {
    dir: PathBuf,
    ca_bundle: Option<PathBuf>,
    issuer_name: String,
    authority: OnceLock<Arc<Authority>>,
    issuer: OnceLock<Arc<Issuer>>,
    roots: OnceLock<Arc<Vec<CertificateDer<'static>>>>,
    tls: OnceLock<Arc<ClientConfig>>,
    trust: OnceLock<Arc<TrustFiles>>,
    /// Held while any of those is made.
    making: Arc<tokio::sync::Mutex<()>>,
    probes: Probes,
}

impl Proxy {
    /// `dir` is the proxy's own directory. `ca_bundle` has the CAs of the servers that it trusts, in
    /// place of the machine's. `issuer` is the `iss` of identity tokens.
    pub fn new(dir: PathBuf, ca_bundle: Option<PathBuf>, issuer: String) -> Self {
        let (authority, roots, tls, trust, making, probes) = Default::default();
        Self {
            dir,
            ca_bundle,
            issuer_name: issuer,
            authority,
            issuer: OnceLock::new(),
            roots,
            tls,
            trust,
            making,
            probes,
        }
    }

    /// Serves a connection until it ends, or the rules no longer allow it.
    pub async fn serve(
        self: Arc<Self>,
        stream: impl Stream,
        destination: SocketAddrV4,
        route: Arc<dyn Route>,
        caller: Arc<dyn Caller>,
    ) {
        let connection = Connection::new(self, destination, route, caller);
        connection.serve(stream).await;
    }

    /// The files that make programs trust the proxy, and the CAs that it trusts.
    pub async fn trust_files(&self) -> Result<Arc<TrustFiles>> {
        let (dir, roots, own) = (self.dir.clone(), self.roots().await?, self.authority().await?);
        let all = roots.iter().chain([own.certificate()]).cloned();
        let all = Vec::from_iter(all);
        self.once(&self.trust, move || TrustFiles::write(&dir, &all)).await
    }

    /// The issuer of identity tokens, and its JSON Web Key Set.
    pub async fn key_set(&self) -> Result<(String, serde_json::Value)> {
        Ok((self.issuer_name.clone(), self.issuer().await?.key_set()))
    }

    async fn authority(&self) -> Result<Arc<Authority>> {
        let path = self.dir.join("ca.pem");
        self.once(&self.authority, move || Authority::open(&path)).await
    }

    async fn issuer(&self) -> Result<Arc<Issuer>> {
        let (path, name) = (self.dir.join("identity.pem"), self.issuer_name.clone());
        self.once(&self.issuer, move || Issuer::open(&path, name)).await
    }

    async fn roots(&self) -> Result<Arc<Vec<CertificateDer<'static>>>> {
        let bundle = self.ca_bundle.clone();
        self.once(&self.roots, move || trust::roots(bundle.as_deref())).await
    }

    async fn tls(&self) -> Result<Arc<ClientConfig>> {
        let roots = self.roots().await?;
        self.once(&self.tls, move || tls::client(roots.to_vec())).await
    }

    async fn once<T: Send + Sync + 'static>(
        &self,
        cell: &OnceLock<Arc<T>>,
        make: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Arc<T>> {
        if let Some(made) = cell.get() {
            return Ok(made.clone());
        }
        // The lock goes with the work, which goes on if the caller is cancelled.
        let turn = self.making.clone().lock_owned().await;
        if let Some(made) = cell.get() {
            return Ok(made.clone());
        }
        let (made, _turn) =
            tokio::task::spawn_blocking(move || (make(), turn)).await.map_err(Error::internal)?;
        let made = Arc::new(made?);
        Ok(cell.get_or_init(|| made).clone())
    }
}

impl std::fmt::Debug for Proxy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Proxy").field("dir", &self.dir).finish_non_exhaustive()
    }
}
