//! Images, apart from any sandbox.

use std::path::Path;

use cubelet_sandbox_core::{
    Error, Result,
    adapter::{Image, Progress},
    spec::PullPolicy,
};
use tracing::Instrument;

use super::Engine;

impl Engine {
    /// Pulls an image, even if the machine has one of that name.
    pub async fn pull_image(&self, reference: &str, progress: Progress) -> Result<Image> {
        self.shared.adapters.images.acquire(reference, PullPolicy::Always, None, progress).await
    }

    /// Imports an OCI layout or a `docker save` archive. `name` replaces the name that is in it.
    pub async fn import_image(&self, source: &Path, name: Option<&str>) -> Result<Vec<Image>> {
        let images = self.shared.adapters.images.clone();
        let (source, name) = (source.to_owned(), name.map(str::to_owned));
        self.to_its_end(async move { images.import(&source, name.as_deref()).await }).await
    }

    /// Every image on the machine.
    pub async fn images(&self) -> Result<Vec<Image>> {
        self.shared.adapters.images.list().await
    }

    /// Removes an image that no sandbox uses.
    pub async fn remove_image(&self, reference: &str) -> Result<()> {
        let (images, reference) = (self.shared.adapters.images.clone(), reference.to_owned());
        self.to_its_end(async move { images.remove(&reference).await }).await
    }

    /// Finishes `work` even if the caller hangs up.
    pub(super) async fn to_its_end<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.shared.tracker.spawn(work.in_current_span()).await.map_err(Error::internal)?
    }
}
