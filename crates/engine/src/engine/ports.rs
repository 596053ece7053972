//! Connections to the ports of sandboxes.

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use cubelet_events::pacing::CpuBudget;
use cubelet_sandbox_core::{Context, Error, ErrorKind, Result, adapter::Feature};
use cubelet_service::{Connection, PortOptions, PortProxy, Ports, SandboxRef};
use futures_util::FutureExt;
use tokio::net::TcpStream;

use super::{Engine, processes::require_not_paused};
use crate::Handle;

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
            let throttle = owner.workflows.port_throttles[usize::from(options.is_visitor)].clone();
            let budget = Arc::new(move || cpu_budget(owner.clone()).boxed());
            return Ok(Box::new(throttle.wrap(stream, budget, call)));
        }
        let name = &sandbox.metadata.name;
        let message = format_args!("nothing in sandbox {name} accepts connections on port {port}");
        Err(Error::new(ErrorKind::Unavailable, message))
    }
}

async fn cpu_budget(owner: Handle) -> Option<CpuBudget> {
    let limit_millis = owner.workflows.cpu_limit_millis(&owner.sandbox())?.try_into().ok()?;
    let usage = owner.workflows.class().ok()?.runtime.usage(owner.id()).await;
    Some(CpuBudget {
        limit_millis,
        used: Duration::from_nanos(usage.unwrap_or_default().cpu_nanos),
    })
}
