//! The audit record, and the usage that is counted to each namespace and key.

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Name, Namespace, Result, SandboxId, Timestamp,
    adapter::BoxStream,
    audit::{AuditEntry, AuditKind},
};
use serde::{Deserialize, Serialize};

/// Reads what was done on a node, and what was used.
#[async_trait]
pub trait Audit: Send + Sync {
    /// The entries that are kept, oldest first, and then new ones if asked. A slow reader holds up
    /// nobody, and misses only what is removed before it gets there.
    async fn audit(&self, request: &AuditRequest) -> Result<BoxStream<Result<AuditEntry>>>;

    /// What sandboxes have used up to now, by namespace and actor. An empty `namespace` is all.
    async fn usage(&self, namespace: &Namespace) -> Result<Vec<UsageTotal>>;
}

/// Asks for entries of the audit record. The default is all of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AuditRequest {
    /// One namespace, or all if empty.
    pub namespace: Namespace,
    /// Only the entries of sandboxes and objects of this name. An ID is found in any namespace.
    pub name: Name,
    /// Only the entries of the sandbox with this ID, if it is in `namespace`.
    pub sandbox: Option<SandboxId>,
    /// Any of these kinds, or any kind if empty.
    pub kinds: Vec<AuditKind>,
    /// Leave out what happened before this.
    pub since: Option<Timestamp>,
    /// Start behind the entry with this [`AuditEntry::sequence`].
    pub after: u64,
    /// Reverse the order. It cannot be combined with `follow`.
    pub newest_first: bool,
    /// After the entries that are kept, go on with new ones.
    pub follow: bool,
}

/// What the sandboxes of one actor have used in one namespace, since the node's root was made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct UsageTotal {
    /// The namespace.
    pub namespace: Namespace,
    /// Who created or claimed the sandboxes, as in [`AuditEntry::actor`].
    pub actor: String,
    /// How long they have run, without pauses and hibernation.
    pub sandbox_seconds: f64,
    /// Their CPU time.
    pub cpu_seconds: f64,
    /// Their working sets, multiplied by time.
    pub memory_byte_seconds: f64,
    /// Their files and logs, multiplied by time.
    pub disk_byte_seconds: f64,
    /// What they have sent over the network.
    pub sent_bytes: u64,
}
