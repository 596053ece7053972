//! The sandbox of one step, which never outlives it.

use std::{sync::Arc, time::Duration};

use cubelet_sandbox_core::{
    Error, ImageRef, Name, Result,
    adapter::{FileCall, FileOperation, FileReply},
    spec::{Container, NetworkMode, PullPolicy, SandboxSpec},
};
use cubelet_service::{BUILD_STEP, Caller, CreateRequest, FullService, SandboxRef};

use crate::context::BuildContext;

pub(crate) const ROOT: &str = "0";

/// The files that a sandbox can start from: an image, or a snapshot on one.
#[derive(Clone, Debug)]
pub(crate) struct RootFiles {
    /// A snapshot has files for a container of this name and image.
    pub(crate) container: String,
    pub(crate) image: ImageRef,
    /// Empty for the image alone.
    pub(crate) snapshot: Name,
    pub(crate) runtime_class: String,
}

impl RootFiles {
    /// The files of the first container of a snapshot, whose source had this spec.
    pub(crate) fn of_snapshot(name: &Name, source: &SandboxSpec) -> Self {
        let Container { name: container, image, .. } =
            source.containers.first().cloned().unwrap_or_default();
        let runtime_class = source.runtime_class_name.clone();
        Self { container, image, snapshot: name.clone(), runtime_class }
    }

    /// A sandbox on these files that only waits, with the build's limits and network.
    pub(crate) fn spec(&self, context: &BuildContext) -> SandboxSpec {
        let mut container = Container::default();
        (container.name, container.image) = (self.container.clone(), self.image.clone());
        // The build has found the image with its tenant's rights, and names it by its ID.
        container.image_pull_policy = PullPolicy::Never;
        // The image's own user may not exist yet, nor its directory.
        (container.user, container.working_dir) = (ROOT.to_owned(), "/".to_owned());
        (container.stay_up, container.resources) = (true, context.options.resources.clone());
        let mut spec = SandboxSpec::new(container);
        spec.snapshot_name.clone_from(&self.snapshot);
        spec.runtime_class_name.clone_from(&self.runtime_class);
        spec.network = context.options.network.clone();
        spec
    }

    /// Like [`Self::spec`], for a sandbox that ends with its step, and needs no flushes.
    pub(crate) fn step_spec(&self, context: &BuildContext, has_network: bool) -> SandboxSpec {
        let mut spec = self.spec(context);
        spec.auto_remove = true;
        if !has_network {
            spec.network = Default::default();
            spec.network.mode = NetworkMode::None;
        }
        spec
    }
}

/// A name that starts with `prefix`, and that nothing else has.
pub(crate) fn unique_name(prefix: &str) -> Result<Name> {
    Ok(format!("{prefix}-{:016x}", getrandom::u64().map_err(Error::internal)?).into())
}

/// Runs `work` to its end even if the caller is cancelled. Its result is then dropped.
pub(crate) async fn uncancellable<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(Caller::inherit(work)).await.map_err(Error::internal)?
}

/// Spawns a clean-up from a `drop`. With no runtime left, the next engine cleans up.
pub(crate) fn clean_up_later(work: impl Future<Output = ()> + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(Caller::inherit(work));
    }
}

/// A running sandbox that is destroyed when this is dropped.
pub(crate) struct StepSandbox {
    service: Arc<dyn FullService>,
    pub(crate) target: SandboxRef,
    is_destroyed: bool,
}

impl StepSandbox {
    pub(crate) async fn create(context: &BuildContext, spec: SandboxSpec) -> Result<Self> {
        let target = SandboxRef::new(&context.options.namespace, unique_name("build")?);
        let mut request = CreateRequest::new(spec);
        request.metadata.namespace.clone_from(&target.namespace);
        request.metadata.name.clone_from(&target.name);
        request.metadata.annotations.insert(BUILD_STEP.to_owned(), "true".to_owned());
        let service = context.service.clone();
        uncancellable(async move {
            service.create(request).await?;
            Ok(Self { service, target, is_destroyed: false })
        })
        .await
    }

    /// Starts a file operation as `user`.
    pub(crate) async fn files(
        &self,
        user: &str,
        operation: &FileOperation,
    ) -> Result<Box<dyn FileCall>> {
        self.service.files(&self.target, "", user, operation).await
    }

    /// Carries out a file operation that takes no content, and returns its first reply.
    pub(crate) async fn call(
        &self,
        user: &str,
        operation: FileOperation,
    ) -> Result<Option<FileReply>> {
        let mut call = self.files(user, &operation).await?;
        let first = call.next().await?;
        while call.next().await?.is_some() {}
        Ok(first)
    }

    /// Returns once the sandbox no longer counts to its namespace's limits.
    pub(crate) async fn destroy(mut self) {
        destroy(&*self.service, &self.target).await;
        self.is_destroyed = true;
    }
}

impl Drop for StepSandbox {
    fn drop(&mut self) {
        if !self.is_destroyed {
            let (service, target) = (self.service.clone(), self.target.clone());
            clean_up_later(async move { destroy(&*service, &target).await });
        }
    }
}

async fn destroy(service: &dyn FullService, target: &SandboxRef) {
    if let Err(error) = service.destroy(target, Some(Duration::ZERO)).await {
        tracing::debug!(%error, sandbox = %target.name, "a build's sandbox stays until a restart");
    }
}
