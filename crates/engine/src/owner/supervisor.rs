//! Starts the owner of each sandbox that is created, or adopted from an earlier engine.

use std::{future::ready, sync::Arc};

use cubelet_sandbox_core::{
    Error, Result, Sandbox,
    machine::{Machine, Record},
};
use futures_util::{StreamExt, stream};
use tokio::sync::oneshot;
use tracing::Span;

use super::{
    Owner, OwnerContext,
    handle::{Creator, Handle},
};
use crate::{
    Edit, checkpoint_files::PackedCheckpoint, now, stopped, store::Transaction,
    workflow::CreateOptions,
};

const CONCURRENT_MOUNTS: usize = 8;

pub(crate) struct Supervisor {
    pub(crate) context: Arc<OwnerContext>,
}

impl Supervisor {
    /// Admits a new sandbox, stores its record and starts its owner, which answers `creator`.
    pub(crate) fn create(
        &self,
        machine: Machine,
        options: CreateOptions,
        creator: Option<Creator>,
    ) -> Result<Handle> {
        let (owner, handle) = Owner::new(self.context.clone(), machine, options);
        self.context.admission.admit(handle.clone())?;
        let intent = self.context.store.commit(owner.record());
        owner.spawn(intent, creator);
        Ok(handle)
    }

    /// Like [`Self::create`], for a [`Machine::imported`]. The future gives the sandbox once it is durable.
    pub(crate) fn import(
        &self,
        machine: Machine,
        memory: PackedCheckpoint,
    ) -> Result<impl Future<Output = Result<Arc<Sandbox>>> + use<>> {
        let index =
            machine.running_container().ok_or_else(|| Error::internal("nothing ran in it"))?;
        let rootfs = (index, machine.current_rootfs(index));
        let (mut owner, handle) =
            Owner::new(self.context.clone(), machine, CreateOptions::default());
        self.context.admission.admit_hibernated(handle.clone())?;
        let (intent, (creator, answer)) =
            (self.context.store.commit(owner.record()), oneshot::channel());
        let fill = async move {
            intent.await?;
            handle.workflows.import(&handle.sandbox(), rootfs, memory).await
        };
        (owner.creation, owner.has_started) = (None, true);
        owner.spawn(fill, Some(creator));
        Ok(async move { Ok(answer.await.map_err(|_| stopped())??.0.sandbox) })
    }

    /// Stores an edit and new sandboxes in one transaction, and then starts the sandboxes.
    pub(crate) async fn commit_with_sandboxes(
        &self,
        edit: &mut Edit<'_>,
        machines: Vec<Machine>,
    ) -> Result<()> {
        let (mut owners, mut records) = (Vec::new(), Transaction::default());
        let mut outcome = machines.into_iter().try_for_each(|machine| {
            let (owner, handle) =
                Owner::new(self.context.clone(), machine, CreateOptions::default());
            self.context.admission.admit(handle)?;
            records.extend(owner.record());
            owners.push(owner);
            Ok(())
        });
        if outcome.is_ok() {
            outcome = edit.commit_with(records).await;
        }
        for owner in owners {
            match outcome {
                Ok(()) => owner.spawn(ready(Ok(())), None),
                Err(_) => self.context.sandboxes.forget(&owner.machine.sandbox().metadata),
            }
        }
        outcome
    }

    /// Adopts the sandboxes of an earlier engine. The disks of those that run are mounted first, so
    /// that they are counted and limited.
    pub(crate) async fn adopt_sandboxes(&self, records: Vec<Record>) {
        let mut owners = Vec::new();
        for record in records {
            let has_ended = record.is_gone() || record.sandbox().status.phase.is_terminal();
            let has_started = !has_ended && !record.is_provisional();
            let (holds_name, machine) = (!record.is_gone(), Machine::recover(record, now()));
            let (mut owner, handle) =
                Owner::new(self.context.clone(), machine, CreateOptions::default());
            (owner.creation, owner.cause, owner.has_started) = (None, Span::none(), has_started);
            self.context.sandboxes.adopt(&owner.machine.sandbox().metadata, handle, holds_name);
            owners.push(owner);
        }
        let may_write =
            |owner: &Handle| !owner.view().is_over() && !owner.sandbox().status.hibernated;
        let live = self.context.sandboxes.owners().into_iter().filter(may_write);
        let mount = |owner: Handle| async move {
            if let Err(error) = owner.workflows.disks.open_all(&owner.sandbox()).await {
                tracing::warn!(%error, sandbox = %owner.id(), "a disk is not counted");
            }
        };
        stream::iter(live).for_each_concurrent(CONCURRENT_MOUNTS, mount).await;
        owners.into_iter().for_each(|owner| owner.spawn(ready(Ok(())), None));
    }
}
