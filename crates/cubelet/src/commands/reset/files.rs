//! Removes Cubelet's files, and no others: a root may be any directory.

use std::{
    fs, io,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
};

use cubelet_sandbox_core::{Context, Result};

use crate::{Config, daemon::root_lock};

pub(super) const STORE: &str = "store";
pub(super) const DISCARDED_STORE: &str = "store.discarded";
const INSTANCE: &str = "instance";

/// The entries that a daemon creates in its root. The last ones mark it as a root, so a reset can be repeated.
const ROOT_ENTRIES: &[&str] = &[
    "sandboxes",
    "checkpoints",
    "runtime",
    "images",
    "containerd",
    "volumes",
    "logs",
    "audit",
    "webhooks",
    "network",
    "cni",
    "kubernetes",
    "spool",
    "uploads",
    "signing-key",
    "api-key",
    "token-secret",
    "token-holders",
    "egress",
    "secrets.key",
    "ca-bundle.pem",
    "extra-cas.pem",
    "daemon.log",
    "daemon.log.1",
    "drained",
    "served",
    "takeover",
    "leave",
    DISCARDED_STORE,
    STORE,
    "lock",
    "turn",
    INSTANCE,
];

/// A root that has lost its instance ID still counts, so that opening it says how to repair it.
pub(super) fn is_root(path: &Path) -> bool {
    path.join(INSTANCE).is_file() || path.join(STORE).join("records.redb").is_file()
}

/// Removes our entries, and the root too if it is then empty. Returns the names that are left.
pub(super) fn remove_root(root: &Path) -> Result<Vec<String>> {
    let root = &root.canonicalize().context(|| format!("cannot find {}", root.display()))?;
    for path in ROOT_ENTRIES.iter().map(|name| root.join(name)) {
        // A crash may have left the temporary file of an atomic write, in its old or its new form.
        let _ = fs::remove_file(path.with_extension("new"));
        let _ = fs::remove_file(path.with_added_extension("new"));
        if path.is_symlink() && path.is_dir() {
            continue;
        }
        let mounts = cubelet_tree::mounts_in(&path).context(|| "cannot list the mounts")?;
        if !mounts.contains(&path) {
            cubelet_tree::remove_with_mounts(&path)?;
        } else if !path.ends_with("logs") {
            // A mounted disk is only emptied. That of logs may be shared, and ours are gone already.
            let mut contents = entries(&path)?.into_iter().filter(|it| !it.ends_with("lost+found"));
            contents.try_for_each(|each| cubelet_tree::remove_with_mounts(&each))?;
        }
    }
    let left = entries(root)?;
    let _ = fs::remove_dir(root);
    Ok(left.iter().filter_map(|path| Some(path.file_name()?.display().to_string())).collect())
}

fn entries(directory: &Path) -> Result<Vec<PathBuf>> {
    let list = || fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect();
    let listed: io::Result<Vec<_>> = list();
    let mut paths = listed.context(|| format!("cannot list {}", directory.display()))?;
    paths.sort();
    Ok(paths)
}

/// Removes a dead socket, and the marker that keeps clients from starting a daemon at it.
pub(super) fn remove_socket(config: &Config) -> Result<()> {
    if root_lock::is_listening(&config.socket) {
        return Ok(());
    }
    if config.socket.symlink_metadata().is_ok_and(|it| it.file_type().is_socket()) {
        cubelet_tree::remove(&config.socket)?;
    }
    cubelet_tree::remove(&root_lock::marker_beside(&config.socket))
}
