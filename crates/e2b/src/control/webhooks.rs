//! The endpoints that create, read, change and delete webhooks.

use axum::{Json, extract::Path, http::StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    describe::{self, JsonResponse},
    request::ApiRequest,
};
use crate::{
    clock::now,
    crypto::{random, uuid_of},
    dialer::Endpoint,
    error::{ApiError, ApiResult},
    events::check_type,
    webhooks::Webhook,
};

const MAX_WEBHOOKS: usize = 16;
const MAX_TEXT_BYTES: usize = 256;

/// The body of a create or a change.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields {
    name: Option<String>,
    url: Option<String>,
    enabled: Option<bool>,
    events: Option<Vec<String>>,
    /// A `Value`, since the error for a wrong type would quote it.
    signature_secret: Option<Value>,
}

fn invalid(field: &str, why: impl std::fmt::Display) -> ApiError {
    ApiError::invalid(format_args!("{field}: {why}"))
}

fn short_text<'a>(field: &str, text: Option<&'a str>) -> ApiResult<&'a str> {
    let text = text.filter(|text| (1..=MAX_TEXT_BYTES).contains(&text.len()));
    text.ok_or_else(|| invalid(field, format_args!("give text of 1 to {MAX_TEXT_BYTES} bytes")))
}

fn shown(webhook: &Webhook) -> Value {
    json!({
        "id": webhook.id,
        "teamId": webhook.namespace,
        "name": webhook.name,
        "createdAt": describe::time(webhook.created_at),
        "enabled": webhook.enabled_at.is_some(),
        "url": webhook.url,
        "events": webhook.events,
    })
}

/// Checks the fields of a request, and stores the webhook with them.
async fn save(request: &ApiRequest, mut webhook: Webhook, fields: Fields) -> ApiResult<Value> {
    webhook.name = short_text("name", Some(fields.name.as_ref().unwrap_or(&webhook.name)))?.into();
    webhook.events = fields.events.unwrap_or(webhook.events);
    webhook
        .events
        .iter()
        .try_for_each(|it| check_type(it))
        .map_err(|why| invalid("events", why))?;
    let mut seen = std::collections::HashSet::new();
    webhook.events.retain(|name| seen.insert(name.clone()));
    if webhook.events.is_empty() {
        return Err(invalid("events", "name at least one type"));
    }
    let secret = fields.signature_secret.as_ref();
    let secret = secret.map(|it| short_text("signatureSecret", it.as_str())).transpose()?;
    if let Some(url) = fields.url {
        let endpoint: Endpoint = url.parse().map_err(|why| invalid("url", why))?;
        let checked = request.app.dialer.check(&endpoint, &request.app.sandboxes).await;
        checked.map_err(|why| invalid("url", why))?;
        webhook.url = url;
    }
    if let Some(enabled) = fields.enabled {
        webhook.enabled_at = enabled.then(|| webhook.enabled_at.unwrap_or_else(now));
    }
    request.app.save_webhook(&webhook, secret).await?;
    Ok(shown(&webhook))
}

async fn find(request: &ApiRequest, id: &str) -> ApiResult<Webhook> {
    let found = request.app.webhooks(request.namespace()).await?.into_iter().find(|it| it.id == id);
    found.ok_or_else(|| ApiError::not_found(format_args!("there is no webhook {id:.64}")))
}

async fn lock(request: &ApiRequest) -> impl Sized + use<> {
    request.app.locks.lock(format!("webhooks {}", request.namespace())).await
}

pub(super) async fn create(request: ApiRequest) -> JsonResponse {
    let (namespace, fields) = (request.namespace(), request.json::<Fields>()?);
    fields.url.as_ref().ok_or_else(|| invalid("url", "it is missing"))?;
    fields.signature_secret.as_ref().ok_or_else(|| invalid("signatureSecret", "it is missing"))?;
    let _guard = lock(&request).await;
    if request.app.webhooks(namespace).await?.len() >= MAX_WEBHOOKS {
        return Err(ApiError::over_limit(format_args!(
            "namespace {namespace} has reached its limit of {MAX_WEBHOOKS} webhooks; delete one"
        )));
    }
    let webhook = Webhook {
        id: uuid_of(&random::<16>()?),
        namespace: namespace.clone(),
        created_at: now(),
        enabled_at: Some(now()),
        ..Webhook::default()
    };
    Ok((StatusCode::CREATED, Json(save(&request, webhook, fields).await?)))
}

pub(super) async fn list(request: ApiRequest) -> ApiResult<Json<Value>> {
    let mut webhooks = request.app.webhooks(request.namespace()).await?;
    webhooks.sort_by_key(|webhook| webhook.created_at);
    Ok(Json(webhooks.iter().map(shown).collect()))
}

pub(super) async fn info(Path(id): Path<String>, request: ApiRequest) -> ApiResult<Json<Value>> {
    Ok(Json(shown(&find(&request, &id).await?)))
}

pub(super) async fn update(Path(id): Path<String>, request: ApiRequest) -> ApiResult<Json<Value>> {
    let _guard = lock(&request).await;
    save(&request, find(&request, &id).await?, request.json()?).await.map(Json)
}

pub(super) async fn delete(Path(id): Path<String>, request: ApiRequest) -> ApiResult<StatusCode> {
    let _guard = lock(&request).await;
    request.app.delete_webhook(&find(&request, &id).await?).await?;
    Ok(StatusCode::OK)
}
