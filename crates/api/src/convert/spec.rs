//! A sandbox's metadata and spec.

use cubelet_sandbox_core::{
    Metadata, Origin, Sandbox, Source,
    spec::{
        DiskIo, HeaderRule, HostAlias, NetworkMode, NetworkSpec, Port, Protocol, RestartPolicy,
        SandboxSecurityContext, SandboxSpec, SecretRule, ShutdownPolicy, SocksProxy,
    },
};
use serde_json::{Value, json};

use super::{Invalid, Wire, field};
use crate::wire;

message!(Sandbox);
message!(Metadata);
message!(SandboxSpec);
message!(DiskIo);
enumeration!(Source, Source { Library, Grpc, E2b, K8s } default Library);
enumeration!(RestartPolicy, RestartPolicy { Never, OnFailure, Always } default Never);
enumeration!(ShutdownPolicy, ShutdownPolicy { Retain, Delete, Pause, Hibernate } default Retain);
message!(SandboxSecurityContext);

message!(NetworkSpec);
message!(HeaderRule);
message!(SecretRule);
message!(SocksProxy);
enumeration!(NetworkMode, NetworkMode { Routed, None } default Routed);
message!(Port);
enumeration!(Protocol, Protocol { Tcp, Udp } default Tcp);

impl Wire<wire::HostAlias> for HostAlias {
    fn to_wire(&self) -> wire::HostAlias {
        wire::HostAlias { ip: self.ip.to_wire(), hostnames: self.hostnames.clone() }
    }

    fn from_wire(wire: wire::HostAlias) -> Result<Self, Invalid> {
        Ok(Self::new(field("ip", wire.ip)?, wire.hostnames))
    }
}

/// An origin is sent in its JSON form, `"kind"` or `{"kind": "name"}`, so a new kind of owner needs no schema.
impl Wire<wire::Origin> for Origin {
    fn to_wire(&self) -> wire::Origin {
        let (kind, name) = match json!(self) {
            Value::String(kind) => (kind, Value::Null),
            Value::Object(owner) => owner.into_iter().next().unwrap_or_default(),
            _ => Default::default(),
        };
        wire::Origin { kind, name: name.as_str().unwrap_or_default().to_owned() }
    }

    fn from_wire(wire::Origin { kind, name }: wire::Origin) -> Result<Self, Invalid> {
        let origin = if name.is_empty() { json!(kind) } else { json!({ kind: name }) };
        // An origin is informational, so one from a newer daemon must not make a sandbox unreadable.
        Ok(serde_json::from_value(origin).unwrap_or_default())
    }
}

optional!(Origin, wire::Origin);
