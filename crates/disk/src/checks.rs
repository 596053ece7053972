//! Checks whether the machine can give sandboxes disks.

use std::{fs, io, path::Path};

use cubelet_sandbox_core::{
    Context, ErrorKind, Result,
    adapter::{Check, Disk, Verdict},
};

use crate::{LoopDisk, MIN_BYTES, can_share_blocks};

/// Makes a small disk in `dir`, or in the nearest directory above it that exists, fills it, and
/// leaves nothing behind. It needs root, and blocks for some milliseconds.
pub fn checks(dir: &Path) -> Vec<Check> {
    let existing = dir.ancestors().find(|dir| dir.is_dir()).unwrap_or(Path::new("."));
    let tried = tempfile::Builder::new().prefix(".cubelet-check-").tempdir_in(existing);
    let tried = tried.context(|| format!("cannot write in {}", existing.display()));
    let (verdict, detail) = match tried.and_then(|scratch| try_disk(&scratch.path().join("disk"))) {
        Ok(None) => (Verdict::Ok, "each sandbox and volume gets an ext4 disk of its own".into()),
        Ok(Some(why)) => (
            Verdict::Warning,
            format!("namespaces' limits do not stop a write ({why}): mount /sys writable"),
        ),
        Err(error) if error.kind() == ErrorKind::ResourceExhausted => {
            (Verdict::Warning, error.to_string())
        }
        Err(error) => (Verdict::Failed, format!("{error}; or set sandboxDiskLimit to 0")),
    };
    let snapshots = match can_share_blocks(existing) {
        true => "they copy nothing: a snapshot shares the blocks of its sandbox's disk",
        false => {
            "slower here: a snapshot copies the sandbox's files while it stands still; on XFS or \
             Btrfs it copies nothing"
        }
    };
    vec![Check::new("disks", verdict, detail), Check::new("snapshots", Verdict::Ok, snapshots)]
}

/// Returns the reason if a limit below the disk's size is not enforced.
fn try_disk(dir: &Path) -> Result<Option<String>> {
    let disk = LoopDisk::create(dir, MIN_BYTES)?;
    if let Err(error) = disk.set_limit(0) {
        return Ok(Some(error.to_string()));
    }
    Ok(match fs::write(disk.local_path().join("file"), [1; 8192]) {
        Err(error) if error.kind() == io::ErrorKind::StorageFull => None,
        Err(error) => Some(error.to_string()),
        Ok(()) => Some("ext4 ignores reserved_clusters".to_owned()),
    })
}
