//! The [`Images`] trait.

use std::{path::PathBuf, sync::Arc};

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Digest, Error, ErrorKind, ImageRef, Result,
    adapter::{self, ByteStream, Image, Progress, PullContext, Reservation},
    spec::PullPolicy,
};
use cubelet_service::Images;

use super::Engine;
use crate::spool::{self, SpooledArchive};

#[async_trait]
impl Images for Engine {
    async fn pull_image(
        &self,
        class: &str,
        reference: &ImageRef,
        progress: Progress,
    ) -> Result<Image> {
        let images = self.store_of(class)?;
        let pull = |space| {
            let (mut operator, progress) = (PullContext::default(), progress.clone());
            operator.space = space;
            async move { images.acquire(reference, PullPolicy::Always, None, progress, &operator).await }
        };
        let pulled = self.parts.images.with_reservation("", pull);
        self.node_change("pull", "image", reference).watch(pulled).await
    }

    async fn import_image(
        &self,
        class: &str,
        archive: ByteStream,
        name: Option<&str>,
    ) -> Result<Vec<Image>> {
        let (images, name) = (self.store_of(class)?.clone(), name.map(ImageRef::from));
        let mut change = self.node_change("import", "image", name.as_deref().unwrap_or_default());
        let import = move |path: PathBuf, space| {
            let (images, name) = (images.clone(), name.clone());
            async move { images.import(&path, name.as_ref(), space).await }
        };
        change.watch(self.import_upload(archive, import)).await
    }

    async fn import_rootfs(
        &self,
        class: &str,
        archive: ByteStream,
        name: &ImageRef,
    ) -> Result<Image> {
        let (images, name) = (self.store_of(class)?.clone(), name.clone());
        images.check_reference(&name)?;
        let mut change = self.node_change("import", "image", &name);
        let import = move |path: PathBuf, space| {
            let (images, name) = (images.clone(), name.clone());
            async move { images.import_rootfs(&path, &name, space).await }
        };
        change.watch(self.import_upload(archive, import)).await
    }

    async fn tag_image(&self, class: &str, source: &ImageRef, name: &ImageRef) -> Result<Image> {
        let (images, source, name) = (self.store_of(class)?.clone(), source.clone(), name.clone());
        let mut change = self.node_change("tag", "image", &name);
        change.watch(self.run_to_completion(async move { images.tag(&source, &name).await })).await
    }

    async fn export_image(&self, class: &str, reference: &ImageRef) -> Result<ByteStream> {
        let images = self.store_of(class)?;
        self.node_change("export", "image", reference).watch(images.export(reference)).await
    }

    async fn push_image(&self, class: &str, name: &ImageRef) -> Result<Digest> {
        let images = self.store_of(class)?;
        self.node_change("push", "image", name).watch(images.push(name)).await
    }

    async fn images(&self, class: &str) -> Result<Vec<Image>> {
        self.store_of(class)?.list().await
    }

    async fn remove_image(&self, class: &str, reference: &ImageRef) -> Result<()> {
        let (images, reference) = (self.store_of(class)?.clone(), reference.to_owned());
        let (parts, mut change) =
            (self.parts.clone(), self.node_change("delete", "image", &reference));
        let removed = self.run_to_completion(async move {
            match images.remove(&reference).await {
                Err(error) if error.kind() == ErrorKind::FailedPrecondition => {
                    let (context, quiet) = (PullContext::default(), Arc::new(drop));
                    let image = images
                        .acquire(&reference, PullPolicy::Never, None, quiet, &context)
                        .await?;
                    parts.cleanup.build_cache.remove_steps_on(&image.id).await?;
                    images.remove(&reference).await?;
                }
                removed => removed?,
            }
            parts.images.count_stored().await;
            Ok(())
        });
        change.watch(removed).await
    }

    async fn pin_image(&self, class: &str, reference: &ImageRef, pinned: bool) -> Result<Image> {
        let (images, reference) = (self.store_of(class)?.clone(), reference.to_owned());
        let mut change =
            self.node_change(if pinned { "pin" } else { "unpin" }, "image", &reference);
        let pin = async move { images.set_pinned(&reference, pinned).await };
        change.watch(self.run_to_completion(pin)).await
    }
}

impl Engine {
    /// Receives an archive in a file, and has `import` read that.
    async fn import_upload<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        &self,
        archive: ByteStream,
        import: impl Fn(PathBuf, Arc<dyn Reservation>) -> F + Send + Sync + 'static,
    ) -> Result<T> {
        let (parts, file) = (self.parts.clone(), self.receive("", archive).await?);
        self.run_to_completion(async move {
            let import = |space| import(file.path().to_owned(), space);
            // The caller has never heard of that file.
            let path = file.path().display().to_string();
            parts.images.with_reservation("", import).await.map_err(|error| {
                Error::new(error.kind(), error.message().replace(&path, "the archive"))
            })
        })
        .await
    }

    /// Writes an upload to a file, which counts to a namespace unless that is empty.
    pub(super) async fn receive(
        &self,
        namespace: &str,
        upload: ByteStream,
    ) -> Result<SpooledArchive> {
        let (parts, collect_images) = (&self.parts, || self.parts.images.collect_for_node());
        spool::receive(&parts.stats.root, &parts.storage, namespace, upload, collect_images).await
    }

    pub(super) fn store_of(&self, class: &str) -> Result<&Arc<dyn adapter::StorageDriver>> {
        let default = &self.parts.settings.default_runtime_class;
        Ok(&self.parts.adapters.class(if class.is_empty() { default } else { class })?.images)
    }
}
