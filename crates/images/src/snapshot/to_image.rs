//! Makes an image of a snapshot: the layers of its base, and its own on top. An image's layers
//! are plain directories, so only those that are on a disk are copied.

use cubelet_sandbox_core::{
    Error, Result,
    adapter::{Image, ImageConfig, Reservation},
    launch::IdMap,
};

use super::{base::base, catalog::SnapshotImage, export::configuration};
use crate::{
    catalog::Unpacked,
    digest, excerpt,
    layers::{Layer, chain_id},
    manifest::check_layer_count,
    state::State,
};

pub(crate) fn to_image(
    store: &State,
    id: &SnapshotImage,
    names: Vec<String>,
    mut config: ImageConfig,
    space: &dyn Reservation,
) -> Result<Image> {
    if let Some(name) = names.iter().find(|name| name.contains('@')) {
        let why = format!("{} has a digest: name the image as NAME:TAG", excerpt(name));
        return Err(Error::invalid(why));
    }
    let files = store.snapshots.find(id, None)?;
    let (below, Some(mut top)) = base(store, &files)? else {
        return Err(Error::precondition(
            "what is built on the image host cannot become an image, since it is based on this \
             machine's own programs: start from another image",
        ));
    };
    let changes = files.changes.get("/").map_or(&[][..], Vec::as_slice);
    check_layer_count(top.stack().count() + changes.len(), &store.settings)?;

    for (position, change) in changes.iter().rev().enumerate() {
        // No tar archive of the layer exists to take a digest of, and a snapshot never changes.
        let diff_id = digest::sha256(format!("{id} {position}"));
        let chain_id = chain_id(Some(&top.chain_id), &diff_id);
        if let Some(known) = store.layers.find(&chain_id) {
            top = known;
            continue;
        }
        let (dir, usage) = change.to_directory(&store.layers, space)?;
        let (size_bytes, parent) = (usage.bytes, Some(top));
        top = store.layers.share(Layer { dir, diff_id, chain_id, size_bytes, usage, parent });
    }
    let id = digest::sha256(configuration(&config, files.taken_at, &top.diff_id).to_string());
    let user_ids = config.user.split(':').filter_map(|part| part.parse().ok());
    let owners = below.config.high_ids.iter().copied().chain(files.owners());
    config.high_ids = IdMap::select(user_ids.chain(owners));

    store.catalog.add_in_place(Unpacked { id, config, top, names, pinned: true })
}
