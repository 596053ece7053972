//! What was declared, other than sandboxes.

mod claims;
mod sets;

use std::{collections::BTreeMap, sync::Arc};

use cubelet_sandbox_core::{
    Result,
    launch::{Data, DataKind},
    object::{Body, Kind, Object, ObjectKey},
};
use tokio::sync::{MutexGuard, Notify, watch};

pub(crate) use self::sets::keep_sets;
use crate::store::{Contents, Store, Transaction};

const KEY_PREFIX: &str = "object/";

type Table = BTreeMap<ObjectKey, Arc<Object>>;

pub(crate) struct Objects {
    table: watch::Sender<Arc<Table>>,
    editor: tokio::sync::Mutex<()>,
    reclaimer: tokio::sync::Mutex<()>,
    /// A set, or a member of one, has changed.
    pub(crate) sets_changed: Notify,
}

/// The right to change objects, and the changes so far. Dropping it discards them.
pub(crate) struct Edit<'a> {
    objects: &'a Objects,
    table: Arc<Table>,
    changes: Transaction,
    _turn: MutexGuard<'a, ()>,
}

fn store_key(ObjectKey { kind, namespace, name, .. }: &ObjectKey) -> String {
    format!("{KEY_PREFIX}{kind}/{namespace}/{name}")
}

fn of_kind(table: &Table, kind: Kind) -> Vec<Arc<Object>> {
    table.iter().filter(|(key, _)| key.kind == kind).map(|(_, object)| object.clone()).collect()
}

impl Objects {
    pub(crate) fn load(contents: &Contents) -> Result<Self> {
        let objects = contents.read::<Arc<Object>>(KEY_PREFIX)?;
        let table = objects.into_iter().map(|object| (object.key(), object)).collect();
        Ok(Self {
            table: watch::Sender::new(Arc::new(table)),
            editor: Default::default(),
            reclaimer: Default::default(),
            sets_changed: Notify::new(),
        })
    }

    pub(crate) fn get(&self, key: &ObjectKey) -> Option<Arc<Object>> {
        self.table.borrow().get(key).cloned()
    }

    pub(crate) fn of_kind(&self, kind: Kind) -> Vec<Arc<Object>> {
        of_kind(&self.table.borrow(), kind)
    }

    /// Ticks at every change.
    pub(crate) fn subscribe(&self) -> watch::Receiver<Arc<Table>> {
        self.table.subscribe()
    }

    pub(crate) fn data(&self, kind: DataKind, namespace: &str, name: &str) -> Option<Arc<Data>> {
        let kind = match kind {
            DataKind::ConfigMap => Kind::ConfigMap,
            DataKind::Secret => Kind::Secret,
        };
        match &self.get(&ObjectKey::new(kind, namespace, name))?.body {
            Body::ConfigMap(values) | Body::Secret(values) => Some(values.data.clone()),
            _ => None,
        }
    }

    pub(crate) async fn edit(&self) -> Edit<'_> {
        let turn = self.editor.lock().await;
        let table = self.table.borrow().clone();
        Edit { objects: self, table, changes: Transaction::default(), _turn: turn }
    }
}

impl Edit<'_> {
    pub(crate) fn get(&self, key: &ObjectKey) -> Option<Arc<Object>> {
        self.table.get(key).cloned()
    }

    pub(crate) fn of_kind(&self, kind: Kind) -> Vec<Arc<Object>> {
        of_kind(&self.table, kind)
    }

    pub(crate) fn len(&self) -> usize {
        self.table.len()
    }

    pub(crate) fn put(&mut self, object: Object) {
        let key = object.key();
        if self.table.get(&key).is_none_or(|held| **held != object) {
            self.changes.put(store_key(&key), &object);
            Arc::make_mut(&mut self.table).insert(key, Arc::new(object));
        }
    }

    pub(crate) fn remove(&mut self, key: &ObjectKey) {
        self.changes.delete(store_key(key));
        Arc::make_mut(&mut self.table).remove(key);
    }

    /// Makes the changes durable, together with `others`, and then shows them.
    pub(crate) async fn commit(&mut self, store: &Store, mut others: Transaction) -> Result<()> {
        others.extend(std::mem::take(&mut self.changes));
        if !others.is_empty() {
            store
                .commit(others)
                .await
                .inspect_err(|_| self.table = self.objects.table.borrow().clone())?;
            self.objects.table.send_replace(self.table.clone());
        }
        Ok(())
    }

    /// Shows changes that follow from what is durable already, and stores them without waiting.
    pub(crate) fn save(&mut self, store: &Store) {
        if !self.changes.is_empty() {
            drop(store.save(std::mem::take(&mut self.changes)));
            self.objects.table.send_replace(self.table.clone());
        }
    }
}
