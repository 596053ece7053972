//! A number in a file, which says how far a reader has got.

use std::{
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
};

use cubelet_sandbox_core::Result;

use crate::{Durability, write_atomic};

/// How far a reader has got. A power cut can set it back, so the reader has to bear repeats.
#[derive(Clone, Debug)]
pub struct Cursor(PathBuf);

impl Cursor {
    /// The cursor that is kept at `path`.
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    /// The last position that was saved, or 0 if it cannot be read.
    pub fn load(&self) -> u64 {
        fs::read_to_string(&self.0).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
    }

    /// Saves a position, and makes the file's directory if need be.
    pub fn save(&self, position: u64) -> Result<()> {
        if let Some(directory) = self.0.parent() {
            DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        }
        write_atomic(&self.0, format!("{position}\n").as_bytes(), 0o600, Durability::Crash)
    }
}
