//! Copies a stack of layers into one that has the same effect.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::fd::OwnedFd,
    path::PathBuf,
};

use cubelet_sandbox_core::Result;
use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, Stat, XattrFlags},
    io::Errno,
};

use super::view::{View, Visitor, identity, is_whiteout, open_file, xattrs};
use crate::{
    layers::{LayerDir, Layers},
    unpack::{Attributes, OPAQUE, kind},
};

struct Copier<'a> {
    layers: &'a Layers,
    target: View,
    below: Option<View>,
    /// Has a link to each file whose other names are still to come, since no path may reach it.
    stash: Option<(LayerDir, OwnedFd)>,
    /// How many names those files have left.
    stashed: HashMap<(u64, u64), u64>,
}

/// Given the layers `below` the stack, it leaves out the whiteouts that hide nothing any more:
/// those can show up in listings, as names that cannot be opened.
pub(super) fn copy(
    layers: &Layers,
    stack: &[PathBuf],
    below: Option<&[PathBuf]>,
) -> Result<LayerDir> {
    let dir = layers.create_dir("s")?;
    let target = View::open(&[dir.path().to_owned()])?;
    let below = below.map(View::open).transpose()?;
    let mut copier = Copier { layers, target, below, stash: None, stashed: HashMap::new() };
    View::open(stack)?.walk(&mut copier)?;
    // Until the stash has gone, a file would show one link too many.
    if let Some((stash, _)) = &copier.stash {
        cubelet_tree::remove(stash.path())?;
    }
    Ok(dir)
}

impl Visitor for Copier<'_> {
    fn file(&mut self, dir: &OwnedFd, name: &OsStr, stat: &Stat) -> Result<()> {
        if is_whiteout(stat) {
            return Ok(self.whiteout(name)?);
        }
        let here = self.target.top()?;
        let key = || format!("{}-{}", stat.st_dev, stat.st_ino);
        if let (Some((_, stash)), Some(left)) = (&self.stash, self.stashed.get_mut(&identity(stat)))
        {
            *left -= 1;
            // The last name takes the stash's link, as the file may have as many as are allowed.
            let linked = if *left == 0 {
                self.stashed.remove(&identity(stat));
                fs::renameat(stash, key(), here, name)
            } else {
                fs::linkat(stash, key(), here, name, AtFlags::empty())
            };
            return Ok(linked.map_err(io::Error::from)?);
        }
        match kind(stat) {
            FileType::RegularFile => {
                let source = open_file(dir, name, stat)?;
                let copy = copy_content(&source, stat.st_size.unsigned_abs(), here, name)?;
                Attributes::of(stat, xattrs(&source)?).apply(copy)?;
            }
            FileType::Symlink | FileType::Fifo | FileType::Socket => {
                copy_node(dir, name, stat, here)?;
            }
            // A sandbox gets its devices from the runtime.
            _ => return Ok(self.whiteout(name)?),
        }
        if stat.st_nlink > 1 {
            let (_, stash) = match &mut self.stash {
                Some(stash) => stash,
                none => {
                    let dir = self.layers.create_dir("s")?;
                    let open = cubelet_tree::open(dir.path())?;
                    none.insert((dir, open))
                }
            };
            fs::linkat(here, name, stash, key(), AtFlags::empty()).map_err(io::Error::from)?;
            self.stashed.insert(identity(stat), link_count(stat) - 1);
        }
        Ok(())
    }

    fn enter(&mut self, name: &OsStr, _: &OwnedFd, is_opaque: bool) -> Result<()> {
        fs::mkdirat(self.target.top()?, name, Mode::RWXU).map_err(io::Error::from)?;
        self.target.enter(name)?;
        if is_opaque {
            fs::fsetxattr(self.target.top()?, OPAQUE, b"y", XattrFlags::empty())
                .map_err(io::Error::from)?;
        }
        match &mut self.below {
            Some(below) if is_opaque => below.enter_hidden(),
            Some(below) => below.enter(name).map(drop)?,
            None => {}
        }
        Ok(())
    }

    /// Attributes come last: each new child changes the time, and would inherit default ACLs.
    fn leave(&mut self, left: &OwnedFd) -> Result<()> {
        let stat = fs::fstat(left).map_err(io::Error::from)?;
        Attributes::of(&stat, xattrs(left)?).apply(self.target.top()?)?;
        if !self.target.is_at_root() {
            self.target.leave()?;
            self.below.as_mut().map(View::leave).transpose()?;
        }
        Ok(())
    }
}

impl Copier<'_> {
    fn whiteout(&self, name: &OsStr) -> io::Result<()> {
        if let Some(below) = &self.below
            && below.find(name)?.is_none_or(|(_, stat)| is_whiteout(&stat))
        {
            return Ok(());
        }
        Ok(fs::mknodat(self.target.top()?, name, FileType::CharacterDevice, Mode::empty(), 0)?)
    }
}

#[allow(clippy::useless_conversion, reason = "the field's width depends on the architecture")]
fn link_count(stat: &Stat) -> u64 {
    stat.st_nlink.into()
}

/// Holes stay holes. The kernel does the copying, and shares the blocks where the filesystem can.
fn copy_content(mut source: &File, size: u64, dir: &OwnedFd, name: &OsStr) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut copy = File::from(fs::openat(dir, name, flags, Mode::RUSR)?);
    let mut done = 0;
    while done < size {
        let start = match fs::seek(source, fs::SeekFrom::Data(done)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        done = fs::seek(source, fs::SeekFrom::Hole(start))?;
        source.seek(SeekFrom::Start(start))?;
        copy.seek(SeekFrom::Start(start))?;
        io::copy(&mut source.take(done - start), &mut copy)?;
    }
    if done != size {
        copy.set_len(size)?;
    }
    Ok(copy)
}

fn copy_node(dir: &OwnedFd, name: &OsStr, stat: &Stat, into: &OwnedFd) -> io::Result<()> {
    let is_link = kind(stat) == FileType::Symlink;
    if is_link {
        fs::symlinkat(fs::readlinkat(dir, name, Vec::new())?, into, name)?;
    } else {
        fs::mknodat(into, name, kind(stat), Mode::RUSR, 0)?;
    }
    Attributes::of(stat, Vec::new()).apply_at(into, name, is_link)
}
