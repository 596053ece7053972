//! Encrypts the Secrets that have values, for the store.

use std::{
    fs,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use base64::prelude::*;
use cubelet_sandbox_core::{
    Context, Error, Result,
    object::{Body, Object},
};
use cubelet_tree::read_or_create;
use parking_lot::Mutex;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use crate::blocking;

const KEY_BYTES: usize = 32;

/// The key, which is made when the first Secret needs it.
#[derive(Default)]
pub(super) struct Sealer {
    path: PathBuf,
    key: OnceLock<LessSafeKey>,
    making: Mutex<()>,
}

pub(super) fn needs_sealing(object: &Object) -> bool {
    matches!(&object.body, Body::Secret(values) if !values.data.is_empty())
}

impl Sealer {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }

    pub(super) fn key(&self, may_make: bool) -> Result<&LessSafeKey> {
        let _turn = self.making.lock();
        if let Some(key) = self.key.get() {
            return Ok(key);
        }
        let bytes = match may_make {
            true => read_or_create(&self.path, || {
                let mut bytes = vec![0; KEY_BYTES];
                getrandom::fill(&mut bytes).map_err(Error::internal).map(|()| bytes)
            })?,
            false => fs::read(&self.path)
                .context(|| format!("cannot read the Secrets' key {}", self.path.display()))?,
        };
        let key = UnboundKey::new(&AES_256_GCM, &bytes).map_err(|_| self.wrong_key())?;
        Ok(self.key.get_or_init(|| LessSafeKey::new(key)))
    }

    fn wrong_key(&self) -> Error {
        let path = self.path.display();
        Error::precondition(format_args!(
            "{path} is not the key of the stored Secrets; put that back"
        ))
    }

    pub(super) async fn make_key(self: &Arc<Self>) -> Result<()> {
        let own = self.clone();
        if self.key.get().is_some() {
            Ok(())
        } else {
            blocking(move || own.key(true).map(drop)).await
        }
    }

    /// Panics unless the key was made or read.
    pub(super) fn seal(&self, object: &Object) -> String {
        let key = self.key.get().expect("the key comes before the first Secret");
        let (mut nonce, mut data) =
            ([0; NONCE_LEN], serde_json::to_vec(object).expect("it is plain data"));
        getrandom::fill(&mut nonce).expect("the kernel has random numbers");
        let sealed = key.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::empty(),
            &mut data,
        );
        sealed.expect("a Secret is far below the limit of the cipher");
        BASE64_STANDARD.encode([&nonce[..], &data].concat())
    }

    pub(super) fn open(&self, sealed: &str) -> Result<Object> {
        let key = self.key(false)?;
        let open = || {
            let mut bytes = BASE64_STANDARD.decode(sealed).ok()?;
            let (nonce, data) = bytes.split_first_chunk_mut()?;
            serde_json::from_slice(
                key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), data).ok()?,
            )
            .ok()
        };
        open().ok_or_else(|| self.wrong_key())
    }
}
