//! Writes a layer's entries. Every call to the kernel has a directory that is known to be in the
//! layer and a single name, or is confined by `openat2`; none follows a symlink.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, BufWriter, Read, Write},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    rc::Rc,
};

use cubelet_sandbox_core::{Context, Error, Result};
use cubelet_tree::overlay::{OPAQUE, View, is_whiteout, kind};
use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, Stat, XattrFlags},
    io::Errno,
};
use tar::EntryType;

use super::{attributes::Attributes, budget::Budget, owners::HighOwners, sparse};
use crate::{
    excerpt,
    layers::Layer,
    tarball::{Pax, clean_path},
};

const MAX_SYMLINKS: usize = 40;

/// A directory of the layer, and its path with no symlink in it.
#[derive(Clone)]
struct Dir {
    fd: Rc<OwnedFd>,
    path: PathBuf,
}

pub(super) struct Writer {
    root: Dir,
    /// The parent of the last entry, which most likely is that of the next.
    last_parent: Dir,
    /// The layers below this one.
    below: RefCell<View>,
    /// Whether an entry can be a link to a file below, and a directory take the mode that it has there.
    inherits: bool,
    budget: Budget,
    owners: HighOwners,
    /// Every directory and, if it was listed, its attributes. They are set last, since each new
    /// child changes the time, and would inherit default ACLs.
    directories: BTreeMap<PathBuf, Option<Attributes>>,
    /// Whiteouts and opaque marks apply only to the layers below, wherever in the stream they come.
    whiteouts: BTreeSet<PathBuf>,
    /// The inodes of lower layers that this one links to. Other images share them.
    borrowed: BTreeSet<u64>,
    opaque: BTreeSet<PathBuf>,
}

impl Writer {
    pub(super) fn new(root: &Path, parent: Option<&Layer>, budget: Budget) -> io::Result<Self> {
        let root = Dir { fd: cubelet_tree::open(root)?.into(), path: PathBuf::new() };
        Ok(Self {
            last_parent: root.clone(),
            root,
            below: View::open(&parent.map(Layer::dirs).unwrap_or_default())?.into(),
            inherits: true,
            budget,
            owners: HighOwners::below(parent),
            directories: [(PathBuf::new(), None)].into(),
            whiteouts: BTreeSet::new(),
            borrowed: BTreeSet::new(),
            opaque: BTreeSet::new(),
        })
    }

    /// Puts the layer on directories whose files it can hide, and not reach.
    pub(super) fn hiding_files_of(self, below: &[PathBuf]) -> io::Result<Self> {
        Ok(Self { below: View::open(below)?.into(), inherits: false, ..self })
    }

    pub(super) fn add(&mut self, entry: &mut tar::Entry<impl Read>, pax: &Pax) -> Result<()> {
        self.budget.entry(entry.size())?;
        let given = clean_path(sparse::name(pax).unwrap_or(&entry.path_bytes()))?;
        let kind = match entry.header().entry_type() {
            EntryType::Regular if entry.path_bytes().ends_with(b"/") => EntryType::Directory,
            kind => kind,
        };
        let attributes = Attributes::from_header(entry.header(), pax, &mut self.owners)?;
        let (Some(parent), Some(name)) = (given.parent(), given.file_name()) else {
            if kind != EntryType::Directory {
                return Err(Error::invalid("the layer's root is not a directory"));
            }
            self.directories.insert(given, Some(attributes.open_to_all()));
            return Ok(());
        };
        if parent.iter().any(|part| part.as_bytes().starts_with(b".wh.")) {
            return Ok(());
        }
        let dir = self.directory(parent)?;
        if let Some(hidden) = name.as_bytes().strip_prefix(b".wh.") {
            return self.note_whiteout(dir.path, hidden);
        }

        let target = entry.link_name_bytes().unwrap_or_default().into_owned();
        match kind {
            EntryType::Directory => {
                let path = dir.path.join(name);
                self.budget.remember(&path, attributes.heap_bytes())?;
                if !self.directories.contains_key(&path) {
                    self.create(&dir, name, |fd| fs::mkdirat(fd, name, Mode::RWXU))?;
                }
                self.directories.insert(path, Some(attributes));
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = self.create(&dir, name, |fd| fs::openat(fd, name, flags, Mode::RUSR))?;
                let file = File::from(file);
                self.write_content(entry, pax, &file)?;
                attributes.apply(file)?;
            }
            EntryType::Symlink => {
                self.create(&dir, name, |fd| fs::symlinkat(&target[..], fd, name))?;
                attributes.apply_at(&dir.fd, name, true)?;
            }
            EntryType::Fifo => {
                self.create(&dir, name, |fd| fs::mknodat(fd, name, FileType::Fifo, Mode::RUSR, 0))?;
                attributes.apply_at(&dir.fd, name, false)?;
            }
            EntryType::Link => {
                (self.hard_link(&dir, name, &target, &attributes)).context(|| {
                    format!("cannot link it to {}", excerpt(&String::from_utf8_lossy(&target)))
                })?
            }
            // A sandbox gets its devices from the runtime, never from an image.
            EntryType::Char | EntryType::Block => self.clear(&dir, name)?,
            other => {
                let flag = char::from(other.as_byte());
                return Err(Error::invalid(format_args!("its type, {flag:?}, is not supported")));
            }
        }
        Ok(())
    }

    fn write_content(
        &mut self,
        entry: &mut tar::Entry<impl Read>,
        pax: &Pax,
        file: &File,
    ) -> Result<()> {
        let written = if entry.header().entry_type().is_gnu_sparse() {
            sparse::write_without_zeros(entry, file)?
        } else if sparse::is_described(pax) {
            return sparse::write(pax, entry, file, &mut self.budget);
        } else {
            let mut file = BufWriter::with_capacity(entry.size().min(128 << 10) as usize, file);
            let written = io::copy(entry, &mut file)?;
            file.flush().map(|()| written)?
        };
        if written != entry.size() {
            return Err(Error::invalid("the layer ends in the middle of this file"));
        }
        Ok(())
    }

    /// Runs `make`; if an earlier entry has the name, replaces that.
    fn create<T>(
        &mut self,
        dir: &Dir,
        name: &OsStr,
        make: impl Fn(&OwnedFd) -> Result<T, Errno>,
    ) -> io::Result<T> {
        match make(&dir.fd) {
            Err(Errno::EXIST) => self.clear(dir, name).and_then(|()| Ok(make(&dir.fd)?)),
            made => Ok(made?),
        }
    }

    /// Removes a name from this layer, and hides it in those below.
    fn clear(&mut self, dir: &Dir, name: &OsStr) -> io::Result<()> {
        cubelet_tree::remove_at(&dir.fd, name)?;
        let path = dir.path.join(name);
        let from_here = self.directories.range(path.clone()..).map(|(inner, _)| inner);
        let gone: Vec<_> = from_here.take_while(|it| it.starts_with(&path)).cloned().collect();
        for path in gone {
            self.directories.remove(&path);
        }
        self.last_parent = self.root.clone();
        self.budget.remember(&path, 0)?;
        self.whiteouts.insert(path);
        Ok(())
    }

    fn note_whiteout(&mut self, dir: PathBuf, hidden: &[u8]) -> Result<()> {
        self.budget.remember(&dir, hidden.len())?;
        match hidden {
            b"" | b"." | b".." => return Err(Error::invalid("the whiteout names no file")),
            b".wh..opq" => self.opaque.insert(dir),
            name => self.whiteouts.insert(dir.join(OsStr::from_bytes(name))),
        };
        Ok(())
    }

    fn hard_link(
        &mut self,
        dir: &Dir,
        name: &OsStr,
        target: &[u8],
        attributes: &Attributes,
    ) -> Result<()> {
        let target = clean_path(target)?;
        let missing = || Error::invalid("the image has no such file");
        let target_name = target.file_name().ok_or_else(missing)?;
        let target_dir = self.directory(target.parent().ok_or_else(missing)?)?;
        let target = target_dir.path.join(target_name);
        let source = match fs::statat(&target_dir.fd, target_name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(_) if target == dir.path.join(name) => return Ok(()),
            Ok(stat) if kind(&stat) == FileType::Directory => return Err(missing()),
            Ok(stat) => {
                // As in Docker, the last header of a file counts. Most repeat the first.
                if !attributes.has_owner_and_mode_of(&stat) && !self.borrowed.contains(&stat.st_ino)
                {
                    let is_link = kind(&stat) == FileType::Symlink;
                    attributes.apply_at(&target_dir.fd, target_name, is_link)?;
                }
                target_dir.fd
            }
            // The target is a device, and was left out.
            Err(Errno::NOENT) if self.whiteouts.contains(&target) => {
                return Ok(self.clear(dir, name)?);
            }
            Err(Errno::NOENT) => {
                let found = self.find_below(&target)?.filter(|_| self.inherits);
                let file = found.filter(|(_, stat)| kind(stat) != FileType::Directory);
                let (dir, stat) = file.ok_or_else(missing)?;
                self.borrowed.insert(stat.st_ino);
                dir.into()
            }
            Err(error) => return Err(io::Error::from(error).into()),
        };
        let link = |fd: &OwnedFd| fs::linkat(&source, target_name, fd, name, AtFlags::empty());
        Ok(self.create(dir, name, link)?)
    }

    /// Finds or makes a directory, reading symlinks as if the layer were the root.
    fn directory(&mut self, path: &Path) -> Result<Dir> {
        if self.last_parent.path != path {
            self.last_parent = match self.open(path) {
                Ok(dir) => dir,
                Err(_) => self.walk(path).map_err(|error| match Errno::from_io_error(&error) {
                    Some(Errno::LOOP | Errno::NOTDIR) => {
                        Error::invalid("its parent is no directory")
                    }
                    _ => error.into(),
                })?,
            };
        }
        Ok(self.last_parent.clone())
    }

    fn open(&self, path: &Path) -> io::Result<Dir> {
        Ok(Dir { fd: cubelet_tree::open_below(&self.root.fd, path)?.into(), path: path.to_owned() })
    }

    fn walk(&mut self, path: &Path) -> io::Result<Dir> {
        let mut pending: Vec<OsString> = path.iter().rev().map(OsStr::to_owned).collect();
        let (mut dir, mut symlinks) = (self.root.clone(), 0);
        while let Some(part) = pending.pop() {
            match part.as_bytes() {
                b"/" => dir = self.root.clone(),
                b"." => {}
                b".." => dir = self.open(dir.path.parent().unwrap_or(&dir.path))?,
                _ => match fs::readlinkat(&dir.fd, &part, Vec::new()) {
                    Ok(_) if symlinks == MAX_SYMLINKS => return Err(Errno::LOOP.into()),
                    Ok(target) => {
                        symlinks += 1;
                        let target = Path::new(OsStr::from_bytes(target.as_bytes()));
                        pending.extend(target.iter().rev().map(OsStr::to_owned));
                    }
                    Err(error) => {
                        dir.path.push(&part);
                        if error == Errno::NOENT {
                            self.budget.entry(0)?;
                            self.budget.remember(&dir.path, 0)?;
                            fs::mkdirat(&dir.fd, &part, Mode::RWXU)?;
                            self.directories.insert(dir.path.clone(), None);
                        }
                        dir.fd = cubelet_tree::open_below(&dir.fd, &part)?.into();
                    }
                },
            }
        }
        Ok(dir)
    }

    /// The parent directory and metadata of the file that the layers below show at `path`, unless
    /// this layer hides one of its ancestors. No symlink is followed.
    fn find_below(&self, path: &Path) -> io::Result<Option<(OwnedFd, Stat)>> {
        let hides = |above: &Path| self.opaque.contains(above) || self.whiteouts.contains(above);
        if path.ancestors().skip(1).any(hides) {
            return Ok(None);
        }
        let mut view = self.below.borrow_mut();
        path.parent().into_iter().flatten().try_for_each(|part| view.enter(part).map(drop))?;
        let found = view.find(path.file_name().unwrap_or(".".as_ref()))?;
        let found = found.filter(|(_, stat)| !is_whiteout(stat));
        let found = found.map(|(dir, stat)| dir.try_clone().map(|dir| (dir, stat))).transpose();
        while !view.is_at_root() {
            view.leave()?;
        }
        found
    }

    /// Writes whiteouts and the attributes of directories. Returns the size of the files.
    pub(super) fn finish(mut self) -> Result<u64> {
        // Overlayfs ignores the opaque mark on a layer's root.
        if self.opaque.remove(Path::new("")) {
            self.whiteouts.extend(self.below.get_mut().names()?.into_iter().map(PathBuf::from));
        }
        let named = |path: &Path| excerpt(&path.to_string_lossy());
        for path in &self.whiteouts {
            self.write_whiteout(path).context(|| format!("cannot hide {}", named(path)))?;
        }
        for (path, listed) in &self.directories {
            self.finish_directory(path, listed.as_ref()).context(|| named(path))?;
        }
        self.owners.record(&self.root.fd)?;
        Ok(self.budget.bytes)
    }

    fn write_whiteout(&self, path: &Path) -> io::Result<()> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
        // A whiteout that hides nothing can show up in listings, as a name that cannot be opened.
        if !self.directories.contains_key(parent) || self.find_below(path)?.is_none() {
            return Ok(());
        }
        let parent = self.open(parent)?.fd;
        match fs::mknodat(parent, name, FileType::CharacterDevice, Mode::empty(), 0) {
            Ok(()) | Err(Errno::EXIST) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn finish_directory(&self, path: &Path, listed: Option<&Attributes>) -> io::Result<()> {
        let dir = self.open(path)?.fd;
        let replaces = self.whiteouts.contains(path);
        if replaces || self.opaque.contains(path) {
            fs::fsetxattr(&dir, OPAQUE, b"y", XattrFlags::empty())?;
        }
        if let Some(attributes) = listed {
            return attributes.apply(&dir);
        }
        let below = self.find_below(path)?.filter(|_| self.inherits).map(|(_, stat)| stat);
        let below = below.filter(|stat| !replaces && kind(stat) == FileType::Directory);
        Attributes::implied(below.as_ref()).apply(&dir)
    }
}
