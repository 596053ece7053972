//! Keeps a sandbox's I/O limits on every disk that its containers use.

use std::{collections::BTreeSet, os::unix::fs::MetadataExt};

use cubelet_sandbox_core::{
    Result,
    adapter::{ContainerConfig, MountSource},
    spec::DiskIo,
};

use crate::cgroup::{Cgroup, rates, whole_disk};

/// The I/O limits of a sandbox that has any, and the disks that they are set on.
pub(super) struct DiskLimits {
    sandbox: Cgroup,
    limits: DiskIo,
    disks: BTreeSet<String>,
}

impl DiskLimits {
    pub(super) fn new(sandbox: Option<&Cgroup>, limits: &DiskIo) -> Option<Self> {
        let sandbox = sandbox.filter(|_| rates(limits) != [None; 4])?.clone();
        Some(Self { sandbox, limits: limits.clone(), disks: BTreeSet::new() })
    }

    /// Limits a container's own disks, and the machine's that hold those, its image and its volumes.
    pub(super) fn cover(&mut self, config: &ContainerConfig) -> Result<()> {
        let layers = config.rootfs.mounts().into_iter().flat_map(|mount| mount.sources());
        let volumes = config.mounts.iter().filter_map(|mount| match &mount.source {
            MountSource::Host(path) => Some(path),
            _ => None,
        });
        let disks = config.disks.iter().chain(&config.rootfs.disks);
        let paths = layers.chain(volumes).chain(disks.clone());
        let mut devices: BTreeSet<_> =
            paths.filter_map(|path| Some(path.metadata().ok()?.dev())).collect();
        for dir in disks {
            devices.insert(cubelet_disk::device_number(dir)?);
        }
        self.disks.extend(devices.into_iter().filter_map(whole_disk));
        self.enforce()
    }

    pub(super) fn enforce(&self) -> Result<()> {
        self.sandbox.limit_disks(&self.disks, &self.limits)
    }

    pub(super) fn lift(&self) {
        self.sandbox.lift_disk_limits();
    }
}
