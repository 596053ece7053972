//! What one sandbox has on the disk.

use std::{ops::Add, path::PathBuf};

use cubelet_gc_policy::Space;
use cubelet_sandbox_core::{Metadata, SandboxId, adapter::DiskUsage};

use crate::{blocking, engine::Shared, owner::Handle};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Footprint {
    /// Writable layers and, if it has a disk of its own, all else on that.
    pub(super) layers: DiskUsage,
    /// `emptyDir` volumes, and the files that are mounted one by one.
    pub(super) volumes: DiskUsage,
    pub(super) logs: DiskUsage,
}

impl Footprint {
    pub(super) fn total(self) -> DiskUsage {
        self.layers + self.volumes + self.logs
    }
}

pub(super) fn space(usage: DiskUsage) -> Space {
    Space::new(usage.bytes, usage.inodes)
}

pub(super) fn label(Metadata { namespace, name, .. }: &Metadata) -> String {
    format!("{namespace}/{name}")
}

/// What some trees take together.
pub(super) async fn usage_of(paths: Vec<PathBuf>) -> DiskUsage {
    let sum = move || {
        Ok(paths.iter().fold(DiskUsage::default(), |sum, path| sum + cubelet_tree::usage(path)))
    };
    blocking(sum).await.unwrap_or_default()
}

impl Shared {
    pub(super) async fn footprint(&self, owner: &Handle) -> Footprint {
        let (layout, spec) = (&owner.workflows.layout, &owner.sandbox().spec);
        let mut footprint = Footprint {
            layers: self.layers_of(owner.id()).await,
            volumes: usage_of(vec![layout.files.clone()]).await,
            logs: usage_of(vec![layout.logs.clone()]).await,
        };
        // A disk of its own is measured as a whole.
        if spec.storage_limit().is_none() {
            let deleted = owner.workflows.deleted_files(spec).await;
            footprint.layers = footprint.layers + deleted.layers;
            footprint.volumes = deleted.empty_dirs.into_values().fold(footprint.volumes, Add::add);
        }
        footprint
    }

    /// What cannot be measured counts as nothing, so nobody is evicted for it.
    pub(super) async fn layers_of(&self, sandbox: SandboxId) -> DiskUsage {
        let owner = self.registry.owner(sandbox);
        let stores = match owner.as_ref().map(|owner| owner.workflows.class()) {
            Some(class) => class.iter().map(|class| &class.images).collect(),
            None => self.adapters.stores(),
        };
        let mut sum = DiskUsage::default();
        for store in stores {
            sum = sum + store.rootfs_usage(sandbox).await.unwrap_or_default();
        }
        sum
    }
}
