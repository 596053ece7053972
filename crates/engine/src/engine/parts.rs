//! The wiring of the engine's parts, from the bottom up, and the order of their start and end.

use std::sync::Arc;

use cubelet_egress::Proxy;
use cubelet_sandbox_core::{
    Context, Result, Sandbox, Source, adapter::NetworkRequest, machine::Record,
};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{
    Adapters, AdmissionControl, Capacity, Drain, EventRecorder, ImageCollector, Metrics, NodeStats,
    ObjectRegistry, Root, SandboxIndex, Settings, Storage, Store, Supervisor, Tasks, Validator,
    audit::{AuditLog, SUMMARY_PERIOD},
    blocking,
    cleanup::{
        Cleanup,
        accounting::SpaceAccountant,
        build_cache::BuildCacheCollector,
        containers::ContainerCollector,
        eviction::Evictor,
        idle::IdleHibernator,
        memory::MemoryWatcher,
        orphans::{OrphanCollector, refuse_if_store_is_lost},
        quota::QuotaEnforcer,
        rotations::RotationReporter,
        round::Rounds,
    },
    controllers::{
        apply::Applier, claims::ClaimController, delete::Deleter, members::Members,
        sets::SetController, snapshots::SnapshotController, templates::TemplateController,
        volumes::VolumeController, warm_starts::WarmStartController,
    },
    drain::was_drained,
    egress::Egress,
    host::{Host, describe_node},
    keyring::Keyring,
    logs,
    node_stats::find_imagefs,
    now,
    owner::{KEY_PREFIX, OwnerContext},
    runtime_events::RuntimeEvents,
    spool,
    usage::UsageMeter,
    volumes::files::MAX_FILE_CALLS,
    volumes::{PersistentVolumes, host_path},
    workflow::WorkflowContext,
};

/// Builds a part from clones of the local variables that it names, and then its own state.
macro_rules! part {
    ($part:ident($($needs:ident),*) $(, $field:ident: $value:expr)*) => {
        Arc::new($part { $($needs: $needs.clone(),)* $($field: $value,)* })
    };
}

/// The parts that [`Engine`](super::Engine) delegates to. No part knows of this struct.
pub(super) struct Parts {
    pub(super) settings: Arc<Settings>,
    pub(super) adapters: Arc<Adapters>,
    pub(super) tasks: Tasks,
    pub(super) audit: Arc<AuditLog>,
    pub(super) usage: Arc<UsageMeter>,
    pub(super) events: Arc<EventRecorder>,
    pub(super) metrics: Arc<Metrics>,
    pub(super) stats: Arc<NodeStats>,
    pub(super) storage: Arc<Storage>,
    pub(super) proxy: Arc<Proxy>,
    pub(super) keyring: Arc<Keyring>,
    pub(super) log_watcher: logs::Watcher,

    pub(super) sandboxes: Arc<SandboxIndex>,
    pub(super) runtime_events: Arc<RuntimeEvents>,
    pub(super) drain: Arc<Drain>,
    pub(super) validator: Arc<Validator>,
    pub(super) admission: Arc<AdmissionControl>,
    pub(super) supervisor: Arc<Supervisor>,

    pub(super) objects: Arc<ObjectRegistry>,
    pub(super) claims: Arc<ClaimController>,
    pub(super) volumes: Arc<VolumeController>,
    pub(super) warm_starts: Arc<WarmStartController>,
    pub(super) applier: Arc<Applier>,
    pub(super) deleter: Arc<Deleter>,

    pub(super) images: Arc<ImageCollector>,
    pub(super) cleanup: Arc<Cleanup>,

    store: Arc<Store>,
    /// Keeps the root locked until the shutdown takes it.
    pub(super) root: Mutex<Option<Root>>,
}

impl Parts {
    /// Opens the store, and wires the parts. The future adopts what an earlier engine left, and
    /// starts the controllers and the collectors.
    pub(super) async fn wire(
        host: Arc<dyn Host>,
        locked_root: Root,
        adapters: Adapters,
        mut settings: Settings,
    ) -> Result<(Arc<Self>, impl Future<Output = Result<()>> + Send)> {
        settings.validate()?;
        adapters.class(&settings.default_runtime_class).context(|| "defaultRuntimeClass")?;
        settings.ca_bundle =
            settings.ca_bundle.map(|path| host_path::resolve(&path, None)).transpose()?;
        let (settings, adapters) = (Arc::new(settings), Arc::new(adapters));
        let (root, node) = (locked_root.path().to_owned(), Arc::new(describe_node(&settings)?));
        let keyring = Arc::new(Keyring::new(&root, &settings.trusted_keys)?);
        let capacity = Arc::new(Capacity::new(&node, &settings.node)?);
        let imagefs = find_imagefs(&root, &adapters).await?;
        let stats = part! { NodeStats(host, settings, node, root, imagefs) };
        if !settings.node.discard_unrecorded {
            refuse_if_store_is_lost(&root, &adapters).await?;
        }
        let (directory, audit_directory) = (root.join("store"), host.audit_directory(&root));
        let (store, contents) = blocking(move || host.open_store(&directory)).await?;
        spool::clear(&root);
        let records: Vec<Record> = contents.read(KEY_PREFIX)?;

        // State.
        let (store, tasks) = (Arc::new(store), Tasks::default());
        let (directory, limits) = (audit_directory.clone(), settings.audit.clone());
        let audit = blocking(move || AuditLog::open(directory.as_deref(), limits)).await?;
        let events = Arc::new(EventRecorder::new(&node.name, audit.clone()));
        let metrics = Arc::new(Metrics::new());
        let key_file = settings.secrets_key_file.clone().unwrap_or(root.join("secrets.key"));
        let objects =
            Arc::new(ObjectRegistry::load(&contents, key_file, store.clone(), tasks.clone())?);
        let sandboxes = Arc::new(SandboxIndex::new(contents.epoch));
        let usage =
            UsageMeter::open(audit_directory.as_deref(), adapters.clone(), sandboxes.clone())?;
        let storage = Storage::new(settings.clone(), stats.clone());
        let persistent = PersistentVolumes::new(&root, storage.clone());
        let runtime_events = Arc::new(RuntimeEvents::new());
        let drain = part! {
            Drain(root, sandboxes, objects, events, tasks),
                is_on: was_drained(&root).into(), turn: Default::default()
        };
        let rounds = |failed| {
            part! { Rounds(events, metrics, tasks), failed: failed, problems: Default::default() }
        };
        let (bundle, issuer) = (settings.ca_bundle.clone(), settings.identity_issuer.clone());
        let proxy = Arc::new(Proxy::new(root.join("egress"), bundle, issuer));
        let interception = adapters.network.intercept(part! {
            Egress(proxy, tasks), sandboxes: Arc::downgrade(&sandboxes),
                objects: Arc::downgrade(&objects), audit: Arc::downgrade(&audit)
        });
        restore_network(&adapters, &records).await?;

        // Sandboxes.
        let images = part! {
            ImageCollector(root, settings, adapters, objects, storage, stats, tasks),
                rounds: rounds("ImageGCFailed")
        };
        let volumes = part! {
            VolumeController(settings, objects, persistent), users: sandboxes.clone(),
                reclaiming: Default::default(), file_calls: Arc::new(Semaphore::new(MAX_FILE_CALLS))
        };
        let workflows = part! {
            WorkflowContext(root, settings, adapters, node, capacity, storage, images, volumes,
                objects, metrics, proxy), permits: Semaphore::new(settings.max_concurrent_workflows)
        };
        let validator = part! { Validator(settings, adapters, objects, interception) };
        let admission = part! {
            AdmissionControl(settings, node, capacity, stats, storage, store, sandboxes, drain,
                metrics, tasks), admitting: Mutex::default()
        };
        let context = part! {
            OwnerContext(store, sandboxes, objects, admission, validator, workflows, runtime_events,
                events, usage, metrics, tasks)
        };
        let supervisor = part! { Supervisor(context) };

        // Objects.
        let members = Arc::new(Members::new(sandboxes.clone()));
        let templates =
            part! { TemplateController(objects, sandboxes, supervisor, admission, events) };
        let sets = part! {
            SetController(objects, members, templates, supervisor, admission, validator, events,
                metrics, tasks)
        };
        let claims = part! {
            ClaimController(objects, sandboxes, members, supervisor, admission, validator, events,
                metrics, tasks)
        };
        let snapshots = part! {
            SnapshotController(objects, sandboxes, adapters, images, store, events, metrics, tasks),
                started_at: now()
        };
        let warm_starts =
            part! { WarmStartController(objects, adapters, events), pending: Mutex::default() };
        let deleter = part! {
            Deleter(objects, sandboxes, members, templates, claims, snapshots, volumes, events)
        };
        let applier = part! {
            Applier(objects, sandboxes, validator, admission, supervisor, claims, deleter, tasks)
        };

        // Cleanup.
        let containers =
            part! { ContainerCollector(settings, sandboxes), rounds: rounds("ContainerGCFailed") };
        let orphans = part! {
            OrphanCollector(root, adapters, sandboxes, objects, tasks),
                rounds: rounds("OrphanGCFailed")
        };
        let idle = part! {
            IdleHibernator(settings, adapters, sandboxes, stats, events),
                spare_memory: u64::MAX.into(), failures: Mutex::default()
        };
        let evictor = part! {
            Evictor(settings, sandboxes, storage, stats, events, metrics, idle),
                rounds: rounds("EvictionFailed")
        };
        let build_cache = part! {
            BuildCacheCollector(settings, sandboxes, objects, snapshots, deleter, storage, stats,
                tasks), rounds: rounds("BuildCacheGCFailed")
        };
        let quota = part! {
            QuotaEnforcer(sandboxes, storage, stats, images, build_cache),
                rounds: rounds("EvictionFailed")
        };
        let rotations =
            part! { RotationReporter(sandboxes, events, metrics), seen: Default::default() };
        let accountant =
            part! { SpaceAccountant(storage, images, sandboxes, objects, persistent, tasks) };
        let shared = capacity.shared_memory();
        let memory = shared.and_then(|it| settings.node.pressure.shared_memory(it)).map(|policy| {
            part! {
                MemoryWatcher(settings, node, adapters, sandboxes, idle, tasks), policy: policy,
                    rounds: rounds("EvictionFailed")
            }
        });
        let cleanup = part! {
            Cleanup(settings, stats, storage, tasks, images, build_cache, containers, orphans,
                evictor, idle, quota, memory, rotations, accountant),
                next_collection: Mutex::default()
        };

        let parts = part! {
            Self(settings, adapters, tasks, events, metrics, stats, storage, keyring, sandboxes,
                runtime_events, drain, validator, admission, supervisor, objects, claims, volumes,
                warm_starts, proxy, applier, deleter, images, cleanup, store, audit, usage),
                log_watcher: logs::Watcher::default(), root: Mutex::new(Some(locked_root))
        };
        let closing = parts.clone();
        let start = async move {
            capacity.enforce(&adapters, &events).await;
            let stream = adapters.events();
            tasks.spawn(runtime_events.dispatch(stream, sandboxes, metrics, tasks.clone()));
            volumes.open_all().await?;
            usage.recover(&Vec::from_iter(records.iter().map(Record::sandbox)), &audit).await;
            supervisor.adopt_sandboxes(records).await;
            usage.start(&tasks);
            tasks.every(SUMMARY_PERIOD, &audit, |audit| async move { audit.summarize() });
            build_cache.remove_interrupted_steps();
            claims.resume().await;
            tasks.spawn(snapshots.run());
            tasks.spawn(sets.run());
            tasks.spawn(warm_starts.run());
            cleanup.start();
            tasks.spawn(async move {
                if let Err(error) = volumes.reclaim(&[]).await {
                    tracing::warn!(%error, "a deleted volume is left; delete it again");
                }
            });
            tokio::spawn(async move {
                tasks.stopped().await;
                closing.close().await;
            });
            Ok(())
        };
        Ok((parts, start))
    }

    /// Runs once the tasks are told to stop, by a shutdown or by the drop of the last `Engine`.
    pub(super) async fn close(&self) {
        self.tasks.join().await;
        self.sandboxes.close();
        tokio::join!(self.audit.close(), self.usage.save());
        self.cleanup.accountant.close().await;
        self.store.close().await;
    }
}

/// Tells the network adapter which sandboxes are attached.
async fn restore_network(adapters: &Adapters, records: &[Record]) -> Result<()> {
    let attached = records.iter().filter_map(|record| {
        let Sandbox { metadata, spec, .. } = record.sandbox();
        let mut request = NetworkRequest::from_spec(spec);
        request.pod = (metadata.source == Source::K8s).then(Default::default);
        Some((metadata.uid, request, record.attachment()?.clone()))
    });
    let attached: Vec<_> = attached.collect();
    adapters.network.restore(&attached).await.context(|| "cannot restore the network")
}

/// The state that the simulation checks. It does not keep the engine from stopping.
#[cfg(test)]
pub(crate) struct Internals {
    pub(crate) sandboxes: Arc<SandboxIndex>,
    pub(crate) objects: Arc<ObjectRegistry>,
    pub(crate) events: Arc<EventRecorder>,
    pub(crate) runtime_events: Arc<RuntimeEvents>,
    pub(crate) tasks: Tasks,
}

#[cfg(test)]
impl Parts {
    pub(super) fn internals(&self) -> Arc<Internals> {
        let Self { sandboxes, objects, events, runtime_events, tasks, .. } = self;
        part! { Internals(sandboxes, objects, events, runtime_events, tasks) }
    }
}
