//! The stored record of a sandbox, from which its machine recovers after a restart.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    hibernation::Checkpoint,
    slot::{ContainerSlot, Problem},
    stop::Grace,
};
use crate::{
    Error, Sandbox, Timestamp,
    adapter::{Attachment, Attempt},
    spec::SandboxSpec,
};

/// The policy for a new sandbox that cannot start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Admission {
    /// The sandbox stays, says why it waits, and is tried again, as a pod is.
    Persistent,
    /// The sandbox is removed without a trace, unless every container starts.
    OnceStarted,
    /// The sandbox is removed without a trace, unless it is ready by this time.
    OnceReady(Timestamp),
}

/// The state of the cgroup, namespaces, volumes and network that containers run in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum SetupState {
    Absent,
    /// Any part of the set-up may exist, processes too.
    #[serde(rename = "dirty")]
    Partial,
    Ready,
    /// The sandbox's processes are gone and its ports free; its link and cgroup may be left.
    #[serde(rename = "released")]
    Killed,
}

/// Why and by when a sandbox ends for good.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Ending {
    pub(super) grace: Grace,
    pub(super) cause: Option<Problem>,
    /// The sandbox counts as failed, whatever its exit codes.
    pub(super) failed: bool,
}

/// All that is stored of a sandbox. Equal records need not be stored again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub(super) sandbox: Sandbox,
    pub(super) admission: Admission,
    #[serde(rename = "environment")]
    pub(super) setup: SetupState,
    pub(super) attachment: Option<Attachment>,
    pub(super) slots: Vec<ContainerSlot>,
    pub(super) ending: Option<Ending>,
    /// When the sandbox was stopped, evicted, lost or past a deadline.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) cut_short_at: Option<Timestamp>,
    pub(super) gone: bool,
    /// `None` once the sandbox has been ready.
    pub(super) last_progress: Option<Timestamp>,
    pub(super) paused_since: Option<Timestamp>,
    /// The last pause, or else resume, did not get there.
    pub(super) unfinished_pause: Option<bool>,
    /// The sandbox may have been frozen for a snapshot.
    #[serde(rename = "owesThaw")]
    pub(super) needs_thaw: bool,
    /// The sandbox was paused until a drain, and is to start out so.
    #[serde(default, skip_serializing_if = "crate::text::is_default", rename = "owesPause")]
    pub(super) pause_after_drain: bool,
    pub(super) update: Option<Box<Update>>,
    #[serde(default, skip_serializing_if = "crate::text::is_default")]
    pub(super) checkpoint: Checkpoint,
    /// Why the paused sandbox is not hibernated, or still is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) hibernation_problem: Option<Problem>,
    /// The sandbox is frozen or hibernated because it was idle, and does not show as paused.
    #[serde(default, skip_serializing_if = "crate::text::is_default")]
    pub(super) idle: bool,
}

impl Record {
    pub(super) fn new(
        sandbox: Sandbox,
        slots: Vec<ContainerSlot>,
        admission: Admission,
        now: Timestamp,
    ) -> Self {
        Self {
            sandbox,
            admission,
            setup: SetupState::Absent,
            attachment: None,
            slots,
            ending: None,
            cut_short_at: None,
            gone: false,
            last_progress: Some(now),
            paused_since: None,
            unfinished_pause: None,
            needs_thaw: false,
            pause_after_drain: false,
            update: None,
            checkpoint: Checkpoint::None,
            hibernation_problem: None,
            idle: false,
        }
    }

    /// The sandbox as callers see it.
    pub fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    /// The sandbox's address and host ports.
    pub fn attachment(&self) -> Option<&Attachment> {
        self.attachment.as_ref()
    }

    /// The runs that have ended and were not collected, each with the time of its end.
    pub fn dead_runs(&self) -> impl Iterator<Item = (Attempt, Timestamp)> {
        let sandbox = self.sandbox.metadata.uid;
        self.sandbox.spec.all_containers().zip(&self.slots).flat_map(move |(container, slot)| {
            // The files of an earlier run that a later one has, or may get, go last.
            let lent =
                container.keep_files.then_some(0).or(slot.spare_rootfs).or(slot.borrowed_rootfs);
            let needed = lent.filter(|_| !slot.complete || slot.dead_runs.len() > 1);
            let free = slot.dead_runs.iter().filter(move |(number, _)| Some(*number) != needed);
            free.map(move |&(number, ended_at)| {
                (Attempt { sandbox, container: container.name.clone(), number }, ended_at)
            })
        })
    }

    /// When the sandbox finished, if it has. Its conditions stand in for containers that were
    /// collected or never ran.
    pub fn finished_at(&self) -> Option<Timestamp> {
        let status = Some(&self.sandbox.status).filter(|status| status.phase.is_terminal())?;
        let changes = status.conditions.iter().map(|each| each.last_transition_time);
        let ends = self.dead_runs().map(|(_, ended_at)| ended_at);
        changes.chain(ends).chain(self.cut_short_at).max()
    }

    /// Whether a restart would roll the sandbox back, so that its progress need not be stored.
    pub fn is_provisional(&self) -> bool {
        self.admission != Admission::Persistent
    }

    /// Whether this is a tombstone: the processes are dead, and the name and ports are free.
    pub fn is_gone(&self) -> bool {
        self.gone
    }
}

/// All that an update can change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SpecVersion {
    pub(super) labels: BTreeMap<String, String>,
    pub(super) annotations: BTreeMap<String, String>,
    pub(super) spec: SandboxSpec,
}

/// An update that is under way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Update {
    pub(super) stage: Stage,
    /// The version that the sandbox does not show: the old one while swapping, else the new one.
    pub(super) other: SpecVersion,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Stage {
    /// New images are pulled, while nothing is disturbed.
    #[serde(rename = "fetch")]
    Pull,
    /// The kernel is given the new limits and rules.
    #[serde(rename = "adjust")]
    Apply,
    /// These containers restart on their new images. Each has had this many runs before.
    Swap(Vec<(usize, u32)>),
    /// The kernel is given the old limits and rules again. The caller has yet to hear this error.
    Undo(Option<Error>),
}
