//! Finds out whether a server can read an encrypted TLS hello.
//!
//! Behind an allowed name, such a hello can ask for any other site of that server. Browsers send a
//! dummy with every hello, which looks the same. So only the server can tell whether it matters: one
//! that knows the extension answers a hello that it cannot decrypt with its current keys.

use std::{
    collections::HashMap,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use cubelet_sandbox_core::{Error, Result};
use parking_lot::Mutex;
use tokio_rustls::{
    TlsConnector,
    rustls::{
        self, AlertDescription, ClientConfig, PeerIncompatible,
        client::EchConfig,
        crypto::hpke::{
            EncapsulatedSecret, Hpke, HpkeOpener, HpkePrivateKey, HpkePublicKey, HpkeSealer,
            HpkeSuite,
        },
        internal::msgs::{
            enums::{HpkeAead, HpkeKdf, HpkeKem},
            handshake::HpkeSymmetricCipherSuite,
        },
        pki_types::{CertificateDer, ServerName},
    },
};

use crate::{Stream, tls};

const LIFETIME: Duration = Duration::from_secs(600);
const MAX_CACHED: usize = 4096;
const KEY_BYTES: usize = 32;
const TAG_BYTES: usize = 16;

/// The servers that have lately shown whether they read encrypted hellos.
#[derive(Default)]
pub(crate) struct Probes(Mutex<HashMap<(String, Ipv4Addr), (Instant, bool)>>);

impl Probes {
    pub(crate) fn get(&self, name: &str, address: Ipv4Addr) -> Option<bool> {
        let found = self.0.lock().get(&(name.to_owned(), address)).copied();
        found.filter(|(at, _)| at.elapsed() < LIFETIME).map(|(_, reads)| reads)
    }

    pub(crate) fn insert(&self, name: &str, address: Ipv4Addr, reads: bool) {
        let mut all = self.0.lock();
        if all.len() >= MAX_CACHED {
            all.clear();
        }
        all.insert((name.to_owned(), address), (Instant::now(), reads));
    }
}

/// Whether the server at the other end may read an encrypted hello. In doubt, it may.
pub(crate) async fn may_be_read(config: ClientConfig, name: &str, stream: impl Stream) -> bool {
    let Ok(server) = ServerName::try_from(name.to_owned()) else { return true };
    let Err(error) = TlsConnector::from(std::sync::Arc::new(config)).connect(server, stream).await
    else {
        return true;
    };
    !matches!(
        error.get_ref().and_then(|inner| inner.downcast_ref()),
        // The extension needs TLS 1.3.
        Some(
            rustls::Error::AlertReceived(AlertDescription::ProtocolVersion)
                | rustls::Error::PeerIncompatible(
                    PeerIncompatible::ServerRejectedEncryptedClientHello(None)
                )
        )
    )
}

/// A client whose hello, for this name, has an encrypted part that nobody can read.
pub(crate) fn probe_config(
    name: &str,
    roots: Vec<CertificateDer<'static>>,
) -> Result<ClientConfig> {
    let field = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes(), bytes].concat();
    let (id_and_kem, suites) = ([0, 0, 0x20], [0, 1, 0, 1]);
    let lengths = [0, name.len() as u8];
    let contents: [&[u8]; _] = [
        &id_and_kem,
        &field(&[9; KEY_BYTES]),
        &field(&suites),
        &lengths,
        name.as_bytes(),
        &field(&[]),
    ];
    let list = field(&[&[0xfe, 0x0d], &field(&contents.concat())[..]].concat());
    let ech = EchConfig::new(list.into(), &[&Unreadable]).map_err(Error::internal)?;
    let builder = ClientConfig::builder_with_provider(tls::provider()).with_ech(ech.into());
    let builder = builder.map_err(Error::internal)?.with_root_certificates(tls::root_store(roots));
    Ok(builder.with_no_client_auth())
}

/// Stands in for the encryption, and writes filler of the right length.
#[derive(Debug)]
struct Unreadable;

type Outcome<T> = std::result::Result<T, rustls::Error>;

fn unused<T>() -> Outcome<T> {
    Err(rustls::Error::EncryptError)
}

impl HpkeSealer for Unreadable {
    fn seal(&mut self, _: &[u8], plaintext: &[u8]) -> Outcome<Vec<u8>> {
        Ok(vec![1; plaintext.len() + TAG_BYTES])
    }
}

impl Hpke for Unreadable {
    fn setup_sealer(
        &self,
        _: &[u8],
        key: &HpkePublicKey,
    ) -> Outcome<(EncapsulatedSecret, Box<dyn HpkeSealer>)> {
        Ok((EncapsulatedSecret(key.0.clone()), Box::new(Self)))
    }

    fn suite(&self) -> HpkeSuite {
        let sym = HpkeSymmetricCipherSuite {
            kdf_id: HpkeKdf::HKDF_SHA256,
            aead_id: HpkeAead::AES_128_GCM,
        };
        HpkeSuite { kem: HpkeKem::DHKEM_X25519_HKDF_SHA256, sym }
    }

    fn seal(
        &self,
        _: &[u8],
        _: &[u8],
        _: &[u8],
        _: &HpkePublicKey,
    ) -> Outcome<(EncapsulatedSecret, Vec<u8>)> {
        unused()
    }

    fn open(
        &self,
        _: &EncapsulatedSecret,
        _: &[u8],
        _: &[u8],
        _: &[u8],
        _: &HpkePrivateKey,
    ) -> Outcome<Vec<u8>> {
        unused()
    }

    fn setup_opener(
        &self,
        _: &EncapsulatedSecret,
        _: &[u8],
        _: &HpkePrivateKey,
    ) -> Outcome<Box<dyn HpkeOpener>> {
        unused()
    }

    fn generate_key_pair(&self) -> Outcome<(HpkePublicKey, HpkePrivateKey)> {
        unused()
    }
}
