//! Creates empty filesystems. `mke2fs` runs once for each size, and later disks are copies of its
//! result.

use std::{
    collections::VecDeque,
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::Path,
    process::{Command, Stdio},
    sync::Arc,
};

use cubelet_sandbox_core::{Error, Result};
use parking_lot::Mutex;
use rustix::io::Errno;

/// The number of cached templates. Each takes a few hundred KiB.
const MAX_TEMPLATES: usize = 8;
const PAGE: usize = 4096;

/// The parts of an empty filesystem that are not zeros, by their offsets.
type Template = Vec<(u64, Vec<u8>)>;

/// A cache entry. It is locked while its template is made, so only callers of the same size wait.
type Slot = Arc<Mutex<Option<Arc<Template>>>>;

static TEMPLATES: Mutex<VecDeque<(u64, Slot)>> = Mutex::new(VecDeque::new());

/// Makes the file `path`, which gets that name only once it holds a whole filesystem.
pub(crate) fn write(path: &Path, bytes: u64) -> Result<()> {
    let dir = path.parent().unwrap_or(path);
    let (template, temporary) = (template(dir, bytes)?, tempfile::NamedTempFile::new_in(dir)?);
    let file = temporary.as_file();
    file.set_len(bytes)?;
    template.iter().try_for_each(|(offset, data)| file.write_all_at(data, *offset))?;
    file.sync_data()?;
    temporary.persist(path).map_err(io::Error::from)?;
    Ok(())
}

fn template(scratch: &Path, bytes: u64) -> Result<Arc<Template>> {
    let slot = {
        let mut templates = TEMPLATES.lock();
        let position = templates.iter().position(|(size, _)| *size == bytes);
        let known = position.and_then(|position| templates.remove(position));
        let slot = known.map(|(_, slot)| slot).unwrap_or_default();
        templates.push_front((bytes, slot.clone()));
        templates.truncate(MAX_TEMPLATES);
        slot
    };
    let mut template = slot.lock();
    match &*template {
        Some(known) => Ok(known.clone()),
        None => Ok(template.insert(Arc::new(run_mke2fs(scratch, bytes)?)).clone()),
    }
}

fn run_mke2fs(scratch: &Path, bytes: u64) -> Result<Template> {
    let file = tempfile::NamedTempFile::new_in(scratch)?;
    file.as_file().set_len(bytes)?;
    let missing = || Error::precondition("there is no mke2fs: install e2fsprogs");
    let mut mke2fs = Command::new(cubelet_tree::find_program("mke2fs").ok_or_else(missing)?);
    mke2fs.args(["-q", "-F", "-t", "ext4", "-m", "0", "-I", "256", "-i", "8192"]);
    mke2fs.args(["-O", "^resize_inode,sparse_super2,metadata_csum"]);
    mke2fs.args(["-E", "nodiscard,lazy_itable_init,lazy_journal_init,num_backup_sb=1"]);
    // The smallest journal has 1,024 blocks, and it comes out of the limit.
    match bytes >> 20 {
        _ if bytes < crate::MIN_JOURNALLED_BYTES => {
            mke2fs.args(["-b", "1024", "-O", "^has_journal"])
        }
        0..128 => mke2fs.args(["-b", "1024", "-J", "size=1"]),
        128..1024 => mke2fs.args(["-b", "4096", "-J", "size=4"]),
        1024..8192 => mke2fs.args(["-b", "4096", "-J", "size=16"]),
        _ => mke2fs.args(["-b", "4096", "-J", "size=64"]),
    };
    let output = mke2fs.arg(file.path()).env("LC_ALL", "C").stdin(Stdio::null()).output()?;
    if !output.status.success() {
        let room = rustix::fs::statvfs(scratch).map_err(io::Error::from)?;
        if room.f_bavail * room.f_frsize < crate::MIN_BYTES {
            return Err(io::Error::from(Errno::NOSPC).into());
        }
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(Error::internal(format_args!("mke2fs failed: {:.200}", said.trim())));
    }
    Ok(read_data(file.as_file(), bytes)?)
}

fn read_data(file: &File, size: u64) -> io::Result<Template> {
    let mut parts = Template::new();
    for range in cubelet_tree::data_ranges(file, size) {
        let range = range?;
        for offset in range.clone().step_by(PAGE) {
            let mut page = vec![0; PAGE.min((range.end - offset) as usize)];
            file.read_exact_at(&mut page, offset)?;
            match parts.last_mut() {
                _ if page.iter().all(|byte| *byte == 0) => {}
                Some((at, data)) if *at + data.len() as u64 == offset => data.extend(page),
                _ => parts.push((offset, page)),
            }
        }
    }
    Ok(parts)
}
