//! The space that a sandbox holds in deleted files, which no walk of its directories finds.

use std::collections::HashMap;

use cubelet_sandbox_core::{
    adapter::{DeletedFile, DiskUsage},
    spec::{SandboxSpec, Volume, VolumeSource},
};

use super::Workflows;

#[derive(Default)]
pub(crate) struct DeletedFiles {
    pub(crate) layers: DiskUsage,
    /// By the volume's name.
    pub(crate) empty_dirs: HashMap<String, DiskUsage>,
}

/// The volume that a file was in, unless that was its root filesystem.
fn volume_of<'a>(spec: &'a SandboxSpec, file: &DeletedFile) -> Option<&'a Volume> {
    let container = spec.all_containers().find(|each| each.name == file.container)?;
    let above = container.volume_mounts.iter().filter(|it| file.path.starts_with(&it.mount_path));
    let innermost = above.max_by_key(|mount| mount.mount_path.len())?;
    // Nothing can be written to a generated volume, so the sandbox has moved its mount point.
    spec.volumes.iter().find(|it| it.name == innermost.name && !it.source.is_generated())
}

impl Workflows {
    /// What cannot be measured counts as nothing, as do host paths and persistent volumes.
    pub(crate) async fn deleted_files(&self, spec: &SandboxSpec) -> DeletedFiles {
        let mut sums = DeletedFiles::default();
        let Ok(class) = self.class() else { return sums };
        for file in class.runtime.deleted_files(self.id).await.unwrap_or_default() {
            let sum = match volume_of(spec, &file) {
                None => &mut sums.layers,
                Some(Volume { name, source: VolumeSource::EmptyDir(_), .. }) => {
                    sums.empty_dirs.entry(name.clone()).or_default()
                }
                Some(_) => continue,
            };
            *sum = *sum + file.usage;
        }
        sums
    }
}
