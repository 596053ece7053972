//! The paths of a sandbox's files and logs, and helpers that create them.

use std::{
    fs::{DirBuilder, File, Permissions},
    io::Write,
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
};

use cubelet_sandbox_core::{Context, Metadata, Result, SandboxId};

pub(crate) const FILES: &str = "sandboxes";
const LOGS: &str = "logs";
pub(crate) const CHECKPOINTS: &str = "checkpoints";
/// The directories of the root that hold a directory for each sandbox, or each snapshot with memory.
pub(crate) const PER_SANDBOX: [&str; 3] = [FILES, LOGS, CHECKPOINTS];

/// The directory of a snapshot's memory.
pub(crate) fn snapshot_checkpoint(root: &Path, snapshot: SandboxId) -> PathBuf {
    root.join(CHECKPOINTS).join(snapshot.to_string())
}

/// The sandbox that owns the entry `name` of a directory in [`PER_SANDBOX`].
pub(crate) fn owner_of(parent: &str, name: &str) -> Option<SandboxId> {
    match (parent, &name.split('_').collect::<Vec<_>>()[..]) {
        // A sandbox's name can have underscores of its own.
        (FILES | CHECKPOINTS, [id]) | (LOGS, [_, _, .., id]) => id.parse().ok(),
        _ => None,
    }
}

/// The paths of one sandbox. They follow from its identity, so none has to be stored.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub(crate) files: PathBuf,
    pub(crate) logs: PathBuf,
}

impl Layout {
    pub(crate) fn new(root: &Path, Metadata { namespace, name, uid, .. }: &Metadata) -> Self {
        Self {
            files: root.join(FILES).join(uid.to_string()),
            // Log shippers expect the kubelet's layout.
            logs: root.join(LOGS).join(format!("{namespace}_{name}_{uid}")),
        }
    }

    pub(crate) fn log(&self, container: &str, attempt: u32) -> PathBuf {
        self.logs.join(container).join(format!("{attempt}.log"))
    }

    /// The directory of the sandbox's `emptyDir` volumes, unless it has a disk of its own.
    pub(crate) fn volumes(&self) -> PathBuf {
        self.files.join("volumes")
    }

    /// The disk of an `emptyDir` that has a `sizeLimit`.
    pub(crate) fn volume_disk(&self, name: &str) -> PathBuf {
        self.files.join("disks").join(name)
    }

    /// The links of a checkpoint to the machine's own files.
    pub(crate) fn checkpoint_links(&self) -> PathBuf {
        self.files.join("checkpoint-links")
    }

    /// Whether the sandbox was set up without a disk. Such a sandbox never gets one.
    pub(crate) fn is_diskless(&self) -> bool {
        self.files.join("hostname").exists() || self.volumes().exists()
    }
}

/// Makes a directory and its parents, with mode 0700.
pub(crate) fn make_private_dir(path: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.context(|| format!("cannot make {}", path.display()))
}

/// Writes a file whose mode does not depend on the umask.
pub(crate) fn write_file(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    let write = || {
        let mut file = File::create(path)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.write_all(content)
    };
    write().context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandboxs_directories_lead_back_to_it_whatever_its_name() {
        let mut metadata = Metadata::default();
        (metadata.namespace, metadata.uid) = ("default".into(), SandboxId::from_bits(7));
        for name in ["web", "my_web", "a__b_00000000deadbeef"] {
            metadata.name = name.into();
            let Layout { files, logs } = Layout::new(Path::new("/root"), &metadata);
            for (parent, path) in [(FILES, files), (LOGS, logs)] {
                let directory = path.file_name().unwrap().to_str().unwrap();
                assert_eq!(owner_of(parent, directory), Some(metadata.uid), "{directory}");
            }
        }
        assert_eq!(owner_of(LOGS, "shipper_00000000deadbeef"), None);
    }
}
