//! The proxy's certificate authority, which only sandboxes trust.

use std::{collections::HashMap, path::Path, sync::Arc};

use cubelet_sandbox_core::{Error, Result};
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use tokio_rustls::rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, pem::PemObject},
};

use crate::{key_file, tls};

const MAX_CACHED: usize = 1024;

pub(crate) struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: CertificateDer<'static>,
    /// By host name, and whether HTTP/2 is spoken.
    servers: Mutex<HashMap<(String, bool), Arc<ServerConfig>>>,
}

fn named(name: &str, usage: KeyUsagePurpose, is_ca: IsCa) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    (params.key_usages, params.is_ca) = (vec![usage], is_ca);
    params
}

impl Authority {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let params = named("Cubelet egress proxy", KeyUsagePurpose::KeyCertSign, is_ca);
        let certify = |key: &KeyPair| Ok(params.self_signed(key).map_err(Error::internal)?.pem());
        let (key, text) = key_file::open(path, certify)?;
        let certificate = CertificateDer::from_pem_slice(text.as_bytes());
        let certificate = certificate.map_err(|error| key_file::damaged(path, error))?;
        Ok(Self { issuer: Issuer::new(params, key), certificate, servers: Mutex::default() })
    }

    pub(crate) fn certificate(&self) -> &CertificateDer<'static> {
        &self.certificate
    }

    /// The settings of a TLS server that passes for the host of this name.
    pub(crate) fn server(&self, name: &str, is_http2: bool) -> Result<Arc<ServerConfig>> {
        let id = (name.to_owned(), is_http2);
        if let Some(known) = self.servers.lock().get(&id) {
            return Ok(known.clone());
        }
        let issue = || {
            let mut params =
                named("Cubelet", KeyUsagePurpose::DigitalSignature, IsCa::ExplicitNoCa);
            params.subject_alt_names = CertificateParams::new([name.to_owned()])?.subject_alt_names;
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            params.use_authority_key_identifier_extension = true;
            let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
            Ok::<_, rcgen::Error>((params.signed_by(&key, &self.issuer)?, key))
        };
        let (certificate, key) = issue().map_err(Error::internal)?;
        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        let builder = ServerConfig::builder_with_provider(tls::provider());
        let builder = builder.with_safe_default_protocol_versions().map_err(Error::internal)?;
        let config =
            builder.with_no_client_auth().with_single_cert(vec![certificate.into()], key.into());
        let mut config = config.map_err(Error::internal)?;
        config.alpn_protocols = vec![if is_http2 { tls::HTTP2 } else { tls::HTTP1 }.into()];
        let mut servers = self.servers.lock();
        if servers.len() >= MAX_CACHED {
            servers.clear();
        }
        Ok(servers.entry(id).or_insert(Arc::new(config)).clone())
    }
}
