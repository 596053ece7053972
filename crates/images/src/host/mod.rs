//! The built-in image `host`: this machine's programs on a skeleton, which is a small generated
//! root.

mod contents;
mod skeleton;

use std::{
    collections::HashMap,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use cubelet_sandbox_core::{Context, Result, SandboxId, Timestamp, adapter::Image};
use parking_lot::Mutex;

use self::skeleton::{SkeletonPlan, SourceStamps};
use crate::{
    holds::Holds,
    layers::{LayerDir, Layers},
    rootfs::Lower,
};

pub(crate) const ID: &str = "host";
/// Starts the name of a skeleton's directory. No layer's name has this letter.
const SKELETON_PREFIX: &str = "h";
/// The link, beside the layers' directory, to the skeleton that the next start can use again.
const CURRENT_LINK: &str = "host";

struct Current {
    skeleton: Arc<LayerDir>,
    fingerprint: String,
    sources: SourceStamps,
    /// Each top-level directory that gets an overlay, with the layers of that.
    trees: Vec<(&'static str, Vec<PathBuf>)>,
}

pub(crate) struct Host {
    machine: PathBuf,
    layers: Arc<Layers>,
    current: Mutex<Option<Arc<Current>>>,
    /// The skeleton that an earlier process left, with its fingerprint. Locked while generating.
    inherited: Mutex<Option<(Arc<LayerDir>, String)>>,
    holds: Mutex<Holds<Arc<LayerDir>>>,
}

pub(crate) fn image(added_at: Timestamp) -> Image {
    let mut image = Image::default();
    image.id = ID.into();
    image.names = vec![ID.into()];
    image.added_at = added_at;
    image.pinned = true;
    image.config.env = contents::ENV.map(|(name, value)| (name.into(), value.into())).into();
    image.config.cmd = vec!["/bin/sh".to_owned()];
    image
}

pub(crate) fn is_skeleton(name: &str) -> bool {
    name.starts_with(SKELETON_PREFIX) && name.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

impl Host {
    /// `held` has the root filesystems that are based on a skeleton, with its name.
    pub(crate) fn load(
        machine: PathBuf,
        layers: Arc<Layers>,
        held: Vec<(SandboxId, String, String)>,
    ) -> Self {
        let mut skeletons = HashMap::<String, Arc<LayerDir>>::new();
        let mut pinned = |name: &str| {
            let skeleton =
                skeletons.entry(name.into()).or_insert_with(|| layers.adopt(name).into());
            skeleton.pin();
            skeleton.clone()
        };
        let mut holds = Holds::default();
        for (sandbox, rootfs, name) in held {
            holds.add(sandbox, Some(rootfs.as_str()), pinned(&name));
        }
        let link = fs::read_link(layers.dir().with_file_name(CURRENT_LINK)).unwrap_or_default();
        let inherited = (link.to_str().and_then(|text| text.split_once(' ')))
            .filter(|(name, _)| is_skeleton(name) && layers.dir().join(name).is_dir())
            .map(|(name, fingerprint)| (pinned(name), fingerprint.to_owned()));
        let (current, inherited, holds) = (None.into(), inherited.into(), holds.into());
        Self { machine, layers, current, inherited, holds }
    }

    /// Holds an up-to-date skeleton for a root filesystem. Returns its name and the overlays.
    pub(crate) fn hold(&self, sandbox: SandboxId, rootfs: &str) -> Result<(String, Vec<Lower>)> {
        let (skeleton, lowers) = self.lowers()?;
        let mut holds = self.holds.lock();
        if holds.add(sandbox, Some(rootfs), skeleton.clone()) {
            skeleton.pin();
        }
        Ok((skeleton.name(), lowers))
    }

    /// An up-to-date skeleton, and the overlays, which are valid while the skeleton is kept.
    pub(crate) fn lowers(&self) -> Result<(Arc<LayerDir>, Vec<Lower>)> {
        let current = self.current().context(|| "cannot prepare the host image")?;
        let mut lowers = vec![Lower::root(vec![current.skeleton.path().to_owned()])];
        lowers.extend(current.trees.iter().map(|(tree, dirs)| Lower {
            target: format!("/{tree}"),
            changes: Default::default(),
            dirs: dirs.clone(),
            may_be_unmapped: true,
            hidden: self.paths_to_hide(tree),
        }));
        Ok((current.skeleton.clone(), lowers))
    }

    pub(crate) fn is_held(&self) -> bool {
        self.holds.lock().items().next().is_some()
    }

    /// The hidden paths in `tree` that exist and are not empty.
    fn paths_to_hide(&self, tree: &str) -> Vec<&'static Path> {
        // Nothing needs hiding below a closed directory, and a copy of that would open it.
        let is_open = |path: &Path| {
            let found = self.machine.join(path).symlink_metadata();
            found.is_ok_and(|it| it.is_dir() && it.mode() & 0o001 != 0)
        };
        let has_content = |path: &&Path| match fs::read_dir(self.machine.join(path)) {
            Ok(mut entries) => entries.next().is_some(),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        };
        (contents::HIDDEN.iter().map(Path::new))
            .filter(|path| path.starts_with(tree) && has_content(path))
            .filter(|path| path.ancestors().skip(1).all(is_open))
            .filter_map(|path| path.strip_prefix(tree).ok())
            .collect()
    }

    pub(crate) fn release(&self, sandbox: SandboxId, rootfs: Option<&str>) {
        self.holds.lock().release(sandbox, rootfs).iter().for_each(|skeleton| skeleton.unpin());
    }

    fn current(&self) -> Result<Arc<Current>> {
        let fresh = || {
            let current = self.current.lock().clone();
            current.filter(|current| current.sources.unchanged())
        };
        if let Some(current) = fresh() {
            return Ok(current);
        }
        let mut inherited = self.inherited.lock();
        if let Some(current) = fresh() {
            return Ok(current);
        }

        let plan = SkeletonPlan::of(&self.machine)?;
        let fingerprint = plan.fingerprint();
        let previous = match &*self.current.lock() {
            Some(current) => Some((current.skeleton.clone(), current.fingerprint.clone())),
            None => inherited.clone(),
        };
        let skeleton = match previous {
            Some((skeleton, previous)) if previous == fingerprint => skeleton,
            outdated => {
                let skeleton = self.generate(&plan, &fingerprint)?;
                outdated.inspect(|(skeleton, _)| skeleton.unpin());
                skeleton
            }
        };
        let layers_of = |tree| {
            let own = plan.adds_to(tree).then(|| skeleton.path().join(tree));
            own.into_iter().chain([self.machine.join(tree)]).collect()
        };
        let trees = plan.trees.iter().map(|tree| (*tree, layers_of(*tree))).collect();
        let sources = plan.sources;
        let current = Arc::new(Current { skeleton, fingerprint, sources, trees });
        *self.current.lock() = Some(current.clone());
        *inherited = None;
        Ok(current)
    }

    /// Nothing is flushed: the fingerprint has the boot's ID, so no skeleton outlives a power cut.
    fn generate(&self, plan: &SkeletonPlan, fingerprint: &str) -> Result<Arc<LayerDir>> {
        let skeleton = self.layers.create_dir(SKELETON_PREFIX)?;
        let link = self.layers.dir().with_file_name(CURRENT_LINK);
        cubelet_tree::remove(&link)?;
        plan.write(skeleton.path())
            .and_then(|()| {
                std::os::unix::fs::symlink(format!("{} {fingerprint}", skeleton.name()), &link)
            })
            .context(|| format!("cannot write {}", skeleton.path().display()))?;
        skeleton.pin();
        Ok(skeleton.into())
    }
}
