//! Resolves the template name of a create: to a snapshot, a build, an alias, a template, a set or
//! an image.

use std::sync::Arc;

use cubelet_sandbox_core::{
    DEFAULT_NAMESPACE, ErrorKind, Namespace, Result, Selector,
    object::{Body, Kind, Object, ObjectKey, Set},
    spec::{Container, PullPolicy, SandboxSpec},
};
use cubelet_service::CreateRequest;

use crate::{
    app::App,
    base_template::{self, HOST_IMAGE},
    error::{ApiError, ApiResult},
    settings::Alias,
    snapshots::DEFAULT_TAG,
    template_store::{Defaults, no_such_tag},
};

/// How to create a sandbox of some template.
pub(crate) struct ResolvedTemplate {
    pub(crate) request: CreateRequest,
    /// A set that keeps such sandboxes ready.
    pub(crate) warm_set: Option<String>,
    /// How many of the spec's deny rules the operator wrote. The rest are an earlier caller's.
    pub(crate) template_denials: usize,
}

/// What a template that was built through this API has beside its [`ResolvedTemplate`].
pub(crate) struct BuiltTemplate {
    id: String,
    pub(crate) defaults: Defaults,
}

impl ResolvedTemplate {
    fn cold(request: CreateRequest) -> Self {
        Self { template_denials: request.spec.network.deny.len(), request, warm_set: None }
    }

    fn of_set(name: &str, set: &Set) -> Self {
        let template = set.spec.template.clone();
        let mut request = CreateRequest::new(template.spec);
        request.metadata.labels = template.labels;
        request.metadata.annotations = template.annotations;
        Self { warm_set: Some(name.to_owned()), ..Self::cold(request) }
    }

    fn of_image(image: &str, policy: PullPolicy) -> Self {
        let mut container = Container::new(image, [""; 0]);
        (container.image_pull_policy, container.stay_up) = (policy, true);
        let mut spec = SandboxSpec::new(container);
        if image == HOST_IMAGE {
            base_template::configure(&mut spec);
        }
        Self::cold(CreateRequest::new(spec))
    }
}

pub(crate) fn no_such_template(name: &str, why: impl std::fmt::Display) -> ApiError {
    let advice = match name.contains('/') && !is_pulled(name) {
        true => format!(
            "; an image is pulled only if its registry is named, as in docker.io/{name:.200}"
        ),
        false => String::new(),
    };
    ApiError::not_found(format_args!("template '{name:.200}' not found: {why}{advice}"))
}

impl App {
    pub(crate) async fn resolve_template(
        &self,
        namespace: &Namespace,
        name: &str,
    ) -> ApiResult<ResolvedTemplate> {
        let Some((resolved, built)) = self.find_template(namespace, name).await? else {
            return self.image_as_template(namespace, name).await;
        };
        if let Some(built) = built {
            self.templates.count_spawn(&built.id);
        }
        Ok(resolved)
    }

    /// A snapshot, a built template, or one of the operator's, in that order.
    pub(crate) async fn find_template(
        &self,
        namespace: &Namespace,
        name: &str,
    ) -> ApiResult<Option<(ResolvedTemplate, Option<BuiltTemplate>)>> {
        if let Some(snapshot) = self.find_snapshot(namespace, name).await? {
            let mut request = self.service.request_from(&snapshot.object.key()).await?;
            snapshot.info.egress.remove_proxy_rules(&mut request.spec.network);
            let template_denials = snapshot.info.template_denials;
            return Ok(Some((
                ResolvedTemplate { request, warm_set: None, template_denials },
                None,
            )));
        }
        let mut not_ready = None;
        if let Some((template, tag)) = self.templates.look_up(namespace, name).await? {
            let tag = tag.as_deref().unwrap_or(DEFAULT_TAG);
            if let Some(build) = template.ready_build(tag) {
                let (request, defaults) = self.templates.request_from(namespace, build).await?;
                let built = BuiltTemplate { id: template.id, defaults };
                return Ok(Some((ResolvedTemplate::cold(request), Some(built))));
            }
            not_ready = Some(no_such_tag(&template, tag));
        }
        // A build that is running or has failed does not hide the operator's template of its name.
        match (self.find_declared(namespace, name).await?, not_ready) {
            (None, Some(error)) => Err(error.into()),
            (declared, _) => Ok(declared.map(|it| (it, None))),
        }
    }

    /// A template of the operator's: an alias, a SandboxTemplate, a set, or `base`.
    pub(crate) async fn find_declared(
        &self,
        namespace: &Namespace,
        name: &str,
    ) -> ApiResult<Option<ResolvedTemplate>> {
        let alias = self.settings.templates.get(name);
        let (home, template) = match alias {
            Some(Alias::Template(target)) => target.split_once('/').unwrap_or((namespace, target)),
            _ => (namespace.as_str(), name),
        };
        let sets = self.service.objects(Kind::Set, namespace, &Selector::default()).await?;
        if let Some(warm) = warm_set(&sets, name, (namespace == home).then_some(template)) {
            return Ok(Some(warm));
        }
        let of_image =
            |image| Ok(Some(ResolvedTemplate::of_image(image, PullPolicy::IfNotPresent)));
        if let Some(Alias::Image(image)) = alias {
            return of_image(image);
        }
        match self.service.request_from(&ObjectKey::new(Kind::Template, home, template)).await {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            Err(error) if alias.is_some() => Err(no_such_template(name, error)),
            Err(_) if name == "base" => of_image(HOST_IMAGE),
            Err(_) => Ok(None),
            Ok(request) => Ok(Some(ResolvedTemplate::cold(request))),
        }
    }

    async fn image_as_template(
        &self,
        namespace: &Namespace,
        name: &str,
    ) -> ApiResult<ResolvedTemplate> {
        if !self.settings.images_as_templates {
            let why = "there is no such snapshot or template";
            return Err(ApiError::not_found(format!("template '{name:.200}' not found: {why}")));
        }
        let policy = if is_pulled(name) { PullPolicy::IfNotPresent } else { PullPolicy::Never };
        let mut resolved = ResolvedTemplate::of_image(name, policy);
        // The operator's own keys are those of the default namespace.
        if namespace != DEFAULT_NAMESPACE && !self.is_named_by_operator(namespace, name).await? {
            resolved.request.limit_to_tenant_images();
        }
        Ok(resolved)
    }

    /// Whether an alias, a template or a set that a namespace can use has this image.
    pub(crate) async fn is_named_by_operator(
        &self,
        namespace: &Namespace,
        image: &str,
    ) -> Result<bool> {
        let mut objects = Vec::new();
        for alias in self.settings.templates.values() {
            match alias {
                Alias::Image(own) if own == image => return Ok(true),
                Alias::Template(target) => {
                    let Some((home, name)) = target.split_once('/') else { continue };
                    let key = ObjectKey::new(Kind::Template, home, name);
                    objects.extend(self.service.object(&key).await);
                }
                Alias::Image(_) => {}
            }
        }
        for kind in [Kind::Template, Kind::Set] {
            objects.extend(self.service.objects(kind, namespace, &Selector::default()).await?);
        }
        let mut specs = objects.iter().filter_map(|object| match &object.body {
            Body::Template(template) => Some(&template.spec.template.spec),
            Body::Set(set) => Some(&set.spec.template.spec),
            _ => None,
        });
        Ok(specs.any(|spec| spec.all_containers().any(|container| container.image == image)))
    }
}

/// The warm set that follows `template`, or else the one that is called `name`.
fn warm_set(
    objects: &[Arc<Object>],
    name: &str,
    template: Option<&str>,
) -> Option<ResolvedTemplate> {
    let sets = objects.iter().filter_map(|object| match &object.body {
        Body::Set(set) if object.metadata.deletion_timestamp.is_none() => {
            Some((&*object.metadata.name, &**set))
        }
        _ => None,
    });
    let mut usable = sets.filter(|(_, set)| set.spec.warm && set.template_error().is_none());
    let following = usable.clone().filter(|(_, set)| Some(&*set.spec.template_name) == template);
    let best = following.max_by_key(|(_, set)| set.status.available_replicas);
    let (name, set) = best.or_else(|| usable.find(|(own, _)| *own == name))?;
    Some(ResolvedTemplate::of_set(name, set))
}

/// Whether a name has a registry or a digest, or is a tag of one of Docker's official images. A
/// template's name is `[NAMESPACE/]NAME[:TAG]`, and a mistyped one must not fetch a stranger's image.
/// The tag `default` marks the ID of a snapshot, which may have been deleted.
fn is_pulled(name: &str) -> bool {
    match name.split_once('/') {
        Some((first, _)) => first.contains(['.', ':']) || name.contains('@'),
        None => name.contains('@') || name.split_once(':').is_some_and(|it| it.1 != DEFAULT_TAG),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_that_cannot_be_a_strangers_by_mistake_is_pulled() {
        for name in
            ["ubuntu:24.04", "docker.io/team/app", "localhost:5000/app", "team/app@sha256:0"]
        {
            assert!(is_pulled(name), "{name}");
        }
        for name in ["ubuntu", "team/app", "team/app:v1", "team/app:1.2", "snapshot-1a3c:default"] {
            assert!(!is_pulled(name), "{name}");
        }
    }
}
