//! Eviction under memory or disk pressure.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use cubelet_gc_policy::{Consumer, Eviction, Shortage};
use cubelet_sandbox_core::{Namespace, Result};
use cubelet_service::CleanupReport;
use tokio_util::sync::DropGuard;

use super::{
    idle::IdleHibernator,
    removal::{evict, remove_finished_files},
    round::{Item, ItemKind, Mode, Round, Rounds, label},
};
use crate::{
    EventRecorder, Handle, Metrics, NodeStats, SandboxIndex, Settings, Storage,
    capacity::request_of, node_stats::is_about_disk, storage::space, workflow::Footprint,
};

pub(crate) struct Evictor {
    pub(crate) settings: Arc<Settings>,
    pub(crate) sandboxes: Arc<SandboxIndex>,
    pub(crate) storage: Arc<Storage>,
    pub(crate) stats: Arc<NodeStats>,
    pub(crate) events: Arc<EventRecorder>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) idle: Arc<IdleHibernator>,
    pub(crate) rounds: Arc<Rounds>,
}

impl Evictor {
    /// Evicts until no eviction helps. Dropping `collection_done` wakes the creates that wait for
    /// disk space. That comes before a running sandbox is evicted, since an eviction is slow.
    pub(super) async fn evict_as_needed(
        &self,
        mode: Mode,
        report: &mut CleanupReport,
        mut collection_done: Option<DropGuard>,
    ) {
        let mut round = self.rounds.begin(mode, report).await;
        loop {
            match self.evict_once(&mut round, &mut collection_done).await {
                Ok(true) if !round.is_dry() => self.stats.flush().await,
                Ok(_) => return,
                Err(error) => return round.report_error(&error),
            }
        }
    }

    /// Follows a plan up to its first running sandbox, after which the measurements are stale.
    /// Returns whether anything was removed.
    async fn evict_once(
        &self,
        round: &mut Round<'_>,
        collection_done: &mut Option<DropGuard>,
    ) -> Result<bool> {
        let (policy, simulated_gain) = (&self.settings.node.pressure, round.simulated_gain());
        let shortages = policy.shortages(&self.stats.readings(simulated_gain)?);
        self.report_pressure(round, &shortages);
        if shortages.is_empty() {
            return Ok(false);
        }
        if let Some(memory) = shortages.iter().find(|it| !is_about_disk(it) && !round.is_dry())
            && self.idle.free_memory(memory.missing()).await
        {
            return Ok(true);
        }
        let (mut owners, mut consumers) = (Vec::new(), Vec::new());
        for owner in self.sandboxes.owners() {
            let on_disk = match shortages.iter().any(is_about_disk) {
                true => owner.footprint().await,
                false => Footprint::default(),
            };
            owners.push((owner, on_disk));
        }
        let at_fault = self.largest_namespaces(&owners);
        for (index, (owner, on_disk)) in owners.iter().enumerate() {
            let counts = at_fault.contains(&owner.sandbox().metadata.namespace);
            let on_disk = if counts { *on_disk } else { Footprint::default() };
            consumers.push(self.consumer(index, owner, on_disk).await);
        }
        let plan = policy.plan(&consumers, &self.stats.readings(simulated_gain)?);
        for (shortage, held) in &plan.beyond_eviction {
            let message = format!(
                "{shortage}, and the sandboxes that could go for it hold {}: the rest is not ours \
                 to free, so none is evicted for it",
                shortage.signal.amount(*held)
            );
            round.warn(
                format!("beyond eviction {}", shortage.signal),
                "EvictionCannotHelp",
                message,
            );
        }

        let mut any_went = false;
        for eviction in &plan.evictions {
            let (owner, on_disk) = &owners[eviction.id];
            let view = owner.view();
            if view.gone && view.settling {
                // This sandbox's files are being removed, so nothing else has to be evicted yet.
                return Ok(false);
            } else if !consumers[eviction.id].finished {
                if any_went && !round.is_dry() {
                    break;
                }
                collection_done.take();
                any_went |= self.evict_running(round, owner, *on_disk, eviction).await;
                if !round.is_dry() {
                    break;
                }
            } else {
                let (name, reason) = (label(&view.sandbox.metadata), eviction.reason);
                let item = Item::new(ItemKind::Files, name, reason.signal, reason);
                any_went |= round.remove(item, on_disk.total(), remove_finished_files(owner)).await;
            }
        }
        Ok(any_went)
    }

    /// The namespaces that hold at least the average, with snapshots, images and volumes. Under
    /// disk pressure, only their sandboxes can lose files.
    fn largest_namespaces(&self, sandboxes: &[(Handle, Footprint)]) -> BTreeSet<Namespace> {
        let mut held: BTreeMap<_, _> = self.storage.held_apart_from_sandboxes();
        held.remove("");
        for (owner, on_disk) in sandboxes {
            let sum = held.entry(owner.sandbox().metadata.namespace.clone()).or_default();
            *sum = sum.plus(space(on_disk.total()));
        }
        let (count, all) = (held.len() as u64, held.values().map(|it| it.bytes).sum::<u64>());
        held.into_iter().filter(|(_, own)| own.bytes >= all / count).map(|(name, _)| name).collect()
    }

    async fn consumer(&self, index: usize, owner: &Handle, on_disk: Footprint) -> Consumer<usize> {
        let view = owner.view();
        let (spec, finished) = (&view.sandbox.spec, view.sandbox.status.phase.is_terminal());
        let memory = match owner.workflows.class() {
            Ok(class) if !finished => {
                class.runtime.usage(owner.id()).await.map_or(0, |it| it.memory_bytes)
            }
            _ => 0,
        };
        Consumer::new(index, memory, space(on_disk.volumes + on_disk.logs), space(on_disk.layers))
            .requesting(request_of(spec).memory_bytes, spec.storage_request())
            .finished(finished)
    }

    fn report_pressure(&self, round: &mut Round<'_>, shortages: &[Shortage]) {
        if !round.is_dry() {
            self.metrics.gc.show_pressure(shortages);
        }
        for (on_disk, what, began, ended) in [
            (false, "memory", "NodeHasInsufficientMemory", "NodeHasSufficientMemory"),
            (true, "disk space", "NodeHasDiskPressure", "NodeHasNoDiskPressure"),
        ] {
            match shortages.iter().find(|shortage| is_about_disk(shortage) == on_disk) {
                Some(shortage) => {
                    let message = format!("{shortage}: new sandboxes are refused");
                    round.warn(began.to_owned(), began, message);
                }
                None if round.resolve(began) => {
                    let message = format!("there is enough {what} again");
                    self.events.node_normal(ended, &message);
                }
                None => {}
            }
        }
    }

    /// Kills a sandbox. Its record and logs stay, and its files too if only memory is short.
    async fn evict_running(
        &self,
        round: &mut Round<'_>,
        owner: &Handle,
        on_disk: Footprint,
        &Eviction { reason, frees, .. }: &Eviction<usize>,
    ) -> bool {
        let why = format!("{reason}, and it held {}", reason.signal.amount(frees));
        let item =
            Item::new(ItemKind::Eviction, label(&owner.sandbox().metadata), reason.signal, &why);
        evict(round, owner, item, is_about_disk(&reason).then_some(on_disk)).await
    }
}
