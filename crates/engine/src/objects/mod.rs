//! The objects other than sandboxes: sets, templates, claims, snapshots, volumes, ConfigMaps and
//! Secrets.

mod sealing;
mod table;
mod transfers;

use std::{future::ready, path::PathBuf, sync::Arc};

use cubelet_sandbox_core::{
    Context, Error, ErrorKind, Metadata, Result, SandboxId,
    adapter::{BoxStream, RegistryLogin},
    launch::{Data, DataKind},
    object::{Body, Kind, Object, ObjectKey, PodTemplate, Set, Snapshot, SnapshotPhase},
    spec::{Container, EGRESS_SECRET, SECRET_KEY},
};
use futures_util::{StreamExt, stream};
use tokio::sync::{Mutex, Notify, RwLock};

use self::table::Table;
pub(crate) use self::{
    table::Edit,
    transfers::{Transfer, Unpack},
};
use crate::{Store, Tasks, now, stopped, store::Contents};

pub(crate) struct ObjectRegistry {
    table: Table,
    store: Arc<Store>,
    tasks: Tasks,
    editor: Mutex<()>,
    transfers: parking_lot::Mutex<Vec<(SandboxId, Option<Unpack>)>>,
    /// Keeps sets and snapshots from being deleted. Claims and clones take it shared, so they wait
    /// neither for each other nor for a refill. Deletes take it exclusively, before an `edit`.
    pub(crate) gate: RwLock<()>,

    /// A set or a template has changed, or one of their sandboxes.
    pub(crate) sets_changed: Notify,
    /// A snapshot has changed, or something that is based on one.
    pub(crate) snapshots_changed: Notify,
}

impl ObjectRegistry {
    pub(crate) fn load(
        contents: &Contents,
        key_file: PathBuf,
        store: Arc<Store>,
        tasks: Tasks,
    ) -> Result<Self> {
        Ok(Self {
            table: Table::load(contents, key_file, &store)?,
            store,
            tasks,
            editor: Mutex::default(),
            transfers: Default::default(),
            gate: RwLock::default(),

            sets_changed: Notify::new(),
            snapshots_changed: Notify::new(),
        })
    }

    pub(crate) fn get(&self, key: &ObjectKey) -> Option<Arc<Object>> {
        self.table.get(key)
    }

    /// An object that exists, and is not being deleted.
    pub(crate) fn find(&self, key: &ObjectKey) -> Result<Arc<Object>> {
        let found = self.get(key).filter(|object| object.metadata.deletion_timestamp.is_none());
        found.ok_or_else(|| not_found(key))
    }

    /// An object as it is now, unless it has gone or another has taken its name.
    pub(crate) fn refetch(&self, object: &Object) -> Option<Arc<Object>> {
        self.get(&object.key()).filter(|now| now.metadata.uid == object.metadata.uid)
    }

    pub(crate) fn of_kind(&self, kind: Kind) -> Vec<Arc<Object>> {
        self.table.of_kind(kind)
    }

    pub(crate) fn data(&self, kind: DataKind, namespace: &str, name: &str) -> Option<Arc<Data>> {
        let kind = match kind {
            DataKind::ConfigMap => Kind::ConfigMap,
            DataKind::Secret => Kind::Secret,
        };
        let object = self.get(&ObjectKey::new(kind, namespace, name))?;
        match &object.body {
            Body::Secret(_) if object.metadata.labels.contains_key(EGRESS_SECRET) => None,
            Body::ConfigMap(values) | Body::Secret(values) => Some(values.data.clone()),
            _ => None,
        }
    }

    /// The value of a Secret that only the egress proxy reads.
    pub(crate) fn egress_secret(&self, namespace: &str, name: &str) -> Option<Vec<u8>> {
        let object = self.get(&ObjectKey::new(Kind::Secret, namespace, name))?;
        let Body::Secret(values) = &object.body else { return None };
        values
            .data
            .get(SECRET_KEY)
            .filter(|_| object.metadata.labels.contains_key(EGRESS_SECRET))
            .cloned()
    }

    /// The registry logins in a namespace's Secrets.
    pub(crate) fn registry_logins(&self, namespace: &str) -> Vec<RegistryLogin> {
        let mut logins = Vec::new();
        for secret in self.of_kind(Kind::Secret) {
            if let Body::Secret(values) = &secret.body
                && secret.metadata.namespace == namespace
            {
                logins.extend(cubelet_service::registry_logins(&values.data));
            }
        }
        logins
    }

    pub(crate) async fn edit(&self) -> Edit<'_> {
        Edit::new(&self.table, &self.store, Some(self.editor.lock().await))
    }

    /// An edit without the editor's lock, for a claim's own record. The caller holds the gate.
    pub(crate) fn edit_unlocked(&self) -> Edit<'_> {
        Edit::new(&self.table, &self.store, None)
    }

    /// Removes an object whose controller has finished its teardown.
    pub(crate) fn finalize(&self, edit: &mut Edit<'_>, object: &Object) {
        edit.remove(&object.key());
        edit.save();
        self.snapshots_changed.notify_one();
    }

    /// Calls `check` now and after each change to any object, until it returns a result.
    pub(crate) async fn until<T>(&self, mut check: impl FnMut() -> Option<Result<T>>) -> Result<T> {
        let mut changes = self.table.changed.subscribe();
        loop {
            if let Some(answer) = check() {
                return answer;
            }
            let changed = self.tasks.unless_stopped(changes.changed()).await;
            changed.and_then(Result::ok).ok_or_else(stopped)?;
        }
    }

    /// Yields now and after each change, until the shutdown. Changes can share one item.
    pub(crate) fn changes(&self) -> BoxStream<()> {
        let (changes, tasks) = (self.table.changed.subscribe(), self.tasks.clone());
        let changes = stream::unfold(changes, |mut changes| async move {
            changes.changed().await.ok().map(|()| ((), changes))
        });
        let stopped = async move { tasks.stopped().await };
        Box::pin(stream::once(ready(())).chain(changes).take_until(stopped))
    }

    /// The labels, annotations and spec that a sandbox of a template gets.
    pub(crate) fn resolve_template(&self, key: &ObjectKey) -> Result<PodTemplate> {
        let object = self.find(key)?;
        let Body::Template(template) = &object.body else { return Err(not_found(key)) };
        template.resolve(&object.metadata)
    }

    /// A set, with the current spec of the template that it names.
    pub(crate) fn with_template(&self, own: &Metadata, set: &Set) -> Set {
        let (mut set, name) = (set.clone(), &set.spec.template_name);
        if !name.is_empty() {
            let key = ObjectKey::new(Kind::Template, &own.namespace, name);
            set.set_named_template(self.resolve_template(&key));
        }
        set
    }

    pub(crate) fn usable_snapshot(&self, key: &ObjectKey) -> Result<(Arc<Object>, Snapshot)> {
        let object = self.find(key)?;
        let snapshot = as_snapshot(&object).ok_or_else(|| not_found(key))?.clone();
        snapshot.check_usable(now()).context(|| format!("cannot use {key}"))?;
        Ok((object, snapshot))
    }

    /// The ID of a snapshot, if it has the files for this container. It may have expired.
    pub(crate) fn snapshot_with_files(
        &self,
        key: &ObjectKey,
        container: &Container,
    ) -> Result<Option<SandboxId>> {
        let object = self.find(key)?;
        let snapshot = as_snapshot(&object).ok_or_else(|| not_found(key))?;
        if snapshot.status.phase != SnapshotPhase::Ready {
            self.usable_snapshot(key)?;
        }
        Ok(snapshot.holds(container).then_some(object.metadata.uid))
    }

    /// Makes every controller reconcile again.
    pub(crate) fn wake(&self) {
        self.sets_changed.notify_one();
        self.snapshots_changed.notify_one();
    }
}

pub(crate) fn as_snapshot(object: &Object) -> Option<&Snapshot> {
    let Body::Snapshot(snapshot) = &object.body else { return None };
    Some(snapshot)
}

pub(crate) fn not_found(ObjectKey { kind, namespace, name, .. }: &ObjectKey) -> Error {
    let place = match kind {
        Kind::Volume => String::new(),
        _ => format!(" in namespace {namespace:.64}"),
    };
    Error::new(ErrorKind::NotFound, format_args!("there is no {kind} {name:.128}{place}"))
}
