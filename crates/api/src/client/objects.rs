//! Calls of the `Objects` service.

use std::time::Duration;

use cubelet_engine::Applied;
use cubelet_sandbox_core::{
    Result, Selector,
    object::{Kind, ObjectKey},
};

use super::{Client, read, streams::answer};
use crate::{
    ApplyRequest, ApplyResponse, Manifest,
    convert::Wire,
    wire::{self, objects_client::ObjectsClient},
};

impl Client {
    /// Makes the objects of some manifests as they are declared: all of them or, after an error,
    /// none. It answers once that is durable, and does not wait for sandboxes to start.
    pub async fn apply(&self, request: &ApplyRequest) -> Result<ApplyResponse> {
        request.check_size()?;
        let request: wire::ApplyRequest = request.to_wire();
        read(answer(stub!(self, ObjectsClient).apply(request).await)?)
    }

    /// Deletes objects, users before what they use, and returns once they are gone. `grace` is as
    /// for [`Client::destroy`].
    pub async fn delete_objects(
        &self,
        keys: Vec<ObjectKey>,
        grace: Option<Duration>,
        dry_run: bool,
    ) -> Result<Vec<Applied>> {
        let request =
            wire::DeleteObjectsRequest { keys: keys.to_wire(), grace: grace.to_wire(), dry_run };
        read(answer(stub!(self, ObjectsClient).delete_objects(request).await)?.results)
    }

    /// Reads one object. A sandbox comes as a Pod.
    pub async fn object(&self, key: &ObjectKey) -> Result<Manifest> {
        let key: wire::ObjectKey = key.to_wire();
        read(answer(stub!(self, ObjectsClient).get_object(key).await)?)
    }

    /// The objects of a kind other than sandboxes, in one namespace or, if that is empty, in all.
    pub async fn objects(
        &self,
        kind: Kind,
        namespace: &str,
        selector: &Selector,
    ) -> Result<Vec<Manifest>> {
        let mut request = wire::ListObjectsRequest {
            kind: kind.to_wire(),
            namespace: namespace.to_owned(),
            selector: selector.to_wire(),
            page_token: String::new(),
        };
        let mut objects = Vec::new();
        loop {
            let page = answer(stub!(self, ObjectsClient).list_objects(request.clone()).await)?;
            objects.extend(page.objects);
            if page.next_page_token.is_empty() {
                return read(objects);
            }
            request.page_token = page.next_page_token;
        }
    }

    /// Changes how many members a set keeps, and nothing else.
    pub async fn scale(&self, key: &ObjectKey, replicas: u32) -> Result<Manifest> {
        let request = wire::ScaleRequest { key: Some(key.to_wire()), replicas };
        read(answer(stub!(self, ObjectsClient).scale(request).await)?)
    }

    /// See [`cubelet_engine::Engine::wait_for_object`].
    pub async fn wait_for_object(&self, key: &ObjectKey) -> Result<Manifest> {
        let key: wire::ObjectKey = key.to_wire();
        read(answer(stub!(self, ObjectsClient).wait_for_object(key).await)?)
    }
}
