//! Writes and verifies the sequence of parts. No length is stated ahead, so it can be streamed.

use std::io::{self, Read, Write};

use cubelet_sandbox_core::{Error, Result};
use ring::digest::{Context, SHA256};

use crate::{PublicKey, SigningKey, damaged};

const MAGIC: &[u8; 16] = b"cubelet artifact";
const FORMAT: u32 = 1;
const END_OF_PART: u32 = 0;
const END_OF_PARTS: u32 = u32::MAX;
const MAX_FRAME_BYTES: u32 = 1 << 20;
pub(crate) const MAX_PARTS: usize = 1 << 16;

/// Turns parts into the bytes of an artifact. Each method returns the next bytes.
pub struct Encoder(Context);

impl Encoder {
    /// Begins an artifact, and its first part.
    pub fn start() -> (Self, Vec<u8>) {
        let mut encoder = Self(Context::new(&SHA256));
        let header = encoder.hashed([&MAGIC[..], &FORMAT.to_be_bytes()].concat());
        (encoder, header)
    }

    /// Continues the current part.
    pub fn data(&mut self, data: &[u8]) -> Vec<u8> {
        let mut frames = Vec::with_capacity(data.len() + 4);
        for frame in data.chunks(MAX_FRAME_BYTES as usize) {
            frames.extend((frame.len() as u32).to_be_bytes());
            frames.extend_from_slice(frame);
        }
        self.hashed(frames)
    }

    /// Ends the current part.
    pub fn end_part(&mut self) -> Vec<u8> {
        self.hashed(END_OF_PART.to_be_bytes().into())
    }

    /// Signs all that came before. The last part has to be ended.
    pub fn finish(mut self, key: &SigningKey) -> Vec<u8> {
        let mut trailer = self.hashed([&END_OF_PARTS.to_be_bytes()[..], &key.public().0].concat());
        trailer.extend(key.sign(self.0.finish().as_ref()).as_ref());
        trailer
    }

    fn hashed(&mut self, bytes: Vec<u8>) -> Vec<u8> {
        self.0.update(&bytes);
        bytes
    }
}

/// The place of a part in an artifact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    /// Where a [`PartReader`] starts.
    pub offset: u64,
    /// The length of the part's content.
    pub bytes: u64,
}

/// An artifact that is whole.
#[derive(Debug)]
pub struct Verified {
    /// The key that signed it. Anybody can make one.
    pub signer: PublicKey,
    /// Its parts, in order.
    pub parts: Vec<Part>,
}

/// Reads an artifact to its end, and checks its signature. Nothing in its parts is parsed.
pub fn verify(artifact: impl Read) -> Result<Verified> {
    let mut stream = Hashing { stream: artifact, hash: Context::new(&SHA256), offset: 0 };
    let parts = read_parts(&mut stream)?;
    let signer = PublicKey(read(&mut stream)?);
    let signature: [u8; 64] = read(&mut stream.stream)?;
    if !signer.has_signed(stream.hash.finish().as_ref(), &signature) {
        return Err(damaged("its content does not match its signature"));
    }
    match io::copy(&mut stream.stream.take(1), &mut io::sink())? {
        0 => Ok(Verified { signer, parts }),
        _ => Err(damaged("something follows its signature")),
    }
}

fn read_parts(stream: &mut Hashing<impl Read>) -> Result<Vec<Part>> {
    let mut magic = Vec::new();
    stream.take(MAGIC.len() as u64).read_to_end(&mut magic)?;
    if magic.is_empty() {
        return Err(Error::invalid("it is empty"));
    } else if !MAGIC.starts_with(&magic) {
        return Err(Error::invalid(
            "it is not from 'cubelet export --artifact'; decompress it first or, if it is an image, use \
             'cubelet image import'",
        ));
    }
    let format = u32::from_be_bytes(read(stream)?);
    if format != FORMAT {
        return Err(Error::precondition(format_args!(
            "it has format {format}, and this version reads {FORMAT}: upgrade Cubelet"
        )));
    }
    let (mut parts, mut part) = (Vec::new(), Part { offset: stream.offset, bytes: 0 });
    loop {
        match u32::from_be_bytes(read(stream)?) {
            END_OF_PARTS if part.bytes == 0 => return Ok(parts),
            END_OF_PART if parts.len() == MAX_PARTS => {
                return Err(Error::invalid(format_args!("it has over {MAX_PARTS} parts")));
            }
            END_OF_PART => {
                parts.push(std::mem::replace(&mut part, Part { offset: stream.offset, bytes: 0 }));
            }
            length @ ..=MAX_FRAME_BYTES => {
                part.bytes += io::copy(&mut stream.take(length.into()), &mut io::sink())?;
            }
            _ => return Err(damaged(format_args!("byte {} starts no frame", stream.offset - 4))),
        }
    }
}

fn read<const N: usize>(stream: &mut impl Read) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::invalid("it is cut short"),
        _ => error.into(),
    })
}

struct Hashing<R> {
    stream: R,
    hash: Context,
    offset: u64,
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.read(buffer)?;
        self.hash.update(&buffer[..count]);
        self.offset += count as u64;
        Ok(count)
    }
}

/// Reads the content of one part of a [`Verified`] artifact.
pub struct PartReader<R> {
    frame: io::Take<R>,
    has_ended: bool,
}

impl<R: Read> PartReader<R> {
    /// `artifact` is at the part's offset.
    pub fn new(artifact: R) -> Self {
        Self { frame: artifact.take(0), has_ended: false }
    }

    /// Writes the rest of the part, in blocks as large as its frames.
    pub fn copy_to(&mut self, sink: impl Write) -> io::Result<()> {
        let mut sink = io::BufWriter::with_capacity(MAX_FRAME_BYTES as usize, sink);
        io::copy(self, &mut sink).and_then(|_| sink.flush())
    }
}

impl<R: Read> Read for PartReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.frame.limit() == 0 && !self.has_ended {
            let mut length = [0; 4];
            self.frame.get_mut().read_exact(&mut length)?;
            self.frame.set_limit(u32::from_be_bytes(length).into());
            self.has_ended = self.frame.limit() == u64::from(END_OF_PART);
        }
        self.frame.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key() -> SigningKey {
        SigningKey::from_pkcs8(&SigningKey::generate().unwrap()).unwrap()
    }

    fn encode(parts: &[&[u8]], key: &SigningKey) -> Vec<u8> {
        let (mut encoder, mut bytes) = Encoder::start();
        for part in parts {
            let (first, second) = part.split_at(part.len() / 3);
            bytes.extend([encoder.data(first), encoder.data(second), encoder.end_part()].concat());
        }
        [bytes, encoder.finish(key)].concat()
    }

    fn content(artifact: &[u8], part: Part) -> Vec<u8> {
        let mut content = Vec::new();
        PartReader::new(&artifact[part.offset as usize..]).copy_to(&mut content).unwrap();
        assert_eq!(content.len() as u64, part.bytes);
        content
    }

    #[test]
    fn parts_of_any_size_read_back_with_their_signer() {
        let (key, parts) = (key(), [&b"first"[..], b"", &vec![7; 3 << 20]]);
        let artifact = encode(&parts, &key);
        let verified = verify(&artifact[..]).unwrap();
        assert_eq!(verified.signer, key.public().to_string().parse().unwrap());
        assert!(verified.parts.iter().map(|part| content(&artifact, *part)).eq(parts));
    }

    #[test]
    fn every_cut_and_every_changed_byte_is_refused_with_its_cause() {
        let artifact = encode(&[b"first", b"second"], &key());
        let refusal = |bytes: &[u8]| verify(bytes).unwrap_err().to_string();
        for at in 1..artifact.len() {
            assert_eq!(refusal(&artifact[..at]), "it is cut short");
            let mut changed = artifact.clone();
            changed[at] ^= 2;
            let causes: &[_] = match at {
                ..16 => &["not from 'cubelet export --artifact'"],
                16..20 => &["upgrade Cubelet"],
                _ => &["damaged", "cut short"],
            };
            assert!(causes.iter().any(|cause| refusal(&changed).contains(cause)), "{at}");
        }
        assert!(refusal(&[&artifact[..], b"x"].concat()).contains("follows its signature"));
    }

    #[test]
    fn a_signature_does_not_pass_for_that_of_another_key() {
        let mut artifact = encode(&[b"part"], &key());
        let at = artifact.len() - 96;
        artifact[at..][..32].copy_from_slice(&key().public().0);
        assert!(verify(&artifact[..]).unwrap_err().message().contains("does not match"));
    }

    #[test]
    fn fuzzed_artifacts_have_parts_that_read_back_and_pass_only_unchanged() {
        let seed = encode(&[b"{}", b"", b"some files, and some more"], &key());
        cubelet_fuzz::fuzz(&[&seed], |input| {
            assert_eq!(verify(input).is_ok(), input == seed);
            let mut stream = Hashing { stream: input, hash: Context::new(&SHA256), offset: 0 };
            let Ok(parts) = read_parts(&mut stream) else { return false };
            for part in parts {
                let mut reader = PartReader::new(&input[part.offset as usize..]);
                assert_eq!(io::copy(&mut reader, &mut io::sink()).unwrap(), part.bytes);
            }
            true
        });
    }
}
