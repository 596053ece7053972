//! Connections to the ports of sandboxes.

use std::net::{Ipv4Addr, Ipv6Addr};

use async_trait::async_trait;
use cubelet_sandbox_core::{Context, Error, ErrorKind, Result, adapter::Feature};
use cubelet_service::{Connection, PortOptions, PortProxy, Ports, SandboxRef};
use tokio::net::TcpStream;

use super::{Engine, processes::require_not_paused};
use crate::throttle::Purpose;

#[async_trait]
impl Ports for Engine {
    async fn connect_port(&self, target: &SandboxRef, port: u16) -> Result<Box<dyn Connection>> {
        self.connect_port_with(target, port, PortOptions::default()).await
    }
}

#[async_trait]
impl PortProxy for Engine {
    async fn connect_port_with(
        &self,
        target: &SandboxRef,
        port: u16,
        options: PortOptions,
    ) -> Result<Box<dyn Connection>> {
        let call = self.wake(target).await?;
        let (owner, sandbox) = (self.owner(target)?, self.sandbox(target)?);
        require_not_paused(&sandbox)?;
        self.require(target, Feature::Network)?;
        let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        let loopback = loopback.into_iter().filter(|_| !options.skip_loopback);
        for ip in loopback.chain(sandbox.status.ip) {
            let stream = match self.guest(target)?.connect(owner.id(), (ip, port).into()).await {
                Err(error) if error.kind() == ErrorKind::Unavailable => continue,
                connected => connected?,
            };
            let stream = stream.set_nodelay(true).and_then(|()| TcpStream::from_std(stream));
            let stream = stream.context(|| format!("cannot connect to port {port}"))?;
            let purpose = if options.is_visitor { Purpose::Visitor } else { Purpose::Owner };
            return Ok(Box::new(owner.throttle(stream, purpose, Some(call))));
        }
        let name = &sandbox.metadata.name;
        let message = format_args!("nothing in sandbox {name} accepts connections on port {port}");
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    async fn identity_keys(&self) -> Result<(String, serde_json::Value)> {
        self.parts.proxy.key_set().await
    }
}
