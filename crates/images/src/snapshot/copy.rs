//! Copies a stack of layers into one that has the same effect.

use std::{
    collections::{BTreeSet, HashMap},
    ffi::OsStr,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    ops::Range,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use cubelet_sandbox_core::{
    Result,
    adapter::{DiskUsage, Reservation},
};
use cubelet_tree::overlay::{
    Index, LowerLookup, View, Visitor, identity, is_whiteout, kind, link_count, open_file,
    tag_link_group, xattrs,
};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};

use crate::{
    layers::{LayerDir, Layers},
    unpack::{Attributes, note_owners},
};

const BLOCK_BYTES: u64 = 4096;
/// A large file is counted in parts, so that what is counted as written soon is.
const PART_BYTES: u64 = 16 << 20;

struct Copier<'a> {
    layers: &'a Layers,
    space: &'a dyn Reservation,
    dir: LayerDir,
    target: View,
    owners: BTreeSet<u32>,
    link_groups: u64,
    below: Option<View>,
    /// A temporary directory with a link to each file whose other names are still to come, since
    /// its own path may be too long to use.
    link_sources: Option<(LayerDir, OwnedFd)>,
    /// How many names those files have left.
    names_left: HashMap<(u64, u64), u64>,
}

/// Copies an overlay's upper directory. The layers `below` it are searched only if a file of theirs
/// that has hard links was changed. Also returns the copy's high owners.
pub(super) fn copy_upper(
    layers: &Layers,
    upper: &Path,
    work: &Path,
    below: &[PathBuf],
    space: &dyn Reservation,
) -> Result<(LayerDir, BTreeSet<u32>)> {
    let mut copier = Copier::new(layers, None, space)?;
    View::open(&[upper.to_owned()])?.walk(&mut copier)?;
    if let Some(index) = Index::open(work)? {
        let staging = layers.create_dir("s")?;
        copier.target = View::open(&[staging.path().to_owned()])?;
        for (name, stat) in &index.entries {
            copier.file(&index.dir, name, stat)?;
            // Even one that has no name in the upper directory is about to get several.
            copier.link_groups += 1;
            tag_link_group(copier.target.top()?, name, &copier.dir.name(), copier.link_groups)?;
        }
        let stack = [&[copier.dir.path().to_owned()], below].concat();
        index.link_into(&stack, copier.target.top()?)?;
        cubelet_tree::remove(staging.path())?;
    }
    copier.finish()
}

pub(super) fn copy_layer(
    layers: &Layers,
    layer: &Path,
    space: &dyn Reservation,
) -> Result<LayerDir> {
    let mut copier = Copier::new(layers, None, space)?;
    View::open(&[layer.to_owned()])?.walk(&mut copier)?;
    Ok(copier.finish()?.0)
}

/// Merges a stack of layers into one, and also returns its high owners. Whiteouts that hide nothing
/// in the layers `below` are left out, since they can show up in listings as names that cannot be
/// opened.
pub(super) fn merge(
    layers: &Layers,
    stack: &[PathBuf],
    below: &[PathBuf],
    space: &dyn Reservation,
) -> Result<(LayerDir, BTreeSet<u32>)> {
    let mut copier = Copier::new(layers, Some(View::open(below)?), space)?;
    View::open(stack)?.walk(&mut copier)?;
    copier.finish()
}

/// Copies anything but a directory to `copy` in `into`. Returns `false` for a device, since a
/// sandbox gets those from the runtime.
pub(crate) fn copy_file(
    dir: &OwnedFd,
    name: &OsStr,
    stat: &Stat,
    into: &OwnedFd,
    copy: &OsStr,
    space: &dyn Reservation,
) -> Result<bool> {
    space.write(DiskUsage { bytes: 0, inodes: 1 })?;
    match kind(stat) {
        FileType::RegularFile => {
            let source = open_file(dir, name, stat)?;
            let copy = copy_content(&source, stat.st_size.unsigned_abs(), into, copy, space)?;
            return Ok(Attributes::of(stat, xattrs(&source)?).apply(copy).map(|()| true)?);
        }
        FileType::Symlink => {
            fs::readlinkat(dir, name, Vec::new()).and_then(|to| fs::symlinkat(to, into, copy))
        }
        FileType::Fifo | FileType::Socket => fs::mknodat(into, copy, kind(stat), Mode::RUSR, 0),
        _ => return Ok(false),
    }
    .map_err(io::Error::from)?;
    let is_link = kind(stat) == FileType::Symlink;
    Ok(Attributes::of(stat, Vec::new()).apply_at(into, copy, is_link).map(|()| true)?)
}

impl Visitor for Copier<'_> {
    fn file(&mut self, dir: &OwnedFd, name: &OsStr, stat: &Stat) -> Result<()> {
        if is_whiteout(stat) {
            return Ok(self.whiteout(name)?);
        }
        let here = self.target.top()?;
        let key = || format!("{}-{}", stat.st_dev, stat.st_ino);
        if let (Some((_, link_sources)), Some(left)) =
            (&self.link_sources, self.names_left.get_mut(&identity(stat)))
        {
            *left -= 1;
            // The last name takes over the temporary link, as the file may be at the limit of
            // links.
            let linked = if *left == 0 {
                self.names_left.remove(&identity(stat));
                fs::renameat(link_sources, key(), here, name)
            } else {
                fs::linkat(link_sources, key(), here, name, AtFlags::empty())
            };
            return Ok(linked.map_err(io::Error::from)?);
        }
        if !copy_file(dir, name, stat, here, name, self.space)? {
            return Ok(self.whiteout(name)?);
        }
        note_owners(&mut self.owners, stat);
        if stat.st_nlink > 1 {
            self.link_groups += 1;
            tag_link_group(here, name, &self.dir.name(), self.link_groups)?;
            let (_, link_sources) = match &mut self.link_sources {
                Some(link_sources) => link_sources,
                none => {
                    let dir = self.layers.create_dir("s")?;
                    let open = cubelet_tree::open(dir.path())?;
                    none.insert((dir, open))
                }
            };
            fs::linkat(here, name, link_sources, key(), AtFlags::empty())
                .map_err(io::Error::from)?;
            self.names_left.insert(identity(stat), link_count(stat) - 1);
        }
        Ok(())
    }

    fn enter(&mut self, name: &OsStr, _: &OwnedFd, lower: &LowerLookup) -> Result<()> {
        self.space.write(DiskUsage { bytes: BLOCK_BYTES, inodes: 1 })?;
        fs::mkdirat(self.target.top()?, name, Mode::RWXU).map_err(io::Error::from)?;
        self.target.enter(name)?;
        lower.mark(self.target.top()?, name)?;
        if let Some(below) = &mut self.below {
            below.enter_lower(lower.clone())?;
        }
        Ok(())
    }

    /// Attributes come last: each new child changes the time, and would inherit default ACLs.
    fn leave(&mut self, left: &OwnedFd) -> Result<()> {
        let stat = fs::fstat(left).map_err(io::Error::from)?;
        note_owners(&mut self.owners, &stat);
        Attributes::of(&stat, xattrs(left)?).apply(self.target.top()?)?;
        if !self.target.is_at_root() {
            self.target.leave()?;
            self.below.as_mut().map(View::leave).transpose()?;
        }
        Ok(())
    }
}

impl<'a> Copier<'a> {
    fn new(layers: &'a Layers, below: Option<View>, space: &'a dyn Reservation) -> Result<Self> {
        let dir = layers.create_dir("s")?;
        let target = View::open(&[dir.path().to_owned()])?;
        let (owners, names_left) = (BTreeSet::new(), HashMap::new());
        Ok(Self {
            layers,
            space,
            dir,
            target,
            owners,
            link_groups: 0,
            below,
            link_sources: None,
            names_left,
        })
    }

    fn finish(self) -> Result<(LayerDir, BTreeSet<u32>)> {
        // Until the temporary links are gone, a file shows one link too many.
        if let Some((link_sources, _)) = &self.link_sources {
            cubelet_tree::remove(link_sources.path())?;
        }
        Ok((self.dir, self.owners))
    }

    fn whiteout(&self, name: &OsStr) -> io::Result<()> {
        if let Some(below) = &self.below
            && below.find(name)?.is_none_or(|(_, stat)| is_whiteout(&stat))
        {
            return Ok(());
        }
        Ok(fs::mknodat(self.target.top()?, name, FileType::CharacterDevice, Mode::empty(), 0)?)
    }
}

/// Copies a file's content in the kernel, and keeps its holes.
fn copy_content(
    mut source: &File,
    size: u64,
    dir: &OwnedFd,
    name: &OsStr,
    space: &dyn Reservation,
) -> Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut copy = File::from(fs::openat(dir, name, flags, Mode::RUSR).map_err(io::Error::from)?);
    let mut done = 0;
    for range in cubelet_tree::data_ranges(source, size) {
        let Range { start, end } = range?;
        source.seek(SeekFrom::Start(start))?;
        copy.seek(SeekFrom::Start(start))?;
        for part in (start..end).step_by(PART_BYTES as usize) {
            let length = PART_BYTES.min(end - part);
            space.write(DiskUsage { bytes: length.next_multiple_of(BLOCK_BYTES), inodes: 0 })?;
            io::copy(&mut source.take(length), &mut copy)?;
        }
        done = end;
    }
    if done != size {
        copy.set_len(size)?;
    }
    Ok(copy)
}
