//! The directories of unpacked layers, and their lifetimes.

use std::{
    collections::{HashMap, HashSet},
    fs, io, iter,
    path::{Path, PathBuf},
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering},
    },
};

use cubelet_disk::LoopDisk;
use cubelet_sandbox_core::{Context, Error, Result, adapter::DiskUsage};
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::watch};

use crate::{
    between_crash_points,
    digest::{self, Digest},
};

/// Removes directories in the background. One that it fails to remove counts as abandoned.
#[derive(Clone)]
pub(crate) struct Remover {
    runtime: Handle,
    removing: watch::Sender<HashSet<PathBuf>>,
    /// The paths that are in use or being removed. Any other in the store's directories is
    /// abandoned.
    claimed: Arc<Mutex<HashSet<PathBuf>>>,
}

impl Remover {
    pub(crate) fn new() -> Self {
        Self { runtime: Handle::current(), removing: Default::default(), claimed: Arc::default() }
    }

    /// Returns whether nobody had claimed `path`.
    pub(crate) fn claim(&self, path: &Path) -> bool {
        self.claimed.lock().insert(path.to_owned())
    }

    pub(crate) fn unclaim(&self, path: &Path) {
        self.claimed.lock().remove(path);
    }

    pub(crate) fn is_claimed(&self, path: &Path) -> bool {
        self.claimed.lock().contains(path)
    }

    pub(crate) fn remove_later(&self, path: PathBuf) {
        let remover = self.clone();
        self.claim(&path);
        self.removing.send_modify(|paths| _ = paths.insert(path.clone()));
        self.runtime.spawn_blocking(move || {
            if let Err(error) = between_crash_points("remove layer", || cubelet_tree::remove(&path))
            {
                tracing::warn!(%error, "an unused directory stays until the next search for orphans");
            }
            remover.unclaim(&path);
            remover.removing.send_modify(|paths| _ = paths.remove(&path));
        });
    }

    /// Waits until none of `paths` is being removed.
    pub(crate) async fn wait_for(&self, paths: &HashSet<PathBuf>) {
        let _ = self.removing.subscribe().wait_for(|removing| removing.is_disjoint(paths)).await;
    }

    /// Waits for the removals that have begun. Later ones could keep a caller waiting for ever.
    pub(crate) async fn wait_for_current(&self) {
        let current = self.removing.borrow().clone();
        self.wait_for(&current).await;
    }
}

/// A directory that is removed when it is dropped, unless it is pinned because a record names it.
pub(crate) struct LayerDir {
    path: PathBuf,
    pins: AtomicUsize,
    remover: Remover,
}

impl LayerDir {
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub(crate) fn pin(&self) {
        self.pins.fetch_add(1, Ordering::SeqCst);
    }

    pub(crate) fn unpin(&self) {
        self.pins.fetch_sub(1, Ordering::SeqCst);
    }
}

impl PartialEq for LayerDir {
    fn eq(&self, other: &Self) -> bool {
        self.path == other.path
    }
}

impl Drop for LayerDir {
    fn drop(&mut self) {
        if *self.pins.get_mut() == 0 {
            self.remover.remove_later(std::mem::take(&mut self.path));
        }
    }
}

/// The directories of some layers, topmost first. They are valid only while this value lives, since
/// it keeps the disks mounted that they are on.
#[derive(Default)]
pub(crate) struct LayerStack {
    dirs: Vec<PathBuf>,
    disks: Vec<Arc<LoopDisk>>,
}

impl LayerStack {
    /// Adds a layer at the bottom.
    pub(crate) fn push(&mut self, dir: PathBuf, disk: Option<Arc<LoopDisk>>) {
        self.dirs.push(dir);
        self.disks.extend(disk);
    }

    /// These layers on top of plain directories.
    pub(crate) fn on(mut self, below: Vec<PathBuf>) -> Self {
        self.dirs.extend(below);
        self
    }

    pub(crate) fn dirs(&self) -> &[PathBuf] {
        &self.dirs
    }

    pub(crate) fn disks(&self) -> &[Arc<LoopDisk>] {
        &self.disks
    }
}

/// A layer as it was unpacked on its parents.
pub(crate) struct Layer {
    /// A built image shares it with the snapshots of its steps.
    pub(crate) dir: Arc<LayerDir>,
    pub(crate) diff_id: Digest,
    pub(crate) chain_id: Digest,
    pub(crate) size_bytes: u64,
    pub(crate) usage: DiskUsage,
    pub(crate) parent: Option<Arc<Layer>>,
}

impl Layer {
    /// This layer, then those below it.
    pub(crate) fn stack(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |layer| layer.parent.as_deref())
    }

    /// The directories of [`Self::stack`].
    pub(crate) fn dirs(&self) -> Vec<PathBuf> {
        self.stack().map(|layer| layer.dir.path().to_owned()).collect()
    }

    pub(crate) fn stack_bytes(&self) -> u64 {
        self.stack().map(|layer| layer.size_bytes).sum()
    }
}

/// Identifies a layer together with all below it. Its unpacked content depends on those, since the
/// directories that it does not list get their owner and mode from them.
pub(crate) fn chain_id(parent: Option<&Digest>, diff_id: &Digest) -> Digest {
    match parent {
        Some(parent) => digest::sha256(format!("{parent} {diff_id}")),
        // Hashed too, so that no image can pass a chain ID off as the diff ID of its first layer.
        None => digest::sha256(diff_id.to_string()),
    }
}

/// Whether a record's text can be the name of a layer's directory.
pub(crate) fn is_dir_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

/// Every layer on the machine.
pub(crate) struct Layers {
    dir: PathBuf,
    pub(crate) remover: Remover,
    by_chain: Mutex<HashMap<Digest, Weak<Layer>>>,
    /// The directories that records named at the start, by name.
    restored: Mutex<HashMap<String, Weak<LayerDir>>>,
}

impl Layers {
    pub(crate) fn new(dir: PathBuf, remover: Remover) -> Self {
        Self { dir, remover, by_chain: Mutex::default(), restored: Mutex::default() }
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(crate) fn find(&self, chain_id: &Digest) -> Option<Arc<Layer>> {
        self.by_chain.lock().get(chain_id)?.upgrade()
    }

    /// Takes ownership of an existing directory.
    pub(crate) fn adopt(&self, name: &str) -> LayerDir {
        let path = self.dir.join(name);
        self.remover.claim(&path);
        LayerDir { path, pins: 0.into(), remover: self.remover.clone() }
    }

    /// Like [`Self::adopt`], for a directory that several records may name.
    pub(crate) fn restore(&self, name: &str) -> Arc<LayerDir> {
        let mut restored = self.restored.lock();
        let dir = restored.get(name).and_then(Weak::upgrade);
        let dir = dir.unwrap_or_else(|| self.adopt(name).into());
        restored.insert(name.to_owned(), Arc::downgrade(&dir));
        dir
    }

    /// Makes an empty directory. Its name is short, since a mount's options must fit in one page.
    pub(crate) fn create_dir(&self, prefix: &str) -> Result<LayerDir> {
        self.create(prefix, |path| fs::create_dir(path))
    }

    /// Makes a link to an external layer. Only the link is ever removed.
    pub(crate) fn create_link(&self, target: &Path) -> Result<LayerDir> {
        self.create("", |path| std::os::unix::fs::symlink(target, path))
    }

    fn create(&self, prefix: &str, make: impl Fn(&Path) -> io::Result<()>) -> Result<LayerDir> {
        loop {
            let name = format!("{prefix}{:08x}", getrandom::u32().map_err(Error::internal)?);
            let path = self.dir.join(&name);
            if !self.remover.claim(&path) {
                continue;
            }
            match make(&path).inspect_err(|_| self.remover.unclaim(&path)) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => {
                    made.context(|| format!("cannot make a layer in {}", self.dir.display()))?;
                    return Ok(self.adopt(&name));
                }
            }
        }
    }

    /// One flush of the filesystem costs far less than one for each file.
    pub(crate) fn flush(&self) -> Result<()> {
        cubelet_tree::open(&self.dir)
            .and_then(|dir| Ok(rustix::fs::syncfs(dir)?))
            .context(|| format!("cannot flush {}", self.dir.display()))
    }

    /// Makes a finished layer available to other images. Returns the earlier one if there is an
    /// equal layer.
    pub(crate) fn share(&self, layer: Layer) -> Arc<Layer> {
        let mut by_chain = self.by_chain.lock();
        if let Some(first) = by_chain.get(&layer.chain_id).and_then(Weak::upgrade) {
            return first;
        }
        if by_chain.len() == by_chain.capacity() {
            by_chain.retain(|_, layer| layer.strong_count() > 0);
        }
        let layer = Arc::new(layer);
        by_chain.insert(layer.chain_id.clone(), Arc::downgrade(&layer));
        layer
    }
}
