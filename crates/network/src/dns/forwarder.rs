//! Answers sandboxes' lookups by asking the host's name servers, from the host.

use std::{
    collections::VecDeque,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use cubelet_sandbox_core::{
    Error, ErrorKind, Result, SandboxId,
    adapter::{Observation, ObservationKind},
};
use futures_util::{StreamExt, stream::FuturesUnordered};
use hickory_proto::op::ResponseCode;
use nix::sys::socket::{setsockopt, sockopt};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream, UdpSocket},
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    task::{JoinSet, spawn_blocking},
    time::{Instant, sleep, timeout},
};

use super::{
    NameRules, Upstream,
    message::{Answer, MAX_DATAGRAM, Query},
    rate_limit::RateLimiter,
};
use crate::{
    connections::Shares,
    interface_names::MARK,
    proxy::{ProxyRules, Slots},
};

/// Lookups and connections at once, for all sandboxes and for one.
const MAX_IN_FLIGHT: usize = 512;
const MAX_IN_FLIGHT_EACH: usize = 64;
/// The lookups that a sandbox gets even when the total is used up.
const ALWAYS_IN_FLIGHT_EACH: usize = 2;
/// How long a server has before the next is asked too.
const HEAD_START: Duration = Duration::from_millis(500);
const UPSTREAM_TIMEOUT: Duration = Duration::from_secs(4);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);
/// Room for the bursts that the firewall lets several sandboxes send at once.
const RECEIVE_BUFFER: usize = 4 << 20;
/// Closes with a reset, which leaves no socket of the host in `TIME_WAIT`.
const NO_LINGER: libc::linger = libc::linger { l_onoff: 1, l_linger: 0 };

/// How many of the proxy's lookups are remembered for a sandbox, and for how long.
const MAX_CACHED: usize = 32;
const CACHE_TTL: Duration = Duration::from_secs(5);

/// A name's addresses and aliases.
type Resolution = (Vec<Ipv4Addr>, Vec<String>);

/// A sandbox, as the forwarder and the proxy know it.
pub(crate) struct Client {
    pub(crate) sandbox: SandboxId,
    rules: Mutex<Arc<NameRules>>,
    slots: Arc<Semaphore>,
    limiter: RateLimiter,
    pub(crate) proxy_rules: watch::Sender<Arc<ProxyRules>>,
    pub(crate) proxy_slots: Slots,
    resolved: Mutex<VecDeque<(Instant, String, Resolution)>>,
}

impl Client {
    pub(crate) fn new(sandbox: SandboxId, rules: Arc<NameRules>, proxy: Arc<ProxyRules>) -> Self {
        let slots = Arc::new(Semaphore::new(MAX_IN_FLIGHT_EACH));
        let (limiter, proxy_slots, resolved) = Default::default();
        let (rules, proxy_rules) = (rules.into(), watch::Sender::new(proxy));
        Self { sandbox, rules, slots, limiter, proxy_rules, proxy_slots, resolved }
    }

    pub(crate) fn set_rules(&self, rules: Arc<NameRules>, proxy: Arc<ProxyRules>) {
        *self.rules.lock() = rules;
        self.proxy_rules.send_replace(proxy);
    }

    fn rules(&self) -> Arc<NameRules> {
        self.rules.lock().clone()
    }
}

/// The forwarder's view of the network.
pub(crate) trait Backend: Send + Sync + 'static {
    /// The sandbox at an address. Does not block.
    fn client(&self, address: Ipv4Addr) -> Option<Arc<Client>>;

    fn upstream(&self) -> &Upstream;

    /// The lookups allowed in a second. Does not block.
    fn lookup_rate(&self) -> Shares;

    /// Does not block.
    fn observe(&self, sandbox: SandboxId, observation: Observation);

    /// Puts a name's addresses in the firewall, under the sandbox's current rules. May block.
    fn apply_answer_to_firewall(
        &self,
        sandbox: SandboxId,
        name: &str,
        addresses: &[Ipv4Addr],
    ) -> Result<()>;
}

/// Where the forwarder listens. The firewall redirects port 53 here, so the host keeps its own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ports {
    pub(crate) udp: u16,
    pub(crate) tcp: u16,
}

/// The DNS forwarder, which serves until it is dropped.
pub(crate) struct Forwarder {
    pub(crate) ports: Ports,
    _tasks: JoinSet<()>,
}

impl Forwarder {
    pub(crate) fn start(
        runtime: &Handle,
        gateway: Ipv4Addr,
        backend: Arc<dyn Backend>,
    ) -> io::Result<Self> {
        let _entered = runtime.enter();
        let udp = std::net::UdpSocket::bind((gateway, 0))?;
        let tcp = std::net::TcpListener::bind((gateway, 0))?;
        // With a smaller buffer it only overflows sooner.
        let _ = setsockopt(&udp, sockopt::RcvBufForce, &RECEIVE_BUFFER);
        udp.set_nonblocking(true)?;
        tcp.set_nonblocking(true)?;
        let ports = Ports { udp: udp.local_addr()?.port(), tcp: tcp.local_addr()?.port() };
        let service = Service::new(backend);
        let mut tasks = JoinSet::new();
        tasks.spawn(service.clone().serve_udp(Arc::new(UdpSocket::from_std(udp)?)));
        tasks.spawn(service.serve_tcp(TcpListener::from_std(tcp)?));
        Ok(Self { ports, _tasks: tasks })
    }
}

#[derive(Clone, Copy)]
enum Transport {
    Udp,
    Tcp,
}

#[derive(Clone)]
struct Service {
    backend: Arc<dyn Backend>,
    slots: Arc<Semaphore>,
    limiter: Arc<RateLimiter>,
}

/// Permission to serve one lookup or connection of a client.
struct Permit {
    backend: Arc<dyn Backend>,
    client: Arc<Client>,
    total_limiter: Arc<RateLimiter>,
    _slots: (OwnedSemaphorePermit, Option<OwnedSemaphorePermit>),
}

impl Service {
    fn new(backend: Arc<dyn Backend>) -> Self {
        Self { backend, slots: Arc::new(Semaphore::new(MAX_IN_FLIGHT)), limiter: Arc::default() }
    }

    fn admit(&self, peer: SocketAddr) -> Option<Permit> {
        let IpAddr::V4(address) = peer.ip() else { return None };
        let client = self.backend.client(address)?;
        let take = |slots: &Arc<Semaphore>| slots.clone().try_acquire_owned().ok();
        let slots = (take(&client.slots)?, take(&self.slots));
        let in_flight = MAX_IN_FLIGHT_EACH - client.slots.available_permits();
        if slots.1.is_none() && in_flight > ALWAYS_IN_FLIGHT_EACH {
            return None;
        }
        let (backend, total_limiter) = (self.backend.clone(), self.limiter.clone());
        Some(Permit { backend, client, total_limiter, _slots: slots })
    }

    async fn serve_udp(self, socket: Arc<UdpSocket>) {
        let (mut lookups, mut buffer) = (JoinSet::new(), vec![0; MAX_DATAGRAM.into()]);
        loop {
            let Ok((length, peer)) = socket.recv_from(&mut buffer).await else {
                sleep(PAUSE_AFTER_ERROR).await;
                continue;
            };
            while lookups.try_join_next().is_some() {}
            let Some(permit) = self.admit(peer) else { continue };
            let Some(query) = Query::parse(&buffer[..length]) else { continue };
            let socket = socket.clone();
            lookups.spawn(async move {
                socket.send_to(&permit.answer(&query, Transport::Udp).await, peer).await
            });
        }
    }

    async fn serve_tcp(self, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            let Ok((stream, peer)) = listener.accept().await else {
                sleep(PAUSE_AFTER_ERROR).await;
                continue;
            };
            while connections.try_join_next().is_some() {}
            if let Some(permit) = self.admit(peer) {
                connections.spawn(permit.serve_connection(stream));
            }
        }
    }
}

impl Permit {
    async fn serve_connection(self, mut stream: TcpStream) -> io::Result<()> {
        loop {
            let message = timeout(CONNECTION_TIMEOUT, read_framed(&mut stream)).await??;
            let query = Query::parse(&message).ok_or(io::ErrorKind::InvalidData)?;
            let answer = self.answer(&query, Transport::Tcp).await;
            timeout(CONNECTION_TIMEOUT, write_framed(&mut stream, &answer)).await??;
        }
    }

    async fn answer(&self, query: &Query, transport: Transport) -> Vec<u8> {
        let rate = self.backend.lookup_rate();
        for (limiter, per_second) in
            [(&self.client.limiter, rate.each), (&self.total_limiter, rate.total)]
        {
            let delay = limiter.delay(Instant::now(), per_second);
            if !delay.is_zero() {
                sleep(delay).await;
            }
        }
        self.resolve(query, transport).await.unwrap_or_else(|code| query.fail(code))
    }

    async fn resolve(&self, query: &Query, transport: Transport) -> Result<Vec<u8>, ResponseCode> {
        // "No such name" lets a resolver go on to its next search domain at once.
        if !self.client.rules().resolves(&query.name, &[]) {
            self.observe(query, &[], false);
            return Err(ResponseCode::NXDomain);
        }
        let conf = match self.backend.upstream().fresh() {
            Some(conf) => conf,
            None => self.off_thread(|backend| backend.upstream().current()).await?,
        };
        let answer =
            ask_any(&conf.servers, query, transport).await.ok_or(ResponseCode::ServFail)?;
        let rules = self.client.rules();
        let resolves = rules.resolves(&query.name, &answer.aliases);
        self.observe(query, &answer.aliases, resolves);
        if !resolves {
            return Err(ResponseCode::NXDomain);
        }
        if !rules.entries_for(&query.name, &answer.addresses).is_empty() {
            let (sandbox, name, addresses) =
                (self.client.sandbox, query.name.clone(), answer.addresses);
            let applied = self
                .off_thread(move |backend| {
                    backend.apply_answer_to_firewall(sandbox, &name, &addresses)
                })
                .await?;
            applied.map_err(|error| {
                tracing::warn!(%sandbox, %error, "cannot apply a rule about a name");
                ResponseCode::ServFail
            })?;
        }
        Ok(answer.message)
    }

    fn observe(&self, query: &Query, aliases: &[String], resolves: bool) {
        if !query.is_companion() {
            let names =
                Vec::from_iter([&query.name].into_iter().chain(aliases).map(String::as_str));
            let rule = self.client.proxy_rules.borrow().explain_lookup(&names, resolves);
            let lookup =
                Observation::new(ObservationKind::Lookup, &query.name, None, resolves, rule);
            self.backend.observe(self.client.sandbox, lookup);
        }
    }

    async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn Backend) -> T + Send + 'static,
    ) -> Result<T, ResponseCode> {
        let backend = self.backend.clone();
        spawn_blocking(move || work(&*backend)).await.map_err(|_| ResponseCode::ServFail)
    }
}

/// Resolves a name for the proxy. As for the sandbox itself, a denied name is not asked for.
pub(crate) async fn resolve(
    backend: &dyn Backend,
    client: &Client,
    name: &str,
) -> Result<Resolution> {
    if !client.rules().resolves(name, &[]) {
        return Err(Error::precondition(
            client.proxy_rules.borrow().explain_lookup(&[name], false),
        ));
    }
    let is_it = |(at, own, _): &&(Instant, String, _)| own == name && at.elapsed() < CACHE_TTL;
    if let Some((.., known)) = client.resolved.lock().iter().find(is_it) {
        return Ok(known.clone());
    }
    let query = Query::for_addresses(name).ok_or_else(|| Error::invalid("it is no host name"))?;
    let _slot = client.slots.acquire().await.map_err(Error::internal)?;
    sleep(client.limiter.delay(Instant::now(), backend.lookup_rate().each)).await;
    let answer = ask_any(&backend.upstream().current().servers, &query, Transport::Udp).await;
    let answer =
        answer.ok_or_else(|| Error::new(ErrorKind::Unavailable, "no name server answers"))?;
    let (found, mut resolved) = ((answer.addresses, answer.aliases), client.resolved.lock());
    resolved.truncate(MAX_CACHED - 1);
    resolved.push_front((Instant::now(), name.to_owned(), found.clone()));
    Ok(found)
}

/// Asks the servers in order, going on to the next when one fails or is slow.
async fn ask_any(servers: &[SocketAddr], query: &Query, transport: Transport) -> Option<Answer> {
    let (mut waiting, mut asked, mut refusal) = (servers.iter(), FuturesUnordered::new(), None);
    loop {
        if let Some(server) = waiting.next() {
            asked.push(timeout(UPSTREAM_TIMEOUT, ask(*server, query, transport)));
        }
        match timeout(HEAD_START, asked.next()).await {
            Ok(None) => return refusal,
            Ok(Some(Ok(Ok(answer)))) if answer.is_refusal => refusal = Some(answer),
            Ok(Some(Ok(Ok(answer)))) => return Some(answer),
            _ => {}
        }
    }
}

async fn ask(server: SocketAddr, query: &Query, transport: Transport) -> io::Result<Answer> {
    let id = getrandom::u32().map_err(|error| io::Error::other(error.to_string()))? as u16;
    let message = query.for_upstream(id);
    if let Transport::Tcp = transport {
        let socket = if server.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        setsockopt(&socket, sockopt::Mark, &MARK)?;
        setsockopt(&socket, sockopt::Linger, &NO_LINGER)?;
        let mut stream = socket.connect(server).await?;
        write_framed(&mut stream, &message).await?;
        let answer = query.accept(id, &read_framed(&mut stream).await?);
        return answer.ok_or_else(|| io::ErrorKind::InvalidData.into());
    }
    let any: IpAddr = match server {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    // The mark gives its tracked connection short timeouts.
    setsockopt(&socket, sockopt::Mark, &MARK)?;
    socket.connect(server).await?;
    socket.send(&message).await?;
    let mut buffer = vec![0; MAX_DATAGRAM.into()];
    loop {
        let length = socket.recv(&mut buffer).await?;
        if let Some(answer) = query.accept(id, &buffer[..length]) {
            return Ok(answer);
        }
    }
}

async fn read_framed(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

async fn write_framed(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The last byte of an address is the index of its sandbox.
    struct Sandboxes(Vec<Arc<Client>>);

    impl Backend for Sandboxes {
        fn client(&self, address: Ipv4Addr) -> Option<Arc<Client>> {
            self.0.get(usize::from(address.octets()[3])).cloned()
        }

        fn upstream(&self) -> &Upstream {
            unreachable!("nothing is looked up")
        }

        fn lookup_rate(&self) -> Shares {
            unreachable!("nothing is looked up")
        }

        fn observe(&self, _: SandboxId, _: Observation) {
            unreachable!("nothing is looked up")
        }

        fn apply_answer_to_firewall(&self, _: SandboxId, _: &str, _: &[Ipv4Addr]) -> Result<()> {
            unreachable!("nothing is looked up")
        }
    }

    #[test]
    fn lookups_in_flight_are_bounded_for_each_sandbox_and_for_all() {
        let client =
            |id| Arc::new(Client::new(SandboxId::from_bits(id), Arc::default(), Arc::default()));
        let service = Service::new(Arc::new(Sandboxes((0..9).map(client).collect())));
        let flood = |sandbox: u8| -> Vec<Permit> {
            (0..100).filter_map(|_| service.admit(([192, 0, 2, sandbox], 1).into())).collect()
        };
        let busy: Vec<_> = (0..8).map(flood).collect();
        assert!(busy.iter().all(|permits| permits.len() == 64));
        assert_eq!(flood(8).len(), 2);
        drop(busy);
        assert_eq!(flood(8).len(), 64);
    }
}
