//! Admission control: whether the node can take another sandbox now.

use std::sync::Arc;

use cubelet_gc_policy::{AdmissionError, Compute, Shortage, Signal};
use cubelet_sandbox_core::{
    Error, ErrorKind, Metadata, Result, Sandbox, SandboxId, launch::Node, spec::SandboxSpec,
};
use cubelet_service::{Amounts, NodeReport};
use parking_lot::Mutex;

use crate::{
    Capacity, Drain, Handle, Metrics, NodeStats, SandboxIndex, Settings, Storage, Store, Tasks,
    capacity::request_of, stopped,
};

pub(crate) struct AdmissionControl {
    pub(crate) settings: Arc<Settings>,
    pub(crate) node: Arc<Node>,
    pub(crate) capacity: Arc<Capacity>,
    pub(crate) stats: Arc<NodeStats>,
    pub(crate) storage: Arc<Storage>,
    pub(crate) store: Arc<Store>,
    pub(crate) sandboxes: Arc<SandboxIndex>,
    pub(crate) drain: Arc<Drain>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) tasks: Tasks,
    /// Held from the sum of the requests until the new sandbox is part of that sum.
    pub(crate) admitting: Mutex<()>,
}

impl AdmissionControl {
    /// Refuses new work during a shutdown, or while the store's disk is full.
    pub(crate) fn check_available(&self) -> Result<()> {
        if self.tasks.is_stopping() {
            return Err(stopped());
        }
        if self.store.is_short_of_space() {
            let root = self.stats.root.display();
            let message =
                format_args!("no space left on the disk of {root}; remove sandboxes or images");
            return Err(Error::new(ErrorKind::ResourceExhausted, message));
        }
        Ok(())
    }

    /// The node's capacity, allocatable resources and pressure conditions.
    pub(crate) fn node_report(&self) -> Result<NodeReport> {
        let mut readings = self.stats.readings(Default::default())?;
        let pressure = &self.settings.node.pressure;
        let shortages = pressure.shortages(&readings);
        let short_of = |memory: bool| {
            let found = shortages.iter().find(|it| (it.signal == Signal::Memory) == memory);
            found.map(|it| format!("{} is below {}", it.signal, it.signal.amount(it.threshold)))
        };
        let storage_bytes = readings.nodefs.capacity.bytes;
        // A full disk shows the threshold, which is the part that nobody can have.
        readings.nodefs.available.bytes = 0;
        let kept =
            pressure.shortages(&readings).into_iter().find(|it| it.signal == Signal::NodeBytes);
        let allocatable = self.capacity.allocatable();
        let mut report = NodeReport::default();
        report.capacity =
            Amounts::new(self.node.cores * 1000, self.node.memory_bytes, storage_bytes);
        let storage_bytes = storage_bytes.saturating_sub(kept.map_or(0, |it| it.threshold));
        report.allocatable =
            Amounts::new(allocatable.cpu_millis, allocatable.memory_bytes, storage_bytes);
        (report.max_sandboxes, report.drained) = (self.settings.max_sandboxes, self.drain.is_on());
        (report.memory_pressure, report.disk_pressure) = (short_of(true), short_of(false));
        Ok(report)
    }

    /// Refuses a CPU or memory limit above the node's total, which could never be honoured.
    pub(crate) fn check_limits(&self, spec: &SandboxSpec) -> Result<()> {
        let Node { cores, memory_bytes, .. } = *self.node;
        for (path, container) in spec.containers_by_path() {
            let limits = &container.resources.limits;
            let cpu = limits.cpu.as_ref().filter(|cpu| cpu.millis() > cores * 1000);
            let memory = limits.memory.as_ref().filter(|memory| memory.units() > memory_bytes);
            let (field, asked, has) = match (cpu, memory) {
                (Some(cpu), _) => ("cpu", cpu, format!("{cores} cores")),
                (_, Some(memory)) => ("memory", memory, format!("{}Mi", memory_bytes >> 20)),
                _ => continue,
            };
            return Err(Error::invalid(format_args!(
                "{path}.resources.limits.{field}: {asked} is more than this machine's {has}; ask \
                 for less"
            )));
        }
        Ok(())
    }

    pub(crate) fn is_drained(&self) -> bool {
        self.drain.is_on()
    }

    /// How many more sandboxes `maxSandboxes` allows.
    pub(crate) fn free_slots(&self) -> usize {
        self.settings.max_sandboxes.saturating_sub(self.sandboxes.count())
    }

    /// Registers a new sandbox, if its name is free and the node has the resources for it.
    pub(crate) fn admit(&self, owner: Handle) -> Result<()> {
        let Sandbox { metadata, spec, .. } = &*owner.sandbox();
        let _turn = self.admitting.lock();
        self.how_many_fit(spec)?;
        let has_room = self.storage.admit_sandbox(&metadata.namespace);
        has_room.inspect_err(|_| self.metrics.gc.count_quota_refusal())?;
        self.sandboxes.admit(metadata, owner, self.settings.max_sandboxes)
    }

    /// Registers a sandbox that arrives hibernated, and so needs no place on the node.
    pub(crate) fn admit_hibernated(&self, owner: Handle) -> Result<()> {
        let metadata = &owner.sandbox().metadata;
        self.admit_hibernation(metadata)?;
        self.storage.admit_sandbox(&metadata.namespace)?;
        self.sandboxes.admit(metadata, owner, usize::MAX)
    }

    /// Takes a hibernated sandbox back, if the node has the resources for it.
    pub(crate) fn admit_resume(&self, sandbox: &Sandbox) -> Result<()> {
        let _turn = self.admitting.lock();
        self.how_many_fit(&sandbox.spec)?;
        self.sandboxes.wake(sandbox.metadata.uid, self.settings.max_sandboxes)
    }

    pub(crate) fn admit_hibernation(&self, sandbox: &Metadata) -> Result<()> {
        let (namespace, max) = (&sandbox.namespace, self.settings.max_hibernated);
        let own = self.sandboxes.in_namespace(namespace);
        if own.iter().filter(|other| other.status.hibernated).count() < max {
            return Ok(());
        }
        let message = format_args!(
            "namespace {namespace} has {max} hibernated sandboxes; remove some, or raise maxHibernated"
        );
        Err(Error::new(ErrorKind::ResourceExhausted, message))
    }

    /// How many more sandboxes of this spec fit. If none does, the error says why.
    pub(crate) fn how_many_fit(&self, spec: &SandboxSpec) -> Result<usize> {
        self.drain.refuse_if_on()?;
        let count = self.fit(request_of(spec), None, &self.stats.shortages())?;
        Ok(count.try_into().unwrap_or(usize::MAX))
    }

    /// Refuses a resize that the node lacks the resources for.
    pub(crate) fn admit_resize(&self, wanted: &Sandbox) -> Result<()> {
        self.check_limits(&wanted.spec)?;
        let id = wanted.metadata.uid;
        let held = self.sandboxes.owner(id).map(|owner| request_of(&owner.sandbox().spec));
        let if_grown = |wanted, held| if wanted > held { wanted } else { 0 };
        let request = request_of(&wanted.spec).zip(held.unwrap_or_default(), if_grown);
        self.fit(request, Some(id), &[]).map(drop)
    }

    fn fit(&self, request: Compute, own: Option<SandboxId>, shortages: &[Shortage]) -> Result<u64> {
        let requested = if request == Compute::ZERO { request } else { self.requested(own) };
        self.capacity.admission.admit(request, requested, shortages).map_err(|refusal| {
            self.metrics.gc.count_refusal(&refusal);
            let (state, advice) = match refusal {
                AdmissionError::Pressure(short) if short.signal == Signal::Memory => {
                    ("is short of memory", "free some, or lower evictionHard")
                }
                AdmissionError::Pressure(_) => (
                    "is short of disk space",
                    "free some ('cubelet df' shows where it is), or lower evictionHard",
                ),
                _ => ("has no room for the sandbox", "request less, or remove others"),
            };
            let message = format_args!("the node {state}: {refusal}; {advice}");
            Error::new(ErrorKind::ResourceExhausted, message)
        })
    }

    /// The sum of the requests of the sandboxes that have neither ended nor hibernated, without `except`.
    fn requested(&self, except: Option<SandboxId>) -> Compute {
        (self.sandboxes.views())
            .filter(|view| Some(view.sandbox.metadata.uid) != except && !view.is_over())
            .filter(|view| !self.sandboxes.is_dormant(view.sandbox.metadata.uid))
            .map(|view| request_of(&view.sandbox.spec))
            .fold(Compute::ZERO, |sum, each| sum.zip(each, u64::saturating_add))
    }
}
