//! Measures what sandboxes use, and keeps the totals across restarts.

mod accounts;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use cubelet_sandbox_core::{
    Context, Error, Metadata, Result, Sandbox, SandboxId, State, Timestamp,
    audit::{AuditEntry, AuditKind},
    machine::{Outcome, Task},
};
use cubelet_service::{AuditRequest, UsageTotal};
use cubelet_tree::{Durability, if_exists, write_atomic};
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream};
use parking_lot::Mutex;
use tokio::time::timeout;

use self::accounts::{Accounts, Reading};
use crate::{Adapters, Handle, SandboxIndex, Tasks, audit::AuditLog, blocking, now};

const SAMPLE_PERIOD: Duration = Duration::from_secs(15);
/// Without a disk of its own, a sandbox's files have to be walked.
const DISK_PERIOD: Duration = Duration::from_secs(60);
/// How long a reading can hold up a round, or the end of a sandbox.
const READ_TIMEOUT: Duration = Duration::from_millis(500);
const CONCURRENT_READINGS: usize = 4;

type Work = BoxFuture<'static, Result<Outcome>>;

pub(crate) struct UsageMeter {
    adapters: Arc<Adapters>,
    sandboxes: Arc<SandboxIndex>,
    /// `None` in a simulation.
    file: Option<PathBuf>,
    accounts: Mutex<Accounts>,
    /// What the file holds.
    saved: tokio::sync::Mutex<Accounts>,
    probes: Mutex<BTreeMap<SandboxId, Arc<tokio::sync::Mutex<Probe>>>>,
}

/// It is locked while a sandbox's counters are read, so that readings are counted in their order.
#[derive(Default)]
struct Probe {
    /// When the disk was last measured, and whether the sandbox could write then.
    disk: Option<(Timestamp, bool)>,
}

fn load(file: &Path) -> Result<Accounts> {
    let json = if_exists(fs::read(file)).context(|| format!("cannot read {}", file.display()))?;
    let parsed = json.map_or(Ok(Accounts::default()), |json| serde_json::from_slice(&json));
    parsed.or_else(|_| {
        tracing::error!("audit/usage.json is damaged, and is now usage.damaged; usage starts at 0");
        fs::rename(file, file.with_extension("damaged"))?;
        Ok(Accounts::default())
    })
}

fn is_running(sandbox: &Sandbox) -> bool {
    sandbox.state() == State::Running && !sandbox.status.hibernated
}

impl UsageMeter {
    pub(crate) fn open(
        directory: Option<&Path>,
        adapters: Arc<Adapters>,
        sandboxes: Arc<SandboxIndex>,
    ) -> Result<Arc<Self>> {
        let file = directory.map(|directory| directory.join("usage.json"));
        let stored = file.as_deref().map(load).transpose()?.unwrap_or_default();
        let (accounts, saved, probes) = (stored.clone().into(), stored.into(), Mutex::default());
        Ok(Arc::new(Self { adapters, sandboxes, file, accounts, saved, probes }))
    }

    /// Matches the stored accounts with the sandboxes that are about to be adopted.
    pub(crate) async fn recover(&self, adopted: &[&Sandbox], audit: &Arc<AuditLog>) {
        let mut stale = std::collections::BTreeSet::from_iter(self.accounts.lock().ids());
        for Sandbox { metadata, .. } in adopted {
            // A crash can come before a new sandbox's account is saved.
            if !stale.remove(&metadata.uid)
                && let Some(entry) = ownership(audit, metadata.uid).await
            {
                self.assign(metadata, &entry.actor);
            }
        }
        let mut accounts = self.accounts.lock();
        // A reboot has ended every process, at a time that nobody knows.
        let uptime = nix::sys::sysinfo::sysinfo().map_or(Duration::MAX, |it| it.uptime());
        accounts.skip_older_than(uptime, now());
        for id in stale {
            accounts.skip(id, now());
            accounts.close(id, now());
        }
    }

    pub(crate) fn start(self: &Arc<Self>, tasks: &Tasks) {
        let (this, own) = (self.clone(), tasks.clone());
        tasks.spawn(async move {
            while own.unless_stopped(tokio::time::sleep(SAMPLE_PERIOD)).await.is_some() {
                own.unless_stopped(this.sample_all()).await;
                this.save().await;
            }
        });
    }

    /// Counts a sandbox's usage to `actor` from now on.
    pub(crate) fn assign(&self, sandbox: &Metadata, actor: &str) {
        self.accounts.lock().set_actor(sandbox, actor, now());
    }

    /// Takes note of a sandbox's new state.
    pub(crate) fn observe(&self, sandbox: &Sandbox) {
        self.accounts.lock().set_running(&sandbox.metadata, is_running(sandbox), now());
    }

    pub(crate) fn forget(&self, id: SandboxId) {
        self.accounts.lock().close(id, now());
        self.probes.lock().remove(&id);
    }

    pub(crate) fn totals(&self) -> Vec<UsageTotal> {
        self.accounts.lock().totals()
    }

    /// Reads a sandbox's counters before a task takes them away, so that a short life counts too.
    pub(crate) fn around(self: &Arc<Self>, task: Task, sandbox: Arc<Sandbox>, work: Work) -> Work {
        let (this, id) = (self.clone(), sandbox.metadata.uid);
        match task {
            Task::KillProcesses => Box::pin(async move {
                let probe = this.probe(id);
                let _turn = probe.lock().await;
                let reading = this.read_counters(&sandbox).await;
                this.accounts.lock().add(id, reading, now());
                let result = work.await;
                let freed = Reading { memory_bytes: Some(0), ..Reading::default() };
                this.accounts.lock().add(id, freed, now());
                result
            }),
            Task::RemoveLinkAndCgroup => Box::pin(async move {
                let probe = this.probe(id);
                let _turn = probe.lock().await;
                work.await.inspect(|_| this.accounts.lock().reset_counters(id))
            }),
            _ => work,
        }
    }

    pub(crate) async fn sample_all(&self) {
        let sample = |owner| self.sample(owner).boxed();
        stream::iter(self.sandboxes.owners())
            .for_each_concurrent(CONCURRENT_READINGS, sample)
            .await;
        // A call can assign a sandbox that has just gone.
        let ids = self.accounts.lock().ids();
        let gone = ids.into_iter().filter(|id| self.sandboxes.owner(*id).is_none());
        gone.for_each(|id| self.forget(id));
    }

    async fn sample(&self, owner: Handle) {
        let (id, view) = (owner.id(), owner.view());
        if view.gone || !self.accounts.lock().has(id) {
            return;
        }
        let (probe, is_live) = (self.probe(id), !view.is_over() && !view.dormant);
        // A sandbox that is being torn down is counted by that.
        let Ok(last) = probe.try_lock().map(|it| it.disk) else { return };
        let is_due = |(time, was_live): (Timestamp, bool)| {
            was_live != is_live || (is_live && now().since(time) >= DISK_PERIOD)
        };
        let disk_bytes = match last.is_none_or(is_due) {
            true => Some(owner.footprint().await.total().bytes),
            false => None,
        };
        let Ok(mut probe) = probe.try_lock() else { return };
        probe.disk = disk_bytes.map(|_| (now(), is_live)).or(last);
        let counters =
            if is_live { self.read_counters(&view.sandbox).await } else { Reading::default() };
        self.accounts.lock().add(id, Reading { disk_bytes, ..counters }, now());
    }

    fn probe(&self, id: SandboxId) -> Arc<tokio::sync::Mutex<Probe>> {
        self.probes.lock().entry(id).or_default().clone()
    }

    async fn read_counters(&self, sandbox: &Sandbox) -> Reading {
        let (id, class) = (sandbox.metadata.uid, &sandbox.spec.runtime_class_name);
        let processes = async { self.adapters.recorded_class(class)?.runtime.usage(id).await };
        let (processes, traffic) = tokio::join!(
            timeout(READ_TIMEOUT, processes),
            timeout(READ_TIMEOUT, self.adapters.network.traffic(id))
        );
        let processes = processes.ok().and_then(Result::ok);
        // An adapter can answer 0 for a counter that it no longer has.
        let counted = |count: u64| Some(count).filter(|count| *count > 0);
        Reading {
            cpu_nanos: processes.and_then(|it| counted(it.cpu_nanos)),
            memory_bytes: processes.map(|it| it.memory_bytes),
            sent_bytes: traffic.ok().and_then(Result::ok).and_then(|it| counted(it.sent_bytes)),
            disk_bytes: None,
        }
    }

    pub(crate) async fn save(&self) {
        let Some(file) = self.file.clone() else { return };
        let mut saved = self.saved.lock().await;
        let accounts = self.accounts.lock().clone();
        if accounts == *saved {
            return;
        }
        let write = move || {
            let json = serde_json::to_vec(&accounts).map_err(Error::internal)?;
            write_atomic(&file, &json, 0o600, Durability::PowerCut).map(|()| accounts)
        };
        match blocking(write).await {
            Ok(accounts) => *saved = accounts,
            Err(error) => tracing::warn!(%error, "cannot save the usage; it is still counted"),
        }
    }
}

/// The entry of the call that last created or claimed a sandbox.
async fn ownership(audit: &Arc<AuditLog>, id: SandboxId) -> Option<AuditEntry> {
    let mut request = AuditRequest::default();
    (request.sandbox, request.kinds) = (Some(id), vec![AuditKind::Change]);
    request.newest_first = true;
    let mut entries = audit.read(&request, false).await.ok()?;
    while let Some(Ok(entry)) = entries.next().await {
        if matches!(entry.action.as_str(), "create" | "claim") {
            return Some(entry);
        }
    }
    None
}
