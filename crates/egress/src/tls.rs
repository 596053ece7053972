//! TLS towards servers, whose certificates are always verified.

use std::sync::{Arc, LazyLock};

use cubelet_sandbox_core::{Error, ErrorKind, Result};
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        ClientConfig, RootCertStore,
        client::Resumption,
        crypto::{CryptoProvider, ring},
        pki_types::{CertificateDer, ServerName},
    },
};

use crate::Stream;

pub(crate) const HTTP1: &[u8] = b"http/1.1";
pub(crate) const HTTP2: &[u8] = b"h2";

pub(crate) fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but needs no cmake")]
    static PROVIDER: LazyLock<Arc<CryptoProvider>> =
        LazyLock::new(|| ring::default_provider().into());
    PROVIDER.clone()
}

pub(crate) fn root_store(roots: Vec<CertificateDer<'static>>) -> RootCertStore {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots);
    store
}

pub(crate) fn client(roots: Vec<CertificateDer<'static>>) -> Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(provider());
    let builder = builder.with_safe_default_protocol_versions().map_err(Error::internal)?;
    let mut config = builder.with_root_certificates(root_store(roots)).with_no_client_auth();
    // A session would link one tenant's connection to another's.
    config.resumption = Resumption::disabled();
    Ok(config)
}

pub(crate) async fn connect<S: Stream>(
    config: Arc<ClientConfig>,
    name: &str,
    stream: S,
) -> Result<TlsStream<S>> {
    let server = ServerName::try_from(name.to_owned()).map_err(Error::invalid)?;
    TlsConnector::from(config).connect(server, stream).await.map_err(|error| {
        Error::new(ErrorKind::Unavailable, format_args!("TLS with {name} failed: {error}"))
    })
}
