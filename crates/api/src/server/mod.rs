//! Serves the service traits over gRPC.

mod artifacts;
mod audit;
mod authority;
mod builds;
mod handler;
mod images;
mod objects;
mod ports;
mod router;
mod sandboxes;
mod snapshots;
mod socket;
mod streams;
mod trace;

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use cubelet_sandbox_core::Result;
use cubelet_service::{Builds, Caller, Service};
use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response};
use hyper::{body::Incoming, server::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    net::{UnixStream, unix::UCred},
    sync::watch,
    time,
};
use tokio_util::sync::CancellationToken;

pub use self::socket::Socket;
use self::{handler::Handler, router::Router, trace::TracedBody};
use crate::limits::{CALL_WINDOW, CONNECTION_WINDOW, MAX_CALLS, MAX_FRAME, MAX_HEADERS};

/// How long calls that are under way get to finish at shutdown.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_CONNECTIONS: usize = 8192;

/// Serves a [`Service`], with gRPC's health and reflection services.
///
/// Call [`Server::accept`] in a loop, then [`Server::shutdown`].
#[derive(derive_more::Debug)]
#[debug("Server {{ .. }}")]
pub struct Server {
    router: Arc<Router>,
    shutdown: CancellationToken,
    connections: watch::Sender<usize>,
}

impl Server {
    /// Makes a server that refuses builds.
    pub async fn new(service: Arc<dyn Service>) -> Result<Self> {
        Self::start(service, None).await
    }

    /// Makes a server that also builds Dockerfiles.
    pub async fn with_builds(service: Arc<dyn Service>, builds: Arc<dyn Builds>) -> Result<Self> {
        Self::start(service, Some(builds)).await
    }

    async fn start(service: Arc<dyn Service>, builds: Option<Arc<dyn Builds>>) -> Result<Self> {
        let shutdown = CancellationToken::new();
        let router = Router::new(Handler { service, builds, shutdown: shutdown.clone() }).await?;
        Ok(Self { router: Arc::new(router), shutdown, connections: watch::Sender::new(0) })
    }

    /// Waits for one connection, and serves it in the background. This is cancel safe.
    pub async fn accept(&self, socket: &Socket) {
        let _ = self.connections.subscribe().wait_for(|open| *open < MAX_CONNECTIONS).await;
        match socket.accept().await {
            Ok(stream) => {
                let open = OpenConnection::new(&self.connections);
                let served = serve(stream, self.router.clone(), self.shutdown.clone());
                tokio::spawn(async move {
                    served.await;
                    drop(open);
                });
            }
            Err(error) => {
                // Mostly a temporary lack of file descriptors.
                tracing::warn!(%error, "cannot accept a connection");
                time::sleep(Duration::from_millis(100)).await;
            }
        }
    }

    /// Waits until no connection is open.
    pub async fn idle(&self) {
        let _ = self.connections.subscribe().wait_for(|open| *open == 0).await;
    }

    /// Fails streams and `Wait` calls with `UNAVAILABLE`, gives other calls three seconds, and
    /// closes every connection. The service goes on.
    pub async fn shutdown(self) {
        self.router.report(tonic_health::ServingStatus::NotServing).await;
        self.shutdown.cancel();
        self.idle().await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shutdown.cancel();
    }
}

/// Counts one connection as open, until it is dropped.
struct OpenConnection(watch::Sender<usize>);

impl OpenConnection {
    fn new(connections: &watch::Sender<usize>) -> Self {
        connections.send_modify(|open| *open += 1);
        Self(connections.clone())
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.0.send_modify(|open| *open -= 1);
    }
}

/// Answers the requests of one connection.
struct ConnectionService {
    router: Arc<Router>,
    peer: Option<UCred>,
    caller: Caller,
}

impl hyper::service::Service<Request<Incoming>> for ConnectionService {
    type Response = Response<TracedBody>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let span = trace::span(&request, self.peer);
        let answer = self.caller.clone().scope(self.router.route(request));
        trace::traced(span, answer).map(Ok).boxed()
    }
}

async fn serve(stream: UnixStream, router: Arc<Router>, shutdown: CancellationToken) {
    let peer = stream.peer_cred().ok();
    let caller = peer.map(|peer| Caller::new(&format!("uid={}", peer.uid()))).unwrap_or_default();
    let service = ConnectionService { router, peer, caller };
    let (reader, writer) = stream.into_split();
    let io = TokioIo::new(tokio::io::join(authority::rewritten(reader), writer));
    let connection = http2::Builder::new(TokioExecutor::new())
        .auto_date_header(false)
        .initial_stream_window_size(CALL_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_concurrent_streams(MAX_CALLS)
        .max_pending_accept_reset_streams(MAX_CALLS as usize)
        .max_frame_size(MAX_FRAME)
        .max_header_list_size(MAX_HEADERS)
        .serve_connection(io, service);

    let mut connection = pin!(connection);
    let ended = match shutdown.run_until_cancelled(&mut connection).await {
        Some(ended) => ended,
        None => {
            connection.as_mut().graceful_shutdown();
            time::timeout(SHUTDOWN_TIMEOUT, connection).await.unwrap_or(Ok(()))
        }
    };
    if let Err(error) = ended {
        tracing::debug!(?error, "a connection broke");
    }
}
