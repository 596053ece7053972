//! Prometheus metrics.

pub(crate) mod gauges;
mod usage;

use std::{
    collections::{BTreeMap, HashSet},
    time::{Duration, Instant},
};

use cubelet_gc_policy::{AdmissionError, Shortage, Signal};
use cubelet_sandbox_core::{Metadata, Source};
use parking_lot::Mutex;
use prometheus_client::{
    encoding::prometheus_text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

/// Bounds the cardinality: a namespace costs nothing to create, and its series stay for good.
const MAX_NAMESPACES: usize = 256;
const OTHER_NAMESPACE: &str = "_other";

type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Counter>;
type Gauges = Family<Labels, Gauge>;
type Histograms = Family<Labels, Histogram>;

/// An operation that is counted by its result, timed, or both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Operation {
    Creation,
    Clone,
    Pause,
    Resume,
    Update,
    Deletion,
    Snapshot,
    Claim,
    RouteSync,
    ClaimCall,
    PauseCall,
    ResumeCall,
    DeleteCall,
}

/// Each operation's help text, counter and histogram. The names lack `sandbox_` and their unit.
#[rustfmt::skip]
const OPERATIONS: [(Operation, &str, &str, &str); 13] = [
    (Operation::Creation, "Sandboxes that were made, up to their start", "creation", "creation"),
    (Operation::Clone, "Sandboxes that were requested from a snapshot", "clone", "clone"),
    (Operation::Pause, "Freezes of a sandbox", "pause", "pause"),
    (Operation::Resume, "Thaws of a sandbox", "resume", "resume"),
    (Operation::Update, "Changes to a sandbox in place", "", "inplace_update"),
    (Operation::Deletion, "Deletions, from the mark to the end of cleanup", "", "deletion"),
    (Operation::Snapshot, "Snapshots that were taken", "snapshot", "snapshot"),
    (Operation::Claim, "Claims, up to their sandboxes being ready", "claim", "claim"),
    (Operation::RouteSync, "Changes to a proxy's routes", "route_sync", "route_sync"),
    (Operation::ClaimCall, "Calls that make a claim", "claim_creation_responses", ""),
    (Operation::PauseCall, "Calls that pause a sandbox", "pause_responses", ""),
    (Operation::ResumeCall, "Calls that resume a sandbox", "resume_responses", ""),
    (Operation::DeleteCall, "Calls that delete a sandbox", "delete_responses", "delete"),
];

pub(crate) struct Metrics {
    registry: Registry,
    pub(crate) gc: GcMetrics,
    namespaces: Mutex<HashSet<String>>,
    operations: BTreeMap<Operation, (Option<Counters>, Option<Histograms>)>,
    steps: Histograms,
    claim_retries: Histograms,
    set_claims: Counters,
    members_created: Counters,
    members_claimed: Counters,
    claims_expired: Counters,
    stalls: Counters,
    pub(crate) event_retries: Counter,
}

/// From 0.3 ms to 41 s, doubling, with 0.02 s among them.
fn durations() -> Histograms {
    Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.02 / 64.0, 2.0, 18)))
}

fn with_result(mut labels: Labels, succeeded: bool) -> Labels {
    labels.push(("result", if succeeded { "success" } else { "failure" }.to_owned()));
    labels
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let mut registry = Registry::default();
        let operations = OPERATIONS.map(|(operation, help, counter, histogram)| {
            let counter = (!counter.is_empty()).then(|| {
                register(&mut registry, &format!("sandbox_{counter}"), help, Counters::default())
            });
            let histogram = (!histogram.is_empty()).then(|| {
                let name = format!("sandbox_{histogram}_duration_seconds");
                register(&mut registry, &name, help, durations())
            });
            (operation, (counter, histogram))
        });
        let tries: Histograms =
            Family::new_with_constructor(|| Histogram::new([0.0, 1.0, 2.0, 4.0, 8.0, 16.0, 64.0]));
        let help = "How often a claim chose again";
        let claim_retries = register(&mut registry, "sandbox_claim_retries", help, tries);
        let (name, help) = ("cubelet_workflow_step_duration_seconds", "Steps of workflows");
        let steps = register(&mut registry, name, help, durations());
        let (name, counter) = ("cubelet_event_queue_retries", Counter::default());
        let help = "Runtime events whose handling failed, and is tried again";
        let event_retries = register(&mut registry, name, help, counter);
        let mut counters = |name, help| register(&mut registry, name, help, Counters::default());
        Self {
            namespaces: Mutex::default(),
            operations: operations.into(),
            set_claims: counters("sandboxset_claims", "Claims on sets"),
            members_created: counters("sandboxset_sandboxes_created", "Members that a set made"),
            members_claimed: counters("sandboxset_sandboxes_claimed", "Members that claims took"),
            claims_expired: counters("sandboxclaim_expired", "Claims whose TTL ended"),
            stalls: counters(
                "sandbox_progress_deadline_exceeded",
                "Sandboxes and sets that passed their progress deadline",
            ),
            claim_retries,
            steps,
            event_retries,
            gc: GcMetrics::new(&mut registry),
            registry,
        }
    }

    /// Every metric, and then `gauges`, in Prometheus' text format.
    pub(crate) fn encode(&self, gauges: &Registry) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &self.registry).and_then(|()| encode(&mut text, gauges));
        text
    }

    fn namespace_label<'a>(&self, namespace: &'a str) -> &'a str {
        let is_valid = || {
            let mut checked = Metadata::default();
            (checked.name, checked.namespace) = ("any".into(), namespace.into());
            checked.validate().is_ok()
        };
        let mut known = self.namespaces.lock();
        if !known.contains(namespace) && known.len() < MAX_NAMESPACES && is_valid() {
            known.insert(namespace.to_owned());
        }
        if known.contains(namespace) { namespace } else { OTHER_NAMESPACE }
    }

    fn labels(&self, Metadata { namespace, source, .. }: &Metadata) -> Labels {
        vec![
            ("namespace", self.namespace_label(namespace).to_owned()),
            ("source", source.to_string()),
        ]
    }

    fn labels_of_set(&self, set: &Metadata) -> Labels {
        [self.labels(set), vec![("name", set.name.to_string())]].concat()
    }

    /// Counts an operation by its result, and times it if it succeeded.
    pub(crate) fn count(
        &self,
        operation: Operation,
        about: &Metadata,
        began: Instant,
        succeeded: bool,
    ) {
        let ((counter, histogram), labels) = (&self.operations[&operation], self.labels(about));
        if let Some(histogram) = histogram.as_ref().filter(|_| succeeded) {
            histogram.get_or_create(&labels).observe(began.elapsed().as_secs_f64());
        }
        if let Some(counter) = counter {
            counter.get_or_create(&with_result(labels, succeeded)).inc();
        }
    }

    pub(crate) fn step(&self, name: &str, source: Source, took: Duration) {
        let labels = vec![("source", source.to_string()), ("step", name.to_owned())];
        self.steps.get_or_create(&labels).observe(took.as_secs_f64());
    }

    pub(crate) fn claimed(&self, claim: &Metadata, began: Instant, retries: u32, succeeded: bool) {
        self.count(Operation::Claim, claim, began, succeeded);
        let labels = self.labels(claim);
        self.claim_retries.get_or_create(&labels).observe(retries.into());
        self.set_claims.get_or_create(&with_result(labels, succeeded)).inc();
    }

    pub(crate) fn claim_expired(&self, claim: &Metadata) {
        self.claims_expired.get_or_create(&self.labels(claim)).inc();
    }

    pub(crate) fn stalled(&self, about: &Metadata) {
        self.stalls.get_or_create(&self.labels(about)).inc();
    }

    pub(crate) fn members_created(&self, set: &Metadata, count: usize) {
        self.members_created.get_or_create(&self.labels_of_set(set)).inc_by(count as u64);
    }

    pub(crate) fn members_claimed(&self, set: &Metadata, count: usize) {
        self.members_claimed.get_or_create(&self.labels_of_set(set)).inc_by(count as u64);
    }

    pub(crate) fn forget_set(&self, set: &Metadata) {
        self.members_created.remove(&self.labels_of_set(set));
        self.members_claimed.remove(&self.labels_of_set(set));
    }
}

fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

/// Metrics of garbage collection, eviction and admission. Every label has a few fixed values.
#[derive(Default)]
pub(crate) struct GcMetrics {
    removed: Counters,
    freed: Counters,
    failures: Counters,
    refusals: Counters,
    pressure: Gauges,
    pub(crate) rotations: Counter,
}

impl GcMetrics {
    fn new(registry: &mut Registry) -> Self {
        let new = Self::default();
        for (name, help, counters) in [
            ("cubelet_gc_freed_bytes", "Bytes of disk that cleanup freed", &new.freed),
            ("cubelet_gc_failures", "Removals that failed", &new.failures),
            ("cubelet_admission_refusals", "Times that a sandbox did not fit", &new.refusals),
            ("cubelet_gc_removed", "Things that were collected or evicted", &new.removed),
        ] {
            registry.register(name, help, counters.clone());
        }
        let help = "Log files that were rotated";
        registry.register("cubelet_log_rotations", help, new.rotations.clone());
        let help = "Whether the node is below an eviction threshold";
        registry.register("cubelet_node_pressure", help, new.pressure.clone());
        new
    }

    pub(crate) fn count_removal(&self, kind: &str, reason: &str, bytes: u64) {
        let kind = ("kind", kind.to_owned());
        self.removed.get_or_create(&vec![kind.clone(), ("reason", reason.to_owned())]).inc();
        self.freed.get_or_create(&vec![kind]).inc_by(bytes);
    }

    pub(crate) fn count_failure(&self, kind: &str) {
        self.failures.get_or_create(&vec![("kind", kind.to_owned())]).inc();
    }

    pub(crate) fn count_refusal(&self, refusal: &AdmissionError) {
        let reason = match refusal {
            AdmissionError::Pressure(shortage) => shortage.signal.to_string(),
            AdmissionError::Cpu { .. } => "cpu".to_owned(),
            _ => "memory".to_owned(),
        };
        self.refusals.get_or_create(&vec![("reason", reason)]).inc();
    }

    pub(crate) fn count_quota_refusal(&self) {
        self.refusals.get_or_create(&vec![("reason", "quota".to_owned())]).inc();
    }

    pub(crate) fn show_pressure(&self, shortages: &[Shortage]) {
        for signal in Signal::ALL {
            let is_short = shortages.iter().any(|shortage| shortage.signal == *signal);
            self.pressure.get_or_create(&vec![("signal", signal.to_string())]).set(is_short.into());
        }
    }
}
