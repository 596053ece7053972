//! Starts the server, and keeps its sandbox table, keys and usage history up to date.

use std::{fmt, net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::Request,
    response::{IntoResponse, Response},
};
use cubelet_build::Builder;
use cubelet_sandbox_core::{
    ErrorKind, Result, SandboxId, Source, adapter::BoxStream, spec::Destination,
};
use cubelet_service::{Change, Filter, FullService};
use futures_util::StreamExt;
use tokio::time::{MissedTickBehavior, interval, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    admission::Budgets,
    app::App,
    clock::now,
    connections::{Exchange, LIMITS},
    control, cors,
    dialer::Dialer,
    envd::{self, Envd},
    error::ApiResult,
    key_auth::KeyAuth,
    listener::{Handler, Listener, Serving, dispatch},
    sandbox_table::SandboxTable,
    settings::Settings,
    sizes::Sizes,
    spool::Spool,
    template_store::TemplateStore,
    tokens::TokenSigner,
    traffic::{
        self,
        address::{Address, address_of},
    },
    upload_store::UploadStore,
    usage::SAMPLE_INTERVAL,
    volume_content, webhooks,
};

/// How long a shutdown waits for the changes that requests have begun.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// The options of a [`Server`].
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// A private directory. It gets the files `api-key`, `token-secret` and `token-holders`, and
    /// the directories `uploads` and `webhooks`.
    pub directory: PathBuf,
    /// The `e2b` section of the config.
    pub settings: Settings,
    /// A key to the default namespace. With none here and none stored, one is made.
    pub api_key: Option<String>,
    /// Serve `/metrics`, which covers every namespace, to anyone. Otherwise it takes `api_key`, or
    /// the key that was made.
    pub metrics: bool,
    /// The destinations besides public ones that webhooks can reach: the node's `network.allow`.
    pub webhook_allow: Vec<Destination>,
    /// PEM files of CAs that webhooks trust, besides the system's.
    pub extra_cas: Vec<PathBuf>,
}

impl Options {
    /// Options with no `api_key`, and with metrics that need a key.
    pub fn new(directory: impl Into<PathBuf>, settings: Settings) -> Self {
        let (directory, webhook_allow, extra_cas) = (directory.into(), Vec::new(), Vec::new());
        Self { directory, settings, api_key: None, metrics: false, webhook_allow, extra_cas }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options").field("settings", &self.settings).finish_non_exhaustive()
    }
}

/// Serves the E2B API until it is shut down or dropped. Sandboxes outlive it.
pub struct Server {
    serving: Serving,
    app: Arc<App>,
    closing: DropGuard,
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").finish_non_exhaustive()
    }
}

impl Server {
    /// Builds the sandbox table from the service's sandboxes, and begins to answer. Pass `&engine`.
    pub async fn start(
        service: &dyn FullService,
        listener: Listener,
        options: Options,
    ) -> Result<Self> {
        let Options { directory, settings, api_key, metrics, webhook_allow, extra_cas } = options;
        settings.validate(listener.address())?;
        let (service, key_file) = (service.with_source(Source::E2b), directory.join("api-key"));
        let app = Arc::new(App {
            signer: TokenSigner::open(&directory.join("token-secret")).await?,
            keys: KeyAuth::open(service.clone(), api_key.as_deref(), &key_file).await?,
            sandboxes: SandboxTable::new(service.clone()),
            budgets: Budgets::new(settings.max_buffer_memory.units()),
            spool: Spool::new(&directory, settings.max_unread_output.units())?,
            activity: Default::default(),
            domain: settings.domain_for(listener.address()),
            sizes: Sizes::new(&settings, &directory, service.default_disk_limit().await?)?,
            volume_requests: Default::default(),
            quota: Default::default(),
            reserved_snapshots: Default::default(),
            templates: TemplateStore::new(service.clone())?,
            uploads: UploadStore::new(
                directory.join("uploads"),
                settings.max_upload_storage.units(),
            ),
            builder: Builder::new(service.clone()),
            live_builds: Default::default(),
            dialer: Dialer::new(webhook_allow, extra_cas),
            locks: Default::default(),
            tasks: Default::default(),
            closing: CancellationToken::new(),
            service,
            settings,
        });

        let changes = app.service.watch(Filter::default(), None).await?;
        for sandbox in app.service.list_all(Filter::default()).await? {
            sync_entry(&app, sandbox.metadata.uid).await;
            app.delete_if_unfinished(&sandbox);
        }
        app.adopt_shared_tokens(&directory.join("token-holders")).await?;
        if let Err(error) = app.expire_leftover_snapshots().await {
            tracing::warn!(?error, "cannot remove the snapshots that an earlier daemon left");
        }
        app.sweep_builds(true).await;
        app.spawn(app.clone().keep_sweeping_builds());
        app.spawn(watch_sandboxes(app.clone(), changes));
        app.spawn(app.clone().warm_up_declared());
        app.spawn(watch_keys(app.clone()));
        app.spawn(sample_usage(app.clone()));
        app.spawn(webhooks::deliver(app.clone(), directory.join("webhooks")));

        let (envd, control) = (Envd::new(app.clone()), control::router(&app, metrics));
        let frontend = Arc::new(Frontend { app: app.clone(), envd, control });
        let handler: Handler =
            Arc::new(move |request, exchange| Box::pin(frontend.clone().handle(request, exchange)));
        // The firewall says the same, unless an operator has opened the host for another purpose.
        let own = app.clone();
        let allows = move |peer: IpAddr| peer.is_loopback() || !own.sandboxes.is_sandbox(peer);
        let closing = app.closing.clone().drop_guard();
        Ok(Self { serving: listener.serve(LIMITS, allows, handler), app, closing })
    }

    /// Closes the port, cuts streams, and waits a little for changes that are under way.
    pub async fn shutdown(self) {
        self.serving.shutdown().await;
        drop(self.closing);
        self.app.tasks.close();
        let _ = timeout(SHUTDOWN_TIMEOUT, self.app.tasks.wait()).await;
    }
}

async fn sync_entry(app: &Arc<App>, id: SandboxId) {
    match app.sandboxes.sync(id).await {
        Ok(entry) => entry.iter().for_each(|entry| app.begin_retention(entry)),
        Err(error) => tracing::warn!(sandbox = %id, ?error, "cannot update a sandbox's entry"),
    }
}

async fn watch_sandboxes(app: Arc<App>, mut changes: BoxStream<Result<Change>>) -> Result<()> {
    while let Some(change) = changes.next().await {
        match change {
            Err(error) if error.kind() == ErrorKind::OutOfRange => {
                // A new watch reports the sandboxes that exist, but not those that went meanwhile.
                changes = app.service.watch(Filter::default(), None).await?;
                for id in app.sandboxes.known_ids() {
                    sync_entry(&app, id).await;
                }
            }
            change => {
                let (Change::Added(it) | Change::Modified(it) | Change::Deleted(it)) = change?;
                sync_entry(&app, it.metadata.uid).await;
            }
        }
    }
    Ok(())
}

async fn watch_keys(app: Arc<App>) {
    let mut changes = app.service.watch_objects();
    while changes.next().await.is_some() {
        if let Err(error) = app.keys.refresh().await {
            tracing::warn!(?error, "cannot list the API keys");
        }
    }
}

async fn sample_usage(app: Arc<App>) {
    let mut ticks = interval(SAMPLE_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let running = app.sandboxes.cached(|entry| !entry.is_paused());
        app.activity.sample(now(), running.iter().map(|entry| entry.namespace()));
        for entry in running {
            if let Ok(usage) = app.service.process_usage(&entry.target()).await {
                entry.state.history.lock().add(now(), usage, None);
            }
        }
    }
}

/// Passes each request to a sandbox or to the control API. That depends on headers, not on paths.
struct Frontend {
    app: Arc<App>,
    envd: Envd,
    control: Router,
}

impl Frontend {
    async fn handle(self: Arc<Self>, request: Request, exchange: Arc<Exchange>) -> Response {
        let address = address_of(&request);
        let allows_cors = match &address {
            Ok(Some(address)) => !address.is_users_port(),
            // The node's metrics may need no key, and are not for web pages to read.
            _ => request.uri().path() != "/metrics",
        };
        if !allows_cors {
            return self.route(address, request, exchange).await;
        }
        cors::allow(match cors::preflight(&request) {
            Some(response) => response,
            None => self.route(address, request, exchange).await,
        })
    }

    async fn route(
        &self,
        address: ApiResult<Option<Address>>,
        mut request: Request,
        exchange: Arc<Exchange>,
    ) -> Response {
        let Self { app, envd, control } = self;
        match address {
            Ok(Some(to)) => traffic::serve(app, envd, to, request, &exchange).await.into_response(),
            Ok(None) if envd::is_signed(&request) => envd.serve_signed(request, &exchange).await,
            Ok(None) if request.uri().path().starts_with(volume_content::PREFIX) => {
                volume_content::serve(app, request, &exchange).await
            }
            Ok(None) => {
                control::normalize_path(&mut request);
                request.extensions_mut().insert(exchange);
                dispatch(control, request).await
            }
            Err(error) => error.into_response(),
        }
    }
}
