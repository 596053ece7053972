//! Helpers that the tests share.

mod collector;
mod disk;
mod images;
pub(crate) mod manifests;
pub(crate) mod markdown;
mod node;
mod process;
mod registry;

pub(crate) use cubelet_test_host::{eventually, require, sh};

pub(crate) use self::{
    collector::collector,
    disk::mount_disk,
    images::{busybox_layout, debian_layout, layout_of},
    node::{Node, on_disk, on_host, on_node, on_small_disk, on_xfs, program},
    process::{
        Background, Finished, Run, allow_many_files, parent_if_alive, parent_of, pid_of, pids_of,
        signal,
    },
    registry::Registry,
};
