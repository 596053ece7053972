//! Unpacks a layer of another store's snapshot.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    io::{self, Read},
    os::fd::OwnedFd,
    sync::Arc,
};

use cubelet_sandbox_core::{Result, adapter::Reservation};
use cubelet_tree::overlay::{LowerLookup, View, Visitor, tag_link_group};
use rustix::fs::{self, Stat};
use tokio_util::sync::CancellationToken;

use super::{Budget, Writer, note_owners};
use crate::{
    layers::LayerDir,
    rootfs::Lower,
    state::State,
    tarball::{self, LimitedReader},
};

/// Unpacks a tar archive on `lower`, and adds its high owners to `owners`. A failure leaves nothing.
pub(crate) fn unpack_changes(
    store: &State,
    archive: impl Read,
    lower: &Lower,
    owners: &mut BTreeSet<u32>,
    space: &Arc<dyn Reservation>,
    cancel: &CancellationToken,
) -> Result<LayerDir> {
    let (bytes, setting) = (store.settings.max_layer_size.units(), "maxLayerSize");
    let budget = Budget::new(bytes, setting, store.settings.max_layer_entries, space.clone());
    let dir = store.layers.create_dir("s")?;
    let mut writer = Writer::new(dir.path(), None, budget)?.hiding_files_of(&lower.dirs)?;
    let stream = LimitedReader { stream: archive, left: bytes, setting, cancel };
    tarball::for_each(stream, |entry, pax| writer.add(entry, pax))?;
    writer.finish()?;

    let machine = View::open(if lower.may_be_unmapped { &lower.dirs } else { &[] })?;
    let mut finish = Finish { layer: dir.name(), owners, machine };
    View::open(&[dir.path().to_owned()])?.walk(&mut finish)?;
    Ok(dir)
}

/// Gives a layer what the copy of a sandbox's own files has.
struct Finish<'a> {
    layer: String,
    owners: &'a mut BTreeSet<u32>,
    /// The machine's own files below the layer, if any.
    machine: View,
}

impl Visitor for Finish<'_> {
    fn file(&mut self, dir: &OwnedFd, name: &OsStr, stat: &Stat) -> Result<()> {
        note_owners(self.owners, stat);
        if stat.st_nlink > 1 {
            tag_link_group(dir, name, &self.layer, stat.st_ino)?;
        }
        Ok(())
    }

    fn enter(&mut self, name: &OsStr, entered: &OwnedFd, lower: &LowerLookup) -> Result<()> {
        self.machine.enter_lower(lower.clone())?;
        // An overlay shows the upper directory's mode, which would open a closed one of the machine's.
        if let Ok(theirs) = self.machine.top()
            && fs::fstat(theirs).map_err(io::Error::from)?.st_mode & 0o005 != 0o005
        {
            LowerLookup::Opaque.mark(entered, name)?;
        }
        Ok(())
    }

    fn leave(&mut self, left: &OwnedFd) -> Result<()> {
        note_owners(self.owners, &fs::fstat(left).map_err(io::Error::from)?);
        if !self.machine.is_at_root() {
            self.machine.leave()?;
        }
        Ok(())
    }
}
