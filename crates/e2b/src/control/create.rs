//! The endpoint that creates a sandbox, or claims one from a warm set.

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use axum::{
    Json,
    http::{HeaderMap, StatusCode},
};
use cubelet_sandbox_core::{
    Error, ErrorKind, Origin, Sandbox, SandboxId,
    object::ClaimSpec,
    spec::{self, ClaimRef, RestartPolicy, SandboxSpec, ShutdownPolicy, Volume, VolumeSource},
};
use cubelet_service::{CreateRequest, SandboxEdit};
use serde::Deserialize;
use serde_json::Value;

use super::{
    describe::{self, JsonResponse},
    lifecycle::check_retention,
    network, proxy_rules,
    request::ApiRequest,
};
use crate::{
    app::App,
    attributes::{Attributes, Idempotency, VolumeMount},
    clock::now,
    crypto::sha256,
    endings::Ending,
    error::{ApiError, ApiResult},
    lifecycle::{Deadline, READY_TIMEOUT},
    sandbox_table::SandboxEntry,
    templates::{ResolvedTemplate, no_such_template},
};

const MAX_METADATA_BYTES: usize = 64 << 10;
const MAX_MOUNTS: usize = 64;
/// The least time that a create gets. A shorter timeout is set only once the sandbox has started.
const START_TIMEOUT: Duration = Duration::from_secs(300);
/// The annotation of a claimed sandbox that no key can see yet.
const UNFINISHED: &str = "cubelet.dev/e2b-unfinished";
/// Marks the volumes that a caller asked for, among those of a template.
const VOLUME_PREFIX: &str = "e2b-volume-";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NewSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u64>,
    cpu_count: Option<u64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u64>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    #[serde(default)]
    network: Value,
    #[serde(default)]
    iam: Value,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    volume_mounts: Option<Vec<VolumeMount>>,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: bool,
}

impl NewSandbox {
    fn attributes(&self, timeout: Duration) -> ApiResult<Attributes> {
        let mut attributes = Attributes {
            template: self.template.clone(),
            metadata: self.metadata.clone().unwrap_or_default(),
            timeout_seconds: timeout.as_secs(),
            auto_pause: self.auto_pause == Some(true),
            auto_pause_drops_memory: self.auto_pause_memory == Some(false),
            auto_resume: self.auto_resume.as_ref().is_some_and(|it| it.enabled),
            paused_retention_seconds: check_retention(self.paused_retention_seconds)?,
            ingress: network::ingress(&self.network)?,
            egress: network::egress("network", &self.network)?,
            volume_mounts: self.volume_mounts.clone().unwrap_or_default(),
            ..Attributes::default()
        };
        attributes.egress.allow_internet_access = self.allow_internet_access;
        if attributes.auto_resume && attributes.auto_pause_drops_memory {
            return Err(ApiError::invalid("autoResume: needs a pause that keeps memory"));
        }
        let metadata = serde_json::to_vec(&attributes.metadata).map_err(Error::internal)?;
        if metadata.len() > MAX_METADATA_BYTES {
            return Err(ApiError::invalid("metadata: it exceeds 64 KiB"));
        }
        Ok(attributes)
    }
}

fn idempotency(headers: &HeaderMap, body: &[u8]) -> ApiResult<Option<Idempotency>> {
    let Some(key) = headers.get("idempotency-key") else { return Ok(None) };
    let key = key.to_str().ok().filter(|key| (1..=255).contains(&key.len()));
    let key = key.ok_or_else(|| ApiError::invalid("Idempotency-Key: give 1 to 255 characters"))?;
    Ok(Some(Idempotency { key: key.to_owned(), request: sha256(body) }))
}

/// The sandbox that an earlier request with this key made.
async fn created_before(
    request: &ApiRequest,
    wanted: &Idempotency,
) -> ApiResult<Option<Arc<SandboxEntry>>> {
    let mut entries = request.app.sandboxes.in_namespace(request.namespace()).await?.into_iter();
    let found = entries
        .find(|it| it.attributes.idempotency.as_ref().is_some_and(|it| it.key == wanted.key));
    match found {
        Some(entry) if entry.attributes.idempotency.as_ref() != Some(wanted) => Err(ApiError::new(
            StatusCode::UNPROCESSABLE_ENTITY,
            "Idempotency-Key: already used for another request",
        )),
        found => Ok(found),
    }
}

/// Replaces the volumes that an earlier caller mounted by those of this one.
async fn mount_volumes(
    request: &ApiRequest,
    mounts: &[VolumeMount],
    spec: &mut SandboxSpec,
) -> ApiResult<()> {
    spec.volumes.retain(|volume| !volume.name.starts_with(VOLUME_PREFIX));
    spec.containers[0].volume_mounts.retain(|mount| !mount.name.starts_with(VOLUME_PREFIX));
    let wrong = |why: &str| ApiError::invalid(format_args!("volumeMounts: {why}"));
    if mounts.len() > MAX_MOUNTS {
        return Err(wrong(&format!("give at most {MAX_MOUNTS}")));
    }
    for (index, VolumeMount { name, path }) in mounts.iter().enumerate() {
        let is_clean = |rest: &str| rest.split('/').all(|part| !matches!(part, "" | "." | ".."));
        if !path.strip_prefix('/').is_some_and(|rest| is_clean(rest.trim_end_matches('/'))) {
            return Err(wrong(&format!("{path:.200} is not an absolute path without . and ..")));
        }
        if mounts[..index].iter().any(|earlier| Path::new(&earlier.path) == Path::new(path)) {
            return Err(wrong(&format!("{path:.200} is used twice")));
        }
        let key = request.app.mountable(request.namespace(), name).await;
        let key = key.ok_or_else(|| wrong(&format!("there is no volume {name:.200}")))?;
        let (own, mut claim) = (format!("{VOLUME_PREFIX}{index}"), ClaimRef::default());
        claim.claim_name = key.name;
        spec.containers[0].volume_mounts.push(spec::VolumeMount::new(&own, path));
        spec.volumes.push(Volume::new(own, VolumeSource::PersistentVolumeClaim(claim)));
    }
    Ok(())
}

pub(super) async fn create(headers: HeaderMap, request: ApiRequest) -> JsonResponse {
    let (app, namespace) = (&request.app, request.namespace());
    let created =
        |it: &SandboxEntry| Ok((StatusCode::CREATED, Json(describe::detail(&request, it))));
    let body: NewSandbox = request.json()?;
    let timeout = app.timeout(body.timeout.filter(|seconds| *seconds > 0))?;
    let (idempotency, creator) = (idempotency(&headers, &request.body)?, Some(request.creator()));
    let mut attributes = Attributes { idempotency, creator, ..body.attributes(timeout)? };
    // Held until the new sandbox is in the sandbox table, where a retry finds it.
    let mut _guard = None;
    if let Some(wanted) = &attributes.idempotency {
        _guard = Some(app.locks.lock(format!("create {namespace} {}", wanted.key)).await);
        if let Some(entry) = created_before(&request, wanted).await? {
            return created(&entry);
        }
    }

    let ResolvedTemplate { request: mut create, warm_set, template_denials } =
        app.resolve_template(namespace, &body.template).await?;
    let (declared, spec) = (create.spec.clone(), &mut create.spec);
    app.sizes.apply(spec, body.cpu_count, body.memory_mb)?;
    network::apply((&attributes.egress, &body.network), template_denials, &mut spec.network)?;
    spec.network.identity_tokens.extend(proxy_rules::identity_tokens(&body.iam)?);
    // A warm set's programs have started without the proxy's CA.
    let lacks_trust = spec.network.decrypts() && !declared.network.trust_proxy;
    mount_volumes(&request, &attributes.volume_mounts, spec).await?;
    make_durable(spec);
    let is_as_declared = *spec == declared;
    spec.command_env.extend(body.env_vars.unwrap_or_default());
    create.metadata.namespace.clone_from(namespace);

    let reservation = request.reserve_quota().await?;
    (attributes.reservation_id, attributes.template_denials) = (reservation.id, template_denials);
    // A disk limit cannot be added to a sandbox that exists.
    let lacks_disk_limit = app.settings.disk.is_some()
        && declared.containers[0].resources.limits.ephemeral_storage.is_none();
    let can_claim = attributes.volume_mounts.is_empty() && !lacks_disk_limit && !lacks_trust;
    let entry = match warm_set.filter(|_| can_claim) {
        Some(set) => app.claim_warm(set, create, attributes, is_as_declared).await,
        None => app.create_cold(create, attributes).await,
    }?;
    created(&entry)
}

/// Lets a sandbox outlive a reboot of the machine, and the death of its first process.
fn make_durable(spec: &mut SandboxSpec) {
    if spec.restart_policy == RestartPolicy::Never {
        spec.restart_policy = RestartPolicy::OnFailure;
    }
    spec.containers[0].keep_files = true;
}

/// Starts a sandbox's timeout now.
fn start_timeout(attributes: &mut Attributes) -> Deadline {
    attributes.started_at = now();
    Deadline::running(attributes, now() + Duration::from_secs(attributes.timeout_seconds))
}

impl App {
    pub(super) async fn create_cold(
        &self,
        mut request: CreateRequest,
        mut attributes: Attributes,
    ) -> ApiResult<Arc<SandboxEntry>> {
        let spec = &mut request.spec;
        spec.termination_grace_period_seconds = Some(0);
        make_durable(spec);
        let first = &mut spec.containers[0];
        first.stay_up |= first.command.is_empty() && first.args.is_empty();
        let limits = &mut first.resources.limits;
        limits.ephemeral_storage = limits.ephemeral_storage.take().or(self.settings.disk.clone());
        let is_probed =
            |it: &spec::Container| it.readiness_probe.is_some() || it.startup_probe.is_some();
        request.ready_within = spec.all_containers().any(is_probed).then_some(READY_TIMEOUT);

        start_timeout(&mut attributes).set(spec);
        let is_short = Duration::from_secs(attributes.timeout_seconds) < START_TIMEOUT;
        if is_short {
            spec.shutdown_time = Some(now() + START_TIMEOUT);
        }
        attributes.write(&mut request.metadata.annotations);
        let (name, image) = (&attributes.template, request.spec.containers[0].image.clone());
        let created = self.service.create(request).await.map_err(|error| match error.kind() {
            ErrorKind::NotFound if image == name.as_str() => no_such_template(name, error),
            // The template exists, and a 404 would say that it does not.
            ErrorKind::NotFound => ApiError::new(
                StatusCode::CONFLICT,
                format_args!("a sandbox of the template '{name:.200}' cannot start: {error}"),
            ),
            _ => error.into(),
        })?;
        let id = created.sandbox.metadata.uid;
        // A pull or a readiness check must not use up the timeout.
        if is_short || now().since(attributes.started_at) > Duration::from_secs(1) {
            return self.finish(id, attributes, |_| {}).await;
        }
        self.started(id).await
    }

    /// Claims a member of a warm set. If the request differs from the set's template, the member is
    /// changed before any key can see it.
    async fn claim_warm(
        &self,
        set: String,
        request: CreateRequest,
        mut attributes: Attributes,
        is_as_declared: bool,
    ) -> ApiResult<Arc<SandboxEntry>> {
        let CreateRequest { metadata, mut spec, .. } = request;
        let mut claim = ClaimSpec::new(set);
        (claim.wait_ready_timeout, claim.ttl_after_completed) = (READY_TIMEOUT, Duration::ZERO);
        claim.env = std::mem::take(&mut spec.command_env);
        let is_final =
            is_as_declared && Duration::from_secs(attributes.timeout_seconds) >= START_TIMEOUT;
        if is_final {
            Deadline(claim.shutdown_time, claim.shutdown_policy) = start_timeout(&mut attributes);
            attributes.write(&mut claim.annotations);
        } else {
            claim.shutdown_time = Some(now() + START_TIMEOUT);
            claim.shutdown_policy = ShutdownPolicy::Delete;
            claim.annotations.insert(UNFINISHED.to_owned(), String::new());
        }
        let claimed = self.service.claim(&metadata.namespace, claim).await?;
        let id = claimed.sandboxes.first().map(|first| first.metadata.uid);
        let id = id.ok_or_else(|| Error::internal("the claim is empty"))?;
        if is_final && now().since(attributes.started_at) <= Duration::from_secs(1) {
            return self.started(id).await;
        }
        let change = move |own: &mut SandboxSpec| {
            own.network = spec.network.clone();
            own.containers[0].resources = spec.containers[0].resources.clone();
            make_durable(own);
        };
        self.finish(id, attributes, change).await
    }

    /// Gives a new sandbox its attributes and its whole timeout. If that fails, deletes it.
    async fn finish(
        &self,
        id: SandboxId,
        mut attributes: Attributes,
        change: impl Fn(&mut SandboxSpec) + Send + Sync + 'static,
    ) -> ApiResult<Arc<SandboxEntry>> {
        let (target, deadline) = (id.into(), start_timeout(&mut attributes));
        let edit: SandboxEdit = Box::new(move |metadata, spec| {
            metadata.annotations.remove(UNFINISHED);
            attributes.write(&mut metadata.annotations);
            deadline.set(spec);
            change(spec);
            Ok(())
        });
        if let Err(error) = self.service.edit(&target, edit).await {
            self.service.destroy(&target, Some(Duration::ZERO)).await?;
            return Err(error.into());
        }
        self.started(id).await
    }

    /// Deletes a sandbox that an earlier daemon claimed for a create which it did not finish.
    pub(crate) fn delete_if_unfinished(&self, sandbox: &Sandbox) {
        let own = &sandbox.metadata;
        if matches!(own.origin, Origin::Claim(_)) && own.annotations.contains_key(UNFINISHED) {
            let (service, id) = (self.service.clone(), own.uid);
            // An update that was durable goes on after a restart, and may yet finish the sandbox.
            self.tasks.spawn(async move {
                let settled = service.edit(&id.into(), Box::new(|_, _| Ok(()))).await;
                if settled.is_ok_and(|it| it.metadata.annotations.contains_key(UNFINISHED)) {
                    let _ = service.destroy(&id.into(), Some(Duration::ZERO)).await;
                }
            });
        }
    }

    async fn started(&self, id: SandboxId) -> ApiResult<Arc<SandboxEntry>> {
        if let Some(entry) = self.sandboxes.sync(id).await? {
            self.activity.count_start(entry.namespace());
            return Ok(entry);
        }
        let ending = Ending::of(&*self.service, id).await;
        let why = ending.map_or_else(|| format!("see `cubelet logs {id}`"), |ending| ending.cause);
        let message = format_args!("sandbox {id} ended at once; {why}");
        Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, message))
    }
}
