//! What a spec means by what it leaves out.

use std::time::Duration;

use super::{Container, Probe, SandboxSpec};

const GRACE_SECONDS: u64 = 30;
const SHM_BYTES: u64 = 64 << 20;

impl SandboxSpec {
    /// Spells out the defaults, so that specs which mean the same are equal.
    pub fn fill_defaults(&mut self) {
        self.termination_grace_period_seconds.get_or_insert(GRACE_SECONDS);
        if let [only] = &mut self.containers[..]
            && only.name.is_empty()
        {
            only.name = "main".to_owned();
        }
        self.init_containers.iter_mut().chain(&mut self.containers).for_each(fill_container);
    }

    /// How long containers get between the request to stop and SIGKILL.
    pub(crate) fn grace_period(&self) -> Duration {
        Duration::from_secs(self.termination_grace_period_seconds.unwrap_or(GRACE_SECONDS))
    }

    /// The size of `/dev/shm`.
    pub fn shm_bytes(&self) -> u64 {
        self.shm_size.as_ref().map_or(SHM_BYTES, |size| size.units())
    }
}

fn fill_container(container: &mut Container) {
    let probes = [
        &mut container.startup_probe,
        &mut container.readiness_probe,
        &mut container.liveness_probe,
    ];
    probes.into_iter().flatten().for_each(fill_probe);
}

fn fill_probe(probe: &mut Probe) {
    let defaults = [
        (&mut probe.period_seconds, 10),
        (&mut probe.timeout_seconds, 1),
        (&mut probe.success_threshold, 1),
        (&mut probe.failure_threshold, 3),
    ];
    for (field, default) in defaults.into_iter().filter(|(field, _)| **field == 0) {
        *field = default;
    }
}
