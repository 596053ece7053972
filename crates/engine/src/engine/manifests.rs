//! Objects in the form of Kubernetes manifests.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use cubelet_manifest::{parse_all, sandbox_to_json, to_json};
use cubelet_sandbox_core::{
    Error, Namespace, Result, Selector,
    adapter::BoxStream,
    object::{Kind, Object, ObjectKey},
};
use cubelet_service::{Applied, ApplyRequest, ApplyResponse, Manifest, Manifests, SandboxRef};
use futures_util::{StreamExt, stream};

use super::{Engine, objects::redacted};
use crate::{
    blocking,
    controllers::{delete::ClaimedSandboxes, readiness::wait_until_ready},
};

pub(super) fn manifest(object: Arc<Object>) -> Manifest {
    Manifest::new(object.key(), to_json(&object))
}

#[async_trait]
impl Manifests for Engine {
    async fn apply(&self, request: ApplyRequest) -> Result<ApplyResponse> {
        let ApplyRequest { dry_run, delete, grace, .. } = request;
        let parsed = blocking(move || parse_all(&request.contents()?, &request.namespace)).await?;
        let mut response = ApplyResponse::default();
        if delete {
            let keys = parsed.objects.iter().map(|(_, object)| object.key()).collect();
            response.results = self.delete(keys, grace, dry_run, ClaimedSandboxes::Delete).await?;
        } else {
            response.results = self.apply_objects(parsed.objects, dry_run).await?;
            response.warnings = parsed.warnings;
        }
        Ok(response)
    }

    async fn delete_objects(
        &self,
        keys: Vec<ObjectKey>,
        grace: Option<Duration>,
        dry_run: bool,
    ) -> Result<Vec<Applied>> {
        self.delete(keys, grace, dry_run, ClaimedSandboxes::Keep).await
    }

    async fn manifest(&self, key: &ObjectKey) -> Result<Manifest> {
        if key.kind != Kind::Sandbox {
            return self.object(key).await.map(manifest);
        }
        let sandbox = self.sandbox(&SandboxRef::new(&*key.namespace, &*key.name))?;
        let key = ObjectKey::new(key.kind, &sandbox.metadata.namespace, &sandbox.metadata.name);
        Ok(Manifest::new(key, sandbox_to_json(&sandbox)))
    }

    async fn manifests(
        &self,
        kind: Kind,
        namespace: &Namespace,
        selector: &Selector,
        after: Option<ObjectKey>,
    ) -> Result<BoxStream<Result<Manifest>>> {
        if kind == Kind::Sandbox {
            return Err(Error::invalid("kind: Sandboxes.List lists sandboxes"));
        }
        let mut objects = self.objects(kind, namespace, selector).await?;
        objects.retain(|object| Some(object.key()) > after);
        Ok(Box::pin(stream::iter(objects).map(manifest).map(Ok)))
    }

    async fn scale(&self, key: &ObjectKey, replicas: u32) -> Result<Manifest> {
        let mut change = self.object_change("scale", key);
        change.edit(|entry| entry.message = format!("to {replicas}"));
        let scale = self.parts.applier.clone().scale(key.clone(), replicas);
        change.watch(self.run_to_completion(scale)).await.map(manifest)
    }

    async fn wait_for_object(&self, key: &ObjectKey) -> Result<Manifest> {
        let object = self.object(key).await?;
        let ready = wait_until_ready(&self.parts.objects, &self.parts.sandboxes, &object).await?;
        Ok(manifest(redacted(ready)))
    }
}

impl Engine {
    pub(crate) async fn delete(
        &self,
        keys: Vec<ObjectKey>,
        grace: Option<Duration>,
        dry_run: bool,
        claimed: ClaimedSandboxes,
    ) -> Result<Vec<Applied>> {
        let delete = self.parts.deleter.clone().delete(keys.clone(), grace, dry_run, claimed);
        self.apply_and_record(("delete", keys), dry_run, delete).await
    }
}
