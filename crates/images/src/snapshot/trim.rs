//! Deletes all but the layers from a snapshot's disk, in the background: volumes, saved memory, and
//! the root filesystems of other runs. No clone can reach those meanwhile, so nothing waits for it.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use cubelet_sandbox_core::{Result, adapter::Disk};
use cubelet_tree::{
    list_dir,
    overlay::{LowerLookup, View, Visitor},
};
use rustix::fs::{Stat, fstat};
use tokio::{sync::Mutex, time::sleep};

use super::disk::{Contents, SnapshotDisk};
use crate::{between_crash_points, blocking, unpack::note_owners};

/// Trimming waits this long, so that it slows neither the snapshot's answer nor the first clones.
const DELAY: Duration = Duration::from_millis(500);
const RETRY_DELAY: Duration = Duration::from_secs(60);

/// One disk is trimmed at a time.
static TURN: Mutex<()> = Mutex::const_new(());

/// Trims the disk of a committed snapshot, unless it is trimmed or has been removed by then.
pub(crate) fn trim_later(disk: &Arc<SnapshotDisk>) {
    if disk.is_trimmed() {
        return;
    }
    let disk = Arc::downgrade(disk);
    tokio::spawn(async move {
        sleep(DELAY).await;
        loop {
            let turn = TURN.lock().await;
            let Some(disk) = disk.upgrade() else { return };
            let trimmed = blocking(move || between_crash_points("trim snapshot", || trim(&disk)));
            let Err(error) = trimmed.await else { return };
            tracing::warn!(%error, "a snapshot takes more space than it needs for now");
            drop(turn);
            sleep(RETRY_DELAY).await;
        }
    });
}

fn trim(disk: &SnapshotDisk) -> Result<()> {
    let mounted = disk.mount()?;
    let top = mounted.local_path();
    let layers = Vec::from_iter(disk.record().layers.iter().map(|layer| top.join(layer)));
    remove_all_but(&top, &layers)?;
    mounted.shrink()?;
    let mut owners = Owners::default();
    for layer in layers {
        View::open(&[layer])?.walk(&mut owners)?;
    }
    let bytes = mounted.measure()?.allocated_bytes;
    disk.set_trimmed(Contents { bytes, high_ids: Vec::from_iter(owners.0) })
}

fn remove_all_but(dir: &Path, kept: &[PathBuf]) -> Result<()> {
    for (_, path) in list_dir(dir)?.iter().filter(|(_, path)| !kept.contains(path)) {
        match kept.iter().any(|kept| kept.starts_with(path)) {
            true => remove_all_but(path, kept)?,
            false => cubelet_tree::remove(path)?,
        }
    }
    Ok(())
}

#[derive(Default)]
struct Owners(BTreeSet<u32>);

impl Visitor for Owners {
    fn file(&mut self, _: &OwnedFd, _: &OsStr, stat: &Stat) -> Result<()> {
        note_owners(&mut self.0, stat);
        Ok(())
    }

    fn enter(&mut self, _: &OsStr, _: &OwnedFd, _: &LowerLookup) -> Result<()> {
        Ok(())
    }

    fn leave(&mut self, left: &OwnedFd) -> Result<()> {
        note_owners(&mut self.0, &fstat(left).map_err(io::Error::from)?);
        Ok(())
    }
}
