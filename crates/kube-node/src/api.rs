//! The API server: requests with deadlines, and watches that never end.

use std::{
    error::Error as _,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::Path,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use cubelet_sandbox_core::{Context, Error, ErrorKind, Result};
use futures_util::{AsyncBufReadExt, TryStreamExt};
use hyper::{Method, Request, header::CONTENT_TYPE};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use serde_json::Value;
use tokio::{
    net::{UdpSocket, lookup_host},
    sync::Semaphore,
    time::{Instant, sleep, timeout},
};

use crate::json::Fields;

const PATIENCE: Duration = Duration::from_secs(10);
/// Short, since a connection that has died in silence is only noticed when this has passed.
const WATCH_SECONDS: u64 = 60;
const CONCURRENT_REQUESTS: usize = 16;
const PAGE: usize = 500;

/// The waits between attempts: 25 ms, doubling to 5 s.
#[derive(Default)]
pub(crate) struct Retry {
    failures: u32,
}

impl Retry {
    /// The first few failures are not logged: a pod's rights reach the authorizer just after the pod.
    pub(crate) async fn after(&mut self, doing: &str, error: &Error) {
        if self.failures == 4 || self.failures % 64 == 63 {
            tracing::warn!(%error, "cannot {doing}; trying again");
        }
        let wait = Duration::from_millis(25 << self.failures.min(8)).min(Duration::from_secs(5));
        self.failures = self.failures.saturating_add(1);
        sleep(wait).await;
    }
}

/// What a watch learns.
pub(crate) enum News {
    /// These are all that there are.
    Listed(Vec<Value>),
    Changed(Value),
    Deleted(Value),
}

#[derive(Clone)]
pub(crate) struct Api {
    client: Client,
    config: Arc<Config>,
    turns: Arc<Semaphore>,
}

fn refusal(code: u64, message: &str) -> Error {
    let kind = match code {
        400 | 422 => ErrorKind::InvalidArgument,
        401 | 403 => ErrorKind::PermissionDenied,
        404 => ErrorKind::NotFound,
        409 => ErrorKind::AlreadyExists,
        410 => ErrorKind::OutOfRange,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, format_args!("{message:.1024}"))
}

fn failure(error: kube::Error) -> Error {
    if let kube::Error::Api(status) = &error {
        return refusal(status.code.into(), &status.message);
    }
    let causes = std::iter::successors(error.source(), |cause| (*cause).source());
    let cause = causes.last().map_or_else(|| error.to_string(), ToString::to_string);
    Error::new(ErrorKind::Unavailable, format_args!("the API server does not answer: {cause}"))
}

fn late() -> Error {
    Error::new(ErrorKind::DeadlineExceeded, "the API server did not answer in time")
}

fn request(method: Method, path: &str, body: &Value) -> Result<Request<Vec<u8>>> {
    let media = match method {
        Method::PATCH => "application/strategic-merge-patch+json",
        _ => "application/json",
    };
    let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
    let request = Request::builder().method(method).uri(path).header(CONTENT_TYPE, media);
    request.body(body).map_err(Error::invalid)
}

pub(crate) fn encoded(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

impl Api {
    pub(crate) async fn from_kubeconfig(path: &Path) -> Result<Self> {
        let load = async {
            let file = Kubeconfig::read_from(path).map_err(|error| match error {
                kube::config::KubeconfigError::ReadConfig(error, _) => error.into(),
                // The parser's own message quotes the file, which holds a key.
                _ => Error::invalid("it is not a kubeconfig; try it with kubectl"),
            })?;
            let mut clusters = file.clusters.iter().filter_map(|each| each.cluster.as_ref());
            if clusters.any(|cluster| cluster.proxy_url.is_some()) {
                return Err(Error::invalid("proxy-url: a node has to reach the API server itself"));
            }
            let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
            let mut config = config.map_err(Error::invalid)?;
            // The environment's proxy is for pulls and sandboxes.
            (config.proxy_url, config.default_retry) = (None, false);
            let client = Client::try_from(config.clone()).map_err(Error::invalid)?;
            let turns = Arc::new(Semaphore::new(CONCURRENT_REQUESTS));
            Ok(Self { client, config: Arc::new(config), turns })
        };
        load.await.context(|| format!("cannot use {}", path.display()))
    }

    /// The same server, with a queue of its own.
    pub(crate) fn apart(&self) -> Self {
        Self { turns: Arc::new(Semaphore::new(CONCURRENT_REQUESTS)), ..self.clone() }
    }

    /// The kubeconfig's certificate authorities, in DER.
    pub(crate) fn authorities(&self) -> &[Vec<u8>] {
        self.config.root_cert.as_deref().unwrap_or_default()
    }

    /// The address that the machine has on its way to the server. No packet is sent to it.
    pub(crate) async fn own_address(&self) -> Result<IpAddr> {
        let host = self.config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
        let find = async {
            let server = lookup_host((host, 443)).await?.min_by_key(|it| it.is_ipv6());
            let server = server.ok_or(std::io::ErrorKind::NotFound)?;
            let any: IpAddr = match server.is_ipv4() {
                true => Ipv4Addr::UNSPECIFIED.into(),
                false => Ipv6Addr::UNSPECIFIED.into(),
            };
            let socket = UdpSocket::bind((any, 0)).await?;
            socket.connect(server).await?;
            socket.local_addr().map(|own| own.ip())
        };
        find.await.context(|| format!("give --node-ip: cannot find the way to {host}"))
    }

    pub(crate) async fn send(&self, method: Method, path: &str, body: &Value) -> Result<Value> {
        let _turn = self.turns.acquire().await.map_err(Error::internal)?;
        let answer =
            timeout(PATIENCE, self.client.request_text(request(method, path, body)?)).await;
        let text = answer.map_err(|_| late())?.map_err(failure)?;
        serde_json::from_str(&text).map_err(Error::internal)
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Value> {
        self.send(Method::GET, path, &Value::Null).await
    }

    pub(crate) async fn create(&self, path: &str, object: &Value) -> Result<Value> {
        self.send(Method::POST, path, object).await
    }

    pub(crate) async fn patch(&self, path: &str, patch: &Value) -> Result<Value> {
        self.send(Method::PATCH, path, patch).await
    }

    /// Lists a collection and follows its changes, for ever. It lists again when its place in the
    /// history has expired.
    pub(crate) async fn follow(&self, path: &str, fields: &str, mut tell: impl FnMut(News)) {
        let selection = format!("{path}?fieldSelector={}", encoded(fields));
        let (mut version, mut retry) = (None::<String>, Retry::default());
        loop {
            let began = Instant::now();
            let outcome = match &mut version {
                Some(version) => self.watch(&selection, version, &mut tell).await,
                None => self.list(&selection).await.map(|(objects, listed_at)| {
                    version = Some(listed_at);
                    tell(News::Listed(objects));
                }),
            };
            if began.elapsed() > 2 * PATIENCE {
                retry = Retry::default();
            }
            if let Err(error) = outcome {
                if matches!(error.kind(), ErrorKind::OutOfRange | ErrorKind::InvalidArgument) {
                    tracing::info!(path, fields, %error, "listing again");
                    version = None;
                }
                retry.after(&format!("watch {path} for {fields}"), &error).await;
            }
        }
    }

    async fn list(&self, selection: &str) -> Result<(Vec<Value>, String)> {
        let (mut objects, mut next) = (Vec::new(), String::new());
        loop {
            let mut page = self.get(&format!("{selection}&limit={PAGE}&continue={next}")).await?;
            objects.extend(page.items_mut("items").iter_mut().map(Value::take));
            next = encoded(page["metadata"]["continue"].text());
            if next.is_empty() {
                return Ok((objects, page["metadata"]["resourceVersion"].text().to_owned()));
            }
        }
    }

    async fn watch(
        &self,
        selection: &str,
        version: &mut String,
        tell: &mut impl FnMut(News),
    ) -> Result<()> {
        let path = format!(
            "{selection}&watch=true&allowWatchBookmarks=true&timeoutSeconds={WATCH_SECONDS}\
             &resourceVersion={}",
            encoded(version)
        );
        let (request, began) = (request(Method::GET, &path, &Value::Null)?, Instant::now());
        let read = async {
            let opened = timeout(PATIENCE, self.client.request_stream(request)).await;
            let mut lines = pin!(opened.map_err(|_| late())?.map_err(failure)?.lines());
            while let Some(line) = lines.try_next().await? {
                let mut event: Value = serde_json::from_str(&line).map_err(Error::internal)?;
                let object = event.remove("object");
                if event["type"] == "ERROR" {
                    // Also a version that the server has not reached, as after a restore of etcd.
                    return Err(refusal(410, object["message"].text()));
                }
                object["metadata"]["resourceVersion"].text().clone_into(version);
                match event["type"].text() {
                    "ADDED" | "MODIFIED" => tell(News::Changed(object)),
                    "DELETED" => tell(News::Deleted(object)),
                    _ => {}
                }
            }
            match began.elapsed() < Duration::from_secs(1) {
                true => Err(Error::new(ErrorKind::Unavailable, "the watch was closed at once")),
                false => Ok(()),
            }
        };
        timeout(Duration::from_secs(WATCH_SECONDS) + PATIENCE, read).await.map_err(|_| late())?
    }

    /// Follows one object. `None` is its absence.
    pub(crate) async fn follow_one(
        &self,
        path: &str,
        name: &str,
        mut tell: impl FnMut(Option<Value>),
    ) {
        let tell = |news| match news {
            News::Listed(mut objects) => tell(objects.pop()),
            News::Changed(object) => tell(Some(object)),
            News::Deleted(_) => tell(None),
        };
        self.follow(path, &format!("metadata.name={name}"), tell).await;
    }
}
