//! Serves an engine over gRPC.

mod authority;
mod claims;
mod cleanup;
mod images;
mod objects;
mod ports;
mod router;
mod sandboxes;
mod snapshots;
mod socket;
mod streams;
mod trace;
mod usage;

use std::{convert::Infallible, fmt, path::Path, pin::pin, sync::Arc, time::Duration};

use cubelet_engine::Engine;
use cubelet_sandbox_core::{Result, Source};
use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response};
use hyper::{body::Incoming, server::conn::http2, service::Service};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    net::{UnixStream, unix::UCred},
    sync::watch,
    time,
};
use tokio_util::sync::CancellationToken;

pub use self::socket::Socket;
pub(crate) use self::socket::address;
use self::{router::Router, streams::Closing, trace::TracedBody};
use crate::limits::{CALL_WINDOW, CONNECTION_WINDOW, MAX_CALLS, MAX_FRAME, MAX_HEADERS};

/// How long calls that are under way get to finish at shutdown.
const DRAIN: Duration = Duration::from_secs(3);
const MAX_CONNECTIONS: usize = 8192;

/// Serves an [`Engine`], with gRPC's health and reflection services.
///
/// Call [`Server::accept`] in a loop, then [`Server::shutdown`].
pub struct Server {
    router: Arc<Router>,
    closing: CancellationToken,
    connections: watch::Sender<usize>,
}

impl Server {
    /// Makes a server. `spool` becomes a private directory for image archives on their way in;
    /// those that a crash left there are removed.
    pub async fn new(engine: Engine, spool: &Path) -> Result<Self> {
        let closing = CancellationToken::new();
        let router =
            Router::new(engine.through(Source::Grpc), spool, Closing(closing.clone())).await?;
        Ok(Self { router: Arc::new(router), closing, connections: watch::Sender::new(0) })
    }

    /// Waits for one connection, and serves it in the background. Dropping this loses none.
    pub async fn accept(&self, socket: &Socket) {
        let _ = self.connections.subscribe().wait_for(|open| *open < MAX_CONNECTIONS).await;
        match socket.accept().await {
            Ok(stream) => {
                let counted = Counted::new(&self.connections);
                let served = serve(stream, self.router.clone(), self.closing.clone());
                tokio::spawn(async move {
                    served.await;
                    drop(counted);
                });
            }
            Err(error) => {
                // Mostly a lack of descriptors, which passes.
                tracing::warn!(%error, "cannot accept a connection");
                time::sleep(Duration::from_millis(100)).await;
            }
        }
    }

    /// Waits until no connection is open.
    pub async fn idle(&self) {
        let _ = self.connections.subscribe().wait_for(|open| *open == 0).await;
    }

    /// Ends streams and waits with `UNAVAILABLE`, gives other calls three seconds, and closes every
    /// connection. The engine goes on.
    pub async fn shutdown(self) {
        self.router.report_not_serving().await;
        self.closing.cancel();
        self.idle().await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.closing.cancel();
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").finish_non_exhaustive()
    }
}

/// One open connection.
struct Counted(watch::Sender<usize>);

impl Counted {
    fn new(connections: &watch::Sender<usize>) -> Self {
        connections.send_modify(|open| *open += 1);
        Self(connections.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.send_modify(|open| *open -= 1);
    }
}

/// Answers the requests of one connection.
struct Caller {
    router: Arc<Router>,
    peer: Option<UCred>,
}

impl Service<Request<Incoming>> for Caller {
    type Response = Response<TracedBody>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let span = trace::span(&request, self.peer);
        trace::traced(span, self.router.route(request)).map(Ok).boxed()
    }
}

async fn serve(stream: UnixStream, router: Arc<Router>, closing: CancellationToken) {
    let service = Caller { router, peer: stream.peer_cred().ok() };
    let (reader, writer) = stream.into_split();
    let io = TokioIo::new(tokio::io::join(authority::mended(reader), writer));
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
    let ended = match closing.run_until_cancelled(&mut connection).await {
        Some(ended) => ended,
        None => {
            connection.as_mut().graceful_shutdown();
            time::timeout(DRAIN, connection).await.unwrap_or(Ok(()))
        }
    };
    if let Err(error) = ended {
        tracing::debug!(?error, "a connection broke");
    }
}
