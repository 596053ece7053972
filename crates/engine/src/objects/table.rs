//! The objects in memory, and changes to them.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    sync::Arc,
};

use cubelet_sandbox_core::{
    Error, ErrorKind, Result,
    object::{Kind, Object, ObjectKey},
};
use parking_lot::Mutex;
use tokio::sync::{MutexGuard, watch};

use super::sealing::{Sealer, needs_sealing};
use crate::{
    Store, now,
    store::{Contents, Transaction},
};

const KEY_PREFIX: &str = "object/";
const SEALED_PREFIX: &str = "sealed/";
const MAX_OBJECTS: usize = 10_000;
/// Each claim leaves a record for a while, so there are far more of those.
const MAX_CLAIMS: usize = 100_000;

/// `None` removes.
type Changes = BTreeMap<ObjectKey, Option<Arc<Object>>>;

#[derive(Default)]
pub(super) struct Table {
    kinds: Mutex<HashMap<Kind, BTreeMap<ObjectKey, Arc<Object>>>>,
    pub(super) changed: watch::Sender<()>,
    sealer: Arc<Sealer>,
}

impl Table {
    pub(super) fn load(contents: &Contents, key_file: PathBuf, store: &Store) -> Result<Self> {
        let table = Self { sealer: Sealer::new(key_file).into(), ..Self::default() };
        let keyed = |object: Arc<Object>| (object.key(), Some(object));
        for sealed in contents.read::<String>(SEALED_PREFIX)? {
            table.publish([keyed(table.sealer.open(&sealed)?.into())].into());
        }
        let plain = contents.read::<Arc<Object>>(KEY_PREFIX)?;
        // Root format 1 has Secrets in the clear. On a full disk they stay so until the next start.
        let bare: Changes =
            plain.iter().filter(|it| needs_sealing(it)).cloned().map(keyed).collect();
        if !bare.is_empty() && table.sealer.key(true).is_ok() {
            drop(store.save(table.transaction(&bare)));
        }
        table.publish(plain.into_iter().map(keyed).collect());
        Ok(table)
    }

    fn transaction(&self, changes: &Changes) -> Transaction {
        let mut transaction = Transaction::default();
        for (ObjectKey { kind, namespace, name, .. }, object) in changes {
            let key = |prefix| format!("{prefix}{kind}/{namespace}/{name}");
            if *kind == Kind::Secret || object.is_none() {
                transaction.delete(key(KEY_PREFIX));
            }
            if *kind == Kind::Secret {
                transaction.delete(key(SEALED_PREFIX));
            }
            match object {
                Some(object) if needs_sealing(object) => {
                    transaction.put(key(SEALED_PREFIX), &self.sealer.seal(object));
                }
                Some(object) => transaction.put(key(KEY_PREFIX), object),
                None => {}
            }
        }
        transaction
    }

    pub(super) fn get(&self, key: &ObjectKey) -> Option<Arc<Object>> {
        self.kinds.lock().get(&key.kind)?.get(key).cloned()
    }

    pub(super) fn of_kind(&self, kind: Kind) -> Vec<Arc<Object>> {
        self.kinds.lock().get(&kind).into_iter().flat_map(BTreeMap::values).cloned().collect()
    }

    fn count(&self, counts: impl Fn(Kind) -> bool) -> usize {
        self.kinds.lock().iter().filter(|(kind, _)| counts(**kind)).map(|(_, of)| of.len()).sum()
    }

    fn publish(&self, changes: Changes) {
        let mut kinds = self.kinds.lock();
        for (key, object) in changes {
            let of_kind = kinds.entry(key.kind).or_default();
            match object {
                Some(object) => of_kind.insert(key, object),
                None => of_kind.remove(&key),
            };
        }
        drop(kinds);
        self.changed.send_replace(());
    }
}

/// Staged changes to objects, usually with the editor's lock. Dropping an edit discards them.
pub(crate) struct Edit<'a> {
    table: &'a Table,
    store: &'a Store,
    changes: Changes,
    _turn: Option<MutexGuard<'a, ()>>,
}

impl<'a> Edit<'a> {
    pub(super) fn new(
        table: &'a Table,
        store: &'a Store,
        turn: Option<MutexGuard<'a, ()>>,
    ) -> Self {
        Self { table, store, changes: Changes::new(), _turn: turn }
    }

    pub(crate) fn get(&self, key: &ObjectKey) -> Option<Arc<Object>> {
        self.changes.get(key).cloned().unwrap_or_else(|| self.table.get(key))
    }

    pub(crate) fn of_kind(&self, kind: Kind) -> Vec<Arc<Object>> {
        let mut objects = self.table.kinds.lock().get(&kind).cloned().unwrap_or_default();
        objects.retain(|key, _| !self.changes.contains_key(key));
        let changed = self.changes.iter().filter(|(key, _)| key.kind == kind);
        objects.extend(changed.filter_map(|(key, object)| Some((key.clone(), object.clone()?))));
        objects.into_values().collect()
    }

    /// How many objects of some kinds there would be, if none is being removed.
    fn count(&self, counts: impl Fn(Kind) -> bool) -> usize {
        let new =
            self.changes.keys().filter(|key| counts(key.kind) && self.table.get(key).is_none());
        new.count() + self.table.count(counts)
    }

    /// Refuses changes that make too many objects.
    pub(crate) fn check_count(&self) -> Result<()> {
        let (limit, what) = match self.count(|kind| kind == Kind::SandboxClaim) {
            claims if claims > MAX_CLAIMS => (MAX_CLAIMS, "claims; give them a shorter TTL"),
            _ if self.count(|kind| kind != Kind::SandboxClaim) > MAX_OBJECTS => {
                (MAX_OBJECTS, "objects; delete some")
            }
            _ => return Ok(()),
        };
        let message = format_args!("there would be more than {limit} {what}");
        Err(Error::new(ErrorKind::ResourceExhausted, message))
    }

    pub(crate) fn put(&mut self, object: Object) {
        let key = object.key();
        if self.get(&key).is_none_or(|held| *held != object) {
            self.changes.insert(key, Some(Arc::new(object)));
        }
    }

    /// Sets the deletion timestamp. The object's controller removes it after its teardown.
    pub(crate) fn mark_deleted(&mut self, object: &Object) {
        let mut marked = object.clone();
        marked.metadata.deletion_timestamp.get_or_insert(now());
        self.put(marked);
    }

    pub(crate) fn remove(&mut self, key: &ObjectKey) {
        self.changes.insert(key.clone(), None);
    }

    /// Makes the changes durable, and then visible.
    pub(crate) async fn commit(&mut self) -> Result<()> {
        self.commit_with(Transaction::default()).await
    }

    /// Like [`Self::commit`], in one transaction with `others`.
    pub(crate) async fn commit_with(&mut self, mut others: Transaction) -> Result<()> {
        let changes = std::mem::take(&mut self.changes);
        if changes.values().flatten().any(|object| needs_sealing(object)) {
            self.table.sealer.make_key().await?;
        }
        others.extend(self.table.transaction(&changes));
        if !others.is_empty() {
            self.store.commit(others).await?;
            self.table.publish(changes);
        }
        Ok(())
    }

    /// Publishes changes that follow from what is durable already, and stores them without waiting.
    pub(crate) fn save(&mut self) {
        if !self.changes.is_empty() {
            drop(self.store.save(self.table.transaction(&self.changes)));
            self.table.publish(std::mem::take(&mut self.changes));
        }
    }
}

#[cfg(test)]
mod tests {
    use cubelet_sandbox_core::{Metadata, object::Body};

    use super::*;

    #[test]
    fn claims_have_a_limit_of_their_own() {
        let (table, (store, _)) =
            (Table::default(), crate::store::simulated::Disk::default().open());
        let mut edit = Edit::new(&table, &store, None);
        let claim = |number: usize| {
            let mut metadata = Metadata::default();
            metadata.name = number.to_string().into();
            Object::new(metadata, Body::SandboxClaim(Box::default()))
        };
        (0..100_000).for_each(|number| edit.put(claim(number)));
        edit.check_count().unwrap();
        edit.put(claim(100_000));
        assert!(edit.check_count().unwrap_err().message().contains("more than 100000 claims"));
    }
}
