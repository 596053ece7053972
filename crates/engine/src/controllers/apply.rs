//! Creates and changes objects, all of a request or none.

use std::{collections::BTreeSet, sync::Arc};

use cubelet_sandbox_core::{
    Context, Error, ErrorKind, Metadata, Origin, Result, Source,
    machine::{Admission, Machine},
    object::{Body, Kind, Object, ObjectKey},
    spec::SandboxSpec,
};
use cubelet_service::{Action, Applied};
use futures_util::future::join_all;

use super::{
    claims::ClaimController,
    delete::{ClaimedSandboxes, Deleter},
    readiness::wait_until_ready,
};
use crate::{
    AdmissionControl, Edit, Handle, ObjectRegistry, SandboxIndex, Supervisor, Tasks, Validator,
    ids::new_metadata, now, objects::not_found,
};

/// The sandboxes that an apply creates and updates, once all of it is known to be valid.
#[derive(Default)]
struct SandboxChanges {
    new: Vec<Machine>,
    updated: Vec<(Handle, Metadata, SandboxSpec)>,
}

/// A declared object with new metadata and an empty status, whatever its manifest claimed.
fn new_object(mut declared: Object, source: Source) -> Object {
    let mut metadata = new_metadata(Origin::Apply, source);
    let Metadata { name, namespace, labels, annotations, .. } = declared.metadata;
    (metadata.name, metadata.namespace) = (name, namespace);
    (metadata.labels, metadata.annotations) = (labels, annotations);

    match &mut declared.body {
        Body::Set(set) => set.status = Default::default(),
        Body::Volume(volume) => (volume.bound, volume.provisioned) = (false, false),
        Body::VolumeClaim(claim) => claim.bound = false,
        Body::Snapshot(snapshot) => snapshot.status = Default::default(),
        Body::Template(template) => template.status = Default::default(),
        Body::SandboxClaim(claim) => claim.status = Default::default(),
        _ => {}
    }
    Object::new(metadata, declared.body)
}

pub(crate) struct Applier {
    pub(crate) objects: Arc<ObjectRegistry>,
    pub(crate) sandboxes: Arc<SandboxIndex>,
    pub(crate) validator: Arc<Validator>,
    pub(crate) admission: Arc<AdmissionControl>,
    pub(crate) supervisor: Arc<Supervisor>,
    pub(crate) claims: Arc<ClaimController>,
    pub(crate) deleter: Arc<Deleter>,
    pub(crate) tasks: Tasks,
}

impl Applier {
    /// Stores a requested snapshot, and waits until it is taken. A failure leaves nothing.
    pub(crate) async fn snapshot(self: Arc<Self>, object: Object) -> Result<Arc<Object>> {
        let (key, mut edit) = (object.key(), self.objects.edit().await);
        if edit.get(&key).is_some() {
            let message = format_args!("{key} already exists; delete it, or choose another name");
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        edit.put(object.clone());
        edit.check_count().and_then(|()| self.admission.check_available())?;
        edit.commit().await?;
        drop(edit);
        self.objects.snapshots_changed.notify_one();

        let taken = wait_until_ready(&self.objects, &self.sandboxes, &object).await;
        if taken.is_err() && !self.tasks.is_stopping() && self.objects.refetch(&object).is_some() {
            self.deleter.clone().delete(vec![key], None, false, ClaimedSandboxes::Keep).await?;
        }
        taken
    }

    /// Changes how many members a set keeps.
    pub(crate) async fn scale(
        self: Arc<Self>,
        key: ObjectKey,
        replicas: u32,
    ) -> Result<Arc<Object>> {
        let mut edit = self.objects.edit().await;
        let current = || self.objects.get(&key).ok_or_else(|| not_found(&key));
        let existing = current()?;
        let mut wanted = Object::clone(&existing);
        let Body::Set(set) = &mut wanted.body else {
            return Err(Error::invalid(format_args!("{key} is not a set")));
        };
        set.spec.replicas = replicas;
        if !set.spec.template_name.is_empty() {
            set.spec.template = Default::default();
        }
        wanted.normalize().context(|| &key)?;
        edit.put(existing.updated(&wanted)?);
        edit.commit().await?;
        self.objects.sets_changed.notify_one();
        current()
    }

    fn stage(
        &self,
        edit: &mut Edit<'_>,
        sandboxes: &mut SandboxChanges,
        declared: Object,
        source: Source,
    ) -> Result<Action> {
        let key = declared.key();
        let owner = self.sandboxes.named(&key);
        let existing = match owner.as_ref().map(Handle::sandbox) {
            Some(sandbox) => Some(Object::new(
                sandbox.metadata.clone(),
                Body::Sandbox(Box::new(sandbox.spec.clone())),
            )),
            None => edit.get(&key).map(Arc::unwrap_or_clone),
        };
        let (object, action) = match existing {
            None => (new_object(declared, source), Action::Created),
            Some(existing) if existing.metadata.deletion_timestamp.is_some() => {
                let why = format_args!("{key} is being deleted; apply it again once it is gone");
                return Err(Error::precondition(why));
            }
            Some(existing) => match (existing.updated(&declared)?, &existing.metadata.origin) {
                (updated, _) if updated == existing => return Ok(Action::Unchanged),
                (_, Origin::Set(set)) => {
                    let why = format_args!("{key} is a member of set {set}; change that");
                    return Err(Error::precondition(why));
                }
                (updated, _) => (updated, Action::Configured),
            },
        };
        match (object.body, owner) {
            (Body::Sandbox(spec), Some(owner)) => {
                sandboxes.updated.push((owner, object.metadata, *spec));
            }
            (Body::Sandbox(spec), None) => {
                let machine = Machine::new(object.metadata, *spec, Admission::Persistent, now());
                sandboxes.new.push(machine);
            }
            (body, _) => edit.put(Object::new(object.metadata, body)),
        }
        Ok(action)
    }

    pub(crate) async fn apply(
        self: Arc<Self>,
        objects: Vec<(String, Object)>,
        dry_run: bool,
        source: Source,
    ) -> Result<Vec<Applied>> {
        let gate = self.objects.gate.write().await;
        let mut edit = self.objects.edit().await;
        let (mut sandboxes, mut applied, mut seen) =
            (SandboxChanges::default(), Vec::new(), BTreeSet::new());
        for (place, mut object) in objects {
            self.validator.fill_class_of(&mut object);
            object.normalize().context(|| &place)?;
            self.validator.check_applied(&object).context(|| &place)?;
            let key = object.key();
            if !seen.insert(key.clone()) {
                return Err(Error::invalid(format_args!("{place}: {key} is given twice")));
            }
            let action =
                self.stage(&mut edit, &mut sandboxes, object, source).context(|| &place)?;
            applied.push(Applied::new(key, action));
        }
        edit.check_count()?;
        if dry_run {
            return Ok(applied);
        }
        self.admission.check_available()?;
        edit.bind_claims();
        self.supervisor.commit_with_sandboxes(&mut edit, sandboxes.new).await?;
        drop((edit, gate));
        self.objects.wake();
        let new = applied.iter().filter(|each| each.action == Action::Created);
        for claim in new.filter(|each| each.key.kind == Kind::SandboxClaim) {
            self.objects.get(&claim.key).into_iter().for_each(|it| self.claims.spawn_serve(it));
        }
        self.sandboxes.notify_dependents(&applied).await;
        let updates = sandboxes.updated.into_iter().map(|(owner, metadata, spec)| async move {
            let doing = format!("cannot update sandbox {}, which is as it was", metadata.name);
            let (old, new) = (owner.sandbox(), spec.all_containers());
            let restarts = old.spec.all_containers().zip(new).any(|(a, b)| a.image != b.image);
            let _call = if restarts { Some(owner.wake().await?) } else { None };
            let declare = |own: &mut Metadata, own_spec: &mut SandboxSpec| {
                (*own, *own_spec) = (metadata, spec);
                Ok(())
            };
            owner.update(Box::new(declare)).await.context(|| doing)
        });
        join_all(updates).await.into_iter().collect::<Result<()>>().map(|()| applied)
    }
}
