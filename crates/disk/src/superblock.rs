//! Changes the UUID of an ext4 filesystem that is not mounted.
//!
//! `tune2fs` would do, but it is a subprocess, and refuses a filesystem that was not unmounted.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt};

use crc::{CRC_32_ISCSI, Crc};

const OFFSET: u64 = 1024;
const INCOMPATIBLE_FEATURES: usize = 0x60;
const READ_ONLY_FEATURES: usize = 0x64;
const UUID: Range<usize> = 0x68..0x78;
const CHECKSUM_SEED: usize = 0x270;
const CHECKSUM: usize = 0x3fc;
const METADATA_CSUM: u32 = 0x400;
const METADATA_CSUM_SEED: u32 = 0x2000;

pub(crate) struct Superblock([u8; 1024]);

impl Superblock {
    /// Fails for a filesystem whose UUID cannot be changed in the superblock alone.
    pub(crate) fn read(file: &File) -> io::Result<Self> {
        let mut block = Self([0; 1024]);
        file.read_exact_at(&mut block.0, OFFSET)?;
        if block.get(READ_ONLY_FEATURES) & METADATA_CSUM == 0 {
            return Err(io::Error::other("its filesystem lacks the feature metadata_csum"));
        }
        if block.get(CHECKSUM) != checksum(&block.0[..CHECKSUM]) {
            return Err(io::Error::other("its superblock is damaged"));
        }
        Ok(block)
    }

    pub(crate) fn write_uuid(mut self, file: &File, uuid: [u8; 16]) -> io::Result<()> {
        if self.0[UUID] == uuid {
            return Ok(());
        }
        // Every other checksum starts from the first UUID, so ext4 has a field to remember that.
        let features = self.get(INCOMPATIBLE_FEATURES);
        if features & METADATA_CSUM_SEED == 0 {
            self.set(CHECKSUM_SEED, checksum(&self.0[UUID]));
            self.set(INCOMPATIBLE_FEATURES, features | METADATA_CSUM_SEED);
        }
        self.0[UUID].copy_from_slice(&uuid);
        self.set(CHECKSUM, checksum(&self.0[..CHECKSUM]));
        file.write_all_at(&self.0, OFFSET)
    }

    fn get(&self, field: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|byte| self.0[field + byte]))
    }

    fn set(&mut self, field: usize, value: u32) {
        self.0[field..field + 4].copy_from_slice(&value.to_le_bytes());
    }
}

/// CRC-32C without its last inversion.
fn checksum(bytes: &[u8]) -> u32 {
    const CRC32C: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
    !CRC32C.checksum(bytes)
}
