//! Which root filesystem each run of a container has. Each is known by the run that it was made for.

use super::{Machine, container::Slot};

/// What the start of a run does about root filesystems.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RootFsPlan {
    /// The one that it runs on. If that is an earlier run's, its files stay.
    pub number: u32,
    /// One to remove first.
    pub remove_before: Option<u32>,
    /// One to remove once it has started, since no failed update can want it back then.
    pub remove_after: Option<u32>,
}

impl Slot {
    /// That of the current run, or else of the last, unless the container keeps its files.
    pub(super) fn rootfs(&self) -> u32 {
        self.borrowed_rootfs.unwrap_or(self.attempt())
    }
}

impl Machine {
    /// What the next [`Task::Start`](super::Task::Start) of a container is to do.
    pub fn rootfs_plan(&self, index: usize) -> RootFsPlan {
        let slot = &self.record.slots[index];
        if self.spec().container(index).keep_files {
            return RootFsPlan { number: 0, remove_before: None, remove_after: None };
        }
        let last = (slot.runs > 0).then(|| slot.rootfs());
        let remove_before = last.filter(|_| last != slot.spare_rootfs);
        let swapping = self.swapping();
        if !swapping.iter().any(|(own, _)| *own == index) {
            let number = slot.spare_rootfs.unwrap_or(slot.runs);
            return RootFsPlan { number, remove_before, remove_after: None };
        }
        let mut others = swapping.iter().filter(|(other, _)| *other != index);
        let is_last = others.all(|(other, runs)| self.record.slots[*other].runs > *runs);
        let remove_after = slot.spare_rootfs.filter(|_| is_last);
        RootFsPlan { number: slot.runs, remove_before, remove_after }
    }

    /// Notes which one a run that has just begun was started on.
    pub(super) fn note_rootfs(&mut self, index: usize) {
        let is_swapped = self.swapping().iter().any(|(own, _)| *own == index);
        let slot = &mut self.record.slots[index];
        slot.borrowed_rootfs = slot.spare_rootfs.take_if(|_| !is_swapped && !slot.outdated);
    }
}
