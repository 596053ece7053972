//! Records events, in the audit record and in the log.

use std::sync::Arc;

use cubelet_sandbox_core::{
    Event, Metadata, Result, SandboxId, Severity,
    adapter::BoxStream,
    audit::{AuditEntry, AuditKind},
};
use cubelet_service::{AuditRequest, EventsRequest};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{audit::AuditLog, now};

/// How many past events a request gets: in all, or of one sandbox that it names by ID.
const RECENT_EVENTS: usize = 2048;
const RECENT_EVENTS_OF_SANDBOX: usize = 128;

pub(crate) struct EventRecorder {
    /// The subject of the node's own events, which have no namespace.
    node: Metadata,
    pub(crate) audit: Arc<AuditLog>,
}

impl EventRecorder {
    pub(crate) fn new(node_name: &str, audit: Arc<AuditLog>) -> Self {
        let mut node = Metadata::default();
        node.name = node_name.into();
        Self { node, audit }
    }

    pub(crate) fn normal(&self, about: &Metadata, reason: &str, message: &str) {
        self.record(Event::new(now(), about, Severity::Normal, reason, message));
    }

    pub(crate) fn warning(&self, about: &Metadata, reason: &str, message: &str) {
        self.record(Event::new(now(), about, Severity::Warning, reason, message));
    }

    pub(crate) fn node_normal(&self, reason: &str, message: &str) {
        self.normal(&self.node, reason, message);
    }

    pub(crate) fn node_warning(&self, reason: &str, message: &str) {
        self.warning(&self.node, reason, message);
    }

    pub(crate) fn record(&self, event: Event) {
        let Event { reason, message, .. } = &event;
        match event.severity {
            Severity::Normal => tracing::info!(reason, "{message}"),
            _ => tracing::warn!(reason, "{message}"),
        }
        self.audit.record(event.into());
    }

    pub(crate) fn forget(&self, sandbox: SandboxId) {
        self.audit.forget(sandbox);
    }

    pub(crate) async fn read(&self, wanted: &EventsRequest) -> Result<BoxStream<Result<Event>>> {
        let mut request = AuditRequest::default();
        (request.namespace, request.name) = (wanted.namespace.clone(), wanted.name.clone());
        (request.sandbox, request.since) = (wanted.sandbox, wanted.since);
        (request.kinds, request.newest_first) = (vec![AuditKind::Event], true);
        let max = if wanted.sandbox.is_some() { RECENT_EVENTS_OF_SANDBOX } else { RECENT_EVENTS };
        let latest = self.audit.latest();
        // The node's own events are in no namespace, and concern all.
        let recent: Vec<_> = self.audit.read(&request, true).await?.take(max).collect().await;
        // On a failing disk, the events that are in memory matter most.
        let recent = Vec::from_iter(recent.into_iter().filter_map(|entry| {
            entry.inspect_err(|error| tracing::warn!(%error, "older events are left out")).ok()
        }));
        request.after = recent.first().map_or(latest, |newest| newest.sequence.max(latest));
        (request.newest_first, request.follow) = (false, true);
        let later = if wanted.follow { Some(self.audit.read(&request, true).await?) } else { None };
        let recent = stream::iter(recent.into_iter().rev()).map(Ok);
        Ok(Box::pin(recent.chain(stream::iter(later).flatten()).map_ok(AuditEntry::into_event)))
    }
}
