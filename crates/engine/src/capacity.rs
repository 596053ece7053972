//! What sandboxes may take of the machine.

use cubelet_sandbox_core::{Quantity, Result, Sandbox, adapter::Limits, spec::Container};

use crate::{engine::Shared, node};

impl Shared {
    /// What the kernel holds a container to.
    pub(crate) fn limits_of(&self, container: &Container) -> Limits {
        let (asked, requests) = (&container.resources.limits, &container.resources.requests);
        let mut limits = Limits::default();
        limits.cpu_millis = asked.cpu.as_ref().map(Quantity::millis);
        limits.cpu_request_millis = requests.cpu.as_ref().map(Quantity::millis);
        limits.memory_bytes = asked.memory.as_ref().map(Quantity::units);
        limits.pids = asked.pids.as_ref().map(Quantity::units);
        limits
    }

    /// Refuses new resources, for a sandbox that exists, that the machine cannot give it.
    pub(crate) fn admit_resize(&self, wanted: &Sandbox) -> Result<()> {
        node::check_limits(&self.node, &wanted.spec)
    }
}
