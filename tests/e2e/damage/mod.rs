//! Filesystems that are full, and files that are cut short or lost.

mod files;
mod full_disks;
