//! Saving a container's processes with CRIU, and restoring them.
//!
//! CRIU saves the processes and the IPC objects, and nothing else. The mounts, the cgroup, the network
//! and the user namespace of a restored container are made as for a new one, so they can differ from
//! those of the saved one. CRIU restores as the sandbox's root, never as the host's.

mod checksums;
mod criu;
mod images;
mod machine_files;
mod mapped_files;
mod memory_volumes;
mod message;
mod restore;
mod rpc;
mod save;
mod size_limit;

use std::{
    collections::BTreeMap,
    fs::File,
    io::BufReader,
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use cubelet_sandbox_core::{
    Error, Result,
    adapter::{BackgroundProcess, ProcessId},
    log::Channel,
};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

pub(super) use self::{restore::restore, save::save};
use crate::{cgroup::Cgroup, step::Step};

/// The version of a checkpoint's directory.
const FORMAT: u32 = 1;
/// The file that is written last, and so shows that a checkpoint is whole.
const MANIFEST: &str = "checkpoint.json";
/// The directory of CRIU's own files.
const IMAGES: &str = "criu";

/// The machine's CRIU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Criu {
    pub(crate) program: PathBuf,
    /// The file in which CRIU's findings about the kernel are kept between runs.
    pub(crate) cache: PathBuf,
}

/// What a checkpoint holds besides CRIU's images.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Manifest {
    format: u32,
    monitor: MonitorState,
    /// For the inode of each pipe, a process that has it open, and the descriptor.
    pipes: BTreeMap<u64, (u32, u32)>,
    /// The sandbox's own addresses, other than loopback.
    addresses: Vec<IpAddr>,
    boot_id: Option<String>,
    machine_files: Vec<machine_files::MachineFile>,
    /// Each other file.
    files: checksums::Checksums,
}

/// The monitor's part of a container.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct MonitorState {
    /// The streams of the first process.
    pub(crate) first: Vec<Stream>,
    pub(crate) commands: Vec<SavedCommand>,
    /// The pipes of ended commands, to which their background processes may still write.
    pub(crate) leftovers: Vec<Stream>,
    pub(crate) last_process_id: u64,
}

/// A background command.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SavedCommand {
    pub(crate) process: BackgroundProcess,
    pub(crate) note: String,
    pub(crate) time_limit: Option<Duration>,
    /// The output that nobody has read.
    pub(crate) missed: Vec<(Channel, Vec<u8>)>,
    pub(crate) streams: Vec<Stream>,
}

/// One of the monitor's ends of a process's standard streams. A pipe is known by its inode.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Stream {
    Output(Channel, u64),
    Input(u64),
    Terminal { index: u32, has_input: bool },
}

/// A part of the [`MonitorState`], on its way from a restore to the monitor.
#[derive(Serialize, Deserialize)]
pub(crate) enum Restored {
    LastProcessId(u64),
    /// Comes with the command's pidfd.
    Command(SavedCommand),
    /// Comes with the monitor's end.
    Stream(Owner, Stream),
}

/// Whom a restored descriptor belongs to.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Owner {
    First,
    Command(ProcessId),
    Leftover,
}

impl Manifest {
    fn read(dir: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }

        let path = dir.join(MANIFEST);
        let open = || File::open(&path).map(BufReader::new).step(|| "cannot read the checkpoint");
        let Header { format } = serde_json::from_reader(open()?).map_err(damaged)?;
        if format != FORMAT {
            return Err(Error::precondition(format_args!(
                "the checkpoint has format {format}, and this version reads {FORMAT}: upgrade Cubelet"
            )));
        }
        let manifest: Self = serde_json::from_reader(open()?).map_err(damaged)?;
        manifest.files.check_lengths(dir).map(|()| manifest)
    }
}

fn damaged(why: impl std::fmt::Display) -> Error {
    Error::precondition(format_args!("the checkpoint is damaged: {why}"))
}

/// The addresses of the caller's network namespace, other than loopback and link-local ones.
fn own_addresses() -> Result<Vec<IpAddr>> {
    let links = nix::ifaddrs::getifaddrs().step(|| "cannot list the sandbox's addresses")?;
    let addresses = links.filter_map(|link| {
        let address = link.address?;
        let ipv6 = address.as_sockaddr_in6().map(|it| it.ip());
        let ipv6 = ipv6.filter(|it| !it.is_unicast_link_local()).map(IpAddr::from);
        address.as_sockaddr_in().map(|it| it.ip().into()).or(ipv6)
    });
    Ok(addresses.filter(|address| !address.is_loopback()).collect())
}

/// The processes of a container's PID namespace, by the PID that they have in it.
fn processes_inside(container: &Cgroup) -> BTreeMap<u32, Pid> {
    let inside = |pid: Pid| Some((crate::procfs::inner_pid(pid).ok()??, pid));
    container.processes().into_iter().filter_map(inside).collect()
}
