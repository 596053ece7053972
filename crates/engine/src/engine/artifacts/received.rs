//! An artifact that is on the disk and whole, and what of it a root accepts.

use std::{fs::File, io::BufReader, sync::Arc};

use cubelet_artifact::{Manifest, Part, PublicKey, Verified};
use cubelet_sandbox_core::{
    Error, ErrorKind, Metadata, Result,
    adapter::{OpenArchive, PackedFiles},
    spec::{Volume, VolumeSource},
};
use cubelet_service::TENANT_IMAGES;

use crate::{
    checkpoint_files::{PackedCheckpoint, open_part},
    spool::SpooledArchive,
};

/// Starts the labels by which Cubelet finds its own objects.
const OWN_LABELS: &str = "cubelet.dev/";

pub(super) struct Received {
    pub(super) manifest: Manifest,
    pub(super) signer: PublicKey,
    file: Arc<SpooledArchive>,
    /// Those after the manifest.
    parts: Vec<Part>,
}

impl Received {
    /// Reads the whole file.
    pub(super) fn verify(file: SpooledArchive) -> Result<Self> {
        let whole = BufReader::with_capacity(256 << 10, File::open(file.path())?);
        let Verified { signer, mut parts } = cubelet_artifact::verify(whole)?;
        let first = parts.first().ok_or_else(|| Error::invalid("it has no manifest"))?;
        let manifest = Manifest::read(open_part(file.path(), *first)?, parts.len())?;
        Ok(Self { manifest, signer, file: file.into(), parts: parts.split_off(1) })
    }

    /// Makes a snapshot of the files out of it.
    pub(super) fn drop_memory(&mut self) {
        let Manifest { checkpoint, snapshot, sandbox, .. } = &mut self.manifest;
        checkpoint.clear();
        if snapshot.is_none() {
            snapshot.insert(Metadata::default()).name.clone_from(&sandbox.metadata.name);
            sandbox.metadata.annotations.retain(|key, _| key == TENANT_IMAGES);
        }
    }

    /// Leaves no more than a tenant could make itself, or fails. It is for a key that is not trusted.
    pub(super) fn restrict(&mut self) -> Result<()> {
        let (Manifest { checkpoint, snapshot, sandbox, .. }, key) =
            (&mut self.manifest, self.signer);
        let refuse = |what: &str, otherwise: &str| {
            let message = format_args!(
                "it {what}, and this root does not trust the key that signed it; {otherwise}add \
                 {key} to engine.trustedKeys in the config"
            );
            Err(Error::new(ErrorKind::PermissionDenied, message))
        };
        let mut volumes = sandbox.spec.volumes.iter();
        // Not even below `allowedHostPaths`: a clone is a create, which is not held to those.
        if volumes.any(|volume| matches!(volume.source, VolumeSource::HostPath(_))) {
            return refuse("mounts a path of the host", "");
        }
        let spec = &mut sandbox.spec;
        let is_claim = |it: &Volume| matches!(it.source, VolumeSource::PersistentVolumeClaim(_));
        if spec.references().next().is_some() || spec.volumes.iter().any(is_claim) {
            return refuse("reads a Secret, a ConfigMap or a volume claim", "");
        }
        let network = &mut spec.network;
        network.except.append(&mut network.allow);
        (network.header_rules, network.secrets, network.socks_proxy) = Default::default();
        if !checkpoint.is_empty() {
            return refuse("has memory", "import its files alone with --files-only, or ");
        }
        for metadata in snapshot.iter_mut().chain([&mut sandbox.metadata]) {
            metadata.labels.retain(|key, _| !key.starts_with(OWN_LABELS));
            metadata.annotations.clear();
        }
        // An init container's image is pulled by its name.
        sandbox.metadata.annotations.insert(TENANT_IMAGES.to_owned(), "true".to_owned());
        Ok(())
    }

    /// The files of each container, with their archives.
    pub(super) fn containers(&self) -> Vec<(PackedFiles, Vec<OpenArchive>)> {
        let mut archives = self.parts.iter().map(|&part| -> OpenArchive {
            let file = self.file.clone();
            Arc::new(move || Ok(Box::new(open_part(file.path(), part)?)))
        });
        let with_archives = |files: &PackedFiles| {
            (files.clone(), archives.by_ref().take(files.archive_count()).collect())
        };
        self.manifest.containers.iter().map(with_archives).collect()
    }

    pub(super) fn checkpoint(&self) -> PackedCheckpoint {
        let archives = self.manifest.containers.iter().map(PackedFiles::archive_count).sum();
        let mut parts = self.parts.iter().copied().skip(archives);
        let files = self.manifest.checkpoint.iter();
        let files = files.map(|it| (it.clone(), if it.is_directory { None } else { parts.next() }));
        PackedCheckpoint { artifact: self.file.clone(), files: files.collect() }
    }
}
