//! The objects in memory, and changes to them.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
};

use cubelet_sandbox_core::{
    Result,
    object::{Kind, Object, ObjectKey},
};
use tokio::sync::{MutexGuard, watch};

use crate::{
    lock, now,
    store::{Contents, Store, Transaction},
};

const KEY_PREFIX: &str = "object/";

/// `None` removes.
type Changes = BTreeMap<ObjectKey, Option<Arc<Object>>>;

#[derive(Default)]
pub(super) struct Table {
    kinds: Mutex<HashMap<Kind, BTreeMap<ObjectKey, Arc<Object>>>>,
    pub(super) changed: watch::Sender<()>,
}

impl Table {
    pub(super) fn load(contents: &Contents) -> Result<Self> {
        let (table, objects) = (Self::default(), contents.read::<Arc<Object>>(KEY_PREFIX)?);
        table.show(objects.into_iter().map(|object| (object.key(), Some(object))).collect());
        Ok(table)
    }

    pub(super) fn get(&self, key: &ObjectKey) -> Option<Arc<Object>> {
        lock(&self.kinds).get(&key.kind)?.get(key).cloned()
    }

    pub(super) fn of_kind(&self, kind: Kind) -> Vec<Arc<Object>> {
        lock(&self.kinds).get(&kind).into_iter().flat_map(BTreeMap::values).cloned().collect()
    }

    pub(super) fn count(&self, counts: impl Fn(Kind) -> bool) -> usize {
        lock(&self.kinds).iter().filter(|(kind, _)| counts(**kind)).map(|(_, of)| of.len()).sum()
    }

    fn show(&self, changes: Changes) {
        let mut kinds = lock(&self.kinds);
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

/// The right to change objects, and the changes so far. Dropping it discards them.
pub(crate) struct Edit<'a> {
    table: &'a Table,
    changes: Changes,
    _turn: Option<MutexGuard<'a, ()>>,
}

impl<'a> Edit<'a> {
    pub(super) fn new(table: &'a Table, turn: Option<MutexGuard<'a, ()>>) -> Self {
        Self { table, changes: Changes::new(), _turn: turn }
    }

    pub(crate) fn get(&self, key: &ObjectKey) -> Option<Arc<Object>> {
        self.changes.get(key).cloned().unwrap_or_else(|| self.table.get(key))
    }

    pub(crate) fn of_kind(&self, kind: Kind) -> Vec<Arc<Object>> {
        let mut objects = lock(&self.table.kinds).get(&kind).cloned().unwrap_or_default();
        objects.retain(|key, _| !self.changes.contains_key(key));
        let changed = self.changes.iter().filter(|(key, _)| key.kind == kind);
        objects.extend(changed.filter_map(|(key, object)| Some((key.clone(), object.clone()?))));
        objects.into_values().collect()
    }

    /// How many objects of some kinds there would be, if none is being removed.
    pub(crate) fn count(&self, counts: impl Fn(Kind) -> bool) -> usize {
        let new =
            self.changes.keys().filter(|key| counts(key.kind) && self.table.get(key).is_none());
        new.count() + self.table.count(counts)
    }

    pub(crate) fn put(&mut self, object: Object) {
        let key = object.key();
        if self.get(&key).is_none_or(|held| *held != object) {
            self.changes.insert(key, Some(Arc::new(object)));
        }
    }

    /// Leaves an object to its keeper, which removes it once nothing is left of it.
    pub(crate) fn mark_deleted(&mut self, object: &Object) {
        let mut marked = object.clone();
        marked.metadata.deletion_timestamp.get_or_insert(now());
        self.put(marked);
    }

    pub(crate) fn remove(&mut self, key: &ObjectKey) {
        self.changes.insert(key.clone(), None);
    }

    /// Makes the changes durable, together with `others`, and then shows them.
    pub(crate) async fn commit(&mut self, store: &Store, mut others: Transaction) -> Result<()> {
        let changes = std::mem::take(&mut self.changes);
        others.extend(transaction(&changes));
        if !others.is_empty() {
            store.commit(others).await?;
            self.table.show(changes);
        }
        Ok(())
    }

    /// Shows changes that follow from what is durable already, and stores them without waiting.
    pub(crate) fn save(&mut self, store: &Store) {
        if !self.changes.is_empty() {
            drop(store.save(transaction(&self.changes)));
            self.table.show(std::mem::take(&mut self.changes));
        }
    }
}

fn transaction(changes: &Changes) -> Transaction {
    let mut transaction = Transaction::default();
    for (ObjectKey { kind, namespace, name, .. }, object) in changes {
        let key = format!("{KEY_PREFIX}{kind}/{namespace}/{name}");
        match object {
            Some(object) => transaction.put(key, object),
            None => transaction.delete(key),
        }
    }
    transaction
}
