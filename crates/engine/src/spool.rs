//! Holds an uploaded image archive or artifact on disk until it has been imported.

use std::{
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    path::Path,
    sync::Arc,
};

use cubelet_sandbox_core::{
    Context, Error, ErrorKind, Result,
    adapter::{ByteStream, DiskUsage, Reservation},
};
use futures_util::TryStreamExt;
use tempfile::TempPath;
use tokio::io::AsyncWriteExt;

use crate::{Storage, storage::FsKind};

const DIRECTORY: &str = "spool";
const FILE_PREFIX: &str = "import-";
const MAX_ARCHIVE_BYTES: u64 = 64 << 30;

/// An archive on disk. Dropping it removes the file, off the async threads, as it may be large.
pub(crate) struct SpooledArchive(Option<(TempPath, Arc<dyn Reservation>)>);

impl SpooledArchive {
    pub(crate) fn path(&self) -> &Path {
        self.0.as_ref().map_or(Path::new(""), |(path, _)| path)
    }
}

impl Drop for SpooledArchive {
    fn drop(&mut self) {
        let file = self.0.take();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || drop(file));
        }
    }
}

/// Writes an upload to a file under `root`, and has `storage` admit each part first. After a
/// refusal, `collect_images` says whether it has freed any space.
pub(crate) async fn receive<Collected: Future<Output = bool>>(
    root: &Path,
    storage: &Arc<Storage>,
    namespace: &str,
    archive: ByteStream,
    collect_images: impl Fn() -> Collected,
) -> Result<SpooledArchive> {
    let (directory, space) =
        (root.join(DIRECTORY), Arc::new(storage.reservation(namespace, FsKind::Node)));
    let written = write(&directory, archive, MAX_ARCHIVE_BYTES, space, collect_images).await;
    written.context(|| format!("cannot receive the archive in {}", directory.display()))
}

async fn write<Collected: Future<Output = bool>>(
    directory: &Path,
    mut archive: ByteStream,
    max_bytes: u64,
    space: Arc<dyn Reservation>,
    collect_images: impl Fn() -> Collected,
) -> Result<SpooledArchive> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let (file, path) =
        tempfile::Builder::new().prefix(FILE_PREFIX).tempfile_in(directory)?.into_parts();
    let spooled = SpooledArchive(Some((path, space.clone())));
    let (mut file, mut size) = (tokio::fs::File::from_std(file), 0);
    while let Some(data) = archive.try_next().await? {
        let part = DiskUsage { bytes: data.len() as u64, inodes: 0 };
        size += part.bytes;
        if size > max_bytes {
            let message = format!("it is larger than {} GiB", max_bytes >> 30);
            return Err(Error::new(ErrorKind::ResourceExhausted, message));
        }
        while let Err(refusal) = space.write(part) {
            if !collect_images().await {
                return Err(refusal);
            }
        }
        file.write_all(&data).await?;
    }
    file.flush().await?;
    Ok(spooled)
}

/// Removes the archives that a crash has left.
pub(crate) fn clear(root: &Path) {
    for entry in fs::read_dir(root.join(DIRECTORY)).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(FILE_PREFIX)
            && let Err(error) = fs::remove_file(entry.path())
        {
            tracing::warn!(%error, file = %entry.path().display(), "cannot remove an old upload");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        future::ready,
        sync::atomic::{AtomicU64, Ordering::SeqCst},
        time::Duration,
    };

    use futures_util::{StreamExt, stream};

    use super::*;

    /// Admits writes until its bytes are used up.
    struct Budget(AtomicU64);

    impl Reservation for Budget {
        fn reserve(&self, _: DiskUsage) -> Result<()> {
            Ok(())
        }

        fn write(&self, usage: DiskUsage) -> Result<()> {
            let taken = self.0.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(usage.bytes));
            taken.map(drop).map_err(|_| Error::new(ErrorKind::ResourceExhausted, "no room"))
        }
    }

    fn parts(count: usize) -> ByteStream {
        stream::repeat_with(|| Ok(vec![7; 100])).take(count).boxed()
    }

    async fn until_empty(directory: &Path) {
        let emptied = async {
            while fs::read_dir(directory).unwrap().count() > 0 {
                tokio::task::yield_now().await;
            }
        };
        tokio::time::timeout(Duration::from_secs(30), emptied).await.unwrap();
    }

    #[tokio::test]
    async fn an_endless_archive_is_refused_and_leaves_no_file() {
        let (spool, space) = (tempfile::tempdir().unwrap(), Arc::new(Budget(u64::MAX.into())));
        let upload =
            |count| write(spool.path(), parts(count), 1000, space.clone(), || ready(false));
        assert_eq!(fs::read(upload(10).await.unwrap().path()).unwrap(), [7; 1000]);
        let endless = upload(usize::MAX).await;
        assert_eq!(endless.err().map(|it| it.kind()), Some(ErrorKind::ResourceExhausted));
        until_empty(spool.path()).await;
    }

    #[tokio::test]
    async fn an_upload_is_refused_where_its_room_ends_unless_collecting_images_makes_more() {
        let (spool, space) = (tempfile::tempdir().unwrap(), Arc::new(Budget(250.into())));
        let refused = write(spool.path(), parts(10), 1000, space.clone(), || ready(false)).await;
        assert_eq!(refused.err().unwrap().message(), "no room");
        until_empty(spool.path()).await;

        let collect = || ready(space.0.fetch_add(300, SeqCst) < 100);
        let received = write(spool.path(), parts(10), 1000, space.clone(), collect).await;
        assert_eq!(fs::read(received.unwrap().path()).unwrap(), [7; 1000]);
    }
}
