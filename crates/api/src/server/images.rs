//! The `Images` service.

use std::{
    future::ready,
    io,
    path::{Path, PathBuf},
};

use cubelet_engine::Engine;
use cubelet_sandbox_core::{
    Context, Error, ErrorKind, Result,
    adapter::{ByteStream, Image},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use tempfile::TempPath;
use tokio::{fs, io::AsyncWriteExt};
use tonic::{Request, Response, Streaming};

use super::streams::{self, Answers, Closing, Reply, Step};
use crate::{
    convert::Wire,
    limits::{MAX_IMPORT, MAX_MESSAGE},
    status::to_status,
    wire::{
        self,
        images_server::{Images, ImagesServer},
        pull_image_response::Event,
    },
};

const SPOOL_PREFIX: &str = "import-";

pub(super) struct ImageService {
    engine: Engine,
    spool: PathBuf,
    closing: Closing,
}

pub(super) async fn service(
    engine: &Engine,
    spool: &Path,
    closing: &Closing,
) -> Result<ImagesServer<ImageService>> {
    clear_spool(spool).await.context(|| format!("cannot prepare {}", spool.display()))?;
    let service =
        ImageService { engine: engine.clone(), spool: spool.to_owned(), closing: closing.clone() };
    Ok(ImagesServer::new(service).max_decoding_message_size(MAX_MESSAGE))
}

impl ImageService {
    async fn import(
        &self,
        class: &str,
        archive: ByteStream,
        name: Option<&str>,
    ) -> Result<Vec<Image>> {
        let spooled = (receive(&self.spool, archive, MAX_IMPORT).await)
            .context(|| format!("cannot receive the archive in {}", self.spool.display()))?;
        let imported = self.engine.import_image(class, &spooled.path(), name).await;
        // The caller has never heard of that file.
        let path = spooled.path().display().to_string();
        imported.map_err(|error| {
            Error::new(error.kind(), error.message().replace(&path, "the archive"))
        })
    }
}

async fn receive(spool: &Path, mut archive: ByteStream, max_bytes: u64) -> Result<Spooled> {
    let file = tempfile::Builder::new().prefix(SPOOL_PREFIX).tempfile_in(spool)?;
    let (file, path) = file.into_parts();
    let (spooled, mut file) = (Spooled(Some(path)), fs::File::from_std(file));
    let mut size = 0;
    while let Some(data) = archive.try_next().await? {
        size += data.len() as u64;
        if size > max_bytes {
            let message = format!("it is larger than {} GiB", max_bytes >> 30);
            return Err(Error::new(ErrorKind::ResourceExhausted, message));
        }
        file.write_all(&data).await?;
    }
    file.flush().await?;
    Ok(spooled)
}

/// An archive on disk. Dropping it removes the file, off the async threads, as it may be large.
struct Spooled(Option<TempPath>);

impl Spooled {
    fn path(&self) -> PathBuf {
        self.0.as_deref().map(Path::to_owned).unwrap_or_default()
    }
}

impl Drop for Spooled {
    fn drop(&mut self) {
        let path = self.0.take();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || drop(path));
        }
    }
}

async fn clear_spool(spool: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(spool).await?;
    let mut entries = fs::read_dir(spool).await?;
    while let Some(entry) = entries.next_entry().await? {
        if entry.file_name().to_string_lossy().starts_with(SPOOL_PREFIX) {
            fs::remove_file(entry.path()).await?;
        }
    }
    Ok(())
}

#[async_trait::async_trait]
impl Images for ImageService {
    type PullImageStream = Answers<wire::PullImageResponse>;

    async fn pull_image(
        &self,
        request: Request<wire::PullImageRequest>,
    ) -> Reply<Self::PullImageStream> {
        let (engine, request) = (self.engine.clone(), request.into_inner());
        let steps = streams::with_progress(|progress| async move {
            engine.pull_image(&request.runtime_class, &request.reference, progress).await
        });
        self.closing.reply(steps.map_ok(|step| {
            let event = match step {
                Step::Progress(progress) => Event::Progress(progress.to_wire()),
                Step::Done(image) => Event::Image(image.to_wire()),
            };
            wire::PullImageResponse { event: Some(event) }
        }))
    }

    async fn import_image(
        &self,
        request: Request<Streaming<wire::ImportImageRequest>>,
    ) -> Reply<wire::ImportImageResponse> {
        let mut requests = request.into_inner();
        let mut first = streams::first(&mut requests).await?;
        let (name, class) = (first.name.take(), first.runtime_class.clone());
        let parts = stream::once(ready(Ok(first))).chain(requests);
        let archive = streams::upload(parts.map_ok(|part| (part.data, part.last)));
        let images = self.import(&class, archive, name.as_deref()).await.map_err(to_status)?;
        Ok(Response::new(wire::ImportImageResponse { images: images.to_wire() }))
    }

    async fn list_images(
        &self,
        request: Request<wire::ListImagesRequest>,
    ) -> Reply<wire::ListImagesResponse> {
        let images =
            self.engine.images(&request.get_ref().runtime_class).await.map_err(to_status)?;
        Ok(Response::new(wire::ListImagesResponse { images: images.to_wire() }))
    }

    async fn pin_image(&self, request: Request<wire::PinImageRequest>) -> Reply<wire::Image> {
        let wire::PinImageRequest { reference, unpin, runtime_class } = request.into_inner();
        streams::reply(self.engine.pin_image(&runtime_class, &reference, !unpin).await)
    }

    async fn remove_image(
        &self,
        request: Request<wire::RemoveImageRequest>,
    ) -> Reply<wire::RemoveImageResponse> {
        let wire::RemoveImageRequest { reference, runtime_class } = request.into_inner();
        self.engine.remove_image(&runtime_class, &reference).await.map_err(to_status)?;
        Ok(Response::new(wire::RemoveImageResponse {}))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn an_endless_archive_is_refused_and_leaves_no_file() {
        let spool = tempfile::tempdir().unwrap();
        let chunks = || stream::repeat_with(|| Ok(vec![7; 100]));
        let files = || std::fs::read_dir(spool.path()).unwrap().count();
        let at_the_limit = receive(spool.path(), chunks().take(10).boxed(), 1000).await;
        assert_eq!(std::fs::read(at_the_limit.unwrap().path()).unwrap(), [7; 1000]);
        let endless = receive(spool.path(), chunks().boxed(), 1000).await;
        assert_eq!(endless.err().map(|it| it.kind()), Some(ErrorKind::ResourceExhausted));
        let emptied = async {
            while files() > 0 {
                tokio::task::yield_now().await;
            }
        };
        tokio::time::timeout(Duration::from_secs(30), emptied).await.unwrap();
    }
}
