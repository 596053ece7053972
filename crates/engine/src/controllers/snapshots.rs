//! The snapshot controller: it takes snapshots, and removes those that are deleted or have expired.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use cubelet_sandbox_core::{
    Context, Error, ErrorKind, Origin, Result, Sandbox, SandboxId, Timestamp,
    adapter::Feature,
    object::{Body, Kind, Object, ObjectKey, Snapshot, SnapshotPhase},
};
use cubelet_service::SandboxRef;
use tokio::task::JoinSet;

use crate::{
    Adapters, Edit, EventRecorder, ImageCollector, Metrics, ObjectRegistry, Operation,
    SandboxIndex, Store, Tasks, blocking, now,
    objects::{as_snapshot, not_found},
    storage::usage_of,
    store::Transaction,
    wait_for_deadline,
};

/// Finding the users of snapshots scans every sandbox, so it is done no more often than this.
const SEARCH_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_DELAY: Duration = Duration::from_secs(5);

fn if_ready(object: &Object) -> Option<&Snapshot> {
    as_snapshot(object).filter(|it| it.status.phase == SnapshotPhase::Ready)
}

pub(crate) struct SnapshotController {
    pub(crate) objects: Arc<ObjectRegistry>,
    pub(crate) sandboxes: Arc<SandboxIndex>,
    pub(crate) adapters: Arc<Adapters>,
    pub(crate) images: Arc<ImageCollector>,
    pub(crate) store: Arc<Store>,
    pub(crate) events: Arc<EventRecorder>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) tasks: Tasks,
    /// When this engine started. A pending snapshot from before that has lost its caller.
    pub(crate) started_at: Timestamp,
}

impl SnapshotController {
    /// Only a ready snapshot records its store. Files in a store that is down are later collected
    /// as orphans.
    async fn remove_snapshot_files(&self, object: &Object) -> Result<()> {
        let id = object.metadata.uid;
        if let Some(dir) = self.images.checkpoint_of(object) {
            blocking(move || cubelet_tree::remove(&dir)).await?;
        }
        if let Some(taken) = if_ready(object) {
            return self.adapters.class_of_snapshot(taken)?.images.remove_snapshot(id).await;
        }
        for store in self.adapters.stores() {
            match store.remove_snapshot(id).await {
                Err(error) if error.kind() == ErrorKind::Unavailable => {}
                removed => removed?,
            }
        }
        Ok(())
    }

    /// For each snapshot in use, one sandbox, set or template that uses it.
    pub(crate) fn snapshot_users(&self) -> HashMap<ObjectKey, ObjectKey> {
        let mut users = HashMap::new();
        for object in [Kind::Set, Kind::Template].map(|kind| self.objects.of_kind(kind)).concat() {
            let namespace = &object.metadata.namespace;
            let (spec, built) = match &object.body {
                Body::Set(set) => (&set.spec.template.spec, ""),
                Body::Template(own) => (&own.spec.template.spec, own.status.snapshot_name.as_str()),
                _ => continue,
            };
            let built = ObjectKey::new(Kind::Snapshot, namespace, built);
            let used = spec.snapshot(namespace).into_iter().chain([built]);
            users.extend(used.map(|key| (key, object.key())));
        }
        for view in self.sandboxes.views() {
            let Sandbox { metadata, spec, .. } = &*view.sandbox;
            if let Some(key) = spec.snapshot(&metadata.namespace) {
                let user = ObjectKey::new(Kind::Sandbox, &metadata.namespace, &metadata.name);
                users.insert(key, user);
            }
        }
        users
    }

    /// Marks snapshots for removal, and fails if one is in use. The caller holds the gate.
    pub(super) fn mark_deleted(
        &self,
        edit: &mut Edit<'_>,
        snapshots: &[Arc<Object>],
    ) -> Result<()> {
        let users = if snapshots.is_empty() { HashMap::new() } else { self.snapshot_users() };
        for object in snapshots {
            let key = object.key();
            if let Some(ObjectKey { kind, name, .. }) = users.get(&key) {
                let message = format_args!("{kind} {name} is based on {key}; delete that first");
                return Err(Error::precondition(message));
            }
            edit.mark_deleted(object);
        }
        Ok(())
    }

    /// Takes, expires and removes snapshots until the shutdown.
    pub(crate) async fn run(self: Arc<Self>) {
        self.roll_back_unfinished().await;
        let (mut tasks, mut busy) = (JoinSet::new(), HashMap::new());
        let mut searched = None::<Timestamp>;
        loop {
            let (mut deadlines, mut any_expired) = (Vec::new(), false);
            for object in self.objects.of_kind(Kind::Snapshot) {
                let Some(snapshot) = as_snapshot(&object) else { continue };
                let id = object.metadata.uid;
                let is_marked = object.metadata.deletion_timestamp.is_some();
                if !is_marked && snapshot.status.phase != SnapshotPhase::Pending {
                    any_expired |= snapshot.expires_at().is_some_and(|time| time <= now());
                    deadlines.extend(snapshot.expires_at().filter(|time| *time > now()));
                } else if !busy.values().any(|own: &SandboxId| *own == id) {
                    busy.insert(tasks.spawn(self.clone().reconcile(object)).id(), id);
                }
            }
            match searched.map(|time| time + SEARCH_INTERVAL).filter(|time| *time > now()) {
                _ if !any_expired => {}
                Some(later) => deadlines.push(later),
                None => {
                    self.expire().await;
                    searched = Some(now());
                }
            }
            tokio::select! {
                () = self.tasks.stopped() => return tasks.shutdown().await,
                () = self.objects.snapshots_changed.notified() => {}
                Some(ended) = tasks.join_next_with_id() => {
                    busy.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
                }
                () = wait_for_deadline(deadlines.into_iter().min()) => {}
            }
        }
    }

    /// Deletes the requested snapshots that an earlier engine left unfinished. No caller was told
    /// of them.
    async fn roll_back_unfinished(&self) {
        let mut edit = self.objects.edit().await;
        for object in edit.of_kind(Kind::Snapshot) {
            let is_ready = if_ready(&object).is_some();
            let is_old = object.metadata.creation_timestamp < self.started_at;
            if object.metadata.origin == Origin::Create && is_old && !is_ready {
                edit.mark_deleted(&object);
            }
        }
        edit.save();
    }

    async fn expire(&self) {
        let _gate = self.objects.gate.write().await;
        let (mut edit, users) = (self.objects.edit().await, self.snapshot_users());
        for object in edit.of_kind(Kind::Snapshot) {
            let is_due =
                as_snapshot(&object).and_then(Snapshot::expires_at).is_some_and(|at| at <= now());
            let own = &object.metadata;
            let is_used = users.contains_key(&object.key()) || self.objects.is_transferred(own.uid);
            if is_due && own.deletion_timestamp.is_none() && !is_used {
                let message = "its TTL has passed, and nothing is based on it";
                self.events.normal(own, "Expired", message);
                edit.mark_deleted(&object);
                self.objects.snapshots_changed.notify_one();
            }
        }
        edit.save();
    }

    async fn reconcile(self: Arc<Self>, object: Arc<Object>) {
        let worked = match object.metadata.deletion_timestamp {
            Some(_) => self.remove_snapshot(&object).await,
            None => self.take_snapshot(&object).await,
        };
        if let Err(error) = worked {
            self.events.warning(&object.metadata, "FailedSnapshot", error.message());
            wait_for_deadline(Some(now() + RETRY_DELAY)).await;
        }
    }

    async fn remove_snapshot(&self, object: &Object) -> Result<()> {
        // The deletion mark has to be durable first, or a crash would bring the snapshot back
        // without its files.
        self.store.commit(Transaction::default()).await?;
        self.remove_snapshot_files(object).await?;
        self.images.count_stored().await;
        self.objects.finalize(&mut self.objects.edit().await, object);
        self.events.forget(object.metadata.uid);
        Ok(())
    }

    /// Takes a snapshot, and stores its outcome. An error means that the outcome could not be
    /// stored.
    async fn take_snapshot(&self, object: &Object) -> Result<()> {
        let (own, began) = (&object.metadata, Instant::now());
        let taken = self.capture(object).await;
        if taken.is_err() {
            self.remove_snapshot_files(object).await?;
        }
        let mut edit = self.objects.edit().await;
        let Some(mut current) = self.objects.refetch(object).map(Arc::unwrap_or_clone) else {
            return Ok(());
        };
        if let Body::Snapshot(snapshot) = &mut current.body {
            let outcome = taken.as_ref().map(|(sandbox, bytes)| (&**sandbox, *bytes));
            snapshot.conclude(outcome.map_err(Error::clone), now());
        }
        edit.put(current);
        edit.commit().await?;
        drop(edit);
        self.metrics.count(Operation::Snapshot, own, began, taken.is_ok());
        match taken {
            Ok((sandbox, bytes)) => {
                let message = format!("it adds {bytes} bytes of sandbox {}", sandbox.metadata.name);
                self.events.normal(own, "SnapshotTaken", &message);
            }
            Err(error) => self.events.warning(own, "FailedSnapshot", error.message()),
        }
        self.objects.sets_changed.notify_one();
        if own.origin == Origin::Apply {
            self.sandboxes.notify_namespaces(&[own.namespace.as_str()].into()).await;
        }
        Ok(())
    }

    /// Copies the files. Returns the sandbox as it was, and the bytes that the snapshot adds.
    async fn capture(&self, object: &Object) -> Result<(Arc<Sandbox>, u64)> {
        let own = &object.metadata;
        if let Some(unpack) = self.objects.import_of(own.uid) {
            return unpack().await;
        }
        let spec = &as_snapshot(object).ok_or_else(|| not_found(&object.key()))?.spec;
        let name = &spec.sandbox_name;
        let owner = self.sandboxes.find(&SandboxRef::new(&own.namespace, name))?;
        if own.origin == Origin::Apply {
            // The sandbox may have been applied along with the snapshot, and still be starting.
            let started = owner.until(|view| {
                view.is_over() || view.sandbox.status.is_ready() || view.sandbox.status.paused
            });
            let deleted =
                self.objects.until(|| self.objects.find(&object.key()).err().map(Err::<(), _>));
            tokio::select! {
                started = started => drop(started?),
                deleted = deleted => deleted?,
            }
        }
        let class = owner.workflows.class()?;
        class.require(Feature::Snapshots)?;
        let images = &class.images;
        // An earlier try may have been cut off.
        images.remove_snapshot(own.uid).await?;
        let sandbox = owner
            .snapshot(own.uid, spec.memory)
            .await
            .context(|| format!("cannot snapshot sandbox {name}"))?;
        let memory = usage_of(Vec::from_iter(self.images.checkpoint_of(object))).await;
        Ok((sandbox, (images.commit_snapshot(own.uid).await? + memory).bytes))
    }
}
