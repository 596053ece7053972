//! Authenticates API keys, and signals when one is revoked.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
    sync::Arc,
};

use axum::http::{HeaderMap, StatusCode};
use cubelet_sandbox_core::{DEFAULT_NAMESPACE, Namespace, Result, Selector, Source, object::Kind};
use cubelet_service::{Caller, FullService};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{
    api_key::{KEY_LABEL, Key},
    crypto::{constant_time_eq, sha256},
    error::{ApiError, ApiResult},
    private_file,
};

/// The IDs of keys, by namespace.
type KeyIds = BTreeMap<Namespace, Vec<String>>;

/// A key that was valid when it was last looked up.
pub(crate) struct ValidKey {
    pub(crate) key: Key,
    pub(crate) revoked: CancellationToken,
}

impl ValidKey {
    /// The key, as the audit record names it.
    pub(crate) fn caller(&self) -> Caller {
        Caller::new(&self.key.id)
    }
}

/// The keys that a namespace had when tokens began to belong to keys. Any of them may have been
/// given the tokens of an older sandbox, so revoking one of them voids those tokens.
#[derive(Clone)]
pub(crate) struct SharedHolders {
    pub(crate) ids: Vec<String>,
    pub(crate) revoked: CancellationToken,
}

#[derive(Default)]
struct Cache {
    valid: HashMap<Namespace, Vec<Arc<ValidKey>>>,
    shared_holders: HashMap<Namespace, SharedHolders>,
}

pub(crate) struct KeyAuth {
    service: Arc<dyn FullService>,
    selector: Selector,
    /// The key in the server's options.
    given: Option<Key>,
    /// The key in the root's file.
    generated: Option<Key>,
    cache: Mutex<Cache>,
    /// Held from listing the keys until they are cached, so that an older list cannot bring a
    /// revoked key back.
    refreshing: tokio::sync::Mutex<()>,
}

impl KeyAuth {
    /// With no key given and none stored, makes one and writes it to `file`.
    pub(crate) async fn open(
        service: Arc<dyn FullService>,
        given: Option<&str>,
        file: &Path,
    ) -> Result<Self> {
        let of = |text: &str| (!text.is_empty()).then(|| Key::of(text, DEFAULT_NAMESPACE));
        let (selector, given) = (KEY_LABEL.parse()?, given.and_then(of));
        let (cache, refreshing) = Default::default();
        let mut keys = Self { service, selector, given, generated: None, cache, refreshing };
        if keys.list().await?.is_empty() {
            let (text, mut key) = Key::generate(DEFAULT_NAMESPACE)?;
            key.note = "made at first start".to_owned();
            // The file first: after a crash between the two, the next start makes another.
            private_file::write(file, format!("{text}\n").into()).await?;
            let secret = ("the first API key".to_owned(), key.secret());
            keys.service.apply_objects(vec![secret], false).await?;
            tracing::info!(file = %file.display(), "made an API key");
        }
        keys.generated = tokio::fs::read_to_string(file).await.ok().and_then(|it| of(it.trim()));
        keys.refresh().await.map(|()| keys)
    }

    async fn list(&self) -> Result<Vec<Key>> {
        let secrets = self.service.objects(Kind::Secret, &"".into(), &self.selector).await?;
        // Whoever can write a Secret in a cluster must not thereby get a key to its nodes.
        let own = secrets.iter().filter(|secret| secret.metadata.source != Source::K8s);
        Ok(own.filter_map(|secret| Key::read(&secret.metadata)).chain(self.given.clone()).collect())
    }

    pub(crate) async fn authenticate(&self, headers: &HeaderMap) -> ApiResult<Arc<ValidKey>> {
        let bearer = || headers.get("authorization")?.as_bytes().strip_prefix(b"Bearer ");
        let refused = |why| ApiError::new(StatusCode::UNAUTHORIZED, why);
        let invalid = || refused("the API key is not valid");
        let text = headers.get("x-api-key").map(|value| value.as_bytes()).or_else(bearer);
        let hash = sha256(text.ok_or_else(|| refused("send an API key in the header X-API-Key"))?);
        let mut keys = self.list().await?;
        keys.retain(|key| constant_time_eq(&key.hash, &hash));
        let key = keys.pop().ok_or_else(invalid)?;
        let look_up = || self.cached(&key.namespace).into_iter().find(|it| it.key == key);
        match look_up() {
            Some(valid) => Ok(valid),
            None => self.refresh().await.map(|()| look_up())?.ok_or_else(invalid),
        }
    }

    /// Whether a valid key is the one that the daemon was given, or the one that it made.
    pub(crate) fn is_operator(&self, key: &Key) -> bool {
        self.given.iter().chain(&self.generated).any(|own| own.hash == key.hash)
    }

    /// The keys of a namespace. One may have just been revoked: see [`Self::confirm`].
    pub(crate) fn cached(&self, namespace: &Namespace) -> Vec<Arc<ValidKey>> {
        self.cache.lock().valid.get(namespace).cloned().unwrap_or_default()
    }

    /// Whether a key is valid now, even if the watch has yet to report its revocation.
    pub(crate) async fn confirm(&self, valid: &ValidKey) -> bool {
        let is_checked = self.given.as_ref() == Some(&valid.key)
            || self.service.object(&valid.key.object_key()).await.is_ok()
            || self.refresh().await.is_ok();
        is_checked && !valid.revoked.is_cancelled()
    }

    /// Lists all keys again, and cancels the `revoked` of those that have gone.
    pub(crate) async fn refresh(&self) -> Result<()> {
        let _refreshing = self.refreshing.lock().await;
        let keys = self.list().await?;
        let mut cache = self.cache.lock();
        let before = std::mem::take(&mut cache.valid).into_values().flatten();
        let mut gone: HashMap<_, _> = before
            .map(|it| ((it.key.namespace.clone(), it.key.hash.clone()), it.revoked.clone()))
            .collect();
        let mut kept = HashMap::<_, CancellationToken>::new();
        for key in keys {
            // The given key can be stored as well.
            let revoked = (kept.entry((key.namespace.clone(), key.hash.clone())))
                .or_insert_with_key(|name| gone.remove(name).unwrap_or_default());
            let (namespace, revoked) = (key.namespace.clone(), revoked.clone());
            cache.valid.entry(namespace).or_default().push(Arc::new(ValidKey { key, revoked }));
        }
        gone.values().for_each(CancellationToken::cancel);
        for (namespace, holders) in &cache.shared_holders {
            let valid = cache.valid.get(namespace).map_or(&[][..], Vec::as_slice);
            if !holders.ids.iter().all(|id| valid.iter().any(|it| it.key.id == *id)) {
                holders.revoked.cancel();
            }
        }
        Ok(())
    }

    pub(crate) fn ids(&self) -> KeyIds {
        let ids = |keys: &[Arc<ValidKey>]| keys.iter().map(|it| it.key.id.clone()).collect();
        self.cache.lock().valid.iter().map(|(at, keys)| (at.clone(), ids(keys))).collect()
    }

    pub(crate) async fn set_shared_holders(&self, ids: KeyIds) -> Result<()> {
        let holders = |(at, ids)| (at, SharedHolders { ids, revoked: CancellationToken::new() });
        self.cache.lock().shared_holders = ids.into_iter().map(holders).collect();
        self.refresh().await
    }

    /// `None` once one of the holders has been revoked.
    pub(crate) fn shared_holders(&self, namespace: &Namespace) -> Option<SharedHolders> {
        let holders = self.cache.lock().shared_holders.get(namespace).cloned();
        holders.filter(|it| !it.revoked.is_cancelled())
    }
}
