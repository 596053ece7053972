//! Streams a snapshot as an artifact. A sandbox goes by way of a snapshot, which then expires.

use std::{path::PathBuf, sync::Arc};

use cubelet_artifact::{Encoder, Manifest};
use cubelet_sandbox_core::{
    Error, ErrorKind, Metadata, Name, Result, Sandbox,
    adapter::ByteStream,
    object::{Body, Kind, Object, ObjectKey, PodTemplate, Snapshot},
};
use cubelet_service::SandboxRef;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio_util::io::ReaderStream;

use super::Engine;
use crate::{
    blocking, checkpoint_files,
    objects::{Transfer, as_snapshot, not_found},
};

const CHUNK: usize = 256 << 10;

/// A snapshot that is being exported.
struct Source {
    object: Arc<Object>,
    manifest: Manifest,
    transfer: Transfer,
}

impl Engine {
    pub(super) async fn export_artifact(
        &self,
        key: &ObjectKey,
        files_only: bool,
    ) -> Result<ByteStream> {
        let signing_key = self.parts.keyring.own().await?;
        let Source { object, mut manifest, transfer } = match key.kind {
            Kind::Snapshot => self.stored_source(key)?,
            Kind::Sandbox => self.sandbox_source(key, files_only).await?,
            _ => return Err(Error::invalid("it is neither a snapshot nor a sandbox")),
        };
        let snapshot = as_snapshot(&object).ok_or_else(|| not_found(key))?;
        let images = &self.parts.adapters.class_of_snapshot(snapshot)?.images;
        let mut parts = Vec::new();
        for container in snapshot.containers() {
            let (files, archives) =
                images.pack_snapshot(object.metadata.uid, &container.name).await?;
            manifest.containers.push(files);
            parts.extend(archives);
        }
        if let Some(dir) = self.parts.images.checkpoint_of(&object).filter(|_| !files_only) {
            let top = dir.clone();
            manifest.checkpoint = blocking(move || checkpoint_files::list(&top)).await?;
            let files = manifest.checkpoint.iter().filter(|file| !file.is_directory);
            parts.extend(files.map(|file| read_file(dir.join(&file.path))));
        }
        let json = Vec::from_iter(manifest.encode()?.chunks(CHUNK).map(|it| Ok(it.to_vec())));
        parts.insert(0, stream::iter(json).boxed());

        let (objects, doing) = (self.parts.objects.clone(), format!("cannot export {key}"));
        let artifact: ByteStream = Box::pin(async_stream::try_stream! {
            let (mut encoder, header) = Encoder::start();
            yield header;
            for mut part in parts {
                while let Some(data) = part.try_next().await? {
                    yield encoder.data(&data);
                }
                yield encoder.end_part();
            }
            // A deletion may have taken files before they were listed.
            let kept = objects.refetch(&object).filter(|it| it.metadata.deletion_timestamp.is_none());
            kept.ok_or_else(|| Error::new(ErrorKind::Aborted, "it was deleted meanwhile"))?;
            drop(transfer);
            yield encoder.finish(&signing_key);
        });
        Ok(artifact.map_err(move |error| error.context(&doing)).boxed())
    }

    fn stored_source(&self, key: &ObjectKey) -> Result<Source> {
        let (object, snapshot) = self.parts.objects.usable_snapshot(key)?;
        let transfer = self.parts.objects.transfer(object.metadata.uid, None);
        let manifest = manifest_of(&snapshot, object.metadata.clone());
        Ok(Source { object, manifest, transfer })
    }

    async fn sandbox_source(&self, key: &ObjectKey, files_only: bool) -> Result<Source> {
        let owner = self.owner(&SandboxRef::new(&*key.namespace, &*key.name))?;
        let sandbox = owner.until(|view| !view.hibernating).await?.sandbox;
        if !files_only && !sandbox.status.hibernated {
            return Err(Error::precondition(
                "it is not hibernated; hibernate it with 'cubelet pause --hibernate', or export its \
                 files alone with --files-only",
            ));
        }
        let mut snapshot = Snapshot::of(&sandbox.metadata.name, Some(0));
        snapshot.spec.memory = !files_only;
        let metadata = self.new_metadata("export", Name::default(), &sandbox.metadata.namespace);
        let transfer = self.parts.objects.transfer(metadata.uid, None);
        let object = Object::new(metadata, Body::Snapshot(Box::new(snapshot)));
        let object = self.run_to_completion(self.parts.applier.clone().snapshot(object)).await?;

        let manifest = match as_snapshot(&object) {
            Some(snapshot) if files_only => {
                let mut metadata = Metadata::default();
                metadata.name.clone_from(&sandbox.metadata.name);
                manifest_of(snapshot, metadata)
            }
            _ if owner.sandbox() == sandbox => Manifest::new(Sandbox::clone(&sandbox), None),
            _ => return Err(Error::new(ErrorKind::Aborted, "it was resumed or changed meanwhile")),
        };
        Ok(Source { object, manifest, transfer })
    }
}

fn manifest_of(snapshot: &Snapshot, own: Metadata) -> Manifest {
    let PodTemplate { labels, annotations, spec, .. } = snapshot.status.source.clone();
    let mut source = Sandbox::default();
    source.metadata.name.clone_from(&snapshot.spec.sandbox_name);
    (source.metadata.labels, source.metadata.annotations, source.spec) =
        (labels, annotations, spec);
    Manifest::new(source, Some(own))
}

/// Opens the file only once the stream is read.
fn read_file(path: PathBuf) -> ByteStream {
    let file = stream::once(tokio::fs::File::open(path));
    let chunks = file.map_ok(|file| ReaderStream::with_capacity(file, CHUNK)).try_flatten();
    chunks.map_ok(Vec::from).err_into().boxed()
}
