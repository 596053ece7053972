//! Files with holes, in the three forms that GNU tar has given them in PAX archives, and its old one.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::FileExt,
};

use cubelet_sandbox_core::{Error, Result};

use super::budget::Budget;
use crate::tarball::{BLOCK, Pax};

/// The most runs of data in one file. The list takes 16 bytes for each.
pub(crate) const MAX_RUNS: u64 = 1 << 20;
const PAGE: usize = 4096;

/// The offset and length of each run of data, in order.
type Runs = Vec<(u64, u64)>;

fn malformed() -> Error {
    Error::invalid("its map of holes is malformed")
}

fn number(text: &[u8]) -> Result<u64> {
    let parsed = str::from_utf8(text).ok().and_then(|text| text.parse::<i64>().ok());
    parsed.and_then(|number| number.try_into().ok()).ok_or_else(malformed)
}

fn value<'a>(pax: &Pax<'a>, key: &str) -> Option<&'a [u8]> {
    let is_key = |name: &[u8]| name.strip_prefix(b"GNU.sparse.") == Some(key.as_bytes());
    pax.iter().rfind(|(name, _)| is_key(name)).map(|(_, value)| *value)
}

/// A sparse file's own name. The entry has another, for readers that do not know the format.
pub(super) fn name<'a>(pax: &Pax<'a>) -> Option<&'a [u8]> {
    value(pax, "name").filter(|name| !name.is_empty())
}

pub(super) fn is_described(pax: &Pax) -> bool {
    ["major", "map", "numblocks"].iter().any(|key| value(pax, key).is_some())
}

/// Reads the file's size and runs. After that, `content` is at the first run's data.
fn read_map(pax: &Pax, content: &mut impl Read) -> Result<(u64, Runs)> {
    let size =
        number(value(pax, "realsize").or_else(|| value(pax, "size")).ok_or_else(malformed)?)?;
    let numbers: Result<Vec<u64>> = match (value(pax, "major"), value(pax, "map")) {
        (Some(b"1"), _) => read_leading_numbers(content),
        (None | Some(b"0"), Some([])) => Ok(Vec::new()),
        (None | Some(b"0"), Some(map)) => map.split(|byte| *byte == b',').map(number).collect(),
        (None | Some(b"0"), None) => (pax.iter())
            .filter(|(key, _)| matches!(*key, b"GNU.sparse.offset" | b"GNU.sparse.numbytes"))
            .map(|(_, value)| number(value))
            .collect(),
        _ => Err(Error::invalid("it is a sparse file of an unknown version")),
    };
    let numbers = numbers?;
    let (pairs, []) = numbers.as_chunks::<2>() else { return Err(malformed()) };
    let mut end = 0;
    for [offset, length] in pairs {
        if *offset < end || offset + length > size {
            return Err(malformed());
        }
        end = offset + length;
    }
    Ok((size, pairs.iter().map(|[offset, length]| (*offset, *length)).collect()))
}

/// Version 1.0 has the count of runs and then their numbers, one a line, in blocks of their own.
fn read_leading_numbers(content: &mut impl Read) -> Result<Vec<u64>> {
    let (mut numbers, mut line, mut wanted) = (Vec::new(), Vec::new(), None);
    loop {
        let mut block = [0; BLOCK];
        content.read_exact(&mut block).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => malformed(),
            _ => error.into(),
        })?;
        for byte in block {
            if byte != b'\n' && line.len() < 20 {
                line.push(byte);
                continue;
            }
            match (number(&std::mem::take(&mut line))?, wanted) {
                _ if byte != b'\n' => return Err(malformed()),
                (count, None) if count > MAX_RUNS => {
                    return Err(Error::invalid(format_args!("it has over {MAX_RUNS} holes")));
                }
                (count, None) => wanted = Some(2 * count as usize),
                (number, Some(_)) => numbers.push(number),
            }
            if wanted == Some(numbers.len()) {
                return Ok(numbers);
            }
        }
    }
}

/// Writes a file that `pax` describes.
pub(super) fn write(
    pax: &Pax,
    content: &mut impl Read,
    mut file: &File,
    budget: &mut Budget,
) -> Result<()> {
    let (size, runs) = read_map(pax, content)?;
    // However short a run is, it takes a block of the disk.
    budget.charge((runs.len() * PAGE) as u64)?;
    for (offset, length) in &runs {
        file.seek(SeekFrom::Start(*offset))?;
        if io::copy(&mut content.take(*length), &mut file)? != *length {
            return Err(malformed());
        }
    }
    Ok(file.set_len(size)?)
}

/// Writes a file whose holes `content` gives as zeros. Returns its size.
pub(super) fn write_without_zeros(content: &mut impl Read, file: &File) -> io::Result<u64> {
    let (mut size, mut page) = (0, Vec::with_capacity(PAGE));
    while content.take(PAGE as u64).read_to_end(&mut page)? > 0 {
        if page[..] != [0; PAGE][..page.len()] {
            file.write_all_at(&page, size)?;
        }
        size += page.len() as u64;
        page.clear();
    }
    file.set_len(size).map(|()| size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_maps_of_holes_are_in_order_and_within_the_file() {
        cubelet_fuzz::fuzz_text(&["1|9000||2\n0\n5\n8000\n7\n", "0|9000|0,5,8000,7|"], |text| {
            let mut parts = text.splitn(4, '|').map(str::as_bytes);
            let keys = [&b"GNU.sparse.major"[..], b"GNU.sparse.size", b"GNU.sparse.map"];
            let pax = Vec::from_iter(keys.into_iter().zip(&mut parts));
            let mut content = parts.next().unwrap_or_default().chain(&[0; BLOCK][..]);
            let Ok((size, runs)) = read_map(&pax, &mut content) else { return false };
            assert!(runs.is_sorted_by(|a, b| a.0 + a.1 <= b.0));
            runs.iter().all(|(offset, length)| offset + length <= size)
        });
    }
}
