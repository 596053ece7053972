//! Carries the files of a snapshot's container to another store, with the image below them.

use std::{
    collections::BTreeSet,
    future::ready,
    io::{self, BufWriter},
    sync::Arc,
    time::SystemTime,
};

use cubelet_sandbox_core::{
    Context, Error, Result, Timestamp,
    adapter::{ByteStream, ImageConfig, OpenArchive, PackedFiles, Reservation},
    launch::IdMap,
};
use cubelet_tree::compression::decompress;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio_util::{
    io::{ReaderStream, SyncIoBridge},
    sync::CancellationToken,
};

use super::{
    base::{base, dirs_at, lowers_of},
    catalog::{ContainerFiles, SnapshotImage},
    export::configuration,
    layer::SnapshotLayer,
    pack::Changes,
};
use crate::{
    catalog::Unpacked,
    digest::{Digest, Hasher},
    excerpt, finalize, host,
    manifest::Configuration,
    rootfs::Lower,
    state::State,
    tarball::LimitedReader,
    unpack::{unpack, unpack_changes},
};

const CHUNK: usize = 256 << 10;

pub(crate) fn pack_files(
    store: &State,
    id: &SnapshotImage,
) -> Result<(PackedFiles, Vec<ByteStream>)> {
    let files = store.snapshots.find(id, None)?;
    let ((image, top), (skeleton, lowers)) = (base(store, &files)?, lowers_of(store, &files)?);
    let of_image =
        top.iter().map(|top| Changes { layers: top.dirs(), below: vec![], is_on_machine: false });
    let stacks = files.changes.keys().map(|target| files.open_at(target));
    let stacks = Arc::new(stacks.collect::<Result<Vec<_>>>()?);
    let own = files.changes.keys().zip(&*stacks).map(|(target, stack)| Changes {
        layers: stack.dirs().to_vec(),
        below: dirs_at(&lowers, target),
        is_on_machine: lowers.iter().any(|it| it.target == *target && it.may_be_unmapped),
    });
    let (in_use, max_bytes) = (
        (files.clone(), top.clone(), skeleton, stacks.clone()),
        store.settings.max_layer_size.units(),
    );
    let archives = of_image.chain(own).map(|it| archive(it, max_bytes, in_use.clone())).collect();
    let overlays = files.changes.keys().cloned().collect();
    Ok((PackedFiles::new(top.map(|_| image.config), overlays), archives))
}

/// Packs as the stream is read. `in_use` keeps the layers until then.
fn archive(changes: Changes, max_bytes: u64, in_use: impl Send + 'static) -> ByteStream {
    let start = async move {
        let (writer, reader) = tokio::io::duplex(CHUNK);
        let packing = tokio::task::spawn_blocking(move || {
            let _in_use = in_use;
            changes.pack(BufWriter::with_capacity(CHUNK, SyncIoBridge::new(writer)), max_bytes)
        });
        let failure = stream::once(packing)
            .filter_map(|packed| ready(packed.map_err(Error::internal).flatten().err().map(Err)));
        ReaderStream::with_capacity(reader, CHUNK).map_ok(Vec::from).err_into().chain(failure)
    };
    stream::once(start).flatten().boxed()
}

/// Returns the ID of the image below, unless that is `host`.
pub(crate) fn unpack_files(
    store: &State,
    id: SnapshotImage,
    (packed, archives): (&PackedFiles, &[OpenArchive]),
    namespace: &str,
    space: &Arc<dyn Reservation>,
    cancel: &CancellationToken,
) -> Result<Option<Digest>> {
    let mut archives = archives.iter();
    let mut next = || archives.next().ok_or_else(|| Error::invalid("an archive is missing"));
    let image = packed.image.as_ref().map(|config| {
        unpack_image(store, config, next()?, space, cancel).context(|| "cannot unpack its image")
    });
    let image = image.transpose()?;
    let image_id = image.as_ref().map(|image| image.id.clone());
    let mut files =
        ContainerFiles::on(image_id.as_ref().map_or(host::ID.into(), Digest::to_string));
    let (_skeleton, mut lowers) = match &image {
        Some(image) => (None, vec![Lower::root(image.top.dirs())]),
        None => lowers_of(store, &files)?,
    };
    let mut owners = BTreeSet::new();
    for target in &packed.overlays {
        let lower = lowers.extract_if(.., |it| it.target == *target).next().ok_or_else(|| {
            let why = format!("its image has no overlay {} on this machine", excerpt(target));
            Error::precondition(why)
        })?;
        let dir = unpack_changes(store, next()?()?, &lower, &mut owners, space, cancel)?;
        files.changes.insert(lower.target, vec![SnapshotLayer::new(dir)]);
    }
    (files.high_ids, files.taken_at) = (IdMap::select(owners), SystemTime::now().into());

    store.snapshots.begin(id.snapshot)?;
    if let Some(image) = image {
        let image_id = image.id.clone();
        // An earlier import may have brought it, and it must not be collected now.
        if !store.catalog.hold_for_snapshot(id.snapshot, &image_id) {
            store.catalog.make_room_for(namespace)?;
            finalize::add_image(store, image)?;
        }
        store.catalog.charge_if_unclaimed(&image_id, namespace)?;
    }
    store.snapshots.add(id, files, &store.catalog).map(|()| image_id)
}

/// The image has no name, and its ID follows from its content, so it cannot pass for another.
fn unpack_image(
    store: &State,
    config: &ImageConfig,
    open: &OpenArchive,
    space: &Arc<dyn Reservation>,
    cancel: &CancellationToken,
) -> Result<Unpacked> {
    let (mut hasher, left) = (Hasher::sha256(), store.settings.max_layer_size.units());
    let stream =
        LimitedReader { stream: decompress(open()?)?, left, setting: "maxLayerSize", cancel };
    io::copy(&mut hasher.tee(stream), &mut io::sink())?;
    let diff_id = hasher.finish();
    // This checks the configuration as that of a pull is checked.
    let json = configuration(config, Timestamp::default(), &diff_id).to_string();
    let Configuration { id, run: config, .. } = Configuration::parse(json.as_bytes(), 1)?;
    let top = unpack(store, open()?, &diff_id, None, space, cancel)?;
    Ok(Unpacked { id, config, top, names: Vec::new(), pinned: false })
}
