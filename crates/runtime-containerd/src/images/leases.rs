//! Leases, which keep containerd's garbage collector from what an instance needs.
//!
//! `cubelet-INSTANCE-work-N` holds a pull or an import that is under way, and
//! `cubelet-INSTANCE-image-ID` the layers of an image that the instance lists.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use cubelet_sandbox_core::{ErrorKind, InstanceId, Result, Timestamp};

use crate::{
    client::{
        Client,
        methods::{ADD_TO_LEASE, CREATE_LEASE, DELETE_LEASE, LIST_LEASES},
        unless,
    },
    lock,
    wire::{Lease, LeasedResource, Removal, leased_resource::Resource},
};

/// containerd ends a lease of work after this, in case its instance never comes back.
const WORK_LIFETIME: Duration = Duration::from_secs(24 * 3600);

pub(super) struct Leases {
    client: Client,
    prefix: String,
    /// Starts at the time, so that it differs from every earlier daemon's.
    next_work: AtomicU64,
    at_work: Arc<Mutex<HashSet<String>>>,
}

impl Leases {
    pub(super) fn new(client: Client, instance: InstanceId) -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let prefix = format!("cubelet-{instance}-");
        Self { client, prefix, next_work: now.into(), at_work: Arc::default() }
    }

    /// containerd's names have at most 76 characters.
    pub(super) fn name_for_image(&self, id: &str) -> String {
        format!("{}image-{:.48}", self.prefix, id.trim_start_matches("sha256:"))
    }

    pub(super) async fn create(
        &self,
        id: &str,
        labels: BTreeMap<String, String>,
    ) -> Result<Client> {
        let created = self.client.call(CREATE_LEASE, Lease { id: id.to_owned(), labels }).await;
        unless(ErrorKind::AlreadyExists, created).map(|_| self.client.under(id))
    }

    pub(super) async fn begin_work(&self) -> Result<Work> {
        let id = format!("{}work-{}", self.prefix, self.next_work.fetch_add(1, Ordering::Relaxed));
        lock(&self.at_work).insert(id.clone());
        let work = Work { client: self.client.under(&id), id, at_work: self.at_work.clone() };
        let expiry = Timestamp::from(SystemTime::now() + WORK_LIFETIME).to_string();
        self.create(&work.id, [("containerd.io/gc.expire".to_owned(), expiry)].into()).await?;
        Ok(work)
    }

    /// The instance's leases, but for those of work that goes on.
    pub(super) async fn idle(&self) -> Result<HashSet<String>> {
        let all = self.client.call(LIST_LEASES, ()).await?.leases.into_iter();
        let at_work = lock(&self.at_work);
        let is_idle = |id: &String| id.starts_with(&self.prefix) && !at_work.contains(id);
        Ok(all.map(|lease| lease.id).filter(is_idle).collect())
    }

    /// Returns once what only this lease held is gone from the disk.
    pub(super) async fn end(&self, id: &str) -> Result<()> {
        let removal = Removal { name: id.to_owned(), sync: true };
        unless(ErrorKind::NotFound, self.client.call_patiently(DELETE_LEASE, removal).await)
            .map(drop)
    }
}

/// A lease that ends when it is dropped. If that fails, the next sweep finds it.
pub(super) struct Work {
    /// What it makes is under the lease.
    pub(super) client: Client,
    pub(super) id: String,
    at_work: Arc<Mutex<HashSet<String>>>,
}

impl Work {
    /// Keeps something from the collector, if it exists or comes to.
    pub(super) async fn keep(&self, kind: &str, id: &str) -> Result<()> {
        let resource = Some(Resource { id: id.to_owned(), r#type: kind.to_owned() });
        self.client.call(ADD_TO_LEASE, LeasedResource { lease: self.id.clone(), resource }).await
    }

    /// Ends the lease now, so that a removal that follows frees the disk.
    pub(super) async fn finish(self) {
        let removal = Removal { name: self.id.clone(), sync: false };
        if self.client.call(DELETE_LEASE, removal).await.is_ok() {
            lock(&self.at_work).remove(&self.id);
        }
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        if lock(&self.at_work).remove(&self.id)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let (client, name) = (self.client.clone(), self.id.clone());
            runtime.spawn(
                async move { client.call(DELETE_LEASE, Removal { name, sync: true }).await },
            );
        }
    }
}
