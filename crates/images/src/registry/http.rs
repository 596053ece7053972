//! The HTTP client: proxies, redirects and time-outs.

use std::sync::Arc;

use cubelet_sandbox_core::{Context, Error, Result};
use reqwest::{
    Client, NoProxy, Proxy, RequestBuilder, Response, Url,
    header::{AUTHORIZATION, LOCATION},
    redirect,
};
use tokio::time::timeout;

use super::{
    endpoint::{check_hop, host_of, is_loopback},
    failure::Failure,
    trust::tls,
};
use crate::{Settings, tarball::too_large};

const MAX_REDIRECTS: usize = 10;

pub(super) struct Http {
    pub(super) client: Client,
    pub(super) settings: Arc<Settings>,
    has_proxy: bool,
}

impl Http {
    /// Reads the trust store, so it blocks.
    pub(super) fn new(settings: Arc<Settings>) -> Result<Self> {
        let proxies = proxies(&settings)?;
        let has_proxy = !proxies.is_empty();
        let builder = Client::builder()
            .user_agent(concat!("cubelet/", env!("CARGO_PKG_VERSION")))
            .use_preconfigured_tls(tls(&settings)?)
            .connect_timeout(settings.connect_timeout())
            .redirect(redirect::Policy::none())
            .no_proxy();
        let client = proxies.into_iter().fold(builder, |builder, it| builder.proxy(it)).build();
        let client = client.map_err(Error::internal).context(|| "cannot set up HTTP")?;
        Ok(Self { client, settings, has_proxy })
    }

    /// Sends a request and follows redirects. Credentials, in a header or in the body, go only to
    /// the scheme, host and port that the request names.
    pub(super) async fn send(&self, request: RequestBuilder) -> Result<Response, Failure> {
        let mut request = request.build().map_err(|error| Error::invalid(error.without_url()))?;
        let first = request.url().clone();
        for hop in 0..=MAX_REDIRECTS {
            let (url, next) = (request.url().clone(), request.try_clone());
            let patience = self.settings.stall_timeout() + self.settings.connect_timeout();
            let response = timeout(patience, self.client.execute(request))
                .await
                .map_err(|_| Failure::stalled(&host_of(&url)))?
                .map_err(|error| Failure {
                    after_redirect: hop > 0,
                    ..self.failure(&url, error)
                })?;
            let location = (response.headers().get(LOCATION))
                .filter(|_| response.status().is_redirection())
                .and_then(|location| url.join(location.to_str().ok()?).ok());
            let (Some(location), Some(next)) = (location, next) else { return Ok(response) };
            check_hop(&url, &location, &self.settings)?;
            request = next;
            if location.origin() != first.origin() {
                request.headers_mut().remove(AUTHORIZATION);
                *request.body_mut() = None;
            }
            *request.url_mut() = location;
        }
        let host = host_of(&first);
        let why = format!("{host} redirects more than {MAX_REDIRECTS} times: check its set-up");
        Err(Error::invalid(why).into())
    }

    pub(super) async fn chunk(
        &self,
        response: &mut Response,
    ) -> Result<Option<impl AsRef<[u8]> + use<>>, Failure> {
        match timeout(self.settings.stall_timeout(), response.chunk()).await {
            Ok(chunk) => chunk.map_err(|error| self.failure(response.url(), error)),
            Err(_) => Err(Failure::stalled(&host_of(response.url()))),
        }
    }

    /// Reads a body that is held in memory. The whole has a deadline, so a trickle ends too.
    pub(super) async fn read_small(&self, mut response: Response) -> Result<Vec<u8>, Failure> {
        let host = host_of(response.url());
        let read = async {
            let mut bytes = Vec::new();
            while let Some(chunk) = self.chunk(&mut response).await? {
                bytes.extend_from_slice(chunk.as_ref());
                if bytes.len() as u64 > self.settings.max_manifest_size.units() {
                    let error = Error::from(too_large("maxManifestSize"));
                    return Err(error.context(format_args!("the answer of {host}")).into());
                }
            }
            Ok(bytes)
        };
        let bytes = timeout(self.settings.stall_timeout() * 4, read).await;
        bytes.unwrap_or_else(|_| Err(Failure::stalled(&host)))
    }

    fn failure(&self, url: &Url, error: reqwest::Error) -> Failure {
        Failure::transport(&host_of(url), self.has_proxy && !is_loopback(url), error)
    }
}

fn proxies(settings: &Settings) -> Result<Vec<Proxy>> {
    let variable = |name: &str| {
        let spellings = [name.to_owned(), name.to_lowercase()];
        spellings.iter().filter_map(|name| std::env::var(name).ok()).find(|it| !it.is_empty())
    };
    let direct = settings.no_proxy.clone().or_else(|| variable("NO_PROXY")).unwrap_or_default();
    if direct.split(',').any(|host| host.trim() == "*") {
        return Ok(Vec::new());
    }
    let direct = NoProxy::from_string(&format!("localhost,127.0.0.0/8,::1,{direct}"));
    let mut proxies = Vec::new();
    for name in ["HTTPS_PROXY", "HTTP_PROXY"] {
        let address = settings.proxy.clone().or_else(|| variable(name).or(variable("ALL_PROXY")));
        let Some(address) = address.filter(|address| !address.is_empty()) else { continue };
        let address = if address.contains("://") { address } else { format!("http://{address}") };
        let url = Url::parse(&address).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let make = if name == "HTTPS_PROXY" { Proxy::https::<Url> } else { Proxy::http::<Url> };
        // The address is not shown, since it may hold a password.
        let proxy = url.and_then(|url| make(url).ok()).ok_or_else(|| {
            Error::invalid("the proxy is not usable: write it as http://[USER:PASSWORD@]HOST:PORT")
        })?;
        proxies.push(proxy.no_proxy(direct.clone()));
    }
    Ok(proxies)
}
