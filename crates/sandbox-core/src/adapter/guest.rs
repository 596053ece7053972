//! Commands and files inside a container.

use std::{fmt, net::SocketAddr};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{
    Attempt, BoxStream, ByteStream, FileCall, FileOperation, KeptCommand, KeptProcess, unsupported,
};
use crate::{Result, SandboxId, Signal, log::Channel};

/// Runs commands and moves files in a container, whatever its image holds.
///
/// Every method, stream and input can be dropped at any point.
#[async_trait]
pub trait Guest: Send + Sync + 'static {
    /// Starts a command with the container's limits, filter and privileges.
    ///
    /// A program that is missing or cannot be run is no error: the command says so on its standard
    /// error, and exits with 127 or 126.
    async fn exec(&self, container: &Attempt, command: &Command) -> Result<Process>;

    /// Signals a command's process group, or a container's first process. One that has ended is
    /// no error. [`Signal::KILL`] also reaches the rest of a command's session, and their children.
    async fn signal(&self, sandbox: SandboxId, process: ProcessId, signal: Signal) -> Result<()>;

    /// Resizes a process's terminal. One that has ended is no error.
    async fn resize(
        &self,
        sandbox: SandboxId,
        process: ProcessId,
        size: TerminalSize,
    ) -> Result<()>;

    /// Packs `path` as a tar archive whose one top entry has the path's last name. A path that ends
    /// in `/.` gives the top entry `.`. The container may have ended.
    async fn copy_out(&self, container: &Attempt, path: &str) -> Result<ByteStream>;

    /// Unpacks an archive like that of [`Guest::copy_out`] as `cp -r` would: into `path` if that is
    /// a directory, else as `path`. The files belong to the container's user. The container may have
    /// ended.
    async fn copy_in(&self, container: &Attempt, path: &str, archive: ByteStream) -> Result<()>;

    /// Connects to `address` from inside a sandbox's network, where loopback is the sandbox's own.
    /// The stream does not block. If nothing answers there, the error is `Unavailable`.
    #[expect(clippy::disallowed_types, reason = "the stream is only passed on")]
    async fn connect(
        &self,
        _sandbox: SandboxId,
        _address: SocketAddr,
    ) -> Result<std::net::TcpStream> {
        unsupported("connect to a sandbox's ports")
    }

    /// Starts an operation on the files of a container that runs, with the permissions of `user`.
    /// An empty user is the container's own.
    async fn files(
        &self,
        _container: &Attempt,
        _user: &str,
        _operation: &FileOperation,
    ) -> Result<Box<dyn FileCall>> {
        unsupported("work on single files")
    }

    /// Like [`Guest::exec`], for a command that the sandbox keeps. The caller is its first reader.
    async fn start_kept(
        &self,
        _container: &Attempt,
        _command: &KeptCommand,
    ) -> Result<(KeptProcess, BoxStream<Result<Output>>)> {
        unsupported("keep commands")
    }

    /// The kept commands that run, oldest first. For any other, the calls below give `NotFound`.
    async fn list_kept(&self, _sandbox: SandboxId) -> Result<Vec<KeptProcess>> {
        unsupported("keep commands")
    }

    /// A kept command's note.
    async fn kept_note(&self, _sandbox: SandboxId, _process: ProcessId) -> Result<String> {
        unsupported("keep commands")
    }

    /// A kept command's output: the end of what it wrote while it had no reader, and all from now.
    ///
    /// The command waits for its slowest reader. One that stalls gets an error, and never a gap.
    async fn read_kept(
        &self,
        _sandbox: SandboxId,
        _process: ProcessId,
    ) -> Result<BoxStream<Result<Output>>> {
        unsupported("keep commands")
    }

    /// A kept command's input. Dropping it ends nothing.
    async fn write_kept(&self, _sandbox: SandboxId, _process: ProcessId) -> Result<Box<dyn Input>> {
        unsupported("keep commands")
    }

    /// Ends a kept command's input, after what has been written to it.
    async fn end_kept_input(&self, _sandbox: SandboxId, _process: ProcessId) -> Result<()> {
        unsupported("keep commands")
    }
}

/// A program to run. For a command in a container, empty fields mean the container's own values,
/// and `env` adds to its environment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Command {
    /// The program, which is looked up in `PATH`, and its arguments.
    pub argv: Vec<String>,
    /// Names and values. The last of a name counts. `HOME` defaults to the user's.
    pub env: Vec<(String, String)>,
    /// The working directory.
    pub working_dir: String,
    /// `USER` or `USER:GROUP`, by number or by a name that the container knows.
    pub user: String,
    /// Keep standard input open. Without it, a program with no terminal reads an end of file.
    pub stdin: bool,
    /// Give it a terminal of this size.
    pub terminal: Option<TerminalSize>,
}

impl Command {
    /// A program and its arguments.
    pub fn new<A: Into<String>>(argv: impl IntoIterator<Item = A>) -> Self {
        Self { argv: argv.into_iter().map(Into::into).collect(), ..Self::default() }
    }
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub columns: u16,
}

impl Default for TerminalSize {
    fn default() -> Self {
        Self { rows: 24, columns: 80 }
    }
}

/// Names a command, or a container's first process, within its sandbox. It is not a PID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessId(pub u64);

/// What a process gives out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Output {
    /// Bytes that it wrote.
    Data(Channel, Vec<u8>),
    /// Its exit code, or 128+N for death by signal N. This is the last item.
    Exit(i32),
}

/// A process's standard input. Dropping it ends the input.
#[async_trait]
pub trait Input: Send {
    /// Writes all of `data`, and waits while the process does not read. What the process can no
    /// longer read is discarded.
    async fn write(&mut self, data: &[u8]) -> Result<()>;
}

/// A process that the caller is attached to.
///
/// No output is lost: the process waits while `output` is not read. Once `output` is dropped, the
/// process goes on alone, and a command's terminal is hung up.
#[non_exhaustive]
pub struct Process {
    /// Its name for signals and resizing.
    pub id: ProcessId,
    /// Its standard input.
    pub input: Box<dyn Input>,
    /// Its output, then its exit code.
    pub output: BoxStream<Result<Output>>,
}

impl Process {
    /// Puts a process together.
    pub fn new(id: ProcessId, input: Box<dyn Input>, output: BoxStream<Result<Output>>) -> Self {
        Self { id, input, output }
    }
}

impl fmt::Debug for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Process").field("id", &self.id).finish_non_exhaustive()
    }
}
