//! Files that only the daemon's user can read.

use std::path::Path;

use cubelet_sandbox_core::{Error, Result};
use cubelet_tree::{Durability, write_atomic};

/// Replaces a file, durably and atomically.
pub(crate) async fn write(path: &Path, content: Vec<u8>) -> Result<()> {
    let path = path.to_owned();
    let write = move || write_atomic(&path, &content, 0o600, Durability::PowerCut);
    tokio::task::spawn_blocking(write).await.map_err(Error::internal)?
}

/// Reads a file. If there is none, writes the result of `content` to it first.
pub(crate) async fn read_or_create(
    path: &Path,
    content: impl FnOnce() -> Result<Vec<u8>> + Send + 'static,
) -> Result<Vec<u8>> {
    let path = path.to_owned();
    let read = move || cubelet_tree::read_or_create(&path, content);
    tokio::task::spawn_blocking(read).await.map_err(Error::internal)?
}
