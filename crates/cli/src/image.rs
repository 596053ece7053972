//! `cubelet image`.

use std::{
    io::Write,
    path::{Path, PathBuf},
    sync::Arc,
};

use clap::{Args, Subcommand};
use cubelet_sandbox_core::{
    Context, Error, ImageRef, Result,
    adapter::{ByteStream, Image},
};
use indicatif::HumanBytes;

use crate::{
    Globals, archive,
    failure::{Failure, Outcome},
    output::{self, Format, report_each, row},
    progress::{PullBars, short_digest},
};

#[derive(Debug, Args)]
pub(crate) struct ImageCommand {
    /// The runtime class whose image store to use [default: the daemon's]
    #[arg(long, value_name = "CLASS", global = true)]
    runtime: Option<String>,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Debug, Subcommand)]
enum Verb {
    /// Pull an image from its registry
    Pull {
        /// Such as debian:12 or registry.example.com/team/app@sha256:...
        reference: ImageRef,
        /// Show no progress
        #[arg(short, long)]
        quiet: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Send an image to the registry in its name
    Push {
        /// Such as registry.example.com/team/app:1
        name: ImageRef,
        #[command(flatten)]
        format: Format,
    },
    /// Give an image one more name
    Tag {
        /// A name or an ID
        source: ImageRef,
        /// The new name
        name: ImageRef,
    },
    /// Write an image as an archive that Docker and podman load
    #[command(alias = "save")]
    Export {
        /// A name or an ID
        reference: ImageRef,
        /// Where the archive goes, or - for standard output
        file: PathBuf,
    },
    /// Import an OCI layout, an archive from `docker save`, or a root filesystem
    #[command(alias = "load")]
    Import {
        /// A tar file, which may be compressed; a directory; or - for standard input
        source: PathBuf,
        /// Replace the image's name in the archive
        #[arg(long, value_name = "REFERENCE")]
        name: Option<String>,
        /// The tar file holds a root filesystem, as from `docker export` or debootstrap
        #[arg(long, requires = "name")]
        rootfs: bool,
        #[command(flatten)]
        format: Format,
    },
    /// List images
    #[command(alias = "list")]
    Ls {
        #[command(flatten)]
        format: Format,
    },
    /// Protect images from garbage collection; imported ones start out pinned
    Pin(References),
    /// Let images be collected
    Unpin(References),
    /// Remove images
    Rm(References),
}

#[derive(Debug, Args)]
struct References {
    /// Names or IDs
    #[arg(required = true, value_name = "REFERENCE")]
    references: Vec<ImageRef>,
}

impl ImageCommand {
    pub(crate) async fn run(self, globals: &Globals) -> Outcome {
        let class = &self.runtime.unwrap_or_default();
        match self.verb {
            Verb::Pull { reference, quiet, format } => {
                let service = globals.connect().await?;
                let bars = PullBars::on_terminal().filter(|_| !quiet);
                let progress =
                    bars.as_ref().map_or_else(|| Arc::new(drop) as _, PullBars::progress);
                let image = service.pull_image(class, &reference, progress).await?;
                drop(bars);
                format.print(&image, || print_names(std::slice::from_ref(&image)))?;
            }
            Verb::Push { name, format } => {
                let digest = globals.connect().await?.push_image(class, &name).await?;
                format.print(&serde_json::json!({"digest": digest}), || output::line(&digest))?;
            }
            Verb::Tag { source, name } => {
                globals.connect().await?.tag_image(class, &source, &name).await?;
            }
            Verb::Export { reference, file } => {
                let start =
                    async { globals.connect().await?.export_image(class, &reference).await };
                return archive::write_to(&file, archive::IMAGE_MODE, start).await;
            }
            Verb::Import { source, name: Some(name), rootfs: true, format } => {
                if source.is_dir() {
                    let why = "--rootfs takes a tar file: pipe `tar -C DIR -c .` to it as -";
                    return Err(Error::invalid(why).into());
                }
                let archive = archive::fail_early(open(source)?).await?;
                let images =
                    [globals.connect().await?.import_rootfs(class, archive, &name.into()).await?];
                format.print(&images, || print_names(&images))?;
            }
            Verb::Import { source, name, format, .. } => {
                let archive = archive::fail_early(open(source)?).await?;
                let images =
                    globals.connect().await?.import_image(class, archive, name.as_deref()).await?;
                format.print(&images, || print_names(&images))?;
            }
            Verb::Ls { format } => {
                let images = globals.connect().await?.images(class).await?;
                format.print(&images, || print_table(&images))?;
            }
            Verb::Pin(References { references }) => {
                return pin(globals, class, references, true).await;
            }
            Verb::Unpin(References { references }) => {
                return pin(globals, class, references, false).await;
            }
            Verb::Rm(References { references }) => {
                let (service, mut results) = (globals.connect().await?, Vec::new());
                for reference in references {
                    let removed = service.remove_image(class, &reference).await;
                    results.push(
                        removed.map_err(Failure::from).and_then(|()| output::line(reference)),
                    );
                }
                return report_each(results);
            }
        }
        Ok(())
    }
}

async fn pin(globals: &Globals, class: &str, references: Vec<ImageRef>, pinned: bool) -> Outcome {
    let (service, mut results) = (globals.connect().await?, Vec::new());
    for reference in references {
        let image = service.pin_image(class, &reference, pinned).await.map_err(Failure::from);
        results.push(image.and_then(|_| output::line(reference)));
    }
    report_each(results)
}

fn open(source: PathBuf) -> Result<ByteStream> {
    if source == Path::new("-") || !source.is_dir() {
        return archive::read_from(source);
    }
    Ok(archive::from_writer(move |to| {
        pack_layout(&source, to).context(|| format!("cannot import {}", source.display()))
    }))
}

fn pack_layout(directory: &Path, to: &mut dyn Write) -> Result<()> {
    // So that a slip such as `import /` does not send the whole disk.
    if !["index.json", "manifest.json"].iter().any(|name| directory.join(name).exists()) {
        return Err(Error::invalid("it has no index.json or manifest.json, so it is not an image"));
    }
    let mut builder = tar::Builder::new(to);
    builder.follow_symlinks(false);
    builder.sparse(false);
    builder.append_dir_all("", directory)?;
    Ok(builder.finish()?)
}

/// Prints each image's names, or its ID if it has none.
fn print_names(images: &[Image]) -> Outcome {
    images.iter().try_for_each(|image| match &image.names[..] {
        [] => output::line(&image.id),
        names => names.iter().try_for_each(output::line),
    })
}

fn print_table(images: &[Image]) -> Outcome {
    let mut rows = vec![row([&"NAME", &"ID", &"SIZE", &"AGE", &"PINNED"])];
    for image in images {
        let size = HumanBytes(image.size_bytes).to_string().replace(' ', "");
        let (size, age) = match &*image.id {
            "host" => ("-".to_owned(), "-".to_owned()),
            _ => (size, output::age(image.added_at)),
        };
        let unnamed = image.names.is_empty().then_some("-");
        let names = image.names.iter().map(ImageRef::as_str).chain(unnamed);
        let (id, pinned) = (short_digest(&image.id), if image.pinned { "yes" } else { "no" });
        rows.extend(names.map(|name| row([&name, &id, &size, &age, &pinned])));
    }
    output::table(rows)
}
