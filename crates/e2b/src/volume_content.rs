//! `/volumecontent/{id}`: the files of a volume. A request has the volume's token, and no API key.

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    body::{Body, to_bytes},
    extract::{Query, Request},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use cubelet_sandbox_core::{Error, ErrorKind, Namespace, adapter::ByteStream, object::ObjectKey};
use cubelet_service::{NewVolumeEntry, Permissions, VolumeEntry};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{sync::mpsc, time::timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    admission::{RequestKind, over_budget},
    app::App,
    budget::{Account, leased},
    connections::Exchange,
    crypto::constant_time_eq,
    error::{ApiError, ApiResult},
    key_auth::ValidKey,
};

pub(crate) const PREFIX: &str = "/volumecontent/";
/// How long a request's body may send nothing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_JSON_BYTES: usize = 4 << 10;
const MAX_DEPTH: u32 = 10;

/// The query of a request, or the body of a `PATCH`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Parameters {
    path: Option<String>,
    depth: Option<u32>,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    force: bool,
}

impl Parameters {
    fn permissions(&self) -> Permissions {
        Permissions { uid: self.uid, gid: self.gid, mode: self.mode }
    }
}

fn show(entry: &VolumeEntry) -> Value {
    let mut shown = json!({
        "name": entry.path.rsplit('/').find(|name| !name.is_empty()).unwrap_or("/"),
        "type": match entry.mode & 0o170_000 {
            0o100_000 => "file",
            0o040_000 => "directory",
            0o120_000 => "symlink",
            _ => "unknown",
        },
        "path": entry.path,
        "size": entry.size,
        "mode": entry.mode & 0o7777,
        "uid": entry.uid,
        "gid": entry.gid,
        "atime": format!("{:.3}", entry.accessed),
        "mtime": format!("{:.3}", entry.modified),
        "ctime": format!("{:.3}", entry.changed),
    });
    if let Some(target) = &entry.link {
        shown["target"] = target.as_str().into();
    }
    shown
}

pub(crate) async fn serve(app: &App, request: Request, exchange: &Arc<Exchange>) -> Response {
    let served = async {
        let path = request.uri().path().strip_prefix(PREFIX).unwrap_or_default().to_owned();
        let (id, resource) = path.split_once('/').unwrap_or((&path, ""));
        let token = request.headers().get(header::AUTHORIZATION).and_then(|it| it.to_str().ok());
        let (claim, key) = authorize(app, id, token.unwrap_or_default()).await?;
        let account = Account { namespace: claim.namespace.clone(), sandbox: None };
        app.budgets.admit(RequestKind::Owner, &account, &request, exchange)?;
        let cut =
            Cut { revoked: key.revoked.clone(), destroyed: app.volume_requests.destroyed(&claim) };
        let call = Call { app, claim, cut, exchange };
        call.cut.run(key.caller().scope(call.respond(resource, request))).await?
    };
    served.await.unwrap_or_else(|error: ApiError| {
        // In this API alone, the code is a string.
        let status = StatusCode::from_u16(error.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let code = status.canonical_reason().unwrap_or_default().to_lowercase().replace(' ', "_");
        (status, Json(json!({"code": code, "message": error.message}))).into_response()
    })
}

/// The volume's claim, and the key that was given the token.
async fn authorize(app: &App, id: &str, header: &str) -> ApiResult<(ObjectKey, Arc<ValidKey>)> {
    let why = "send the volume's token as a bearer token; a revoked key's tokens are void";
    let refused = || ApiError::new(StatusCode::UNAUTHORIZED, why);
    let token = header.strip_prefix("Bearer ").ok_or_else(refused)?;
    let claim = app.volume(&Namespace::default(), id).await?.claim;
    let mut keys = app.keys.cached(&claim.namespace).into_iter();
    match keys.find(|it| constant_time_eq(&app.signer.volume_token(id, &it.key), token)) {
        Some(valid) if app.keys.confirm(&valid).await => Ok((claim, valid)),
        _ => Err(refused()),
    }
}

/// The two events that cut a request short.
#[derive(Clone)]
struct Cut {
    revoked: CancellationToken,
    destroyed: CancellationToken,
}

impl Cut {
    async fn run<T>(&self, work: impl Future<Output = T>) -> ApiResult<T> {
        tokio::select! {
            biased;
            () = self.revoked.cancelled() => Err(ApiError::revoked()),
            () = self.destroyed.cancelled() => Err(ApiError::not_found("the volume was destroyed")),
            done = work => Ok(done),
        }
    }
}

/// A request that has been admitted.
struct Call<'a> {
    app: &'a App,
    claim: ObjectKey,
    cut: Cut,
    exchange: &'a Arc<Exchange>,
}

impl Call<'_> {
    async fn respond(&self, resource: &str, request: Request) -> ApiResult<Response> {
        let (service, claim, (head, body)) = (&self.app.service, &self.claim, request.into_parts());
        let query = Query::<Parameters>::try_from_uri(&head.uri);
        let Query(query) = query.map_err(|rejection| ApiError::invalid(rejection.body_text()))?;
        let path = query.path.as_deref().ok_or_else(|| ApiError::invalid("path: it is missing"))?;
        let new = NewVolumeEntry { permissions: query.permissions(), force: query.force };
        let (status, entry) = match (head.method.as_str(), resource) {
            ("GET", "file") => return self.download(path).await,
            ("GET", "dir") => return self.list(path, query.depth.unwrap_or(1)).await,
            ("GET", "path") => (StatusCode::OK, service.volume_entry(claim, path).await?),
            ("PUT", "file") => {
                let written = service.write_volume_file(claim, path, new, content(body));
                (StatusCode::CREATED, written.await?)
            }
            ("POST", "dir") => {
                (StatusCode::CREATED, service.make_volume_dir(claim, path, new).await?)
            }
            ("PATCH", "path") => {
                let permissions = read_json(body).await?.permissions();
                (StatusCode::OK, service.set_volume_permissions(claim, path, permissions).await?)
            }
            ("DELETE", "path") => {
                service.remove_from_volume(claim, path).await?;
                return Ok(StatusCode::NO_CONTENT.into_response());
            }
            (method, _) => {
                let path = head.uri.path();
                return Err(ApiError::unsupported(format_args!(
                    "the endpoint {method} {path:.200}"
                )));
            }
        };
        Ok((status, Json(show(&entry))).into_response())
    }

    /// An error breaks the connection, and the length tells the client that a part is missing.
    async fn download(&self, path: &str) -> ApiResult<Response> {
        let (length, mut content) = self.app.service.read_volume_file(&self.claim, path).await?;
        // A task holds the file, since a body is not polled while its client reads nothing.
        let ((sender, mut receiver), cut) = (mpsc::channel(1), self.cut.clone());
        let forward = async move {
            while let Ok(room) = sender.reserve().await
                && let Some(chunk) = content.next().await
            {
                room.send(chunk);
            }
        };
        tokio::spawn(async move { cut.run(forward).await });
        let content = stream::poll_fn(move |context| receiver.poll_recv(context));
        let headers = [
            (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
            (header::CONTENT_LENGTH, length.to_string()),
        ];
        Ok((headers, Body::from_stream(content)).into_response())
    }

    async fn list(&self, path: &str, depth: u32) -> ApiResult<Response> {
        if !(1..=MAX_DEPTH).contains(&depth) {
            return Err(ApiError::invalid(format_args!("depth: give 1 to {MAX_DEPTH}")));
        }
        // A listing is charged only once its size is known, so a namespace makes one at a time.
        let namespace = &self.claim.namespace;
        let _guard = self.app.locks.lock(format!("volume listings {namespace}")).await;
        let entries = self.app.service.list_volume(&self.claim, path, depth).await?;
        let shown = Vec::from_iter(entries.into_iter().map(|entry| show(&entry).to_string()));
        let json = format!("[{}]", shown.join(","));
        if self.exchange.with_lease(|lease| lease.try_grow(json.capacity())) == Some(false) {
            return Err(over_budget(RequestKind::Owner, namespace));
        }
        let body = Body::from(leased(json, self.exchange.clone()));
        Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
    }
}

fn content(body: Body) -> ByteStream {
    Box::pin(stream::try_unfold(body.into_data_stream(), |mut chunks| async move {
        let idle =
            |_| Error::new(ErrorKind::DeadlineExceeded, "the upload has sent nothing for 120 s");
        let chunk = timeout(IDLE_TIMEOUT, chunks.try_next()).await.map_err(idle)?;
        let cut = |error| Error::invalid(format_args!("the upload was cut short: {error}"));
        Ok(chunk.map_err(cut)?.map(|chunk| (chunk.to_vec(), chunks)))
    }))
}

async fn read_json(body: Body) -> ApiResult<Parameters> {
    let bytes =
        timeout(IDLE_TIMEOUT, to_bytes(body, MAX_JSON_BYTES)).await.ok().and_then(Result::ok);
    let bytes =
        bytes.ok_or_else(|| ApiError::invalid("the body is cut short, or exceeds 4 KiB"))?;
    serde_json::from_slice(&bytes)
        .map_err(|error| ApiError::invalid(format_args!("the body: {error}")))
}
