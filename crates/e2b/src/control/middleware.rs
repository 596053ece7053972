//! What happens to every control request before and after its handler.

use std::{sync::Arc, time::Instant};

use axum::{
    Extension,
    extract::{Request, State},
    http::{Method, Uri},
    middleware::Next,
    response::{IntoResponse, Response},
};
use cubelet_sandbox_core::Error;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tracing::Instrument;

use super::request::{ApiRequest, percent_decode};
use crate::{
    admission::{CONTROL_BYTES, RequestKind, over_budget},
    app::App,
    budget::leased,
    connections::Exchange,
    error::ApiResult,
};

/// The URI that the client sent, if [`normalize_path`] has replaced it.
#[derive(Clone)]
struct OriginalUri(Uri);

/// Lets the router match a path that has slashes at its ends, or needless percent-encoding.
pub(crate) fn normalize_path(request: &mut Request) {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
    let path = request.uri().path();
    if !(path.contains('%') || path.starts_with("//") || path.ends_with('/')) {
        return;
    }
    let normalize = |it| format!("/{}", utf8_percent_encode(&percent_decode(it), ESCAPED));
    let path: String = path.trim_matches('/').split('/').map(normalize).collect();
    // These two are no part of the control API, and match only as they are written.
    let uri = path.parse().ok().filter(|_| !["/healthz", "/metrics"].contains(&&*path));
    let original = std::mem::replace(request.uri_mut(), uri.unwrap_or_default());
    request.extensions_mut().insert(OriginalUri(original));
}

/// Authenticates a request, reads its body, runs its handler to the end, and logs the result.
pub(super) async fn authenticate(
    State(app): State<Arc<App>>,
    Extension(exchange): Extension<Arc<Exchange>>,
    mut request: Request,
    next: Next,
) -> Response {
    let (began, method) = (Instant::now(), request.method().clone());
    let original = request.extensions_mut().remove::<OriginalUri>();
    let uri = original.map_or_else(|| request.uri().clone(), |it| it.0);
    let traceparent = request.headers().get("traceparent").and_then(|value| value.to_str().ok());
    let span = tracing::info_span!(
        "request",
        %method,
        path = format!("{:.200}", uri.path()),
        namespace = tracing::field::Empty,
        traceparent = traceparent.filter(|value| value.len() <= 128),
    );
    let respond = async {
        let caller = app.keys.authenticate(request.headers()).await?;
        let namespace = &caller.key.namespace;
        span.record("namespace", namespace.as_str());
        let read = ApiRequest::read(&app, &caller, uri, &mut request, &exchange).await?;
        // The router would pass it to the handler of a `GET`.
        if method == Method::HEAD {
            return Err(read.unsupported());
        }
        request.extensions_mut().insert(read);
        let handler = caller.caller().scope(next.run(request));
        let response = app.detach(handler.instrument(span.clone())).await?;
        charge_response(response, &method, namespace, &exchange).await
    };
    let response = respond.await.into_response();
    let (status, took) = (response.status().as_u16(), began.elapsed());
    span.in_scope(|| tracing::info!(status, ?took, "answered"));
    response
}

/// Charges a large response until it has been sent. Only that of a `GET` can still be refused.
async fn charge_response(
    response: Response,
    method: &Method,
    namespace: &str,
    exchange: &Arc<Exchange>,
) -> ApiResult<Response> {
    let (head, body) = response.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.map_err(Error::internal)?;
    // A buffer that grew by doubling can be twice as large.
    let more = (2 * body.len()).saturating_sub(CONTROL_BYTES);
    if method != Method::GET {
        exchange.with_lease(|lease| lease.grow(more));
    } else if more > 0 && exchange.with_lease(|lease| lease.try_grow(more)) == Some(false) {
        return Err(over_budget(RequestKind::Control, namespace));
    }
    Ok(Response::from_parts(head, leased(body, exchange.clone()).into()))
}
