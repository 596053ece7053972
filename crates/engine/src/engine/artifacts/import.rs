//! Makes the snapshot or the hibernated sandbox of an artifact.
//!
//! The files always become a snapshot. That of a sandbox has expired, and so goes with it.

use std::{sync::Arc, time::Duration};

use cubelet_sandbox_core::{
    Digest, Error, ErrorKind, Metadata, Name, Origin, Result, Sandbox, SandboxId, Source,
    adapter::{ByteStream, Feature},
    machine::Machine,
    object::{Body, Kind, Object, ObjectKey, Snapshot},
};
use cubelet_service::{Caller, ImportRequest, Manifest};
use futures_util::FutureExt;
use parking_lot::Mutex;

use super::{Engine, received::Received};
use crate::{
    blocking,
    checkpoint_files::{LINKS, STATE, dirs_in, flush_snapshot, make_empty},
    controllers::delete::ClaimedSandboxes,
    crash_point,
    engine::manifests::manifest,
    now,
    objects::Unpack,
    storage::usage_of,
};

/// How long an import waits for a deleted sandbox to give up its ID.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// One import, of an artifact that has been accepted.
struct Import {
    engine: Engine,
    received: Received,
    /// The sandbox, or the snapshot's source, as this root has it.
    sandbox: Sandbox,
    /// The pending snapshot.
    snapshot: Object,
    /// The images that were unpacked.
    images: Mutex<Vec<Digest>>,
}

impl Engine {
    pub(super) async fn import_artifact(
        &self,
        artifact: ByteStream,
        request: &ImportRequest,
    ) -> Result<Manifest> {
        let place = self.new_metadata("import", request.name.clone(), &request.namespace);
        place.validate()?;
        self.parts.admission.check_available()?;
        let file = self.receive(&place.namespace, artifact).await?;
        let mut received = blocking(move || Received::verify(file)).await?;
        if request.files_only {
            received.drop_memory();
        }
        if !self.parts.keyring.trusts(&received.signer).await? {
            received.restrict()?;
        }
        let import = Arc::new(self.accept(received, &request.name, &place.namespace)?);
        self.run_to_completion(Caller::inherit(import.run())).await
    }

    /// Validates what an artifact asks for, as that of a create and a snapshot is validated.
    fn accept(&self, received: Received, name: &Name, namespace: &str) -> Result<Import> {
        let cubelet_artifact::Manifest { sandbox: theirs, snapshot, checkpoint, .. } =
            &received.manifest;
        let (mut sandbox, validator) = (theirs.clone(), &self.parts.validator);
        let renamed = |own: &Metadata| if name.is_empty() { &own.name } else { name }.clone();
        if snapshot.is_none() {
            sandbox.metadata.name = renamed(&theirs.metadata);
        }
        (sandbox.metadata.namespace, sandbox.spec.snapshot_name) = (namespace.into(), "".into());
        (sandbox.metadata, sandbox.spec) = self.normalize(sandbox.metadata, sandbox.spec)?;
        validator.check_spec(&sandbox.spec)?;
        let class = self.parts.adapters.class(&sandbox.spec.runtime_class_name)?;
        class.require(Feature::Snapshots)?;
        if let (false, Err(error)) = (checkpoint.is_empty(), class.require(Feature::Checkpoints)) {
            let message = format_args!("{error}; import its files alone with --files-only");
            return Err(Error::new(error.kind(), message));
        }

        let own_name = snapshot.as_ref().map(renamed).unwrap_or_default();
        let mut metadata = self.new_metadata("import", own_name, namespace);
        let mut pending = Snapshot::of(&sandbox.metadata.name, snapshot.is_none().then_some(0));
        if let Some(Metadata { labels, annotations, .. }) = snapshot.clone() {
            (metadata.labels, metadata.annotations) = (labels, annotations);
            pending.spec.memory = !checkpoint.is_empty();
            pending.status.source.annotations.clone_from(&sandbox.metadata.annotations);
        } else {
            self.check_hibernated(&sandbox)?;
        }
        let mut snapshot = Object::new(metadata, Body::Snapshot(Box::new(pending)));
        snapshot.normalize()?;
        Ok(Import { engine: self.clone(), received, sandbox, snapshot, images: Mutex::default() })
    }

    /// Refuses now what would otherwise be refused only after the files are unpacked.
    fn check_hibernated(&self, Sandbox { metadata, spec, .. }: &Sandbox) -> Result<()> {
        let key = ObjectKey::new(Kind::Sandbox, &metadata.namespace, &metadata.name);
        if self.parts.sandboxes.named(&key).is_some() {
            let message = format_args!("{key} already exists; remove it, or choose another name");
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        self.parts.admission.check_limits(spec)?;
        self.parts.admission.admit_hibernation(metadata)
    }

    /// Whether no sandbox and no snapshot has an ID.
    async fn is_free(&self, id: SandboxId) -> bool {
        if let Some(deleted) = self.parts.sandboxes.owner(id).filter(|owner| owner.view().gone) {
            // This returns when the owner ends.
            let _ = tokio::time::timeout(TEARDOWN_TIMEOUT, deleted.until(|_| false)).await;
        }
        let snapshots = self.parts.objects.of_kind(Kind::Snapshot);
        self.parts.sandboxes.owner(id).is_none() && snapshots.iter().all(|it| it.metadata.uid != id)
    }
}

impl Import {
    async fn run(self: Arc<Self>) -> Result<Manifest> {
        let (parts, this) = (&self.engine.parts, self.clone());
        let unpack: Unpack = Arc::new(move || this.clone().unpack().boxed());
        let transfer = parts.objects.transfer(self.snapshot.metadata.uid, Some(unpack));
        let imported = match parts.applier.clone().snapshot(self.snapshot.clone()).await {
            Ok(snapshot) if self.received.manifest.snapshot.is_some() => Ok(manifest(snapshot)),
            Ok(_) => self.create_sandbox().await,
            Err(error) => Err(error),
        };
        if imported.is_err()
            && let Err(error) = self.undo().await
        {
            tracing::warn!(%error, "the files of a failed import stay until they are collected");
        }
        drop(transfer);
        imported
    }

    /// Fills the snapshot. Its controller runs this, and removes what a failure leaves.
    async fn unpack(self: Arc<Self>) -> Result<(Arc<Sandbox>, u64)> {
        let (parts, own) = (&self.engine.parts, &self.snapshot.metadata);
        let (this, spec) = (&self, &self.sandbox.spec);
        let images = &parts.adapters.class(&spec.runtime_class_name)?.images;
        let names = &Vec::from_iter(spec.lasting_containers().map(|it| it.name.clone()));
        let memory = parts.images.checkpoint_of(&self.snapshot);
        if let Some(top) = memory.clone() {
            let checkpoint = self.received.checkpoint();
            let usage = checkpoint.usage(STATE) + checkpoint.usage(LINKS);
            let _room = parts.images.admit_on_node(&own.namespace, usage).await?;
            let unpack = blocking(move || {
                make_empty(&top)?;
                checkpoint.unpack(&dirs_in(&top))?;
                flush_snapshot(&top)
            });
            crash_point::during("import memory", unpack).await?;
        }
        let unpack_files = |space: Arc<_>| async move {
            // An earlier try may have run out of space.
            images.remove_snapshot(own.uid).await?;
            for (name, (files, archives)) in names.iter().zip(this.received.containers()) {
                let (namespace, space) = (&own.namespace, Arc::clone(&space));
                let image =
                    images.unpack_snapshot(own.uid, name, files, archives, namespace, space);
                let image = crash_point::during("import files", image).await?;
                this.images.lock().extend(image);
            }
            images.commit_snapshot(own.uid).await
        };
        let files = parts.images.with_reservation(&own.namespace, unpack_files).await?;
        let bytes = (files + usage_of(Vec::from_iter(memory)).await).bytes;
        Ok((Arc::new(self.sandbox.clone()), bytes))
    }

    async fn create_sandbox(&self) -> Result<Manifest> {
        let (engine, artifact) = (&self.engine, &self.received.manifest);
        let (mut sandbox, theirs) = (self.sandbox.clone(), &artifact.sandbox.metadata);
        let own = &mut sandbox.metadata;
        if engine.is_free(theirs.uid).await {
            own.uid = theirs.uid;
        }
        own.creation_timestamp = theirs.creation_timestamp;
        // Its set or template is not here. Only a create may mount any path of the host.
        own.origin = match &theirs.origin {
            Origin::Create | Origin::Claim(_) => theirs.origin.clone(),
            _ => Origin::Apply,
        };
        if theirs.source == Source::E2b {
            own.source = Source::E2b;
        }
        sandbox.spec.snapshot_name.clone_from(&self.snapshot.metadata.name);
        let image = artifact.containers.first().and_then(|files| files.image.as_ref());
        let machine = Machine::imported(sandbox, image.and_then(|it| it.stop_signal), now())?;

        let created = {
            // The snapshot must not be deleted between this check and the sandbox's registration.
            let _gate = engine.parts.objects.gate.read().await;
            engine.parts.objects.find(&self.snapshot.key())?;
            engine.parts.supervisor.import(machine, self.received.checkpoint())?
        };
        let sandbox = created.await?;
        engine.record_ownership("import", &sandbox);
        let key =
            ObjectKey::new(Kind::Sandbox, &sandbox.metadata.namespace, &sandbox.metadata.name);
        Ok(Manifest::new(key, cubelet_manifest::sandbox_to_json(&sandbox)))
    }

    async fn undo(&self) -> Result<()> {
        let parts = &self.engine.parts;
        if parts.objects.refetch(&self.snapshot).is_some() && !parts.tasks.is_stopping() {
            let keys = vec![self.snapshot.key()];
            parts.deleter.clone().delete(keys, None, false, ClaimedSandboxes::Keep).await?;
        }
        let (class, unpacked) = (&self.sandbox.spec.runtime_class_name, self.images.lock().clone());
        for image in unpacked {
            // Another import may use it.
            let _ = parts.adapters.class(class)?.images.collect(&image).await;
        }
        parts.images.count_stored().await;
        Ok(())
    }
}
