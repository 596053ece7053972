//! The spec of a sandbox: its desired state.

mod container;
mod destination;
mod disk_io;
pub(crate) mod downward;
mod egress;
mod env;
mod network;
mod probe;
mod resources;
mod sandbox;
pub(crate) mod security;
mod totals;
mod update;
mod volume;

pub use self::{
    container::{Container, PullPolicy, RestartPolicy, TerminationMessagePolicy},
    destination::{Destination, Target},
    disk_io::DiskIo,
    downward::{FieldRef, ResourceFieldRef},
    egress::{
        EGRESS_SECRET, HeaderRule, SECRET_KEY, SecretRule, SocksProxy, ValuePart, host_matches,
    },
    env::{EnvFrom, EnvSource, EnvVar, KeyRef, ObjectRef},
    network::{NetworkMode, NetworkSpec, Port, Protocol, check_bandwidth},
    probe::{Action, Exec, Grpc, Header, Hooks, HttpGet, PortRef, Probe, Scheme, Sleep, TcpSocket},
    resources::{MAX_PIDS, ResourceList, Resources},
    sandbox::{HostAlias, SandboxSpec, ShutdownPolicy},
    security::{Capabilities, SandboxSecurityContext, SecurityContext},
    volume::{
        ClaimRef, DownwardApi, DownwardItem, EmptyDir, HostPath, HostPathKind, KeyFiles, KeyToPath,
        Medium, Projected, Projection, Volume, VolumeMount, VolumeSource,
    },
};
