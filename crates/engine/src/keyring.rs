//! The root's own signing key, and the keys of the other roots that it trusts.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use cubelet_artifact::{PublicKey, SigningKey};
use cubelet_sandbox_core::{Context, Result};
use cubelet_tree::read_or_create;
use parking_lot::Mutex;

use crate::blocking;

pub(crate) struct Keyring {
    file: Arc<Mutex<PathBuf>>,
    trusted: Vec<PublicKey>,
}

impl Keyring {
    pub(crate) fn new(root: &Path, trusted: &[String]) -> Result<Self> {
        let trusted = trusted.iter().map(|key| key.parse()).collect::<Result<_>>();
        let file = Arc::new(Mutex::new(root.join("signing-key")));
        Ok(Self { file, trusted: trusted.context(|| "trustedKeys")? })
    }

    /// The root's key, which is made at its first use.
    pub(crate) async fn own(&self) -> Result<SigningKey> {
        let file = self.file.clone();
        blocking(move || {
            let file = file.lock();
            read_or_create(&file, SigningKey::generate)
                .and_then(|it| SigningKey::from_pkcs8(&it))
                .context(|| format!("cannot load {}", file.display()))
        })
        .await
    }

    pub(crate) async fn trusts(&self, key: &PublicKey) -> Result<bool> {
        Ok(self.trusted.contains(key) || self.own().await?.public() == *key)
    }
}
