//! The calls that this crate makes, with what each takes and gives.

use std::marker::PhantomData;

use crate::wire::*;

/// A gRPC method that takes `Q` and answers `A`.
pub(crate) struct Method<Q, A> {
    pub(super) path: &'static str,
    types: PhantomData<fn(Q) -> A>,
}

macro_rules! methods {
    ($($service:literal { $($name:ident = $method:literal ($request:ty) -> $answer:ty;)* })*) => {
        $($(pub(crate) const $name: Method<$request, $answer> = Method {
            path: concat!("/containerd.services.", $service, "/", $method),
            types: PhantomData,
        };)*)*
    };
}

methods! {
    "version.v1.Version" {
        VERSION = "Version"(()) -> Version;
    }
    "content.v1.Content" {
        FIND_BLOB = "Info"(Named) -> ();
        READ_BLOB = "Read"(Read) -> Chunk;
        WRITE_BLOB = "Write"(Write) -> Written;
    }
    "images.v1.Images" {
        GET_IMAGE = "Get"(Named) -> OneImage;
        LIST_IMAGES = "List"(()) -> Images;
        CREATE_IMAGE = "Create"(OneImage) -> ();
        UPDATE_IMAGE = "Update"(OneImage) -> ();
        DELETE_IMAGE = "Delete"(Removal) -> ();
    }
    "leases.v1.Leases" {
        CREATE_LEASE = "Create"(Lease) -> ();
        LIST_LEASES = "List"(()) -> Leases;
        ADD_TO_LEASE = "AddResource"(LeasedResource) -> ();
        DELETE_LEASE = "Delete"(Removal) -> ();
    }
    "snapshots.v1.Snapshots" {
        FIND_SNAPSHOT = "Stat"(Snapshot) -> ();
        PREPARE_SNAPSHOT = "Prepare"(Snapshot) -> Mounts;
        VIEW_SNAPSHOT = "View"(Snapshot) -> Mounts;
        SNAPSHOT_MOUNTS = "Mounts"(Snapshot) -> Mounts;
        COMMIT_SNAPSHOT = "Commit"(Commit) -> ();
    }
    "diff.v1.Diff" {
        APPLY_LAYER = "Apply"(Apply) -> Applied;
    }
    "containers.v1.Containers" {
        CREATE_CONTAINER = "Create"(OneContainer) -> ();
        LIST_CONTAINERS = "List"(Filters) -> Containers;
        DELETE_CONTAINER = "Delete"(Named) -> ();
    }
    "tasks.v1.Tasks" {
        CREATE_TASK = "Create"(NewTask) -> CreatedTask;
        DELETE_TASK = "Delete"(Named) -> ();
        PAUSE_TASK = "Pause"(Named) -> ();
        RESUME_TASK = "Resume"(Named) -> ();
        CREATE_PROCESS = "Exec"(NewProcess) -> ();
        START_PROCESS = "Start"(ProcessName) -> ();
        GET_PROCESS = "Get"(ProcessName) -> OneProcess;
        AWAIT_PROCESS = "Wait"(ProcessName) -> Exit;
        KILL_PROCESS = "Kill"(Kill) -> ();
        RESIZE_TERMINAL = "ResizePty"(Resize) -> ();
        CLOSE_INPUT = "CloseIO"(CloseInput) -> ();
        DELETE_PROCESS = "DeleteProcess"(ProcessName) -> ();
    }
    "events.v1.Events" {
        SUBSCRIBE = "Subscribe"(Filters) -> Envelope;
    }
}
