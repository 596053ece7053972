//! The [`Objects`] trait.

use std::{sync::Arc, time::Instant};

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Error, Metadata, Namespace, Result, Selector,
    adapter::BoxStream,
    launch::DataKind,
    object::{Body, Kind, Object, ObjectKey, PodTemplate},
};
use cubelet_service::{Applied, CreateRequest, Objects};

use super::Engine;
use crate::{Operation, objects::not_found};

/// Empties a Secret's values, which leave the engine only into a sandbox.
pub(super) fn redacted(object: Arc<Object>) -> Arc<Object> {
    match &object.body {
        Body::Secret(values) => {
            Arc::new(Object::new(object.metadata.clone(), Body::Secret(values.redacted())))
        }
        _ => object,
    }
}

#[async_trait]
impl Objects for Engine {
    async fn apply_objects(
        &self,
        objects: Vec<(String, Object)>,
        dry_run: bool,
    ) -> Result<Vec<Applied>> {
        let keys = objects.iter().map(|(_, object)| object.key()).collect();
        let apply = self.parts.applier.clone().apply(objects, dry_run, self.source);
        self.apply_and_record(("apply", keys), dry_run, apply).await
    }

    async fn object(&self, key: &ObjectKey) -> Result<Arc<Object>> {
        self.parts.objects.get(key).map(redacted).ok_or_else(|| not_found(key))
    }

    async fn objects(
        &self,
        kind: Kind,
        namespace: &Namespace,
        selector: &Selector,
    ) -> Result<Vec<Arc<Object>>> {
        let matches = |object: &Arc<Object>| {
            let Metadata { namespace: own, labels, .. } = &object.metadata;
            (namespace.is_empty() || own.is_empty() || own == namespace) && selector.matches(labels)
        };
        Ok(self.parts.objects.of_kind(kind).into_iter().filter(matches).map(redacted).collect())
    }

    async fn sign_with_secret(
        &self,
        secret: &ObjectKey,
        entry: &str,
        message: &[u8],
    ) -> Result<Vec<u8>> {
        let data = self.parts.objects.data(DataKind::Secret, &secret.namespace, &secret.name);
        let data = data.ok_or_else(|| not_found(secret))?;
        let missing = || Error::precondition(format_args!("{secret} has no key {entry}"));
        let signed = [data.get(entry).ok_or_else(missing)?, message].concat();
        Ok(ring::digest::digest(&ring::digest::SHA256, &signed).as_ref().to_vec())
    }

    fn watch_objects(&self) -> BoxStream<()> {
        self.parts.objects.changes()
    }

    async fn request_from(&self, key: &ObjectKey) -> Result<CreateRequest> {
        let found = match key.kind {
            Kind::Template => self.parts.objects.resolve_template(key),
            Kind::Snapshot => (self.parts.objects.usable_snapshot(key))
                .map(|(object, snapshot)| snapshot.clone_template(&object.metadata))
                .inspect_err(|_| {
                    self.count(Operation::Clone, &key.namespace, Instant::now(), false)
                }),
            _ => Err(Error::invalid(format_args!("{key} is neither a snapshot nor a template"))),
        };
        let PodTemplate { labels, annotations, spec, .. } = found?;
        let mut request = CreateRequest::new(spec);
        request.metadata.namespace.clone_from(&key.namespace);
        (request.metadata.labels, request.metadata.annotations) = (labels, annotations);
        let object = self.parts.objects.get(key);
        if object.is_some_and(|it| matches!(&it.body, Body::Template(own) if own.spec.warm_start)) {
            request.start_warm(key.clone());
        }
        Ok(request)
    }

    async fn warm_up(&self, request: &CreateRequest) -> Result<bool> {
        let Some(recipe) = self.parts.warm_starts.recipe(request).await else { return Ok(false) };
        self.warm_snapshot(recipe).await.map(|_| true)
    }
}
