//! What a machine needs in order to go on after a restart.

use std::ops::{Deref, DerefMut};

use serde::{Deserialize, Serialize};

use super::{container::Slot, stop::Grace, update::Update};
use crate::{
    Sandbox, Timestamp,
    adapter::{Attachment, Attempt},
};

/// What becomes of a sandbox that cannot start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Admission {
    /// It stays, says why it waits, and is tried again, as a pod is.
    Persistent,
    /// It is removed without a trace, unless every container starts.
    OnceStarted,
    /// It is removed without a trace, unless it is ready by this time.
    OnceReady(Timestamp),
}

/// The cgroup, namespaces, volumes and network that containers run in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Environment {
    Absent,
    /// Any part of it may exist, processes too.
    Dirty,
    Ready,
    /// Its processes are gone and its ports free; its link and cgroup may be left.
    Released,
}

/// Why and by when a sandbox ends for good.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Ending {
    pub(super) grace: Grace,
    pub(super) cause: Option<Problem>,
    /// It counts as failed, whatever its exit codes.
    pub(super) failed: bool,
}

pub(super) const FAILED_SETUP: &str = "FailedCreateSandbox";
pub(super) const FAILED_KILL: &str = "FailedKill";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Problem {
    pub(super) reason: String,
    pub(super) message: String,
}

impl Problem {
    pub(super) fn new(reason: &str, message: impl ToString) -> Self {
        Self { reason: reason.to_owned(), message: message.to_string() }
    }
}

/// All that is stored of a sandbox. Equal records need not be stored again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub(super) sandbox: Sandbox,
    pub(super) admission: Admission,
    pub(super) environment: Environment,
    pub(super) attachment: Option<Attachment>,
    pub(super) slots: Vec<Slot>,
    pub(super) ending: Option<Ending>,
    /// When it was stopped, evicted, lost or past a deadline.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) cut_short_at: Option<Timestamp>,
    pub(super) gone: bool,
    /// `None` once the sandbox has been ready.
    pub(super) last_progress: Option<Timestamp>,
    pub(super) paused_since: Option<Timestamp>,
    /// The last pause, or else resume, did not get there.
    pub(super) unfinished_pause: Option<bool>,
    /// It may have been frozen for a snapshot.
    pub(super) owes_thaw: bool,
    /// It was paused until a drain, and is to start out so.
    #[serde(default, skip_serializing_if = "crate::text::is_default")]
    pub(super) owes_pause: bool,
    pub(super) update: Option<Box<Update>>,
}

impl Record {
    pub(super) fn new(
        sandbox: Sandbox,
        slots: Vec<Slot>,
        admission: Admission,
        now: Timestamp,
    ) -> Self {
        Self {
            sandbox,
            admission,
            environment: Environment::Absent,
            attachment: None,
            slots,
            ending: None,
            cut_short_at: None,
            gone: false,
            last_progress: Some(now),
            paused_since: None,
            unfinished_pause: None,
            owes_thaw: false,
            owes_pause: false,
            update: None,
        }
    }

    /// The sandbox as callers see it.
    pub fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    /// What the sandbox holds of the network.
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
            let needed = lent.filter(|_| !slot.complete || slot.remains.len() > 1);
            let free = slot.remains.iter().filter(move |(number, _)| Some(*number) != needed);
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

/// State that is neither stored nor compared, and starts afresh after a restart.
#[derive(Clone, Debug, Default)]
pub(super) struct Volatile<T>(T);

impl<T> PartialEq for Volatile<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl<T> Deref for Volatile<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Volatile<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}
