//! Lists, flushes and unpacks the files of a checkpoint, whose content only the runtime knows.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufReader, Seek, SeekFrom},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use cubelet_artifact::{CheckpointFile, Part, PartReader};
use cubelet_sandbox_core::{
    Context, Error, Result,
    adapter::{CheckpointDirs, DiskUsage},
};
use rustix::fs::{Timespec, Timestamps, futimens};

use crate::{layout::make_private_dir, spool::SpooledArchive};

pub(crate) const STATE: &str = "state";
pub(crate) const LINKS: &str = "links";
const BLOCK_BYTES: u64 = 4096;

/// The checkpoint of a snapshot, in its directory.
pub(crate) fn dirs_in(top: &Path) -> CheckpointDirs {
    CheckpointDirs::new(top.join(STATE), top.join(LINKS))
}

/// Makes the directory of a snapshot's memory, in place of what an earlier try has left.
pub(crate) fn make_empty(top: &Path) -> Result<()> {
    cubelet_tree::remove(top).and_then(|()| make_private_dir(top))
}

/// All that is in a directory, each directory before its files.
pub(crate) fn list(top: &Path) -> Result<Vec<CheckpointFile>> {
    let (mut files, mut pending) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(top.join(&dir))? {
            let entry = entry?;
            let (path, found) = (dir.join(entry.file_name()), entry.metadata()?);
            pending.extend(found.is_dir().then(|| path.clone()));
            files.push(CheckpointFile {
                path,
                is_directory: found.is_dir(),
                mode: found.mode() & 0o7777,
                modified: (found.mtime(), found.mtime_nsec() as u32),
            });
        }
    }
    Ok(files)
}

/// Makes a directory durable, with its name and all that is in it. A file that has other names is
/// one of the machine's, and was not written.
pub(crate) fn flush(top: &Path) -> Result<()> {
    for file in list(top)? {
        let opened = File::open(top.join(&file.path))?;
        if file.is_directory || opened.metadata()?.nlink() == 1 {
            opened.sync_all()?;
        }
    }
    cubelet_disk::sync_dirs(top.ancestors().take(2))
}

/// Like [`flush`], for the directory of a snapshot's memory, whose parent may be new too.
pub(crate) fn flush_snapshot(top: &Path) -> Result<()> {
    flush(top).and_then(|()| cubelet_disk::sync_dirs(top.ancestors().nth(2)))
}

/// One part of an artifact that has been received.
pub(crate) fn open_part(artifact: &Path, part: Part) -> io::Result<PartReader<BufReader<File>>> {
    let mut file = File::open(artifact)?;
    file.seek(SeekFrom::Start(part.offset))?;
    Ok(PartReader::new(BufReader::with_capacity(256 << 10, file)))
}

/// The checkpoint in an artifact whose key is trusted.
pub(crate) struct PackedCheckpoint {
    pub(crate) artifact: Arc<SpooledArchive>,
    /// Each with its part, unless it is a directory.
    pub(crate) files: Vec<(CheckpointFile, Option<Part>)>,
}

impl PackedCheckpoint {
    /// The space that [`STATE`] or [`LINKS`] takes.
    pub(crate) fn usage(&self, dir: &str) -> DiskUsage {
        let own = self.files.iter().filter(|(file, _)| file.path.starts_with(dir));
        own.fold(DiskUsage::default(), |sum, (_, part)| {
            let bytes = part.map_or(BLOCK_BYTES, |part| part.bytes.next_multiple_of(BLOCK_BYTES));
            sum + DiskUsage { bytes, inodes: 1 }
        })
    }

    /// Makes the two directories, and does not flush them.
    pub(crate) fn unpack(&self, dirs: &CheckpointDirs) -> Result<()> {
        for (file, part) in &self.files {
            let places = [(STATE, &dirs.state), (LINKS, &dirs.links)].into_iter();
            let mut paths = places.flat_map(|(name, dir)| {
                file.path.strip_prefix(name).map(|below| dir.iter().chain(below).collect())
            });
            let path: PathBuf =
                paths.next().ok_or_else(|| Error::invalid("its checkpoint has a stray file"))?;
            self.write(file, *part, &path).context(|| "cannot write its memory")?;
        }
        Ok(())
    }

    fn write(&self, file: &CheckpointFile, part: Option<Part>, path: &Path) -> io::Result<()> {
        let made = match part {
            None => fs::create_dir(path).and_then(|()| File::open(path))?,
            Some(part) => {
                let made = File::create_new(path)?;
                open_part(self.artifact.path(), part)?.copy_to(&made).map(|()| made)?
            }
        };
        made.set_permissions(Permissions::from_mode(file.mode))?;
        let time = Timespec { tv_sec: file.modified.0, tv_nsec: file.modified.1.into() };
        Ok(futimens(made, &Timestamps { last_access: time, last_modification: time })?)
    }
}
