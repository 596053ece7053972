//! Updates a running sandbox in place, and copies its files into a snapshot.

use std::sync::Arc;

use cubelet_sandbox_core::{
    Context, Result, Sandbox, SandboxId,
    adapter::{Attempt, NetworkRequest, Reservation},
    launch::IdMap,
    machine::{Memory, Outcome},
    spec::NetworkMode,
};

use super::{Workflows, snapshot_memory::Saved};
use crate::crash_point;

impl Workflows {
    /// Applies the cgroup limits and the network rules of `target`.
    pub(super) async fn apply_update(
        &self,
        target: &Sandbox,
        limits: bool,
        rules: bool,
    ) -> Result<()> {
        let (class, status) = (self.class()?, &target.status);
        for container in target.spec.all_containers().filter(|_| limits) {
            let Some(status) = status.container(&container.name) else { continue };
            let (name, number) = (container.name.clone(), status.restart_count);
            let run = Attempt { sandbox: self.id, container: name, number };
            let limits = self.context.capacity.limits_of(container);
            let resized = self.timer.timed("resize", class.runtime.resize_container(&run, &limits));
            resized.await.context(|| format!("cannot resize container {}", container.name))?;
        }
        if rules && target.spec.network.mode != NetworkMode::None {
            let request = NetworkRequest::from_spec(&target.spec);
            let changed = self.context.adapters.network.set_rules(self.id, &request);
            self.timer.timed("rules", changed).await?;
        }
        Ok(())
    }

    pub(crate) async fn take_snapshot(
        &self,
        sandbox: &Sandbox,
        runs: &[Attempt],
        snapshot: SandboxId,
        freeze: bool,
        memory: Option<&Memory>,
    ) -> Result<Outcome> {
        let (images, high_ids) = (&self.class()?.images, &self.possible_owners(sandbox).await?);
        let attempt = |room| async move {
            let captured = self.capture_into(runs, snapshot, high_ids, freeze, memory, room).await;
            if captured.is_err() {
                // The snapshot controller removes it too, and reports a failure.
                let _ = images.remove_snapshot(snapshot).await;
            }
            captured
        };
        self.context.images.with_reservation(&self.disks.namespace, attempt).await
    }

    /// The high IDs that the sandbox was made for. Its map has those of images that it used before.
    async fn possible_owners(&self, sandbox: &Sandbox) -> Result<Vec<u32>> {
        let map = self.class()?.runtime.id_map(self.id).await?.unwrap_or_default();
        let moved = map.extents().into_iter().map(|(id, ..)| id).filter(|id| *id >= IdMap::SIZE);
        Ok(IdMap::select(self.high_ids(&sandbox.spec).into_iter().chain(moved)))
    }

    async fn capture_into(
        &self,
        runs: &[Attempt],
        snapshot: SandboxId,
        high_ids: &[u32],
        freeze: bool,
        memory: Option<&Memory>,
        room: Arc<dyn Reservation>,
    ) -> Result<Outcome> {
        let class = self.class()?;
        let copy = async {
            if freeze {
                class.runtime.set_paused(self.id, true).await?;
            }
            let saved = match memory {
                Some(Memory::Running(run)) => Some(self.save_for(snapshot, run).await?),
                Some(Memory::Saved) => Some(Saved::InSandbox),
                None => None,
            };
            for run in runs {
                let copy = class.images.capture_snapshot(run, snapshot, high_ids, room.clone());
                crash_point::during("frozen copy", copy).await?;
            }
            Ok(saved)
        };
        let copied = self.timer.timed("capture", copy).await;
        let thawed = if freeze { class.runtime.set_paused(self.id, false).await } else { Ok(()) };
        if let Some(saved) = copied.and_then(|saved| thawed.map(|()| saved))? {
            self.keep_memory(snapshot, saved).await?;
        }
        Ok(Outcome::Done)
    }
}
