//! The life of a template's builds: requested, started, finished, and collected.
//!
//! A build's record changes under the lock of its namespace's templates, and its snapshot exists
//! before the record says that it is ready. [`App::sweep_builds`] mends what a crash leaves between.

mod parent;
mod runner;
mod steps;
mod trial;

use std::{collections::HashSet, sync::Arc, time::Duration};

use axum::http::StatusCode;
use cubelet_build::BuildOptions;
use cubelet_sandbox_core::{
    Namespace, Result, Selector,
    object::{Kind, Object},
    spec::{Container, SandboxSpec},
};
use cubelet_service::WARM_START;

pub(crate) use self::runner::Recipe;
use crate::{
    api_key::Key,
    app::App,
    clock::now,
    crypto::{hex, random},
    error::{ApiError, ApiResult},
    live_builds::{Level, LiveBuild},
    snapshots::is_usable,
    template_store::{
        Build, MAX_UNTAGGED_BUILDS, Reason, Status, TEMPLATE_LABEL, Template, not_found,
        template_id,
    },
};

/// How long a build may wait to be started.
const WAITING_TIMEOUT: Duration = Duration::from_secs(40 * 60);
/// How many builds of one template may be waiting or running.
const MAX_UNFINISHED: usize = 100;
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const CANCELLED: &str = "the build was cancelled by a newer one with the same tag";

fn uuid() -> Result<String> {
    let mut bytes = random::<16>()?;
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
    Ok([0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex(&bytes[part])).join("-"))
}

/// Not 404, as on E2B.
pub(crate) fn no_such_build(id: &str) -> ApiError {
    ApiError::invalid(format_args!("build '{id:.64}' not found"))
}

impl App {
    /// A spec with the limits that a build's steps and sandboxes get.
    pub(crate) fn sized_spec(
        &self,
        cpus: Option<u64>,
        memory_mib: Option<u64>,
    ) -> ApiResult<SandboxSpec> {
        let mut spec = SandboxSpec::new(Container::default());
        self.sizes.apply(&mut spec, cpus, memory_mib)?;
        spec.containers[0].resources.limits.ephemeral_storage.clone_from(&self.settings.disk);
        Ok(spec)
    }

    /// The template that a caller's reference names, or a 404.
    pub(crate) async fn template(&self, namespace: &Namespace, name: &str) -> ApiResult<Template> {
        Ok(self.templates.look_up(namespace, name).await?.ok_or_else(|| not_found(name))?.0)
    }

    /// Each build runs a sandbox, so a key's quota of those limits its builds too. Harbor looks for
    /// the words of this error, and then waits.
    fn check_concurrency(&self, key: &Key) -> ApiResult<()> {
        let sandboxes = key.max_sandboxes.unwrap_or(self.settings.max_sandboxes);
        let (namespace, max) = (&key.namespace, self.settings.max_concurrent_builds.min(sandboxes));
        if self.live_builds.running(namespace) < max {
            return Ok(());
        }
        Err(ApiError::over_limit(format_args!(
            "namespace {namespace} has reached the maximum number of concurrent template builds \
             ({max}); wait for one to finish"
        )))
    }

    /// Makes room for one more build in a namespace, at the cost of builds that no tag needs. The
    /// caller holds the lock.
    async fn make_room_for_build(&self, namespace: &Namespace) -> ApiResult<()> {
        let (mut all, max) = (self.templates.list(namespace).await?, self.settings.max_builds);
        let mut count: usize = all.iter().map(|(_, it)| it.builds.len()).sum();
        all.sort_by_key(|(_, it)| it.updated_at);
        for (_, mut template) in all {
            let pruned = if count >= max { template.prune(0) } else { break };
            if !pruned.is_empty() {
                self.templates.save(namespace, &template, None).await?;
                self.expire_builds(namespace, &pruned).await?;
                count -= pruned.len();
            }
        }
        if count < max {
            return Ok(());
        }
        let why = format_args!(
            "namespace {namespace} has reached its quota of {max} builds; delete some templates"
        );
        Err(ApiError::new(StatusCode::FORBIDDEN, why))
    }

    /// Adds a waiting build to a template, which is made if need be. The build is its last.
    pub(crate) async fn request_build(
        &self,
        key: &Key,
        name: &str,
        tags: &[String],
        spec: &SandboxSpec,
    ) -> ApiResult<Template> {
        let namespace = &key.namespace;
        let _guard = self.templates.lock(namespace).await;
        self.check_concurrency(key)?;
        self.make_room_for_build(namespace).await?;
        let (time, size) = (now(), self.sizes.of(spec));
        let mut template =
            self.templates.find(namespace, name).await?.unwrap_or_else(|| Template {
                id: template_id(namespace, name),
                name: name.to_owned(),
                created_at: time,
                ..Template::default()
            });
        if template.builds.iter().filter(|it| !it.is_finished()).count() >= MAX_UNFINISHED {
            let why = format_args!("template '{name}' has {MAX_UNFINISHED} unfinished builds");
            return Err(ApiError::over_limit(why));
        }
        let build = Build {
            id: uuid()?,
            created_at: time,
            updated_at: time,
            cpus: size.cpus,
            memory_mib: size.memory_bytes >> 20,
            disk_mib: size.disk_bytes >> 20,
            ..Build::default()
        };
        template.assign(tags, &build.id, time)?;
        template.builds.push(build);
        template.build_count += 1;
        self.save_template(namespace, &mut template, None).await?;
        Ok(template)
    }

    /// Starts a waiting build in the background. `request` is the hash of what the caller sent.
    pub(crate) async fn start_build(
        self: &Arc<Self>,
        key: &Key,
        (name, id): (&str, &str),
        recipe: Recipe,
        request: String,
    ) -> ApiResult<()> {
        let namespace = &key.namespace;
        let _guard = self.templates.lock(namespace).await;
        let mut template = self.template(namespace, name).await?;
        let build = template.build_mut(id).ok_or_else(|| no_such_build(id))?;
        if build.status != Status::Waiting {
            return Err(ApiError::invalid(format_args!("build {id} is not waiting to be started")));
        }
        self.check_concurrency(key)?;
        let mut options = BuildOptions::new(namespace.clone());
        let spec = self.sized_spec(Some(build.cpus), Some(build.memory_mib))?;
        options.resources.clone_from(&spec.containers[0].resources);
        (build.status, build.updated_at) = (Status::Building, now());
        let build = build.clone();
        self.templates.save(namespace, &template, None).await?;

        // An earlier build of the same steps goes on, since this one shares its work.
        let earlier = template.superseded_by(id).into_iter();
        for other in earlier.filter_map(|other| self.live_builds.get(&other)) {
            if other.request != request || recipe.is_forced() {
                other.cancel.cancel();
            }
        }
        let (app, namespace) = (self.clone(), namespace.clone());
        let live = self.live_builds.add(&namespace, id, request);
        self.spawn(async move {
            let run = Box::pin(app.run_build((&template.id, &build), recipe, options, &live));
            let outcome = live.cancel.run_until_cancelled(run).await;
            let reason = outcome.unwrap_or_else(|| Err(Reason::new("", CANCELLED))).err();
            let _guard = app.templates.lock(&namespace).await;
            let stored = app.finish_build(&namespace, (&template.id, &build), reason, &live).await;
            if let Err(error) = stored {
                tracing::warn!(?error, build = build.id, "cannot store the result of a build");
            }
            app.live_builds.end(&live);
        });
        Ok(())
    }

    /// The log is complete before the status says so, since the SDKs then read it to its end.
    async fn finish_build(
        &self,
        namespace: &Namespace,
        (template_id, build): (&str, &Build),
        reason: Option<Reason>,
        live: &LiveBuild,
    ) -> ApiResult<()> {
        let seconds = now().since(build.updated_at).as_secs_f64();
        match &reason {
            Some(Reason { step, message }) => live.log(Level::Error, step, message.clone()),
            None => live.log(Level::Info, "", format!("the build took {seconds:.1} s")),
        }
        let (template, is_ready) = (template_id, reason.is_none());
        tracing::info!(%namespace, template, build = build.id, is_ready, "a template's build ended");
        let mut template = self.templates.find(namespace, template_id).await?.unwrap_or_default();
        let Some(own) = template.build_mut(&build.id) else {
            return self.expire_builds(namespace, std::slice::from_ref(build)).await;
        };
        own.finish(reason, now());
        template.updated_at = now();
        self.save_template(namespace, &mut template, Some((&build.id, live.stored_log()))).await
    }

    /// Stores a template without the old builds that no tag needs. The caller holds the lock.
    pub(crate) async fn save_template(
        &self,
        namespace: &Namespace,
        template: &mut Template,
        log: Option<(&str, Vec<u8>)>,
    ) -> ApiResult<()> {
        let pruned = template.prune(MAX_UNTAGGED_BUILDS);
        self.templates.save(namespace, template, log).await?;
        self.expire_builds(namespace, &pruned).await
    }

    async fn expire_builds(&self, namespace: &Namespace, builds: &[Build]) -> ApiResult<()> {
        let names: HashSet<_> = builds.iter().map(Build::snapshot).collect();
        let mut snapshots = self.templates.snapshots(namespace).await?;
        snapshots.retain(|it| names.contains(&it.metadata.name));
        self.expire_snapshots(&snapshots).await
    }

    /// Deletes a template and cancels its builds. Returns whether there was one.
    pub(crate) async fn delete_template(
        &self,
        namespace: &Namespace,
        name: &str,
    ) -> ApiResult<bool> {
        let _guard = self.templates.lock(namespace).await;
        let Some((template, _)) = self.templates.look_up(namespace, name).await? else {
            return Ok(false);
        };
        let mut names: HashSet<_> = template.builds.iter().map(Build::snapshot).collect();
        let snapshots =
            self.service.objects(Kind::Snapshot, namespace, &Selector::default()).await?;
        let all = snapshots.iter().map(|it| &it.metadata);
        let own = all.clone().filter(|it| names.contains(&it.name));
        let ids: HashSet<_> = own.map(|it| it.uid.to_string()).collect();
        let warm = all.filter(|it| it.labels.get(WARM_START).is_some_and(|id| ids.contains(id)));
        names.extend(warm.map(|it| it.name.clone()));
        for entry in self.sandboxes.in_namespace(namespace).await? {
            if entry.sandbox.spec.snapshot(namespace).is_some_and(|it| names.contains(&it.name)) {
                let (name, id) = (&template.name, entry.id());
                let why = format_args!("cannot delete template '{name}': sandbox {id} uses it");
                return Err(ApiError::invalid(why));
            }
        }
        self.templates.delete(namespace, &template.id).await?;
        let running = template.builds.iter().filter_map(|it| self.live_builds.get(&it.id));
        running.for_each(|it| it.cancel.cancel());
        self.expire_builds(namespace, &template.builds).await.map(|()| true)
    }

    /// Fails the builds that nothing runs or starts any more, stores the counts of creates, and
    /// removes the snapshots, logs and uploads that nothing needs.
    pub(crate) async fn sweep_builds(&self, is_start: bool) {
        self.live_builds.forget_old();
        let uploads = self.uploads.collect(is_start).await.map_err(ApiError::from);
        if let Err(error) = self.sweep_templates().await.and(uploads) {
            tracing::warn!(?error, "cannot clean up after template builds");
        }
    }

    /// One template's failure does not stop the sweep of the others.
    async fn sweep_templates(&self) -> ApiResult<()> {
        // Listed first, so that each snapshot's build is in the records that are read next.
        let snapshots = self.templates.snapshots(&Namespace::default()).await?;
        let (mut needed, mut outcome) = (HashSet::new(), Ok(()));
        for (metadata, template) in self.templates.list(&Namespace::default()).await? {
            if template.builds.iter().any(|it| !it.is_finished())
                || self.templates.spawns(&template) != template.spawns
            {
                outcome = outcome.and(self.sweep_template(&metadata.namespace, &template.id).await);
            }
            let ready = template.builds.iter().filter(|it| it.status == Status::Ready);
            needed.extend(ready.map(Build::snapshot));
        }
        let mut orphans = Vec::new();
        for it in snapshots {
            if !needed.contains(&it.metadata.name) && is_usable(&it) && self.is_orphan(&it).await {
                orphans.push(it);
            }
        }
        outcome.and(self.expire_snapshots(&orphans).await)
    }

    /// Whether a snapshot's build has failed or is gone. A damaged record keeps its snapshots.
    async fn is_orphan(&self, snapshot: &Object) -> bool {
        let own = &snapshot.metadata;
        let found = self.templates.find(&own.namespace, &own.labels[TEMPLATE_LABEL]).await;
        let needs = |build: &Build| build.status != Status::Error && build.snapshot() == own.name;
        found.is_ok_and(|template| !template.is_some_and(|it| it.builds.iter().any(needs)))
    }

    async fn sweep_template(&self, namespace: &Namespace, id: &str) -> ApiResult<()> {
        let _guard = self.templates.lock(namespace).await;
        let Some(before) = self.templates.find(namespace, id).await? else {
            return Ok(());
        };
        let mut template = before.clone();
        template.spawns = template.spawns.plus(self.templates.take_spawns(id));
        for build in &mut template.builds {
            let is_running = self.live_builds.get(&build.id).is_some_and(|it| it.is_running());
            let why = match build.status {
                Status::Building if !is_running => {
                    "the build was cut off: the server stopped, or could not store its result"
                }
                Status::Waiting if now().since(build.created_at) > WAITING_TIMEOUT => {
                    "the build was not started within 40 minutes"
                }
                _ => continue,
            };
            build.finish(Some(Reason::new("", why)), now());
        }
        if template != before {
            self.save_template(namespace, &mut template, None).await?;
        }
        Ok(())
    }

    pub(crate) async fn keep_sweeping_builds(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            self.sweep_builds(false).await;
        }
    }
}
