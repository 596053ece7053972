//! Writes a stack of layers as one OCI layer that has the same effect on the layers below it.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read, Write},
    ops::Range,
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStrExt, fs::FileExt},
    },
    path::PathBuf,
};

use cubelet_sandbox_core::{Error, Result};
use cubelet_tree::overlay::{LowerLookup, View, Visitor, is_whiteout, kind, open_file, xattrs};
use rustix::fs::{self, FileType, Stat};
use tar::{Builder, EntryType};
use tokio_util::sync::CancellationToken;

use super::{Item, Packer};
use crate::{tarball::BLOCK, unpack::MAX_RUNS};

/// Layers to pack, and those that the result will lie on. Each list is topmost first.
pub(crate) struct Changes {
    pub(crate) layers: Vec<PathBuf>,
    pub(crate) below: Vec<PathBuf>,
    /// `below` has the machine's own files, of which a sandbox may not read all.
    pub(crate) is_on_machine: bool,
}

impl Changes {
    /// Packs the layers into `sink`. Files keep their holes.
    pub(crate) fn pack(&self, sink: impl Write, max_bytes: u64) -> Result<()> {
        let (tar, cancel) = (Builder::new(sink), &CancellationToken::new());
        let (dir, first_names) = Default::default();
        let mut packer = Packer { tar, dir, first_names, memory: 0, bytes_left: max_bytes, cancel };
        let (view, below) = (View::open(&self.layers)?, View::open(&self.below)?);
        packer.directory(b"./", view.top()?)?;
        view.walk(&mut Walk { changes: self, packer: &mut packer, below, skipped: 0 })?;
        Ok(packer.tar.into_inner()?.flush()?)
    }
}

struct Walk<'a, 'b, W: Write> {
    changes: &'a Changes,
    packer: &'a mut Packer<'b, W>,
    below: View,
    /// The depth inside a directory that has been packed whole.
    skipped: usize,
}

impl<W: Write> Walk<'_, '_, W> {
    fn is_below(&self, name: &OsStr) -> io::Result<bool> {
        Ok(self.below.find(name)?.is_some_and(|(_, stat)| !is_whiteout(&stat)))
    }

    fn whiteout(&mut self, name: &[u8], stat: &Stat) -> Result<()> {
        let path = self.packer.dir.join(OsStr::from_bytes(&[b".wh.", name].concat()));
        let item = Item::new(EntryType::Regular, path.as_os_str().as_bytes(), stat, Vec::new());
        self.packer.append(item, io::empty())
    }

    /// Writes version 1.0 of GNU's format, whose content starts with the list of runs.
    fn sparse_file(&mut self, dir: &OwnedFd, name: &OsStr, stat: &Stat) -> Result<()> {
        let (file, size) = (open_file(dir, name, stat)?, stat.st_size.unsigned_abs());
        let runs = cubelet_tree::data_ranges(&file, size).take(MAX_RUNS as usize + 1);
        let runs = runs.collect::<io::Result<Vec<_>>>()?;
        if runs.len() as u64 > MAX_RUNS {
            return self.packer.file(dir, name, stat);
        }
        let mut map = format!("{}\n", runs.len()).into_bytes();
        runs.iter().try_for_each(|run| writeln!(map, "{}\n{}", run.start, run.end - run.start))?;
        map.resize(map.len().next_multiple_of(BLOCK), 0);

        let path = self.packer.path_of(name)?;
        let mut item =
            Item::new(EntryType::Regular, path.as_os_str().as_bytes(), stat, xattrs(&file)?);
        for (key, value) in [("major", 1), ("minor", 0), ("realsize", size)] {
            item.pax.push((format!("GNU.sparse.{key}").into(), value.to_string().into()));
        }
        let data: u64 = runs.iter().map(|run| run.end - run.start).sum();
        item.header.set_size(map.len() as u64 + data);
        let runs = Runs { file, current: 0..0, later: runs.into_iter() };
        self.packer.append(item, (&map[..]).chain(runs))
    }

    /// A layer cannot say that a directory was renamed, so it gets all that the directory shows.
    fn pack_whole_directory(&mut self) -> Result<()> {
        let Changes { layers, below, is_on_machine } = self.changes;
        if *is_on_machine {
            return Err(Error::precondition(
                "a directory of the machine's was renamed to this; copy it, and delete it, first",
            ));
        }
        let mut view = View::open(&[&layers[..], below].concat())?;
        self.packer.dir.iter().try_for_each(|name| view.enter(name).map(drop))?;
        let (changes, below) = (self.changes, View::open(&[])?);
        self.skipped = 1;
        // The end of this walk takes the packer out of the directory.
        view.walk(&mut Walk { changes, packer: &mut *self.packer, below, skipped: 0 })
    }
}

impl<W: Write> Visitor for Walk<'_, '_, W> {
    fn file(&mut self, dir: &OwnedFd, name: &OsStr, stat: &Stat) -> Result<()> {
        let has_holes = stat.st_blocks.unsigned_abs() * 512 < stat.st_size.unsigned_abs();
        match kind(stat) {
            _ if self.skipped > 0 => Ok(()),
            FileType::RegularFile if has_holes && stat.st_nlink == 1 => {
                self.sparse_file(dir, name, stat)
            }
            FileType::RegularFile | FileType::Symlink | FileType::Fifo => {
                self.packer.file(dir, name, stat)
            }
            _ if self.is_below(name)? => self.whiteout(name.as_bytes(), stat),
            _ => Ok(()),
        }
    }

    fn enter(&mut self, name: &OsStr, entered: &OwnedFd, lower: &LowerLookup) -> Result<()> {
        if self.skipped > 0 {
            self.skipped += 1;
            return Ok(());
        }
        self.packer.enter(name, entered, lower)?;
        let covers = self.is_below(name)?;
        self.below.enter_lower(lower.clone())?;
        let merges = self.below.top().is_ok();
        let is_renamed = merges && !lower.is_plain(name);
        if covers && (is_renamed || !merges) {
            self.whiteout(b".wh..opq", &fs::fstat(entered).map_err(io::Error::from)?)?;
        }
        if is_renamed { self.pack_whole_directory() } else { Ok(()) }
    }

    fn leave(&mut self, left: &OwnedFd) -> Result<()> {
        if self.skipped == 0 {
            self.packer.leave(left)?;
        }
        self.skipped = self.skipped.saturating_sub(1);
        if self.skipped == 0 && !self.below.is_at_root() {
            self.below.leave()?;
        }
        Ok(())
    }
}

/// Reads some ranges of a file, one after another.
struct Runs {
    file: File,
    current: Range<u64>,
    later: std::vec::IntoIter<Range<u64>>,
}

impl Read for Runs {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            let Some(next) = self.later.next() else { return Ok(0) };
            self.current = next;
        }
        let length = (self.current.end - self.current.start).min(buffer.len() as u64);
        let count = self.file.read_at(&mut buffer[..length as usize], self.current.start)?;
        self.current.start += count as u64;
        Ok(count)
    }
}
