//! Lists the files that a container changed, without the mount points that were made for it.

use std::path::Path;

use cubelet_sandbox_core::{
    Result, SandboxId,
    adapter::{Attempt, DiffEntry, DiffKind},
    spec::Container,
};

use super::{Workflows, trust};

/// What every container is given if its image lacks it.
const PROVIDED: [&str; 7] =
    ["/dev", "/etc/hostname", "/etc/hosts", "/etc/mtab", "/etc/resolv.conf", "/proc", "/sys"];

impl Workflows {
    pub(crate) async fn diff(
        &self,
        container: &Container,
        rootfs: &Attempt,
        snapshot: Option<SandboxId>,
    ) -> Result<Vec<DiffEntry>> {
        let volumes = container.volume_mounts.iter().map(|mount| mount.mount_path.as_str());
        let own =
            volumes.chain(trust::all_paths()).chain([container.termination_message_path.as_str()]);
        let provided = Vec::from_iter(PROVIDED.into_iter().chain(own).map(Path::new));

        // Backwards, so that a directory is judged after what is in it.
        let mut kept = Vec::<DiffEntry>::new();
        for entry in self.class()?.images.diff(rootfs, snapshot).await?.into_iter().rev() {
            let is_provided = provided.iter().any(|path| path.starts_with(&entry.path));
            let has_files =
                kept.last().is_some_and(|it| Path::new(&it.path).starts_with(&entry.path));
            if entry.kind != DiffKind::Added || !is_provided || has_files {
                kept.push(entry);
            }
        }
        kept.reverse();
        Ok(kept)
    }
}
