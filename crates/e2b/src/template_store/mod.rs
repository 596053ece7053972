//! Stores built templates through the service: a ConfigMap for each template, and a snapshot for
//! each build that is ready.

mod defaults;
mod record;
mod reference;
mod startup;

use std::{collections::HashMap, sync::Arc};

use cubelet_sandbox_core::{
    Error, ErrorKind, Metadata, Namespace, Result, Selector, Source,
    object::{Body, KeyValues, Kind, Object, ObjectKey},
};
use cubelet_service::{CreateRequest, FullService, SnapshotRequest};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

pub(crate) use self::{
    defaults::{DEFAULT_USER, Defaults},
    record::{Build, MAX_UNTAGGED_BUILDS, Reason, Spawns, Status, Template},
    reference::{Reference, parse_tags},
    startup::{Commands, OBSERVE, READY_SECONDS, Startup},
};
use crate::{clock::now, crypto::sha256, locks::Locks};

/// The label of a template's ConfigMap and of its snapshots. Its value is the template's ID.
pub(crate) const TEMPLATE_LABEL: &str = "cubelet.dev/e2b-template";
/// The annotation of a build's snapshot that has its [`Defaults`].
const DEFAULTS: &str = "cubelet.dev/e2b-defaults";
const RECORD_KEY: &str = "template.json";
/// How many of a template's newest builds keep the end of their log.
const STORED_LOGS: usize = 3;

pub(crate) struct TemplateStore {
    service: Arc<dyn FullService>,
    selector: Selector,
    locks: Locks<Namespace>,
    /// The creates that are not in a record yet, by template ID. A create waits for no commit.
    spawns: Mutex<HashMap<String, Spawns>>,
}

/// The ID of the template that has, or would have, this name.
pub(crate) fn template_id(namespace: &str, name: &str) -> String {
    sha256(format!("{namespace}/{name}").as_bytes())[..20].to_owned()
}

/// The SDKs and Harbor look for the words of this error and of [`no_such_tag`].
pub(crate) fn not_found(name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format_args!("template '{name:.200}' not found"))
}

pub(crate) fn no_such_tag(template: &Template, tag: &str) -> Error {
    let message = format_args!("tag '{tag}' does not exist for template '{}'", template.name);
    Error::new(ErrorKind::NotFound, message)
}

fn key(namespace: &Namespace, id: &str) -> ObjectKey {
    ObjectKey::new(Kind::ConfigMap, namespace, format!("e2b-template-{id}"))
}

fn log_key(build: &str) -> String {
    format!("log-{build}.json")
}

/// A cluster's users write its ConfigMaps, so those are no records.
fn values(object: &Object) -> Option<&KeyValues> {
    match &object.body {
        Body::ConfigMap(values) if object.metadata.source != Source::K8s => Some(values),
        _ => None,
    }
}

/// A damaged record is an error, so that nothing takes its builds for orphans, or overwrites it.
fn read(object: &Object) -> Result<Option<Template>> {
    let Some(values) = values(object) else { return Ok(None) };
    let record = values.data.get(RECORD_KEY).map_or(&[][..], Vec::as_slice);
    let damaged = |why| Error::internal(format_args!("{} is damaged: {why}", object.key()));
    serde_json::from_slice(record).map(Some).map_err(damaged)
}

impl TemplateStore {
    pub(crate) fn new(service: Arc<dyn FullService>) -> Result<Self> {
        let (locks, spawns) = Default::default();
        Ok(Self { service, selector: TEMPLATE_LABEL.parse()?, locks, spawns })
    }

    /// Hold this from reading a template of the namespace until it is saved or deleted.
    pub(crate) async fn lock(&self, namespace: &Namespace) -> OwnedMutexGuard<()> {
        self.locks.lock(namespace.clone()).await
    }

    async fn object(&self, namespace: &Namespace, id: &str) -> Result<Option<Arc<Object>>> {
        match self.service.object(&key(namespace, id)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    /// The template with this ID or name.
    pub(crate) async fn find(&self, namespace: &Namespace, name: &str) -> Result<Option<Template>> {
        let object = match self.object(namespace, name).await? {
            None => self.object(namespace, &template_id(namespace, name)).await?,
            found => found,
        };
        object.as_deref().map_or(Ok(None), read)
    }

    /// The template that a caller's reference names, and the reference's tag.
    pub(crate) async fn look_up(
        &self,
        namespace: &Namespace,
        reference: &str,
    ) -> Result<Option<(Template, Option<String>)>> {
        let Ok(Reference { name, tag }) = Reference::parse(namespace, reference) else {
            return Ok(None);
        };
        Ok(self.find(namespace, &name).await?.map(|template| (template, tag)))
    }

    /// The templates of one namespace or, if that is empty, of all. Damaged ones are left out.
    pub(crate) async fn list(&self, namespace: &Namespace) -> Result<Vec<(Metadata, Template)>> {
        let all = self.service.objects(Kind::ConfigMap, namespace, &self.selector).await?;
        Ok(all.iter().filter_map(|it| Some((it.metadata.clone(), read(it).ok()??))).collect())
    }

    /// Stores a template durably, perhaps with the log of one of its builds.
    pub(crate) async fn save(
        &self,
        namespace: &Namespace,
        template: &Template,
        log: Option<(&str, Vec<u8>)>,
    ) -> Result<()> {
        let before = self.object(namespace, &template.id).await?;
        let mut own = before.as_deref().and_then(values).cloned().unwrap_or_default();
        let data = Arc::make_mut(&mut own.data);
        data.extend(log.map(|(build, log)| (log_key(build), log)));
        let newest = template.builds.iter().rev().take(STORED_LOGS);
        let kept: Vec<_> = newest.map(|build| log_key(&build.id)).collect();
        data.retain(|key, _| kept.contains(key));
        data.insert(RECORD_KEY.to_owned(), serde_json::to_vec(template).map_err(Error::internal)?);

        let mut metadata = Metadata::default();
        ObjectKey { namespace: metadata.namespace, name: metadata.name, .. } =
            key(namespace, &template.id);
        metadata.labels.insert(TEMPLATE_LABEL.to_owned(), template.id.clone());
        let object = Object::new(metadata, Body::ConfigMap(own));
        let origin = format!("template {}", template.name);
        self.service.apply_objects(vec![(origin, object)], false).await.map(drop)
    }

    /// Deletes a template's record. Its snapshots are the caller's to expire.
    pub(crate) async fn delete(&self, namespace: &Namespace, id: &str) -> Result<()> {
        self.service.delete_objects(vec![key(namespace, id)], None, false).await?;
        self.take_spawns(id);
        Ok(())
    }

    /// The log that was saved with a build.
    pub(crate) async fn log(
        &self,
        namespace: &Namespace,
        id: &str,
        build: &str,
    ) -> Result<Vec<u8>> {
        let object = self.object(namespace, id).await?;
        let log = object.as_deref().and_then(values).and_then(|it| it.data.get(&log_key(build)));
        Ok(log.cloned().unwrap_or_default())
    }

    /// The snapshots of builds, in one namespace or, if that is empty, in all.
    pub(crate) async fn snapshots(&self, namespace: &Namespace) -> Result<Vec<Arc<Object>>> {
        self.service.objects(Kind::Snapshot, namespace, &self.selector).await
    }

    /// The request for a sandbox of a ready build, and the defaults that it has.
    pub(crate) async fn request_from(
        &self,
        namespace: &Namespace,
        build: &Build,
    ) -> Result<(CreateRequest, Defaults)> {
        let key = ObjectKey::new(Kind::Snapshot, namespace, build.snapshot());
        let object = self.service.object(&key).await?;
        let json = object.metadata.annotations.get(DEFAULTS).map_or("", String::as_str);
        let unreadable = |error| Error::internal(format_args!("{key}: {DEFAULTS}: {error}"));
        let defaults: Defaults = serde_json::from_str(json).map_err(unreadable)?;
        let mut request = self.service.request_from(&key).await?;
        defaults.apply(&mut request.spec);
        // Without a probe, a create waits for nothing.
        let container = &request.spec.containers[0];
        if container.startup_probe.is_some() && !container.command.is_empty() {
            request.start_warm(key);
        }
        Ok((request, defaults))
    }

    pub(crate) fn count_spawn(&self, id: &str) {
        let mut all = self.spawns.lock();
        let own = all.entry(id.to_owned()).or_default();
        *own = own.plus(Spawns { count: 1, last: Some(now()) });
    }

    /// A template's creates, with those that are not in its record yet.
    pub(crate) fn spawns(&self, template: &Template) -> Spawns {
        template.spawns.plus(self.spawns.lock().get(&template.id).copied().unwrap_or_default())
    }

    /// Takes the creates that are not in a template's record, for the caller to add.
    pub(crate) fn take_spawns(&self, id: &str) -> Spawns {
        self.spawns.lock().remove(id).unwrap_or_default()
    }
}

/// Asks for the snapshot of a build.
pub(crate) fn snapshot_request(id: &str, build: &Build, defaults: &Defaults) -> SnapshotRequest {
    let mut request = SnapshotRequest::default();
    request.name = build.snapshot();
    request.labels.insert(TEMPLATE_LABEL.to_owned(), id.to_owned());
    let json = serde_json::to_string(defaults).expect("the defaults are plain data");
    request.annotations.insert(DEFAULTS.to_owned(), json);
    request
}
