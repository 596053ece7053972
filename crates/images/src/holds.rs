//! Holds, which keep an image, a skeleton or a snapshot for as long as a sandbox needs it.

use std::collections::HashMap;

use cubelet_sandbox_core::SandboxId;

/// The items that each sandbox holds, through a root filesystem of some name or directly.
pub(crate) struct Holds<T>(HashMap<SandboxId, Vec<(Option<String>, T)>>);

impl<T> Default for Holds<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T: PartialEq> Holds<T> {
    /// Returns whether the hold is new.
    pub(crate) fn add(&mut self, sandbox: SandboxId, rootfs: Option<&str>, item: T) -> bool {
        let (holds, hold) = (self.0.entry(sandbox).or_default(), (rootfs.map(str::to_owned), item));
        (!holds.contains(&hold)).then(|| holds.push(hold)).is_some()
    }

    /// Ends the holds that a sandbox has through no root filesystem, except that of `kept`.
    pub(crate) fn release_direct(&mut self, sandbox: SandboxId, kept: &T) {
        if let Some(holds) = self.0.get_mut(&sandbox) {
            holds.retain(|(rootfs, item)| rootfs.is_some() || item == kept);
        }
    }

    /// Ends the holds of one root filesystem or, with `None`, all of the sandbox's.
    pub(crate) fn release(&mut self, sandbox: SandboxId, rootfs: Option<&str>) -> Vec<T> {
        let holds = self.0.remove(&sandbox).unwrap_or_default().into_iter();
        let (ended, left): (Vec<_>, Vec<_>) =
            holds.partition(|(name, _)| rootfs.is_none() || name.as_deref() == rootfs);
        self.0.extend((!left.is_empty()).then_some((sandbox, left)));
        ended.into_iter().map(|(_, item)| item).collect()
    }

    pub(crate) fn is_held_by(&self, sandbox: Option<SandboxId>, item: &T) -> bool {
        let holds = sandbox.and_then(|sandbox| self.0.get(&sandbox));
        holds.into_iter().flatten().any(|(_, held)| held == item)
    }

    /// The items that a sandbox holds through its root filesystems.
    pub(crate) fn below_rootfs(&self, sandbox: SandboxId) -> impl Iterator<Item = &T> {
        let holds = self.0.get(&sandbox).into_iter().flatten();
        holds.filter(|(rootfs, _)| rootfs.is_some()).map(|(_, item)| item)
    }

    pub(crate) fn any_holder(&self, item: &T) -> Option<SandboxId> {
        self.0.keys().copied().find(|sandbox| self.is_held_by(Some(*sandbox), item))
    }

    pub(crate) fn items(&self) -> impl Iterator<Item = &T> {
        self.0.values().flatten().map(|(_, item)| item)
    }
}
