//! One log file, read in bounded steps.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

use cubelet_sandbox_core::{
    Result,
    log::{Entry, MAX_TEXT},
};

/// The longest text, with its time, stream and tag.
pub(super) const MAX_LINE: usize = MAX_TEXT + 64;
const BLOCK: usize = 8 * MAX_LINE;

pub(super) struct LogFile {
    file: File,
    /// Where the next line starts.
    offset: u64,
    end: u64,
}

impl LogFile {
    /// `None` if there is no such file. `tail` counts the program's lines, not entries.
    pub(super) fn open(path: &Path, tail: Option<u64>) -> Result<Option<Self>> {
        let file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let offset = tail.map_or(Ok(0), |lines| start_of_last(&file, lines))?;
        Ok(Some(Self { file, offset, end: u64::MAX }))
    }

    /// Keeps a read from chasing a fast writer for ever.
    pub(super) fn stop_at_current_end(&mut self) -> Result<()> {
        self.end = self.file.metadata()?.len();
        Ok(())
    }

    /// The line that this lands in is lost.
    pub(super) fn skip_to_last(&mut self, bytes: u64) -> Result<()> {
        self.stop_at_current_end()?;
        self.offset = self.offset.max(self.end.saturating_sub(bytes));
        Ok(())
    }

    /// The next entries, or `None` if no whole line follows yet. Damaged lines are passed over.
    pub(super) fn next_entries(&mut self) -> Result<Option<Vec<Entry>>> {
        let mut block = vec![0; self.end.saturating_sub(self.offset).min(BLOCK as u64) as usize];
        let read = self.file.read_at(&mut block, self.offset)?;
        let used = match block[..read].iter().rposition(|byte| *byte == b'\n') {
            Some(last) => last + 1,
            None if read == BLOCK => read,
            None => return Ok(None),
        };
        self.offset += used as u64;
        Ok(Some(block[..used - 1].split(|byte| *byte == b'\n').filter_map(Entry::decode).collect()))
    }
}

/// Where the last `lines` lines start. An unfinished last line counts as one.
fn start_of_last(file: &File, lines: u64) -> io::Result<u64> {
    let mut end = file.metadata()?.len();
    let (mut found, mut block) = (0, vec![0; BLOCK]);
    while end > 0 {
        let start = end.saturating_sub(BLOCK as u64);
        let block = &mut block[..(end - start) as usize];
        file.read_exact_at(block, start)?;
        // The block's first line may have begun before it, and is left to the next round.
        let first_break = block.iter().position(|byte| *byte == b'\n').filter(|_| start > 0);
        let whole_from =
            first_break.map(|at| at + 1).filter(|from| *from < block.len()).unwrap_or(0);
        for line in block[whole_from..].split_inclusive(|byte| *byte == b'\n').rev() {
            if let Some(entry) = line.strip_suffix(b"\n").and_then(Entry::decode)
                && (found == 0 || entry.data.ends_with(b"\n"))
            {
                if found == lines {
                    return Ok(end);
                }
                found += 1;
            }
            end -= line.len() as u64;
        }
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use cubelet_sandbox_core::{
        Timestamp,
        log::{Channel, encode},
    };

    use super::*;

    fn tail(writes: &[&[u8]], lines: u64) -> Vec<u8> {
        let mut log = Vec::new();
        writes
            .iter()
            .for_each(|data| encode(Timestamp::default(), Channel::Stdout, data, &mut log));
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, log).unwrap();
        let mut log = LogFile::open(file.path(), Some(lines)).unwrap().unwrap();
        std::iter::from_fn(|| log.next_entries().unwrap())
            .flatten()
            .flat_map(|entry| entry.data)
            .collect()
    }

    #[test]
    fn a_tail_counts_lines_however_they_were_written() {
        let writes: [&[u8]; 4] = [b"one\ntw", b"o", b"\nthree\nfo", b"ur"];
        let expected = ["", "four", "three\nfour", "two\nthree\nfour", "one\ntwo\nthree\nfour"];
        for (lines, text) in expected.into_iter().enumerate() {
            assert_eq!(tail(&writes, lines as u64), text.as_bytes(), "{lines} lines");
        }
        assert_eq!(tail(&writes, 99), b"one\ntwo\nthree\nfour");
    }

    #[test]
    fn a_tail_reaches_across_blocks() {
        let long = [vec![b'x'; 3 * BLOCK], b"\n".to_vec()].concat();
        assert_eq!(tail(&[b"first\n", &long, b"last\n"], 2), [&long[..], b"last\n"].concat());
        let numbers: String = (0..20_000).map(|number| format!("{number}\n")).collect();
        assert!(tail(&[numbers.as_bytes()], 19_999) == numbers.as_bytes()[2..]);
    }
}
