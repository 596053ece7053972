//! Accepts HTTP connections, within bounds.

use std::{
    convert::Infallible,
    fmt,
    future::pending,
    io,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use axum::{
    body::Body,
    extract::Request,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use cubelet_sandbox_core::{Context, Result};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::{Notify, Semaphore},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use crate::{
    Tls,
    error::{Answer, ApiError},
    tls,
};

const MAX_CONNECTIONS: usize = 8192;
const MAX_HEAD_BYTES: u32 = 64 << 10;
const MAX_STREAMS_PER_CONNECTION: u32 = 256;
/// For the TLS handshake, and again for the first request's head.
const GREETING: Duration = Duration::from_secs(30);
/// The SDKs keep a connection for five minutes, and must be the ones to close it.
const IDLE: Duration = Duration::from_secs(600);
/// How long a shutdown waits for answers. Streams can go on for ever.
const WIND_DOWN: Duration = Duration::from_secs(2);

/// What answers on a listener.
pub(crate) trait Site: Send + Sync + 'static {
    fn admits(&self, peer: IpAddr) -> bool;

    fn answer(
        self: Arc<Self>,
        request: Request,
        peer: IpAddr,
    ) -> impl Future<Output = Response> + Send;
}

/// A TCP port on which clients queue until it is served.
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

impl Listener {
    /// Binds an address, and reads the certificate if there is one.
    pub fn bind(address: SocketAddr, tls: Option<&Tls>) -> Result<Self> {
        let tls = tls.map(tls::acceptor).transpose()?;
        let bind = || -> io::Result<Self> {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            // So that a peer that has vanished lets go of its streams.
            socket.set_keepalive(true)?;
            socket.bind(address)?;
            Ok(Self { address: socket.local_addr()?, socket: socket.listen(1024)?, tls })
        };
        bind().context(|| format!("cannot listen on {address}"))
    }

    /// The address, with the port that was picked if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub(crate) fn serve<S: Site>(self, site: Arc<S>) -> Serving {
        let (closing, tasks) = (CancellationToken::new(), TaskTracker::new());
        let serving = Serving { closing: closing.clone().drop_guard(), tasks: tasks.clone() };
        serving.tasks.spawn(closing.clone().run_until_cancelled_owned(async move {
            let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
            while let Ok(place) = places.clone().acquire_owned().await {
                let (stream, peer) = self.accept().await;
                if !site.admits(peer) {
                    continue;
                }
                let (site, closing, tls) = (site.clone(), closing.clone(), self.tls.clone());
                tasks.spawn(async move {
                    let _place = place;
                    let Some(tls) = tls else { return converse(stream, peer, site, closing).await };
                    let handshake =
                        closing.run_until_cancelled(timeout(GREETING, tls.accept(stream)));
                    if let Some(Ok(Ok(stream))) = handshake.await {
                        converse(stream, peer, site, closing).await;
                    }
                });
            }
        }));
        serving
    }

    async fn accept(&self) -> (TcpStream, IpAddr) {
        loop {
            match self.socket.accept().await {
                Ok((stream, peer)) => {
                    let _ = stream.set_nodelay(true);
                    return (stream, peer.ip().to_canonical());
                }
                Err(error) => {
                    tracing::warn!(%error, address = %self.address, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }
}

/// The bound on a connection's buffer lets a head through that came in one read.
fn check_head(request: &Request<Incoming>) -> Answer<()> {
    let path = request.uri().path_and_query().map_or(0, |path| path.as_str().len());
    let headers = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len());
    if path + headers.sum::<usize>() > MAX_HEAD_BYTES as usize {
        let status = StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE;
        return Err(ApiError::new(status, "the path and the headers exceed 64 KiB"));
    }
    Ok(())
}

async fn converse<S: Site>(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    peer: IpAddr,
    site: Arc<S>,
    closing: CancellationToken,
) {
    let greeted = Arc::new(Notify::new());
    let greet = greeted.clone();
    let service = service_fn(move |request: Request<Incoming>| {
        greet.notify_one();
        let site = site.clone();
        async move {
            Ok::<_, Infallible>(match check_head(&request) {
                Ok(()) => site.answer(request.map(Body::new), peer).await,
                Err(error) => error.into_response(),
            })
        }
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE);
    builder.http1().max_buf_size(MAX_HEAD_BYTES as usize);
    builder.http2().timer(TokioTimer::new()).keep_alive_interval(IDLE);
    builder.http2().max_header_list_size(MAX_HEAD_BYTES);
    builder.http2().max_concurrent_streams(MAX_STREAMS_PER_CONNECTION);
    let mut connection =
        pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    let silent = async {
        if timeout(GREETING, greeted.notified()).await.is_ok() {
            pending::<()>().await;
        }
    };
    tokio::select! {
        _ = connection.as_mut() => return,
        () = silent => return,
        () = closing.cancelled() => connection.as_mut().graceful_shutdown(),
    }
    let _ = timeout(WIND_DOWN, connection).await;
}

/// A listener that is being served. Dropping it closes the port.
#[derive(Debug)]
pub struct Serving {
    closing: DropGuard,
    tasks: TaskTracker,
}

impl Serving {
    /// Closes the port, and returns once every connection has ended or was cut.
    pub async fn shutdown(self) {
        drop(self.closing);
        self.tasks.close();
        self.tasks.wait().await;
    }
}
