//! The fields of a spec that an update may change.

use super::{NetworkSpec, SandboxSpec};
use crate::{Error, Result};

impl SandboxSpec {
    /// Refuses a change to anything but images, CPU and memory, network rules, the variables of
    /// commands, deadlines and the grace period.
    pub fn check_update(&self, new: &Self) -> Result<()> {
        let mut allowed = self.clone();
        for (own, new) in allowed.all_containers_mut().zip(new.all_containers()) {
            if own.keep_files && own.image != new.image {
                return Err(Error::invalid(format_args!(
                    "the image of container {} cannot change: it keeps its files, which rest on it",
                    own.name
                )));
            }
            own.image.clone_from(&new.image);
            own.image_pull_policy = new.image_pull_policy;
            own.resources.requests.clone_from(&new.resources.requests);
            own.resources.limits.cpu.clone_from(&new.resources.limits.cpu);
            own.resources.limits.memory.clone_from(&new.resources.limits.memory);
        }
        allowed.network = NetworkSpec {
            mode: self.network.mode,
            ingress_bandwidth: self.network.ingress_bandwidth.clone(),
            egress_bandwidth: self.network.egress_bandwidth.clone(),
            ..new.network.clone()
        };
        allowed.command_env.clone_from(&new.command_env);
        allowed.termination_grace_period_seconds = new.termination_grace_period_seconds;
        allowed.active_deadline_seconds = new.active_deadline_seconds;
        allowed.progress_deadline_seconds = new.progress_deadline_seconds;
        allowed.shutdown_time = new.shutdown_time;
        allowed.shutdown_policy = new.shutdown_policy;
        allowed.hibernate_after_idle_seconds = new.hibernate_after_idle_seconds;

        let parts = [
            ("spec.initContainers", allowed.init_containers == new.init_containers),
            ("spec.containers", allowed.containers == new.containers),
            ("spec.volumes", allowed.volumes == new.volumes),
            ("spec.restartPolicy", allowed.restart_policy == new.restart_policy),
            ("spec.securityContext", allowed.security_context == new.security_context),
            ("spec.network.mode", allowed.network.mode == new.network.mode),
            ("spec.network", allowed.network == new.network),
            ("spec.runtimeClassName", allowed.runtime_class_name == new.runtime_class_name),
            ("spec", allowed == *new),
        ];
        parts.into_iter().find(|(_, same)| !same).map_or(Ok(()), |(field, _)| {
            Err(Error::invalid(format_args!(
                "{field}: only images, CPU, memory, network rules, deadlines and the grace period \
                 can change in a sandbox that exists; delete it first"
            )))
        })
    }
}
