//! Walks a stack of layers as overlayfs would show it, but with its whiteouts in sight.
//!
//! The layers are hostile. No symlink is followed, no mount point crossed and nothing but a regular
//! file or a directory opened. Any depth takes one descriptor for each layer, and no recursion.

use std::{
    collections::BTreeSet,
    ffi::{OsStr, OsString},
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
    path::PathBuf,
};

use cubelet_sandbox_core::{Context, Error, ErrorKind, Result};
use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat},
    io::Errno,
};

use crate::{
    excerpt,
    unpack::{OPAQUE, kind},
};

/// The kernel's limit on a value, and on a list of names.
const MAX_XATTR_BYTES: usize = 64 << 10;

pub(super) type Xattrs = Vec<(Vec<u8>, Vec<u8>)>;

/// How far one layer has come along the current path.
struct Cursor {
    dir: OwnedFd,
    /// The device and inode of each directory above `dir`.
    above: Vec<(u64, u64)>,
}

/// One directory of a stack of layers.
pub(super) struct View {
    /// Topmost first.
    layers: Vec<Cursor>,
    depth: usize,
}

/// Is shown a tree, depth first. `dir` is the topmost directory that has the name.
pub(super) trait Visitor {
    /// Anything but a directory.
    fn file(&mut self, dir: &OwnedFd, name: &OsStr, stat: &Stat) -> Result<()>;

    /// `is_opaque` says that it hides all that lies below the stack.
    fn enter(&mut self, name: &OsStr, entered: &OwnedFd, is_opaque: bool) -> Result<()>;

    /// Comes for the root too.
    fn leave(&mut self, left: &OwnedFd) -> Result<()>;
}

pub(super) fn identity(stat: &Stat) -> (u64, u64) {
    (stat.st_dev, stat.st_ino)
}

pub(super) fn is_whiteout(stat: &Stat) -> bool {
    kind(stat) == FileType::CharacterDevice && stat.st_rdev == 0
}

impl View {
    pub(super) fn open(layers: &[PathBuf]) -> io::Result<Self> {
        let open =
            |path: &PathBuf| Ok(Cursor { dir: cubelet_tree::open(path)?, above: Vec::new() });
        Ok(Self { layers: layers.iter().map(open).collect::<io::Result<_>>()?, depth: 0 })
    }

    pub(super) fn is_at_root(&self) -> bool {
        self.depth == 0
    }

    /// The layers' directories that make up the current one.
    fn dirs(&self) -> impl Iterator<Item = &OwnedFd> {
        self.layers.iter().filter(|it| it.above.len() == self.depth).map(|it| &it.dir)
    }

    pub(super) fn top(&self) -> io::Result<&OwnedFd> {
        self.dirs().next().ok_or_else(changed)
    }

    fn names(&self) -> io::Result<BTreeSet<OsString>> {
        let mut names = BTreeSet::new();
        for dir in self.dirs() {
            names.extend(cubelet_tree::names(dir)?.collect::<io::Result<Vec<_>>>()?);
        }
        Ok(names)
    }

    pub(super) fn find(&self, name: &OsStr) -> io::Result<Option<(&OwnedFd, Stat)>> {
        for dir in self.dirs() {
            match fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => {}
                found => return Ok(Some((dir, found?))),
            }
        }
        Ok(None)
    }

    /// Goes down, even if there is no such directory. Answers whether it is opaque.
    pub(super) fn enter(&mut self, name: &OsStr) -> io::Result<bool> {
        let depth = self.depth;
        self.depth += 1;
        for layer in self.layers.iter_mut().filter(|layer| layer.above.len() == depth) {
            let inner = match cubelet_tree::open_below(&layer.dir, name) {
                Err(Errno::NOENT | Errno::XDEV) => continue,
                Err(Errno::NOTDIR | Errno::LOOP) => return Ok(true),
                inner => inner?,
            };
            layer.above.push(identity(&fs::fstat(&layer.dir)?));
            layer.dir = inner;
            let mut mark = [0; 1];
            if fs::fgetxattr(&layer.dir, OPAQUE, &mut mark[..]).is_ok() && mark == *b"y" {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Goes down into a directory that something above the stack hides.
    pub(super) fn enter_hidden(&mut self) {
        self.depth += 1;
    }

    pub(super) fn leave(&mut self) -> io::Result<()> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        for layer in self.layers.iter_mut().filter(|layer| layer.above.len() == self.depth) {
            layer.dir = fs::openat(&layer.dir, "..", flags, Mode::empty())?;
            if layer.above.pop() != Some(identity(&fs::fstat(&layer.dir)?)) {
                return Err(changed());
            }
        }
        self.depth -= 1;
        Ok(())
    }

    /// Visits all, in the order of the names. An error says where it happened.
    pub(super) fn walk(mut self, visitor: &mut impl Visitor) -> Result<()> {
        let mut path = PathBuf::from("/");
        self.walk_noting(&mut path, visitor).context(|| excerpt(&path.to_string_lossy()))
    }

    fn walk_noting(&mut self, path: &mut PathBuf, visitor: &mut impl Visitor) -> Result<()> {
        let mut pending = vec![self.names()?.into_iter()];
        while let Some(names) = pending.last_mut() {
            let Some(name) = names.next() else {
                visitor.leave(self.top()?)?;
                pending.pop();
                if path.pop() {
                    self.leave()?;
                }
                continue;
            };
            path.push(&name);
            let (dir, stat) = self.find(&name)?.ok_or_else(changed)?;
            if kind(&stat) == FileType::Directory {
                let is_opaque = self.enter(&name)?;
                visitor.enter(&name, self.top()?, is_opaque)?;
                pending.push(self.names()?.into_iter());
            } else {
                visitor.file(dir, &name, &stat)?;
                path.pop();
            }
        }
        Ok(())
    }
}

fn changed() -> io::Error {
    io::Error::other("it changed meanwhile, or something is mounted on it")
}

/// Opens the regular file that `stat` describes.
pub(super) fn open_file(dir: &OwnedFd, name: &OsStr, stat: &Stat) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOATIME | OFlags::CLOEXEC;
    let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    let file = fs::openat2(dir, name, flags, Mode::empty(), confined)?;
    if identity(&fs::fstat(&file)?) == identity(stat) { Ok(file.into()) } else { Err(changed()) }
}

/// The extended attributes that a sandbox can set. The others are overlayfs's, or the machine's.
pub(super) fn xattrs(file: impl AsFd) -> Result<Xattrs> {
    let read = |get: &dyn Fn(&mut [u8]) -> Result<usize, Errno>| {
        let mut bytes = vec![0; 256];
        let length = match get(&mut bytes) {
            Err(Errno::NOTSUP) => 0,
            Err(Errno::RANGE) => {
                bytes.resize(MAX_XATTR_BYTES, 0);
                get(&mut bytes)?
            }
            length => length?,
        };
        bytes.truncate(length);
        io::Result::Ok(bytes)
    };
    let mut kept = Xattrs::new();
    for name in read(&|buffer| fs::flistxattr(&file, buffer))?.split(|byte| *byte == 0) {
        if matches!(name, b"trusted.overlay.redirect" | b"trusted.overlay.metacopy") {
            let why = "it only points to its content: mount with redirect_dir=off and metacopy=off";
            return Err(Error::new(ErrorKind::FailedPrecondition, why));
        }
        if name.starts_with(b"user.")
            || name.starts_with(b"system.posix_acl_")
            || name == b"security.capability"
        {
            kept.push((name.to_vec(), read(&|buffer| fs::fgetxattr(&file, name, buffer))?));
        }
    }
    kept.sort();
    Ok(kept)
}
