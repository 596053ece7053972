//! The trait that runs sandboxes and their containers.

use std::{os::fd::OwnedFd, path::PathBuf};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{
    Attempt, BoxStream, ContainerConfig, DeletedFile, Feature, HostResource, Limits,
    NetworkNamespace, Process, ProcessUsage, SandboxConfig, unsupported,
};
use crate::{Result, SandboxId, Signal, Timestamp, launch::IdMap};

/// Runs sandboxes, which outlive the process that made them.
///
/// No method waits for ever. One that gets no answer fails with `DeadlineExceeded` or
/// `Unavailable`, and takes nothing to be dead for that.
#[async_trait]
pub trait Runtime: Send + Sync + 'static {
    /// A hint that a sandbox changed.
    type Event;

    /// Hints about every sandbox that was created or inspected through this value. There is one
    /// subscriber.
    fn events(&self) -> BoxStream<Self::Event>;

    /// The features that a runtime class supports. The engine refuses requests for any other.
    fn features(&self, class: &str) -> &[Feature];

    /// Makes the cgroup that all of a sandbox's containers live below.
    async fn create_cgroup(&self, sandbox: SandboxId, limits: &Limits) -> Result<()>;

    /// Makes a sandbox that has a cgroup: its namespaces, with loopback up, and no container.
    ///
    /// After [`Runtime::stop_sandbox`] and [`Runtime::remove_cgroup`], an ID can be made again.
    async fn create_sandbox(&self, config: &SandboxConfig) -> Result<NetworkNamespace>;

    /// The user and group IDs of a sandbox that has been made. `None` if it has them all.
    async fn id_map(&self, _sandbox: SandboxId) -> Result<Option<IdMap>> {
        Ok(None)
    }

    /// Opens the tmpfs that a [memory mount](super::MountSource::Memory) of this name shows, and
    /// makes it if need be.
    async fn open_memory_volume(
        &self,
        sandbox: SandboxId,
        name: &str,
        bytes: Option<u64>,
    ) -> Result<MemoryVolume>;

    /// Starts a container, and returns once its program runs. The result is `Some` if
    /// [`ContainerConfig::attach`] is set. A failure leaves no process, and no report.
    async fn start_container(&self, config: &ContainerConfig) -> Result<Option<Process>>;

    /// Signals a container's first process. SIGKILL also ends a paused one. One that has ended is
    /// no error.
    async fn signal_container(&self, container: &Attempt, signal: Signal) -> Result<()>;

    /// Freezes or thaws every process, and returns once the kernel has done it.
    async fn set_paused(&self, sandbox: SandboxId, paused: bool) -> Result<()>;

    /// Saves the processes of a paused sandbox's one running container, with its background commands
    /// and its files in memory, but not its other files. The checkpoint, the root filesystem and
    /// the container's disks are durable when this returns, unless [`CheckpointDirs::unflushed`].
    /// Whether or not it succeeds, the sandbox stays paused and can go on.
    async fn save_container(&self, _container: &Attempt, _dirs: &CheckpointDirs) -> Result<()> {
        unsupported("save memory")
    }

    /// Like [`Runtime::start_container`] with nothing attached, but the processes of a checkpoint go
    /// on. The sandbox runs nothing yet, and the container's files are as they were at the save. Its
    /// ID, its user IDs and its address may differ. The checkpoint is only read, and after a failure
    /// that is not `Unavailable` or `DeadlineExceeded`, its processes have not run.
    async fn restore_container(
        &self,
        _config: &ContainerConfig,
        _dirs: &CheckpointDirs,
    ) -> Result<()> {
        unsupported("restore memory")
    }

    /// Reports a sandbox's current state. An unknown ID gives an empty report that is not alive.
    async fn inspect(&self, sandbox: SandboxId) -> Result<SandboxReport>;

    /// Kills what runs, frozen or not, and returns once it is known to be gone. Undoes
    /// [`Runtime::create_sandbox`] and every start, but keeps what [`Runtime::inspect`] reports of
    /// containers.
    async fn stop_sandbox(&self, sandbox: SandboxId) -> Result<()>;

    /// Removes a stopped sandbox's cgroup, with all below it.
    async fn remove_cgroup(&self, sandbox: SandboxId) -> Result<()>;

    /// Removes all that is left of a stopped sandbox with no cgroup.
    async fn remove_sandbox(&self, sandbox: SandboxId) -> Result<()>;

    /// Applies these limits to all sandboxes together, without their monitors.
    async fn limit_node(&self, _limits: &Limits) -> Result<()> {
        unsupported("limit the node")
    }

    /// The memory that the kernel cannot reclaim from all that [`Runtime::limit_node`] limits, and
    /// from `each` of some sandboxes. Shared memory counts, also while no process runs.
    async fn held_memory(&self, _each: &[SandboxId]) -> Result<HeldMemory> {
        unsupported("measure held memory")
    }

    /// Changes the CPU and memory of a container, frozen or not, and kills nothing for it: a memory
    /// limit below what is in use is `FailedPrecondition`. One that has ended is no error.
    async fn resize_container(&self, _container: &Attempt, _limits: &Limits) -> Result<()> {
        unsupported("change a container's limits")
    }

    /// Removes what is left of a run that has ended. If it is its container's latest,
    /// [`Runtime::inspect`] still reports it.
    async fn remove_container(&self, _container: &Attempt) -> Result<()> {
        Ok(())
    }

    /// The resource usage of a sandbox's processes. It is zero if there are none.
    async fn usage(&self, _sandbox: SandboxId) -> Result<ProcessUsage> {
        unsupported("measure sandboxes")
    }

    /// Whether a container's network has a TCP connection to another host, or is making one.
    async fn has_outside_connection(&self, _container: &Attempt) -> Result<bool> {
        unsupported("list connections")
    }

    /// The resource usage of one run of a container. It is zero once the run has ended.
    async fn container_usage(&self, _container: &Attempt) -> Result<ProcessUsage> {
        unsupported("measure containers")
    }

    /// The deleted files on disks that a sandbox's processes have open, each once.
    async fn deleted_files(&self, _sandbox: SandboxId) -> Result<Vec<DeletedFile>> {
        unsupported("find deleted files")
    }

    /// Lists this instance's monitors, cgroups, directories and leases. Each has an owner.
    async fn host_resources(&self) -> Result<Vec<HostResource>> {
        unsupported("find orphans")
    }

    /// Ends the runtime's own helpers, and removes whatever no sandbox needs. Sandboxes go on.
    async fn shutdown(&self) -> Result<()>;
}

/// The two directories of a checkpoint. A save makes them, in place of whatever is there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, derive_new::new)]
#[non_exhaustive]
pub struct CheckpointDirs {
    /// For the processes. It may be on one of the container's [disks](ContainerConfig::disks), and
    /// its whole filesystem is flushed.
    pub state: PathBuf,
    /// For hard links to the machine's own files that the processes use. Those that are on another
    /// filesystem are copied to `state` instead.
    pub links: PathBuf,
    /// A save fails with `ResourceExhausted` soon after `state` takes this much.
    #[new(default)]
    pub max_bytes: Option<u64>,
    /// A save flushes nothing, so that the sandbox is frozen no longer than it has to be.
    #[new(default)]
    pub unflushed: bool,
}

/// A sandbox's tmpfs, opened from outside.
#[derive(Debug, derive_new::new)]
#[non_exhaustive]
pub struct MemoryVolume {
    /// The volume's top directory.
    pub directory: OwnedFd,
    /// The user and group ID that reads as 0 inside the sandbox.
    pub first_id: u32,
}

/// A runtime's report on a sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct SandboxReport {
    /// Whether the sandbox can run containers. It cannot once it is stopped, its monitor has died
    /// or the machine has rebooted; only [`Runtime::stop_sandbox`] proves that its processes are
    /// gone.
    pub alive: bool,
    /// Whether the sandbox's processes are frozen.
    pub paused: bool,
    /// The latest run of each container that has started.
    pub containers: Vec<ContainerReport>,
}

/// A runtime's report on one run of a container.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct ContainerReport {
    /// The container's name.
    pub name: String,
    /// The number of the run.
    pub attempt: u32,
    /// When the container started.
    pub started_at: Timestamp,
    /// How the container ended, if it was seen to.
    pub exit: Option<Exit>,
    /// How many of the container's processes the kernel killed for lack of memory.
    pub oom_kills: u64,
    /// The container's termination message. The engine fills it in, not the runtime.
    #[serde(skip)]
    pub message: String,
}

/// The end of a container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// The exit code, or 128+N for death by signal N.
    pub code: i32,
    /// When the container ended.
    pub at: Timestamp,
}

/// The answer of [`Runtime::held_memory`], in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, derive_new::new)]
#[non_exhaustive]
pub struct HeldMemory {
    /// Of all sandboxes together.
    pub total: u64,
    /// Of each sandbox that was asked about, in that order.
    pub each: Vec<u64>,
}
