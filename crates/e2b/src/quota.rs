//! The quota of sandboxes. Those that are being created count too, so that no burst gets past it.

use std::collections::{HashMap, HashSet};

use cubelet_sandbox_core::{Error, Namespace};
use parking_lot::Mutex;

use crate::{
    error::{ApiError, ApiResult},
    sandbox_table::SandboxTable,
};

/// The IDs of reservations, with their namespaces.
#[derive(Default)]
pub(crate) struct Quota(Mutex<HashMap<u64, Namespace>>);

/// Counts a sandbox that is being created. Hold it until the sandbox is in the sandbox table.
pub(crate) struct Reservation<'a> {
    quota: &'a Quota,
    pub(crate) id: u64,
}

impl Quota {
    pub(crate) async fn reserve(
        &self,
        sandboxes: &SandboxTable,
        namespace: &Namespace,
        max: usize,
    ) -> ApiResult<Reservation<'_>> {
        // Drops the entries of sandboxes that have just ended.
        sandboxes.in_namespace(namespace).await?;
        // The table is read under the lock, so that no sandbox goes uncounted between its
        // reservation and its entry.
        let (id, mut reservations) = (getrandom::u64().map_err(Error::internal)?, self.0.lock());
        let own = reservations.iter().filter(|(_, own)| *own == namespace);
        let own: HashSet<_> = own.map(|(id, _)| *id).collect();
        let entries = sandboxes.cached(|entry| {
            entry.namespace() == namespace
                && !(entry.is_paused() && entry.sandbox.status.hibernated)
                && !own.contains(&entry.attributes.reservation_id)
        });
        if own.len() + entries.len() >= max {
            // Harbor waits for a free place if it finds "maximum number of concurrent".
            return Err(ApiError::over_limit(format_args!(
                "namespace {namespace} has reached its quota of {max} sandboxes, frozen ones \
                 included: the maximum number of concurrent sandboxes; kill some"
            )));
        }
        reservations.insert(id, namespace.clone());
        Ok(Reservation { quota: self, id })
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.quota.0.lock().remove(&self.id);
    }
}
