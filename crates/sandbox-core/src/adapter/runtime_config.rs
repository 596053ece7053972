//! The requests to a [`Runtime`](super::Runtime), and their translation from a spec.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Attempt, Command, RootFs};
use crate::{
    Result, Sandbox, SandboxId, launch,
    spec::{Container, DiskIo, SandboxSpec},
};

/// The resource limits of a cgroup. `None` is no limit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Limits {
    /// Thousandths of a core.
    pub cpu_millis: Option<u64>,
    /// Thousandths of a core that set its share when cores are contended.
    pub cpu_request_millis: Option<u64>,
    /// Bytes of memory and swap together.
    pub memory_bytes: Option<u64>,
    /// Processes and threads.
    pub pids: Option<u64>,
}

/// The settings of a sandbox, which its containers share.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct SandboxConfig {
    /// The sandbox.
    pub id: SandboxId,
    /// The sandbox's runtime class. One runtime can serve several.
    pub class: String,
    /// The sandbox's host name.
    pub hostname: String,
    /// The size of `/dev/shm`, in bytes.
    pub shm_bytes: u64,
    /// How many containers the sandbox has. They divide its share of the machine's terminals.
    pub containers: u32,
    /// The limits on the sandbox's disk I/O, with the node's defaults filled in.
    pub disk_io: DiskIo,
    /// The [high IDs](launch::IdMap) that the sandbox needs.
    pub high_ids: Vec<u32>,
}

impl SandboxConfig {
    /// The settings that follow from a spec alone. The engine adds those that depend on the node.
    pub fn from_sandbox(sandbox: &Sandbox) -> Self {
        let spec = &sandbox.spec;
        Self {
            id: sandbox.metadata.uid,
            hostname: launch::hostname(sandbox),
            shm_bytes: spec.shm_bytes(),
            containers: spec.all_containers().count().try_into().unwrap_or(u32::MAX),
            disk_io: spec.disk_io.clone(),
            ..Self::default()
        }
    }
}

/// The settings that a runtime starts a container with.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct ContainerConfig {
    /// The container, and the number of its run.
    pub attempt: Attempt,
    /// The container's root filesystem.
    pub rootfs: RootFs,
    /// The container's program. An empty user is root. The working directory is made if it is
    /// missing.
    pub command: Command,
    /// The mounts on top of the root filesystem, parents first.
    pub mounts: Vec<Mount>,
    /// The [disks](super::Disk::dir) that writable layers and `mounts` are on, to be mounted first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub disks: Vec<PathBuf>,
    /// The container's own limits, within the sandbox's.
    pub limits: Limits,
    /// The container's log file, in the format of [`crate::log`]. Its directory exists. All output
    /// is there before the exit is reported.
    pub log_path: PathBuf,
    /// Run the program under the built-in init.
    pub init: bool,
    /// The built-in init stays up once the program has exited with code 0, and with no program.
    pub stay_up: bool,
    /// The container's capabilities, as a mask of their numbers. `None` is the default set.
    pub capabilities: Option<u64>,
    /// Supplementary groups, besides those of the container's user.
    pub extra_groups: Vec<u32>,
    /// Some container of its sandbox has a writable [shared](Mount::shared) mount. Then this one is
    /// guarded too, since it can be passed a descriptor of that mount.
    pub beside_shared_mounts: bool,
    /// Set `no_new_privs`.
    pub no_new_privileges: bool,
    /// Mount the root filesystem read-only.
    pub read_only_root: bool,
    /// Directories of the root filesystem that are made if they are missing, and stay writable.
    pub writable_dirs: Vec<String>,
    /// Attach the caller from the first byte on.
    pub attach: bool,
}

impl ContainerConfig {
    /// The settings that follow from a spec alone. The engine adds those that depend on the image
    /// or the node.
    pub fn from_spec(spec: &SandboxSpec, container: &Container) -> Result<Self> {
        let (own, shared) = (&container.security_context, &spec.security_context);
        let groups = shared.supplemental_groups.iter().chain(&shared.fs_group);
        Ok(Self {
            init: container.init || container.stay_up,
            stay_up: container.stay_up,
            capabilities: Some(launch::capabilities(&own.capabilities)?),
            extra_groups: groups.copied().collect(),
            no_new_privileges: own.allow_privilege_escalation == Some(false),
            read_only_root: own.read_only_root_filesystem,
            ..Self::default()
        })
    }
}

/// A mount in a container. Device files on it do not work.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, derive_new::new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Mount {
    /// The file, directory or tmpfs to mount.
    pub source: MountSource,
    /// Mount only this path in the source, which is made a directory if it is missing. Whatever
    /// the source holds, it cannot lead out of it.
    #[serde(default)]
    #[new(default)]
    pub sub_path: String,
    /// The mount point: resolved inside the container's root, and made if it is missing.
    #[new(into)]
    pub target: String,
    /// Refuse writes, on mounts below it too.
    pub read_only: bool,
    /// The source outlives the sandbox, or the host's users can reach it. The sandbox must not be
    /// able to leave a program there that has set-ID bits or capabilities.
    #[serde(default)]
    #[new(default)]
    pub shared: bool,
}

/// The source of a [`Mount`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum MountSource {
    /// A file or directory of the host, ID-mapped: its owners read the same inside and outside.
    /// A path with a symlink in it is refused.
    Host(PathBuf),
    /// A tmpfs that lasts as long as the sandbox runs. Mounts of one name share it.
    Memory {
        /// A DNS label.
        name: String,
        /// The volume's size.
        bytes: Option<u64>,
    },
}
