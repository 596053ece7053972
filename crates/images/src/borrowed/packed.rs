//! Images in a registry or an archive, whose layers are checked but not unpacked.

use std::{
    fs::File,
    io::{self, Seek},
    os::unix::fs::FileExt,
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use cubelet_sandbox_core::{Context, Error, Result, adapter::RegistryLogin};
use tokio_util::sync::CancellationToken;

use super::{Blob, Recipe};
use crate::{
    ImageStore,
    compression::{Compression, decompress},
    digest::{Digest, Hasher},
    excerpt,
    import::{self, Listed, Source},
    lock, logins,
    manifest::{Configuration, Descriptor},
    reference::Target,
    registry::Repository,
    store::Shared,
    tarball::{self, Bounded, too_large},
};

/// An image that is yet to be unpacked.
pub struct Packed {
    /// Its full names.
    pub names: Vec<String>,
    /// Its configuration.
    pub recipe: Recipe,
    store: ImageStore,
    origin: Origin,
    /// The uncompressed size of the layers that were checked.
    checked_bytes: Arc<AtomicU64>,
}

enum Origin {
    Registry(Repository, Vec<Descriptor>),
    Archive(Arc<Mutex<Source>>, Vec<(String, Option<Digest>)>),
}

#[doc(hidden)]
impl ImageStore {
    /// Asks a registry for the image of this name, with those of `logins` that are for it.
    pub async fn packed_in_registry(&self, name: &str, logins: &[RegistryLogin]) -> Result<Packed> {
        let Target::Name { reference, .. } = Target::parse(name)? else {
            return Err(Error::invalid(format_args!("{} is no name to pull", excerpt(name))));
        };
        let resolve = |login| self.puller.registries.resolve(&reference, login);
        let (repository, manifest) = logins::try_each(logins, &reference, resolve).await?;
        let bytes = repository.configuration(&manifest.config).await?;
        let configuration = Configuration::parse(&bytes, manifest.layers.len())?;
        let origin = Origin::Registry(repository, manifest.layers);
        Ok(self.packed(vec![reference.to_string()], configuration, origin))
    }

    /// The images that an import of `source` would add.
    pub async fn packed_in_archive(
        &self,
        source: &Path,
        name: Option<&str>,
    ) -> Result<Vec<Packed>> {
        let (path, name) = (source.to_owned(), name.map(import::check_name).transpose()?);
        let cancel = CancellationToken::new();
        let _abandon_if_dropped = cancel.clone().drop_guard();
        let (source, images) =
            self.on_disk(move |store| import::list(store, &path, name, &cancel)).await?;
        let source = Arc::new(Mutex::new(source));
        let pack = |Listed { names, configuration, layers }| {
            self.packed(names, configuration, Origin::Archive(source.clone(), layers))
        };
        Ok(images.into_iter().map(pack).collect())
    }

    fn packed(&self, names: Vec<String>, configuration: Configuration, origin: Origin) -> Packed {
        let recipe = Recipe(configuration.into());
        Packed { names, recipe, store: self.clone(), origin, checked_bytes: Arc::default() }
    }
}

impl Packed {
    /// What a registry says of a layer. Layers count from the lowest.
    pub fn stated(&self, index: usize) -> Option<Blob> {
        match &self.origin {
            Origin::Registry(_, layers) => layers.get(index).map(Blob::listed),
            Origin::Archive(..) => None,
        }
    }

    /// Fetches a layer into a file with no name, and checks it against its digests and the store's
    /// limits. `tell` is given the bytes received so far.
    ///
    /// # Panics
    ///
    /// If the image has no such layer.
    pub async fn layer(&self, index: usize, tell: &(dyn Fn(u64) + Sync)) -> Result<(Blob, File)> {
        let ImageStore { shared, puller } = &self.store;
        let cancel = CancellationToken::new();
        let _abandon_if_dropped = cancel.clone().drop_guard();
        let _turn = puller.downloads.acquire().await;
        let (file, digest) = match &self.origin {
            Origin::Registry(repository, layers) => {
                let blob = &layers[index];
                let file = repository.download(blob, &shared.scratch, tell).await;
                let doing = || format!("cannot download layer {}", blob.digest.short());
                (file.context(doing)?, blob.digest.clone())
            }
            Origin::Archive(source, layers) => {
                let (source, (path, digest)) = (source.clone(), layers[index].clone());
                let cancel = cancel.clone();
                let copy = move |store: &Shared| {
                    extract(store, &lock(&source), &path, digest, &cancel)
                        .context(|| format!("cannot read {}", excerpt(&path)))
                };
                self.store.on_disk(copy).await?
            }
        };
        let (diff_id, total) = (self.recipe.0.diff_ids[index].clone(), self.checked_bytes.clone());
        self.store
            .on_disk(move |store| {
                let media_type = check(store, &file, &diff_id, &total, &cancel)
                    .context(|| format!("cannot use layer {}", digest.short()))?;
                let (digest, size) = (digest.to_string(), file.metadata()?.len());
                (&file).rewind()?;
                Ok((Blob { media_type, digest, size }, file))
            })
            .await
    }
}

fn extract(
    store: &Shared,
    source: &Source,
    path: &str,
    stated: Option<Digest>,
    cancel: &CancellationToken,
) -> Result<(File, Digest)> {
    let (left, setting) = (store.settings.max_layer_size.units(), "maxLayerSize");
    let mut hasher = stated.as_ref().map_or_else(Hasher::sha256, Digest::hasher);
    let mut file = tempfile::tempfile_in(&store.scratch)?;
    let stream = Bounded { stream: source.file(path)?, left, setting, cancel };
    io::copy(&mut hasher.tap(stream), &mut file)?;
    stated.map_or(Ok(()), |stated| stated.confirm(hasher.clone()))?;
    file.rewind()?;
    Ok((file, hasher.finish()))
}

/// Reads a layer as if to unpack it. Returns its true media type.
fn check(
    store: &Shared,
    file: &File,
    diff_id: &Digest,
    total: &AtomicU64,
    cancel: &CancellationToken,
) -> Result<String> {
    let settings = &store.settings;
    let (left, setting) = (settings.max_layer_size.units(), "maxLayerSize");
    let mut hasher = diff_id.hasher();
    let (mut entries, mut bytes) = (0, 0_u64);
    let stream = hasher.tap(Bounded { stream: decompress(file)?, left, setting, cancel });
    tarball::for_each(stream, |entry, _| {
        (entries, bytes) = (entries + 1, bytes.saturating_add(entry.size()));
        let exceeded = if entries > settings.max_layer_entries {
            "maxLayerEntries"
        } else if bytes > left {
            setting
        } else if total.fetch_add(entry.size(), Ordering::Relaxed).saturating_add(entry.size())
            > settings.max_image_size.units()
        {
            "maxImageSize"
        } else {
            return Ok(());
        };
        Err(too_large(exceeded).into())
    })?;
    diff_id.confirm(hasher).context(|| "it is not the layer that the image lists")?;

    let mut start = [0; 8];
    let count = file.read_at(&mut start, 0)?;
    let suffix = match Compression::detect(&start[..count])? {
        Compression::None => "",
        Compression::Gzip => "+gzip",
        Compression::Zstd => "+zstd",
    };
    Ok(format!("application/vnd.oci.image.layer.v1.tar{suffix}"))
}
