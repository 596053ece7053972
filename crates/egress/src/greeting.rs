//! Reads the first bytes of a connection, to learn which host it is for.

use std::time::Duration;

use tokio::{
    io::{AsyncRead, AsyncReadExt},
    time::{Instant, timeout_at},
};
use tokio_rustls::rustls::server::Acceptor;

use crate::tls::HTTP2;

/// After this long, a connection counts as one in which the server speaks first.
const TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const MAX_HEAD_BYTES: usize = 64 << 10;
/// Each read is followed by a parse of all so far.
const MAX_READS: usize = 256;
const MAX_HEADERS: usize = 128;
const HANDSHAKE_RECORD: u8 = 22;
const RECORD_HEADER: usize = 5;
/// The TLS extensions `encrypted_client_hello`, and the one before it that held only the name.
const HIDING_EXTENSIONS: [[u8; 2]; 2] = [[0xfe, 0x0d], [0xff, 0xce]];

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Greeting {
    Tls {
        name: String,
        offers_http2: bool,
        /// The hello may hold another, encrypted, for another name.
        may_hide_name: bool,
    },
    Http {
        name: String,
        /// The request is one for a forward proxy.
        is_for_proxy: bool,
    },
    Ssh,
    /// Another protocol, or one of those with no name.
    Nameless,
}

/// Returns the greeting, and the bytes that were read. `None` if the client has sent none, and left.
pub(crate) async fn read(stream: &mut (impl AsyncRead + Unpin)) -> Option<(Greeting, Vec<u8>)> {
    let (deadline, mut bytes) = (Instant::now() + TIMEOUT, Vec::with_capacity(2048));
    for _ in 0..MAX_READS {
        match timeout_at(deadline, stream.read_buf(&mut bytes)).await {
            Ok(Ok(1..)) if bytes.len() <= MAX_HEAD_BYTES => {}
            Ok(_) if bytes.is_empty() => return None,
            _ => break,
        }
        if let Some(greeting) = parse(&bytes) {
            return Some((greeting, bytes));
        }
    }
    Some((Greeting::Nameless, bytes))
}

/// `None` if more bytes are needed.
fn parse(bytes: &[u8]) -> Option<Greeting> {
    match bytes {
        [HANDSHAKE_RECORD, ..] => parse_tls(bytes),
        [b'S', b'S', b'H', b'-', b'0'..=b'9', b'.', ..] => Some(Greeting::Ssh),
        _ => parse_http(bytes),
    }
}

/// A host as rules spell it: in lower case, with no port and no final dot.
pub(crate) fn host_name(authority: &[u8]) -> Option<String> {
    let text = str::from_utf8(authority).ok()?;
    let (host, port) = text.split_once(':').unwrap_or((text, ""));
    let host = host.strip_suffix('.').unwrap_or(host);
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    let is_valid = (1..=253).contains(&host.len()) && host.bytes().all(is_plain);
    (is_valid && port.bytes().all(|byte| byte.is_ascii_digit())).then(|| host.to_ascii_lowercase())
}

fn parse_http(bytes: &[u8]) -> Option<Greeting> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(bytes) {
        Ok(httparse::Status::Partial) => return None,
        Ok(httparse::Status::Complete(_)) => {}
        Err(_) => return Some(Greeting::Nameless),
    }
    let host = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case("host"));
    let is_for_proxy = request.path.is_some_and(|path| !path.starts_with(['/', '*']));
    let name = host.and_then(|host| host_name(host.value));
    Some(name.map_or(Greeting::Nameless, |name| Greeting::Http { name, is_for_proxy }))
}

fn parse_tls(bytes: &[u8]) -> Option<Greeting> {
    let (mut acceptor, mut rest) = (Acceptor::default(), bytes);
    let accepted = loop {
        match acceptor.read_tls(&mut rest).map(|count| (count, acceptor.accept())) {
            Ok((_, Ok(Some(accepted)))) => break accepted,
            Ok((0, Ok(None))) => return None,
            Ok((_, Ok(None))) => {}
            _ => return Some(Greeting::Nameless),
        }
    };
    let hello = accepted.client_hello();
    let name = hello.server_name().and_then(|name| host_name(name.as_bytes()));
    let offers_http2 = hello.alpn().is_some_and(|mut all| all.any(|it| it == HTTP2));
    let may_hide_name = has_hiding_extension(bytes).unwrap_or(true);
    Some(name.map_or(Greeting::Nameless, |name| Greeting::Tls {
        name,
        offers_http2,
        may_hide_name,
    }))
}

/// Takes a field that starts with its length, in this many bytes.
fn take_field<'a>(bytes: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length =
        bytes.split_off(..width)?.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte));
    bytes.split_off(..length)
}

/// rustls does not tell which extensions a hello has.
fn has_hiding_extension(mut records: &[u8]) -> Option<bool> {
    const VERSION_AND_RANDOM: usize = 2 + 32;
    let mut handshake = Vec::new();
    while let Some(payload) =
        records.split_off(..RECORD_HEADER - 2).and_then(|_| take_field(&mut records, 2))
    {
        handshake.extend(payload);
    }
    let mut hello = take_field(&mut handshake.get(1..)?, 3)?.get(VERSION_AND_RANDOM..)?;
    // The session, the cipher suites and the compression methods.
    for width in [1, 2, 1] {
        take_field(&mut hello, width)?;
    }
    let mut extensions = take_field(&mut hello, 2)?;
    while let Some(kind) = extensions.split_off(..2) {
        if HIDING_EXTENSIONS.iter().any(|hiding| hiding == kind) {
            return Some(true);
        }
        take_field(&mut extensions, 2)?;
    }
    Some(false)
}

#[cfg(test)]
mod tests {
    use tokio_rustls::rustls::{ClientConfig, ClientConnection};

    use super::*;
    use crate::{encrypted_hello, tls};

    fn hello(mut config: ClientConfig) -> Vec<u8> {
        let mut bytes = Vec::new();
        config.max_fragment_size = Some(64);
        let mut client =
            ClientConnection::new(config.into(), "Site.test".try_into().unwrap()).unwrap();
        client.write_tls(&mut bytes).unwrap();
        bytes
    }

    fn hellos() -> [Vec<u8>; 2] {
        [tls::client(Vec::new()), encrypted_hello::probe_config("site.test", Vec::new())]
            .map(|it| hello(it.unwrap()))
    }

    #[test]
    fn a_hello_in_many_records_shows_its_name_and_whether_it_hides_another() {
        for (bytes, may_hide_name) in hellos().iter().zip([false, true]) {
            assert!((1..bytes.len()).all(|length| parse(&bytes[..length]).is_none()));
            let name = "site.test".to_owned();
            assert_eq!(
                parse(bytes),
                Some(Greeting::Tls { name, offers_http2: false, may_hide_name })
            );
        }
    }

    #[test]
    fn a_host_has_one_spelling_and_nothing_else_passes_for_one() {
        assert_eq!(host_name(b"Site.Test.:80").as_deref(), Some("site.test"));
        for odd in ["", "site.test:80@other.test", "a b", "site.test/", "[::1]", "a\nb"] {
            assert_eq!(host_name(odd.as_bytes()), None, "{odd}");
        }
    }

    #[test]
    fn fuzzed_greetings() {
        let seeds =
            [&hellos()[..], &[b"GET / HTTP/1.1\r\nHost: site.test:80\r\n\r\n".to_vec()]].concat();
        cubelet_fuzz::fuzz(&seeds, |bytes| match parse(bytes) {
            Some(Greeting::Tls { name, .. } | Greeting::Http { name, .. }) => {
                assert!(
                    name.bytes().all(|byte| byte.is_ascii_graphic() && !byte.is_ascii_uppercase())
                );
                true
            }
            _ => false,
        });
    }
}
