//! Saves the memory of templates that start warm ahead of their first create, at the size that a
//! create gets by default.

use std::{collections::HashMap, sync::Arc};

use cubelet_sandbox_core::{
    Namespace, Selector,
    object::{Body, Kind},
};
use cubelet_service::CreateRequest;
use futures_util::StreamExt;

use crate::{app::App, error::ApiResult};

impl App {
    /// Returns whether sandboxes of this request start warm.
    pub(crate) async fn warm_up(&self, mut request: CreateRequest) -> ApiResult<bool> {
        self.sizes.apply(&mut request.spec, None, None)?;
        Ok(self.service.warm_up(&request).await?)
    }

    /// Warms up each version of a SandboxTemplate once. A failure is an event of the template.
    pub(crate) async fn warm_up_declared(self: Arc<Self>) {
        let (mut changes, mut seen) = (self.service.watch_objects(), HashMap::new());
        let (everywhere, all) = (Namespace::default(), Selector::default());
        while changes.next().await.is_some() {
            let templates = self.service.objects(Kind::Template, &everywhere, &all).await;
            let mut before = std::mem::take(&mut seen);
            for object in templates.unwrap_or_default() {
                if matches!(&object.body, Body::Template(own) if own.spec.warm_start)
                    && let Ok(request) = self.service.request_from(&object.key()).await
                {
                    seen.insert(object.metadata.uid, request.spec.clone());
                    if before.remove(&object.metadata.uid).as_ref() != Some(&request.spec) {
                        let _ = self.warm_up(request).await;
                    }
                }
            }
        }
    }
}
