//! The [`Network`] that the engine sees.

use std::{path::Path, pin::pin, sync::Arc, time::Duration};

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Context, Error, ErrorKind, InstanceId, Result, SandboxId,
    adapter::{
        Attachment, HostResource, Interceptor, Network, NetworkNamespace, NetworkRequest, Traffic,
    },
};
use tokio::{
    sync::{Mutex, Notify},
    time::{Instant, timeout_at},
};

use crate::{
    Settings,
    instance::{AttachOutcome, Instance},
    lease::Phase,
    policy::check_request,
};

const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(60);

/// Gives each sandbox a routed veth link, with NAT, port maps, egress rules and DNS.
///
/// Attached sandboxes keep their network when this is dropped, as they do when its process dies.
pub struct RoutedNetwork {
    pub(crate) instance: Arc<Instance>,
    /// Teardowns that queue up here are all done by the first of them.
    teardown_lock: Arc<Mutex<()>>,
    address_freed: Notify,
}

impl RoutedNetwork {
    /// Checks the settings. `dir` is this network's own directory, and is made if need be.
    ///
    /// The host is not touched before the first sandbox is attached, so this works on a machine
    /// that cannot give sandboxes a network.
    pub async fn open(dir: &Path, instance: InstanceId, settings: Settings) -> Result<Self> {
        settings.validate()?;
        tokio::fs::create_dir_all(dir)
            .await
            .context(|| format!("cannot make {}", dir.display()))?;
        Ok(Self {
            instance: Arc::new(Instance::new(dir.to_owned(), instance, settings)),
            teardown_lock: Arc::default(),
            address_freed: Notify::new(),
        })
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Arc<Instance>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (instance, span) = (self.instance.clone(), tracing::Span::current());
        let done = tokio::task::spawn_blocking(move || span.in_scope(|| work(&instance))).await;
        done.map_err(|error| Error::internal(error).context("cannot change the network"))?
    }

    async fn tear_down_marked(&self) -> Result<()> {
        let guard = self.teardown_lock.clone().lock_owned().await;
        let removed = self.blocking(move |instance| {
            let _guard = guard;
            instance.tear_down_marked()
        });
        removed.await.inspect(|()| self.address_freed.notify_waiters())
    }
}

#[async_trait]
impl Network for RoutedNetwork {
    fn intercept(&self, interceptor: Arc<dyn Interceptor>) -> Result<()> {
        let set = self.instance.interceptor.set(interceptor);
        set.map_err(|_| Error::precondition("the network has an interceptor already"))
    }

    async fn restore(&self, attached: &[(SandboxId, NetworkRequest, Attachment)]) -> Result<()> {
        let attached = attached.to_vec();
        self.blocking(move |instance| instance.restore(&attached)).await
    }

    async fn attach(
        &self,
        sandbox: SandboxId,
        namespace: &NetworkNamespace,
        request: &NetworkRequest,
    ) -> Result<Attachment> {
        check_request(request)?;
        let deadline = Instant::now() + TEARDOWN_TIMEOUT;
        loop {
            let freed = pin!(self.address_freed.notified());
            let (namespace, request) = (namespace.clone(), request.clone());
            let attached = self.blocking(move |it| it.attach(sandbox, &namespace, &request));
            match attached.await {
                Ok(AttachOutcome::Attached(attachment)) => return Ok(attachment),
                Ok(AttachOutcome::NeedsTeardown) => self.tear_down(sandbox).await?,
                Ok(AttachOutcome::NeedsFlowCleanup) => {
                    self.blocking(|it| it.delete_stale_flows()).await?
                }
                Ok(AttachOutcome::MustWait) => timeout_at(deadline, freed).await.map_err(|_| {
                    Error::new(
                        ErrorKind::ResourceExhausted,
                        "the subnet is full, and removed sandboxes still hold their addresses: \
                         try again, or set a larger network.subnet",
                    )
                })?,
                Err(error) => {
                    if let Err(error) = self.tear_down_marked().await {
                        tracing::warn!(%sandbox, %error, "cannot undo a failed attach");
                    }
                    return Err(error);
                }
            }
        }
    }

    async fn detach(&self, sandbox: SandboxId) -> Result<()> {
        self.blocking(move |instance| instance.detach(sandbox, Phase::Detached)).await
    }

    async fn tear_down(&self, sandbox: SandboxId) -> Result<()> {
        self.blocking(move |instance| instance.detach(sandbox, Phase::TearingDown)).await?;
        self.tear_down_marked().await
    }

    async fn set_rules(&self, sandbox: SandboxId, request: &NetworkRequest) -> Result<()> {
        check_request(request)?;
        let request = request.clone();
        self.blocking(move |instance| instance.set_rules(sandbox, &request)).await
    }

    async fn traffic(&self, sandbox: SandboxId) -> Result<Traffic> {
        self.blocking(move |instance| instance.traffic(sandbox)).await
    }

    async fn host_resources(&self) -> Result<Vec<HostResource>> {
        self.blocking(|instance| instance.host_resources()).await
    }

    async fn remove_orphan(&self, resource: &HostResource) -> Result<()> {
        let resource = resource.clone();
        self.blocking(move |instance| instance.discard(&resource)).await
    }

    async fn shutdown(&self) -> Result<()> {
        let _guard = self.teardown_lock.lock().await;
        self.blocking(|instance| instance.shut_down()).await
    }
}

impl Drop for RoutedNetwork {
    fn drop(&mut self) {
        self.instance.stop();
    }
}
