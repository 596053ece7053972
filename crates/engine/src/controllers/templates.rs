//! The template controller: it runs each template's set-up in a builder, and snapshots the result.

use std::{sync::Arc, time::Duration};

use cubelet_sandbox_core::{
    Metadata, Origin, Sandbox, SandboxId, Timestamp,
    machine::{Admission, Input, Machine},
    object::{Body, Kind, Object},
};

use crate::{
    AdmissionControl, Edit, EventRecorder, Handle, ObjectRegistry, SandboxIndex, Supervisor,
    ids::child_of, now,
};

fn origin(template: &Metadata) -> Origin {
    Origin::Template(template.name.clone())
}

impl Edit<'_> {
    pub(crate) fn snapshots_of(&self, template: &Metadata) -> Vec<Arc<Object>> {
        let (mut snapshots, origin) = (self.of_kind(Kind::Snapshot), origin(template));
        snapshots.retain(|each| {
            each.metadata.namespace == template.namespace && each.metadata.origin == origin
        });
        snapshots
    }

    /// Makes a snapshot expire, so that it is removed with its last user.
    pub(super) fn retire(&mut self, snapshot: &Object) {
        let mut retired = snapshot.clone();
        if let Body::Snapshot(snapshot) = &mut retired.body {
            snapshot.spec.ttl_seconds = Some(0);
        }
        self.put(retired);
    }
}

pub(crate) struct TemplateController {
    pub(crate) objects: Arc<ObjectRegistry>,
    pub(crate) sandboxes: Arc<SandboxIndex>,
    pub(crate) supervisor: Arc<Supervisor>,
    pub(crate) admission: Arc<AdmissionControl>,
    pub(crate) events: Arc<EventRecorder>,
}

impl TemplateController {
    async fn delete_builders(&self, builders: impl IntoIterator<Item = SandboxId>) -> Vec<Handle> {
        let owners: Vec<_> =
            builders.into_iter().filter_map(|id| self.sandboxes.owner(id)).collect();
        for owner in &owners {
            let _ = owner.submit(Input::Delete { grace: Some(Duration::ZERO) }).await;
        }
        owners
    }

    /// Removes a template, and returns its builders, which are being deleted.
    pub(super) async fn remove(&self, edit: &mut Edit<'_>, object: &Object) -> Vec<Handle> {
        let own = &object.metadata;
        edit.snapshots_of(own).iter().for_each(|snapshot| edit.retire(snapshot));
        edit.remove(&object.key());
        self.events.forget(own.uid);
        let builders = self.sandboxes.made_by(own, &origin(own));
        let builders: Vec<_> = builders.iter().map(|builder| builder.metadata.uid).collect();
        self.delete_builders(builders).await
    }

    /// Returns when to reconcile the template again.
    pub(super) async fn reconcile(
        &self,
        edit: &mut Edit<'_>,
        object: &Object,
    ) -> Option<Timestamp> {
        let (Body::Template(before), own) = (&object.body, &object.metadata) else { return None };
        let (builders, snapshots) =
            (self.sandboxes.made_by(own, &origin(own)), edit.snapshots_of(own));
        let mut template = before.clone();
        let mut plan = template.plan(
            &builders.iter().map(Arc::as_ref).collect::<Vec<&Sandbox>>(),
            &snapshots.iter().map(Arc::as_ref).collect::<Vec<_>>(),
            now(),
        );
        self.delete_builders(plan.delete).await;
        if let Some(spec) = plan.build.filter(|_| !self.admission.is_drained()) {
            let metadata = child_of(own, &format!("{}-setup", own.name), origin(own));
            let builder = Machine::new(metadata, spec, Admission::Persistent, now());
            let made = async {
                self.admission.check_available()?;
                self.supervisor.commit_with_sandboxes(edit, vec![builder]).await
            };
            if let Err(error) = made.await {
                template.note_failure(error.message(), now());
                plan.deadline = Some(now());
            }
        }
        let retired = snapshots.iter().filter(|each| plan.retire.contains(&each.metadata.name));
        retired.for_each(|snapshot| edit.retire(snapshot));
        let touches_snapshots = plan.capture.is_some() || !plan.retire.is_empty();
        if let Some(snapshot) = plan.capture {
            let metadata = child_of(own, &own.name, origin(own));
            edit.put(Object::new(metadata, Body::Snapshot(Box::new(snapshot))));
        }
        if let Some(now) = template.status.conditions.first()
            && before.status.conditions.first().is_none_or(|then| then.reason != now.reason)
        {
            match now.reason.as_str() {
                "" => self.events.normal(own, "Ready", "sandboxes can be made from it"),
                _ if template.has_failed() => self.events.warning(own, &now.reason, &now.message),
                _ => self.events.normal(own, &now.reason, &now.message),
            }
        }
        edit.put(Object::new(own.clone(), Body::Template(template)));
        edit.save();
        if touches_snapshots {
            self.objects.snapshots_changed.notify_one();
        }
        plan.deadline
    }
}
