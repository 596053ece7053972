//! From bytes to trees of values that know their lines.

mod encoding;
mod node;
mod yaml;

use serde::de::IgnoredAny;

pub(crate) use self::node::{Content, Entry, Node};
use crate::{MAX_BYTES, fault::Fault};

/// Reads the documents of a file, but for empty ones.
///
/// A fault of syntax comes with the number of its document.
pub(crate) fn documents(content: &[u8]) -> Result<Vec<Node>, (Option<usize>, Fault)> {
    if content.len() > MAX_BYTES {
        return Err((None, Fault::new("it exceeds 4 MiB; split it")));
    }
    let text = encoding::decode(content).map_err(|fault| (None, fault))?;
    let mut reader = yaml::Reader::default();
    let mut rest = text.as_str();
    let mut lines_before = 0;
    while !rest.is_empty() {
        let (stream, after) = rest.split_at(json_length(rest).unwrap_or(rest.len()));
        (reader.read(stream, lines_before))
            .map_err(|fault| (Some(reader.documents.len() + 1), fault))?;
        lines_before += stream.matches('\n').count();
        rest = after;
    }
    Ok(reader.documents)
}

/// Where a leading JSON object ends. JSON is YAML, but for objects that follow without `---`.
fn json_length(text: &str) -> Option<usize> {
    if !text.trim_start().starts_with('{') {
        return None;
    }
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    values.next()?.ok().map(|_| values.byte_offset())
}
