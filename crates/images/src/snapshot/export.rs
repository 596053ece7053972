//! Exports a snapshot as an OCI image. The image has one layer, so no deleted file is in it.

use std::{
    fs::File,
    io::{self, BufWriter, Cursor, Read, Seek},
    path::PathBuf,
};

use cubelet_sandbox_core::{
    Context, Error, Result, Timestamp,
    adapter::{ByteStream, ImageConfig},
};
use flate2::{Compression, write::GzEncoder};
use futures_util::stream;
use oci_spec::image::{
    Config, Descriptor, History, ImageConfiguration, ImageIndex, MediaType, RootFs,
};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{base::base, catalog::SnapshotImage, pack::pack};
use crate::{
    blocking,
    digest::{Digest, Hasher},
    import::{self, NAME_ANNOTATIONS, blob_path},
    manifest::{describe_blob, new_manifest},
    state::State,
    tarball::BLOCK,
};

const CHUNK: u64 = 256 << 10;

pub(crate) fn export(
    store: &State,
    id: &SnapshotImage,
    name: &str,
    config: &ImageConfig,
    cancel: &CancellationToken,
) -> Result<ByteStream> {
    let files = store.snapshots.find(id, None)?;
    let Some(top) = base(store, &files)?.1 else {
        let why = "a snapshot on the image host cannot be exported, since it is based on this \
                   machine's own programs: start from another image";
        return Err(Error::precondition(why));
    };
    let (name, layers) = (import::check_tagged_name(name)?, files.open_at("/")?.on(top.dirs()));
    let image = PackedImage::new(store, layers.dirs(), config, files.taken_at, cancel);
    image.context(|| "cannot pack the snapshot's files")?.into_archive(&name)
}

/// An image of one compressed layer, in a file that has no name.
pub(crate) struct PackedImage {
    pub(crate) layer: Descriptor,
    pub(crate) content: File,
    pub(crate) configuration: String,
}

impl PackedImage {
    /// Packs the merged files of `layers`, of which the first is on top.
    pub(crate) fn new(
        store: &State,
        layers: &[PathBuf],
        config: &ImageConfig,
        created: Timestamp,
        cancel: &CancellationToken,
    ) -> Result<Self> {
        let (mut compressed, mut uncompressed) = (Hasher::sha256(), Hasher::sha256());
        let file = compressed.tee(tempfile::tempfile_in(&store.scratch)?);
        let gzip = uncompressed.tee(GzEncoder::new(file, Compression::new(2)));
        let sink = BufWriter::with_capacity(CHUNK as usize, gzip);
        let sink = pack(layers, sink, store.settings.max_layer_size.units(), cancel)?;
        let mut content =
            sink.into_inner().map_err(io::IntoInnerError::into_error)?.stream.finish()?.stream;
        let size = content.stream_position()?;
        content.rewind()?;
        let layer = Descriptor::new(MediaType::ImageLayerGzip, size, compressed.finish());
        let configuration = configuration(config, created, &uncompressed.finish()).to_string();
        Ok(Self { layer, content, configuration })
    }

    pub(crate) fn into_archive(self, name: &str) -> Result<ByteStream> {
        Ok(chunks(archive(&self.layer, self.content, self.configuration, name)?))
    }
}

/// The image's configuration as a `Value`, whose sorted keys give equal exports the same ID.
pub(super) fn configuration(config: &ImageConfig, created: Timestamp, diff_id: &Digest) -> Value {
    let ImageConfig { user, env, entrypoint, cmd, working_dir, volumes, stop_signal, .. } =
        config.clone();
    let (mut run, mut rootfs) = (Config::default(), RootFs::default());
    run.set_env(Some(env.iter().map(|(name, value)| format!("{name}={value}")).collect()));
    run.set_user(Some(user)).set_entrypoint(Some(entrypoint)).set_cmd(Some(cmd));
    run.set_working_dir(Some(working_dir)).set_volumes(Some(volumes));
    run.set_stop_signal(stop_signal.map(|signal| signal.to_string()));
    rootfs.set_diff_ids(vec![diff_id.to_string()]);
    let (mut image, mut step) = (ImageConfiguration::default(), History::default());
    step.set_created(Some(created.to_string())).set_created_by(Some("cubelet snapshot".into()));
    image.set_created(Some(created.to_string())).set_config(Some(run)).set_rootfs(rootfs);
    let mut image = json!(image.set_history(Some(vec![step])));
    let ports = config.exposed_ports.iter().map(|port| (port.as_str(), json!({})));
    let healthcheck = serde_json::from_str(&config.healthcheck).unwrap_or_else(|_| json!({}));
    for (key, value) in [
        ("Labels", json!(config.labels)),
        ("ExposedPorts", ports.collect()),
        ("Shell", json!(config.shell)),
        ("OnBuild", json!(config.on_build)),
        ("Healthcheck", healthcheck),
    ] {
        if value != json!({}) && value != json!([]) {
            image["config"][key] = value;
        }
    }
    image
}

/// An OCI layout that also has the list which older versions of `docker load` need.
fn archive(
    layer: &Descriptor,
    content: File,
    configuration: String,
    name: &str,
) -> Result<impl Read + use<>> {
    let config = describe_blob(MediaType::ImageConfig, configuration.as_bytes());
    let (config_path, layer_path) = (blob_path(config.digest()), blob_path(layer.digest()));
    let manifest = json!(new_manifest(config, vec![layer.clone()])?).to_string();
    let mut entry = describe_blob(MediaType::ImageManifest, manifest.as_bytes());
    entry.set_annotations(Some(NAME_ANNOTATIONS.map(|key| (key.into(), name.into())).into()));
    let (manifest_path, mut index) = (blob_path(entry.digest()), ImageIndex::default());
    index.set_manifests(vec![entry]);
    let saved = json!([{"Config": config_path, "RepoTags": [name], "Layers": [layer_path]}]);

    let mut head = Vec::new();
    for dir in ["blobs/", "blobs/sha256/"] {
        head.extend(header(dir, 0)?.as_bytes());
    }
    for (path, text) in [
        ("oci-layout".to_owned(), json!({"imageLayoutVersion": "1.0.0"}).to_string()),
        ("index.json".to_owned(), json!(index).to_string()),
        ("manifest.json".to_owned(), saved.to_string()),
        (manifest_path, manifest),
        (config_path, configuration),
    ] {
        head.extend(header(&path, text.len() as u64)?.as_bytes());
        head.extend(text.as_bytes());
        head.resize(head.len().next_multiple_of(BLOCK), 0);
    }
    head.extend(header(&layer_path, layer.size())?.as_bytes());
    let block = BLOCK as u64;
    let end = io::repeat(0).take(layer.size().next_multiple_of(block) - layer.size() + 2 * block);
    Ok(Cursor::new(head).chain(content).chain(end))
}

fn header(path: &str, size: u64) -> io::Result<tar::Header> {
    let mut header = tar::Header::new_gnu();
    let is_dir = path.ends_with('/');
    header.set_path(path)?;
    header.set_entry_type(if is_dir { tar::EntryType::Directory } else { tar::EntryType::Regular });
    header.set_mode(if is_dir { 0o755 } else { 0o644 });
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(size);
    header.set_cksum();
    Ok(header)
}

fn chunks(reader: impl Read + Send + 'static) -> ByteStream {
    Box::pin(stream::try_unfold(reader, |mut reader| {
        blocking(move || {
            let mut chunk = Vec::with_capacity(CHUNK as usize);
            reader.by_ref().take(CHUNK).read_to_end(&mut chunk)?;
            Ok((!chunk.is_empty()).then_some((chunk, reader)))
        })
    }))
}
