//! The length and checksum of each file of a checkpoint. CRIU notices little damage itself.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use cubelet_sandbox_core::Result;
use flate2::Crc;
use serde::{Deserialize, Serialize};

use super::damaged;
use crate::step::Step;

/// Small enough to stay in the processor's cache between the read and the sum.
const BUFFER_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Checksum {
    length: u64,
    crc32: u32,
}

impl Checksum {
    fn of(path: &Path, buffer: &mut [u8]) -> io::Result<Self> {
        let (mut file, mut crc, mut length) = (File::open(path)?, Crc::new(), 0);
        loop {
            match file.read(buffer)? {
                0 => return Ok(Self { length, crc32: crc.sum() }),
                count => {
                    crc.update(&buffer[..count]);
                    length += count as u64;
                }
            }
        }
    }
}

/// By the file's path in the checkpoint.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Checksums(BTreeMap<PathBuf, Checksum>);

impl Checksums {
    pub(super) fn of(dir: &Path, names: Vec<PathBuf>) -> io::Result<Self> {
        let mut buffer = vec![0; BUFFER_BYTES];
        let sum =
            |name: PathBuf| Checksum::of(&dir.join(&name), &mut buffer).map(|sum| (name, sum));
        names.into_iter().map(sum).collect::<io::Result<_>>().map(Self)
    }

    /// Takes out the processes' pages, which CRIU only copies and never parses.
    pub(super) fn split_off_pages(&mut self) -> Self {
        let is_pages = |name: &PathBuf, _: &mut _| {
            name.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"pages-"))
        };
        Self(self.0.extract_if(.., is_pages).collect())
    }

    pub(super) fn check_lengths(&self, dir: &Path) -> Result<()> {
        let is_whole = |(name, sum): &(&PathBuf, &Checksum)| {
            dir.join(name).metadata().is_ok_and(|file| file.len() == sum.length)
        };
        match self.0.iter().find(|file| !is_whole(file)) {
            Some((name, _)) => Err(damaged(format_args!("{} is cut or missing", name.display()))),
            None => Ok(()),
        }
    }

    pub(super) fn check_content(&self, dir: &Path) -> Result<()> {
        let mut buffer = vec![0; BUFFER_BYTES];
        for (name, sum) in &self.0 {
            let found = Checksum::of(&dir.join(name), &mut buffer);
            if found.step(|| format!("cannot read the checkpoint's {}", name.display()))? != *sum {
                return Err(damaged(format_args!("{} has the wrong checksum", name.display())));
            }
        }
        Ok(())
    }
}
