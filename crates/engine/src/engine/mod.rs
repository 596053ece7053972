//! [`Engine`]: the facade, which delegates each call to one of the parts that `parts` wires.

mod artifacts;
mod audit;
mod builds;
mod images;
mod manifests;
mod node;
mod objects;
pub(crate) mod parts;
mod ports;
mod processes;
mod sandboxes;
mod snapshots;
mod volume_files;
mod warm_starts;

use std::{ops::Deref, sync::Arc, time::Duration};

use cubelet_sandbox_core::{
    Error, Metadata, Name, Origin, Result, Source,
    object::{Kind, ObjectKey},
};
use cubelet_service::{FullService, SandboxRef, Service};
use tokio_util::sync::DropGuard;
use tracing::Instrument;

use self::parts::Parts;
use crate::{
    Adapters, Handle, Root, Settings,
    host::{Host, Linux},
    ids,
};

/// How long a start waits for sandboxes to be recovered. The rest is finished in the background.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a shutdown waits for teardowns. The rest is finished by the next engine.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs sandboxes, and owns their whole life. Clones share one engine.
///
/// Sandboxes outlive the engine, and the next one on the same root adopts them. The future of any
/// method can be dropped: what it began is finished without it.
///
/// The engine's calls are those of [`FullService`], to which it dereferences.
#[derive(Clone, derive_more::Debug)]
#[debug("Engine {{ root: {:?}, .. }}", parts.stats.root)]
pub struct Engine {
    parts: Arc<Parts>,
    source: Source,
    _stops_when_dropped: Arc<DropGuard>,
}

impl Service for Engine {}

impl FullService for Engine {
    fn with_source(&self, source: Source) -> Arc<dyn FullService> {
        Arc::new(self.through(source))
    }
}

/// Lets a caller use the service traits without importing them.
impl Deref for Engine {
    type Target = dyn FullService;

    fn deref(&self) -> &Self::Target {
        self
    }
}

impl Engine {
    /// Opens the store, adopts what runs, and finishes what an earlier engine left halfway.
    pub async fn start(root: Root, adapters: Adapters, settings: Settings) -> Result<Self> {
        let started =
            Self::start_on(Arc::new(Linux), root, adapters.clone(), settings, |_| {}).await;
        if started.is_err() {
            // The network is left as it is: without the store, nobody knows who is attached.
            let _ = adapters.shut_down_runtimes().await;
        }
        started
    }

    #[cfg(test)]
    pub(crate) fn internals(&self) -> Arc<parts::Internals> {
        self.parts.internals()
    }

    /// `wired` sees the engine before it has adopted anything.
    pub(crate) async fn start_on(
        host: Arc<dyn Host>,
        root: Root,
        adapters: Adapters,
        settings: Settings,
        wired: fn(&Self),
    ) -> Result<Self> {
        let (parts, start) = Parts::wire(host, root, adapters, settings).await?;
        let _stops_when_dropped = Arc::new(parts.tasks.stop_on_drop());
        let engine = Self { parts, source: Source::Library, _stops_when_dropped };
        wired(&engine);
        start.await?;
        engine.parts.sandboxes.settle(RECOVERY_TIMEOUT).await;
        Ok(engine)
    }

    /// The same engine, with `source` as the label of the metrics of calls through it.
    #[must_use]
    pub fn through(&self, source: Source) -> Self {
        Self { source, ..self.clone() }
    }

    /// Finishes teardowns, closes the store and unlocks the root. Sandboxes keep running. If there
    /// are none, nothing of the engine is left on the machine but its root directory.
    pub async fn shutdown(&self) -> Result<()> {
        let parts = &self.parts;
        parts.sandboxes.settle(SHUTDOWN_TIMEOUT).await;
        parts.tasks.stop();
        parts.close().await;
        let Some(_root) = parts.root.lock().take() else { return Ok(()) };
        let (network, runtime) =
            tokio::join!(parts.adapters.network.shutdown(), parts.adapters.shut_down_runtimes());
        network.and(runtime)
    }

    /// Whether there is no sandbox and no set, and nothing is left to clean up.
    pub fn is_empty(&self) -> bool {
        self.parts.sandboxes.is_empty() && self.parts.objects.of_kind(Kind::Set).is_empty()
    }

    fn owner(&self, target: &SandboxRef) -> Result<Handle> {
        self.parts.sandboxes.find(target)
    }

    /// Finishes `work` even if the caller hangs up.
    async fn run_to_completion<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.parts.tasks.spawn(work.in_current_span()).await.map_err(Error::internal)?
    }

    /// The metadata of a new sandbox, snapshot or claim. An empty name is generated from the ID.
    fn new_metadata(&self, kind: &str, name: Name, namespace: &str) -> Metadata {
        let mut metadata = ids::new_metadata(Origin::Create, self.source);
        let digits = if kind == "sandbox" { 10 } else { 16 };
        let generated = || format!("{kind}-{:.digits$}", metadata.uid.to_string());
        metadata.name = if name.is_empty() { generated().into() } else { name };
        metadata.namespace = ObjectKey::new(Kind::Sandbox, namespace, "").namespace;
        metadata
    }
}
