//! Lists how a container's files differ from a snapshot's, or from those that it started with.

use std::path::Path;

use cubelet_sandbox_core::{
    Error, ErrorKind, Result, SandboxId,
    adapter::{Attempt, DiffEntry, DiffKind},
};
use cubelet_tree::overlay::{self, Index};

use super::{
    base::{dirs_at, files_below, lowers_of},
    catalog::{ContainerFiles, SnapshotImage},
};
use crate::{rootfs, state::State};

/// The most memory that one list takes.
const MAX_BYTES: usize = 64 << 20;
const BYTES_PER_ENTRY: usize = 32;

pub(crate) fn diff(
    store: &State,
    attempt: &Attempt,
    snapshot: Option<SandboxId>,
) -> Result<Vec<DiffEntry>> {
    let (base, writable) = store.rootfs.open(attempt.sandbox, &rootfs::name(attempt)?)?;
    let own = files_below(store, base, attempt.sandbox)?;
    let image =
        snapshot.map(|id| SnapshotImage { snapshot: id, container: attempt.container.clone() });
    let other = image.map(|image| store.snapshots.find(&image, None)).transpose()?;
    let other = other.as_deref().unwrap_or(&own);
    let (_skeleton, lowers) = lowers_of(store, &own)?;
    let (_other_skeleton, other_lowers) = lowers_of(store, other)?;

    let (mut entries, mut bytes) = (Vec::new(), 0);
    for (target, upper) in writable.uppers()? {
        // What the image hides must not show as deleted.
        let hiding = lowers.iter().find(|it| it.target == target && !it.hidden.is_empty());
        let whiteouts = hiding.map(|_| store.layers.create_dir("s")).transpose()?;
        if let Some((lower, dir)) = hiding.zip(whiteouts.as_ref()) {
            lower.hide_in(dir.path())?;
        }
        let whiteouts = Vec::from_iter(whiteouts.iter().map(|dir| dir.path().to_owned()));
        let stack = |files: &ContainerFiles, lowers| -> Result<_> {
            Ok(files.open_at(&target)?.on(whiteouts.clone()).on(dirs_at(lowers, &target)))
        };
        let (before, below) = (stack(other, &other_lowers)?, stack(&own, &lowers)?);
        let index = Index::open(&rootfs::work_dir(&upper))?;
        let after = [&[upper], below.dirs()].concat();
        let add = |kind: DiffKind, path: &Path| {
            let path = Path::new(&target).join(path).to_string_lossy().into_owned();
            bytes += path.len() + BYTES_PER_ENTRY;
            entries.push(DiffEntry::new(kind, path));
            let why = "the list of differences is larger than 64 MiB";
            (bytes <= MAX_BYTES).then_some(()).ok_or(Error::new(ErrorKind::ResourceExhausted, why))
        };
        overlay::diff(before.dirs(), &after, index.as_ref(), add)?;
    }
    entries.sort_by(|one, other| Path::new(&one.path).cmp(Path::new(&other.path)));
    Ok(entries)
}
