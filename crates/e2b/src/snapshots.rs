//! Snapshots under the names that E2B gives them: `NAMESPACE/NAME:TAG`, or `ID:default`.

use std::{
    collections::HashSet,
    sync::{Arc, Weak},
};

use cubelet_sandbox_core::{
    Error, Namespace, Origin, SandboxId, Selector, Source,
    adapter::{FileOperation, FileReply},
    object::{Body, Kind, Object, ObjectKey, Snapshot},
};
use cubelet_service::{BUILD_CACHE, E2B_SNAPSHOT, SnapshotRequest};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;

use crate::{
    app::App,
    attributes::Egress,
    clock::now,
    error::{ApiError, ApiResult},
    sandbox_table::SandboxEntry,
    template_store::TEMPLATE_LABEL,
};

pub(crate) const DEFAULT_TAG: &str = "default";

/// The content of a snapshot's annotation.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SnapshotInfo {
    pub(crate) name: Option<String>,
    pub(crate) tag: String,
    pub(crate) sandbox: SandboxId,
    pub(crate) template_denials: usize,
    /// The rules that the source's caller gave, which a clone does not get.
    #[serde(default)]
    pub(crate) egress: Egress,
}

/// A snapshot that was taken through this API, and can be used.
pub(crate) struct E2bSnapshot {
    pub(crate) object: Arc<Object>,
    pub(crate) info: SnapshotInfo,
}

/// The snapshots that are being taken.
#[derive(Default)]
pub(crate) struct ReservedSnapshots(Mutex<Vec<Weak<Reserved>>>);

struct Reserved {
    namespace: Namespace,
    id: String,
}

/// Splits a reference into its name and any tag, and drops its namespace.
pub(crate) fn split_reference<'a>(namespace: &str, text: &'a str) -> (&'a str, Option<&'a str>) {
    let own = text.strip_prefix(namespace).and_then(|rest| rest.strip_prefix('/'));
    let own = own.unwrap_or(text);
    own.split_once(':').map_or((own, None), |(name, tag)| (name, Some(tag)))
}

impl SnapshotInfo {
    /// `own_name` is the name of the snapshot's object.
    fn id(&self, namespace: &str, own_name: &str) -> String {
        match &self.name {
            Some(name) => format!("{namespace}/{name}:{}", self.tag),
            None => format!("{own_name}:{}", self.tag),
        }
    }
}

impl E2bSnapshot {
    fn read(object: Arc<Object>) -> Option<Self> {
        let object = Some(object).filter(|object| is_usable(object))?;
        let info = serde_json::from_str(object.metadata.annotations.get(E2B_SNAPSHOT)?).ok()?;
        Some(Self { object, info })
    }

    pub(crate) fn id(&self) -> String {
        self.info.id(&self.object.metadata.namespace, &self.object.metadata.name)
    }

    /// A reference with no tag matches every tag.
    pub(crate) fn matches(&self, reference: &str) -> bool {
        let (name, tag) = split_reference(&self.object.metadata.namespace, reference);
        (self.info.name.as_deref() == Some(name) || self.object.metadata.name == name)
            && tag.is_none_or(|tag| tag == self.info.tag)
    }
}

impl App {
    /// The snapshots of a namespace, or of all if that is empty, the newest first.
    pub(crate) async fn snapshots(&self, namespace: &Namespace) -> ApiResult<Vec<E2bSnapshot>> {
        let objects = self.service.objects(Kind::Snapshot, namespace, &Selector::default()).await?;
        let mut snapshots: Vec<_> = objects.into_iter().filter_map(E2bSnapshot::read).collect();
        snapshots.sort_by_key(|each| std::cmp::Reverse(each.object.metadata.creation_timestamp));
        Ok(snapshots)
    }

    /// The snapshot that a create of this name gets.
    pub(crate) async fn find_snapshot(
        &self,
        namespace: &Namespace,
        name: &str,
    ) -> ApiResult<Option<E2bSnapshot>> {
        let tag = split_reference(namespace, name).1.unwrap_or(DEFAULT_TAG);
        let mut all = self.snapshots(namespace).await?.into_iter();
        Ok(all.find(|it| it.matches(name) && it.info.tag == tag))
    }

    /// Held while a namespace's snapshots are counted or expired, but not while one is taken.
    pub(crate) async fn lock_snapshots(&self, namespace: &Namespace) -> OwnedMutexGuard<()> {
        self.locks.lock(format!("snapshots {namespace}")).await
    }

    /// Takes a snapshot, which replaces an earlier one of its name and tag. Returns its ID.
    pub(crate) async fn take_snapshot(
        &self,
        entry: &SandboxEntry,
        name: Option<&str>,
        tag: &str,
        is_whole: bool,
    ) -> ApiResult<String> {
        let info = SnapshotInfo {
            name: name.map(str::to_owned),
            tag: tag.to_owned(),
            sandbox: entry.id(),
            template_denials: entry.attributes.template_denials,
            egress: entry.attributes.egress.clone(),
        };
        let mut request = SnapshotRequest::default();
        let json = serde_json::to_string(&info).expect("the info is plain data");
        request.annotations.insert(E2B_SNAPSHOT.to_owned(), json);
        request.name =
            format!("snapshot-{:016x}", getrandom::u64().map_err(Error::internal)?).into();
        let namespace = entry.namespace();
        let id = info.id(namespace, &request.name);
        let _reservation = self.reserve_snapshot(namespace, &id).await?;
        match is_whole {
            true => self.snapshot_whole(entry, request).await?,
            false => self.service.snapshot(&entry.target(), request).await?.key,
        };

        let _guard = self.lock_snapshots(namespace).await;
        let namesakes = self.snapshots(namespace).await?.into_iter().filter(|it| it.id() == id);
        self.expire_snapshots(&Vec::from_iter(namesakes.skip(1).map(|old| old.object))).await?;
        Ok(id)
    }

    /// Takes a snapshot with the sandbox's processes, if it has any. Only those of a template's start
    /// command may be left out, since each clone can run that again.
    pub(crate) async fn snapshot_whole(
        &self,
        entry: &SandboxEntry,
        request: SnapshotRequest,
    ) -> ApiResult<ObjectKey> {
        let (target, count) = (entry.target(), self.count_processes(entry).await);
        if count.is_none_or(|count| count > 1) {
            let mut whole = request.clone();
            whole.memory = true;
            let error = match self.service.snapshot(&target, whole).await {
                Ok(taken) => return Ok(taken.key),
                Err(error) => error,
            };
            let has_start_command = !entry.sandbox.spec.containers[0].command.is_empty();
            let has_commands =
                self.service.list_background(&target).await.is_ok_and(|all| !all.is_empty());
            if has_commands
                || entry.sandbox.status.hibernated
                || (count.is_some() && !has_start_command)
            {
                let advice = r#"create_snapshot(mode="filesystem") saves its files alone"#;
                let why =
                    format_args!("the sandbox's processes cannot be saved: {error}; {advice}");
                return Err(Error::new(error.kind(), why).into());
            }
        }
        Ok(self.service.snapshot(&target, request).await?.key)
    }

    /// How many processes a sandbox shows, its init included. `None` if it cannot be asked.
    async fn count_processes(&self, entry: &SandboxEntry) -> Option<usize> {
        if entry.is_paused() {
            // The cgroup's count is the only one to be had, and has threads and file workers too.
            let pids = self.service.stats(&entry.target()).await.ok()?.processes.pids;
            return usize::try_from(pids).ok().filter(|_| !entry.sandbox.status.hibernated);
        }
        let list = FileOperation::List { path: "/proc".to_owned(), depth: 1 };
        let (mut listing, mut count) =
            (self.service.files(&entry.target(), "", "0", &list).await.ok()?, 0);
        while let Some(FileReply::Entry(found)) = listing.next().await.ok()? {
            count += usize::from(found.path.trim_start_matches("/proc/").parse::<u32>().is_ok());
        }
        Some(count)
    }

    /// Counts a snapshot against the quota until the result is dropped.
    async fn reserve_snapshot(&self, namespace: &Namespace, id: &str) -> ApiResult<Arc<Reserved>> {
        let _guard = self.lock_snapshots(namespace).await;
        // The reservations are read first, so that a snapshot which ends meanwhile is still counted.
        let reserved =
            Vec::from_iter(self.reserved_snapshots.0.lock().iter().flat_map(Weak::upgrade));
        let own = reserved.into_iter().filter(|it| it.namespace == *namespace);
        let mut others: HashSet<_> = own.map(|it| it.id.clone()).collect();
        others.extend(self.snapshots(namespace).await?.iter().map(E2bSnapshot::id));
        others.remove(id);
        let max = self.settings.max_snapshots;
        if others.len() >= max {
            return Err(ApiError::over_limit(format_args!(
                "namespace {namespace} has reached its quota of {max} snapshots; delete some"
            )));
        }
        let reservation = Arc::new(Reserved { namespace: namespace.clone(), id: id.to_owned() });
        let mut all = self.reserved_snapshots.0.lock();
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(&reservation));
        Ok(reservation)
    }

    /// Expires snapshots, in one commit. The files of each are removed once no sandbox uses them.
    pub(crate) async fn expire_snapshots(&self, snapshots: &[Arc<Object>]) -> ApiResult<()> {
        let expired = Vec::from_iter(snapshots.iter().filter_map(|it| expired(it)));
        if !expired.is_empty() {
            self.service.apply_objects(expired, false).await?;
        }
        Ok(())
    }

    /// Expires what an earlier daemon left: the snapshots of forks, and those that were replaced.
    pub(crate) async fn expire_leftover_snapshots(&self) -> ApiResult<()> {
        let (mut names, everywhere) = (HashSet::new(), Namespace::default());
        let mut replaced = self.snapshots(&everywhere).await?;
        replaced.retain(|snapshot| !names.insert(snapshot.id()));
        let is_of_fork = |object: &Arc<Object>| {
            let own = &object.metadata;
            (own.source == Source::E2b && own.origin == Origin::Create)
                && !own.annotations.contains_key(E2B_SNAPSHOT)
                && ![BUILD_CACHE, TEMPLATE_LABEL].iter().any(|it| own.labels.contains_key(*it))
                && is_usable(object)
        };
        let mut leftovers =
            self.service.objects(Kind::Snapshot, &everywhere, &Selector::default()).await?;
        leftovers.retain(is_of_fork);
        leftovers.extend(replaced.into_iter().map(|it| it.object));
        self.expire_snapshots(&leftovers).await
    }
}

pub(crate) fn is_usable(object: &Object) -> bool {
    matches!(&object.body, Body::Snapshot(snapshot) if snapshot.check_usable(now()).is_ok())
        && object.metadata.deletion_timestamp.is_none()
}

/// The declaration that ends a snapshot's TTL.
fn expired(snapshot: &Object) -> Option<(String, Object)> {
    let Body::Snapshot(own) = &snapshot.body else { return None };
    let expired = Body::Snapshot(Box::new(Snapshot::of(&own.spec.sandbox_name, Some(0))));
    Some((snapshot.key().to_string(), Object::new(snapshot.metadata.clone(), expired)))
}
