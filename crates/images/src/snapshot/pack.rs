//! Writes the merged view of a stack of layers as one tar stream.

mod changes;

use std::{
    collections::HashMap,
    ffi::OsStr,
    io::{self, Read, Write},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::PathBuf,
};

use cubelet_sandbox_core::{Error, Result};
use cubelet_tree::overlay::{
    LowerLookup, View, Visitor, Xattrs, identity, kind, open_file, xattrs,
};
use rustix::fs::{self, FileType, Stat};
use tar::{Builder, EntryType, Header};
use tokio_util::sync::CancellationToken;

pub(super) use self::changes::Changes;
use crate::tarball::{BLOCK, LimitedReader, MAX_PATH_BYTES, too_large};

/// The memory limit for the first names of files with hard links.
const MAX_MEMORY: usize = 256 << 20;
const SIZE_SETTING: &str = "maxLayerSize";

struct Packer<'a, W: Write> {
    tar: Builder<W>,
    dir: PathBuf,
    first_names: HashMap<(u64, u64), PathBuf>,
    memory: usize,
    bytes_left: u64,
    cancel: &'a CancellationToken,
}

/// Packs `layers` into `sink`. `max_bytes` counts the holes of sparse files, which are written as
/// zeros since not every reader knows them.
pub(super) fn pack<W: Write>(
    layers: &[PathBuf],
    sink: W,
    max_bytes: u64,
    cancel: &CancellationToken,
) -> Result<W> {
    let (tar, dir, first_names) = (Builder::new(sink), PathBuf::new(), HashMap::new());
    let mut packer = Packer { tar, dir, first_names, memory: 0, bytes_left: max_bytes, cancel };
    let view = View::open(layers)?;
    packer.directory(b"./", view.top()?)?;
    view.walk(&mut packer)?;
    Ok(packer.tar.into_inner()?)
}

fn unrepresentable(why: &str) -> Error {
    Error::precondition(format_args!("an image cannot hold {why}"))
}

impl<W: Write> Packer<'_, W> {
    fn path_of(&self, name: &OsStr) -> Result<PathBuf> {
        let path = self.dir.join(name);
        if name.as_bytes().starts_with(b".wh.") {
            return Err(unrepresentable("a name that starts with .wh."));
        }
        if path.as_os_str().len() >= MAX_PATH_BYTES {
            return Err(unrepresentable("a path this long"));
        }
        Ok(path)
    }

    fn directory(&mut self, path: &[u8], dir: &OwnedFd) -> Result<()> {
        let stat = fs::fstat(dir).map_err(io::Error::from)?;
        self.append(Item::new(EntryType::Directory, path, &stat, xattrs(dir)?), io::empty())
    }

    fn append(&mut self, item: Item, content: impl Read) -> Result<()> {
        let Item { mut header, mut pax } = item;
        let size = header.size()?;
        let left = self.bytes_left.checked_sub(size.saturating_add(BLOCK as u64));
        self.bytes_left = left.ok_or_else(|| too_large(SIZE_SETTING))?;
        if size >= 1 << 33 {
            pax.push((b"size".to_vec(), size.to_string().into()));
        }
        if !pax.is_empty() {
            let body: Vec<u8> = pax.iter().flat_map(|(key, it)| pax_record(key, it)).collect();
            let mut extension = Header::new_ustar();
            extension.set_entry_type(EntryType::XHeader);
            extension.set_size(body.len() as u64);
            extension.set_mode(0o644);
            self.tar.append_data(&mut extension, "PaxHeader", &body[..])?;
        }
        header.set_cksum();
        let (stream, cancel) = (content.take(size), self.cancel);
        Ok(self
            .tar
            .append(&header, LimitedReader { stream, left: size, setting: SIZE_SETTING, cancel })?)
    }
}

impl<W: Write> Visitor for Packer<'_, W> {
    fn file(&mut self, dir: &OwnedFd, name: &OsStr, stat: &Stat) -> Result<()> {
        // Whiteouts have done their work, and tar has no sockets.
        if !matches!(kind(stat), FileType::RegularFile | FileType::Symlink | FileType::Fifo) {
            return Ok(());
        }
        let path = self.path_of(name)?;
        let item = |kind, xattrs| Item::new(kind, path.as_os_str().as_bytes(), stat, xattrs);
        if let Some(first) = self.first_names.get(&identity(stat)) {
            let link = item(EntryType::Link, Vec::new()).linked_to(first.as_os_str().as_bytes());
            return self.append(link, io::empty());
        }
        if stat.st_nlink > 1 {
            self.memory += path.as_os_str().len() + 64;
            if self.memory > MAX_MEMORY {
                return Err(unrepresentable("this many hard links"));
            }
            self.first_names.insert(identity(stat), path.clone());
        }
        match kind(stat) {
            FileType::RegularFile => {
                let file = open_file(dir, name, stat)?;
                let mut item = item(EntryType::Regular, xattrs(&file)?);
                item.header.set_size(stat.st_size.unsigned_abs());
                self.append(item, file)
            }
            FileType::Symlink => {
                let target = fs::readlinkat(dir, name, Vec::new()).map_err(io::Error::from)?;
                let link = item(EntryType::Symlink, Vec::new()).linked_to(target.as_bytes());
                self.append(link, io::empty())
            }
            _ => self.append(item(EntryType::Fifo, Vec::new()), io::empty()),
        }
    }

    fn enter(&mut self, name: &OsStr, entered: &OwnedFd, _: &LowerLookup) -> Result<()> {
        self.dir = self.path_of(name)?;
        self.directory(&[self.dir.as_os_str().as_bytes(), b"/"].concat(), entered)
    }

    fn leave(&mut self, _: &OwnedFd) -> Result<()> {
        self.dir.pop();
        Ok(())
    }
}

/// An entry's header, and what does not fit in it.
struct Item {
    header: Header,
    pax: Xattrs,
}

impl Item {
    fn new(kind: EntryType, path: &[u8], stat: &Stat, xattrs: Xattrs) -> Self {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(stat.st_mode & 0o7777);
        header.set_uid(stat.st_uid.into());
        header.set_gid(stat.st_gid.into());
        header.set_mtime(stat.st_mtime.max(0).unsigned_abs());
        header.set_size(0);
        // PAX ends a key at the first equals sign.
        let mut pax: Xattrs = (xattrs.into_iter().filter(|(name, _)| !name.contains(&b'=')))
            .map(|(name, value)| ([b"SCHILY.xattr.", &name[..]].concat(), value))
            .collect();
        if stat.st_mtime_nsec != 0 || stat.st_mtime < 0 {
            let nanos = i128::from(stat.st_mtime) * 1_000_000_000 + i128::from(stat.st_mtime_nsec);
            let (sign, nanos) = (if nanos < 0 { "-" } else { "" }, nanos.abs());
            let time = format!("{sign}{}.{:09}", nanos / 1_000_000_000, nanos % 1_000_000_000);
            pax.push((b"mtime".to_vec(), time.into()));
        }
        set_text(&mut header.as_old_mut().name, b"path", path, &mut pax);
        Self { header, pax }
    }

    fn linked_to(mut self, target: &[u8]) -> Self {
        set_text(&mut self.header.as_old_mut().linkname, b"linkpath", target, &mut self.pax);
        self
    }
}

fn set_text(field: &mut [u8], key: &[u8], text: &[u8], pax: &mut Xattrs) {
    match field.get_mut(..text.len()) {
        Some(field) => field.copy_from_slice(text),
        None => {
            field[0] = b'_';
            pax.insert(0, (key.to_vec(), text.to_vec()));
        }
    }
}

/// "LENGTH KEY=VALUE\n", where LENGTH counts all of that.
fn pax_record(key: &[u8], value: &[u8]) -> Vec<u8> {
    let rest = key.len() + value.len() + 3;
    let digits = |number: usize| number.to_string().len();
    let length = rest + digits(rest + digits(rest));
    [format!("{length} ").as_bytes(), key, b"=", value, b"\n"].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pax_record_states_its_own_length() {
        for size in 0..1100 {
            let record = String::from_utf8(pax_record(b"k", &vec![b'v'; size])).unwrap();
            assert_eq!(record.split_once(' ').unwrap().0, record.len().to_string());
        }
    }
}
