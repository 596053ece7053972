//! Takes secrets out of a response's headers and body.

use std::{io::Write, sync::Arc};

use bytes::Bytes;
use cubelet_sandbox_core::{Error, Result};
use flate2::write::{MultiGzDecoder, ZlibDecoder};
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    HeaderMap, Response,
    body::{Body as _, Frame, Incoming},
    ext::ReasonPhrase,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, HeaderValue, TRANSFER_ENCODING},
};

use crate::redact::{Redactor, Secrets};

/// Deflate expands at most a thousandfold, so this bounds the memory of one step.
const MAX_COMPRESSED_STEP: usize = 256;

pub(crate) type Body = UnsyncBoxBody<Bytes, Error>;

enum Decoder {
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Deflate(Box<ZlibDecoder<Vec<u8>>>),
}

impl Decoder {
    /// The request has asked for no compression, but some servers compress anyway.
    fn of(headers: &HeaderMap) -> Result<Option<Self>> {
        let values = [CONTENT_ENCODING, TRANSFER_ENCODING].map(|name| headers.get_all(name));
        let values =
            values.iter().flatten().map(|it| String::from_utf8_lossy(it.as_bytes()).to_lowercase());
        let values = Vec::from_iter(values).join(",");
        let codings =
            values.split(',').map(str::trim).filter(|it| !["", "identity", "chunked"].contains(it));
        match Vec::from_iter(codings)[..] {
            [] => Ok(None),
            ["gzip" | "x-gzip"] => Ok(Some(Self::Gzip(MultiGzDecoder::new(Vec::new()).into()))),
            ["deflate"] => Ok(Some(Self::Deflate(ZlibDecoder::new(Vec::new()).into()))),
            _ => Err(Error::precondition(
                "the answer is in an encoding that cannot be searched for secrets",
            )),
        }
    }

    fn decode(&mut self, data: &[u8]) -> Result<Vec<u8>> {
        let feed = |decoder: &mut dyn Write| decoder.write_all(data).and_then(|()| decoder.flush());
        Ok(std::mem::take(match self {
            Self::Gzip(decoder) => feed(decoder).map(|()| decoder.get_mut())?,
            Self::Deflate(decoder) => feed(decoder).map(|()| decoder.get_mut())?,
        }))
    }
}

fn redact_headers(headers: &mut HeaderMap, secrets: &Secrets) {
    for value in headers.values_mut() {
        if let Some(masked) = secrets.redact(value.as_bytes()) {
            *value = HeaderValue::from_bytes(&masked).expect("a star is as valid as any byte");
        }
    }
}

struct Reader {
    body: Incoming,
    decoder: Option<Decoder>,
    /// Compressed data that has yet to be decoded.
    unread: Bytes,
    redactor: Redactor,
    secrets: Arc<Secrets>,
    trailers: Option<HeaderMap>,
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Frame<Bytes>>> {
        loop {
            let ready = match &mut self.decoder {
                Some(decoder) if !self.unread.is_empty() => {
                    let step = self.unread.split_to(self.unread.len().min(MAX_COMPRESSED_STEP));
                    self.redactor.push(&decoder.decode(&step)?)
                }
                None if !self.unread.is_empty() => {
                    self.redactor.push(&std::mem::take(&mut self.unread))
                }
                _ => match self
                    .body
                    .frame()
                    .await
                    .transpose()
                    .map_err(Error::internal)?
                    .map(Frame::into_data)
                {
                    Some(Ok(data)) => {
                        self.unread = data;
                        continue;
                    }
                    end => {
                        self.trailers = self
                            .trailers
                            .take()
                            .or(end.and_then(|it| it.err()?.into_trailers().ok()));
                        let rest = self.redactor.finish();
                        if rest.is_empty() {
                            self.trailers
                                .iter_mut()
                                .for_each(|it| redact_headers(it, &self.secrets));
                            return Ok(self.trailers.take().map(Frame::trailers));
                        }
                        rest
                    }
                },
            };
            if !ready.is_empty() {
                return Ok(Some(Frame::data(ready.into())));
            }
        }
    }
}

pub(crate) fn redact(
    mut response: Response<Incoming>,
    secrets: &Arc<Secrets>,
) -> Result<Response<Body>> {
    if !secrets.is_empty() {
        response.extensions_mut().remove::<ReasonPhrase>();
        redact_headers(response.headers_mut(), secrets);
    }
    if secrets.is_empty() || response.body().is_end_stream() {
        return Ok(response.map(|body| body.map_err(Error::internal).boxed_unsync()));
    }
    let decoder = Decoder::of(response.headers())?;
    if decoder.is_some() {
        for name in [CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING] {
            response.headers_mut().remove(name);
        }
    }
    Ok(response.map(|body| {
        let (redactor, secrets) = (Redactor::new(secrets.clone()), secrets.clone());
        let reader =
            Reader { body, decoder, unread: Bytes::new(), redactor, secrets, trailers: None };
        let frames = stream::try_unfold(reader, async |mut reader| {
            Ok(reader.next().await?.map(|it| (it, reader)))
        });
        StreamBody::new(frames).boxed_unsync()
    }))
}
