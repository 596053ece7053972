//! The network's side of the egress proxy: it accepts the connections that the firewall diverts,
//! and judges them.

mod route;
mod rules;

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4},
    os::fd::AsFd,
    sync::Arc,
    time::Duration,
};

use cubelet_sandbox_core::adapter::{Intercepted, Interceptor, Observation, ObservationKind};
use ipnet::Ipv4Net;
use nix::sys::{
    resource::{Resource, getrlimit},
    socket::{getsockopt, setsockopt, sockopt},
};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinSet,
    time::sleep,
};

use self::route::SandboxRoute;
pub(crate) use self::rules::{Diversion, ProxyRules, WEB_PORTS};
use crate::{dns::Backend, instance::Instance, subnet};

const MAX_CONNECTIONS_EACH: usize = 2048;
const MAX_CONNECTIONS: usize = 32_768;
/// The connections that a sandbox gets even when the total is used up.
const ALWAYS_EACH: usize = 16;
/// The connections whose buffers the kernel may grow to megabytes, which no sandbox is charged for.
const MAX_LARGE_EACH: usize = 16;
const MAX_LARGE: usize = 128;
const SMALL_BUFFER: usize = 32 << 10;
const BACKLOG: u32 = 4096;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);

/// The connections that a sandbox, or all together, may still open.
pub(crate) struct Slots {
    any: Arc<Semaphore>,
    large: Arc<Semaphore>,
}

impl Slots {
    fn new(any: usize, large: usize) -> Self {
        Self { any: Semaphore::new(any).into(), large: Semaphore::new(large).into() }
    }
}

impl Default for Slots {
    fn default() -> Self {
        Self::new(MAX_CONNECTIONS_EACH, MAX_LARGE_EACH)
    }
}

struct Permit {
    _any: (OwnedSemaphorePermit, Option<OwnedSemaphorePermit>),
    large: Option<(OwnedSemaphorePermit, OwnedSemaphorePermit)>,
}

impl Permit {
    fn take(own: &Slots, all: &Slots) -> Option<Self> {
        let take = |slots: &Arc<Semaphore>| slots.clone().try_acquire_owned().ok();
        let any = (take(&own.any)?, take(&all.any));
        let is_within =
            any.1.is_some() || MAX_CONNECTIONS_EACH - own.any.available_permits() <= ALWAYS_EACH;
        is_within.then(|| Self { _any: any, large: take(&own.large).zip(take(&all.large)) })
    }

    fn configure(&self, socket: &impl AsFd) -> io::Result<()> {
        if self.large.is_none() {
            setsockopt(socket, sockopt::RcvBuf, &SMALL_BUFFER)?;
            setsockopt(socket, sockopt::SndBuf, &SMALL_BUFFER)?;
        }
        Ok(setsockopt(socket, sockopt::TcpNoDelay, &true)?)
    }
}

/// Accepts diverted connections until it is dropped.
pub(crate) struct Listener {
    pub(crate) port: u16,
    _task: JoinSet<()>,
}

struct Acceptor {
    instance: Arc<Instance>,
    interceptor: Arc<dyn Interceptor>,
    subnet: Ipv4Net,
    slots: Slots,
}

impl Listener {
    pub(crate) fn start(
        runtime: &Handle,
        subnet: Ipv4Net,
        instance: Arc<Instance>,
        interceptor: Arc<dyn Interceptor>,
    ) -> io::Result<Self> {
        let (_entered, socket) = (runtime.enter(), TcpSocket::new_v4()?);
        socket.bind((subnet::gateway(subnet), 0).into())?;
        let listener = socket.listen(BACKLOG)?;
        // A connection has two descriptors, and all together get half of the process's.
        let most = usize::try_from(getrlimit(Resource::RLIMIT_NOFILE)?.0 / 4).unwrap_or(usize::MAX);
        let slots = Slots::new(most.min(MAX_CONNECTIONS), MAX_LARGE);
        let (port, mut task) = (listener.local_addr()?.port(), JoinSet::new());
        task.spawn(Acceptor { instance, interceptor, subnet, slots }.run(listener));
        Ok(Self { port, _task: task })
    }
}

impl Acceptor {
    async fn run(self, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => drop(self.hand_over(stream, peer)),
                Err(_) => sleep(PAUSE_AFTER_ERROR).await,
            }
        }
    }

    fn hand_over(&self, stream: TcpStream, peer: SocketAddr) -> Option<()> {
        let IpAddr::V4(peer) = peer.ip() else { return None };
        let client = self.instance.client(peer)?;
        let original = getsockopt(&stream, sockopt::OriginalDst).ok()?;
        let address = Ipv4Addr::from(u32::from_be(original.sin_addr.s_addr));
        let destination = SocketAddrV4::new(address, u16::from_be(original.sin_port));
        let Some(permit) = Permit::take(&client.proxy_slots, &self.slots) else {
            let (kind, why) = (ObservationKind::Connection, "the limit on proxied connections");
            let refusal =
                Observation::new(kind, address.to_string(), Some(destination.port()), false, why);
            self.interceptor.observe(client.sandbox, refusal);
            return None;
        };
        permit.configure(&stream).ok()?;
        let sandbox = client.sandbox;
        let route = Arc::new(SandboxRoute::new(self.instance.clone(), client, self.subnet, permit));
        self.interceptor.serve(Intercepted::new(
            sandbox,
            stream.into_std().ok()?,
            destination,
            route,
        ));
        Some(())
    }
}
