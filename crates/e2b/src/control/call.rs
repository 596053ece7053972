//! A request whose key is valid, and whose body has been read.

use std::{collections::HashMap, str::FromStr, sync::Arc, time::Duration};

use axum::{
    extract::{Query, Request},
    http::{StatusCode, request::Parts},
};
use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;

use crate::{
    Key,
    error::{Answer, ApiError},
    quota::Place,
    routes::Route,
    sandboxes::Sandboxes,
};

const MAX_BODY_BYTES: usize = 1 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Call {
    pub(super) sandboxes: Sandboxes,
    pub(super) key: Key,
    pub(super) head: Parts,
    pub(super) body: Bytes,
    query: HashMap<String, Vec<String>>,
}

pub(super) fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// Reads JSON that was found under `field`. Unknown fields are ignored, for newer SDKs' sake.
pub(super) fn typed<T: DeserializeOwned>(field: &str, json: &Value) -> Answer<T> {
    serde_path_to_error::deserialize(json).map_err(|error| {
        let (path, why) = (format!("{field}.{}", error.path()), error.inner().to_string());
        let path = Some(path.trim_matches('.')).filter(|path| !path.is_empty());
        ApiError::invalid(format_args!("{:.200}: {why:.200}", path.unwrap_or("the body")))
    })
}

impl Call {
    pub(super) async fn read(sandboxes: Sandboxes, key: Key, request: Request) -> Answer<Self> {
        let (head, body) = request.into_parts();
        let body = match timeout(BODY_TIMEOUT, Limited::new(body, MAX_BODY_BYTES).collect()).await {
            Ok(Ok(body)) => Ok(body.to_bytes()),
            Ok(Err(error)) if error.is::<LengthLimitError>() => {
                Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "the body exceeds 1 MiB"))
            }
            Ok(Err(error)) => Err(ApiError::invalid(format_args!("cannot read the body: {error}"))),
            Err(_) => Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body took too long")),
        }?;
        let Query::<Vec<(String, String)>>(pairs) =
            Query::try_from_uri(&head.uri).map_err(ApiError::invalid)?;
        let mut query = HashMap::<_, Vec<_>>::new();
        for (name, value) in pairs.into_iter().filter(|(_, value)| !value.is_empty()) {
            query.entry(name).or_default().push(value);
        }
        Ok(Self { sandboxes, key, head, body, query })
    }

    pub(super) fn segments(&self) -> Vec<String> {
        self.head.uri.path().trim_matches('/').split('/').map(decoded).collect()
    }

    /// No body reads as an empty object.
    pub(super) fn json<T: DeserializeOwned>(&self) -> Answer<T> {
        let text = self.body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.body).trim_ascii();
        match serde_json::from_slice(if text.is_empty() { b"{}" } else { text }) {
            Ok(json @ Value::Object(_)) => typed("", &json),
            Ok(_) => Err(ApiError::invalid("the body is not a JSON object")),
            Err(error) => Err(ApiError::invalid(format_args!("the body is not JSON: {error}"))),
        }
    }

    pub(super) fn parameters(&self, name: &str) -> impl Iterator<Item = &str> {
        self.query.get(name).into_iter().flatten().map(String::as_str)
    }

    pub(super) fn parameter<T: FromStr>(&self, name: &str, expected: &str) -> Answer<Option<T>> {
        let parsed = self.parameters(name).last().map(|text| {
            let wrong = || ApiError::invalid(format_args!("{name}: {text:.64} is not {expected}"));
            text.parse().map_err(|_| wrong())
        });
        parsed.transpose()
    }

    pub(super) fn find(&self, id: &str) -> Answer<Arc<Route>> {
        self.sandboxes.find(&self.key.namespace, id)
    }

    pub(super) fn reserve(&self) -> Answer<Place<'_>> {
        let Self { sandboxes, key, .. } = self;
        let max = key.max_sandboxes.unwrap_or(sandboxes.settings.max_sandboxes);
        sandboxes.quota.reserve(&sandboxes.routes, &key.namespace, max)
    }
}
