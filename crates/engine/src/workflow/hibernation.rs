//! Saves a sandbox's processes for a hibernation, restores them, and removes the checkpoint.

use std::sync::Arc;

use cubelet_sandbox_core::{
    Context, Error, ErrorKind, Result, Sandbox,
    adapter::{Attempt, CheckpointDirs, Feature, Image},
};

use super::Workflows;
use crate::{blocking, stopped, volumes::VolumePath};

impl Workflows {
    /// On the sandbox's own disk, saved memory is within its limit and its namespace's.
    pub(super) async fn checkpoint(&self) -> Result<(VolumePath, CheckpointDirs)> {
        let own = self.disks.disk().await?.map(VolumePath::on_disk);
        let state = own
            .unwrap_or_else(|| VolumePath::on_host(self.layout.files.clone()))
            .join("checkpoint");
        let dirs = CheckpointDirs::new(state.mounted(), self.layout.checkpoint_links());
        Ok((state, dirs))
    }

    pub(super) async fn save(&self, run: &Attempt) -> Result<()> {
        let (_state, dirs) = self.checkpoint().await?;
        self.save_in(run, &dirs).await
    }

    pub(super) async fn save_in(&self, run: &Attempt, dirs: &CheckpointDirs) -> Result<()> {
        let class = self.class()?;
        class.require(Feature::Checkpoints)?;
        let _turn = self.context.permits.acquire().await.map_err(|_| stopped())?;
        self.timer.timed("save", class.runtime.save_container(run, dirs)).await
    }

    /// Readies a hibernated sandbox for a new set-up.
    pub(super) async fn prepare_to_restore(&self, sandbox: &Sandbox, index: usize) -> Result<()> {
        // The runtime's record of the saved run would be taken for the end of the restored one.
        self.class()?.runtime.remove_sandbox(self.id).await?;
        // The user IDs of the set-up depend on the image.
        self.image(sandbox, index).await.map(drop)
    }

    async fn image(&self, sandbox: &Sandbox, index: usize) -> Result<Image> {
        if let Some(known) = self.state.lock().images.get(&index) {
            return Ok(known.clone());
        }
        let image = self.acquire_image(sandbox, index).await?;
        self.state.lock().images.insert(index, image.clone());
        Ok(image)
    }

    /// Restores the run of this number on the root filesystem of that one.
    pub(super) async fn restore(
        &self,
        sandbox: &Arc<Sandbox>,
        index: usize,
        [number, rootfs]: [u32; 2],
    ) -> Result<()> {
        let (class, image) = (self.class()?, self.image(sandbox, index).await?);
        let _turn = self.context.permits.acquire().await.map_err(|_| stopped())?;
        let _allowance = self.context.storage.allow_start(self.id);
        let mut config = self.configure(sandbox, index, number, &image).await?;
        let rootfs = class.images.reopen_rootfs(&self.attempt(sandbox, index, rootfs)).await;
        config.rootfs = rootfs.context(|| "cannot open its files")?;
        let (_state, dirs) = self.checkpoint().await?;
        let restored = self.timer.timed("restore", class.runtime.restore_container(&config, &dirs));
        // An earlier restore succeeded after all, so the machine has to inspect the sandbox again.
        restored.await.map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => Error::new(ErrorKind::Unavailable, error),
            _ => error,
        })
    }

    pub(super) async fn remove_checkpoint(&self) -> Result<()> {
        let (state, dirs) = self.checkpoint().await?;
        blocking(move || {
            cubelet_tree::remove(&state.local()).and(cubelet_tree::remove(&dirs.links))
        })
        .await
    }
}
