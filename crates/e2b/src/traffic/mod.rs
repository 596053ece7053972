//! Requests that are for a sandbox itself: for its commands and files, or for one of its ports.

pub(crate) mod address;
mod proxy;

use std::sync::Arc;

use axum::{
    extract::Request,
    http::{HeaderValue, StatusCode},
    response::Response,
};
use base64::prelude::*;
use cubelet_sandbox_core::SandboxId;
use tokio_util::sync::CancellationToken;

use self::address::{ACCESS_TOKEN, Address, INTERPRETER_PORT, TRAFFIC_TOKEN, header};
use crate::{
    admission::RequestKind,
    app::App,
    connections::Exchange,
    crypto::constant_time_eq,
    endings::Ending,
    envd::{self, Envd},
    error::{ApiError, ApiResult},
    listener::with_guard,
    sandbox_table::SandboxEntry,
    token_auth::{Grant, remember_client},
};

/// Tells the interpreter the variables that commands get, as JSON in Base64.
const ENV_HEADER: &str = "cubelet-sandbox-env";

fn is_about_contexts(path: &str) -> bool {
    let is_plain = path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-_".contains(&byte));
    is_plain && path.split('/').nth(1) == Some("contexts")
}

fn unauthorized() -> ApiError {
    let why = "send the sandbox's access token as X-Access-Token; a revoked key's tokens are void";
    ApiError::new(StatusCode::UNAUTHORIZED, why)
}

/// The error for a sandbox that is gone. Only a holder of its access token is told why.
async fn gone(app: &App, id: SandboxId, token: Option<&str>) -> ApiError {
    let cause = async {
        let (token, ending) = (token?, Ending::of(&*app.service, id).await?);
        let mut keys = app.keys.cached(&ending.namespace).into_iter();
        keys.any(|it| constant_time_eq(&app.signer.tokens(id, Some(&it.key)).access, token))
            .then(|| format!(": {}", ending.cause))
    };
    ApiError::unreachable(id, &cause.await.unwrap_or_default())
}

pub(crate) async fn serve(
    app: &Arc<App>,
    envd: &Envd,
    Address { id, port }: Address,
    request: Request,
    exchange: &Arc<Exchange>,
) -> ApiResult<Response> {
    let Some(entry) = app.sandboxes.get(id).await? else {
        return Err(gone(app, id, header(&request, ACCESS_TOKEN)).await);
    };
    let owner = match header(&request, ACCESS_TOKEN) {
        Some(given) => app.grant(&entry, |own| constant_time_eq(&own.access, given)).await,
        None => None,
    };
    if let Some(owner) = &owner {
        remember_client(&entry, &app.client_id(exchange.peer(), request.headers()), &owner.revoked);
    }
    if port != envd::PORT {
        return serve_port(app, entry, port, owner, request, exchange).await;
    }
    let owner = match owner {
        Some(owner) => owner,
        None if envd::is_signed(&request) => return Ok(envd.serve_signed(request, exchange).await),
        None => return Err(unauthorized()),
    };
    // A health check does not resume the sandbox, and its commands cannot crowd the check out.
    if request.uri().path() == "/health" {
        app.budgets.admit(RequestKind::Control, &entry.account(), &request, exchange)?;
        return match entry.is_paused() {
            true => Err(ApiError::unreachable(id, ": it is paused")),
            false => Ok(envd.serve(&entry, owner, request).await),
        };
    }
    let permit = app.admit_stream(RequestKind::Owner, &entry, &request, exchange)?;
    let entry = owner.caller.clone().scope(app.ensure_running(entry)).await?;
    Ok(with_guard(envd.serve(&entry, owner, request).await, permit))
}

async fn serve_port(
    app: &Arc<App>,
    entry: Arc<SandboxEntry>,
    port: u16,
    owner: Option<Grant>,
    mut request: Request,
    exchange: &Arc<Exchange>,
) -> ApiResult<Response> {
    let mut revoked = match (&owner, header(&request, TRAFFIC_TOKEN)) {
        (Some(owner), _) => Some(owner.revoked.clone()),
        _ if entry.attributes.ingress.is_public() => Some(CancellationToken::new()),
        (_, Some(given)) => {
            let visitor = app.grant(&entry, |own| constant_time_eq(&own.traffic, given)).await;
            visitor.map(|grant| grant.revoked)
        }
        (None, None) => None,
    }
    .ok_or_else(|| {
        let why = "this sandbox is not public: send its token as e2b-traffic-access-token";
        ApiError::new(StatusCode::FORBIDDEN, why)
    })?;
    if port == INTERPRETER_PORT {
        // Whoever has the address of a preview must not be able to run code, or to end it. The SDKs
        // send no token when they manage contexts.
        if owner.is_none() {
            if !is_about_contexts(request.uri().path()) {
                return Err(unauthorized());
            }
            let client = app.client_id(exchange.peer(), request.headers());
            revoked = app.grant_by_client(&entry, &client).await.ok_or_else(unauthorized)?.revoked;
        }
        let env = owner.as_ref().and_then(|_| serde_json::to_vec(&entry.command_env()).ok());
        match env.and_then(|json| HeaderValue::try_from(BASE64_STANDARD.encode(json)).ok()) {
            Some(env) => request.headers_mut().insert(ENV_HEADER, env),
            None => request.headers_mut().remove(ENV_HEADER),
        };
    }
    // Any other value of that header is the application's own.
    if owner.is_some() {
        request.headers_mut().remove(ACCESS_TOKEN);
    }
    // Visitors must not be able to crowd out the owner's code.
    let is_owner = owner.is_some() || port == INTERPRETER_PORT;
    let kind = if is_owner { RequestKind::Owner } else { RequestKind::Visitor };
    let _permit = app.admit_stream(kind, &entry, &request, exchange)?;
    let entry = app.ensure_running(entry).await?;
    let caller = proxy::Caller { exchange: exchange.clone(), kind, revoked, _permit };
    proxy::forward(app, &entry, port, request, caller).await
}
