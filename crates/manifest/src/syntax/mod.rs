//! From bytes to trees of values that know their lines.

mod node;
mod yaml;

use std::borrow::Cow;

use cubelet_sandbox_core::encoding::{self, NotText};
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
    let text = encoding::decode(content).map_err(|NotText { line }| {
        (None, line.into_iter().fold(Fault::new(NotText::CAUSE), Fault::on_line))
    })?;
    let mut reader = yaml::Reader::default();
    let mut rest = text.as_str();
    let mut lines_before = 0;
    while !rest.is_empty() {
        let (stream, after) = match json_length(rest) {
            Some(length) => (Cow::from(json_as_yaml(&rest[..length])), &rest[length..]),
            None => (Cow::from(rest), ""),
        };
        (reader.read(&stream, lines_before))
            .map_err(|fault| (Some(reader.documents.len() + 1), fault))?;
        lines_before += stream.matches('\n').count();
        rest = after;
    }
    Ok(reader.documents)
}

/// Escapes the characters that a string can hold in JSON, but not in YAML.
fn json_as_yaml(json: &str) -> String {
    let mut yaml = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            '\u{7f}'..='\u{9f}' | '\u{fffe}' | '\u{ffff}' => {
                yaml += &format!("\\u{:04x}", u32::from(character));
            }
            _ => yaml.push(character),
        }
    }
    yaml
}

/// Where a leading JSON object ends. JSON is YAML, but for objects that follow without `---`.
fn json_length(text: &str) -> Option<usize> {
    if !text.trim_start().starts_with('{') {
        return None;
    }
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    values.next()?.ok().map(|_| values.byte_offset())
}
