//! The traits through which an engine uses a runtime, an image store and a network.
//!
//! Every method that makes something has one that undoes it. An undo needs only the sandbox's ID,
//! can be run twice, and works after a half-finished attempt or a crash. Unless a method says that
//! it can be dropped, the engine polls it to its end. A method that an adapter leaves out fails
//! with [`ErrorKind::Unimplemented`], unless it is an undo: that does nothing.

mod attempt;
mod background;
mod check;
mod diff;
mod egress;
mod feature;
mod files;
mod guest;
mod images;
mod mode_change;
mod network;
mod packed;
mod process;
mod pull_context;
mod rootfs;
mod runtime;
mod runtime_config;
mod storage;
mod storage_driver;
mod usage;

use std::pin::Pin;

pub use self::{
    attempt::Attempt,
    background::{BackgroundCommand, BackgroundProcess, TOO_MANY_COMMANDS},
    check::{Check, Verdict},
    diff::{DiffEntry, DiffKind},
    egress::{Intercepted, Interceptor, Observation, ObservationKind, Route, Ruling, Server},
    feature::Feature,
    files::{
        ChangeKind, FileCall, FileChange, FileInfo, FileKind, FileOperation, FileReply, Unpack,
    },
    guest::{BackgroundGuest, Guest},
    images::{
        Image, ImageConfig, ImageInventory, Images, Progress, PullProgress, PullStage, StoredImage,
    },
    mode_change::ModeChange,
    network::{Attachment, ClusterPod, Network, NetworkNamespace, NetworkRequest, Resolver},
    packed::{OpenArchive, PackedFiles},
    process::{Command, Input, Output, Process, ProcessId, TerminalSize},
    pull_context::{AwsKeys, PullContext, RegistryLogin},
    rootfs::{Bind, Overlay, RootFs, RootMount},
    runtime::{
        CheckpointDirs, ContainerReport, Exit, HeldMemory, MemoryVolume, Runtime, SandboxReport,
    },
    runtime_config::{ContainerConfig, Limits, Mount, MountSource, SandboxConfig},
    storage::{Disk, DiskReading, Reservation, Unlimited},
    storage_driver::{Disks, RootFilesystems, Snapshots, StorageDriver, StorageGc},
    usage::{DeletedFile, DiskUsage, HostResource, HostResourceKind, ProcessUsage, Traffic},
};
use crate::{Error, ErrorKind, Result};

/// A stream that can cross threads.
pub type BoxStream<T> = Pin<Box<dyn futures_core::Stream<Item = T> + Send>>;

/// Bytes in chunks. An error is the last item.
pub type ByteStream = BoxStream<Result<Vec<u8>>>;

fn unsupported<T>(what: &str) -> Result<T> {
    Err(Error::new(ErrorKind::Unimplemented, format_args!("this adapter cannot {what}")))
}
