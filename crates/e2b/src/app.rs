//! The state that every part of the server shares.

use std::{sync::Arc, time::Duration};

use axum::extract::Request;
use cubelet_build::Builder;
use cubelet_sandbox_core::{Error, SandboxId};
use cubelet_service::{Caller, FullService};
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    activity::Activity,
    admission::{Budgets, RequestKind},
    connections::Exchange,
    dialer::Dialer,
    error::{ApiError, ApiResult},
    key_auth::KeyAuth,
    live_builds::LiveBuilds,
    locks::Locks,
    quota::Quota,
    sandbox_table::{SandboxEntry, SandboxTable},
    settings::Settings,
    sizes::Sizes,
    snapshots::ReservedSnapshots,
    spool::Spool,
    template_store::TemplateStore,
    tokens::TokenSigner,
    upload_store::UploadStore,
    volumes::VolumeRequests,
};

pub(crate) const DEFAULT_TIMEOUT_SECONDS: u64 = 300;

pub(crate) struct App {
    pub(crate) service: Arc<dyn FullService>,
    pub(crate) settings: Settings,
    pub(crate) domain: String,
    pub(crate) sizes: Sizes,
    pub(crate) keys: KeyAuth,
    pub(crate) signer: TokenSigner,
    pub(crate) budgets: Budgets,
    pub(crate) spool: Spool,
    pub(crate) activity: Activity,
    pub(crate) sandboxes: SandboxTable,
    pub(crate) volume_requests: VolumeRequests,
    pub(crate) quota: Quota,
    pub(crate) reserved_snapshots: ReservedSnapshots,
    pub(crate) templates: TemplateStore,
    pub(crate) uploads: UploadStore,
    pub(crate) builder: Builder,
    pub(crate) live_builds: LiveBuilds,
    pub(crate) dialer: Dialer,
    pub(crate) locks: Locks<String>,
    pub(crate) tasks: TaskTracker,
    /// Cancelled when the server shuts down.
    pub(crate) closing: CancellationToken,
}

impl App {
    /// A sandbox's current entry, or a 404.
    pub(crate) async fn entry(&self, id: SandboxId) -> ApiResult<Arc<SandboxEntry>> {
        self.sandboxes.get(id).await?.ok_or_else(|| ApiError::no_such_sandbox(id))
    }

    /// Waits until no other request is changing a sandbox, and returns its entry as it then is.
    pub(crate) async fn lock_sandbox(
        &self,
        id: SandboxId,
    ) -> ApiResult<(OwnedMutexGuard<()>, Arc<SandboxEntry>)> {
        let guard = self.locks.lock(id.to_string()).await;
        Ok((guard, self.entry(id).await?))
    }

    /// Admits a request to a sandbox. Hold the permit until the response has been sent.
    pub(crate) fn admit_stream(
        &self,
        kind: RequestKind,
        entry: &SandboxEntry,
        request: &Request,
        exchange: &Exchange,
    ) -> ApiResult<OwnedSemaphorePermit> {
        let permit = entry.open_stream(kind)?;
        self.budgets.admit(kind, &entry.account(), request, exchange).map(|()| permit)
    }

    /// Checks the timeout that a caller gave, or returns the default.
    pub(crate) fn timeout(&self, seconds: Option<u64>) -> ApiResult<Duration> {
        let max = self.settings.max_timeout_seconds;
        match seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS.min(max)) {
            seconds if seconds <= max => Ok(Duration::from_secs(seconds)),
            seconds => Err(ApiError::invalid(format_args!(
                "timeout: {seconds} seconds is above the limit of {max}"
            ))),
        }
    }

    /// Runs `work` in a task of its own, so that it finishes even if the caller hangs up.
    pub(crate) async fn detach<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> ApiResult<T> {
        Ok(self.tasks.spawn(Caller::inherit(work)).await.map_err(Error::internal)?)
    }

    /// Runs `work` in the background until it ends or the server shuts down.
    pub(crate) fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        self.tasks.spawn(self.closing.clone().run_until_cancelled_owned(Caller::inherit(work)));
    }
}
