//! Calls of the `Images` service.

use cubelet_sandbox_core::{
    Result,
    adapter::{ByteStream, Image, Progress},
};
use futures_util::StreamExt;

use super::{
    Client, read,
    streams::{self, answer, next},
};
use crate::wire::{self, images_client::ImagesClient, pull_image_response::Event as PullEvent};

/// `class` is the runtime class whose store is meant, or empty for the default one.
impl Client {
    /// Asks the registry for an image.
    pub async fn pull_image(
        &self,
        class: &str,
        reference: &str,
        progress: Progress,
    ) -> Result<Image> {
        let request = wire::PullImageRequest {
            reference: reference.to_owned(),
            runtime_class: class.to_owned(),
        };
        let mut answers = answer(stub!(self, ImagesClient).pull_image(request).await)?;
        loop {
            match next(&mut answers).await?.event {
                Some(PullEvent::Progress(report)) => progress(read(report)?),
                Some(PullEvent::Image(image)) => {
                    let _ = answers.message().await;
                    return read(image);
                }
                None => {}
            }
        }
    }

    /// Imports a tar archive, which may be compressed, of an OCI layout or from `docker save`.
    /// `name` replaces the name that is in it.
    pub async fn import_image(
        &self,
        class: &str,
        archive: ByteStream,
        name: Option<&str>,
    ) -> Result<Vec<Image>> {
        let (mut name, mut class) = (name.map(str::to_owned), class.to_owned());
        let mut images = stub!(self, ImagesClient);
        let imported = streams::upload(archive, |parts| {
            let part = move |(data, last)| wire::ImportImageRequest {
                name: name.take(),
                data,
                last,
                runtime_class: std::mem::take(&mut class),
            };
            images.import_image(streams::Outgoing::new(parts.map(part)))
        });
        read(imported.await?.images)
    }

    /// Every image.
    pub async fn images(&self, class: &str) -> Result<Vec<Image>> {
        let request = wire::ListImagesRequest { runtime_class: class.to_owned() };
        read(answer(stub!(self, ImagesClient).list_images(request).await)?.images)
    }

    /// Keeps an image from being collected, or lets it be.
    pub async fn pin_image(&self, class: &str, reference: &str, pinned: bool) -> Result<Image> {
        let request = wire::PinImageRequest {
            reference: reference.to_owned(),
            runtime_class: class.to_owned(),
            unpin: !pinned,
        };
        read(answer(stub!(self, ImagesClient).pin_image(request).await)?)
    }

    /// Removes a name or, given an ID, every name of that image.
    pub async fn remove_image(&self, class: &str, reference: &str) -> Result<()> {
        let request = wire::RemoveImageRequest {
            reference: reference.to_owned(),
            runtime_class: class.to_owned(),
        };
        answer(stub!(self, ImagesClient).remove_image(request).await).map(drop)
    }
}
