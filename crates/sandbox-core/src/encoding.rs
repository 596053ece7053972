//! Text as editors and shells save it.

/// A file that is not text.
#[derive(Debug)]
pub struct NotText {
    /// Where that first shows, if it is known.
    pub line: Option<usize>,
}

impl NotText {
    /// What to tell the user.
    pub const CAUSE: &str = "it is not UTF-8 or UTF-16 text; save it as UTF-8";
}

/// Decodes a file, and makes every line end in a line feed alone.
pub fn decode(content: &[u8]) -> Result<String, NotText> {
    let text = match content {
        // With no mark, the zero half of the first character tells the order.
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(content, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(content, u16::from_be_bytes)?,
        _ => String::from_utf8(content.to_vec())
            .map_err(|error| not_text(&content[..error.utf8_error().valid_up_to()]))?,
    };
    // Files that were joined have a mark at the start of each.
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let text = text.replace("\n\u{feff}", "\n");
    // A parser would take a NUL for the end, and drop what follows.
    match text.find('\0') {
        Some(at) => Err(not_text(&text.as_bytes()[..at])),
        None => Ok(text),
    }
}

fn not_text(before: &[u8]) -> NotText {
    NotText { line: Some(before.iter().filter(|byte| **byte == b'\n').count() + 1) }
}

fn utf16(content: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, NotText> {
    let (pairs, odd) = content.as_chunks();
    let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
    text.ok().filter(|_| odd.is_empty()).ok_or(NotText { line: None })
}
