//! A cluster's pods on the network of its CNI plugins.

mod config;
mod guard;
mod namespace;
mod plugin;
mod record;

use std::{
    collections::HashSet,
    fs, io,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Context, Error, Result, SandboxId,
    adapter::{
        Attachment, ClusterPod, HostResource, HostResourceKind, Interceptor, Network,
        NetworkNamespace, NetworkRequest, Traffic,
    },
};
use cubelet_tree::{Durability, write_atomic};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

pub use self::config::CniSettings;
use self::{config::Chain, plugin::Call, record::Record};
use crate::{RoutedNetwork, bandwidth::Bandwidth, connections::ConnectionLimiter, raw_sockets};

const CONCURRENT_CHAINS: usize = 16;
const RESTORE_TIMEOUT: Duration = Duration::from_secs(3);

/// Attaches a cluster's pods with CNI plugins, and leaves every other sandbox to the routed network.
pub struct ClusterNetwork {
    routed: RoutedNetwork,
    dir: PathBuf,
    settings: CniSettings,
    /// The sandboxes that have a record.
    pods: Mutex<HashSet<SandboxId>>,
    plugin_permits: Semaphore,
}

impl ClusterNetwork {
    /// `dir` is this network's own directory, and is made for the first pod.
    pub fn open(dir: &Path, routed: RoutedNetwork) -> Result<Self> {
        let pods = (cubelet_tree::list_dir(dir)?.into_iter())
            .filter_map(|(_, path)| path.file_prefix()?.to_str()?.parse().ok());
        Ok(Self {
            settings: routed.instance.settings.cni.clone(),
            routed,
            dir: dir.to_owned(),
            pods: Mutex::new(pods.collect()),
            plugin_permits: Semaphore::new(CONCURRENT_CHAINS),
        })
    }

    fn is_pod(&self, sandbox: SandboxId) -> bool {
        self.pods.lock().contains(&sandbox)
    }

    fn file(&self, sandbox: SandboxId, extension: &str) -> PathBuf {
        self.dir.join(format!("{sandbox}.{extension}"))
    }

    async fn save(&self, sandbox: SandboxId, record: &Record) -> Result<()> {
        let (dir, path) = (self.dir.clone(), self.file(sandbox, "json"));
        let text = serde_json::to_vec(record).map_err(Error::internal)?;
        blocking(move || {
            fs::create_dir_all(&dir).context(|| format!("cannot make {}", dir.display()))?;
            write_atomic(&path, &text, 0o644, Durability::Crash)
        })
        .await
    }

    async fn load(&self, sandbox: SandboxId) -> Result<Option<Record>> {
        let path = self.file(sandbox, "json");
        match tokio::fs::read(&path).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            text => {
                let text = text.context(|| format!("cannot read {}", path.display()))?;
                let record = serde_json::from_slice(&text).inspect_err(|error| {
                    tracing::warn!(%sandbox, %error, "a pod's CNI record is damaged; no plugin is called");
                });
                Ok(record.ok())
            }
        }
    }

    async fn chain(&self, pod: &ClusterPod) -> Result<Chain> {
        let (settings, ranges) = (self.settings.clone(), pod.ranges.clone());
        self.settings.negotiate(blocking(move || settings.read_chain(&ranges)).await?).await
    }

    fn connections(&self) -> Arc<ConnectionLimiter> {
        self.routed.instance.connections.clone()
    }

    /// Writes the rules in a pod's namespace.
    async fn guard(
        &self,
        sandbox: SandboxId,
        record: &Record,
        has_raw_sockets: bool,
    ) -> Result<()> {
        let (settings, pin) = (self.settings.clone(), self.file(sandbox, "netns"));
        let (addresses, name_servers) = (record.addresses(), record.pod.resolver.servers.clone());
        blocking(move || {
            let install = || {
                guard::install(&settings, &addresses, &name_servers)?;
                if has_raw_sockets { raw_sockets::guard(plugin::INTERFACE) } else { Ok(()) }
            };
            namespace::enter(&pin, install).context(
                || "cannot write the pod's rules, which takes nftables with its inet and netdev families",
            )
        })
        .await
    }

    /// Gives a running pod the rules of the current settings, and returns its addresses.
    async fn adopt(
        &self,
        sandbox: SandboxId,
        request: &NetworkRequest,
    ) -> Option<(SandboxId, Vec<IpAddr>)> {
        let record = self.load(sandbox).await.ok().flatten();
        let record = record.filter(|_| namespace::is_pinned(&self.file(sandbox, "netns")))?;
        if let Err(error) = self.guard(sandbox, &record, request.has_raw_sockets).await {
            tracing::warn!(%sandbox, %error, "a running pod keeps the rules that it had");
        }
        Some((sandbox, record.addresses()))
    }

    async fn add(
        &self,
        sandbox: SandboxId,
        namespace: &NetworkNamespace,
        pod: &ClusterPod,
        request: &NetworkRequest,
    ) -> Result<IpAddr> {
        let chain = self.chain(pod).await?;
        let bandwidth = Bandwidth::new(request, &self.routed.instance.settings);
        let ports = request.ports.clone();
        let mut record = Record { chain, pod: pod.clone(), ports, bandwidth, result: None };
        self.pods.lock().insert(sandbox);
        self.save(sandbox, &record).await?;
        let (pin, namespace) = (self.file(sandbox, "netns"), namespace.clone());
        let path = pin.clone();
        blocking(move || namespace::pin(&namespace, &path)).await?;

        let _permit = self.plugin_permits.acquire().await.map_err(Error::internal)?;
        for plugin in &record.chain.plugins {
            let call = Call { settings: &self.settings, sandbox, namespace: &pin, record: &record };
            record.result = Some(call.run(plugin::TIMEOUT, "ADD", plugin).await?);
        }
        self.save(sandbox, &record).await?;
        let addresses = record.addresses();
        let address = addresses.iter().copied().min_by_key(IpAddr::is_ipv6).ok_or_else(|| {
            let name = &record.chain.name;
            Error::internal(format_args!("CNI network {name} gave the pod no address"))
        })?;
        self.guard(sandbox, &record, request.has_raw_sockets).await?;
        let needs_shaping = !bandwidth.is_unlimited() && !record.chain.takes("bandwidth");
        let connections = self.connections();
        blocking(move || {
            if needs_shaping {
                namespace::shape(&pin, bandwidth).context(|| "cannot limit the pod's bandwidth")?;
            }
            connections.add_pods(vec![(sandbox, addresses)])
        })
        .await?;
        Ok(address)
    }

    async fn delete(&self, sandbox: SandboxId, record: &Record) -> Result<()> {
        let pin = self.file(sandbox, "netns");
        // After a reboot there is no namespace, but the address is still allocated in the plugins' IPAM.
        let namespace = if namespace::is_pinned(&pin) { &pin } else { Path::new("") };
        let call = Call { settings: &self.settings, sandbox, namespace, record };
        let _permit = self.plugin_permits.acquire().await.map_err(Error::internal)?;
        for plugin in record.chain.plugins.iter().rev() {
            call.run(plugin::TIMEOUT, "DEL", plugin).await?;
        }
        Ok(())
    }

    /// A mistake in the configuration that failed `ADD` can fail `DEL` for ever. So a pod that was
    /// never attached gets a second try, with the configuration as it has been corrected.
    async fn undo(&self, sandbox: SandboxId, record: Record) -> Result<()> {
        let Err(error) = self.delete(sandbox, &record).await else { return Ok(()) };
        match self.chain(&record.pod).await {
            Ok(chain) if record.result.is_none() && chain != record.chain => {
                self.delete(sandbox, &Record { chain, ..record }).await
            }
            _ => Err(error),
        }
    }

    async fn remove(&self, sandbox: SandboxId, record: Option<Record>) -> Result<()> {
        // This comes first: once the plugins have freed an address, another pod can have it.
        let connections = self.connections();
        blocking(move || connections.remove_pod(sandbox)).await?;
        if let Some(record) = record {
            self.undo(sandbox, record).await?;
        }
        let files = ["netns", "new", "json.new", "json"].map(|it| self.file(sandbox, it));
        blocking(move || {
            namespace::unpin(&files[0])?;
            files.iter().try_for_each(|path| match fs::remove_file(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                removed => removed.context(|| format!("cannot remove {}", path.display())),
            })
        })
        .await?;
        self.pods.lock().remove(&sandbox);
        Ok(())
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::internal)?
}

#[async_trait]
impl Network for ClusterNetwork {
    fn intercept(&self, interceptor: Arc<dyn Interceptor>) -> Result<()> {
        self.routed.intercept(interceptor)
    }

    async fn restore(&self, attached: &[(SandboxId, NetworkRequest, Attachment)]) -> Result<()> {
        let (pods, routed): (Vec<_>, Vec<_>) =
            attached.iter().cloned().partition(|(_, request, _)| request.pod.is_some());
        let adopted =
            join_all(pods.iter().map(|(sandbox, request, _)| self.adopt(*sandbox, request))).await;
        let (connections, adopted) = (self.connections(), adopted.into_iter().flatten().collect());
        if let Err(error) = blocking(move || connections.add_pods(adopted)).await {
            tracing::warn!(%error, "cannot limit the connections of running pods");
        }
        self.routed.restore(&routed).await?;
        let mut left = self.pods.lock().clone();
        left.retain(|sandbox| pods.iter().all(|(id, ..)| id != sandbox));
        // A plugin that fails or hangs must not keep the daemon down. Its pod stays listed as a host resource.
        let deadline = Instant::now() + RESTORE_TIMEOUT;
        for sandbox in left {
            let Ok(removed) = timeout_at(deadline, self.tear_down(sandbox)).await else { break };
            if let Err(error) = removed {
                tracing::warn!(%sandbox, %error, "cannot undo a pod's network");
            }
        }
        Ok(())
    }

    async fn attach(
        &self,
        sandbox: SandboxId,
        namespace: &NetworkNamespace,
        request: &NetworkRequest,
    ) -> Result<Attachment> {
        let Some(pod) = &request.pod else {
            return self.routed.attach(sandbox, namespace, request).await;
        };
        if self.is_pod(sandbox) {
            self.tear_down(sandbox).await?;
        }
        let ip = self.add(sandbox, namespace, pod, request).await?;
        Ok(Attachment::new(ip, request.ports.clone(), pod.resolver.clone()))
    }

    async fn detach(&self, sandbox: SandboxId) -> Result<()> {
        if !self.is_pod(sandbox) {
            return self.routed.detach(sandbox).await;
        }
        // CNI frees host ports only together with all the rest.
        match self.load(sandbox).await?.filter(|record| !record.ports.is_empty()) {
            Some(record) => self.remove(sandbox, Some(record)).await,
            None => Ok(()),
        }
    }

    async fn tear_down(&self, sandbox: SandboxId) -> Result<()> {
        match self.is_pod(sandbox) {
            true => self.remove(sandbox, self.load(sandbox).await?).await,
            false => self.routed.tear_down(sandbox).await,
        }
    }

    async fn set_rules(&self, sandbox: SandboxId, request: &NetworkRequest) -> Result<()> {
        if self.is_pod(sandbox) {
            let why = "a cluster's pod has no egress rules of its own; use a NetworkPolicy";
            return Err(Error::precondition(why));
        }
        self.routed.set_rules(sandbox, request).await
    }

    async fn traffic(&self, sandbox: SandboxId) -> Result<Traffic> {
        if !self.is_pod(sandbox) {
            return self.routed.traffic(sandbox).await;
        }
        let pin = self.file(sandbox, "netns");
        blocking(move || namespace::traffic(&pin, plugin::INTERFACE)).await
    }

    async fn host_resources(&self) -> Result<Vec<HostResource>> {
        let mut resources = self.routed.host_resources().await?;
        resources.extend(self.pods.lock().iter().map(|sandbox| {
            let name = format!("CNI attachment {sandbox}");
            HostResource::new(HostResourceKind::Lease, name, Some(*sandbox))
        }));
        Ok(resources)
    }

    async fn remove_orphan(&self, resource: &HostResource) -> Result<()> {
        self.routed.remove_orphan(resource).await
    }

    async fn shutdown(&self) -> Result<()> {
        self.routed.shutdown().await
    }
}
