//! Single files of a running container, as one of its users sees them.

use std::collections::BTreeMap;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{Result, Timestamp};

/// What to do, with one user's permissions. A path that is relative, or starts with `~`, is taken
/// from that user's home.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum FileOperation {
    /// Reads a regular file. Gives [`FileReply::Opened`], and then [`FileReply::Data`].
    Read {
        /// The file.
        path: String,
        /// How many bytes to skip.
        offset: u64,
        /// Compress the data.
        gzip: bool,
    },
    /// Makes or overwrites a regular file, and makes its directories. Gives its entry. If the
    /// content is cut short, an old file stays as it was and a new one is removed.
    Write {
        /// The file.
        path: String,
        /// Replaces its [`FileInfo::metadata`].
        metadata: BTreeMap<String, String>,
        /// The content comes compressed.
        gzip: bool,
    },
    /// Gives the entry of a path. A link is not followed.
    Stat(String),
    /// Gives the entries of a directory in the order of their names, each before its own.
    List {
        /// The directory.
        path: String,
        /// How many levels to go down. Links are not followed there.
        depth: u32,
    },
    /// Makes a directory and its parents, and gives its entry. It must not exist.
    MakeDir(String),
    /// Moves anything, makes the directories above its new place, and gives its new entry.
    Move {
        /// Where it is.
        from: String,
        /// Its new path.
        to: String,
    },
    /// Removes whatever is at a path, if anything.
    Remove(String),
    /// Gives [`FileReply::CaughtUp`], and then each change in a directory until that is gone.
    Watch {
        /// The directory.
        path: String,
        /// Watch the directories below it too, also those that come later.
        recursive: bool,
        /// Give each change its entry.
        with_entries: bool,
        /// Accept a network filesystem, where changes can go unnoticed.
        allow_network: bool,
    },
}

/// One answer to a [`FileOperation`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum FileReply {
    /// The length of the whole file, if that can be known before it is read.
    Opened(Option<u64>),
    /// Part of a file's content.
    Data(Vec<u8>),
    /// A file, a directory or a link.
    Entry(FileInfo),
    /// A change in a watched directory.
    Change(FileChange),
    /// Every change up to the start of the watch, or to a [`FileCall::flush`], has been given.
    CaughtUp,
}

/// A [`FileOperation`] under way. Dropping it ends the operation.
#[async_trait]
pub trait FileCall: Send {
    /// Adds to the content of a write. Fails as soon as the write has failed.
    async fn send(&mut self, data: &[u8]) -> Result<()>;

    /// Ends the content of a write, or asks a watch for a [`FileReply::CaughtUp`].
    async fn flush(&mut self) -> Result<()>;

    /// The next answer, or `None` after the last. This can be dropped and called again.
    async fn next(&mut self) -> Result<Option<FileReply>>;
}

/// What a path leads to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileKind {
    /// Anything but a directory.
    #[default]
    File,
    /// A directory.
    Directory,
    /// Nothing that the user can reach: the path is a broken link.
    Nothing,
}

/// An entry of a directory. Names that are not UTF-8 have U+FFFD in place of the odd bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FileInfo {
    /// Its absolute path.
    pub path: String,
    /// What it is or, for a link, what it leads to.
    pub kind: FileKind,
    /// Its length in bytes.
    pub size: u64,
    /// Its type and permissions, as `stat` has them.
    pub mode: u32,
    /// Its user's name, or else number.
    pub owner: String,
    /// Its group's name, or else number.
    pub group: String,
    /// When its content last changed.
    pub modified: Timestamp,
    /// For a link, the path that it ends at or, if it is broken, its text.
    pub link: Option<String>,
    /// Its extended attributes whose names start with `user.e2b.`, without that.
    pub metadata: BTreeMap<String, String>,
}

/// Something that happened in a watched directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileChange {
    /// To what, as a path from the watched directory.
    pub name: String,
    /// What happened.
    pub kind: ChangeKind,
    /// What is there now, if that was asked for.
    pub entry: Option<FileInfo>,
}

/// What happened to an entry of a directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ChangeKind {
    /// It was made, or moved here.
    Created,
    /// Its content changed.
    Written,
    /// It was removed.
    Removed,
    /// It was moved away.
    Moved,
    /// Its permissions, owner, times or extended attributes changed.
    Attributes,
}
