//! Requests that are for a sandbox itself: for its commands and files, or for one of its ports.

mod proxy;

use std::{net::IpAddr, sync::Arc};

use axum::{
    body::Body,
    extract::Request,
    http::{HeaderValue, StatusCode, header::HOST},
    response::Response,
};
use base64::prelude::*;
use cubelet_sandbox_core::SandboxId;
use http_body_util::BodyExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    envd::{self, Envd},
    error::{Answer, ApiError},
    routes::MAX_STREAMS,
    sandboxes::{Resolved, Sandboxes},
    tokens::{self, is_same},
};

pub(crate) const ENVD_PORT: u16 = 49983;
/// The code interpreter, which is a server in the sandbox.
const INTERPRETER_PORT: u16 = 49999;
/// Tells it the variables that commands get, as JSON in Base64.
const ENV_HEADER: &str = "cubelet-sandbox-env";
const ID_HEADER: &str = "e2b-sandbox-id";
const PORT_HEADER: &str = "e2b-sandbox-port";
const ACCESS_TOKEN: &str = "x-access-token";
const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    id: SandboxId,
    port: u16,
}

fn header<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok()
}

fn host(request: &Request) -> Option<&str> {
    let authority = request.uri().authority().map(|authority| authority.as_str());
    authority.or_else(|| header(request, HOST.as_str()))
}

/// The SDKs look for these words.
pub(crate) fn gone(id: impl std::fmt::Display, why: &str) -> ApiError {
    let id = id.to_string();
    ApiError::new(StatusCode::BAD_GATEWAY, format_args!("sandbox {id:.64} was not found{why}"))
}

fn port_number(text: &str) -> Option<u16> {
    text.parse().ok().filter(|port| *port != 0)
}

/// Where a request is going. `None` is the control API, or a signed URL.
pub(crate) fn address_of(request: &Request) -> Answer<Option<Address>> {
    let by_name = || {
        let (port, id) = host(request)?.split_once('.')?.0.split_once('-')?;
        Some(Address { id: id.to_ascii_lowercase().parse().ok()?, port: port_number(port)? })
    };
    if let Some(address) = by_name() {
        return Ok(Some(address));
    }
    let Some(id) = header(request, ID_HEADER) else {
        // After a connect, older SDKs send the token alone.
        let id = header(request, ACCESS_TOKEN).and_then(tokens::subject);
        return Ok(id.map(|id| Address { id, port: ENVD_PORT }));
    };
    let port = header(request, PORT_HEADER).map_or(Some(ENVD_PORT), port_number);
    let port =
        port.ok_or_else(|| ApiError::invalid("E2b-Sandbox-Port: give a port, 1 to 65535"))?;
    // They also send these headers with the connect itself.
    if port == ENVD_PORT && request.uri().path().starts_with("/sandboxes/") {
        return Ok(None);
    }
    Ok(Some(Address { id: id.parse().map_err(|_| gone(id, ""))?, port }))
}

fn is_about_contexts(path: &str) -> bool {
    let is_plain = path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-_".contains(&byte));
    is_plain && path.split('/').nth(1) == Some("contexts")
}

fn take_place(streams: &Arc<Semaphore>, what: &str) -> Answer<OwnedSemaphorePermit> {
    streams.clone().try_acquire_owned().map_err(|_| {
        ApiError::over_limit(format_args!("the sandbox has {MAX_STREAMS} open requests for {what}"))
    })
}

pub(crate) async fn serve(
    sandboxes: &Sandboxes,
    envd: &Envd,
    Address { id, port }: Address,
    mut request: Request,
    peer: IpAddr,
) -> Answer<Response> {
    let route = sandboxes.routes.refresh(id).ok_or_else(|| gone(id, ""))?;
    let tokens = &route.lasting.tokens;
    let [is_owner, is_guest] = [(ACCESS_TOKEN, &tokens.access), (TRAFFIC_TOKEN, &tokens.traffic)]
        .map(|(name, own)| header(&request, name).is_some_and(|given| is_same(own, given)));
    let unauthorized = || {
        ApiError::new(StatusCode::UNAUTHORIZED, "send the sandbox's access token as X-Access-Token")
    };

    if port != ENVD_PORT {
        if !(route.profile.ingress.is_public() || is_owner || is_guest) {
            let message = "this sandbox is not public: send its token as e2b-traffic-access-token";
            return Err(ApiError::new(StatusCode::FORBIDDEN, message));
        }
        if port == INTERPRETER_PORT {
            // Whoever has the address of a preview must not be able to run code. Python's SDK sends
            // no token when it manages contexts.
            if !is_owner && !is_about_contexts(request.uri().path()) {
                return Err(unauthorized());
            }
            let env = serde_json::to_vec(&route.sandbox.spec.command_env).ok().filter(|_| is_owner);
            match env.and_then(|json| HeaderValue::try_from(BASE64_STANDARD.encode(json)).ok()) {
                Some(env) => request.headers_mut().insert(ENV_HEADER, env),
                None => request.headers_mut().remove(ENV_HEADER),
            };
        }
        let place = take_place(&route.lasting.port_streams, "its ports")?;
        let route = sandboxes.awake(route).await?;
        return proxy::forward(sandboxes, &route, port, request, peer, place).await;
    }
    if !is_owner && envd::is_signed(&request) {
        return Ok(envd.serve_signed(request).await);
    }
    if !is_owner {
        return Err(unauthorized());
    }
    // Asking whether it runs neither wakes it nor is crowded out.
    if request.uri().path() == "/health" {
        return match route.is_paused() {
            true => Err(gone(id, ": it is paused")),
            false => Ok(envd.serve(Resolved::from(&*route), request).await),
        };
    }
    let place = take_place(&route.lasting.command_streams, "commands and files")?;
    let route = sandboxes.awake(route).await?;
    let response = envd.serve(Resolved::from(&*route), request).await;
    Ok(response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _held_until_the_body_is_dropped = &place;
            error
        }))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "0123456789abcdef";

    fn port(path: &str, headers: &[(&str, &str)]) -> Option<u16> {
        let request = headers.iter().fold(Request::get(path), |it, (k, v)| it.header(*k, *v));
        let address = address_of(&request.body(Body::empty()).unwrap()).unwrap()?;
        assert_eq!(address.id.to_string(), ID);
        Some(address.port)
    }

    #[test]
    fn a_request_is_routed_by_its_host_its_headers_or_its_token() {
        let (name, token) = (format!("80-{ID}.localhost:1"), format!("{ID}ff"));
        let headers = |port| [(ID_HEADER, ID), (PORT_HEADER, port)];
        assert_eq!(port("/sandboxes/x", &[("host", &name), (PORT_HEADER, "1")]), Some(80));
        assert_eq!(port(&format!("https://{}/", name.to_uppercase()), &[]), Some(80));
        assert_eq!(port("/sandboxes/x", &headers("3000")), Some(3000));
        assert_eq!(port("/files", &[(ACCESS_TOKEN, &token)]), Some(ENVD_PORT));
        assert_eq!(port("/sandboxes/x/connect", &headers("49983")), None);
        assert_eq!(port("/sandboxes", &[("host", "10-0-0-1.example.com")]), None);
    }
}
