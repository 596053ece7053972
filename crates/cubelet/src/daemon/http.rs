//! The daemon's HTTP ports: the E2B API, and metrics.

use std::{env, path::PathBuf, sync::Arc};

use clap::Args;
use cubelet_e2b::{Listener, Options, Server, Serving, Tls, serve_monitoring};
use cubelet_engine::Engine;
use cubelet_sandbox_core::{Error, Result};

use crate::{Config, ListenAddress};

const KEY_VARIABLE: &str = "CUBELET_API_KEY";

#[derive(Debug, Args)]
#[command(next_help_heading = "HTTP")]
pub(super) struct Flags {
    /// Serve the E2B API here, as in 127.0.0.1:8787; its key is $CUBELET_API_KEY, or ROOT/api-key
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<ListenAddress>,
    /// Serve /metrics and /healthz here, with no key
    #[arg(long, value_name = "ADDRESS")]
    metrics_listen: Option<ListenAddress>,
    /// Serve the E2B API over HTTPS, with this certificate and its chain
    #[arg(long, value_name = "PEM", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "PEM", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve the E2B API beyond loopback without TLS
    #[arg(long)]
    allow_plain_http: bool,
    /// A sandbox's port is at PORT-ID.DOMAIN [default: localhost, with the port of --listen]
    #[arg(long)]
    domain: Option<String>,
}

impl Flags {
    pub(super) fn apply(self, config: &mut Config) {
        config.listen = self.listen.or(config.listen);
        config.metrics_listen = self.metrics_listen.or(config.metrics_listen);
        let (e2b, tls) = (&mut config.e2b, self.tls_cert.zip(self.tls_key));
        e2b.tls = tls.map(|(certificate, key)| Tls::new(certificate, key)).or(e2b.tls.take());
        e2b.allow_plain_http |= self.allow_plain_http;
        e2b.domain = self.domain.or(e2b.domain.take());
    }
}

/// The bound HTTP ports. Clients wait in their backlog while sandboxes are adopted.
#[derive(Default)]
pub(super) struct HttpListeners {
    api: Option<Listener>,
    metrics: Option<Listener>,
}

impl HttpListeners {
    pub(super) fn new(config: &Config) -> Result<Self> {
        let api = config.listen.map(|ListenAddress(address)| {
            config.e2b.validate(address)?;
            Listener::bind(address, config.e2b.tls.as_ref())
        });
        let metrics = config.metrics_listen.filter(|own| Some(*own) != config.listen);
        let metrics = metrics.map(|ListenAddress(address)| Listener::bind(address, None));
        Ok(Self { api: api.transpose()?, metrics: metrics.transpose()? })
    }

    pub(super) async fn serve(self, engine: &Engine, config: &Config) -> Result<HttpServers> {
        let mut api = None;
        if let Some(listener) = self.api {
            let address = listener.address();
            let mut options = Options::new(&config.root, config.e2b.clone());
            options.api_key = given_key()?;
            options.metrics = config.metrics_listen == config.listen;
            options.webhook_allow.clone_from(&config.network.allow);
            options.extra_cas.clone_from(&config.extra_cas);
            api = Some(Server::start(engine, listener, options).await?);
            let scheme = if config.e2b.tls.is_some() { "https" } else { "http" };
            tracing::info!(url = %format_args!("{scheme}://{address}"), "serving the E2B API");
        }
        let metrics = self.metrics.map(|listener| {
            tracing::info!(address = %listener.address(), "serving metrics");
            serve_monitoring(Arc::new(engine.clone()), listener)
        });
        Ok(HttpServers { api, metrics })
    }
}

fn given_key() -> Result<Option<String>> {
    let text = env::var_os(KEY_VARIABLE).unwrap_or_default();
    let text = text.to_string_lossy().trim().to_owned();
    if !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::invalid("use printable ASCII, with no spaces").context(KEY_VARIABLE));
    }
    Ok(Some(text).filter(|text| !text.is_empty()))
}

pub(super) struct HttpServers {
    api: Option<Server>,
    metrics: Option<Serving>,
}

impl HttpServers {
    pub(super) async fn shutdown(self) {
        if let Some(api) = self.api {
            api.shutdown().await;
        }
        if let Some(metrics) = self.metrics {
            metrics.shutdown().await;
        }
    }
}
