//! The parts of an open store: its catalogs, layers and root filesystems.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use cubelet_sandbox_core::{Context, Error, Result, SandboxId, Timestamp};
use cubelet_tree::list_dir;

use crate::{
    Settings,
    catalog::{Catalog, no_such_image},
    digest,
    disk::SandboxDisks,
    host::{self, Host},
    layers::{Layers, Remover},
    records::Records,
    rootfs::{self, Base, Lower, RootFsDirs},
    snapshot::{Captures, SnapshotCatalog, SnapshotImage, SnapshotMounts, trim_later},
};

/// How long an earlier owner of the directory gets to finish exiting.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// Everything in the store except the registry client.
pub(crate) struct State {
    pub(crate) settings: Settings,
    pub(crate) catalog: Catalog,
    pub(crate) layers: Arc<Layers>,
    /// The directory for temporary files, which have no names. It is also emptied at each start.
    pub(crate) scratch: PathBuf,
    pub(crate) host: Host,
    pub(crate) rootfs: RootFsDirs,
    pub(crate) snapshots: SnapshotCatalog,
    pub(crate) snapshot_mounts: SnapshotMounts,
    pub(crate) captures: Captures,
    /// Whether the filesystem has reflinks. The first large snapshot finds out.
    pub(crate) can_share_blocks: OnceLock<bool>,
    /// No record is damaged, so a layer that none names is abandoned.
    pub(crate) knows_all_layers: bool,
    pub(crate) created_at: Timestamp,
    _lock: File,
}

impl State {
    pub(crate) fn load(dir: &Path, settings: Settings, remover: Remover) -> Result<Self> {
        let opening = || format!("cannot open the image store {}", dir.display());
        let dir = make_directories(dir).context(opening)?;
        let lock = take_lock(&dir).context(opening)?;
        let created_at = lock.metadata().and_then(|lock| lock.modified()).context(opening)?.into();

        let scratch = dir.join("tmp");
        let layers = Arc::new(Layers::new(dir.join("layers"), remover));
        let records = |name| Records { dir: dir.join(name) };
        let (catalog, used) = Catalog::load(records("images"), records("names"), layers.clone())?;
        let (snapshots, snapshots_are_intact) =
            SnapshotCatalog::load(records("snapshots"), &layers, &catalog)?;
        let disks = SandboxDisks::new(dir.join("disks"), dir.join("spares"))?;
        let rootfs = RootFsDirs { dir: dir.join("rootfs"), disks };
        let mut on_skeletons = Vec::new();
        for rootfs::Existing { sandbox, name, base } in rootfs.list_unreleased()? {
            if let Some(part) = base.snapshot.as_deref().and_then(SnapshotImage::parse) {
                snapshots.restore_hold(sandbox, &name, part.snapshot);
            }
            if host::is_skeleton(&base.image) {
                on_skeletons.push((sandbox, name, base.image));
            } else if let Ok(id) = digest::parse(&base.image) {
                catalog.hold(sandbox, &name, id);
            }
        }
        let host = Host::load("/".into(), layers.clone(), on_skeletons);
        snapshots.finish_removals(&catalog);
        snapshots.disks().iter().for_each(trim_later);

        let knows_all_layers = used.is_some() && snapshots_are_intact;
        for name in used.into_iter().flatten() {
            layers.remover.claim(&layers.dir().join(name));
        }
        let mut abandoned = list_dir(&scratch)?;
        if knows_all_layers {
            abandoned.extend(list_dir(layers.dir())?);
        }
        abandoned.retain(|(_, path)| !layers.remover.is_claimed(path));
        abandoned.into_iter().for_each(|(_, path)| layers.remover.remove_later(path));
        Ok(Self {
            settings,
            catalog,
            layers,
            scratch,
            host,
            rootfs,
            snapshots,
            snapshot_mounts: SnapshotMounts::default(),
            captures: Captures::default(),
            can_share_blocks: OnceLock::new(),
            knows_all_layers,
            created_at,
            _lock: lock,
        })
    }

    /// Holds an image for a root filesystem. Returns the base to record, and the lower layers.
    pub(crate) fn hold(
        &self,
        sandbox: SandboxId,
        rootfs: &str,
        id: String,
    ) -> Result<(Base, Vec<Lower>)> {
        if let Some(part) = SnapshotImage::parse(&id) {
            let files = self.snapshots.hold(&part, sandbox, Some(rootfs))?;
            let (base, mut lowers) = self.hold(sandbox, rootfs, files.image.clone())?;
            self.snapshot_mounts.open(sandbox, &self.snapshots)?;
            for lower in &mut lowers {
                lower.changes = files.open_at(&lower.target)?;
            }
            return Ok((Base { snapshot: Some(id), ..base }, lowers));
        }
        if id == host::ID {
            let (image, lowers) = self.host.hold(sandbox, rootfs)?;
            return Ok((Base { image, snapshot: None }, lowers));
        }
        let digest = digest::parse(&id)?;
        let top =
            self.catalog.hold(sandbox, rootfs, digest.clone()).ok_or_else(|| no_such_image(&id))?;
        self.catalog.note_use(&digest);
        Ok((Base { image: id, snapshot: None }, vec![Lower::root(top.dirs())]))
    }

    /// Ends the holds of one root filesystem or, with `None`, all of the sandbox's.
    pub(crate) fn release(&self, sandbox: SandboxId, rootfs: Option<&str>) {
        self.catalog.release(sandbox, rootfs);
        self.host.release(sandbox, rootfs);
        self.snapshots.release(sandbox, rootfs, &self.catalog);
        self.snapshot_mounts.close_unused(sandbox, &self.snapshots);
    }
}

/// Layers hold set-ID programs, which no other user of the machine may reach.
fn make_directories(dir: &Path) -> std::io::Result<PathBuf> {
    for name in ["disks", "images", "layers", "names", "rootfs", "snapshots", "tmp"] {
        DirBuilder::new().recursive(true).mode(0o700).create(dir.join(name))?;
    }
    fs::set_permissions(dir, Permissions::from_mode(0o700))?;
    dir.canonicalize()
}

/// A second owner would take the first one's pulls for abandoned work.
fn take_lock(dir: &Path) -> Result<File> {
    let file = File::options().create(true).append(true).open(dir.join("lock"))?;
    let start = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error.into()),
            Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_TIMEOUT => {
                std::thread::sleep(Duration::from_millis(5));
            }
            Err(TryLockError::WouldBlock) => {
                let why = "another Cubelet is using it; stop that one, or choose another root";
                return Err(Error::precondition(why));
            }
        }
    }
}
