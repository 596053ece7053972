//! Finds the snapshots that templates' sandboxes go on from, and retires those that are out of date.
//!
//! Such a snapshot is a cache: it is made when it is first needed, and can be removed at any time.

use std::{collections::HashMap, sync::Arc, time::Duration};

use cubelet_sandbox_core::{
    Digest, Error, Name, Namespace, Result, SandboxId,
    adapter::{Feature, PullContext},
    object::{Body, Kind, Object},
    spec::{PullPolicy, SandboxSpec},
};
use cubelet_service::{CreateRequest, SnapshotRequest, WARM_START};
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared, ready},
};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;

use crate::{Adapters, EventRecorder, ObjectRegistry, now, objects::as_snapshot};

/// The annotations of a snapshot with the digests of its template, and of all that it was made from.
const TEMPLATE_VERSION: &str = "cubelet.dev/warm-start-template";
const INPUTS: &str = "cubelet.dev/warm-start-inputs";
/// How many sizes of a template start warm in each namespace.
const MAX_SIZES: usize = 8;
/// How long sandboxes start cold after a failure, before it is tried again beside them.
const RETRY_DELAY: Duration = Duration::from_secs(300);

/// What a snapshot is made from.
#[derive(Clone)]
pub(crate) struct Recipe {
    pub(crate) template: Arc<Object>,
    pub(crate) namespace: Namespace,
    /// The spec of the sandbox that is saved.
    pub(crate) source: SandboxSpec,
    inputs: String,
}

pub(crate) type Attempt = Shared<BoxFuture<'static, Result<()>>>;

/// The state of a snapshot that does not exist.
pub(crate) enum Pending {
    Making(Attempt),
    Failed { template: SandboxId, error: Error, at: Instant },
}

pub(crate) struct WarmStartController {
    pub(crate) objects: Arc<ObjectRegistry>,
    pub(crate) adapters: Arc<Adapters>,
    pub(crate) events: Arc<EventRecorder>,
    /// By the digest of the inputs.
    pub(crate) pending: Mutex<HashMap<String, Pending>>,
}

fn digest(value: &impl Serialize) -> String {
    let json = serde_json::to_vec(value).expect("specs are plain data");
    let hash = ring::digest::digest(&ring::digest::SHA256, &json);
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_usable(object: &Object) -> bool {
    object.metadata.deletion_timestamp.is_none()
        && as_snapshot(object).is_none_or(|snapshot| snapshot.check_usable(now()).is_ok())
}

fn version_of(template: &Object) -> String {
    match &template.body {
        Body::Template(own) => digest(&(&own.spec, &own.status.snapshot_name)),
        _ => String::new(),
    }
}

impl Recipe {
    pub(crate) fn snapshot_request(&self) -> SnapshotRequest {
        let mut request = SnapshotRequest::default();
        request.memory = true;
        request.labels.insert(WARM_START.to_owned(), self.template.metadata.uid.to_string());
        request.annotations.insert(TEMPLATE_VERSION.to_owned(), version_of(&self.template));
        request.annotations.insert(INPUTS.to_owned(), self.inputs.clone());
        request
    }

    fn has_size_of(&self, snapshot: &Object) -> bool {
        let size = |it: &SandboxSpec| (it.containers[0].resources.clone(), it.network.trust_proxy);
        as_snapshot(snapshot).is_some_and(|it| size(&it.status.source.spec) == size(&self.source))
    }
}

impl WarmStartController {
    /// `None` if the request has to start cold.
    pub(crate) async fn recipe(&self, request: &CreateRequest) -> Option<Recipe> {
        let (key, declared) = request.warm_start()?;
        let source = declared.warm_start_source(&request.spec)?;
        let (template, namespace) = (self.objects.find(key).ok()?, &request.metadata.namespace);
        let namespace = if namespace.is_empty() { &key.namespace } else { namespace }.clone();
        self.with_inputs(Recipe { template, namespace, source, inputs: String::new() }).await
    }

    /// Brings the digest of a recipe up to date.
    pub(crate) async fn with_inputs(&self, recipe: Recipe) -> Option<Recipe> {
        let Recipe { template, namespace, source, .. } = &recipe;
        let class = self.adapters.class(&source.runtime_class_name).ok()?;
        class.require(Feature::Checkpoints).ok()?;
        let base = match source.snapshot(namespace) {
            Some(key) => Digest::from(self.objects.find(&key).ok()?.metadata.uid.to_string()),
            None => {
                let (image, context) = (&source.containers[0].image, PullContext::default());
                let found =
                    class.images.acquire(image, PullPolicy::Never, None, Arc::new(drop), &context);
                found.await.map(|image| image.id).unwrap_or_default()
            }
        };
        let data = source.references().map(|(kind, name)| self.objects.data(kind, namespace, name));
        let data = Vec::from_iter(data);
        let data = Vec::from_iter(data.iter().map(Option::as_deref));
        let inputs = digest(&(template.metadata.uid, namespace, source, base, data));
        Some(Recipe { inputs, ..recipe })
    }

    /// The snapshots of a recipe's template in its namespace.
    fn siblings(&self, recipe: &Recipe) -> Vec<Arc<Object>> {
        let (mut all, id) =
            (self.objects.of_kind(Kind::Snapshot), recipe.template.metadata.uid.to_string());
        all.retain(|it| {
            let own = &it.metadata;
            own.namespace == recipe.namespace
                && own.labels.get(WARM_START) == Some(&id)
                && is_usable(it)
        });
        all
    }

    pub(crate) fn find(&self, recipe: &Recipe) -> Option<Name> {
        let mut all = self.siblings(recipe).into_iter();
        let found = all.find(|it| it.metadata.annotations.get(INPUTS) == Some(&recipe.inputs))?;
        Some(found.metadata.name.clone())
    }

    /// Returns once a recipe's snapshot exists. Of all who ask, one starts `make`.
    pub(crate) fn ensure(&self, recipe: &Recipe, make: impl FnOnce() -> Attempt) -> Attempt {
        let (mut pending, done) = (self.pending.lock(), |result| ready(result).boxed().shared());
        match pending.get_mut(&recipe.inputs) {
            Some(Pending::Making(attempt)) => return attempt.clone(),
            Some(Pending::Failed { error, at, .. }) => {
                if at.elapsed() >= RETRY_DELAY {
                    *at = Instant::now();
                    drop(make());
                }
                return done(Err(error.clone()));
            }
            None if self.find(recipe).is_some() => return done(Ok(())),
            None => {}
        }
        if self.siblings(recipe).iter().filter(|it| !recipe.has_size_of(it)).count() >= MAX_SIZES {
            let why = format_args!("{MAX_SIZES} other sizes of it start warm already");
            return done(Err(Error::precondition(why)));
        }
        let attempt = make();
        pending.insert(recipe.inputs.clone(), Pending::Making(attempt.clone()));
        attempt
    }

    /// Notes how the making or the use of a snapshot went. Only the one that was `made` stays for its
    /// size.
    pub(crate) async fn conclude(&self, recipe: &Recipe, made: Result<Name>) -> Result<()> {
        let mut replaced = self.siblings(recipe);
        replaced.retain(|it| recipe.has_size_of(it) && made.as_ref() != Ok(&it.metadata.name));
        self.retire(&replaced).await;
        let (mut pending, template) = (self.pending.lock(), &recipe.template.metadata);
        match made {
            Ok(_) => {
                pending.remove(&recipe.inputs);
                Ok(())
            }
            Err(error) => {
                let message =
                    format!("its sandboxes in namespace {} start cold: {error}", recipe.namespace);
                self.events.warning(template, "WarmStartFailed", &message);
                let failed = Pending::Failed {
                    template: template.uid,
                    error: error.clone(),
                    at: Instant::now(),
                };
                pending.insert(recipe.inputs.clone(), failed);
                Err(error)
            }
        }
    }

    async fn retire(&self, snapshots: &[Arc<Object>]) {
        if !snapshots.is_empty() {
            let mut edit = self.objects.edit().await;
            snapshots
                .iter()
                .filter_map(|it| self.objects.refetch(it))
                .for_each(|it| edit.retire(&it));
            edit.save();
            self.objects.snapshots_changed.notify_one();
        }
    }

    /// Retires the snapshots of templates that have changed or gone, until the shutdown.
    pub(crate) async fn run(self: Arc<Self>) {
        let mut changes = self.objects.changes();
        while changes.next().await.is_some() {
            let all =
                [Kind::Snapshot, Kind::Template].map(|kind| self.objects.of_kind(kind)).concat();
            let mut warm = Vec::from_iter(
                all.iter().filter(|it| it.metadata.labels.contains_key(WARM_START)).cloned(),
            );
            if warm.is_empty() && self.pending.lock().is_empty() {
                continue;
            }
            let usable = all.iter().filter(|it| is_usable(it));
            let usable: HashMap<_, _> = usable.map(|it| (it.metadata.uid, it)).collect();
            self.pending.lock().retain(|_, it| match it {
                Pending::Failed { template, at, .. } => {
                    usable.contains_key(template) && at.elapsed() < RETRY_DELAY * 100
                }
                Pending::Making(_) => true,
            });
            warm.retain(|snapshot| {
                let own = &snapshot.metadata;
                let template = own.labels[WARM_START].parse().ok().and_then(|id| usable.get(&id));
                let version = template.map(|it| version_of(it));
                let is_current =
                    version.is_some() && version.as_ref() == own.annotations.get(TEMPLATE_VERSION);
                as_snapshot(snapshot).is_some() && is_usable(snapshot) && !is_current
            });
            self.retire(&warm).await;
        }
    }
}
