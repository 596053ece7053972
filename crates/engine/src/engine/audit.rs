//! The [`Audit`] trait, and the entries that the other traits' calls leave.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Namespace, Result, Sandbox, SandboxId,
    adapter::{BoxStream, Command, FileOperation},
    audit::{AuditEntry, AuditFile, AuditKind},
    object::{Kind, ObjectKey},
};
use cubelet_service::{Action, Applied, Audit, AuditRequest, Caller, SandboxRef, UsageTotal};
use serde_json::{Value, json};

use super::Engine;
use crate::audit::calls::PendingEntry;

#[async_trait]
impl Audit for Engine {
    async fn audit(&self, request: &AuditRequest) -> Result<BoxStream<Result<AuditEntry>>> {
        self.parts.audit.read(request, false).await
    }

    async fn usage(&self, namespace: &Namespace) -> Result<Vec<UsageTotal>> {
        self.parts.usage.sample_all().await;
        let mut totals = self.parts.usage.totals();
        totals.retain(|total| namespace.is_empty() || total.namespace == *namespace);
        Ok(totals)
    }
}

impl Engine {
    /// Who is making the current call.
    pub(super) fn actor(&self) -> String {
        match Caller::current().id() {
            Some(id) => format!("{}:{id}", self.source),
            None => self.source.to_string(),
        }
    }

    /// An entry of the current call, with no subject yet.
    pub(super) fn entry(&self, kind: AuditKind, action: &str) -> AuditEntry {
        let mut entry = AuditEntry::new(kind, action);
        entry.actor = self.actor();
        entry
    }

    fn object_entry(&self, kind: AuditKind, action: &str, key: &ObjectKey) -> AuditEntry {
        let mut entry = self.entry(kind, action);
        (entry.namespace, entry.name) = (key.namespace.clone(), key.name.clone());
        if key.kind != Kind::Sandbox {
            entry.object = key.kind.to_string();
        } else if let Some(owner) = self.parts.sandboxes.named(key) {
            entry.uid = owner.id();
        }
        entry
    }

    /// Begins the entry of a change to a sandbox.
    pub(super) fn sandbox_change(&self, action: &str, sandbox: &Sandbox) -> PendingEntry {
        self.parts.audit.begin(self.entry(AuditKind::Change, action).about(&sandbox.metadata))
    }

    pub(super) fn object_change(&self, action: &str, key: &ObjectKey) -> PendingEntry {
        self.parts.audit.begin(self.object_entry(AuditKind::Change, action, key))
    }

    /// Begins the entry of a change to something that has no namespace, such as an image.
    pub(super) fn node_change(&self, action: &str, object: &str, name: &str) -> PendingEntry {
        let mut entry = self.entry(AuditKind::Change, action);
        (entry.object, entry.name) = (object.to_owned(), name.into());
        self.parts.audit.begin(entry)
    }

    /// Records that a sandbox is the caller's now, and counts its usage to the caller.
    pub(super) fn record_ownership(&self, action: &str, sandbox: &Sandbox) {
        let mut entry = self.entry(AuditKind::Change, action);
        entry.message = match (&sandbox.spec.snapshot_name, sandbox.spec.containers.first()) {
            (snapshot, _) if !snapshot.is_empty() => format!("snapshot {snapshot}"),
            (_, first) => first.map(|it| format!("image {}", it.image)).unwrap_or_default(),
        };
        let program = Some(main_command(sandbox)).filter(|it| !it.argv.is_empty());
        entry.command =
            program.and_then(|it| self.parts.audit.command_entry(sandbox, "", &it).command);
        self.parts.usage.assign(&sandbox.metadata, &entry.actor);
        self.parts.audit.record_about(&sandbox.metadata, entry);
    }

    /// Runs an apply or a delete to its end, and records what it did to each object, or its failure.
    pub(super) async fn apply_and_record(
        &self,
        (verb, keys): (&'static str, Vec<ObjectKey>),
        dry_run: bool,
        work: impl Future<Output = Result<Vec<Applied>>> + Send + 'static,
    ) -> Result<Vec<Applied>> {
        if dry_run {
            return self.run_to_completion(work).await;
        }
        // A deleted sandbox's ID cannot be looked up afterwards.
        let id_of = |key: &ObjectKey| Some((key.clone(), self.parts.sandboxes.named(key)?.id()));
        let sandboxes = keys.iter().filter(|key| key.kind == Kind::Sandbox);
        let ids: BTreeMap<_, _> = sandboxes.filter_map(id_of).collect();
        let (engine, first) = (self.clone(), keys.into_iter().next());
        self.run_to_completion(Caller::inherit(async move {
            let fail =
                |error: &_| first.iter().for_each(|it| engine.object_change(verb, it).fail(error));
            let results = work.await.inspect_err(fail)?;
            results
                .iter()
                .for_each(|applied| engine.record_applied(applied, ids.get(&applied.key)));
            Ok(results)
        }))
        .await
    }

    fn record_applied(&self, Applied { key, action, .. }: &Applied, id: Option<&SandboxId>) {
        let action = match action {
            Action::Created => "create",
            Action::Configured => "update",
            Action::Deleted => "delete",
            _ => return,
        };
        let named = (key.kind == Kind::Sandbox).then(|| self.parts.sandboxes.named(key));
        match named.flatten() {
            Some(owner) if action == "create" => self.record_ownership(action, &owner.sandbox()),
            _ => self.object_change(action, key).edit(|it| it.uid = id.copied().unwrap_or(it.uid)),
        }
    }

    /// Begins the entry of a command.
    pub(super) fn command_entry(
        &self,
        sandbox: &Sandbox,
        container: &str,
        command: &Command,
    ) -> PendingEntry {
        let mut entry = self.parts.audit.command_entry(sandbox, container, command);
        entry.actor = self.actor();
        self.parts.audit.begin(entry)
    }

    /// Begins the entry of a call on a sandbox's file.
    pub(super) fn file_entry(
        &self,
        target: &SandboxRef,
        action: &str,
        path: &str,
        user: &str,
    ) -> Result<PendingEntry> {
        let entry = self.entry(AuditKind::File, action).about(&self.sandbox(target)?.metadata);
        Ok(self.parts.audit.begin(with_file(entry, path, user)))
    }

    /// Begins the entry of a file operation. One that only looks at names records nothing.
    pub(super) fn operation_entry(
        &self,
        target: &SandboxRef,
        operation: &FileOperation,
        user: &str,
    ) -> Result<PendingEntry> {
        let entry = |action, path: &str| self.file_entry(target, action, path, user);
        match operation.unwrap_privileged().0 {
            FileOperation::Read { path, .. } => entry("download", path),
            FileOperation::Pack(paths) => entry("download", &paths.join(" ")),
            FileOperation::Write { path, .. } => entry("upload", path),
            FileOperation::Unpack(unpack) => entry("upload", &unpack.target),
            FileOperation::MakeDir(path) | FileOperation::EnsureDir { path, .. } => {
                entry("mkdir", path)
            }
            FileOperation::Remove(path) => entry("remove", path),
            FileOperation::Move { from, to } => entry("move", from).map(|mut pending| {
                pending.edit(|entry| entry.message = format!("to {to}"));
                pending
            }),
            _ => entry("", "").map(|mut pending| {
                pending.cancel();
                pending
            }),
        }
    }

    /// Begins the entry of a call on a volume's file.
    pub(super) fn volume_file_entry(
        &self,
        claim: &ObjectKey,
        action: &str,
        path: &str,
    ) -> PendingEntry {
        let entry = self.object_entry(AuditKind::File, action, claim);
        self.parts.audit.begin(with_file(entry, path, ""))
    }
}

/// The command of a sandbox's first container. It is empty if that is the image's own.
pub(super) fn main_command(sandbox: &Sandbox) -> Command {
    let first = sandbox.spec.containers.iter().take(1);
    Command::new(first.flat_map(|it| it.command.iter().chain(&it.args)))
}

fn with_file(mut entry: AuditEntry, path: &str, user: &str) -> AuditEntry {
    let mut file = AuditFile::default();
    (file.path, file.user) = (path.to_owned(), user.to_owned());
    entry.file = Some(file);
    entry
}

/// The names of the fields in which two states of a sandbox differ, and none of their values.
pub(super) fn changed_fields(old: &Sandbox, new: &Sandbox) -> String {
    let (before, after) = (json!(old.spec), json!(new.spec));
    let names = [&before, &after].into_iter().filter_map(Value::as_object).flat_map(|it| it.keys());
    let mut changed: BTreeSet<_> =
        names.map(String::as_str).filter(|name| before[name] != after[name]).collect();
    changed.extend((old.metadata.labels != new.metadata.labels).then_some("labels"));
    changed.extend((old.metadata.annotations != new.metadata.annotations).then_some("annotations"));
    Vec::from_iter(changed).join(", ")
}
