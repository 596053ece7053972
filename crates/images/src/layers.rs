//! The directories of unpacked layers, and how long each lives.

use std::{
    collections::{HashMap, HashSet},
    fs, io, iter,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicUsize, Ordering},
    },
};

use cubelet_sandbox_core::{Context, Error, Result, adapter::DiskUsage};
use ring::rand::{SystemRandom, generate};
use tokio::{runtime::Handle, sync::watch};

use crate::{
    between_crash_points,
    digest::{Digest, to_hex},
    lock,
};

/// Removes directories in the background. What it misses counts as abandoned.
#[derive(Clone)]
pub(crate) struct Janitor {
    runtime: Handle,
    busy: watch::Sender<usize>,
    /// What is in use, or being removed. All else in the store's directories is abandoned.
    claimed: Arc<Mutex<HashSet<PathBuf>>>,
}

impl Janitor {
    pub(crate) fn new() -> Self {
        Self { runtime: Handle::current(), busy: watch::Sender::new(0), claimed: Arc::default() }
    }

    /// Answers whether nobody had claimed `path`.
    pub(crate) fn claim(&self, path: &Path) -> bool {
        lock(&self.claimed).insert(path.to_owned())
    }

    pub(crate) fn unclaim(&self, path: &Path) {
        lock(&self.claimed).remove(path);
    }

    pub(crate) fn is_claimed(&self, path: &Path) -> bool {
        lock(&self.claimed).contains(path)
    }

    pub(crate) fn discard(&self, path: PathBuf) {
        let janitor = self.clone();
        self.claim(&path);
        self.busy.send_modify(|count| *count += 1);
        self.runtime.spawn_blocking(move || {
            if let Err(error) = between_crash_points("remove layer", || cubelet_tree::remove(&path))
            {
                tracing::warn!(%error, "an unused directory stays until the next sweep");
            }
            janitor.unclaim(&path);
            janitor.busy.send_modify(|count| *count -= 1);
        });
    }

    /// Waits until all that was discarded is gone.
    pub(crate) async fn settled(&self) {
        let _ = self.busy.subscribe().wait_for(|count| *count == 0).await;
    }
}

/// A directory that is removed with its last user, unless something on disk still names it.
pub(crate) struct LayerDir {
    path: PathBuf,
    pins: AtomicUsize,
    janitor: Janitor,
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

impl Drop for LayerDir {
    fn drop(&mut self) {
        if *self.pins.get_mut() == 0 {
            self.janitor.discard(std::mem::take(&mut self.path));
        }
    }
}

/// A layer as it was unpacked on its parents.
pub(crate) struct Layer {
    pub(crate) dir: LayerDir,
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

/// Names a layer together with all below it. What a layer unpacks to depends on those: it takes
/// the owner and mode of the directories that it does not list from them.
pub(crate) fn chain_id(parent: Option<&Digest>, diff_id: &Digest) -> Digest {
    match parent {
        Some(parent) => Digest::of(format!("{parent} {diff_id}").as_bytes()),
        // Hashed too, so that no image can pass a chain ID off as the diff ID of its first layer.
        None => Digest::of(diff_id.as_str().as_bytes()),
    }
}

/// Whether a record's text can be the name of a layer's directory.
pub(crate) fn is_dir_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

/// Every layer on the machine.
pub(crate) struct Layers {
    dir: PathBuf,
    pub(crate) janitor: Janitor,
    by_chain: Mutex<HashMap<Digest, Weak<Layer>>>,
}

impl Layers {
    pub(crate) fn new(dir: PathBuf, janitor: Janitor) -> Self {
        Self { dir, janitor, by_chain: Mutex::default() }
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(crate) fn find(&self, chain_id: &Digest) -> Option<Arc<Layer>> {
        lock(&self.by_chain).get(chain_id)?.upgrade()
    }

    /// Takes charge of a directory that exists.
    pub(crate) fn adopt(&self, name: &str) -> LayerDir {
        let path = self.dir.join(name);
        self.janitor.claim(&path);
        LayerDir { path, pins: 0.into(), janitor: self.janitor.clone() }
    }

    /// Makes an empty directory. Its name is short, since a mount's options must fit in one page.
    pub(crate) fn create_dir(&self, prefix: &str) -> Result<LayerDir> {
        self.create(prefix, |path| fs::create_dir(path))
    }

    /// Makes a link to a directory that another program keeps. Only the link is ever removed.
    pub(crate) fn create_link(&self, target: &Path) -> Result<LayerDir> {
        self.create("", |path| std::os::unix::fs::symlink(target, path))
    }

    fn create(&self, prefix: &str, make: impl Fn(&Path) -> io::Result<()>) -> Result<LayerDir> {
        loop {
            let random = generate::<[u8; 4]>(&SystemRandom::new())
                .map_err(|_| Error::internal("cannot name a layer: no random numbers"))?;
            let name = format!("{prefix}{}", to_hex(&random.expose()));
            let path = self.dir.join(&name);
            if !self.janitor.claim(&path) {
                continue;
            }
            match make(&path).inspect_err(|_| self.janitor.unclaim(&path)) {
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

    /// Offers a finished layer to other images. If an equal one came first, that is the answer.
    pub(crate) fn share(&self, layer: Layer) -> Arc<Layer> {
        let mut by_chain = lock(&self.by_chain);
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
