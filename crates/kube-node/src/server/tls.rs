//! The node's certificate, and its callers'.

use std::{net::IpAddr, path::Path, sync::Arc};

use cubelet_sandbox_core::{Context, Error, Result};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        RootCertStore, ServerConfig,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::WebPkiClientVerifier,
    },
};

use super::access::Caller;
use crate::Settings;

const COMMON_NAME: [u64; 4] = [2, 5, 4, 3];
const ORGANIZATION: [u64; 4] = [2, 5, 4, 10];

fn read<T>(key: &str, path: &Path, parse: impl FnOnce(&[u8]) -> Option<T>) -> Result<T> {
    let found = std::fs::read(path).map_err(Error::from).and_then(|text| {
        let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&text);
        parse(text).ok_or_else(|| Error::invalid("it does not hold that in PEM"))
    });
    found.context(|| format!("kubernetes.{key}: {}", path.display()))
}

fn certificates(text: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text).collect();
    all.ok().filter(|all| !all.is_empty())
}

/// A caller needs no certificate, since it may have a token. One that it shows has to be valid.
pub(super) fn acceptor(
    name: &str,
    ip: IpAddr,
    settings: &Settings,
    cluster_authorities: &[Vec<u8>],
) -> Result<TlsAcceptor> {
    let (chain, key) = match (&settings.tls_cert_file, &settings.tls_key_file) {
        (Some(chain), Some(key)) => (
            read("tlsCertFile", chain, certificates)?,
            read("tlsKeyFile", key, |text| PrivateKeyDer::from_pem_slice(text).ok())?,
        ),
        _ => {
            let own = rcgen::generate_simple_self_signed([name.to_owned(), ip.to_string()]);
            let own = own.map_err(Error::internal).context(|| "cannot make a certificate")?;
            (
                vec![own.cert.der().clone()],
                PrivateKeyDer::Pkcs8(own.signing_key.serialize_der().into()),
            )
        }
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &settings.client_ca_file {
        Some(path) => read("clientCaFile", path, certificates)?,
        None => cluster_authorities.iter().cloned().map(CertificateDer::from).collect(),
    });
    #[expect(deprecated, reason = "the other provider needs more than a C compiler to build")]
    let provider = Arc::new(ring::default_provider());
    let verifier = match roots.is_empty() {
        true => WebPkiClientVerifier::no_client_auth(),
        false => WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
            .allow_unauthenticated()
            .build()
            .map_err(Error::invalid)?,
    };
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|config| config.with_client_cert_verifier(verifier).with_single_cert(chain, key));
    let config = config.map_err(Error::invalid).context(|| "kubernetes.tlsKeyFile")?;
    Ok(Arc::new(config).into())
}

/// Whom a verified certificate names: a user by its common name, and groups by its organizations.
pub(super) fn subject(certificate: &CertificateDer<'_>) -> Option<Caller> {
    let certificate = webpki::EndEntityCert::try_from(certificate).ok()?;
    let name = yasna::construct_der(|der| {
        der.write_sequence(|name| name.next().write_der(certificate.subject()));
    });
    let parts = yasna::parse_ber(&name, |name| {
        name.collect_sequence_of(|part| {
            part.collect_set_of(|pair| {
                pair.read_sequence(|it| Ok((it.next().read_oid()?, it.next().read_tagged_der()?)))
            })
        })
    });
    let mut caller =
        Caller { groups: vec!["system:authenticated".to_owned()], ..Caller::default() };
    for (kind, value) in parts.ok()?.into_iter().flatten() {
        let text = || String::from_utf8(value.value().to_vec()).ok();
        if kind.components()[..] == COMMON_NAME {
            caller.username = text()?;
        } else if kind.components()[..] == ORGANIZATION {
            caller.groups.push(text()?);
        }
    }
    (!caller.username.is_empty()).then_some(caller)
}
