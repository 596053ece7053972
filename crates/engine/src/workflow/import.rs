//! Gives an imported sandbox what a hibernation leaves: its files and its checkpoint.

use cubelet_sandbox_core::{
    Result, Sandbox,
    adapter::{CheckpointDirs, Reservation},
    machine::RootFsPlan,
};

use super::Workflows;
use crate::{
    blocking,
    checkpoint_files::{LINKS, PackedCheckpoint, STATE, flush},
    storage::FsKind,
};

impl Workflows {
    /// `rootfs` is the number of the container's root filesystem. A failure leaves nothing.
    pub(crate) async fn import(
        &self,
        sandbox: &Sandbox,
        (container, rootfs): (usize, u32),
        memory: PackedCheckpoint,
    ) -> Result<()> {
        let import = async {
            self.import_files(sandbox, container, rootfs).await?;
            self.timer.timed("import memory", self.import_memory(memory)).await
        };
        let imported = import.await;
        if imported.is_err()
            && let Err(error) = self.release_images().await.and(self.remove_files().await)
        {
            tracing::warn!(%error, "a failed import's files stay until the next search for orphans");
        }
        imported
    }

    async fn import_files(&self, sandbox: &Sandbox, index: usize, number: u32) -> Result<()> {
        self.disks.make_disk(&sandbox.spec).await?;
        let _allowance = self.context.storage.allow_start(self.id);
        let (image, mut plan) = (self.acquire_image(sandbox, index).await?, RootFsPlan::default());
        plan.number = number;
        self.make_rootfs(sandbox, index, number, plan, &image).await?;
        if self.disks.disk().await?.is_none() {
            // This marks it as a sandbox that never gets a disk.
            self.write_etc_files(sandbox, None).await?;
        }
        self.class()?.images.sync_rootfs(&self.attempt(sandbox, index, number)).await?;
        let (state, _) = self.checkpoint().await?;
        // The root filesystem's directories and the termination message have to last too.
        blocking(move || {
            let path = state.local();
            let top = cubelet_tree::open(path.parent().unwrap_or(&path))?;
            Ok(rustix::fs::syncfs(top).map_err(std::io::Error::from)?)
        })
        .await
    }

    async fn import_memory(&self, memory: PackedCheckpoint) -> Result<()> {
        let ((state, dirs), namespace) = (self.checkpoint().await?, &self.disks.namespace);
        let mut on_node = memory.usage(LINKS);
        match state.disk_dir() {
            // The disk's own limit holds while it is written. This only refuses early, with the cause.
            Some(_) => {
                let room = self.context.storage.reservation(namespace, FsKind::Images);
                room.reserve(memory.usage(STATE))?;
            }
            None => on_node = on_node + memory.usage(STATE),
        }
        let _room = self.context.images.admit_on_node(namespace, on_node).await?;
        blocking(move || {
            let dirs = CheckpointDirs::new(state.local(), dirs.links);
            memory.unpack(&dirs).and_then(|()| flush(&dirs.state)).and_then(|()| flush(&dirs.links))
        })
        .await
    }
}
