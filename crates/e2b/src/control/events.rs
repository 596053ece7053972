//! The endpoints that list lifecycle events.

use axum::{Json, extract::Path};
use cubelet_sandbox_core::SandboxId;
use cubelet_service::AuditRequest;
use futures_util::{StreamExt, TryStreamExt};
use serde_json::Value;

use super::request::ApiRequest;
use crate::{
    error::{ApiError, ApiResult},
    events::check_type,
};

const DEFAULT_LIMIT: usize = 10;
const MAX_LIMIT: usize = 100;

pub(super) async fn of_namespace(request: ApiRequest) -> ApiResult<Json<Value>> {
    list(&request, None).await
}

pub(super) async fn of_sandbox(
    Path(id): Path<String>,
    request: ApiRequest,
) -> ApiResult<Json<Value>> {
    list(&request, Some(id.parse().map_err(|_| ApiError::no_such_sandbox(&id))?)).await
}

async fn list(request: &ApiRequest, sandbox: Option<SandboxId>) -> ApiResult<Json<Value>> {
    let offset = request.parameter::<u32>("offset", "a number")?.unwrap_or(0) as usize;
    let limit = request.parameter("limit", "a number")?.unwrap_or(DEFAULT_LIMIT);
    if !(1..=MAX_LIMIT).contains(&limit) {
        return Err(ApiError::invalid(format_args!("limit: {limit} is not from 1 to {MAX_LIMIT}")));
    }
    let types = Vec::from_iter(request.parameters("types").map(str::to_owned));
    let checked = types.iter().try_for_each(|name| check_type(name));
    checked.map_err(|why| ApiError::invalid(format_args!("types: {why}")))?;
    let mut wanted = AuditRequest::default();
    (wanted.namespace, wanted.sandbox) = (request.namespace().clone(), sandbox);
    wanted.newest_first = request.parameter("orderAsc", "true or false")? != Some(true);
    let mut events = request.app.lifecycle_events(wanted, types).await?;
    // `skip` would skip an error too.
    for _ in 0..offset {
        if events.try_next().await?.is_none() {
            return Ok(Json(Value::Array(Vec::new())));
        }
    }
    Ok(Json(Value::Array(events.take(limit).map_ok(|event| event.listed()).try_collect().await?)))
}
