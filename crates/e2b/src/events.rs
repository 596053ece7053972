//! E2B's lifecycle events, which are a view of the audit record's lifecycle entries.

use std::sync::Arc;

use cubelet_sandbox_core::{
    Namespace, Result, SandboxId, Timestamp,
    adapter::BoxStream,
    audit::{AuditEntry, AuditKind},
    spec::{Container, SandboxSpec},
};
use cubelet_service::AuditRequest;
use futures_util::{TryStreamExt, future::ready};
use heck::ToLowerCamelCase;
use serde_json::{Map, Value, json};

use crate::{app::App, attributes::Note, crypto::uuid_of};

const TYPE_PREFIX: &str = "sandbox.lifecycle.";
const TYPES: [&str; 6] = ["created", "updated", "paused", "resumed", "checkpointed", "killed"];

/// Says what is wrong with a type that no event has.
pub(crate) fn check_type(name: &str) -> Result<(), String> {
    match name.strip_prefix(TYPE_PREFIX).is_some_and(|rest| TYPES.contains(&rest)) {
        true => Ok(()),
        false => Err(format!("{name:.64} is not {TYPE_PREFIX} with one of {}", TYPES.join(", "))),
    }
}

pub(crate) struct LifecycleEvent {
    /// The number of the event's entry in the audit record.
    pub(crate) sequence: u64,
    pub(crate) time: Timestamp,
    pub(crate) kind: String,
    sandbox: SandboxId,
    namespace: Namespace,
    template: String,
    data: Map<String, Value>,
}

impl LifecycleEvent {
    /// The event as a webhook gets it.
    pub(crate) fn payload(&self) -> Value {
        json!({
            "id": uuid_of(format!("{} {}", self.sandbox, self.sequence).as_bytes()),
            "version": "v2",
            "type": self.kind,
            "timestamp": format!("{:.6}", self.time),
            "sandbox_id": self.sandbox,
            "sandbox_execution_id": uuid_of(self.sandbox.to_string().as_bytes()),
            "sandbox_template_id": self.template,
            "sandbox_build_id": "",
            "sandbox_team_id": self.namespace,
            "event_data": self.data,
        })
    }

    /// The event as the control API lists it.
    pub(crate) fn listed(&self) -> Value {
        let payload = self.payload();
        let fields = payload.as_object().into_iter().flatten();
        fields.map(|(name, value)| (name.to_lower_camel_case(), value.clone())).collect()
    }
}

impl App {
    /// The events among the entries that `request` asks for. Empty `types` are all.
    pub(crate) async fn lifecycle_events(
        self: &Arc<Self>,
        mut request: AuditRequest,
        types: Vec<String>,
    ) -> Result<BoxStream<Result<LifecycleEvent>>> {
        request.kinds = vec![AuditKind::Lifecycle];
        let (app, entries) = (self.clone(), self.service.audit(&request).await?);
        Ok(Box::pin(entries.try_filter_map(move |entry| {
            let event = app.lifecycle_event(entry);
            ready(Ok(event.filter(|it| types.is_empty() || types.contains(&it.kind))))
        })))
    }

    /// `None` for an entry that E2B has no event for, or of a sandbox that is not E2B's.
    fn lifecycle_event(&self, entry: AuditEntry) -> Option<LifecycleEvent> {
        let detail = |name: &str| entry.details.get(name).map(String::as_str);
        let note: Note = serde_json::from_str(detail("note")?).ok()?;
        let mut data = Map::new();
        let mut set = |name: &str, value| data.insert(name.to_owned(), value);
        let kind = match (entry.action.as_str(), detail("noteChange")) {
            ("started", _) | ("updated", Some("added")) => "created",
            ("updated", None) => {
                let end = detail("shutdownTime").filter(|time| *time != "none");
                end.map(|time| set("set_timeout", time.into()));
                if let (Some(allow), Some(deny)) = (detail("allow"), detail("deny")) {
                    let [allow, deny] =
                        [allow, deny].map(|it| Vec::from_iter(it.split_terminator(',')));
                    set("network_egress", json!({"allowOut": allow, "denyOut": deny}));
                } else if end.is_none() {
                    return None;
                }
                "updated"
            }
            ("paused", _) => "paused",
            ("resumed", _) => "resumed",
            ("snapshotted", _) => "checkpointed",
            ("ended", _) => {
                let reason = match detail("reason")? {
                    "Deleted" | "Stopped" => "request".to_owned(),
                    "SandboxExpired" | "DeadlineExceeded" => "timeout".to_owned(),
                    other => other.to_lowercase(),
                };
                set("kill_reason", reason.into());
                "killed"
            }
            _ => return None,
        };
        if matches!(kind, "paused" | "killed") {
            let (mut spec, mut container) = (SandboxSpec::default(), Container::default());
            let limits = &mut container.resources.limits;
            [limits.cpu, limits.memory] = ["cpu", "memory"].map(|it| detail(it)?.parse().ok());
            spec.containers.push(container);
            let size = self.sizes.of(&spec);
            let execution = json!({
                "started_at": format!("{:.3}", note.started_at),
                "vcpu_count": size.cpus,
                "memory_mb": size.memory_bytes >> 20,
                "execution_time": entry.time.since(note.started_at).as_millis() as u64,
            });
            set("execution", execution);
        }
        if !note.metadata.is_empty() {
            set("sandbox_metadata", json!(note.metadata));
        }
        let AuditEntry { sequence, time, uid: sandbox, namespace, .. } = entry;
        let (kind, template) = (format!("{TYPE_PREFIX}{kind}"), note.template);
        Some(LifecycleEvent { sequence, time, kind, sandbox, namespace, template, data })
    }
}
