//! Lets only one party decide on a set's member: a claim that takes it, or the set that deletes it.

use std::{collections::HashSet, sync::Mutex, time::Duration};

use cubelet_sandbox_core::{Metadata, Origin, Sandbox, SandboxId, machine::Input};
use futures_util::future::join_all;

use crate::{engine::Shared, lock, owner::Handle};

/// Members that are spoken for, and do not show it yet.
pub(super) type Reserved = Mutex<HashSet<SandboxId>>;

/// Keeps members from all others until it is dropped.
pub(crate) struct Reservation<'a> {
    reserved: &'a Reserved,
    pub(crate) owners: Vec<Handle>,
}

impl Reservation<'_> {
    /// Returns once each shows that it is being deleted.
    pub(crate) async fn delete(&self, grace: Option<Duration>) {
        join_all(self.owners.iter().map(|owner| owner.submit(Input::Delete { grace }))).await;
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut reserved = lock(self.reserved);
        self.owners.iter().for_each(|owner| _ = reserved.remove(&owner.id()));
    }
}

impl Shared {
    /// Shows `choose` the members that nobody has spoken for, and reserves those that it names.
    pub(crate) fn reserve<T>(
        &self,
        set: &Metadata,
        choose: impl FnOnce(&[&Sandbox]) -> (Vec<SandboxId>, T),
    ) -> (Reservation<'_>, T) {
        let mut reserved = lock(&self.objects.reserved);
        let members = self.registry.made_by(set, &Origin::Set(set.name.clone()));
        let free = members.iter().filter(|each| !reserved.contains(&each.metadata.uid));
        let (chosen, decision) = choose(&free.map(AsRef::as_ref).collect::<Vec<_>>());
        let owners: Vec<_> = chosen.into_iter().filter_map(|id| self.registry.owner(id)).collect();
        reserved.extend(owners.iter().map(Handle::id));
        (Reservation { reserved: &self.objects.reserved, owners }, decision)
    }
}
