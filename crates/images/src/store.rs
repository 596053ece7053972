//! The store: ties the catalog, the `host` image, root filesystems, pulls and imports together.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Context, Error, ErrorKind, Result, SandboxId, Timestamp,
    adapter::{Attempt, Image, Images, Progress, RootFs},
    spec::PullPolicy,
};
use tokio_util::sync::CancellationToken;

use crate::{
    Settings, blocking,
    catalog::Catalog,
    excerpt,
    host::{self, Host},
    import,
    layers::{Janitor, Layers},
    pull::Puller,
    records::Records,
    reference::Target,
    rootfs::{self, Lower, RootFilesystems},
};

/// How long an earlier owner of the directory gets to finish exiting.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// Images and root filesystems in one directory. Clones share the same store.
#[derive(Clone)]
pub struct ImageStore {
    shared: Arc<Shared>,
    puller: Arc<Puller>,
}

/// What pulls and imports work on.
pub(crate) struct Shared {
    pub(crate) settings: Settings,
    pub(crate) catalog: Catalog,
    pub(crate) layers: Arc<Layers>,
    /// For files in the making. Emptied at each start.
    pub(crate) scratch: PathBuf,
    host: Host,
    rootfs: RootFilesystems,
    created_at: Timestamp,
    _lock: File,
}

impl ImageStore {
    /// Opens the store in `dir`, which it makes if need be and has to itself. Work that an earlier
    /// process left unfinished is removed in the background.
    pub async fn open(dir: &Path, settings: Settings) -> Result<Self> {
        settings.validate()?;
        let (dir, janitor) = (dir.to_owned(), Janitor::new());
        let shared = Arc::new(blocking(move || Shared::load(&dir, settings, janitor)).await?);
        Ok(Self { puller: Puller::new(shared.clone())?.into(), shared })
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let shared = self.shared.clone();
        blocking(move || work(&shared)).await
    }
}

#[async_trait]
impl Images for ImageStore {
    fn check_reference(&self, reference: &str) -> Result<()> {
        Target::parse(reference).map(drop)
    }

    async fn acquire(
        &self,
        reference: &str,
        policy: PullPolicy,
        holder: Option<SandboxId>,
        progress: Progress,
    ) -> Result<Image> {
        let catalog = &self.shared.catalog;
        let target = Target::parse(reference)?;
        let name = match &target {
            Target::Host => return Ok(host::image(self.shared.created_at)),
            Target::Id(_) => {
                return catalog.find(&target, holder)?.ok_or_else(|| absent(reference));
            }
            Target::Name { reference, .. } => reference,
        };
        let full_name = name.to_string();
        // Even `Always` has nothing to ask a registry about the start of an ID.
        let is_local = policy != PullPolicy::Always
            || catalog.find(&target, None)?.is_some_and(|image| !image.names.contains(&full_name));
        if is_local && let Some(image) = catalog.find(&target, holder)? {
            return Ok(image);
        }
        if policy == PullPolicy::Never {
            return Err(Error::new(
                ErrorKind::NotFound,
                format_args!(
                    "image {name} is not on this machine, and the pull policy is Never: pull or \
                     import it first"
                ),
            ));
        }
        self.puller.pull(name, &progress).await?;
        catalog.find(&target, holder)?.ok_or_else(|| {
            let why = format!("image {name} was removed as soon as it was pulled: try again");
            Error::new(ErrorKind::Aborted, why)
        })
    }

    async fn import(&self, source: &Path, name: Option<&str>) -> Result<Vec<Image>> {
        let name = name.map(import::check_name).transpose()?;
        let cancel = CancellationToken::new();
        let _abandon_if_dropped = cancel.clone().drop_guard();
        let path = source.to_owned();
        let images = self.on_disk(move |shared| import::import(shared, &path, name, &cancel)).await;
        if images.is_err() {
            self.shared.layers.janitor.settled().await;
        }
        images.context(|| format!("cannot import {}", source.display()))
    }

    async fn list(&self) -> Result<Vec<Image>> {
        let mut images = self.shared.catalog.list();
        images.sort_by_key(|image| std::cmp::Reverse(image.added_at));
        images.push(host::image(self.shared.created_at));
        Ok(images)
    }

    async fn remove(&self, reference: &str) -> Result<()> {
        let target = Target::parse(reference)?;
        if target == Target::Host {
            let why = "the image host is built in, and cannot be removed";
            return Err(Error::new(ErrorKind::FailedPrecondition, why));
        }
        let found = self.on_disk(move |shared| shared.catalog.remove(&target)).await;
        if !found.context(|| format!("cannot remove image {reference}"))? {
            return Err(absent(reference));
        }
        self.shared.layers.janitor.settled().await;
        Ok(())
    }

    async fn create_rootfs(&self, container: &Attempt, image: &Image) -> Result<RootFs> {
        let (sandbox, name, id) = (container.sandbox, rootfs::name(container)?, image.id.clone());
        self.on_disk(move |shared| {
            let (base, lowers) = shared.hold(sandbox, &name, id)?;
            (shared.rootfs.create(sandbox, &name, &base, lowers))
                .inspect_err(|_| shared.release(sandbox, Some(&name)))
        })
        .await
    }

    async fn remove_rootfs(&self, container: &Attempt) -> Result<()> {
        let (sandbox, name) = (container.sandbox, rootfs::name(container)?);
        self.on_disk(move |shared| {
            shared.rootfs.remove(sandbox, &name)?;
            shared.release(sandbox, Some(&name));
            Ok(())
        })
        .await
    }

    async fn release(&self, sandbox: SandboxId) -> Result<()> {
        self.on_disk(move |shared| {
            shared.release(sandbox, None);
            shared.rootfs.release(sandbox)
        })
        .await
    }

    async fn purge(&self, sandbox: SandboxId) -> Result<()> {
        self.on_disk(move |shared| {
            shared.rootfs.purge(sandbox)?;
            shared.release(sandbox, None);
            Ok(())
        })
        .await
    }
}

impl Shared {
    fn load(dir: &Path, settings: Settings, janitor: Janitor) -> Result<Self> {
        let opening = || format!("cannot open the image store {}", dir.display());
        let dir = make_directories(dir).context(opening)?;
        let lock = take_lock(&dir).context(opening)?;
        let created_at = lock.metadata().and_then(|lock| lock.modified()).context(opening)?.into();

        let scratch = dir.join("tmp");
        let layers = Arc::new(Layers::new(dir.join("layers"), janitor));
        let records = |name| Records { dir: dir.join(name), scratch: scratch.clone() };
        let (catalog, used) = Catalog::load(records("images"), records("names"), layers.clone())?;
        let rootfs = RootFilesystems { dir: dir.join("rootfs") };
        let mut on_skeletons = Vec::new();
        for rootfs::Existing { sandbox, name, base } in rootfs.holding()? {
            if host::is_skeleton(&base) {
                on_skeletons.push((sandbox, name, base));
            } else if let Ok(id) = base.parse() {
                catalog.hold(sandbox, &name, id);
            }
        }
        let (host, skeletons) = Host::load("/".into(), layers.clone(), on_skeletons);

        let mut abandoned = rootfs::children(&scratch)?;
        if let Some(mut used) = used {
            used.extend(skeletons);
            let all = rootfs::children(layers.dir())?;
            abandoned.extend(all.into_iter().filter(|(name, _)| !used.contains(name)));
        }
        abandoned.into_iter().for_each(|(_, path)| layers.janitor.discard(path));
        Ok(Self { settings, catalog, layers, scratch, host, rootfs, created_at, _lock: lock })
    }

    /// Holds an image for a root filesystem. Answers with what finds it again, and its overlays.
    fn hold(&self, sandbox: SandboxId, rootfs: &str, id: String) -> Result<(String, Vec<Lower>)> {
        if id == host::ID {
            return self.host.hold(sandbox, rootfs);
        }
        let top = self.catalog.hold(sandbox, rootfs, id.parse()?).ok_or_else(|| absent(&id))?;
        let dirs = top.stack().map(|layer| layer.dir.path().to_owned()).collect();
        Ok((id, vec![Lower::root(dirs)]))
    }

    fn release(&self, sandbox: SandboxId, rootfs: Option<&str>) {
        self.catalog.release(sandbox, rootfs);
        self.host.release(sandbox, rootfs);
    }
}

fn absent(reference: &str) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format_args!(
            "there is no image {} on this machine: `cubelet image ls` lists those that are",
            excerpt(reference)
        ),
    )
}

/// Layers hold set-ID programs, which no other user of the machine may reach.
fn make_directories(dir: &Path) -> std::io::Result<PathBuf> {
    for name in ["images", "layers", "names", "rootfs", "tmp"] {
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
            Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_PATIENCE => {
                std::thread::sleep(Duration::from_millis(5));
            }
            Err(TryLockError::WouldBlock) => {
                let why = "another Cubelet is using it; stop that one, or choose another root";
                return Err(Error::new(ErrorKind::FailedPrecondition, why));
            }
        }
    }
}
