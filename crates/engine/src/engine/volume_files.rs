//! The files of persistent volumes.

use std::{
    io::{self, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use cubelet_sandbox_core::{Error, ErrorKind, Result, adapter::ByteStream, object::ObjectKey};
use cubelet_service::{NewVolumeEntry, Permissions, VolumeEntry, VolumeFiles};
use futures_util::{TryStreamExt, stream};
use tokio::sync::Semaphore;

use super::Engine;
use crate::{
    blocking,
    volumes::files::{VolumeRoot, normalize},
};

const CHUNK_BYTES: u64 = 128 << 10;
const MAX_PATH_BYTES: usize = 4095;
/// Bounds the recursion of a listing, and its open directories.
const MAX_DEPTH: u32 = 64;

/// A path in an open volume, and what is being done to it.
struct Target {
    root: VolumeRoot,
    path: PathBuf,
    verb: &'static str,
    permits: Arc<Semaphore>,
}

impl Target {
    async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&VolumeRoot, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.permits.clone().acquire_owned().await.map_err(Error::internal)?;
        let own = self.clone();
        blocking(move || {
            let _permit = permit;
            work(&own.root, &own.path).map_err(|error| own.explain(&error))
        })
        .await
    }

    fn explain(&self, error: &io::Error) -> Error {
        use io::ErrorKind::*;

        let cause = match error.raw_os_error() {
            Some(code) => Error::from(io::Error::from_raw_os_error(code)).to_string(),
            None => error.to_string(),
        };
        let (kind, cause) = match error.kind() {
            NotFound | NotADirectory => (ErrorKind::NotFound, &*cause),
            AlreadyExists => (ErrorKind::AlreadyExists, "it exists"),
            StorageFull | QuotaExceeded | FileTooLarge => (
                ErrorKind::ResourceExhausted,
                "the volume is full, or its namespace has no disk space left",
            ),
            InvalidInput | InvalidFilename | IsADirectory => (ErrorKind::InvalidArgument, &*cause),
            _ if error.raw_os_error() == Some(nix::libc::ELOOP) => {
                (ErrorKind::InvalidArgument, &*cause)
            }
            WouldBlock => (ErrorKind::Unavailable, &*cause),
            _ => (ErrorKind::Internal, &*cause),
        };
        Error::new(kind, format_args!("cannot {} {}: {cause}", self.verb, self.path.display()))
    }
}

fn check(Permissions { uid, gid, mode }: Permissions) -> Result<()> {
    let limits = [("uid", uid, u32::MAX - 1), ("gid", gid, u32::MAX - 1), ("mode", mode, 0o7777)];
    match limits.into_iter().find(|(_, given, max)| *given > Some(*max)) {
        Some((field, _, max)) => Err(Error::invalid(format_args!("{field}: it is above {max}"))),
        None => Ok(()),
    }
}

impl Engine {
    async fn volume_target(
        &self,
        claim: &ObjectKey,
        verb: &'static str,
        path: &str,
    ) -> Result<Arc<Target>> {
        if path.len() > MAX_PATH_BYTES || path.contains('\0') {
            return Err(Error::invalid("path: it has a NUL byte, or is longer than 4095 bytes"));
        }
        let (volumes, claim, path) = (self.parts.volumes.clone(), claim.clone(), normalize(path));
        self.run_to_completion(async move {
            let permits = volumes.file_calls.clone();
            let _permit = volumes.file_calls.acquire().await.map_err(Error::internal)?;
            let (place, _) =
                volumes.claimed_path(&claim.namespace, &claim.name, false, None).await?;
            blocking(move || {
                Ok(Arc::new(Target { root: VolumeRoot::open(place)?, path, verb, permits }))
            })
            .await
        })
        .await
    }
}

#[async_trait]
impl VolumeFiles for Engine {
    async fn volume_entry(&self, claim: &ObjectKey, path: &str) -> Result<VolumeEntry> {
        self.volume_target(claim, "look at", path).await?.run(VolumeRoot::entry).await
    }

    async fn list_volume(
        &self,
        claim: &ObjectKey,
        path: &str,
        depth: u32,
    ) -> Result<Vec<VolumeEntry>> {
        let target = self.volume_target(claim, "list", path).await?;
        target.run(move |root, path| root.list(path, depth.min(MAX_DEPTH))).await
    }

    async fn read_volume_file(&self, claim: &ObjectKey, path: &str) -> Result<(u64, ByteStream)> {
        let target = self.volume_target(claim, "read", path).await?;
        let open = |root: &VolumeRoot, path: &Path| {
            let file = root.read(path)?;
            Ok((file.metadata()?.len(), Arc::new(file)))
        };
        let mut entry = self.volume_file_entry(claim, "download", path);
        let (length, file) = entry.watch(target.run(open)).await?;
        let chunks = stream::try_unfold(0, move |offset| {
            let (target, file) = (target.clone(), file.clone());
            async move {
                let end = length.min(offset + CHUNK_BYTES);
                if end == offset {
                    return Ok(None);
                }
                let read = move |_: &VolumeRoot, _: &Path| {
                    let mut chunk = vec![0; (end - offset) as usize];
                    file.read_exact_at(&mut chunk, offset).map(|()| Some((chunk, end)))
                };
                target.run(read).await
            }
        });
        Ok((length, entry.with_download(Box::pin(chunks))))
    }

    async fn write_volume_file(
        &self,
        claim: &ObjectKey,
        path: &str,
        options: NewVolumeEntry,
        content: ByteStream,
    ) -> Result<VolumeEntry> {
        check(options.permissions)?;
        let target = self.volume_target(claim, "write", path).await?;
        let write = |mut content: ByteStream| async move {
            let mut new = target.run(move |root, path| root.begin_write(path, options)).await?;
            while let Some(chunk) = content.try_next().await? {
                new = target.run(move |_, _| new.file.write_all(&chunk).map(|()| new)).await?;
            }
            target.run(move |_, _| new.commit()).await
        };
        self.volume_file_entry(claim, "upload", path).with_upload(content, write).await
    }

    async fn make_volume_dir(
        &self,
        claim: &ObjectKey,
        path: &str,
        options: NewVolumeEntry,
    ) -> Result<VolumeEntry> {
        check(options.permissions)?;
        let target = self.volume_target(claim, "make the directory", path).await?;
        let made = target.run(move |root, path| root.make_dir(path, options));
        self.volume_file_entry(claim, "mkdir", path).watch(made).await
    }

    async fn set_volume_permissions(
        &self,
        claim: &ObjectKey,
        path: &str,
        permissions: Permissions,
    ) -> Result<VolumeEntry> {
        check(permissions)?;
        let target = self.volume_target(claim, "change", path).await?;
        let changed = target.run(move |root, path| root.set_permissions(path, permissions));
        self.volume_file_entry(claim, "chmod", path).watch(changed).await
    }

    async fn remove_from_volume(&self, claim: &ObjectKey, path: &str) -> Result<()> {
        let target = self.volume_target(claim, "remove", path).await?;
        self.volume_file_entry(claim, "remove", path).watch(target.run(VolumeRoot::remove)).await
    }
}
