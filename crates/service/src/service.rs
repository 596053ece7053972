//! The calls that every implementation serves, by subject.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Digest, Event, ImageRef, Name, Namespace, Result, Sandbox, Selector, Signal,
    adapter::{
        BoxStream, ByteStream, Command, DiffEntry, Image, Process, ProcessId, Progress,
        TerminalSize,
    },
    log::Entry,
    object::{ClaimSpec, Kind, ObjectKey},
};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{
    artifacts::Artifacts,
    audit::Audit,
    changes::{Changes, CloneRequest},
    manifests::{ApplyRequest, ApplyResponse, Manifest},
    report::{CleanupReport, SpaceReport},
    request::{
        Applied, Change, Claimed, CreateRequest, Created, Destroyed, EventsRequest, Filter,
        ListRequest, LogsRequest, Page, SandboxRef, SnapshotRequest, Stats, WaitFor,
    },
};

/// Every call that the gRPC API carries. The future of any call can be dropped: what it began is
/// finished without it.
pub trait Service:
    Sandboxes
    + Processes
    + Files
    + Ports
    + Snapshots
    + Artifacts
    + Claims
    + Manifests
    + Images
    + Node
    + Audit
{
}

/// Creates, finds, changes and ends sandboxes.
#[async_trait]
pub trait Sandboxes: Send + Sync {
    /// Creates a sandbox, and answers once its containers have started and that is durable. A
    /// failure leaves nothing behind.
    async fn create(&self, request: CreateRequest) -> Result<Created>;

    /// Like [`Sandboxes::create`], and attached to the first container from its first byte.
    ///
    /// The container waits while its output is not read, so one that has to write much before it is
    /// ready should not be combined with [`CreateRequest::ready_within`].
    async fn run(&self, request: CreateRequest) -> Result<(Created, Process)>;

    /// A sandbox as it is now.
    async fn get(&self, target: &SandboxRef) -> Result<Arc<Sandbox>>;

    /// One page of the sandboxes that match a filter.
    async fn list(&self, request: &ListRequest) -> Result<Page>;

    /// Every sandbox that matches a filter, from all pages.
    async fn list_all(&self, filter: Filter) -> Result<Vec<Arc<Sandbox>>> {
        let (mut all, mut request) = (Vec::new(), ListRequest { filter, ..Default::default() });
        loop {
            let page = self.list(&request).await?;
            all.extend(page.sandboxes);
            if page.next_page_token.is_empty() {
                return Ok(all);
            }
            request.page_token = page.next_page_token;
        }
    }

    /// The changes after a revision or, with none, every sandbox as added and then the changes.
    ///
    /// A revision from before the engine's start, or more than 4,096 changes ago, is `OutOfRange`:
    /// list again.
    async fn watch(
        &self,
        filter: Filter,
        from_revision: Option<u64>,
    ) -> Result<BoxStream<Result<Change>>>;

    /// Waits until a sandbox is ready, has ended or is gone, and returns it as it then is. `None`
    /// is for one that was deleted before the call.
    async fn wait(&self, target: &SandboxRef, until: WaitFor) -> Result<Option<Arc<Sandbox>>>;

    /// Deletes a sandbox, and returns once it is gone: its processes dead, its name and ports free.
    ///
    /// `grace` replaces its grace period, and zero kills at once. A second call can shorten the wait
    /// of the first. An unknown sandbox is no error.
    async fn destroy(&self, target: &SandboxRef, grace: Option<Duration>) -> Result<Destroyed>;

    /// Ends a sandbox as [`Sandboxes::destroy`] does, but keeps its record, logs and files.
    async fn stop(&self, target: &SandboxRef, grace: Option<Duration>) -> Result<Arc<Sandbox>>;

    /// Freezes a sandbox's processes. They keep their memory.
    async fn pause(&self, target: &SandboxRef) -> Result<Arc<Sandbox>>;

    /// Pauses a sandbox, writes its processes to its disk, and frees their memory, its address and its
    /// place on the node. It answers once that is durable. One that cannot be saved stays paused.
    async fn hibernate(&self, target: &SandboxRef) -> Result<Arc<Sandbox>>;

    /// Thaws a paused sandbox, or restores one that is hibernated. If that fails, it stays hibernated.
    async fn resume(&self, target: &SandboxRef) -> Result<Arc<Sandbox>>;

    /// Discards a hibernated sandbox's memory, and starts its container again on the same files.
    async fn resume_without_memory(&self, target: &SandboxRef) -> Result<Arc<Sandbox>>;

    /// Changes a sandbox in place, wholly or not at all, and answers once that is done and durable.
    async fn update(&self, target: &SandboxRef, changes: &Changes) -> Result<Arc<Sandbox>>;

    /// What a sandbox uses now. The call's time grows with the files that the sandbox has written.
    async fn stats(&self, target: &SandboxRef) -> Result<Stats>;

    /// The last 2,048 events that match, or 128 of one sandbox, oldest first, and then new ones if
    /// asked. They are a part of the [`Audit`] record, which has older ones too.
    async fn events(&self, request: &EventsRequest) -> Result<BoxStream<Result<Event>>>;
}

/// Runs commands in containers, and reads their logs. An empty `container` is the first one.
#[async_trait]
pub trait Processes: Send + Sync {
    /// Starts a command in a running container. The command's variables come on top of the spec's
    /// `command_env`.
    async fn exec(
        &self,
        target: &SandboxRef,
        container: &str,
        command: &Command,
    ) -> Result<Process>;

    /// Signals a process of [`Processes::exec`] or [`Sandboxes::run`].
    async fn signal(&self, target: &SandboxRef, process: ProcessId, signal: Signal) -> Result<()>;

    /// Resizes the terminal of a process of [`Processes::exec`] or [`Sandboxes::run`].
    async fn resize(
        &self,
        target: &SandboxRef,
        process: ProcessId,
        size: TerminalSize,
    ) -> Result<()>;

    /// A container's output, in batches.
    async fn logs(
        &self,
        target: &SandboxRef,
        request: &LogsRequest,
    ) -> Result<BoxStream<Result<Vec<Entry>>>>;
}

/// Copies files into and out of containers. An empty `container` is the first one.
#[async_trait]
pub trait Files: Send + Sync {
    /// A file or directory of a container, which may have ended, as a tar archive.
    async fn copy_out(
        &self,
        target: &SandboxRef,
        container: &str,
        path: &str,
    ) -> Result<ByteStream>;

    /// Unpacks a tar archive with one top entry in a container: into `path` if that is a directory,
    /// else as `path`.
    async fn copy_in(
        &self,
        target: &SandboxRef,
        container: &str,
        path: &str,
        archive: ByteStream,
    ) -> Result<()>;
}

/// Reaches servers inside sandboxes.
#[async_trait]
pub trait Ports: Send + Sync {
    /// Connects to a server that is bound to the sandbox's own 127.0.0.1, ::1 or address, whatever
    /// its network rules. If there is none, the error is `Unavailable`. The data is paced by the
    /// sandbox's CPU limit.
    async fn connect_port(&self, target: &SandboxRef, port: u16) -> Result<Box<dyn Connection>>;
}

/// A connection to a sandbox's port. `shutdown` ends what is sent, and dropping it hangs up.
pub trait Connection: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Connection for T {}

/// Takes, clones, compares and exports snapshots, and returns sandboxes to them.
#[async_trait]
pub trait Snapshots: Send + Sync {
    /// Copies the root filesystems of a sandbox, which is frozen meanwhile, and answers once the
    /// snapshot is durable. The sandbox may be paused, or have ended. A failure leaves nothing.
    async fn snapshot(&self, target: &SandboxRef, request: SnapshotRequest) -> Result<Manifest>;

    /// Creates a sandbox from a snapshot or a template, as [`Sandboxes::create`] does.
    ///
    /// A clone has its source's labels and spec, but no annotations, no shutdown time, and other
    /// host ports. It starts its programs afresh.
    async fn create_clone(&self, request: &CloneRequest) -> Result<Created>;

    /// Returns a running sandbox to a snapshot of its namespace, in place. Its processes are killed,
    /// and its containers start afresh on the snapshot's files. It keeps its ID, address, limits and
    /// volumes. Answers once they have started and that is durable.
    async fn rollback(&self, target: &SandboxRef, snapshot: &Name) -> Result<Arc<Sandbox>>;

    /// How a container's files differ from those in a snapshot of its namespace, sorted by path. With
    /// no `snapshot`, they are compared with the files that it started from. An empty `container` is
    /// the first one. The sandbox is not frozen.
    async fn diff(
        &self,
        target: &SandboxRef,
        container: &str,
        snapshot: Option<&Name>,
    ) -> Result<Vec<DiffEntry>>;

    /// One container of a snapshot, or its first if `container` is empty, as a tar archive of an
    /// OCI layout. The image's name is `localhost/SNAPSHOT:latest` if `image` is empty.
    async fn export_snapshot(
        &self,
        key: &ObjectKey,
        container: &str,
        image: &str,
    ) -> Result<ByteStream>;
}

/// Hands out the sandboxes of warm sets.
#[async_trait]
pub trait Claims: Send + Sync {
    /// Takes ready sandboxes out of a warm set, and answers once they are durably the caller's: all
    /// that were asked for, or none. They are ordinary sandboxes from then on.
    async fn claim(&self, namespace: &Namespace, spec: ClaimSpec) -> Result<Claimed>;
}

/// Applies, reads and deletes objects in the form of Kubernetes manifests.
#[async_trait]
pub trait Manifests: Send + Sync {
    /// Makes the objects of some files as they are declared: all of them or, after an error, none.
    /// Answers once that is durable, and does not wait for sandboxes to start. A sandbox that
    /// exists is updated last: if that fails, it alone stays as it was.
    async fn apply(&self, request: ApplyRequest) -> Result<ApplyResponse>;

    /// Deletes objects, users before what they use, and returns once they are gone. `grace` is as for
    /// [`Sandboxes::destroy`]. A volume claim that another sandbox uses, a bound volume, and a
    /// snapshot that something depends on are refused.
    async fn delete_objects(
        &self,
        keys: Vec<ObjectKey>,
        grace: Option<Duration>,
        dry_run: bool,
    ) -> Result<Vec<Applied>>;

    /// One object. A sandbox comes as a Pod.
    async fn manifest(&self, key: &ObjectKey) -> Result<Manifest>;

    /// The objects of a kind other than sandboxes, in one namespace or, if that is empty, in all.
    /// They are ordered by namespace and name, and start behind `after`.
    async fn manifests(
        &self,
        kind: Kind,
        namespace: &Namespace,
        selector: &Selector,
        after: Option<ObjectKey>,
    ) -> Result<BoxStream<Result<Manifest>>>;

    /// Changes how many members a set keeps, and nothing else. Answers once that is durable.
    async fn scale(&self, key: &ObjectKey, replicas: u32) -> Result<Manifest>;

    /// Waits until an object can be used: a set has rolled out with every member available, a
    /// template is set up, a snapshot is taken, a claim has its sandboxes. It is an error if that
    /// fails, or if a set's progress deadline passes first.
    async fn wait_for_object(&self, key: &ObjectKey) -> Result<Manifest>;
}

/// Manages images. `class` is the runtime class whose store is meant, or empty for the default one.
#[async_trait]
pub trait Images: Send + Sync {
    /// Pulls an image, even if the machine has one of that name.
    async fn pull_image(
        &self,
        class: &str,
        reference: &ImageRef,
        progress: Progress,
    ) -> Result<Image>;

    /// Imports a tar archive, which may be compressed, of an OCI layout or from `docker save`.
    /// `name` replaces the name in the archive.
    async fn import_image(
        &self,
        class: &str,
        archive: ByteStream,
        name: Option<&str>,
    ) -> Result<Vec<Image>>;

    /// Imports a tar archive, which may be compressed, of a root filesystem. The image has no
    /// command.
    async fn import_rootfs(
        &self,
        class: &str,
        archive: ByteStream,
        name: &ImageRef,
    ) -> Result<Image>;

    /// Gives an image one more name, which another image loses if it has it, and pins the image.
    async fn tag_image(&self, class: &str, source: &ImageRef, name: &ImageRef) -> Result<Image>;

    /// An image as a tar archive of an OCI layout, with all its files in one layer.
    async fn export_image(&self, class: &str, reference: &ImageRef) -> Result<ByteStream>;

    /// Sends an image, as one layer, to the registry in its name. Returns the manifest's digest.
    async fn push_image(&self, class: &str, name: &ImageRef) -> Result<Digest>;

    /// Every image on the machine.
    async fn images(&self, class: &str) -> Result<Vec<Image>>;

    /// Removes a name or, given an ID, every name of an image that no sandbox uses.
    async fn remove_image(&self, class: &str, reference: &ImageRef) -> Result<()>;

    /// Protects an image from garbage collection, or ends that. An imported one starts out pinned.
    async fn pin_image(&self, class: &str, reference: &ImageRef, pinned: bool) -> Result<Image>;
}

/// Drains, cleans and measures the node.
#[async_trait]
pub trait Node: Send + Sync {
    /// Ends the processes of every sandbox gracefully, and returns how many sandboxes had some.
    /// Records and files stay. Nothing starts until [`Node::undrain`] or a reboot, and then restart
    /// policies apply. `grace` is as for [`Sandboxes::destroy`].
    async fn drain(&self, grace: Option<Duration>) -> Result<usize>;

    /// Lets sandboxes run again after a drain, and does not wait for them to start.
    async fn undrain(&self) -> Result<()>;

    /// Runs garbage collection and evictions now. A dry run only plans.
    async fn clean_up(&self, dry_run: bool) -> Result<CleanupReport>;

    /// Measures disk usage. This walks the files of every sandbox.
    async fn space(&self) -> Result<SpaceReport>;
}
