//! The catalog of snapshots, and the sandboxes that hold them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    path::PathBuf,
    sync::Arc,
};

use cubelet_sandbox_core::{Error, ErrorKind, Result, SandboxId, Timestamp, launch::IdMap};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{
    disk::SnapshotDisk,
    layer::{self, LayerRecord, SnapshotLayer},
};
use crate::{
    catalog::{Catalog, no_such_image},
    digest, excerpt,
    holds::Holds,
    host,
    layers::{LayerStack, Layers},
    records::Records,
};

/// One container of one snapshot, as an image. Its text is an image ID that no reference can spell.
#[derive(derive_more::Display)]
#[display("snapshot://{snapshot}/{container}")]
pub(crate) struct SnapshotImage {
    pub(crate) snapshot: SandboxId,
    pub(crate) container: String,
}

impl SnapshotImage {
    pub(crate) fn parse(id: &str) -> Option<Self> {
        let (snapshot, container) = id.strip_prefix("snapshot://")?.split_once('/')?;
        Some(Self { snapshot: snapshot.parse().ok()?, container: container.to_owned() })
    }
}

/// The files of one container of a snapshot.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ContainerFiles<Layer = Arc<SnapshotLayer>> {
    /// The ID of the image below.
    pub(crate) image: String,
    /// The snapshot's layers, by the target of their overlay, topmost first.
    pub(super) changes: BTreeMap<String, Vec<Layer>>,
    pub(super) taken_at: Timestamp,
    /// The high IDs that own files in `changes`, except on disks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) high_ids: Vec<u32>,
}

impl<Layer> ContainerFiles<Layer> {
    /// Converts between layers and their records.
    fn map<T>(self, mut convert: impl FnMut(Layer) -> T) -> ContainerFiles<T> {
        let Self { image, changes, taken_at, high_ids } = self;
        let stack =
            |(target, stack): (_, Vec<_>)| (target, stack.into_iter().map(&mut convert).collect());
        let changes = changes.into_iter().map(stack).collect();
        ContainerFiles { image, changes, taken_at, high_ids }
    }
}

impl ContainerFiles {
    pub(super) fn on(image: String) -> Self {
        Self { image, changes: BTreeMap::new(), taken_at: Timestamp::default(), high_ids: vec![] }
    }

    /// The snapshot's layers at `target`, with their disks mounted.
    pub(crate) fn open_at(&self, target: &str) -> Result<LayerStack> {
        layer::open(self.changes.get(target).map_or(&[], Vec::as_slice))
    }

    /// Adds a layer on top.
    pub(super) fn push(&mut self, target: String, layer: Arc<SnapshotLayer>) {
        self.changes.entry(target).or_default().insert(0, layer);
    }

    pub(super) fn add_owners(&mut self, owners: BTreeSet<u32>) {
        self.high_ids = IdMap::select(owners.into_iter().chain(self.high_ids.drain(..)));
    }

    /// The high IDs that own files in any layer.
    pub(super) fn owners(&self) -> impl Iterator<Item = u32> {
        self.disks().flat_map(|disk| disk.contents().high_ids).chain(self.high_ids.iter().copied())
    }

    pub(super) fn disks(&self) -> impl Iterator<Item = &Arc<SnapshotDisk>> {
        self.all_changes().filter_map(|layer| layer.disk())
    }

    /// The layers that the snapshot added.
    pub(super) fn top_layers(&self) -> impl Iterator<Item = &Arc<SnapshotLayer>> {
        self.changes.values().filter_map(|stack| stack.first())
    }

    pub(super) fn all_changes(&self) -> impl Iterator<Item = &Arc<SnapshotLayer>> {
        self.changes.values().flatten()
    }
}

/// The files of each container, by its name.
pub(super) type Containers = BTreeMap<String, Arc<ContainerFiles>>;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    /// The snapshot is not committed yet, and a crash loses it.
    #[default]
    Captured,
    Committed,
    /// The snapshot is deleted once no sandbox holds it.
    Removed,
}

#[derive(Default)]
struct Entry {
    stage: Stage,
    containers: Containers,
}

#[derive(Default)]
struct Index {
    snapshots: HashMap<SandboxId, Entry>,
    holds: Holds<SandboxId>,
}

#[derive(Serialize, Deserialize)]
struct SnapshotRecord {
    id: SandboxId,
    containers: BTreeMap<String, ContainerFiles<LayerRecord>>,
}

/// Lookups and holds touch only memory. Changes of records wait for the disk, one at a time.
pub(crate) struct SnapshotCatalog {
    index: Mutex<Index>,
    write_lock: Mutex<()>,
    records: Records,
}

/// The record of a removed snapshot is only renamed, which needs no space.
fn key(id: SandboxId, stage: Stage) -> String {
    if stage == Stage::Removed { format!("{id}.removed") } else { id.to_string() }
}

fn unknown(id: SandboxId) -> Error {
    Error::new(ErrorKind::NotFound, format!("the files of snapshot {id} are not on this machine"))
}

fn removed_meanwhile() -> Error {
    Error::new(ErrorKind::Aborted, "the snapshot was removed while it was being taken")
}

impl SnapshotCatalog {
    /// Reads the records. Also returns whether none is damaged.
    pub(crate) fn load(
        records: Records,
        layers: &Layers,
        catalog: &Catalog,
    ) -> Result<(Self, bool)> {
        let (mut index, mut is_intact) = (Index::default(), true);
        let mut disks = HashMap::new();
        let mut restore = |record| {
            let layer = SnapshotLayer::restore(record, layers, &mut disks);
            layer.dir.pin();
            layer
        };
        for record in records.read_all()? {
            let SnapshotRecord { id, containers } = match record.and_then(check) {
                Ok(record) => record,
                Err(error) => {
                    tracing::warn!(%error, "ignoring a snapshot: restore or delete the file");
                    is_intact = false;
                    continue;
                }
            };
            let is_removed = records.has(&key(id, Stage::Removed));
            let stage = if is_removed { Stage::Removed } else { Stage::Committed };
            let mut entry = Entry { stage, containers: Containers::new() };
            for (name, files) in containers {
                if let Ok(image) = digest::parse(&files.image) {
                    catalog.hold_for_snapshot(id, &image);
                }
                entry.containers.insert(name, files.map(&mut restore).into());
            }
            index.snapshots.insert(id, entry);
        }
        Ok((Self { index: index.into(), write_lock: Mutex::new(()), records }, is_intact))
    }

    pub(crate) fn restore_hold(&self, sandbox: SandboxId, rootfs: &str, snapshot: SandboxId) {
        self.index.lock().holds.add(sandbox, Some(rootfs), snapshot);
    }

    /// The snapshots that are not removed.
    pub(crate) fn ids(&self) -> Vec<SandboxId> {
        let index = self.index.lock();
        let present = index.snapshots.iter().filter(|(_, entry)| entry.stage != Stage::Removed);
        present.map(|(id, _)| *id).collect()
    }

    /// The snapshots that were committed and still take space.
    pub(super) fn stored(&self) -> Vec<(SandboxId, Containers)> {
        let index = self.index.lock();
        let stored = index.snapshots.iter().filter(|(_, entry)| entry.stage != Stage::Captured);
        stored.map(|(id, entry)| (*id, entry.containers.clone())).collect()
    }

    /// The disks of all snapshots.
    pub(crate) fn disks(&self) -> Vec<Arc<SnapshotDisk>> {
        disks_of(self.index.lock().snapshots.values())
    }

    /// The disks of the snapshots that a sandbox's root filesystems are based on.
    pub(super) fn disks_below(&self, sandbox: SandboxId) -> Vec<Arc<SnapshotDisk>> {
        let index = self.index.lock();
        disks_of(index.holds.below_rootfs(sandbox).filter_map(|id| index.snapshots.get(id)))
    }

    /// The directories of a snapshot's layers. `None` if it is unfinished, since a copy that failed
    /// has left some that no entry names.
    pub(super) fn dirs(&self, id: SandboxId) -> Option<HashSet<PathBuf>> {
        let index = self.index.lock();
        let Some(entry) = index.snapshots.get(&id) else { return Some(HashSet::new()) };
        let layers = entry.containers.values().flat_map(|files| files.all_changes());
        let dirs = layers.map(|layer| layer.dir.path().to_owned());
        (entry.stage != Stage::Captured).then(|| dirs.collect())
    }

    /// Finds a container's files. A removed snapshot is there only for those who hold it.
    pub(super) fn find(
        &self,
        image: &SnapshotImage,
        holder: Option<SandboxId>,
    ) -> Result<Arc<ContainerFiles>> {
        self.index.lock().find(image, holder)
    }

    /// Finds a container's files and atomically holds them.
    pub(crate) fn hold(
        &self,
        image: &SnapshotImage,
        sandbox: SandboxId,
        rootfs: Option<&str>,
    ) -> Result<Arc<ContainerFiles>> {
        let mut index = self.index.lock();
        let files = index.find(image, Some(sandbox))?;
        index.holds.add(sandbox, rootfs, image.snapshot);
        if rootfs.is_none() {
            // A sandbox starts from one snapshot at a time, which a rollback replaces.
            index.holds.release_direct(sandbox, &image.snapshot);
        }
        Ok(files)
    }

    /// Ends the hold of one root filesystem or, with `None`, all of the sandbox's.
    pub(crate) fn release(&self, sandbox: SandboxId, rootfs: Option<&str>, catalog: &Catalog) {
        let mut index = self.index.lock();
        let is_due =
            !index.holds.release(sandbox, rootfs).is_empty() && index.next_to_delete().is_some();
        drop(index);
        if is_due {
            self.finish_removals(catalog);
        }
    }

    /// Registers a snapshot before it has any file.
    pub(super) fn begin(&self, id: SandboxId) -> Result<()> {
        if self.index.lock().snapshots.entry(id).or_default().stage != Stage::Captured {
            let why = format!("snapshot {id} is already committed");
            return Err(Error::new(ErrorKind::AlreadyExists, why));
        }
        Ok(())
    }

    pub(super) fn add(
        &self,
        image: SnapshotImage,
        files: ContainerFiles,
        catalog: &Catalog,
    ) -> Result<()> {
        let mut index = self.index.lock();
        let entry =
            index.snapshots.get_mut(&image.snapshot).filter(|it| it.stage == Stage::Captured);
        let entry = entry.ok_or_else(removed_meanwhile)?;
        if files.image != host::ID
            && !catalog.hold_for_snapshot(image.snapshot, &digest::parse(&files.image)?)
        {
            return Err(no_such_image(&files.image));
        }
        entry.containers.insert(image.container, files.into());
        Ok(())
    }

    /// The captured containers of a snapshot, and whether it is committed.
    pub(super) fn captured(&self, id: SandboxId) -> Result<(Containers, bool)> {
        let index = self.index.lock();
        let entry = (index.snapshots.get(&id))
            .filter(|entry| entry.stage != Stage::Removed && !entry.containers.is_empty())
            .ok_or_else(|| unknown(id))?;
        Ok((entry.containers.clone(), entry.stage == Stage::Committed))
    }

    /// Writes the record of a snapshot whose layers are flushed.
    pub(super) fn commit(&self, id: SandboxId, containers: Containers) -> Result<()> {
        let record = record(id, &containers);
        let _writing = self.write_lock.lock();
        match self.index.lock().snapshots.get(&id).map(|entry| entry.stage) {
            Some(Stage::Captured) => {}
            Some(Stage::Committed) => return Ok(()),
            Some(Stage::Removed) | None => return Err(removed_meanwhile()),
        }
        let key = key(id, Stage::Committed);
        let written = self.records.write(&key, &record);
        // A record that may be there keeps its layers.
        if written.is_ok() || self.records.delete(&key).is_err() {
            containers.values().flat_map(|files| files.all_changes()).for_each(|it| it.dir.pin());
            self.index.lock().snapshots.insert(id, Entry { stage: Stage::Committed, containers });
        }
        written
    }

    pub(super) fn remove(&self, id: SandboxId, catalog: &Catalog) -> Result<()> {
        let _writing = self.write_lock.lock();
        let mut index = self.index.lock();
        let is_held = index.is_held(id);
        let Some(entry) = index.snapshots.get_mut(&id) else { return Ok(()) };
        // From here on, no other sandbox can take it.
        let stage = std::mem::replace(&mut entry.stage, Stage::Removed);
        if stage == Stage::Captured {
            index.snapshots.remove(&id);
            catalog.release_snapshot(id);
            return Ok(());
        }
        drop(index);
        let removed = match (is_held, stage) {
            (false, _) => self.delete(id, stage, catalog),
            (true, Stage::Removed) => Ok(()),
            (true, _) => self.records.rename(&key(id, stage), &key(id, Stage::Removed)),
        };
        if removed.is_err() && self.records.has(&key(id, stage)) {
            self.index.lock().snapshots.entry(id).and_modify(|entry| entry.stage = stage);
        }
        removed
    }

    /// Deletes the removed snapshots that no sandbox holds any more.
    pub(crate) fn finish_removals(&self, catalog: &Catalog) {
        let _writing = self.write_lock.lock();
        let next = || self.index.lock().next_to_delete();
        while let Some(id) = next() {
            if let Err(error) = self.delete(id, Stage::Removed, catalog) {
                return tracing::warn!(%error, "the files of a removed snapshot stay for now");
            }
        }
    }

    fn delete(&self, id: SandboxId, stage: Stage, catalog: &Catalog) -> Result<()> {
        self.records.delete(&key(id, stage))?;
        let entry = self.index.lock().snapshots.remove(&id).unwrap_or_default();
        let changes = entry.containers.values().flat_map(|files| files.all_changes());
        changes.for_each(|change| change.dir.unpin());
        catalog.release_snapshot(id);
        Ok(())
    }
}

impl Index {
    fn is_held(&self, id: SandboxId) -> bool {
        self.holds.any_holder(&id).is_some()
    }

    fn next_to_delete(&self) -> Option<SandboxId> {
        let removed = self.snapshots.iter().filter(|(_, entry)| entry.stage == Stage::Removed);
        removed.map(|(id, _)| *id).find(|id| !self.is_held(*id))
    }

    fn find(
        &self,
        image: &SnapshotImage,
        holder: Option<SandboxId>,
    ) -> Result<Arc<ContainerFiles>> {
        let SnapshotImage { snapshot, container } = image;
        let is_holder = self.holds.is_held_by(holder, snapshot);
        let entry =
            self.snapshots.get(snapshot).filter(|it| it.stage == Stage::Committed || is_holder);
        let containers = &entry.ok_or_else(|| unknown(*snapshot))?.containers;
        containers.get(container).cloned().ok_or_else(|| {
            let names = containers.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            let why = format!("the snapshot has no container {}, only {names}", excerpt(container));
            Error::new(ErrorKind::NotFound, why)
        })
    }
}

fn disks_of<'a>(entries: impl Iterator<Item = &'a Entry>) -> Vec<Arc<SnapshotDisk>> {
    let disks = entries.flat_map(|entry| entry.containers.values()).flat_map(|files| files.disks());
    let by_dir: BTreeMap<_, _> = disks.map(|disk| (disk.dir.path(), disk)).collect();
    by_dir.into_values().cloned().collect()
}

fn record(id: SandboxId, containers: &Containers) -> SnapshotRecord {
    let files = |files: &ContainerFiles| files.clone().map(|layer| layer.record());
    let containers = containers.iter().map(|(name, it)| (name.clone(), files(it))).collect();
    SnapshotRecord { id, containers }
}

fn check(record: SnapshotRecord) -> Result<SnapshotRecord> {
    let is_intact = |files: &ContainerFiles<LayerRecord>| {
        SnapshotImage::parse(&files.image).is_none()
            && files.changes.values().flatten().all(LayerRecord::is_intact)
    };
    if !record.containers.values().all(is_intact) {
        return Err(Error::internal(format_args!("the record of {} is damaged", record.id)));
    }
    Ok(record)
}
