//! Names for content.

use std::{
    fmt,
    io::{self, Read},
    str::FromStr,
};

use cubelet_sandbox_core::{Error, Result};
use ring::digest::{Algorithm, Context, SHA256, SHA512};
use serde::{Deserialize, Serialize};

use crate::excerpt;

/// A well-formed `sha256:` or `sha512:` digest. It is safe in a path and in a URL.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Digest(String);

impl Digest {
    /// The SHA-256 of `bytes`.
    pub(crate) fn of(bytes: &[u8]) -> Self {
        let mut hasher = Hasher::sha256();
        hasher.update(bytes);
        hasher.finish()
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn algorithm(&self) -> &str {
        &self.0[..6]
    }

    pub(crate) fn hex(&self) -> &str {
        &self.0[7..]
    }

    /// Enough of it for a message.
    pub(crate) fn short(&self) -> &str {
        &self.hex()[..12]
    }

    /// A hasher of the same algorithm.
    pub(crate) fn hasher(&self) -> Hasher {
        let algorithm: &Algorithm = if self.algorithm() == "sha512" { &SHA512 } else { &SHA256 };
        Hasher(Context::new(algorithm))
    }

    pub(crate) fn verify(&self, bytes: &[u8]) -> Result<()> {
        let mut hasher = self.hasher();
        hasher.update(bytes);
        self.confirm(hasher)
    }

    /// Fails unless what went into `hasher` has this digest.
    pub(crate) fn confirm(&self, hasher: Hasher) -> Result<()> {
        let found = hasher.finish();
        if found == *self {
            return Ok(());
        }
        Err(Error::invalid(format_args!(
            "the content has digest {found} instead of {self}: it is damaged, so push or save the \
             image again"
        )))
    }
}

pub(crate) fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub(crate) fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once(':').map(|(algorithm, hex)| (algorithm, hex.len(), is_hex(hex))) {
            Some(("sha256", 64, true) | ("sha512", 128, true)) => Ok(Self(text.to_owned())),
            _ => Err(Error::invalid(format_args!(
                "{} is not a digest: write sha256: and 64 hex digits",
                excerpt(text)
            ))),
        }
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A digest in the making.
#[derive(Clone)]
pub(crate) struct Hasher(Context);

impl Hasher {
    pub(crate) fn sha256() -> Self {
        Self(Context::new(&SHA256))
    }

    pub(crate) fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub(crate) fn finish(self) -> Digest {
        let algorithm = if self.0.algorithm() == &SHA512 { "sha512" } else { "sha256" };
        Digest(format!("{algorithm}:{}", to_hex(self.0.finish().as_ref())))
    }

    /// Hashes all that is read from `reader`.
    pub(crate) fn tap(&mut self, reader: impl Read) -> impl Read {
        struct Tap<'a, R>(&'a mut Hasher, R);

        impl<R: Read> Read for Tap<'_, R> {
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                let count = self.1.read(buffer)?;
                self.0.update(&buffer[..count]);
                Ok(count)
            }
        }

        Tap(self, reader)
    }
}
