//! Takes secrets out of what a server sends. Each byte becomes a `*`, so no length changes.

use std::{collections::BTreeSet, sync::Arc};

use base64::prelude::*;
use memchr::memmem;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

/// Data that ends in fewer bytes of a secret is not held back. An answer that ends by chance in
/// `sk-` would else wait for the next.
const MIN_HELD: usize = 4;
const URL_RESERVED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The byte strings to hide.
#[derive(Clone, Debug, Default)]
pub(crate) struct Secrets(BTreeSet<Vec<u8>>);

impl Secrets {
    /// Adds a value, as it is and as servers commonly write it back.
    pub(crate) fn add(&mut self, value: &[u8]) {
        let json = serde_json::Value::from(String::from_utf8_lossy(value)).to_string();
        let json = &json[1..json.len() - 1];
        let url = percent_encode(value, URL_RESERVED).to_string();
        let forms =
            [json.to_owned(), json.replace('/', "\\/"), url, BASE64_STANDARD_NO_PAD.encode(value)];
        self.0.extend(
            forms.map(Vec::from).into_iter().chain([value.into()]).filter(|it| !it.is_empty()),
        );
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Blanks in `masked` what is a secret in `plain`.
    fn mask(&self, plain: &[u8], masked: &mut [u8]) {
        for secret in &self.0 {
            let (finder, mut from) = (memmem::Finder::new(secret), 0);
            while let Some(start) = finder.find(&plain[from..]).map(|at| at + from) {
                masked[start..start + secret.len()].fill(b'*');
                from = start + secret.len();
            }
        }
    }

    /// `None` if `plain` holds no secret.
    pub(crate) fn redact(&self, plain: &[u8]) -> Option<Vec<u8>> {
        self.0.iter().any(|secret| memmem::find(plain, secret).is_some()).then(|| {
            let mut masked = plain.to_vec();
            self.mask(plain, &mut masked);
            masked
        })
    }

    /// The length of the longest end of `data` that a secret begins with.
    fn partial(&self, data: &[u8]) -> usize {
        let of = |secret: &Vec<u8>| {
            let end = &data[data.len().saturating_sub(secret.len() - 1)..];
            let start =
                memchr::memchr_iter(secret[0], end).find(|at| secret.starts_with(&end[*at..]));
            start.map_or(0, |start| end.len() - start)
        };
        self.0.iter().map(of).max().unwrap_or(0)
    }
}

/// Redacts a stream, whose chunks may split a secret.
pub(crate) struct Redactor {
    secrets: Arc<Secrets>,
    /// The end of the data so far that may begin a secret, as it came and as it is to be sent.
    plain: Vec<u8>,
    masked: Vec<u8>,
    /// How much of that has been sent.
    sent: usize,
}

impl Redactor {
    pub(crate) fn new(secrets: Arc<Secrets>) -> Self {
        Self { secrets, plain: Vec::new(), masked: Vec::new(), sent: 0 }
    }

    /// Returns what can be sent now.
    pub(crate) fn push(&mut self, chunk: &[u8]) -> Vec<u8> {
        self.plain.extend(chunk);
        self.masked.extend(chunk);
        self.secrets.mask(&self.plain, &mut self.masked);
        let (length, partial) = (self.plain.len(), self.secrets.partial(&self.plain));
        let (start, end) =
            (length - partial, if partial < MIN_HELD { length } else { length - partial });
        let end = end.max(self.sent);
        let output = self.masked[self.sent..end].to_vec();
        self.plain.drain(..start);
        self.masked.drain(..start);
        self.sent = end - start;
        output
    }

    pub(crate) fn finish(&mut self) -> Vec<u8> {
        self.plain.clear();
        std::mem::take(&mut self.masked).split_off(std::mem::take(&mut self.sent))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(cubelet_fuzz::seeded())]

        #[test]
        fn however_a_stream_is_cut_only_the_start_of_a_secret_can_show(
            secret in "x[abc]{5,9}",
            around in prop::collection::vec("[abx]{0,6}", 1..5),
            cuts in prop::collection::vec(1_usize..12, 1..20),
        ) {
            let (text, mut secrets) = (around.join(&secret), Secrets::default());
            secrets.add(secret.as_bytes());
            let (mut redactor, mut rest, mut output) = (Redactor::new(secrets.into()), text.as_bytes(), Vec::new());
            for cut in cuts.iter().cycle() {
                let Some(chunk) = rest.split_off(..rest.len().min(*cut)).filter(|it| !it.is_empty()) else { break };
                output.extend(redactor.push(chunk));
            }
            output.extend(redactor.finish());
            let (shown, hidden) = secret.split_at(MIN_HELD - 1);
            let [least, most] = [shown.to_owned() + &"*".repeat(hidden.len()), "*".repeat(secret.len())].map(|it| text.replace(&secret, &it));
            prop_assert_eq!(output.len(), text.len());
            prop_assert!(output.iter().zip(least.bytes().zip(most.bytes())).all(|(byte, (a, b))| [a, b].contains(byte)));
        }
    }

    #[test]
    fn a_secret_is_found_in_json_a_url_and_base64() {
        let mut secrets = Secrets::default();
        secrets.add(br#"a/"b c"#);
        let echoed = br#"a/\"b c a\/\"b c a%2F%22b%20c YS8iYiBj"#;
        assert_eq!(secrets.redact(echoed).unwrap(), b"******* ******** ************ ********");
    }
}
