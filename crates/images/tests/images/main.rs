//! The image store against real registries, other tools' archives and the kernel's overlayfs.

mod faults;
mod host;
mod import;
mod layers;
mod registry;
mod store;
mod support;
