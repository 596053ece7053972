//! Warm starts: a template's program starts once, and its sandboxes go on from a snapshot of that.

use crate::spec::{Container, EnvVar, RestartPolicy, SandboxSpec};

/// Tells a program that it is starting to be saved, so that it can load all that it may need.
const VARIABLE: &str = "CUBELET_WARM_START";

impl SandboxSpec {
    /// Given a template's spec, that of the sandbox whose snapshot `asked` can go on from. `None` if
    /// `asked` would start another program, or start it differently.
    pub fn warm_start_source(&self, asked: &Self) -> Option<Self> {
        let mut source = self.without_lifetime();
        // A program sizes itself by its limits.
        for (own, asked) in source.containers.iter_mut().zip(&asked.containers) {
            own.resources.limits.cpu.clone_from(&asked.resources.limits.cpu);
            own.resources.limits.memory.clone_from(&asked.resources.limits.memory);
        }
        let mut asked = asked.without_lifetime();
        source.network.trust_proxy |= asked.network.trust_proxy;
        let mode = std::mem::replace(&mut asked.network, source.network.clone()).mode;
        for (asked, own) in asked.containers.iter_mut().zip(&source.containers) {
            let own = &own.resources.limits.ephemeral_storage;
            asked.resources.limits.ephemeral_storage.clone_from(own);
        }
        let is_alike = asked == source && mode == source.network.mode;
        source.containers.first_mut()?.env.push(EnvVar::new(VARIABLE, "1"));
        is_alike.then_some(source)
    }

    /// Leaves out what a program cannot tell while it starts.
    fn without_lifetime(&self) -> Self {
        let mut spec = Self {
            restart_policy: RestartPolicy::Never,
            termination_grace_period_seconds: Some(0),
            auto_remove: false,
            active_deadline_seconds: None,
            progress_deadline_seconds: None,
            shutdown_time: None,
            shutdown_policy: Default::default(),
            hibernate_after_idle_seconds: Some(0),
            command_env: Default::default(),
            ..self.clone()
        };
        for Container { keep_files, ports, resources, .. } in &mut spec.containers {
            (*keep_files, resources.requests) = Default::default();
            ports.iter_mut().for_each(|port| (port.host_port, port.host_ip) = (None, None));
        }
        spec.fill_defaults();
        spec
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::NetworkMode;

    #[test]
    fn only_a_request_that_starts_the_same_program_in_the_same_way_has_a_source() {
        let template = SandboxSpec::new(Container::new("host", ["serve"]));
        let source_after = |change: fn(&mut SandboxSpec)| {
            let mut asked = template.clone();
            change(&mut asked);
            template.warm_start_source(&asked)
        };
        let plain = source_after(|_| {});
        assert!(plain.is_some());
        let unseen: [fn(&mut SandboxSpec); 4] = [
            |it| it.restart_policy = RestartPolicy::Always,
            |it| it.containers[0].keep_files = true,
            |it| _ = it.command_env.insert("A".into(), "b".into()),
            |it| it.network.deny.push("0.0.0.0/0".parse().unwrap()),
        ];
        unseen.into_iter().for_each(|change| assert_eq!(source_after(change), plain));
        let seen: [fn(&mut SandboxSpec); 4] = [
            |it| it.containers[0].args.push("--debug".into()),
            |it| it.containers[0].env.push(EnvVar::new("A", "b")),
            |it| it.containers[0].user = "nobody".into(),
            |it| it.network.mode = NetworkMode::None,
        ];
        seen.into_iter().for_each(|change| assert_eq!(source_after(change), None));
        let larger = source_after(|it| it.containers[0].resources.limits.cpu = Some(2.into()));
        assert_eq!(larger.unwrap().containers[0].resources.limits.cpu, Some(2.into()));
    }
}
