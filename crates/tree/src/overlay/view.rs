//! Walks a stack of layers as overlayfs would show it, except that whiteouts are visible.
//!
//! The layers are hostile. No symlink is followed, no mount point crossed and nothing but a regular
//! file or a directory opened. Any depth takes one descriptor for each layer, and no recursion.

use std::{
    collections::BTreeSet,
    ffi::{OsStr, OsString},
    io,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use cubelet_sandbox_core::{Context, Result};
use rustix::{
    fs::{self, AtFlags, FileType, Mode, Stat, XattrFlags},
    io::Errno,
};

use super::{OPAQUE, REDIRECT, changed, identity, kind, read_xattr};
use crate::dir::{DIRECTORY, names, open, open_below};

/// Where a layer is searched for a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lookup {
    /// The path starts at the layer's root. Otherwise `names` is one name in the parent.
    is_absolute: bool,
    names: Vec<OsString>,
}

impl Lookup {
    fn of(name: &OsStr) -> Self {
        Self { is_absolute: false, names: vec![name.to_owned()] }
    }

    /// Continues the path with the value of a redirect.
    fn follow(&mut self, redirect: &[u8]) -> io::Result<()> {
        let absolute = redirect.strip_prefix(b"/");
        let names = Vec::from_iter(absolute.unwrap_or(redirect).split(|byte| *byte == b'/'));
        if names.iter().any(|name| matches!(*name, b"" | b"." | b".."))
            || (absolute.is_none() && names.len() > 1)
        {
            return Err(io::Error::other("its redirect is damaged"));
        }
        if absolute.is_some() {
            *self = Self { is_absolute: true, names: Vec::new() };
        }
        self.names.extend(names.into_iter().map(|name| OsStr::from_bytes(name).to_owned()));
        Ok(())
    }
}

/// How the lookup of a directory continues in the layers below a stack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LowerLookup {
    /// The directory is opaque: the lookup ends.
    Opaque,
    /// The directory merges with the one that this lookup finds.
    At(Lookup),
}

impl LowerLookup {
    /// Whether a directory called `name` merges with those of the same name below.
    pub fn is_plain(&self, name: &OsStr) -> bool {
        *self == Self::At(Lookup::of(name))
    }

    /// Sets the opaque or redirect attribute that gives `dir`, called `name`, this lookup.
    pub fn mark(&self, dir: &OwnedFd, name: &OsStr) -> io::Result<()> {
        let (key, value) = match self {
            Self::Opaque => (OPAQUE, b"y".to_vec()),
            _ if self.is_plain(name) => return Ok(()),
            Self::At(Lookup { is_absolute, names }) => {
                let start = Path::new(if *is_absolute { "/" } else { "" });
                let path = start.join(PathBuf::from_iter(names));
                (REDIRECT, path.as_os_str().as_bytes().to_vec())
            }
        };
        Ok(fs::fsetxattr(dir, key, &value, XattrFlags::empty())?)
    }
}

/// A directory of one layer that the walk may come back to.
struct Visited {
    parent: usize,
    name: OsString,
    identity: (u64, u64),
}

const ROOT: usize = 0;

/// One layer, with one directory of it open.
struct Cursor {
    root: PathBuf,
    /// The directories on the way, each after its parent.
    visited: Vec<Visited>,
    at: usize,
    dir: OwnedFd,
}

impl Cursor {
    fn new(root: &Path) -> io::Result<Self> {
        let dir = open(root)?;
        let top =
            Visited { parent: ROOT, name: OsString::new(), identity: identity(&fs::fstat(&dir)?) };
        Ok(Self { root: root.to_owned(), visited: vec![top], at: ROOT, dir })
    }

    fn descend(&mut self, name: &OsStr) -> Result<(), Errno> {
        let dir = open_below(&self.dir, name)?;
        let identity = identity(&fs::fstat(&dir)?);
        self.visited.push(Visited { parent: self.at, name: name.to_owned(), identity });
        (self.at, self.dir) = (self.visited.len() - 1, dir);
        Ok(())
    }

    fn go_to(&mut self, place: usize) -> io::Result<()> {
        if place == self.at {
            return Ok(());
        }
        if place == self.visited[self.at].parent {
            self.dir = fs::openat(&self.dir, "..", DIRECTORY, Mode::empty())?;
        } else {
            let upwards = std::iter::successors(Some(place), |it| Some(self.visited[*it].parent));
            let way = Vec::from_iter(upwards.take_while(|it| *it != ROOT));
            self.dir = open(&self.root)?;
            for step in way.into_iter().rev() {
                self.dir = open_below(&self.dir, &self.visited[step].name)?;
            }
        }
        self.at = place;
        let is_same = identity(&fs::fstat(&self.dir)?) == self.visited[place].identity;
        if is_same { Ok(()) } else { Err(changed()) }
    }

    /// Follows `lookup` from the open directory, as the kernel does. Answers whether that led to a
    /// directory, and where the search goes on in the next layer.
    fn search(&mut self, lookup: &Lookup) -> io::Result<(bool, LowerLookup)> {
        let mut next = Lookup { is_absolute: lookup.is_absolute, names: Vec::new() };
        let (mut is_found, mut stops) = (true, false);
        for name in &lookup.names {
            let mut redirect = Vec::new();
            match is_found.then(|| self.descend(name)) {
                None | Some(Err(Errno::NOENT | Errno::XDEV)) => is_found = false,
                Some(Err(Errno::NOTDIR | Errno::LOOP)) => return Ok((false, LowerLookup::Opaque)),
                Some(Err(error)) => return Err(error.into()),
                Some(Ok(())) => {
                    let get = |key| read_xattr(|buffer| fs::fgetxattr(&self.dir, key, buffer));
                    if get(OPAQUE)? == b"y" {
                        stops = true;
                    } else {
                        redirect = get(REDIRECT)?;
                    }
                }
            }
            if redirect.is_empty() {
                next.names.push(name.clone());
            } else {
                next.follow(&redirect)?;
                stops &= !redirect.starts_with(b"/");
            }
        }
        Ok((is_found, if stops { LowerLookup::Opaque } else { LowerLookup::At(next) }))
    }
}

/// One layer's part of a directory on the current path.
#[derive(Clone, Copy)]
struct LayerPart {
    layer: usize,
    place: usize,
}

/// One directory on the current path.
#[derive(Default)]
struct Level {
    /// Topmost first.
    parts: Vec<LayerPart>,
    /// The layers that were searched for the directory, each with its earlier length of `visited`.
    searched: Vec<(usize, usize)>,
}

/// A cursor in the merged tree of a stack of layers.
pub struct View {
    /// Topmost first.
    layers: Vec<Cursor>,
    current: Level,
    above: Vec<Level>,
}

/// Callbacks for a depth-first [walk](View::walk).
pub trait Visitor {
    /// Visits any file except a directory. `dir` is the topmost directory that has the name.
    fn file(&mut self, dir: &OwnedFd, name: &OsStr, stat: &Stat) -> Result<()>;

    /// Visits a directory before its content.
    fn enter(&mut self, name: &OsStr, entered: &OwnedFd, lower: &LowerLookup) -> Result<()>;

    /// Visits a directory after its content. This is called for the root too.
    fn leave(&mut self, left: &OwnedFd) -> Result<()>;
}

impl View {
    /// Opens the root of these layers, which are topmost first.
    pub fn open(layers: &[PathBuf]) -> io::Result<Self> {
        let parts = (0..layers.len()).map(|layer| LayerPart { layer, place: ROOT }).collect();
        let layers = layers.iter().map(|root| Cursor::new(root)).collect::<io::Result<_>>()?;
        Ok(Self { layers, current: Level { parts, searched: Vec::new() }, above: Vec::new() })
    }

    /// Whether nothing has been entered.
    pub fn is_at_root(&self) -> bool {
        self.above.is_empty()
    }

    /// The layers' directories that make up the current one.
    pub(super) fn dirs(&self) -> impl Iterator<Item = &OwnedFd> {
        self.current.parts.iter().map(|part| &self.layers[part.layer].dir)
    }

    /// The topmost layer's part of the current directory.
    pub fn top(&self) -> io::Result<&OwnedFd> {
        self.dirs().next().ok_or_else(changed)
    }

    /// Every name that any layer has in the current directory.
    pub fn names(&self) -> io::Result<BTreeSet<OsString>> {
        let mut all = BTreeSet::new();
        for dir in self.dirs() {
            all.extend(names(dir)?.collect::<io::Result<Vec<_>>>()?);
        }
        Ok(all)
    }

    /// The topmost directory that has `name`, and the metadata of the file there.
    pub fn find(&self, name: &OsStr) -> io::Result<Option<(&OwnedFd, Stat)>> {
        for dir in self.dirs() {
            match fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => {}
                found => return Ok(Some((dir, found?))),
            }
        }
        Ok(None)
    }

    /// Enters a subdirectory, even one that does not exist.
    pub fn enter(&mut self, name: &OsStr) -> io::Result<LowerLookup> {
        self.enter_lower(LowerLookup::At(Lookup::of(name)))
    }

    /// Enters the directory that a lookup from the layers above this stack leads to.
    pub fn enter_lower(&mut self, mut lower: LowerLookup) -> io::Result<LowerLookup> {
        let mut level = Level::default();
        for (layer, cursor) in self.layers.iter_mut().enumerate() {
            let LowerLookup::At(lookup) = &lower else { break };
            if lookup.is_absolute {
                cursor.go_to(ROOT)?;
            } else if !self.current.parts.iter().any(|part| part.layer == layer) {
                continue;
            }
            let (start, known) = (cursor.at, cursor.visited.len());
            let is_found;
            (is_found, lower) = cursor.search(lookup)?;
            if is_found {
                level.parts.push(LayerPart { layer, place: cursor.at });
            }
            if cursor.at != start {
                level.searched.push((layer, known));
            }
        }
        self.above.push(std::mem::replace(&mut self.current, level));
        Ok(lower)
    }

    /// Returns to the parent directory.
    pub fn leave(&mut self) -> io::Result<()> {
        let parent = self.above.pop().ok_or_else(changed)?;
        let left = std::mem::replace(&mut self.current, parent);
        for LayerPart { layer, place } in &self.current.parts {
            self.layers[*layer].go_to(*place)?;
        }
        for (layer, known) in left.searched {
            let cursor = &mut self.layers[layer];
            if cursor.at >= known {
                cursor.go_to(ROOT)?;
            }
            cursor.visited.truncate(known);
        }
        Ok(())
    }

    /// Visits every file, sorted by name. An error includes the path.
    pub fn walk(mut self, visitor: &mut impl Visitor) -> Result<()> {
        let mut path = PathBuf::from("/");
        let walked = self.walk_from(&mut path, visitor);
        walked.context(|| format!("{:?}", format!("{:.120}", path.to_string_lossy())))
    }

    fn walk_from(&mut self, path: &mut PathBuf, visitor: &mut impl Visitor) -> Result<()> {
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
                let lower = self.enter(&name)?;
                visitor.enter(&name, self.top()?, &lower)?;
                pending.push(self.names()?.into_iter());
            } else {
                visitor.file(dir, &name, &stat)?;
                path.pop();
            }
        }
        Ok(())
    }
}
