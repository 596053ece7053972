//! The image store against real registries, other tools' archives and the kernel's overlayfs.

mod collection;
mod disks;
mod export;
mod faults;
mod host;
mod import;
mod layers;
mod limits;
mod registry;
mod renames;
mod shared_blocks;
mod snapshots;
mod store;
mod support;
mod tenants;
