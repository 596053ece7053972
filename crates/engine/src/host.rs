//! The machine: its name and size, and its disks and memory behind a seam that the simulation
//! replaces.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, UdpSocket},
    path::{Path, PathBuf},
};

use cubelet_gc_policy::{Filesystem, Space};
use cubelet_sandbox_core::{Context, Result, launch::Node};
use nix::{
    sys::{statvfs::statvfs, sysinfo::sysinfo},
    unistd::{SysconfVar, gethostname, sysconf},
};

use crate::{Settings, Store, store::Contents};

pub(crate) trait Host: Send + Sync {
    fn open_store(&self, directory: &Path) -> Result<(Store, Contents)>;

    /// The directory of the audit record and the usage. With none, they are only in memory.
    fn audit_directory(&self, root: &Path) -> Option<PathBuf>;

    /// The filesystem of a path, and the space that is used on it. Root's reserve counts as neither
    /// used nor available.
    fn filesystem(&self, path: &Path) -> Result<(Filesystem, Space)>;

    fn available_memory(&self) -> Option<u64>;
}

pub(crate) struct Linux;

impl Host for Linux {
    fn open_store(&self, directory: &Path) -> Result<(Store, Contents)> {
        Store::open(directory)
    }

    fn audit_directory(&self, root: &Path) -> Option<PathBuf> {
        Some(root.join("audit"))
    }

    fn filesystem(&self, path: &Path) -> Result<(Filesystem, Space)> {
        let stat = statvfs(path).map_err(io::Error::from);
        let stat =
            stat.context(|| format!("cannot measure the filesystem of {}", path.display()))?;
        let space =
            |blocks: u64, inodes| Space::new(blocks.saturating_mul(stat.fragment_size()), inodes);
        let disk = Filesystem::new(
            space(stat.blocks(), stat.files()),
            space(stat.blocks_available(), stat.files_available()),
        );
        let blocks = stat.blocks().saturating_sub(stat.blocks_free());
        Ok((disk, space(blocks, stat.files().saturating_sub(stat.files_free()))))
    }

    fn available_memory(&self) -> Option<u64> {
        let text = fs::read_to_string("/proc/meminfo").ok()?;
        let amount = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
        amount.trim_end_matches("kB").trim().parse::<u64>().ok()?.checked_mul(1024)
    }
}

pub(crate) fn describe_node(settings: &Settings) -> Result<Node> {
    let read = || -> std::io::Result<Node> {
        let mut node = Node::default();
        node.name = gethostname()?.to_string_lossy().into_owned();
        node.cores = sysconf(SysconfVar::_NPROCESSORS_ONLN)?.unwrap_or(1).unsigned_abs();
        node.memory_bytes = sysinfo()?.ram_total();
        Ok(node)
    };
    let mut node = read().context(|| "cannot learn what this machine has")?;
    node.environment.extend(settings.environment.iter().cloned());
    Ok(node)
}

/// The node's source address on the route to a sandbox. No packet is sent.
pub(crate) fn address_towards(sandbox: IpAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).ok()?;
    socket.connect((sandbox, 9)).and_then(|()| socket.local_addr()).ok().map(|own| own.ip())
}
