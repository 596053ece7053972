//! The files from which programs in a sandbox learn which CAs to trust.

use std::{
    fs,
    path::{Path, PathBuf},
};

use base64::prelude::*;
use cubelet_sandbox_core::{Context, Result};
use cubelet_tree::{Durability, write_atomic};
use ring::digest;
use serde_json::json;
use tokio_rustls::rustls::pki_types::{CertificateDer, pem::PemObject};

use crate::key_file::make_dir;

/// The same CAs in three formats.
#[derive(Debug)]
#[non_exhaustive]
pub struct TrustFiles {
    /// All of them, in PEM.
    pub bundle: PathBuf,
    /// All of them, as a Java key store.
    pub java_store: PathBuf,
    /// Those that the machine's own store lacks, as a policy for Chromium.
    pub browser_policy: PathBuf,
}

/// The CAs of a bundle, or else the machine's.
pub(crate) fn roots(bundle: Option<&Path>) -> Result<Vec<CertificateDer<'static>>> {
    let Some(path) = bundle else { return Ok(rustls_native_certs::load_native_certs().certs) };
    let pem = fs::read(path).context(|| format!("cannot read {}", path.display()))?;
    Ok(CertificateDer::pem_slice_iter(&pem).flatten().collect())
}

impl TrustFiles {
    pub(crate) fn write(dir: &Path, all: &[CertificateDer<'static>]) -> Result<Self> {
        let machines = roots(None)?;
        let added = all.iter().filter(|it| !machines.contains(it));
        let policy =
            json!({"CACertificates": Vec::from_iter(added.map(|it| BASE64_STANDARD.encode(it)))});
        make_dir(dir)?;
        let save = |name, content: &[u8]| -> Result<_> {
            let path = dir.join(name);
            // An unchanged file is not written, since the disk may be full.
            if !fs::read(&path).is_ok_and(|old| old == content) {
                write_atomic(&path, content, 0o644, Durability::PowerCut)?;
            }
            Ok(path)
        };
        Ok(Self {
            bundle: save("ca-bundle.crt", all.iter().map(pem).collect::<String>().as_bytes())?,
            java_store: save("cacerts", &java_store(all))?,
            browser_policy: save("policy.json", policy.to_string().as_bytes())?,
        })
    }
}

fn pem(certificate: &CertificateDer<'_>) -> String {
    let lines = Vec::from_iter(certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line)));
    format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
}

/// A key store in the format JKS, version 2, with Java's usual password.
fn java_store(certificates: &[CertificateDer<'_>]) -> Vec<u8> {
    const TRUSTED_CERTIFICATE: u32 = 2;
    let number = |value: usize| (value as u32).to_be_bytes();
    let text = |text: &str| [&number(text.len())[2..], text.as_bytes()].concat();
    let mut store = [0xfeed_feed_u32.to_be_bytes(), number(2), number(certificates.len())].concat();
    for (index, certificate) in certificates.iter().enumerate() {
        let (alias, date) = (text(&format!("ca-{index}")), [0; 8]);
        let (kind, length) = (text("X.509"), number(certificate.len()));
        let entry: [&[u8]; _] =
            [&TRUSTED_CERTIFICATE.to_be_bytes(), &alias, &date, &kind, &length, certificate];
        store.extend(entry.concat());
    }
    let password = Vec::from_iter("changeit".encode_utf16().flat_map(u16::to_be_bytes));
    let signed = [&password[..], b"Mighty Aphrodite", &store].concat();
    store.extend(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, &signed).as_ref());
    store
}
