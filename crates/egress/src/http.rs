//! Forwards a connection's HTTP requests, which all have to be for one host.

use std::{pin::pin, sync::Arc};

use cubelet_sandbox_core::{
    Error, ErrorKind, Result,
    adapter::{Observation, ObservationKind},
};
use futures_util::{FutureExt, future::BoxFuture};
use http_body_util::{BodyExt, Full};
use hyper::{
    Method, Request, Response, StatusCode,
    body::Incoming,
    client::conn as client,
    header::{ACCEPT_ENCODING, CONNECTION, HOST, HeaderValue, SEC_WEBSOCKET_EXTENSIONS, UPGRADE},
    rt::Executor,
    server::conn as server,
    service::service_fn,
    upgrade,
};
use hyper_util::rt::TokioIo;
use tokio::sync::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Caller, Proxy, Stream,
    greeting::{MAX_HEAD_BYTES, host_name},
    redact::{Redactor, Secrets},
    relay::relay,
    response::{self, Body},
    rewrite::rewrite,
};

const MAX_STREAMS: u32 = 100;
/// HTTP/2's windows, for a connection with large buffers and for any other.
const LARGE_WINDOW: u32 = 2 << 20;
const SMALL_WINDOW: u32 = 64 << 10;
const SEND_BUFFER: usize = 16 << 10;

/// The host that a connection is for, and the sandbox that it is from.
pub(crate) struct Site {
    pub(crate) name: String,
    pub(crate) port: u16,
    /// Only then do headers and secrets go into requests.
    pub(crate) is_decrypted: bool,
    pub(crate) has_large_buffers: bool,
    pub(crate) proxy: Arc<Proxy>,
    pub(crate) caller: Arc<dyn Caller>,
}

enum Sender {
    Http1(Mutex<client::http1::SendRequest<Incoming>>),
    Http2(client::http2::SendRequest<Incoming>),
}

/// The tasks of one connection, which end with it.
#[derive(Clone, Default)]
struct Tasks {
    tunnels: TaskTracker,
    ended: CancellationToken,
}

impl<F: Future<Output: Send> + Send + 'static> Executor<F> for Tasks {
    fn execute(&self, work: F) {
        tokio::spawn(self.ended.clone().run_until_cancelled_owned(work));
    }
}

struct Forwarder {
    site: Site,
    /// An error is the answer to every request.
    sender: Result<Sender>,
    tasks: Tasks,
}

/// Serves `client` from `server`, in the same version of HTTP.
pub(crate) async fn serve(
    client: impl Stream,
    server: Result<impl Stream>,
    is_http2: bool,
    site: Site,
) {
    let (tasks, window) =
        (Tasks::default(), if site.has_large_buffers { LARGE_WINDOW } else { SMALL_WINDOW });
    let _end = tasks.ended.clone().drop_guard();
    let (sender, closed) = match async { handshake(server?, is_http2, window, &tasks).await }.await
    {
        Ok((sender, connection)) => (Ok(sender), connection),
        Err(error) => (Err(error), std::future::pending().boxed()),
    };
    let forwarder = Arc::new(Forwarder { site, sender, tasks: tasks.clone() });
    let service = service_fn(move |request| forwarder.clone().answer(request));
    // A client whose server has closed has to connect again.
    macro_rules! serve_until_closed {
        ($connection:expr) => {{
            let mut connection = pin!($connection);
            tokio::select! {
                biased;
                _ = &mut connection => {}
                () = closed => {
                    connection.as_mut().graceful_shutdown();
                    let _ = connection.await;
                }
            }
        }};
    }
    if is_http2 {
        let mut builder = server::http2::Builder::new(tasks.clone());
        builder.initial_connection_window_size(window).initial_stream_window_size(window / 2);
        builder.max_concurrent_streams(MAX_STREAMS).max_send_buf_size(SEND_BUFFER);
        builder.max_header_list_size(MAX_HEAD_BYTES as u32).auto_date_header(false);
        serve_until_closed!(builder.serve_connection(TokioIo::new(client), service));
    } else {
        let mut builder = server::http1::Builder::new();
        builder.preserve_header_case(true).max_buf_size(MAX_HEAD_BYTES).auto_date_header(false);
        serve_until_closed!(
            builder.serve_connection(TokioIo::new(client), service).with_upgrades()
        );
    }
    tasks.tunnels.close();
    tasks.tunnels.wait().await;
}

/// Also returns the end of the connection to the server.
async fn handshake(
    server: impl Stream,
    is_http2: bool,
    window: u32,
    tasks: &Tasks,
) -> Result<(Sender, BoxFuture<'static, ()>)> {
    let (server, closed) = (TokioIo::new(server), CancellationToken::new());
    let ends = closed.clone().drop_guard();
    let sender = if is_http2 {
        let mut builder = client::http2::Builder::new(tasks.clone());
        builder.initial_connection_window_size(window).initial_stream_window_size(window / 2);
        builder.max_send_buf_size(SEND_BUFFER).max_header_list_size(MAX_HEAD_BYTES as u32);
        let (sender, connection) = builder.handshake(server).await.map_err(Error::internal)?;
        tasks.execute(connection.map(|_| drop(ends)));
        Sender::Http2(sender)
    } else {
        let mut builder = client::http1::Builder::new();
        builder.preserve_header_case(true).max_buf_size(MAX_HEAD_BYTES);
        let (sender, connection) = builder.handshake(server).await.map_err(Error::internal)?;
        tasks.execute(connection.with_upgrades().map(|_| drop(ends)));
        Sender::Http1(sender.into())
    };
    Ok((sender, closed.cancelled_owned().boxed()))
}

fn refusal(status: StatusCode, why: impl std::fmt::Display) -> Response<Body> {
    let body = Full::from(format!("cubelet: {why}\n")).map_err(|never| match never {});
    let mut response = Response::new(body.boxed_unsync());
    *response.status_mut() = status;
    response
}

impl Forwarder {
    /// An error ends the connection, or the stream, as the server's own failure would.
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>> {
        let site = &self.site;
        let deny = |host: &str, why: &str| {
            let kind = ObservationKind::Connection;
            site.caller.observe(Observation::new(kind, host, Some(site.port), false, why));
        };
        if let Some(other) = self.other_host(&request) {
            let why = format!("the connection is for {}", site.name);
            deny(&other, &why);
            return Ok(refusal(StatusCode::MISDIRECTED_REQUEST, why));
        }
        if request.method() == Method::CONNECT {
            return Ok(refusal(
                StatusCode::METHOD_NOT_ALLOWED,
                "a tunnel could lead to another host",
            ));
        }
        match self.forward(request).await {
            Err(error) if error.kind() != ErrorKind::Aborted => {
                deny(&site.name, error.message());
                Ok(refusal(StatusCode::BAD_GATEWAY, error))
            }
            answered => answered,
        }
    }

    /// The host that a request asks for, unless that is the connection's alone.
    fn other_host(&self, request: &Request<Incoming>) -> Option<String> {
        let headers = request.headers().get_all(HOST).into_iter().map(HeaderValue::as_bytes);
        let mut hosts = headers
            .chain(request.uri().authority().map(|it| it.as_str().as_bytes()))
            .map(host_name)
            .peekable();
        let unnamed = hosts.peek().is_none().then_some(None);
        let other = hosts.chain(unnamed).find(|host| host.as_ref() != Some(&self.site.name))?;
        Some(other.unwrap_or_else(|| "?".to_owned()))
    }

    async fn forward(&self, mut request: Request<Incoming>) -> Result<Response<Body>> {
        let sender = self.sender.as_ref().map_err(Error::clone)?;
        let headers = request.headers_mut();
        // After any other upgrade, such as to HTTP/2, the requests could not be read.
        let is_websocket = headers
            .get_all(UPGRADE)
            .iter()
            .map(|it| it.as_bytes().to_ascii_lowercase())
            .eq([b"websocket"]);
        if !is_websocket && headers.remove(UPGRADE).is_some() {
            headers.remove(CONNECTION);
        }
        let secrets = Arc::new(if self.site.is_decrypted {
            rewrite(&self.site, headers).await?
        } else {
            Secrets::default()
        });
        if !secrets.is_empty() {
            headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            headers.remove(SEC_WEBSOCKET_EXTENSIONS);
        }
        let client = is_websocket.then(|| upgrade::on(&mut request));
        let sent = async {
            match sender {
                Sender::Http1(sender) => {
                    let mut sender = sender.lock().await;
                    sender.ready().await?;
                    sender.send_request(request).await
                }
                Sender::Http2(sender) => sender.clone().send_request(request).await,
            }
        };
        let mut response = sent.await.map_err(|error| Error::new(ErrorKind::Aborted, error))?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let client = client
                .ok_or_else(|| Error::precondition("the server switched protocols unasked"))?;
            let (server, large) = (upgrade::on(&mut response), self.site.has_large_buffers);
            let redactor = (!secrets.is_empty()).then(|| Redactor::new(secrets.clone()));
            self.tasks.execute(self.tasks.tunnels.track_future(async move {
                let (client, server) = tokio::try_join!(client, server).ok()?;
                relay(TokioIo::new(client), TokioIo::new(server), redactor, large).await.ok()
            }));
        }
        response::redact(response, &secrets)
    }
}
