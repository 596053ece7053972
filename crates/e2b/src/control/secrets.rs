//! The endpoints for secrets. Each is a Secret that only the egress proxy reads.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Json,
    extract::Path,
    http::{HeaderValue, StatusCode, header::CACHE_CONTROL},
    response::{IntoResponse, Response},
};
use cubelet_sandbox_core::{
    Error, Metadata, Timestamp,
    object::{Body, KeyValues, Kind, Object, ObjectKey},
    spec::{EGRESS_SECRET, SECRET_KEY},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{describe, list, request::ApiRequest};
use crate::{
    clock::now,
    error::{ApiError, ApiResult},
};

const ANNOTATION: &str = "cubelet.dev/e2b-secret";
const ID_PREFIX: &str = "sec_";
/// Starts the name of the object of a secret that its own name does not lead to.
pub(super) const RANDOMIZED: &str = "v2.";
const MAX_SECRETS: usize = 1000;
const MAX_VALUE_BYTES: usize = 64 << 10;

/// What E2B knows of a secret. One that was made in another way has the defaults.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Info {
    name: Option<String>,
    updates: u64,
    updated_at: Option<Timestamp>,
    metadata: BTreeMap<String, String>,
}

struct Secret {
    object: Arc<Object>,
    info: Info,
}

impl Secret {
    fn of(object: Arc<Object>) -> Self {
        let info = object
            .metadata
            .annotations
            .get(ANNOTATION)
            .and_then(|it| serde_json::from_str(it).ok());
        Self { info: info.unwrap_or_default(), object }
    }

    fn id(&self) -> String {
        format!("{ID_PREFIX}{}", self.object.metadata.uid)
    }

    fn name(&self) -> &str {
        self.info.name.as_deref().unwrap_or(&self.object.metadata.name)
    }

    fn show(&self) -> Value {
        let Metadata { name, creation_timestamp, .. } = &self.object.metadata;
        json!({
            "secretID": self.id(),
            "name": self.name(),
            "currentVersion": self.info.updates + 1,
            "metadata": self.info.metadata,
            "createdAt": describe::time(*creation_timestamp),
            "updatedAt": describe::time(self.info.updated_at.unwrap_or(*creation_timestamp)),
            "randomizedPlaceholder": name.starts_with(RANDOMIZED),
            "placeholder": format!("${{e2b.secrets.{name}}}"),
        })
    }
}

fn uncached(response: impl IntoResponse) -> Response {
    ([(CACHE_CONTROL, HeaderValue::from_static("no-store"))], response).into_response()
}

async fn all(request: &ApiRequest) -> ApiResult<Vec<Secret>> {
    let objects = request
        .app
        .service
        .objects(Kind::Secret, request.namespace(), &EGRESS_SECRET.parse()?)
        .await?;
    Ok(objects.into_iter().map(Secret::of).collect())
}

/// Errors repeat no name, since a caller may have put a value in its place.
async fn find(request: &ApiRequest, reference: &str) -> ApiResult<Secret> {
    let wanted = reference.trim().to_ascii_lowercase();
    let found = all(request).await?.into_iter().find(|it| it.id() == wanted || it.name() == wanted);
    found.ok_or_else(|| ApiError::not_found("the secret was not found"))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Given {
    name: Option<String>,
    /// Any type, since the parser's error would quote it.
    value: Value,
    metadata: Option<BTreeMap<String, String>>,
    randomized_placeholder: Option<bool>,
}

async fn store(
    request: &ApiRequest,
    key: ObjectKey,
    mut info: Info,
    given: Given,
) -> ApiResult<Json<Value>> {
    let value = given.value.as_str().filter(|it| (1..=MAX_VALUE_BYTES).contains(&it.len()));
    let value =
        value.ok_or_else(|| ApiError::invalid("value: give a string of 1 byte to 64 KiB"))?;
    info.metadata = given.metadata.unwrap_or(info.metadata);
    let sizes = info.metadata.iter().map(|(key, value)| (key.len(), value.len()));
    let fits = sizes.clone().all(|(key, value)| key <= 128 && value <= 1024);
    if !fits || info.metadata.len() > 32 || sizes.map(|it| it.0 + it.1).sum::<usize>() > 8192 {
        return Err(ApiError::invalid(
            "metadata: give at most 32 entries and 8 KiB, with keys of 128 bytes and values of 1,024",
        ));
    }
    let (mut metadata, mut values) = (Metadata::default(), KeyValues::default());
    (metadata.namespace, metadata.name) = (key.namespace.clone(), key.name.clone());
    metadata.labels.insert(EGRESS_SECRET.to_owned(), "true".to_owned());
    metadata
        .annotations
        .insert(ANNOTATION.to_owned(), serde_json::to_string(&info).map_err(Error::internal)?);
    values.data = Arc::new([(SECRET_KEY.to_owned(), value.into())].into());
    let (service, object) = (&request.app.service, Object::new(metadata, Body::Secret(values)));
    service.apply_objects(vec![("the secret".to_owned(), object)], false).await?;
    Ok(Json(Secret::of(service.object(&key).await?).show()))
}

async fn lock(request: &ApiRequest) -> impl Send + use<> {
    request.app.locks.lock(format!("secrets {}", request.namespace())).await
}

pub(super) async fn create(request: ApiRequest) -> ApiResult<Response> {
    let given: Given = request.json()?;
    let name = given.name.as_deref().unwrap_or_default().trim().to_ascii_lowercase();
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    let has_edges = !name.starts_with(['-', '_']) && !name.ends_with(['-', '_']);
    if !(is_plain && has_edges && (1..=128).contains(&name.len())) || name.starts_with(ID_PREFIX) {
        return Err(ApiError::invalid(
            "name: use 1 to 128 letters, digits, '-' and '_', with a letter or digit at each end, and not sec_ at the start",
        ));
    }
    let own_name = match given.randomized_placeholder {
        Some(true) => format!(
            "{RANDOMIZED}{:016x}{:016x}",
            getrandom::u64().map_err(Error::internal)?,
            getrandom::u64().map_err(Error::internal)?
        ),
        _ => name.clone(),
    };
    let (key, _guard) =
        (ObjectKey::new(Kind::Secret, request.namespace(), own_name), lock(&request).await);
    let others = all(&request).await?;
    if others.iter().any(|it| it.name() == name) || request.app.service.object(&key).await.is_ok() {
        return Err(ApiError::new(StatusCode::CONFLICT, "name: a secret has it already"));
    }
    if others.len() >= MAX_SECRETS {
        let why = format_args!("the namespace has {MAX_SECRETS} secrets; delete some");
        return Err(ApiError::new(StatusCode::CONFLICT, why));
    }
    let info = Info { name: Some(name), ..Info::default() };
    Ok(uncached((StatusCode::CREATED, store(&request, key, info, given).await?)))
}

pub(super) async fn update(
    Path(reference): Path<String>,
    request: ApiRequest,
) -> ApiResult<Response> {
    let (given, _guard) = (request.json()?, lock(&request).await);
    let Secret { object, info } = find(&request, &reference).await?;
    let info = Info { updates: info.updates + 1, updated_at: Some(now()), ..info };
    store(&request, object.key(), info, given).await.map(uncached)
}

pub(super) async fn list(request: ApiRequest) -> ApiResult<Response> {
    let items = all(&request).await?.into_iter();
    let items =
        items.map(|it| ((it.object.metadata.creation_timestamp, it.object.metadata.uid), it));
    list::page(&request, items.collect(), Secret::show).map(uncached)
}

pub(super) async fn info(
    Path(reference): Path<String>,
    request: ApiRequest,
) -> ApiResult<Response> {
    Ok(uncached(Json(find(&request, &reference).await?.show())))
}

pub(super) async fn delete(
    Path(reference): Path<String>,
    request: ApiRequest,
) -> ApiResult<StatusCode> {
    let _guard = lock(&request).await;
    let key = find(&request, &reference).await?.object.key();
    request.app.service.delete_objects(vec![key], None, false).await?;
    Ok(StatusCode::NO_CONTENT)
}
