//! Room on a filesystem.

use serde::{Deserialize, Serialize};

/// An amount of both things that a filesystem can run out of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Space {
    /// Bytes.
    pub bytes: u64,
    /// Files, directories and links.
    pub inodes: u64,
}

impl Space {
    /// No space.
    pub const ZERO: Self = Self::new(0, 0);

    /// Makes an amount.
    pub const fn new(bytes: u64, inodes: u64) -> Self {
        Self { bytes, inodes }
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self::new(self.bytes.saturating_add(other.bytes), self.inodes.saturating_add(other.inodes))
    }

    pub(super) fn minus(self, other: Self) -> Self {
        Self::new(self.bytes.saturating_sub(other.bytes), self.inodes.saturating_sub(other.inodes))
    }
}

/// The filesystem that holds the images, as `statvfs` reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Filesystem {
    /// Its size. Zero is no limit, which is what btrfs reports for inodes.
    pub capacity: Space,
    /// What is free.
    pub available: Space,
}

impl Filesystem {
    /// Makes a measurement.
    pub fn new(capacity: Space, available: Space) -> Self {
        Self { capacity, available }
    }

    pub(super) fn bytes(&self) -> Gauge {
        Gauge { capacity: self.capacity.bytes, available: self.available.bytes }
    }

    pub(super) fn inodes(&self) -> Gauge {
        Gauge { capacity: self.capacity.inodes, available: self.available.inodes }
    }
}

/// Either the bytes or the inodes of a filesystem.
#[derive(Clone, Copy)]
pub(super) struct Gauge {
    capacity: u64,
    available: u64,
}

impl Gauge {
    /// In percent, rounded up, as the kubelet has it.
    pub(super) fn usage(self) -> u8 {
        let available = u128::from(self.available.min(self.capacity));
        (available * 100).checked_div(self.capacity.into()).map_or(0, |free| 100 - free as u8)
    }

    /// What must be freed to bring the usage down to `percent`.
    pub(super) fn excess_over(self, percent: u8) -> u64 {
        let wanted = (u128::from(self.capacity) * u128::from(100 - percent)).div_ceil(100);
        (wanted as u64).saturating_sub(self.available)
    }
}
