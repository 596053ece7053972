//! Commands and files: the API of E2B's agent `envd`, which the SDKs expect on a sandbox's port.
//!
//! No agent runs in the sandbox. Commands are the service's background processes, and each file
//! request is one of its file operations.

mod compose;
mod connect;
mod context;
mod download;
mod entry;
mod error;
mod filesystem;
mod json_list;
mod message_budget;
mod multipart;
mod output;
mod process;
mod signature;
mod upload;
mod watch;

use std::sync::Arc;

use axum::{
    Extension, Json, Router,
    extract::Request,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{MethodRouter, any, get, post},
};
use serde_json::{Value, json};

use self::{
    connect::Rpc,
    context::Context,
    error::{Code, RpcError, RpcResult},
    signature::FileQuery,
    watch::Watchers,
};
use crate::{
    admission::RequestKind,
    app::App,
    connections::Exchange,
    listener::{dispatch, with_guard},
    sandbox_table::SandboxEntry,
    token_auth::Grant,
    usage::cpu_percent,
};

pub(crate) const PORT: u16 = 49983;
/// The version of `envd` whose features are served. The SDKs choose their requests by it.
pub(crate) const VERSION: &str = "0.6.4";

pub(crate) struct Envd {
    app: Arc<App>,
    router: Router,
}

impl Envd {
    pub(crate) fn new(app: Arc<App>) -> Self {
        let watchers = Watchers::new(app.budgets.clone());
        let router = Router::new()
            .route("/health", any(StatusCode::NO_CONTENT))
            .route("/files", get(download).post(upload).fallback(unsupported_transfer))
            .route("/files/compose", post(compose).fallback(unsupported_rpc))
            .route("/envs", get(variables).fallback(unsupported_rpc))
            .route("/metrics", get(metrics).fallback(unsupported_rpc))
            .route("/process.Process/Start", rpc(process::start))
            .route("/process.Process/Connect", rpc(process::connect))
            .route("/process.Process/List", rpc(process::list))
            .route("/process.Process/Update", rpc(process::resize))
            .route("/process.Process/SendInput", rpc(process::send_input))
            .route("/process.Process/StreamInput", rpc(process::stream_input))
            .route("/process.Process/CloseStdin", rpc(process::close_stdin))
            .route("/process.Process/SendSignal", rpc(process::signal))
            .route("/filesystem.Filesystem/Stat", rpc(filesystem::stat))
            .route("/filesystem.Filesystem/ListDir", rpc(filesystem::list))
            .route("/filesystem.Filesystem/MakeDir", rpc(filesystem::make_dir))
            .route("/filesystem.Filesystem/Move", rpc(filesystem::rename))
            .route("/filesystem.Filesystem/Remove", rpc(filesystem::remove))
            .route("/filesystem.Filesystem/WatchDir", rpc(watch::stream))
            .route("/filesystem.Filesystem/CreateWatcher", rpc(watchers.bind(Watchers::create)))
            .route("/filesystem.Filesystem/GetWatcherEvents", rpc(watchers.bind(Watchers::poll)))
            .route("/filesystem.Filesystem/RemoveWatcher", rpc(watchers.bind(Watchers::remove)))
            .fallback(unsupported_rpc);
        Self { app, router: router.with_state(()) }
    }

    /// Serves a request for a sandbox that runs.
    pub(crate) async fn serve(
        &self,
        entry: &Arc<SandboxEntry>,
        grant: Grant,
        mut request: Request,
    ) -> Response {
        request.extensions_mut().insert(Context::new(&self.app, entry, grant.revoked));
        grant.caller.scope(dispatch(&self.router, request)).await
    }

    /// Serves a request for which [`is_signed`] holds.
    pub(crate) async fn serve_signed(&self, request: Request, exchange: &Exchange) -> Response {
        let served = async move {
            let query = FileQuery::of(&request)?;
            let is_signer = signature::check(&query, request.method())?;
            let why = "the URL's signature is wrong or revoked, or its sandbox is paused or gone";
            let wrong = || RpcError::new(Code::Unauthenticated, why);
            let (entry, grant) = self.app.find_by_token(is_signer).await.ok_or_else(wrong)?;
            let permit = self.app.admit_stream(RequestKind::Owner, &entry, &request, exchange);
            let permit = permit.map_err(RpcError::exhausted)?;
            let entry = self.app.ensure_running(entry).await.map_err(|_| wrong())?;
            RpcResult::Ok(with_guard(self.serve(&entry, grant, request).await, permit))
        };
        served.await.into_response()
    }
}

/// Whether a request is for a signed file URL, which is its own credential.
pub(crate) fn is_signed(request: &Request) -> bool {
    let mut pairs = request.uri().query().unwrap_or_default().split('&');
    request.uri().path() == "/files" && pairs.any(|pair| pair.starts_with("signature="))
}

/// The route of a Connect method.
fn rpc<F: Future<Output = RpcResult<Response>> + Send + 'static>(
    method: impl FnOnce(Context, Rpc) -> F + Clone + Send + Sync + 'static,
) -> MethodRouter {
    post(|Extension(context), request: Request| connect::serve(context, request, method))
        .fallback(unsupported_rpc)
}

async fn unsupported_rpc(Extension(context): Extension<Context>, request: Request) -> Response {
    let (method, path) = (request.method(), request.uri().path());
    let error = RpcError::unsupported(format_args!("{method} {path:.200} on port {PORT}"));
    connect::serve(context, request, |_, _| async { Err(error) }).await
}

async fn download(Extension(context): Extension<Context>, request: Request) -> RpcResult<Response> {
    let FileQuery { path, username, .. } = FileQuery::of(&request)?;
    let context = context.with_user(username);
    context.cancellable(None, download::serve(&context, path, request.headers())).await
}

async fn upload(Extension(context): Extension<Context>, request: Request) -> RpcResult<Response> {
    let FileQuery { path, username, .. } = FileQuery::of(&request)?;
    let (context, (head, body)) = (context.with_user(username), request.into_parts());
    context.cancellable(None, upload::serve(&context, path, &head.headers, body)).await
}

async fn compose(Extension(context): Extension<Context>, request: Request) -> RpcResult<Response> {
    let rpc = Rpc::new(request, context.budget.clone());
    context.cancellable(None, compose::serve(context.clone(), rpc)).await
}

async fn variables(Extension(context): Extension<Context>) -> Json<Value> {
    Json(json!(context.entry.command_env()))
}

async fn metrics(Extension(context): Extension<Context>) -> RpcResult<Json<Value>> {
    let (stats, size) = (context.service.stats(&context.target).await?, context.size);
    let busy_cores =
        context.entry.state.history.lock().measured(&stats).pop().map_or(0.0, |it| it.1);
    Ok(Json(json!({
        "ts": stats.time.unix_nanos() / 1_000_000_000,
        "cpu_count": size.cpus,
        "cpu_used_pct": cpu_percent(busy_cores, size.cpus),
        "mem_total": size.memory_bytes,
        "mem_used": stats.processes.memory_bytes,
        "mem_cache": stats.processes.cache_bytes,
        "mem_total_mib": size.memory_bytes >> 20,
        "mem_used_mib": stats.processes.memory_bytes >> 20,
        "disk_used": stats.disk.bytes,
        "disk_total": size.disk_bytes,
    })))
}

async fn unsupported_transfer(request: Request) -> RpcResult<()> {
    FileQuery::of(&request)?;
    Err(RpcError::unsupported(format_args!("{} /files", request.method())))
}
