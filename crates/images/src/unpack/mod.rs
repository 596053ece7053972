//! Turns a layer's tar stream into a directory that overlayfs can stack.

mod attributes;
mod budget;
mod changes;
#[cfg(test)]
mod fuzzed;
mod owners;
mod sparse;
mod writer;

use std::{
    io::{self, Read},
    sync::Arc,
};

use cubelet_sandbox_core::{
    Context, Result,
    adapter::{Reservation, Unlimited},
};
use cubelet_tree::compression::decompress;
use tokio_util::sync::CancellationToken;

pub(crate) use self::{
    attributes::Attributes, changes::unpack_changes, owners::note_owners, sparse::MAX_RUNS,
};
use self::{budget::Budget, writer::Writer};
use crate::{
    digest::{self, Digest, Hasher},
    layers::{Layer, chain_id},
    state::State,
    tarball::{self, LimitedReader},
};

/// Unpacks `blob` on `parent`. If that has been done, `blob` is only checked against `diff_id`, which
/// is how a pull proves that it has the layer. A failure leaves nothing.
pub(crate) fn unpack(
    store: &State,
    blob: impl Read,
    diff_id: &Digest,
    parent: Option<Arc<Layer>>,
    space: &Arc<dyn Reservation>,
    cancel: &CancellationToken,
) -> Result<Arc<Layer>> {
    let chain_id = chain_id(parent.as_ref().map(|parent| &parent.chain_id), diff_id);
    let settings = &store.settings;
    let used = parent.as_ref().map_or(0, |parent| parent.stack_bytes());
    let (bytes, setting) = (settings.max_layer_size.units(), "maxLayerSize")
        .min((settings.max_image_size.units().saturating_sub(used), "maxImageSize"));

    let mut hasher = Hasher::like(diff_id);
    let verify = |hasher: Hasher| {
        hasher.verify(diff_id).context(|| "it is not the layer that the image lists")
    };
    let mut stream =
        hasher.tee(LimitedReader { stream: decompress(blob)?, left: bytes, setting, cancel });
    if let Some(layer) = store.layers.find(&chain_id) {
        io::copy(&mut stream, &mut io::sink())?;
        drop(stream);
        return verify(hasher).map(|()| layer);
    }

    let dir = store.layers.create_dir("")?;
    let budget = Budget::new(bytes, setting, settings.max_layer_entries, space.clone());
    let mut writer = Writer::new(dir.path(), parent.as_deref(), budget)?;
    tarball::for_each(stream, |entry, pax| writer.add(entry, pax))?;
    verify(hasher)?;
    let size_bytes = writer.finish()?;
    let (diff_id, usage) = (diff_id.clone(), cubelet_tree::usage(dir.path()));
    Ok(store.layers.share(Layer { dir: dir.into(), diff_id, chain_id, size_bytes, usage, parent }))
}

/// The one layer of an image that has none, since an overlay needs something below it.
pub(crate) fn empty(store: &State) -> Result<Arc<Layer>> {
    let space: Arc<dyn Reservation> = Arc::new(Unlimited);
    unpack(store, io::empty(), &digest::sha256(b""), None, &space, &CancellationToken::new())
}
