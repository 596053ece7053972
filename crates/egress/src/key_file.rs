//! A private key, made at its first use.

use std::{fs::DirBuilder, os::unix::fs::DirBuilderExt, path::Path};

use cubelet_sandbox_core::{Context, Error, Result};
use cubelet_tree::read_or_create;
use rcgen::KeyPair;

/// Reads a key, and the PEM text that it is in. `describe` gives the rest of that text for a new key.
pub(crate) fn open(
    path: &Path,
    describe: impl FnOnce(&KeyPair) -> Result<String>,
) -> Result<(KeyPair, String)> {
    let bytes = read_or_create(path, || {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(Error::internal)?;
        path.parent().map(make_dir).transpose()?;
        Ok((key.serialize_pem() + &describe(&key)?).into())
    })?;
    let text = String::from_utf8(bytes).map_err(|error| damaged(path, error))?;
    Ok((KeyPair::from_pem(&text).map_err(|error| damaged(path, error))?, text))
}

pub(crate) fn make_dir(dir: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    made.context(|| format!("cannot make {}", dir.display()))
}

pub(crate) fn damaged(path: &Path, why: impl std::fmt::Display) -> Error {
    let path = path.display();
    Error::precondition(format_args!("{path} is damaged ({why}); remove it to get a new key"))
}
