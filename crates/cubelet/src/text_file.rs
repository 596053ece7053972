//! Text files, as editors on any system save them.

use std::{fs::File, io::Read, path::Path};

use cubelet_sandbox_core::{Context, Error, Result};

const MAX_BYTES: u64 = 1 << 20;

/// Reads up to 1 MiB of UTF-8, or of UTF-16 with a byte order mark. Lines end in `\n`.
pub(crate) fn read(path: &Path) -> Result<String> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > MAX_BYTES {
            return Err(Error::invalid("it is larger than 1 MiB"));
        }
        decode(&bytes)
    };
    read().context(|| format!("cannot read {}", path.display()))
}

fn decode(bytes: &[u8]) -> Result<String> {
    let not_text = |before: &[u8]| {
        let line = 1 + before.iter().filter(|byte| **byte == b'\n').count();
        Error::invalid(format_args!("line {line} is not UTF-8 text; save the file as UTF-8"))
    };
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
        let damaged = || Error::invalid("it is damaged UTF-16; save the file as UTF-8");
        text.ok().filter(|_| rest.is_empty()).ok_or_else(damaged)
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => str::from_utf8(bytes).map_err(|error| not_text(&bytes[..error.valid_up_to()]))?.into(),
    };
    if let Some(nul) = text.find('\0') {
        return Err(not_text(&text.as_bytes()[..nul]));
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn encodings_and_line_endings_read_alike() {
        let windows = "\u{feff}a: é\r\nb\r\n";
        let little: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [windows.as_bytes(), &little, &big, "a: é\rb\r".as_bytes()] {
            assert_eq!(decode(bytes).unwrap(), "a: é\nb\n");
        }
    }

    #[test]
    fn what_is_not_text_is_refused_with_its_line() {
        for bytes in [&b"a\ncaf\xe9\n"[..], b"a\nb\0"] {
            assert!(decode(bytes).unwrap_err().message().starts_with("line 2 "));
        }
    }

    #[test]
    fn an_endless_file_is_refused() {
        let error = read(Path::new("/dev/zero")).unwrap_err();
        assert_eq!(error.message(), "cannot read /dev/zero: it is larger than 1 MiB");
    }
}
