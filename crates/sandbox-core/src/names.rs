//! The forms that names and labels take. They are Kubernetes', and safe as parts of a path.

use std::{collections::BTreeMap, fmt::Display};

use crate::{Error, Metadata, Result, text::quoted};

const MAX_LABELS: usize = 64;
const MAX_ANNOTATION_BYTES: usize = 256 * 1024;

/// Refuses a field, unless `holds`.
pub(crate) fn require(holds: bool, field: impl Display, problem: impl Display) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(format_args!("{field}: {problem}"))) }
}

fn is_word(text: &str, max: usize, letter: fn(&u8) -> bool, inner: &[u8]) -> bool {
    let edge = |byte: &u8| letter(byte) || byte.is_ascii_digit();
    let bytes = text.as_bytes();
    bytes.len() <= max
        && bytes.first().is_some_and(edge)
        && bytes.last().is_some_and(edge)
        && bytes.iter().all(|byte| edge(byte) || inner.contains(byte))
}

pub(crate) fn dns_label(field: impl Display, name: &str) -> Result<()> {
    let rule = "use at most 63 of a-z, 0-9 and '-', with a letter or digit at each end";
    let valid = is_word(name, 63, u8::is_ascii_lowercase, b"-");
    require(valid, field, format_args!("{} is not a valid name: {rule}", quoted(name)))
}

/// Wider than Kubernetes' rule, to take the names that Docker's users are used to.
pub(crate) fn object_name(field: impl Display, name: &str) -> Result<()> {
    let rule =
        "use at most 128 letters, digits, '-', '_' and '.', with a letter or digit at each end";
    let valid = is_word(name, 128, u8::is_ascii_alphabetic, b"-_.");
    require(valid, field, format_args!("{} is not a valid name: {rule}", quoted(name)))
}

pub(crate) fn host_name(field: impl Display, name: &str, max: usize) -> Result<()> {
    let rule = format!("use at most {max} letters, digits, '-' and '.'");
    let valid = is_word(name, max, u8::is_ascii_alphabetic, b"-_.");
    require(valid, field, format_args!("{} is not a host name: {rule}", quoted(name)))
}

fn is_label_word(text: &str) -> bool {
    is_word(text, 63, u8::is_ascii_alphabetic, b"-_.")
}

fn label_key(field: impl Display, key: &str) -> Result<()> {
    let valid = match key.split_once('/') {
        Some((domain, name)) => {
            is_word(domain, 253, u8::is_ascii_lowercase, b"-.") && is_label_word(name)
        }
        None => is_label_word(key),
    };
    let rule = "use at most 63 letters, digits, '-', '_' and '.', after an optional domain and '/'";
    require(valid, field, format_args!("{} is not a valid key: {rule}", quoted(key)))
}

impl Metadata {
    /// Checks the name, namespace, labels and annotations. An error names the field.
    pub fn validate(&self) -> Result<()> {
        object_name("metadata.name", &self.name)?;
        dns_label("metadata.namespace", &self.namespace)?;
        check_labels("metadata", &self.labels, &self.annotations)
    }
}

/// Checks the labels and annotations that are fields of `parent`.
pub(crate) fn check_labels(
    parent: &str,
    labels: &BTreeMap<String, String>,
    annotations: &BTreeMap<String, String>,
) -> Result<()> {
    let field = format_args!("{parent}.labels");
    require(labels.len() <= MAX_LABELS, field, format_args!("there can be at most {MAX_LABELS}"))?;
    for (key, value) in labels {
        label_key(field, key)?;
        let rule =
            "use at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";
        require(
            value.is_empty() || is_label_word(value),
            format_args!("{field}.{key}"),
            format_args!("{} is not a valid value: {rule}", quoted(value)),
        )?;
    }
    let field = format_args!("{parent}.annotations");
    let bytes: usize = annotations.iter().map(|(key, value)| key.len() + value.len()).sum();
    require(bytes <= MAX_ANNOTATION_BYTES, field, "they exceed 256 KiB")?;
    annotations.keys().try_for_each(|key| label_key(field, key))
}
