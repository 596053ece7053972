//! The reverse proxy to a sandbox's ports, for HTTP and for upgraded connections.

use std::{fmt::Display, net::IpAddr, sync::Arc, time::Duration};

use axum::{
    body::Body,
    extract::Request,
    http::{
        HeaderMap, HeaderValue, StatusCode, Version,
        header::{CONNECTION, COOKIE, HOST, UPGRADE},
    },
    response::Response,
};
use cubelet_sandbox_core::ErrorKind;
use cubelet_service::{Connection, PortOptions};
use hyper::{body::Incoming, client::conn::http1, upgrade};
use hyper_util::rt::TokioIo;
use tokio::{io::copy_bidirectional, sync::OwnedSemaphorePermit, time::timeout};
use tokio_util::sync::CancellationToken;

use super::address::{ID_HEADER, PORT_HEADER, TRAFFIC_TOKEN, host};
use crate::{
    admission::{RequestKind, TUNNEL_BYTES},
    app::App,
    connections::Exchange,
    error::{ApiError, ApiResult},
    lifecycle::READY_TIMEOUT,
    sandbox_table::SandboxEntry,
    tls,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD_BYTES: usize = 64 << 10;
const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// What a request holds for as long as its connection into the sandbox lasts.
pub(super) struct Caller {
    pub(super) exchange: Arc<Exchange>,
    pub(super) kind: RequestKind,
    /// Cancelled when the key that was given the token is revoked.
    pub(super) revoked: CancellationToken,
    pub(super) _permit: OwnedSemaphorePermit,
}

fn bad_gateway(message: impl Display) -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, message)
}

/// Removes hop-by-hop headers, except those of an upgrade. Returns whether there is an upgrade.
fn strip_hop_by_hop(headers: &mut HeaderMap) -> bool {
    let values = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let named: Vec<_> =
        values.flat_map(|value| value.split(',')).map(|name| name.trim().to_lowercase()).collect();
    let upgrade = headers.remove(UPGRADE).filter(|_| named.iter().any(|name| name == "upgrade"));
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    let Some(protocol) = upgrade else { return false };
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(UPGRADE, protocol);
    true
}

/// Rewrites a request for the sandbox, as HTTP/1.1. Returns whether it asks for an upgrade.
fn rewrite(
    request: &mut Request,
    entry: &SandboxEntry,
    port: u16,
    peer: IpAddr,
    scheme: &str,
) -> bool {
    let asked_for = host(request).unwrap_or("localhost").to_owned();
    *request.uri_mut() =
        request.uri().path_and_query().cloned().map(Into::into).unwrap_or_default();
    *request.version_mut() = Version::HTTP_11;
    let headers = request.headers_mut();
    let upgrades = strip_hop_by_hop(headers);
    for name in [ID_HEADER, PORT_HEADER, TRAFFIC_TOKEN] {
        headers.remove(name);
    }
    // HTTP/2 sends cookies one by one.
    let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if let (2.., Ok(joined)) = (cookies.len(), HeaderValue::from_bytes(&cookies.join(&b"; "[..]))) {
        headers.insert(COOKIE, joined);
    }
    let masked = entry.attributes.ingress.masked_host(port);
    let own = [
        (HOST.as_str(), masked.as_deref().unwrap_or(&asked_for)),
        ("x-forwarded-host", &asked_for),
        ("x-forwarded-for", &peer.to_string()),
    ];
    for (name, value) in own {
        if let Ok(value) = HeaderValue::from_str(value) {
            headers.insert(name, value);
        }
    }
    // A proxy in front of ours may have ended TLS.
    if let Ok(scheme) = HeaderValue::from_str(scheme) {
        headers.entry("x-forwarded-proto").or_insert(scheme);
    }
    upgrades
}

async fn send(
    app: &App,
    entry: &SandboxEntry,
    stream: impl Connection + 'static,
    request: Request,
    caller: Arc<Caller>,
) -> hyper::Result<Response<Incoming>> {
    let mut builder = http1::Builder::new();
    builder.max_buf_size(MAX_HEAD_BYTES).title_case_headers(true);
    let (mut sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
    // A paused sandbox would leave the reader of its response waiting.
    let relay = entry.frozen.clone().run_until_cancelled_owned(async move {
        caller.revoked.run_until_cancelled(connection.with_upgrades()).await
    });
    app.spawn(relay);
    sender.send_request(request).await
}

pub(super) async fn forward(
    app: &App,
    entry: &SandboxEntry,
    port: u16,
    mut request: Request,
    caller: Caller,
) -> ApiResult<Response> {
    let (id, peer, caller) = (entry.id(), caller.exchange.peer(), Arc::new(caller));
    let scheme = if app.settings.tls.is_some() { "https" } else { "http" };
    let client =
        rewrite(&mut request, entry, port, peer, scheme).then(|| upgrade::on(&mut request));
    let answer = async {
        let (target, mut options) = (entry.target(), PortOptions::default());
        options.is_visitor = caller.kind == RequestKind::Visitor;
        options.skip_loopback = entry.attributes.ingress.expose_localhost_ports == Some(false);
        let is_idle = entry.sandbox.status.hibernated;
        let limit = if is_idle { READY_TIMEOUT } else { CONNECT_TIMEOUT };
        let connected = timeout(limit, app.service.connect_port_with(&target, port, options));
        let mut stream = match connected.await {
            Ok(Ok(stream)) => stream,
            Ok(Err(error)) if is_idle && error.kind() != ErrorKind::Unavailable => {
                return Err(bad_gateway(error));
            }
            // The SDKs look for the last four words.
            _ => {
                let why =
                    format_args!("nothing in sandbox {id} listens on {port}: port is not open");
                return Err(bad_gateway(why));
            }
        };
        let failed = |error: &dyn Display| {
            bad_gateway(format_args!("port {port} of sandbox {id} gave no answer: {error}"))
        };
        if entry.attributes.ingress.https_ports.iter().flatten().any(|own| *own == port) {
            stream = tls::connect(stream).await.map_err(|error| failed(&error))?;
        }
        send(app, entry, stream, request, caller.clone()).await.map_err(|error| failed(&error))
    };
    let answer = caller.revoked.run_until_cancelled(entry.ended.run_until_cancelled(answer)).await;
    let answer = answer.filter(|_| !caller.revoked.is_cancelled()).ok_or_else(ApiError::revoked)?;
    let gone = || ApiError::unreachable(id, ": it was paused or killed meanwhile");
    let mut response = answer.ok_or_else(gone)??;

    *response.version_mut() = Version::HTTP_11;
    strip_hop_by_hop(response.headers_mut());
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        response.headers_mut().remove(UPGRADE);
        response.headers_mut().remove(CONNECTION);
        return Ok(response.map(Body::new));
    }
    let client = client.ok_or_else(|| bad_gateway("the sandbox switched protocols unasked"))?;
    let server = upgrade::on(&mut response);
    let tunnel = entry.ended.clone().run_until_cancelled_owned(async move {
        let relay = async {
            let (client, server) = tokio::try_join!(client, server).ok()?;
            caller.exchange.with_lease(|lease| lease.shrink_to(TUNNEL_BYTES));
            copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await.ok()
        };
        caller.revoked.run_until_cancelled(relay).await;
    });
    app.spawn(tunnel);
    Ok(response.map(|_| Body::empty()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stripped(headers: &[(&'static str, &'static str)]) -> (bool, Vec<String>) {
        let pairs =
            headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        let mut headers: HeaderMap = pairs.collect();
        let upgrades = strip_hop_by_hop(&mut headers);
        let mut names: Vec<_> = headers.keys().map(ToString::to_string).collect();
        names.sort();
        (upgrades, names)
    }

    #[test]
    fn headers_about_one_connection_are_dropped_unless_they_upgrade_it() {
        let plain = [("connection", "close, X-Own"), ("x-own", "1"), ("upgrade", "h2c"), ("a", "")];
        assert_eq!(stripped(&plain), (false, vec!["a".into()]));
        let socket = [("connection", "keep-alive, Upgrade"), ("upgrade", "websocket"), ("te", "")];
        assert_eq!(stripped(&socket), (true, vec!["connection".into(), "upgrade".into()]));
    }
}
