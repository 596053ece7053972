//! A container's root filesystem, described as mounts.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The mounts that make up a root filesystem. The runtime mounts them. One must be at `/`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RootFs {
    /// The overlayfs mounts.
    pub overlays: Vec<Overlay>,
    /// The plain directories.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub binds: Vec<Bind>,
    /// The [disks](super::Disk::dir) that lower layers are on, to be mounted first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub disks: Vec<PathBuf>,
}

impl RootFs {
    /// All mounts, each before those that are mounted inside it.
    pub fn mounts(&self) -> Vec<RootMount<'_>> {
        let overlays = self.overlays.iter().map(RootMount::Overlay);
        let mut mounts = Vec::from_iter(overlays.chain(self.binds.iter().map(RootMount::Bind)));
        mounts.sort_by_key(|mount| Path::new(mount.target()).components().count());
        mounts
    }
}

/// One mount of a [`RootFs`]. The enum is closed, since a runtime must not overlook a new kind.
#[derive(Clone, Copy, Debug)]
pub enum RootMount<'a> {
    /// An overlayfs mount.
    Overlay(&'a Overlay),
    /// A plain directory.
    Bind(&'a Bind),
}

impl<'a> RootMount<'a> {
    /// The mount point in the container.
    pub fn target(self) -> &'a String {
        match self {
            Self::Overlay(Overlay { target, .. }) | Self::Bind(Bind { target, .. }) => target,
        }
    }

    /// The host's directories that hold the mount's files.
    pub fn sources(self) -> Vec<&'a PathBuf> {
        match self {
            Self::Overlay(overlay) => overlay.lower.iter().chain([&overlay.upper]).collect(),
            Self::Bind(bind) => vec![&bind.source],
        }
    }
}

/// A directory that the container changes in place, such as an unpacked image, a Btrfs subvolume or
/// a mounted block device. Its files are stored with the user IDs that are seen inside, so its
/// filesystem needs ID-mapped mounts. Mounts below the directory are left out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, derive_new::new)]
#[non_exhaustive]
pub struct Bind {
    /// The directory on the host.
    #[new(into)]
    pub source: PathBuf,
    /// The mount point in the container.
    #[new(into)]
    pub target: String,
}

/// An overlayfs mount. Its layers are stored with the user IDs that are seen inside. They mark opaque
/// directories with `trusted.overlay.opaque`, and renamed ones with `trusted.overlay.redirect`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Overlay {
    /// The mount point in the container.
    pub target: String,
    /// The read-only layers, topmost first. There is at least one, and none comes twice.
    pub lower: Vec<PathBuf>,
    /// The writable layer.
    pub upper: PathBuf,
    /// Overlayfs's work directory, beside `upper`.
    pub work: PathBuf,
    /// The lowest layer is a directory of the host. The container may read only its world-readable
    /// files, and gets the layer without ID mapping if nothing else ensures that.
    pub may_be_unmapped: bool,
    /// The files are not needed after a reboot, so `fsync` and the unmount need not flush them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub volatile: bool,
}
