//! Who may use a sandbox: the holders of its tokens, for as long as their API key is valid.

use std::{net::IpAddr, path::Path, sync::Arc};

use axum::http::HeaderMap;
use cubelet_sandbox_core::{Context, Error, Result};
use cubelet_service::Caller;
use tokio_util::sync::CancellationToken;

use crate::{
    api_key::Key, app::App, attributes::Creator, key_auth::ValidKey, private_file,
    sandbox_table::SandboxEntry, tokens::Tokens,
};

const MAX_CLIENTS: usize = 64;

/// Proof that a token is valid.
pub(crate) struct Grant {
    /// Cancelled when the key that was given the token is revoked.
    pub(crate) revoked: CancellationToken,
    /// That key, if it is known.
    pub(crate) caller: Caller,
}

/// Whom a token was given to.
enum Holder {
    Key(Arc<ValidKey>),
    /// All keys of the namespace, for a sandbox of an older release.
    Shared,
}

impl App {
    /// Binds the tokens of an older release's sandboxes to the keys that may have been given them:
    /// the keys that exist at the first start that finds such a sandbox.
    pub(crate) async fn adopt_shared_tokens(&self, file: &Path) -> Result<()> {
        if self.sandboxes.cached(|entry| entry.attributes.creator.is_none()).is_empty() {
            return Ok(());
        }
        let ids = self.keys.ids();
        let current = move || serde_json::to_vec(&ids).map_err(Error::internal);
        let json = private_file::read_or_create(file, current).await?;
        let ids = serde_json::from_slice(&json).map_err(Error::internal);
        self.keys
            .set_shared_holders(ids.context(|| format!("cannot read {}", file.display()))?)
            .await
    }

    /// The tokens that a key is given for a sandbox.
    pub(crate) fn tokens(&self, entry: &SandboxEntry, key: &Key) -> Tokens {
        let holders = || self.keys.shared_holders(&key.namespace);
        let shares = entry.attributes.creator.is_none()
            && holders().is_some_and(|it| it.ids.contains(&key.id));
        self.signer.tokens(entry.id(), (!shares).then_some(key))
    }

    /// Looks for a valid key whose tokens for a sandbox match. The creator's key is tried first.
    pub(crate) async fn grant(
        &self,
        entry: &SandboxEntry,
        matches: impl Fn(&Tokens) -> bool,
    ) -> Option<Grant> {
        let holder = self.try_creator(entry, &matches).or_else(|| self.try_all(entry, &matches))?;
        self.confirm(entry, holder).await
    }

    fn try_creator(
        &self,
        entry: &SandboxEntry,
        matches: impl Fn(&Tokens) -> bool,
    ) -> Option<Holder> {
        let Some(creator) = &entry.attributes.creator else {
            return matches(&self.signer.tokens(entry.id(), None)).then_some(Holder::Shared);
        };
        let valid = self.key_of(entry, creator)?;
        matches(&self.signer.tokens(entry.id(), Some(&valid.key))).then_some(Holder::Key(valid))
    }

    fn try_all(&self, entry: &SandboxEntry, matches: impl Fn(&Tokens) -> bool) -> Option<Holder> {
        let mut keys = self.keys.cached(entry.namespace()).into_iter();
        keys.find(|it| matches(&self.signer.tokens(entry.id(), Some(&it.key)))).map(Holder::Key)
    }

    /// Asks the service whether a holder is still valid, since the watch of keys may lag behind.
    async fn confirm(&self, entry: &SandboxEntry, holder: Holder) -> Option<Grant> {
        let (revoked, caller) = match holder {
            Holder::Key(valid) => {
                self.keys.confirm(&valid).await.then(|| (valid.revoked.clone(), valid.caller()))?
            }
            Holder::Shared => {
                self.keys.refresh().await.ok()?;
                (self.keys.shared_holders(entry.namespace())?.revoked, Caller::default())
            }
        };
        Some(Grant { revoked, caller })
    }

    fn key_of(&self, entry: &SandboxEntry, creator: &Creator) -> Option<Arc<ValidKey>> {
        self.keys.cached(entry.namespace()).into_iter().find(|it| it.key.id == creator.key)
    }

    /// Finds the sandbox that has a matching access token. A signed URL does not name its sandbox.
    pub(crate) async fn find_by_token(
        self: &Arc<Self>,
        is_signer: impl Fn(&str) -> bool + Send + 'static,
    ) -> Option<(Arc<SandboxEntry>, Grant)> {
        let matches = move |tokens: &Tokens| is_signer(&tokens.access);
        let mut found = (self.sandboxes.cached(|_| true).into_iter())
            .find_map(|entry| Some((self.try_creator(&entry, &matches)?, entry)));
        if found.is_none() {
            // Anyone can cause a search of every key for every sandbox, so only one runs at a time.
            let (app, guard) = (self.clone(), self.locks.lock("signatures".to_owned()).await);
            let search = move || {
                let (_guard, mut entries) = (guard, app.sandboxes.cached(|_| true).into_iter());
                entries.find_map(|entry| Some((app.try_all(&entry, &matches)?, entry)))
            };
            found = tokio::task::spawn_blocking(search).await.ok()?;
        }
        let (holder, entry) = found?;
        let grant = self.confirm(&entry, holder).await?;
        Some((self.entry(entry.id()).await.ok()?, grant))
    }

    /// Identifies a client by its address and, behind a reverse proxy, the address that it added.
    pub(crate) fn client_id(&self, peer: IpAddr, headers: &HeaderMap) -> String {
        let last = headers.get_all("x-forwarded-for").iter().next_back();
        let forwarded = last.and_then(|list| list.to_str().ok()?.rsplit(',').next());
        self.signer.hash_address(&format!("{peer} {}", forwarded.unwrap_or_default().trim()))
    }

    /// The grant of a client that is known to have a sandbox's access token.
    pub(crate) async fn grant_by_client(
        &self,
        entry: &SandboxEntry,
        client: &str,
    ) -> Option<Grant> {
        self.keys.refresh().await.ok()?;
        let clients = entry.state.clients.lock();
        let seen = clients.iter().find(|(id, revoked)| id == client && !revoked.is_cancelled());
        let revoked = seen.map(|(_, revoked)| revoked.clone()).or_else(|| {
            let creator = entry.attributes.creator.as_ref().filter(|it| it.client == client)?;
            Some(self.key_of(entry, creator)?.revoked.clone())
        })?;
        Some(Grant { revoked, caller: Caller::default() })
    }
}

/// Records that a client has shown a sandbox's access token, or was given it.
pub(crate) fn remember_client(entry: &SandboxEntry, client: &str, revoked: &CancellationToken) {
    let mut clients = entry.state.clients.lock();
    clients.retain(|(id, _)| id != client);
    clients.truncate(MAX_CLIENTS - 1);
    clients.push_front((client.to_owned(), revoked.clone()));
}
