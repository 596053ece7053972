//! Tells from a sandbox's successive states when it started, was paused, was changed and ended.

use cubelet_sandbox_core::{
    Sandbox, Source,
    audit::{AuditEntry, AuditKind, MAX_NOTE_BYTES, NOTE_ANNOTATION},
    spec::Destination,
};

fn note(sandbox: &Sandbox) -> Option<&String> {
    // A cluster's users write the annotations of its pods.
    let metadata = Some(&sandbox.metadata).filter(|it| it.source != Source::K8s)?;
    metadata.annotations.get(NOTE_ANNOTATION).filter(|note| note.len() <= MAX_NOTE_BYTES)
}

fn listed<'a>(rules: impl Iterator<Item = &'a Destination>) -> String {
    Vec::from_iter(rules.map(ToString::to_string)).join(",")
}

/// An entry with the limits of the first container, which say what the run until now has cost.
fn end_of_run(action: &str, sandbox: &Sandbox) -> AuditEntry {
    let mut entry = entry(action, sandbox);
    for limits in sandbox.spec.containers.iter().take(1).map(|first| &first.resources.limits) {
        for (name, limit) in [("cpu", &limits.cpu), ("memory", &limits.memory)] {
            entry.details.extend(limit.as_ref().map(|limit| (name.to_owned(), limit.to_string())));
        }
    }
    entry
}

pub(crate) fn entry(action: &str, sandbox: &Sandbox) -> AuditEntry {
    let mut entry = AuditEntry::new(AuditKind::Lifecycle, action).about(&sandbox.metadata);
    entry.details.extend(note(sandbox).map(|note| ("note".to_owned(), note.clone())));
    entry
}

/// The entry of a sandbox that has ended, or is gone.
pub(crate) fn ended(sandbox: &Sandbox) -> AuditEntry {
    let reason = match sandbox.status.reason.as_str() {
        "" if sandbox.metadata.deletion_timestamp.is_some() => "Deleted",
        "" => "Exited",
        reason => reason,
    };
    let mut entry = end_of_run("ended", sandbox);
    entry.details.insert("reason".to_owned(), reason.to_owned());
    entry
}

/// The entry of a change to a sandbox that has started, and goes on.
pub(crate) fn changed(old: &Sandbox, new: &Sandbox) -> Option<AuditEntry> {
    if new.metadata.deletion_timestamp.is_some() {
        return None;
    }
    if old.status.paused != new.status.paused {
        return Some(if new.status.paused {
            end_of_run("paused", new)
        } else {
            entry("resumed", new)
        });
    }
    let mut details = Vec::new();
    if old.spec.shutdown_time != new.spec.shutdown_time && !new.status.paused {
        let time = new.spec.shutdown_time.map_or("none".to_owned(), |time| format!("{time:.3}"));
        details.push(("shutdownTime", time));
    }
    if old.spec.network != new.spec.network {
        let network = &new.spec.network;
        details.push(("allow", listed(network.allow.iter().chain(&network.except))));
        details.push(("deny", listed(network.deny.iter())));
    }
    if note(old) != note(new) {
        details.push(("noteChange", if note(old).is_none() { "added" } else { "replaced" }.into()));
    }
    let mut entry = Some(&details).filter(|it| !it.is_empty()).map(|_| entry("updated", new))?;
    entry.details.extend(details.into_iter().map(|(name, value)| (name.to_owned(), value)));
    Some(entry)
}
