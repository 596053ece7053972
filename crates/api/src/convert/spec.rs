//! What is wanted of a sandbox.

use cubelet_sandbox_core::{
    Metadata, Sandbox,
    spec::{
        Container, EmptyDir, EnvVar, HostPath, Medium, NetworkMode, NetworkSpec, Port, Protocol,
        PullPolicy, ResourceList, Resources, RestartPolicy, SandboxSpec, SecurityContext, Volume,
        VolumeMount, VolumeSource,
    },
};

use super::{Invalid, Wire, field};
use crate::wire::{self, volume::Source};

message!(Sandbox, Sandbox { metadata, spec, status });
message!(
    Metadata,
    Metadata {
        name,
        namespace,
        labels,
        annotations,
        uid,
        revision,
        creation_timestamp,
        deletion_timestamp,
    }
);
message!(
    SandboxSpec,
    SandboxSpec {
        containers,
        volumes,
        restart_policy,
        termination_grace_period_seconds,
        hostname,
        network,
        shm_size,
        auto_remove,
    }
);
enumeration!(RestartPolicy, RestartPolicy { Never, OnFailure, Always } default Never);

message!(
    Container,
    Container {
        name,
        image,
        image_pull_policy,
        command,
        args,
        working_dir,
        user,
        env,
        ports,
        resources,
        volume_mounts,
        security_context,
        stdin,
        tty,
        init,
    }
);
enumeration!(PullPolicy, PullPolicy { IfNotPresent, Always, Never } default IfNotPresent);
message!(EnvVar, EnvVar { name, value });
message!(Resources, Resources { limits });
message!(ResourceList, ResourceList { cpu, memory, pids });
message!(
    SecurityContext,
    SecurityContext { allow_privilege_escalation, read_only_root_filesystem }
);

message!(NetworkSpec, NetworkSpec { mode, allow, deny });
enumeration!(NetworkMode, NetworkMode { Routed, None } default Routed);
message!(Port, Port { name, container_port, host_port, host_ip, protocol });
enumeration!(Protocol, Protocol { Tcp, Udp } default Tcp);

message!(HostPath, HostPath { path });
message!(EmptyDir, EmptyDir { medium, size_limit });
enumeration!(Medium, Medium { Disk, Memory } default Disk);
message!(VolumeMount, VolumeMount { name, mount_path, read_only });

impl Wire<wire::Volume> for Volume {
    fn to_wire(&self) -> wire::Volume {
        let source = match &self.source {
            VolumeSource::HostPath(source) => Some(Source::HostPath(source.to_wire())),
            VolumeSource::EmptyDir(source) => Some(Source::EmptyDir(source.to_wire())),
            _ => None,
        };
        wire::Volume { name: self.name.clone(), source }
    }

    fn from_wire(wire: wire::Volume) -> Result<Self, Invalid> {
        let source = match wire.source {
            Some(Source::HostPath(source)) => VolumeSource::HostPath(field("host_path", source)?),
            Some(Source::EmptyDir(source)) => VolumeSource::EmptyDir(field("empty_dir", source)?),
            None => return Err(Invalid::new("give it a source, such as host_path or empty_dir")),
        };
        Ok(Self::new(wire.name, source))
    }
}
