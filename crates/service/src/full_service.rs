//! The calls that the gRPC API does not carry, by subject.

use std::{sync::Arc, time::Instant};

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Metadata, Namespace, Result, Sandbox, Selector, Source,
    adapter::{
        BackgroundCommand, BackgroundProcess, BoxStream, FileCall, FileOperation, Input, Output,
        ProcessId, ProcessUsage, Reservation,
    },
    object::{Kind, Object, ObjectKey},
    spec::SandboxSpec,
};

use crate::{
    builds::BuildImages,
    request::{Applied, CreateRequest, SandboxRef},
    service::{Connection, Service},
    volume_files::VolumeFiles,
};

/// A [`Service`] with the calls that the gRPC client lacks.
pub trait FullService:
    Service
    + SandboxEdits
    + BackgroundProcesses
    + FileOperations
    + VolumeFiles
    + PortProxy
    + Objects
    + BuildImages
    + Monitoring
{
    /// A handle to the same service, whose sandboxes, objects and metrics are marked as `source`'s.
    fn with_source(&self, source: Source) -> Arc<dyn FullService>;
}

/// Stands between sandboxes and the world.
#[async_trait]
pub trait PortProxy: Send + Sync {
    /// Like [`Ports::connect_port`](crate::Ports::connect_port), with options.
    async fn connect_port_with(
        &self,
        target: &SandboxRef,
        port: u16,
        options: PortOptions,
    ) -> Result<Box<dyn Connection>>;

    /// The issuer of sandboxes' identity tokens, and the JSON Web Key Set that verifies them.
    async fn identity_keys(&self) -> Result<(String, serde_json::Value)>;
}

/// The options of [`PortProxy::connect_port_with`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct PortOptions {
    /// The caller is not the sandbox's owner. Visitors are paced apart, and cannot slow that down.
    pub is_visitor: bool,
    /// Do not reach a server that is bound only to the sandbox's loopback.
    pub skip_loopback: bool,
}

/// Edits a sandbox's metadata and spec. After a conflict it may be called again, on a newer copy.
pub type SandboxEdit = Box<dyn FnMut(&mut Metadata, &mut SandboxSpec) -> Result<()> + Send + Sync>;

/// Changes sandboxes in ways that [`Changes`](crate::Changes) cannot express.
#[async_trait]
pub trait SandboxEdits: Send + Sync {
    /// Changes a sandbox in place, wholly or not at all, and answers once that is done and durable.
    ///
    /// `edit` gets the sandbox as the update before left it. It can change labels, annotations and
    /// what [`SandboxSpec::check_update`] allows. A new image restarts only its container.
    async fn edit(&self, target: &SandboxRef, edit: SandboxEdit) -> Result<Arc<Sandbox>>;

    /// Kills the running containers, and returns once they have started again and the sandbox is
    /// ready. Those with `keep_files` go on with their files.
    async fn restart(&self, target: &SandboxRef) -> Result<Arc<Sandbox>>;
}

/// Runs commands that outlive their caller and the daemon.
#[async_trait]
pub trait BackgroundProcesses: Send + Sync {
    /// Starts a background process as [`exec`](crate::Processes::exec) would, and returns it with
    /// its output.
    async fn start_background(
        &self,
        target: &SandboxRef,
        container: &str,
        command: BackgroundCommand,
    ) -> Result<(BackgroundProcess, BoxStream<Result<Output>>)>;

    /// The background processes that still run, oldest first.
    async fn list_background(&self, target: &SandboxRef) -> Result<Vec<BackgroundProcess>>;

    /// The note that a background process was started with.
    async fn background_note(&self, target: &SandboxRef, process: ProcessId) -> Result<String>;

    /// A background process's output: the end of what it wrote with no reader, and all from now.
    async fn read_background(
        &self,
        target: &SandboxRef,
        process: ProcessId,
    ) -> Result<BoxStream<Result<Output>>>;

    /// A background process's input, which stays open when the writer is dropped.
    async fn write_background(
        &self,
        target: &SandboxRef,
        process: ProcessId,
    ) -> Result<Box<dyn Input>>;

    /// Ends a background process's input, after what has been written to it.
    async fn end_background_input(&self, target: &SandboxRef, process: ProcessId) -> Result<()>;
}

/// Reads, writes, lists and watches single files of containers.
#[async_trait]
pub trait FileOperations: Send + Sync {
    /// Starts an operation on the files of a running container, with the permissions of `user`. An
    /// empty user is the container's own.
    async fn files(
        &self,
        target: &SandboxRef,
        container: &str,
        user: &str,
        operation: &FileOperation,
    ) -> Result<Box<dyn FileCall>>;
}

/// Applies and reads objects as typed values. A Secret is read with empty values.
#[async_trait]
pub trait Objects: Send + Sync {
    /// Like [`apply`](crate::Manifests::apply), for objects that are parsed already. The text beside
    /// each object says where it came from, and starts any error about it.
    async fn apply_objects(
        &self,
        objects: Vec<(String, Object)>,
        dry_run: bool,
    ) -> Result<Vec<Applied>>;

    /// An object other than a sandbox.
    async fn object(&self, key: &ObjectKey) -> Result<Arc<Object>>;

    /// The objects of a kind other than sandboxes, in one namespace or, if that is empty, in all.
    async fn objects(
        &self,
        kind: Kind,
        namespace: &Namespace,
        selector: &Selector,
    ) -> Result<Vec<Arc<Object>>>;

    /// The SHA-256 of a Secret's value `entry` followed by `message`, which is how E2B signs.
    async fn sign_with_secret(
        &self,
        secret: &ObjectKey,
        entry: &str,
        message: &[u8],
    ) -> Result<Vec<u8>>;

    /// Yields at once, and then after each change to objects other than sandboxes, until the
    /// service stops. Changes that come close together can share one item.
    fn watch_objects(&self) -> BoxStream<()>;

    /// The request that [`create_clone`](crate::Snapshots::create_clone) starts from for a snapshot
    /// or a template. Change it as you like, and pass it to [`create`](crate::Sandboxes::create).
    async fn request_from(&self, key: &ObjectKey) -> Result<CreateRequest>;

    /// Does now what the first create of a request that [starts warm](CreateRequest::start_warm)
    /// would wait for. Returns `false` if it does not ask for that, or this machine cannot save memory.
    async fn warm_up(&self, request: &CreateRequest) -> Result<bool>;
}

/// Reads usage, limits and metrics.
#[async_trait]
pub trait Monitoring: Send + Sync {
    /// The part of [`stats`](crate::Sandboxes::stats) that is quick to measure.
    async fn process_usage(&self, target: &SandboxRef) -> Result<ProcessUsage>;

    /// The disk limit of a sandbox that asks for none, in bytes. `None` is no limit.
    async fn default_disk_limit(&self) -> Result<Option<u64>>;

    /// Admits what the caller writes below the node's root for a namespace, against the free space.
    fn reserve_disk(&self, namespace: &Namespace) -> Arc<dyn Reservation>;

    /// The metrics that this process has counted, in version 0.0.4 of Prometheus' text format.
    fn metrics(&self) -> String;

    /// Counts in those metrics that a proxy has updated a sandbox's route, or failed to.
    #[doc(hidden)]
    fn count_route_sync(&self, namespace: &Namespace, began: Instant, succeeded: bool);
}
