//! The files of a snapshot's container, on their way to another store.

use std::{io::Read, sync::Arc};

use serde::{Deserialize, Serialize};

use super::ImageConfig;
use crate::Result;

/// Describes the tar archives that hold a container's files: first that of the image, if any, and
/// then one layer for each overlay.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, derive_new::new)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct PackedFiles {
    /// The configuration of the image below. `None` is `host`, which has no archive.
    pub image: Option<ImageConfig>,
    /// The mount point of each overlay.
    pub overlays: Vec<String>,
}

impl PackedFiles {
    /// How many archives there are.
    pub fn archive_count(&self) -> usize {
        usize::from(self.image.is_some()) + self.overlays.len()
    }
}

/// Opens an archive at its start. That, and each read, may wait for the disk.
pub type OpenArchive = Arc<dyn Fn() -> Result<Box<dyn Read>> + Send + Sync>;
