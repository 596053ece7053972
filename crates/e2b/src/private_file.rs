//! Files that only the daemon's user can read.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use cubelet_sandbox_core::{Context, Error, Result};

/// Replaces a file, durably and all at once.
pub(crate) async fn write(path: &Path, content: Vec<u8>) -> Result<()> {
    let (whole, partial) = (path.to_owned(), path.with_added_extension("partial"));
    let written = tokio::task::spawn_blocking(move || -> io::Result<()> {
        let _ = fs::remove_file(&partial);
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&partial)?;
        file.write_all(&content)?;
        file.sync_all()?;
        fs::rename(&partial, &whole)?;
        whole.parent().map_or(Ok(()), |directory| File::open(directory)?.sync_all())
    });
    written.await.map_err(Error::internal)?.context(|| format!("cannot write {}", path.display()))
}
