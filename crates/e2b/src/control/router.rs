//! Maps the paths and methods of the control API to their handlers.

use std::sync::Arc;

use axum::{
    Router,
    handler::Handler,
    middleware::from_fn_with_state,
    routing::{MethodRouter, get, post, put},
};

use super::{
    builds, create, describe, lifecycle, list, logs, metrics, middleware, network, proxy_rules,
    request::ApiRequest, secrets, snapshots, templates, uploads, volumes,
};
use crate::{app::App, error::ApiError, monitoring};

/// The routes of the control API, with `/health`, `/healthz` and `/metrics`. A request needs its
/// `Exchange` as an extension, and [`middleware::normalize_path`].
pub(crate) fn router(app: &Arc<App>, public_metrics: bool) -> Router {
    let authenticated = from_fn_with_state(app.clone(), middleware::authenticate);
    let other = unsupported.layer(authenticated.clone());
    let metrics = match public_metrics {
        true => get(monitoring::public_metrics),
        false => get(monitoring::private_metrics),
    };
    endpoints(get(list::sandboxes_v1))
        .nest("/v2", endpoints(get(list::sandboxes_v2)))
        .merge(template_endpoints())
        .merge(event_endpoints())
        .route("/sandboxes/{id}/logs", get(logs::v1).fallback(unsupported))
        .route("/v2/sandboxes/{id}/logs", get(logs::v2).fallback(unsupported))
        .fallback(unsupported)
        .layer(authenticated)
        .route(uploads::ROUTE, put(uploads::receive).fallback(other.clone()))
        .route("/.well-known/jwks.json", get(proxy_rules::key_set).fallback(other.clone()))
        .route(
            "/.well-known/openid-configuration",
            get(proxy_rules::discovery).fallback(other.clone()),
        )
        .route("/health", get(monitoring::health).fallback(other.clone()))
        .route("/healthz", get(monitoring::health).fallback(other.clone()))
        .route("/metrics", metrics.head(other.clone()).fallback(other))
        .with_state(app.clone())
}

fn endpoints(list_sandboxes: MethodRouter<Arc<App>>) -> Router<Arc<App>> {
    let no_such_sandbox = async || ApiError::no_such_sandbox("metrics");
    Router::new()
        .route("/sandboxes", list_sandboxes.post(create::create))
        .route("/sandboxes/metrics", get(metrics::latest).delete(no_such_sandbox))
        .route("/sandboxes/{id}", get(describe::info).delete(lifecycle::kill))
        .route("/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/sandboxes/{id}/resume", post(lifecycle::connect))
        .route("/sandboxes/{id}/pause", post(lifecycle::pause))
        .route("/sandboxes/{id}/timeout", post(lifecycle::set_timeout))
        .route("/sandboxes/{id}/refreshes", post(lifecycle::refresh))
        .route("/sandboxes/{id}/paused-retention", put(lifecycle::set_retention))
        .route("/sandboxes/{id}/network", put(network::update))
        .route("/sandboxes/{id}/metrics", get(metrics::history))
        .route("/sandboxes/{id}/snapshots", post(snapshots::take))
        .route("/sandboxes/{id}/fork", post(snapshots::fork))
        .route("/secrets", get(secrets::list).post(secrets::create))
        .route(
            "/secrets/{secret}",
            get(secrets::info).post(secrets::update).delete(secrets::delete),
        )
        .route("/volumes", get(volumes::list).post(volumes::create))
        .route("/volumes/{id}", get(volumes::info).delete(volumes::delete))
        .route("/teams/{id}/metrics", get(metrics::team))
        .route("/teams/{id}/metrics/max", get(metrics::team_max))
        .route("/snapshots", get(snapshots::list))
        .method_not_allowed_fallback(unsupported)
}

fn template_endpoints() -> Router<Arc<App>> {
    let template = || get(templates::info).patch(templates::update).delete(templates::delete);
    Router::new()
        .route("/templates", get(templates::list_v1))
        .route("/v2/templates", get(templates::list_v2))
        .route("/v3/templates", post(builds::request))
        .route("/templates/tags", post(templates::assign_tags).delete(templates::remove_tags))
        .route("/templates/aliases/{name}", get(templates::exists))
        .route("/templates/{name}", template())
        .route("/v2/templates/{name}", template())
        .route("/templates/{name}/tags", get(templates::tags))
        .route("/templates/{name}/files/{hash}", get(uploads::link))
        .route("/templates/{name}/builds", get(templates::builds))
        .route("/v2/templates/{name}/builds/{id}", post(builds::start))
        .route("/templates/{name}/builds/{id}/status", get(builds::status))
        .route("/templates/{name}/builds/{id}/logs", get(builds::logs))
        .method_not_allowed_fallback(unsupported)
}

fn event_endpoints() -> Router<Arc<App>> {
    use super::{events, webhooks};

    let webhook = get(webhooks::info).patch(webhooks::update).delete(webhooks::delete);
    Router::new()
        .route("/events/sandboxes", get(events::of_namespace))
        .route("/events/sandboxes/{id}", get(events::of_sandbox))
        .route("/events/webhooks", get(webhooks::list).post(webhooks::create))
        .route("/events/webhooks/{id}", webhook)
        .method_not_allowed_fallback(unsupported)
}

async fn unsupported(request: ApiRequest) -> ApiError {
    request.unsupported()
}
