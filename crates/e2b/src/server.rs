//! Puts the parts together, and keeps the route table and the metrics' history up to date.

use std::{fmt, net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use axum::{
    extract::Request,
    http::Method,
    response::{IntoResponse, Response},
};
use cubelet_engine::{Change, Engine, Filter};
use cubelet_sandbox_core::{Result, Source, adapter::BoxStream};
use futures_util::{FutureExt, StreamExt};
use tokio::time::{MissedTickBehavior, interval, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    Listener, Serving, Settings, control,
    envd::Envd,
    key::Keys,
    listener::Site,
    lock, monitoring, now,
    routes::Routes,
    sandboxes::{Sandboxes, Shared},
    sizes::Sizes,
    tokens::Mint,
    traffic,
};

const BETWEEN_SAMPLES: Duration = Duration::from_secs(5);
/// How long a shutdown waits for the changes that requests have begun.
const WIND_DOWN: Duration = Duration::from_secs(5);

/// What a [`Server`] is started with.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// A private directory. It gets the files `api-key` and `token-secret`.
    pub directory: PathBuf,
    /// The operator's choices.
    pub settings: Settings,
    /// A key to the default namespace. With none here and none stored, one is made.
    pub api_key: Option<String>,
    /// Serve `/metrics` too. It asks for no key, and tells of every namespace.
    pub metrics: bool,
}

impl Options {
    /// No key is given, and no metrics are served.
    pub fn new(directory: impl Into<PathBuf>, settings: Settings) -> Self {
        Self { directory: directory.into(), settings, api_key: None, metrics: false }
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
    sandboxes: Sandboxes,
    closing: DropGuard,
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").finish_non_exhaustive()
    }
}

impl Server {
    /// Builds the route table from the engine's sandboxes, and begins to answer.
    pub async fn start(engine: &Engine, listener: Listener, options: Options) -> Result<Self> {
        let Options { directory, settings, api_key, metrics } = options;
        settings.validate(listener.address())?;
        let engine = engine.through(Source::E2b);
        let mint = Mint::open(&directory.join("token-secret")).await?;
        let keys =
            Keys::open(engine.clone(), api_key.as_deref(), &directory.join("api-key")).await?;
        let sandboxes = Sandboxes(Arc::new(Shared {
            routes: Routes::new(engine.clone(), mint),
            domain: settings.domain_for(listener.address()),
            sizes: Sizes::new(&settings, &directory)?,
            quota: Default::default(),
            locks: Default::default(),
            tasks: Default::default(),
            closing: CancellationToken::new(),
            engine,
            settings,
        }));

        let mut changes = sandboxes.engine.watch(Filter::default(), None)?;
        // A watch begins with every sandbox that there is, and has those at hand.
        while let Some(Some(change)) = changes.next().now_or_never() {
            take_in(&sandboxes, &change?);
        }
        let closing = || sandboxes.closing.clone();
        sandboxes
            .tasks
            .spawn(closing().run_until_cancelled_owned(follow(sandboxes.clone(), changes)));
        sandboxes.tasks.spawn(closing().run_until_cancelled_owned(sample(sandboxes.clone())));
        let (envd, closing) = (Envd::new(sandboxes.clone()), closing().drop_guard());
        let door = Door { sandboxes: sandboxes.clone(), keys, envd, metrics };
        Ok(Self { serving: listener.serve(Arc::new(door)), sandboxes, closing })
    }

    /// Closes the port, cuts streams, and waits a little for changes that are under way.
    pub async fn shutdown(self) {
        self.serving.shutdown().await;
        drop(self.closing);
        self.sandboxes.tasks.close();
        let _ = timeout(WIND_DOWN, self.sandboxes.tasks.wait()).await;
    }
}

fn take_in(sandboxes: &Sandboxes, change: &Change) {
    let (Change::Added(sandbox) | Change::Modified(sandbox) | Change::Deleted(sandbox)) = change;
    if let Some(route) = sandboxes.routes.refresh(sandbox.metadata.uid) {
        sandboxes.begin_retention(&route);
    }
}

async fn follow(sandboxes: Sandboxes, mut changes: BoxStream<Result<Change>>) {
    loop {
        match changes.next().await {
            Some(Ok(change)) => take_in(&sandboxes, &change),
            Some(Err(error)) if error.kind() == cubelet_sandbox_core::ErrorKind::OutOfRange => {
                let Ok(again) = sandboxes.engine.watch(Filter::default(), None) else { return };
                changes = again;
                sandboxes.routes.refresh_all();
            }
            Some(Err(_)) | None => return,
        }
    }
}

async fn sample(sandboxes: Sandboxes) {
    let mut ticks = interval(BETWEEN_SAMPLES);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        for route in sandboxes.routes.all().into_iter().filter(|route| !route.is_paused()) {
            if let Ok(usage) = sandboxes.engine.process_usage(&route.target()).await {
                lock(&route.lasting.history).add(now(), usage, None);
            }
        }
    }
}

struct Door {
    sandboxes: Sandboxes,
    keys: Keys,
    envd: Envd,
    metrics: bool,
}

impl Site for Door {
    /// The firewall says the same, unless an operator has opened the host for some other purpose.
    fn admits(&self, peer: IpAddr) -> bool {
        peer.is_loopback() || !self.sandboxes.routes.is_sandbox(peer)
    }

    async fn answer(self: Arc<Self>, request: Request, peer: IpAddr) -> Response {
        let answer = match traffic::address_of(&request) {
            Ok(Some(address)) => {
                traffic::serve(&self.sandboxes, &self.envd, address, request, peer).await
            }
            Ok(None) if crate::envd::is_signed(&request) => {
                Ok(self.envd.serve_signed(request).await)
            }
            Ok(None) => match (request.method(), request.uri().path()) {
                (&Method::GET | &Method::HEAD, "/healthz") => Ok(monitoring::health()),
                (&Method::GET, "/metrics") if self.metrics => {
                    Ok(monitoring::metrics(&self.sandboxes.engine))
                }
                _ => Ok(control::serve(&self.sandboxes, &self.keys, request).await),
            },
            Err(error) => Err(error),
        };
        answer.into_response()
    }
}
