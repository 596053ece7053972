//! The [`Snapshots`] and [`Claims`] traits.

use std::{fmt::Display, sync::Arc, time::Instant};

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Context, Error, ErrorKind, Name, Namespace, Origin, Result, Sandbox, SandboxId, Source,
    adapter::{ByteStream, DiffEntry, Feature},
    launch::exported_config,
    object::{Body, ClaimSpec, Kind, Object, ObjectKey, SandboxClaim, Snapshot},
    spec::Container,
};
use cubelet_service::{
    Caller, Claimed, Claims, CloneRequest, Created, Manifest, SandboxRef, SnapshotRequest,
    Snapshots,
};

use super::{Engine, manifests::manifest};
use crate::Operation;

#[async_trait]
impl Snapshots for Engine {
    async fn snapshot(&self, target: &SandboxRef, request: SnapshotRequest) -> Result<Manifest> {
        let SnapshotRequest { name, labels, annotations, ttl_seconds, memory, .. } = request;
        let sandbox = self.sandbox(target)?;
        let class = self.parts.adapters.recorded_class(&sandbox.spec.runtime_class_name)?;
        class.require(Feature::Snapshots)?;
        if memory {
            class.require(Feature::Checkpoints)?;
        }
        let mut metadata = self.new_metadata("snapshot", name, &sandbox.metadata.namespace);
        (metadata.labels, metadata.annotations) = (labels, annotations);
        let mut snapshot = Snapshot::of(&sandbox.metadata.name, ttl_seconds);
        snapshot.spec.memory = memory;
        let mut object = Object::new(metadata, Body::Snapshot(Box::new(snapshot)));
        object.normalize()?;
        let mut change = self.sandbox_change("snapshot", &sandbox);
        change.edit(|entry| entry.message = format!("as {}", object.key()));
        let taken = self.run_to_completion(self.parts.applier.clone().snapshot(object));
        change.watch(taken).await.map(manifest)
    }

    async fn create_clone(&self, request: &CloneRequest) -> Result<Created> {
        let like_its_source = self.request_from(&request.source).await?;
        self.create(request.clone().adapt(like_its_source)).await
    }

    async fn rollback(&self, target: &SandboxRef, snapshot: &Name) -> Result<Arc<Sandbox>> {
        let (engine, owner, name) = (self.clone(), self.owner(target)?, snapshot.clone());
        let doing = format!("cannot roll back sandbox {}", owner.sandbox().metadata.name);
        let mut change = self.sandbox_change("rollback", &owner.sandbox());
        change.edit(|entry| entry.message = format!("to snapshot/{name}"));
        let begun = async move {
            // The snapshot must not be deleted between this check and the change of the spec.
            let _gate = engine.parts.objects.gate.read().await;
            let sandbox = owner.sandbox();
            if let Origin::Set(name) | Origin::Template(name) = &sandbox.metadata.origin {
                return Err(Error::precondition(format_args!("it belongs to {name}")));
            }
            if sandbox.metadata.source == Source::K8s {
                return Err(Error::precondition("it is a cluster's pod"));
            }
            engine.snapshot_for(&sandbox, &name, sandbox.spec.lasting_containers())?;
            owner.rollback(name).await.map(|()| owner)
        };
        let rolled_back = async {
            let owner = self.run_to_completion(begun).await?;
            let view = owner.until(|view| view.rollback.is_some()).await?;
            view.rollback.transpose().map(|_| view.sandbox)
        };
        change.watch(rolled_back).await.context(|| doing)
    }

    async fn diff(
        &self,
        target: &SandboxRef,
        container: &str,
        snapshot: Option<&Name>,
    ) -> Result<Vec<DiffEntry>> {
        let owner = self.owner(target)?;
        let sandbox = owner.sandbox();
        let compared = async {
            owner.workflows.class()?.require(Feature::Snapshots)?;
            let chosen = choose(sandbox.spec.lasting_containers(), container, "it")?;
            let snapshot = snapshot.map(|name| self.snapshot_for(&sandbox, name, [chosen]));
            let mut all = owner.root_filesystems().await?.into_iter();
            let rootfs = all.find(|it| it.container == chosen.name);
            let rootfs = rootfs.ok_or_else(|| Error::internal("it has no root filesystem"))?;
            owner.workflows.diff(chosen, &rootfs, snapshot.transpose()?).await
        };
        let name = &sandbox.metadata.name;
        compared.await.context(|| format!("cannot compare the files of sandbox {name}"))
    }

    async fn export_snapshot(
        &self,
        key: &ObjectKey,
        container: &str,
        image: &str,
    ) -> Result<ByteStream> {
        let (object, snapshot) = self.parts.objects.usable_snapshot(key)?;
        let chosen = choose(snapshot.containers(), container, key)?;
        drop(self.object_change("export", key));
        let name = match image {
            "" => format!("localhost/{}:latest", key.name.to_ascii_lowercase()),
            image => image.to_owned(),
        };
        let (images, chosen) =
            (self.parts.adapters.class_of_snapshot(&snapshot)?.images.clone(), chosen.clone());
        self.run_to_completion(async move {
            let id = object.metadata.uid;
            let mut config = images.acquire_snapshot(id, &chosen.name, id).await?.config;
            images.release_images(id).await?;
            // A template builder's command is the set-up, which must not run again.
            if !matches!(object.metadata.origin, Origin::Template(_)) {
                config = exported_config(&snapshot.status.source.spec, &chosen, &config)?;
            }
            images.export_snapshot(id, &chosen.name, &name.into(), &config).await
        })
        .await
    }
}

impl Engine {
    /// The ID of a snapshot that has the files for these containers of a sandbox.
    fn snapshot_for<'a>(
        &self,
        sandbox: &Sandbox,
        name: &Name,
        containers: impl IntoIterator<Item = &'a Container>,
    ) -> Result<SandboxId> {
        let key = ObjectKey::new(Kind::Snapshot, &sandbox.metadata.namespace, name);
        let (object, snapshot) = self.parts.objects.usable_snapshot(&key)?;
        self.parts.validator.check_same_store(&key, &snapshot, &sandbox.spec)?;
        match containers.into_iter().find(|each| !snapshot.holds(each)) {
            None => Ok(object.metadata.uid),
            Some(Container { name, image, .. }) => Err(Error::precondition(format_args!(
                "{key} has no files for a container {name} of the image {image}"
            ))),
        }
    }
}

/// The container of this name, or the first if that is empty. `whose` they are is for the error.
fn choose<'a>(
    containers: impl Iterator<Item = &'a Container>,
    name: &str,
    whose: impl Display,
) -> Result<&'a Container> {
    let all = Vec::from_iter(containers);
    all.iter().copied().find(|each| name.is_empty() || each.name == name).ok_or_else(|| {
        let known = Vec::from_iter(all.iter().map(|each| each.name.as_str())).join(", ");
        let message = format_args!("{whose} has no container {name:.64}; it has {known}");
        Error::new(ErrorKind::NotFound, message)
    })
}

#[async_trait]
impl Claims for Engine {
    async fn claim(&self, namespace: &Namespace, spec: ClaimSpec) -> Result<Claimed> {
        let (began, metadata) =
            (Instant::now(), self.new_metadata("claim", Name::default(), namespace));
        let mut object =
            Object::new(metadata, Body::SandboxClaim(Box::new(SandboxClaim::new(spec))));
        let served = async {
            object.normalize()?;
            let (engine, serve) = (self.clone(), self.parts.claims.clone().serve(object, false));
            self.run_to_completion(Caller::inherit(async move {
                let (claim, sandboxes) = serve.await?;
                sandboxes.iter().for_each(|sandbox| engine.record_ownership("claim", sandbox));
                Ok((claim, sandboxes))
            }))
            .await
        };
        let served: Result<(_, Vec<Arc<Sandbox>>)> = served.await;
        self.count(Operation::ClaimCall, namespace, began, served.is_ok());
        served.map(|(claim, sandboxes)| Claimed::new(claim.metadata.name.clone(), sandboxes))
    }
}
