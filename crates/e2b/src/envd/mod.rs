//! Commands and files: what the SDKs expect on a sandbox's port 49983.

use axum::{
    extract::Request,
    http::StatusCode,
    response::{IntoResponse, Response},
};

use crate::sandboxes::{Resolved, Sandboxes};

/// The version of E2B's agent whose features are served. The SDKs choose their requests by it.
pub(crate) const VERSION: &str = "0.6.4";

#[derive(Clone)]
pub(crate) struct Envd {
    _sandboxes: Sandboxes,
}

impl Envd {
    pub(crate) fn new(sandboxes: Sandboxes) -> Self {
        Self { _sandboxes: sandboxes }
    }

    /// Serves a request whose sender has shown the sandbox's access token.
    pub(crate) async fn serve(&self, _sandbox: Resolved, request: Request) -> Response {
        match request.uri().path() {
            "/health" => StatusCode::NO_CONTENT.into_response(),
            _ => StatusCode::NOT_IMPLEMENTED.into_response(),
        }
    }

    /// Serves a request for which [`is_signed`] holds.
    pub(crate) async fn serve_signed(&self, _request: Request) -> Response {
        StatusCode::NOT_IMPLEMENTED.into_response()
    }
}

/// Whether a request is for a signed file URL, which is its own credential.
pub(crate) fn is_signed(request: &Request) -> bool {
    let mut pairs = request.uri().query().unwrap_or_default().split('&');
    request.uri().path() == "/files" && pairs.any(|pair| pair.starts_with("signature="))
}
