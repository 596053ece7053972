//! Requests and answers about sandboxes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use cubelet_sandbox_core::{
    Metadata, Name, Namespace, Sandbox, SandboxId, Selector, State, Timestamp,
    adapter::{DiskUsage, ProcessUsage, Progress, TerminalSize, Traffic},
    object::ObjectKey,
    spec::SandboxSpec,
};

/// The annotation of a sandbox whose images a tenant has chosen.
#[doc(hidden)]
pub const TENANT_IMAGES: &str = "cubelet.dev/tenant-images";

/// Names a sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, derive_new::new)]
#[non_exhaustive]
pub struct SandboxRef {
    /// If empty, a name is looked for in the default namespace, and an ID in all of them.
    #[new(into)]
    pub namespace: Namespace,
    /// The sandbox's name or ID.
    #[new(into)]
    pub name: Name,
}

impl From<&str> for SandboxRef {
    fn from(name: &str) -> Self {
        Self::new("", name)
    }
}

impl From<SandboxId> for SandboxRef {
    fn from(id: SandboxId) -> Self {
        Self::new("", id.to_string())
    }
}

/// Asks for a sandbox.
#[derive(Clone, Default, derive_more::Debug)]
#[debug("CreateRequest {{ metadata: {metadata:?}, .. }}")]
#[non_exhaustive]
pub struct CreateRequest {
    /// The sandbox's name, namespace, labels and annotations.
    pub metadata: Metadata,
    /// The sandbox's desired state.
    pub spec: SandboxSpec,
    /// The initial size of the containers' terminals.
    pub terminal_size: TerminalSize,
    /// Answer only once the sandbox is ready, and fail after this timeout.
    pub ready_within: Option<Duration>,
    /// Receives the progress of image pulls.
    pub progress: Option<Progress>,
    warm_start: Option<Arc<(ObjectKey, SandboxSpec)>>,
}

impl CreateRequest {
    /// Asks for a sandbox with a generated name, in the default namespace.
    pub fn new(spec: SandboxSpec) -> Self {
        Self { spec, ..Self::default() }
    }

    /// Declares the spec, as it is now, to be that of `template`: a SandboxTemplate or a snapshot.
    /// Its program then starts once for each namespace, and the sandbox goes on from there, unless a
    /// later change of the spec would start it differently. The gRPC API does not carry this.
    pub fn start_warm(&mut self, template: ObjectKey) {
        self.warm_start = Some(Arc::new((template, self.spec.clone())));
    }

    /// What [`CreateRequest::start_warm`] has declared.
    pub fn warm_start(&self) -> Option<(&ObjectKey, &SandboxSpec)> {
        self.warm_start.as_deref().map(|(template, spec)| (template, spec))
    }

    /// For a spec whose images a tenant has chosen: the sandbox gets only those that its namespace
    /// can pull with its own Secrets, and those that the operator shares.
    pub fn limit_to_tenant_images(&mut self) {
        self.metadata.annotations.insert(TENANT_IMAGES.to_owned(), "true".to_owned());
    }
}

/// How long one step of a workflow took.
#[derive(Clone, Debug, PartialEq, Eq, derive_new::new)]
#[non_exhaustive]
pub struct Timing {
    /// The step's name, or `total`.
    #[new(into)]
    pub step: String,
    /// How long the step took. Steps overlap, so they add up to more than the total.
    pub duration: Duration,
}

/// A sandbox whose containers have started.
#[derive(Clone, Debug, Default, derive_new::new)]
#[non_exhaustive]
pub struct Created {
    /// The sandbox, with its ID, address and port maps.
    pub sandbox: Arc<Sandbox>,
    /// The time of each step.
    pub timings: Vec<Timing>,
}

/// The answer to a destroy.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Destroyed {
    /// The sandbox as it last was. `None` if there was none of that name.
    pub sandbox: Option<Arc<Sandbox>>,
    /// The time of each step.
    pub timings: Vec<Timing>,
}

impl Destroyed {
    /// Makes the answer for a sandbox that existed.
    pub fn new(sandbox: Arc<Sandbox>, timings: Vec<Timing>) -> Self {
        Self { sandbox: Some(sandbox), timings }
    }
}

/// The annotation of a snapshot that was taken through E2B's API: JSON with its `name` and `tag`.
pub const E2B_SNAPSHOT: &str = "cubelet.dev/e2b-snapshot";

/// The label of a snapshot that a template's sandboxes go on from. Its value is the template's ID.
pub const WARM_START: &str = "cubelet.dev/warm-start";

/// Asks for a snapshot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SnapshotRequest {
    /// The snapshot's name, in the sandbox's namespace. Generated if empty.
    pub name: Name,
    /// The snapshot's labels.
    pub labels: BTreeMap<String, String>,
    /// The snapshot's annotations.
    pub annotations: BTreeMap<String, String>,
    /// After this long the snapshot starts no more clones, and is deleted once none uses it.
    pub ttl_seconds: Option<u64>,
    /// Save the sandbox's processes too. They go on in each clone that has the same command, and
    /// after a rollback.
    pub memory: bool,
}

/// The answer to a claim.
#[derive(Clone, Debug, Default, derive_new::new)]
#[non_exhaustive]
pub struct Claimed {
    /// The name of the claim's record.
    #[new(into)]
    pub name: Name,
    /// The claimed sandboxes, which are ready.
    pub sandboxes: Vec<Arc<Sandbox>>,
}

/// A sandbox's resource usage at one time.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// The sandbox.
    pub sandbox: Arc<Sandbox>,
    /// When the processes were measured.
    pub time: Timestamp,
    /// CPU, memory and processes.
    pub processes: ProcessUsage,
    /// What the sandbox has written to its root filesystems.
    pub disk: DiskUsage,
    /// The sandbox's network traffic.
    pub traffic: Traffic,
}

/// Which sandboxes a list or a watch is about. The default is all of them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Filter {
    /// One namespace, or all if empty.
    pub namespace: Namespace,
    /// The label selector.
    pub selector: Selector,
    /// Any of these states, or any state if empty.
    pub states: Vec<State>,
}

impl Filter {
    /// Whether a sandbox passes the filter.
    pub fn matches(&self, sandbox: &Sandbox) -> bool {
        (self.namespace.is_empty() || self.namespace == sandbox.metadata.namespace)
            && (self.states.is_empty() || self.states.contains(&sandbox.state()))
            && self.selector.matches(&sandbox.metadata.labels)
    }
}

/// Asks for one page of sandboxes. They are filtered first, and ordered by namespace and name.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ListRequest {
    /// The sandboxes to list.
    pub filter: Filter,
    /// The most to return. 0, or more than 500, means 500.
    pub page_size: usize,
    /// The [`Page::next_page_token`] of the page before, or empty.
    pub page_token: String,
}

/// One page of sandboxes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Page {
    /// The sandboxes.
    pub sandboxes: Vec<Arc<Sandbox>>,
    /// Empty on the last page.
    pub next_page_token: String,
    /// A watch from the first page's revision misses no change.
    pub revision: u64,
}

/// What a watch reports. A sandbox that enters or leaves the filter is added or deleted.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// The sandbox is new.
    Added(Arc<Sandbox>),
    /// The sandbox changed.
    Modified(Arc<Sandbox>),
    /// The sandbox is gone, and this is its last state.
    Deleted(Arc<Sandbox>),
}

/// The state of a sandbox to wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitFor {
    /// The `Ready` condition holds. The wait fails if the sandbox ends first.
    Ready,
    /// The sandbox has ended, and will not restart.
    Exited,
    /// The sandbox is gone, or never existed.
    Deleted,
}

/// Asks for a container's output.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LogsRequest {
    /// The container, or the first if empty.
    pub container: String,
    /// Go on until this run of the container ends.
    pub follow: bool,
    /// Read the run before the current one.
    pub previous: bool,
    /// Start with this many of the last lines.
    pub tail: Option<u64>,
    /// Leave out what was written before this.
    pub since: Option<Timestamp>,
}

/// Asks for events.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EventsRequest {
    /// One namespace, or all if empty.
    pub namespace: Namespace,
    /// Only the events of one sandbox.
    pub sandbox: Option<SandboxId>,
    /// Only the events of sandboxes and objects of this name. An ID is found in any namespace.
    pub name: Name,
    /// Leave out what happened before this.
    pub since: Option<Timestamp>,
    /// After the recent events, go on with new ones.
    pub follow: bool,
}

/// The result of applying or deleting one object.
#[derive(Clone, Debug, PartialEq, Eq, derive_new::new)]
#[non_exhaustive]
pub struct Applied {
    /// The object.
    pub key: ObjectKey,
    /// What was done or, in a dry run, would be.
    pub action: Action,
}

/// What an apply or a delete does to an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// The object is created.
    Created,
    /// The object is changed.
    Configured,
    /// The object was as declared already.
    Unchanged,
    /// The object is deleted.
    Deleted,
    /// There was no such object to delete.
    NotFound,
}
