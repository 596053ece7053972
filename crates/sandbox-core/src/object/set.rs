//! Keeps a number of like sandboxes, and rolls out changes to them.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    Metadata, Result, Sandbox, SandboxId, Timestamp,
    backoff::{Backoff, MEMBERS, STABLE_AFTER},
    clock::Clock,
    names::require,
    spec::{SandboxSpec, ShutdownPolicy, within},
    status::Condition,
    text::is_default,
};

const MAX_REPLICAS: u32 = 10_000;
/// Leaves room in a member's name for its suffix.
const MAX_NAME: usize = 116;

/// A number of like sandboxes: a ReplicaSet or a Deployment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Set {
    /// What is wanted.
    pub spec: SetSpec,
    /// What is so.
    pub status: SetStatus,
}

/// What is wanted of a set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct SetSpec {
    /// How many members it keeps.
    pub replicas: u32,
    /// What each member is.
    pub template: Template,
    /// How members of an earlier template are replaced.
    pub strategy: Strategy,
    /// How long a member has to be ready before it counts as available.
    #[serde(skip_serializing_if = "is_default")]
    pub min_ready_seconds: u32,
    /// Report a rollout that makes no progress for this long. Nothing is undone.
    #[serde(skip_serializing_if = "is_default")]
    pub progress_deadline_seconds: Option<u64>,
}

/// What each member of a set is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Template {
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// Its annotations.
    pub annotations: BTreeMap<String, String>,
    /// Its spec.
    pub spec: SandboxSpec,
}

/// How members of an earlier template are replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum Strategy {
    /// A few at a time. The default is 25% for both bounds.
    RollingUpdate {
        /// How many of `replicas` can be unavailable, rounded down.
        max_unavailable: Amount,
        /// How many members there can be above `replicas`, rounded up.
        max_surge: Amount,
    },
    /// All old ones are gone before a new one starts.
    Recreate,
}

impl Default for Strategy {
    fn default() -> Self {
        Self::RollingUpdate { max_unavailable: Amount::Percent(25), max_surge: Amount::Percent(25) }
    }
}

/// A number of members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Amount {
    /// This many.
    Count(u32),
    /// This share of `replicas`.
    Percent(u32),
}

impl Amount {
    fn hundredths(self, replicas: usize) -> usize {
        match self {
            Self::Count(count) => count.min(MAX_REPLICAS) as usize * 100,
            Self::Percent(percent) => percent.min(MAX_REPLICAS) as usize * replicas,
        }
    }
}

/// What is so of a set. Members that have ended or are being deleted do not count.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct SetStatus {
    /// How many members there are.
    pub replicas: u32,
    /// How many are of the current template.
    pub updated_replicas: u32,
    /// How many are ready.
    pub ready_replicas: u32,
    /// How many have been ready for long enough.
    pub available_replicas: u32,
    /// `Available`, `Progressing` and, while members cannot be made, `ReplicaFailure`.
    pub conditions: Vec<Condition>,
    rollout: Rollout,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Rollout {
    complete: bool,
    last_progress: Option<Timestamp>,
    /// The most available new members, and the fewest old ones, that it has had.
    best: (usize, usize),
    failures: Backoff,
    last_failure: String,
}

/// What a set wants done now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// How many members to make from the template.
    pub create: usize,
    /// Which members to delete.
    pub delete: Vec<SandboxId>,
    /// When to plan again, if no member changes before.
    pub deadline: Option<Timestamp>,
}

struct Member<'a> {
    sandbox: &'a Sandbox,
    available: bool,
}

impl SetSpec {
    pub(super) fn complete(&mut self, name: &str) -> Result<()> {
        require(
            name.len() <= MAX_NAME,
            "metadata.name",
            format_args!("it exceeds {MAX_NAME} bytes"),
        )?;
        let too_many = format_args!("{} is above {MAX_REPLICAS}", self.replicas);
        require(self.replicas <= MAX_REPLICAS, "spec.replicas", too_many)?;
        require(
            self.progress_deadline_seconds != Some(0),
            "spec.progressDeadlineSeconds",
            "has to be above 0",
        )?;
        if let Strategy::RollingUpdate { max_unavailable, max_surge } = self.strategy {
            let moves = max_unavailable.hundredths(1) + max_surge.hundredths(1) > 0;
            require(
                moves,
                "spec.strategy.rollingUpdate",
                "maxUnavailable and maxSurge cannot both be 0",
            )?;
        }
        let Template { labels, annotations, spec } = &mut self.template;
        let metadata = Metadata {
            labels: labels.clone(),
            annotations: annotations.clone(),
            ..Metadata::default()
        };
        // A member that removed itself would be replaced at once, unseen by the back-off.
        let removes = "a set removes its members itself";
        require(!spec.auto_remove, "spec.template.spec.autoRemove", removes)?;
        let expires =
            spec.shutdown_time.is_some() && spec.shutdown_policy == ShutdownPolicy::Delete;
        require(
            !expires,
            "spec.template.spec.shutdownPolicy",
            format_args!("{removes}; use Retain"),
        )?;
        spec.fill_defaults();
        within("spec.template", metadata.validate_labels().and_then(|()| spec.validate()))
    }

    /// How many members have to stay available, and how many there can be.
    fn bounds(&self) -> (usize, usize) {
        let replicas = self.replicas as usize;
        let Strategy::RollingUpdate { max_unavailable, max_surge } = self.strategy else {
            return (replicas, replicas);
        };
        let surge = max_surge.hundredths(replicas).div_ceil(100);
        let unavailable = (max_unavailable.hundredths(replicas) / 100).max(usize::from(surge == 0));
        (replicas.saturating_sub(unavailable), replicas + surge)
    }
}

impl Template {
    fn describes(&self, member: &Sandbox) -> bool {
        let metadata = &member.metadata;
        self.labels == metadata.labels
            && self.annotations == metadata.annotations
            && self.spec == member.spec
    }
}

impl Set {
    /// A set that has no members yet.
    pub fn new(spec: SetSpec) -> Self {
        Self { spec, status: SetStatus::default() }
    }

    pub(super) fn updated(&self, spec: SetSpec) -> Self {
        let mut status = self.status.clone();
        if spec != self.spec {
            status.rollout = Rollout::default();
            status.conditions.retain(|each| each.kind != "Progressing");
        }
        // Whoever waits for the rollout must not take the last one's end for it.
        if spec.template != self.spec.template {
            status.updated_replicas = 0;
        }
        Self { spec, status }
    }

    /// Notes that a member ended, or could not be made. The next one then waits a little longer.
    pub fn note_failure(&mut self, why: &str, now: Timestamp) {
        let rollout = &mut self.status.rollout;
        if now.since(rollout.failures.not_before) >= STABLE_AFTER {
            rollout.failures = Backoff::default();
        }
        rollout.failures.fail(now, MEMBERS);
        why.clone_into(&mut rollout.last_failure);
    }

    /// Decides what to do, given every member that is not gone, and brings the status up to date.
    /// The plan has to show in the members before the next call.
    pub fn plan(&mut self, members: &[&Sandbox], now: Timestamp) -> Plan {
        let clock = Clock::at(now);
        let staying =
            members.iter().copied().filter(|each| each.metadata.deletion_timestamp.is_none());
        let (ended, live): (Vec<_>, Vec<_>) =
            staying.partition(|each| each.status.phase.is_terminal());
        let (mut new, mut old): (Vec<_>, Vec<_>) = (live.into_iter())
            .map(|sandbox| Member { sandbox, available: self.is_available(sandbox, &clock) })
            .partition(|member| self.spec.template.describes(member.sandbox));
        if let Some(Sandbox { metadata, status, .. }) = ended.first() {
            let why =
                format!("member {} ended: {:?} {}", metadata.name, status.phase, status.message);
            self.note_failure(why.trim_end(), now);
        }
        self.report(&new, &old, &clock);

        // Those that serve least, and have served least long, go first.
        for group in [&mut new, &mut old] {
            group.sort_by_key(|Member { sandbox, available }| {
                (
                    *available,
                    sandbox.status.is_ready(),
                    Reverse(sandbox.metadata.creation_timestamp),
                )
            });
        }
        let replicas = self.spec.replicas as usize;
        let (min_available, max_members) = self.spec.bounds();
        let mut surplus: Vec<_> = new.drain(..new.len().saturating_sub(replicas)).collect();
        let (retiring, room) = match self.spec.strategy {
            Strategy::RollingUpdate { .. } => {
                let retiring = (old.len() + count_available(&new))
                    .saturating_sub(min_available)
                    .min(old.len());
                // After scaling down in mid-rollout, new members that do not serve yet give way.
                let places = max_members - (old.len() - retiring);
                surplus.extend(new.drain(..new.len().saturating_sub(places)));
                (retiring, places - new.len())
            }
            Strategy::Recreate => {
                let any_old = members.iter().any(|each| !self.spec.template.describes(each));
                (old.len(), if any_old { 0 } else { replicas })
            }
        };
        let missing = (replicas - new.len()).min(room);
        let may_create = missing > 0 && clock.reached(self.status.rollout.failures.not_before);
        let leaving = surplus.iter().chain(&old[..retiring]).map(|member| member.sandbox);
        Plan {
            create: if may_create { missing } else { 0 },
            delete: leaving.chain(ended).map(|sandbox| sandbox.metadata.uid).collect(),
            deadline: clock.alarm(),
        }
    }

    fn is_available(&self, member: &Sandbox, clock: &Clock) -> bool {
        let soak = Duration::from_secs(self.spec.min_ready_seconds.into());
        let mut conditions = member.status.conditions.iter();
        conditions.any(|each| {
            each.kind == "Ready" && each.status && clock.reached(each.last_transition_time + soak)
        })
    }

    fn report(&mut self, new: &[Member], old: &[Member], clock: &Clock) {
        let (replicas, available_new) = (self.spec.replicas as usize, count_available(new));
        let available = available_new + count_available(old);
        let status = &mut self.status;
        status.replicas = (new.len() + old.len()) as u32;
        status.updated_replicas = new.len() as u32;
        status.ready_replicas =
            new.iter().chain(old).filter(|each| each.sandbox.status.is_ready()).count() as u32;
        status.available_replicas = available as u32;

        let rollout = &mut status.rollout;
        rollout.complete |= old.is_empty() && available_new >= replicas;
        if rollout.last_progress.is_none() {
            rollout.best = (0, usize::MAX);
        }
        if !rollout.complete && (available_new > rollout.best.0 || old.len() < rollout.best.1) {
            rollout.best = (available_new.max(rollout.best.0), old.len().min(rollout.best.1));
            rollout.last_progress = Some(clock.now());
        }
        let deadline = self.spec.progress_deadline_seconds.zip(rollout.last_progress);
        let stalled = deadline.filter(|(seconds, at)| {
            !rollout.complete && clock.reached(*at + Duration::from_secs(*seconds))
        });
        let progressing = match stalled {
            Some((seconds, _)) => {
                let mut conditions =
                    new.iter().flat_map(|member| &member.sandbox.status.conditions);
                let holdup =
                    conditions.find(|each| !each.message.is_empty()).map(|each| &each.message);
                let holdup = holdup.unwrap_or(&rollout.last_failure);
                (false, "ProgressDeadlineExceeded", format!("no progress for {seconds}s: {holdup}"))
            }
            None if rollout.complete => (true, "NewReplicaSetAvailable", String::new()),
            None => (true, "ReplicaSetUpdated", String::new()),
        };
        let availability = match available >= self.spec.bounds().0 {
            true => (true, "MinimumReplicasAvailable", String::new()),
            false => (
                false,
                "MinimumReplicasUnavailable",
                format!("{available} of {replicas} are available"),
            ),
        };
        let failing = new.len() < replicas && !clock.reached(rollout.failures.not_before);
        let failure =
            failing.then(|| ("ReplicaFailure", (true, "BackOff", rollout.last_failure.clone())));
        let conditions =
            [("Available", availability), ("Progressing", progressing)].into_iter().chain(failure);
        status.conditions = conditions
            .map(|(kind, (holds, reason, message))| {
                Condition::following(&status.conditions, kind, holds, clock.now())
                    .because(reason, &message)
            })
            .collect();
    }
}

fn count_available(members: &[Member]) -> usize {
    members.iter().filter(|member| member.available).count()
}
