//! Which images there are, what they are called, and which sandboxes hold them.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, Mutex},
    time::SystemTime,
};

use cubelet_sandbox_core::{
    Context, Error, ErrorKind, Result, SandboxId, Timestamp,
    adapter::{Image, ImageConfig},
};

use crate::{
    digest::Digest,
    layers::{Layer, Layers, chain_id},
    lock,
    records::{ImageRecord, LayerRecord, NameRecord, Records},
    reference::Target,
};

/// An image whose layers are unpacked, and that the catalog may not have yet.
pub(crate) struct Unpacked {
    pub(crate) id: Digest,
    pub(crate) config: ImageConfig,
    pub(crate) top: Arc<Layer>,
    pub(crate) names: Vec<String>,
}

#[derive(Clone)]
struct Entry {
    added_at: Timestamp,
    config: ImageConfig,
    top: Arc<Layer>,
}

/// A sandbox's need for an image: through one root filesystem or, with none, until its release.
#[derive(PartialEq, Eq)]
struct Hold {
    image: Digest,
    rootfs: Option<String>,
}

#[derive(Default)]
struct Index {
    images: BTreeMap<Digest, Entry>,
    names: BTreeMap<String, Digest>,
    holds: HashMap<SandboxId, Vec<Hold>>,
}

/// Look-ups and holds touch only memory. Changes block on the disk, one at a time.
pub(crate) struct Catalog {
    index: Mutex<Index>,
    changing: Mutex<()>,
    images: Records,
    names: Records,
    layers: Arc<Layers>,
}

impl Catalog {
    /// Reads the records. Also answers with the layer directories that they name, unless a damaged
    /// record leaves that in doubt.
    pub(crate) fn load(
        images: Records,
        names: Records,
        layers: Arc<Layers>,
    ) -> Result<(Self, Option<HashSet<String>>)> {
        let (image_records, name_records) = (images.read_all()?, names.read_all::<NameRecord>()?);
        let mut index = Index::default();
        let (mut used, mut complete) = (HashSet::new(), true);
        for record in image_records {
            match record.and_then(|record| restore(record, &layers, &mut used)) {
                Ok((id, entry)) => drop(index.images.insert(id, entry)),
                Err(error) => {
                    tracing::warn!(%error, "ignoring an image: pull it again, or delete the file");
                    complete = false;
                }
            }
        }
        for record in name_records {
            match record {
                Ok(NameRecord { name, image }) if index.images.contains_key(&image) => {
                    index.names.insert(name, image);
                }
                Ok(_) => {}
                Err(error) => tracing::warn!(%error, "ignoring an image's name"),
            }
        }
        let catalog = Self { index: index.into(), changing: Mutex::new(()), images, names, layers };
        Ok((catalog, complete.then_some(used)))
    }

    pub(crate) fn list(&self) -> Vec<Image> {
        let index = lock(&self.index);
        index.images.keys().filter_map(|id| index.describe(id)).collect()
    }

    /// Finds an image and, in the same step, holds it.
    pub(crate) fn find(&self, target: &Target, holder: Option<SandboxId>) -> Result<Option<Image>> {
        let mut index = lock(&self.index);
        let Some((id, _)) = index.resolve(target)? else { return Ok(None) };
        if let Some(holder) = holder {
            index.hold(holder, Hold { image: id.clone(), rootfs: None });
        }
        Ok(index.describe(&id))
    }

    /// Holds an image for a root filesystem, and answers with its top layer.
    pub(crate) fn hold(&self, sandbox: SandboxId, rootfs: &str, id: Digest) -> Option<Arc<Layer>> {
        let mut index = lock(&self.index);
        let top = index.images.get(&id)?.top.clone();
        index.hold(sandbox, Hold { image: id, rootfs: Some(rootfs.to_owned()) });
        Some(top)
    }

    /// Drops the hold of one root filesystem or, with none, all of the sandbox's.
    pub(crate) fn release(&self, sandbox: SandboxId, rootfs: Option<&str>) {
        let mut index = lock(&self.index);
        let Some(holds) = index.holds.get_mut(&sandbox) else { return };
        holds.retain(|hold| rootfs.is_some() && hold.rootfs.as_deref() != rootfs);
        if holds.is_empty() {
            index.holds.remove(&sandbox);
        }
    }

    /// Makes an image durable, and moves its names to it.
    pub(crate) fn add(&self, image: Unpacked) -> Result<Image> {
        let Unpacked { id, config, top, names } = image;
        let _changing = lock(&self.changing);
        let is_new = !lock(&self.index).images.contains_key(&id);
        let entry = Entry { added_at: SystemTime::now().into(), config, top };
        let mut written = if is_new { self.write_image(&id, &entry) } else { Ok(()) };
        let mut moved = Vec::new();
        for name in names {
            if written.is_ok() && lock(&self.index).names.get(&name) != Some(&id) {
                let record = NameRecord { name, image: id.clone() };
                written = self.names.write(&name_key(&record.name), &record);
                moved.extend(written.is_ok().then_some((record.name, record.image)));
            }
        }
        if is_new && written.is_err() && moved.is_empty() {
            // If even this fails, the pins stay, since the record may be there.
            let _ = self.delete_image(&id, &entry);
        } else {
            let mut index = lock(&self.index);
            index.images.entry(id.clone()).or_insert(entry);
            index.names.extend(moved);
        }
        written?;
        lock(&self.index).describe(&id).ok_or_else(|| Error::internal("the new image is missing"))
    }

    /// Removes a name, and the image with its last name. Answers whether there was one.
    pub(crate) fn remove(&self, target: &Target) -> Result<bool> {
        let _changing = lock(&self.changing);
        let mut index = lock(&self.index);
        let Some((id, name)) = index.resolve(target)? else { return Ok(false) };
        let all_names = index.names_of(&id);
        let doomed = name.map_or_else(|| all_names.clone(), |name| vec![name]);
        let mut entry = None;
        if doomed.len() == all_names.len() {
            index.refuse_if_held(&id)?;
            // Out of the index first, so that no sandbox takes it while its files go.
            entry = index.images.remove(&id);
        }
        drop(index);

        let deleted = (|| {
            for name in &doomed {
                self.names.delete(&name_key(name))?;
                lock(&self.index).names.remove(name);
            }
            entry.as_ref().map_or(Ok(()), |entry| self.delete_image(&id, entry))
        })();
        if let (Err(_), Some(entry)) = (&deleted, entry) {
            lock(&self.index).images.insert(id, entry);
        }
        deleted.map(|()| true)
    }

    fn write_image(&self, id: &Digest, entry: &Entry) -> Result<()> {
        let mut layers = Vec::new();
        for layer in entry.top.stack() {
            layer.dir.pin();
            let (dir, diff_id) = (layer.dir.name(), layer.diff_id.clone());
            layers.push(LayerRecord { dir, diff_id, size_bytes: layer.size_bytes });
        }
        layers.reverse();
        // One flush of the filesystem costs far less than one for each file.
        cubelet_tree::open(self.layers.dir())
            .and_then(|dir| Ok(rustix::fs::syncfs(dir)?))
            .context(|| format!("cannot flush {}", self.layers.dir().display()))?;
        let (added_at, config) = (entry.added_at, entry.config.clone());
        self.images.write(id, &ImageRecord { id: id.clone(), added_at, config, layers })
    }

    fn delete_image(&self, id: &Digest, entry: &Entry) -> Result<()> {
        self.images.delete(id)?;
        entry.top.stack().for_each(|layer| layer.dir.unpin());
        Ok(())
    }
}

fn name_key(name: &str) -> Digest {
    Digest::of(name.as_bytes())
}

fn restore(
    record: ImageRecord,
    layers: &Layers,
    used: &mut HashSet<String>,
) -> Result<(Digest, Entry)> {
    let damaged = || Error::internal(format_args!("the record of {} is damaged", record.id));
    let is_name = |dir: &str| !dir.is_empty() && dir.bytes().all(|b| b.is_ascii_alphanumeric());
    if !record.layers.iter().all(|layer| is_name(&layer.dir)) {
        return Err(damaged());
    }
    let mut top: Option<Arc<Layer>> = None;
    for LayerRecord { dir, diff_id, size_bytes } in record.layers {
        let chain_id = chain_id(top.as_ref().map(|parent| &parent.chain_id), &diff_id);
        let layer = layers.find(&chain_id).unwrap_or_else(|| {
            let dir = layers.adopt(&dir);
            layers.share(Layer { dir, diff_id, chain_id, size_bytes, parent: top.take() })
        });
        layer.dir.pin();
        used.insert(dir);
        top = Some(layer);
    }
    let top = top.ok_or_else(damaged)?;
    Ok((record.id, Entry { added_at: record.added_at, config: record.config, top }))
}

impl Index {
    /// The image that `target` stands for and, if it did so as a name, that name.
    fn resolve(&self, target: &Target) -> Result<Option<(Digest, Option<String>)>> {
        let prefix = match target {
            Target::Host => None,
            Target::Id(prefix) => Some(prefix),
            Target::Name { reference, id_prefix } => {
                let name = reference.to_string();
                match self.names.get(&name).filter(|id| self.images.contains_key(id)) {
                    Some(id) => return Ok(Some((id.clone(), Some(name)))),
                    None => id_prefix.as_ref(),
                }
            }
        };
        let Some(prefix) = prefix else { return Ok(None) };
        let mut matches = self.images.keys().filter(|id| id.hex().starts_with(prefix));
        match (matches.next(), matches.next()) {
            (Some(_), Some(_)) => Err(Error::invalid(format_args!(
                "several image IDs start with {prefix}: give more digits"
            ))),
            (only, _) => Ok(only.map(|id| (id.clone(), None))),
        }
    }

    fn names_of(&self, id: &Digest) -> Vec<String> {
        self.names.iter().filter(|(_, named)| *named == id).map(|(name, _)| name.clone()).collect()
    }

    fn describe(&self, id: &Digest) -> Option<Image> {
        let entry = self.images.get(id)?;
        let mut image = Image::default();
        image.id = id.to_string();
        image.names = self.names_of(id);
        image.size_bytes = entry.top.stack_bytes();
        image.added_at = entry.added_at;
        image.config = entry.config.clone();
        Some(image)
    }

    fn hold(&mut self, sandbox: SandboxId, hold: Hold) {
        let holds = self.holds.entry(sandbox).or_default();
        if !holds.contains(&hold) {
            holds.push(hold);
        }
    }

    fn refuse_if_held(&self, id: &Digest) -> Result<()> {
        match self.holds.iter().find(|(_, holds)| holds.iter().any(|hold| hold.image == *id)) {
            Some((sandbox, _)) => Err(Error::new(
                ErrorKind::FailedPrecondition,
                format_args!("sandbox {sandbox} uses it; remove that sandbox first"),
            )),
            None => Ok(()),
        }
    }
}
