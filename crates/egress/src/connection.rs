//! One connection of a sandbox: it is judged, and then relayed, checked request by request, or
//! decrypted.

use std::{
    io::Cursor,
    net::{Ipv4Addr, SocketAddrV4},
    sync::Arc,
    time::Duration,
};

use cubelet_sandbox_core::{
    Error, ErrorKind, Result,
    adapter::{Observation, ObservationKind, Route, Ruling, Server},
    spec::SocksProxy,
};
use tokio::{
    io::{self, AsyncReadExt},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use crate::{
    Caller, Proxy, Stream,
    dial::{self, Close, Dialer},
    encrypted_hello,
    greeting::{self, Greeting},
    http::{self, Site},
    relay::relay,
    tls,
};

const HTTP_PORT: u16 = 80;
const HTTPS_PORT: u16 = 443;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Connection {
    proxy: Arc<Proxy>,
    destination: SocketAddrV4,
    route: Arc<dyn Route>,
    caller: Arc<dyn Caller>,
    socks: Option<SocksProxy>,
}

async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Error::new(ErrorKind::DeadlineExceeded, "the TLS handshake took too long");
    timeout(HANDSHAKE_TIMEOUT, work).await.map_err(late)?
}

impl Connection {
    pub(crate) fn new(
        proxy: Arc<Proxy>,
        destination: SocketAddrV4,
        route: Arc<dyn Route>,
        caller: Arc<dyn Caller>,
    ) -> Self {
        let socks = caller.sandbox().spec.network.socks_proxy.clone();
        Self { proxy, destination, route, caller, socks }
    }

    pub(crate) async fn serve(self, mut stream: impl Stream) {
        let (dialled, port) = (*self.destination.ip(), self.destination.port());
        let is_web = [HTTP_PORT, HTTPS_PORT].contains(&port);
        let read = if is_web {
            greeting::read(&mut stream).await
        } else {
            Some((Greeting::Nameless, Vec::new()))
        };
        let Some((greeting, first_bytes)) = read else { return };
        let sandbox = self.caller.sandbox();
        let rewrites = |name: &str| {
            let network = &sandbox.spec.network;
            port == HTTPS_PORT
                && (network.header_rule(name).is_some()
                    || network.secrets_for(name).next().is_some())
        };
        let server = match &greeting {
            Greeting::Tls { name, .. } | Greeting::Http { name, .. } if self.socks.is_some() => {
                Server::Resolved(name, dialled)
            }
            Greeting::Tls { name, .. } if rewrites(name) => Server::Name(name),
            Greeting::Tls { name, .. } | Greeting::Http { name, .. } => {
                Server::Dialled(name, dialled)
            }
            Greeting::Nameless if is_web => Server::Address(dialled),
            Greeting::Ssh | Greeting::Nameless => Server::LookedUp(dialled),
        };
        let ruling = self.judge(server).await;
        let Some(address) = ruling.addresses.first().copied() else { return };
        let (reader, writer) = io::split(stream);
        let stream = io::join(Cursor::new(first_bytes).chain(reader), writer);
        let dialer = |name| Dialer {
            route: &*self.route,
            caller: &*self.caller,
            proxy: &self.proxy,
            socks: self.socks.as_ref(),
            name,
            addresses: &ruling.addresses,
            port,
        };
        let work = async {
            match &greeting {
                Greeting::Tls { name, offers_http2, may_hide_name } => {
                    let dialer = dialer(
                        Some(name.as_str()).filter(|name| ruling.is_by_name || rewrites(name)),
                    );
                    let may_cheat = *may_hide_name && ruling.names_matter;
                    match rewrites(name)
                        || (may_cheat && self.reads_encrypted_hello(&dialer, name, address).await)
                    {
                        true => self.decrypt(stream, &dialer, name, *offers_http2).await,
                        false => self.pass(stream, &dialer, is_web).await,
                    }
                }
                Greeting::Http { name, is_for_proxy } if ruling.is_by_name || !is_for_proxy => {
                    let server = dialer(Some(name.as_str()).filter(|_| ruling.is_by_name))
                        .dial(Close::Reset)
                        .await?;
                    http::serve(stream, Ok(server), false, self.site(name, false)).await;
                    Ok(())
                }
                _ => self.pass(stream, &dialer(None), is_web).await,
            }
        };
        tokio::select! {
            // The client sees the connection end, as it would without the proxy.
            _ = work => {}
            () = self.until_denied(server, address) => {}
        }
    }

    async fn judge(&self, server: Server<'_>) -> Ruling {
        let ruling = self.route.judge(server, self.destination.port()).await;
        let (host, is_allowed) = (dial::host_of(server), !ruling.addresses.is_empty());
        let (kind, port) = (ObservationKind::Connection, Some(self.destination.port()));
        self.caller.observe(Observation::new(kind, host, port, is_allowed, &ruling.rule));
        ruling
    }

    async fn until_denied(&self, server: Server<'_>, address: Ipv4Addr) {
        let server = match server {
            Server::Name(name) | Server::Dialled(name, _) => Server::Resolved(name, address),
            other => other,
        };
        loop {
            self.route.changed().await;
            if self.route.judge(server, self.destination.port()).await.addresses.is_empty() {
                return;
            }
        }
    }

    fn site(&self, name: &str, is_decrypted: bool) -> Site {
        Site {
            name: name.to_owned(),
            port: self.destination.port(),
            is_decrypted: is_decrypted && self.destination.port() == HTTPS_PORT,
            has_large_buffers: self.route.has_large_buffers(),
            proxy: self.proxy.clone(),
            caller: self.caller.clone(),
        }
    }

    async fn pass(&self, client: impl Stream, dialer: &Dialer<'_>, is_web: bool) -> Result<()> {
        let close = if is_web { Close::ResetIfFirst } else { Close::Usual };
        Ok(relay(client, dialer.dial(close).await?, None, self.route.has_large_buffers()).await?)
    }

    async fn reads_encrypted_hello(
        &self,
        dialer: &Dialer<'_>,
        name: &str,
        address: Ipv4Addr,
    ) -> bool {
        // A tenant's SOCKS5 server can lead anywhere, so its answers count for nobody else.
        let shared = self.socks.is_none().then_some(&self.proxy.probes);
        if let Some(known) = shared.and_then(|probes| probes.get(name, address)) {
            return known;
        }
        let probe = in_time(async {
            let config = encrypted_hello::probe_config(name, self.proxy.roots().await?.to_vec())?;
            Ok(encrypted_hello::may_be_read(config, name, dialer.dial(Close::Reset).await?).await)
        });
        let reads = probe
            .await
            .ok()
            .inspect(|reads| shared.iter().for_each(|it| it.insert(name, address, *reads)));
        reads.unwrap_or(true)
    }

    /// The server is asked first, so that the client gets the version of HTTP that it speaks.
    async fn decrypt(
        &self,
        client: impl Stream,
        dialer: &Dialer<'_>,
        name: &str,
        offers_http2: bool,
    ) -> Result<()> {
        let server = in_time(async {
            let mut config = Arc::unwrap_or_clone(self.proxy.tls().await?);
            let protocols = offers_http2.then_some(tls::HTTP2).into_iter().chain([tls::HTTP1]);
            config.alpn_protocols = protocols.map(Vec::from).collect();
            tls::connect(config.into(), name, dialer.dial(Close::Reset).await?).await
        });
        let server = server.await;
        let is_http2 =
            server.as_ref().is_ok_and(|it| it.get_ref().1.alpn_protocol() == Some(tls::HTTP2));
        let acceptor = TlsAcceptor::from(self.proxy.authority().await?.server(name, is_http2)?);
        let client = in_time(async { Ok(acceptor.accept(client).await?) }).await?;
        http::serve(client, server, is_http2, self.site(name, true)).await;
        Ok(())
    }
}
