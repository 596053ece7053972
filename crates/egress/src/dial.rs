//! Connects to a server that the rules have allowed: directly, or through a SOCKS5 server.

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4},
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use cubelet_sandbox_core::{
    Error, ErrorKind, Result,
    adapter::{Observation, ObservationKind, Route, Server},
    spec::{SocksProxy, ValuePart},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio_socks::{TargetAddr, tcp::Socks5Stream};

use crate::{Caller, Proxy, Stream, rewrite, tls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_TRIES: usize = 4;

/// How a connection to a server ends. The side that closes first keeps its port for a minute, and
/// the ports towards one server are the whole machine's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Close {
    Usual,
    Reset,
    /// The end of the client's data is not passed on. Instead, a server that is then silent is reset.
    ResetIfFirst,
}

pub(crate) struct Dialer<'a> {
    pub(crate) route: &'a dyn Route,
    pub(crate) caller: &'a dyn Caller,
    pub(crate) proxy: &'a Proxy,
    pub(crate) socks: Option<&'a SocksProxy>,
    /// The name for a SOCKS5 server to resolve.
    pub(crate) name: Option<&'a str>,
    pub(crate) addresses: &'a [Ipv4Addr],
    pub(crate) port: u16,
}

pub(crate) fn host_of(server: Server<'_>) -> String {
    match server {
        Server::Name(name) | Server::Dialled(name, _) | Server::Resolved(name, _) => {
            name.to_owned()
        }
        Server::Address(address) | Server::LookedUp(address) => address.to_string(),
    }
}

fn unavailable(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, why)
}

impl Dialer<'_> {
    pub(crate) async fn dial(&self, close: Close) -> Result<Box<dyn Stream>> {
        let Some(socks) = self.socks else {
            let stream = self.connect(self.addresses, self.port).await?;
            if close == Close::Reset {
                stream.set_zero_linger()?;
            }
            return Ok(match close {
                Close::ResetIfFirst => {
                    Box::new(ClosedSecond { stream, has_ended: false, silence: None })
                }
                Close::Usual | Close::Reset => Box::new(stream),
            });
        };
        let connected = timeout(CONNECT_TIMEOUT * 3, self.through(socks)).await;
        let connected = connected.unwrap_or_else(|_| Err(unavailable("it does not answer")));
        connected.map_err(|error| {
            let error = error.context(format_args!("the SOCKS5 server {}", socks.address));
            let host = self.name.map_or_else(|| self.addresses[0].to_string(), str::to_owned);
            let kind = ObservationKind::Connection;
            self.caller.observe(Observation::new(
                kind,
                host,
                Some(self.port),
                false,
                error.message(),
            ));
            error
        })
    }

    async fn connect(&self, addresses: &[Ipv4Addr], port: u16) -> Result<TcpStream> {
        let mut failure = unavailable("it has no address");
        for address in addresses.iter().take(MAX_TRIES).map(|it| SocketAddrV4::new(*it, port)) {
            failure = match timeout(CONNECT_TIMEOUT, self.route.connect(address)).await {
                Ok(Ok(stream)) => return Ok(TcpStream::from_std(stream)?),
                Ok(Err(error)) => error,
                Err(_) => unavailable(format_args!("{address} does not answer")),
            };
        }
        Err(failure)
    }

    async fn through(&self, socks: &SocksProxy) -> Result<Box<dyn Stream>> {
        let (host, port) = socks.server()?;
        let ruling =
            self.route.judge(host.parse().map_or(Server::Name(&host), Server::Address), port).await;
        if ruling.addresses.is_empty() {
            return Err(Error::new(ErrorKind::PermissionDenied, ruling.rule));
        }
        let mut stream: Box<dyn Stream> = Box::new(self.connect(&ruling.addresses, port).await?);
        if socks.tls {
            let config = match socks.ca_cert.as_bytes() {
                [] => self.proxy.tls().await?,
                pem => tls::client(CertificateDer::pem_slice_iter(pem).flatten().collect())?.into(),
            };
            let name = if socks.server_name.is_empty() { &host } else { &socks.server_name };
            stream = Box::new(tls::connect(config, name, stream).await?);
        }
        let target = match self.name {
            Some(name) => TargetAddr::Domain(name.into(), self.port),
            None => TargetAddr::Ip((self.addresses[0], self.port).into()),
        };
        let mut password = Vec::new();
        for part in ValuePart::split(&socks.password)? {
            password.extend(match part {
                ValuePart::Text(text) => text.into(),
                ValuePart::Secret(name) => rewrite::secret(self.caller, name)?,
                ValuePart::Token(_) => {
                    return Err(Error::invalid("a token is too long for a password"));
                }
            });
        }
        let password = String::from_utf8_lossy(&password);
        let connected = match socks.username.as_str() {
            "" => Socks5Stream::connect_with_socket(stream, target).await,
            user => {
                Socks5Stream::connect_with_password_and_socket(stream, target, user, &password)
                    .await
            }
        };
        Ok(connected.map_err(unavailable)?.into_inner())
    }
}

/// How long a server may be silent after the end of the client's data.
const MAX_SILENCE: Duration = Duration::from_secs(5);

/// A stream for [`Close::ResetIfFirst`].
struct ClosedSecond {
    stream: TcpStream,
    /// The server has ended its data.
    has_ended: bool,
    /// Runs from the end of the client's data, and again from each read.
    silence: Option<Pin<Box<tokio::time::Sleep>>>,
}

impl AsyncRead for ClosedSecond {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = Pin::new(&mut self.stream).poll_read(cx, buffer);
        self.has_ended |= read.is_ready() && buffer.filled().len() == before;
        let Some(silence) = &mut self.silence else { return read };
        if read.is_ready() {
            silence.as_mut().reset(tokio::time::Instant::now() + MAX_SILENCE);
            return read;
        }
        silence.as_mut().poll(cx).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }
}

impl AsyncWrite for ClosedSecond {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.silence = Some(Box::pin(tokio::time::sleep(MAX_SILENCE)));
        // The reader, in the same task, has to start the timer.
        cx.waker().wake_by_ref();
        Poll::Ready(Ok(()))
    }
}

impl Drop for ClosedSecond {
    fn drop(&mut self) {
        if !self.has_ended {
            let _ = self.stream.set_zero_linger();
        }
    }
}
