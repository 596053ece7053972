//! The [`BuildImages`] trait.

use std::sync::Arc;

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Error, ImageRef, Name, Result, SandboxId,
    adapter::{Image, ImageConfig, PullContext, StorageDriver},
    object::ObjectKey,
};
use cubelet_service::{BuildImages, ImageRequest};

use super::Engine;

#[async_trait]
impl BuildImages for Engine {
    async fn find_image(&self, request: &ImageRequest) -> Result<Image> {
        let ImageRequest { namespace, reference, class, policy, progress, .. } = request;
        let metadata = self.new_metadata("sandbox", Name::default(), namespace);
        metadata.validate()?;
        let (images, mut context) = (self.store_of(class)?, PullContext::default());
        (context.namespace, context.is_tenant) = (metadata.namespace, request.is_tenant);
        context.logins.clone_from(&request.logins);
        if request.is_tenant {
            context.logins.extend(self.parts.objects.registry_logins(&context.namespace));
        }
        let pull = |space| {
            let (mut context, progress) = (context.clone(), progress.clone());
            context.space = space;
            async move { images.acquire(reference, *policy, None, progress, &context).await }
        };
        self.parts.images.with_reservation(&context.namespace, pull).await
    }

    async fn describe_snapshot(&self, key: &ObjectKey) -> Result<Image> {
        let (images, id, container) = self.first_container(key)?;
        self.run_to_completion(async move {
            let image = images.acquire_snapshot(id, &container, id).await?;
            images.release_images(id).await.map(|()| image)
        })
        .await
    }

    async fn snapshot_to_image(
        &self,
        key: &ObjectKey,
        names: &[ImageRef],
        config: &ImageConfig,
    ) -> Result<Image> {
        let (images, id, container) = self.first_container(key)?;
        let (parts, names, config) = (self.parts.clone(), names.to_vec(), config.clone());
        self.run_to_completion(async move {
            let make = |space| images.snapshot_to_image(id, &container, &names, &config, space);
            let image = parts.images.with_reservation("", make).await?;
            // The layers that it shares with the snapshot are now the operator's.
            parts.images.count_stored().await;
            Ok(image)
        })
        .await
    }
}

impl Engine {
    /// A snapshot's store, its ID, and the name of its first container.
    fn first_container(
        &self,
        key: &ObjectKey,
    ) -> Result<(Arc<dyn StorageDriver>, SandboxId, String)> {
        let (object, snapshot) = self.parts.objects.usable_snapshot(key)?;
        let images = self.parts.adapters.class_of_snapshot(&snapshot)?.images.clone();
        let first = snapshot.containers().next().map(|container| container.name.clone());
        let first = first.ok_or_else(|| Error::internal(format_args!("{key} has no container")))?;
        Ok((images, object.metadata.uid, first))
    }
}
