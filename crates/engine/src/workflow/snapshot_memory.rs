//! The memory in a snapshot: a checkpoint from which containers go on.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use cubelet_sandbox_core::{
    Context, Error, ErrorKind, Result, Sandbox, SandboxId,
    adapter::{Attempt, CheckpointDirs, DiskUsage, Reservation},
    spec::Container,
};

use super::Workflows;
use crate::{
    blocking,
    checkpoint_files::{dirs_in, flush_snapshot, make_empty},
    if_supported,
    layout::snapshot_checkpoint,
    objects::as_snapshot,
    storage::{FsKind, usage_of},
};

/// The room for what a checkpoint has besides memory, such as deleted files that are open.
const EXTRA_BYTES: u64 = 64 << 20;

/// Where the memory for a snapshot is.
pub(super) enum Saved {
    /// Not yet flushed.
    InSnapshot,
    InSandbox,
}

impl Workflows {
    fn checkpoint_of(&self, snapshot: SandboxId) -> CheckpointDirs {
        dirs_in(&snapshot_checkpoint(&self.context.root, snapshot))
    }

    /// Saves straight into a snapshot, within a generous estimate of the size. If there is no room for
    /// that, or it is too low, the sandbox's own disk has to bound the checkpoint.
    pub(super) async fn save_for(&self, snapshot: SandboxId, run: &Attempt) -> Result<Saved> {
        match self.save_into(snapshot, run).await {
            Err(error) if error.kind() == ErrorKind::ResourceExhausted => {
                let top = snapshot_checkpoint(&self.context.root, snapshot);
                blocking(move || cubelet_tree::remove(&top)).await?;
                self.save(run).await.map(|()| Saved::InSandbox)
            }
            saved => saved.map(|()| Saved::InSnapshot),
        }
    }

    async fn save_into(&self, snapshot: SandboxId, run: &Attempt) -> Result<()> {
        let memory = if_supported(self.class()?.runtime.usage(self.id).await)?.memory_bytes;
        let bytes = 2 * memory + EXTRA_BYTES;
        let room = self.context.storage.reservation(&self.disks.namespace, FsKind::Node);
        room.reserve(DiskUsage { bytes, inodes: 0 })?;

        let (top, mut dirs) =
            (snapshot_checkpoint(&self.context.root, snapshot), self.checkpoint_of(snapshot));
        (dirs.max_bytes, dirs.unflushed) = (Some(bytes), true);
        blocking(move || make_empty(&top)).await?;
        self.save_in(run, &dirs).await?;
        room.write(usage_of(vec![dirs.state]).await)
    }

    /// Makes saved memory a durable part of a snapshot. The sandbox may run meanwhile.
    pub(super) async fn keep_memory(&self, snapshot: SandboxId, saved: Saved) -> Result<()> {
        let top = snapshot_checkpoint(&self.context.root, snapshot);
        if let Saved::InSandbox = saved {
            let copy = self.timer.timed("copy memory", self.copy_checkpoint(&top));
            copy.await.context(|| "cannot copy its memory")?;
        }
        let flush = self.timer.timed("flush memory", blocking(move || flush_snapshot(&top)));
        flush.await.context(|| "cannot flush its memory")
    }

    async fn copy_checkpoint(&self, top: &Path) -> Result<()> {
        let ((state, own), top) = (self.checkpoint().await?, top.to_owned());
        let usage = usage_of(vec![state.local()]).await;
        let _room = self.context.images.admit_on_node(&self.disks.namespace, usage).await?;
        blocking(move || {
            let theirs = make_empty(&top).map(|()| dirs_in(&top))?;
            let copy_file = |from: &Path, to: &Path| {
                fs::copy(from, to)?;
                File::open(to)?.set_modified(from.metadata()?.modified()?)
            };
            copy_tree(&state.local(), &theirs.state, &copy_file)?;
            Ok(copy_tree(&own.links, &theirs.links, &|from, to| fs::hard_link(from, to))?)
        })
        .await
    }

    /// The checkpoint of the sandbox's snapshot, if that has the memory of this container. One that
    /// has another command gets only the files.
    pub(super) fn memory_for(
        &self,
        sandbox: &Sandbox,
        container: &Container,
    ) -> Result<Option<CheckpointDirs>> {
        let namespace = &sandbox.metadata.namespace;
        let Some(key) = sandbox.spec.snapshot(namespace) else { return Ok(None) };
        let object = self.context.objects.find(&key)?;
        if !as_snapshot(&object).is_some_and(|snapshot| snapshot.holds_memory_of(container)) {
            return Ok(None);
        }
        if key.namespace != *namespace {
            let why = format_args!(
                "{key} has memory, which stays in its namespace: give another command"
            );
            return Err(Error::precondition(why));
        }
        Ok(Some(self.checkpoint_of(object.metadata.uid)))
    }
}

/// Copies a tree that the runtime has made.
fn copy_tree(
    from: &Path,
    to: &Path,
    copy_file: &dyn Fn(&Path, &Path) -> io::Result<()>,
) -> io::Result<()> {
    fs::create_dir(to)?;
    fs::set_permissions(to, from.metadata()?.permissions())?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        match entry.file_type()?.is_dir() {
            true => copy_tree(&entry.path(), &to.join(entry.file_name()), copy_file)?,
            false => copy_file(&entry.path(), &to.join(entry.file_name()))?,
        }
    }
    Ok(())
}
