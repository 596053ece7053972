//! Checks of specs and objects against this node's config, runtime classes and snapshots.

use std::sync::Arc;

use cubelet_sandbox_core::{
    Context, Error, Namespace, Result,
    adapter::Feature,
    object::{Body, Object},
    object::{ObjectKey, Snapshot},
    spec::{SandboxSpec, VolumeSource},
};

use crate::{Adapters, ObjectRegistry, Settings, volumes::host_path};

const MAX_SPEC_BYTES: usize = 1 << 20;

pub(crate) struct Validator {
    pub(crate) settings: Arc<Settings>,
    pub(crate) adapters: Arc<Adapters>,
    pub(crate) objects: Arc<ObjectRegistry>,
    /// Why the network does not divert connections to the egress proxy, if it does not.
    pub(crate) interception: Result<()>,
}

impl Validator {
    /// Writes the default class into the spec, so that a later change of the default moves no
    /// sandbox.
    pub(crate) fn fill_class(&self, spec: &mut SandboxSpec) {
        if spec.runtime_class_name.is_empty() {
            spec.runtime_class_name.clone_from(&self.settings.default_runtime_class);
        }
    }

    pub(crate) fn fill_class_of(&self, object: &mut Object) {
        match &mut object.body {
            Body::Sandbox(spec) => self.fill_class(spec),
            // A set that names a template gets its class from the template.
            Body::Set(set) if set.spec.template_name.is_empty() => {
                self.fill_class(&mut set.spec.template.spec);
            }
            Body::Template(own) => self.fill_class(&mut own.spec.template.spec),
            _ => {}
        }
    }

    /// Refuses a valid spec that is too large, or that its runtime class cannot serve.
    pub(crate) fn check_spec(&self, spec: &SandboxSpec) -> Result<()> {
        let bytes = serde_json::to_vec(spec).map_err(Error::invalid).context(|| "spec")?.len();
        if bytes > MAX_SPEC_BYTES {
            return Err(Error::invalid(
                "spec: it exceeds 1 MiB as JSON; put large values in files",
            ));
        }
        let class =
            self.adapters.class(&spec.runtime_class_name).context(|| "spec.runtimeClassName")?;
        class.check(spec)?;
        if spec.network.needs_proxy() {
            self.interception.clone().context(|| "spec.network")?;
        }
        spec.all_containers().try_for_each(|container| {
            let checked = class.images.check_reference(&container.image);
            checked.context(|| format!("the image of container {}", container.name))
        })
    }

    pub(crate) fn check_applied_spec(&self, spec: &SandboxSpec, field: &str) -> Result<()> {
        let allowed = Some(&self.settings.allowed_host_paths[..]);
        self.check_spec(spec)?;
        spec.volumes.iter().enumerate().try_for_each(|(index, volume)| match &volume.source {
            VolumeSource::HostPath(host) => host_path::resolve(&host.path, allowed)
                .map(drop)
                .context(|| format!("{field}.volumes[{index}].hostPath.path")),
            _ => Ok(()),
        })
    }

    /// Refuses an applied object that this node's config or runtime classes do not allow.
    pub(crate) fn check_applied(&self, object: &Object) -> Result<()> {
        let allowed = Some(&self.settings.allowed_host_paths[..]);
        let check_spec = |spec, field| self.check_applied_spec(spec, field);
        match &object.body {
            Body::Sandbox(spec) => check_spec(spec, "spec"),
            Body::Set(set) if set.spec.template_name.is_empty() => {
                check_spec(&set.spec.template.spec, "spec.template.spec")
            }
            Body::Template(own) => {
                check_spec(&own.spec.template.spec, "spec.podTemplate.spec")?;
                let class = self.adapters.class(&own.spec.template.spec.runtime_class_name)?;
                match own.spec.setup.is_empty() {
                    true => Ok(()),
                    false => class.require(Feature::Snapshots).context(|| "spec.setup"),
                }
            }
            Body::Volume(volume) => volume.host_path.iter().try_for_each(|path| {
                host_path::resolve(path, allowed).map(drop).context(|| "spec.hostPath.path")
            }),
            _ => Ok(()),
        }
    }

    /// Refuses a new sandbox whose snapshot cannot be used.
    pub(crate) fn check_snapshot(&self, namespace: &Namespace, spec: &SandboxSpec) -> Result<()> {
        let Some(key) = spec.snapshot(namespace) else { return Ok(()) };
        self.check_same_store(&key, &self.objects.usable_snapshot(&key)?.1, spec)
    }

    /// Refuses a snapshot whose files the spec's runtime class cannot reach.
    pub(crate) fn check_same_store(
        &self,
        key: &ObjectKey,
        snapshot: &Snapshot,
        spec: &SandboxSpec,
    ) -> Result<()> {
        let theirs = self.adapters.class_of_snapshot(snapshot)?;
        let own = self.adapters.class(&spec.runtime_class_name)?;
        if Arc::ptr_eq(&own.images, &theirs.images) {
            return Ok(());
        }
        let message = format_args!(
            "{key} is among the images of runtime class {}, which {} does not share; use that class",
            theirs.name, own.name
        );
        Err(Error::precondition(message))
    }
}
