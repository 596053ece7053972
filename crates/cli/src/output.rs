//! Writes to standard output and standard error: lines, tables, JSON and errors.

use std::{
    fmt::Display,
    io,
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, SystemTime},
};

use clap::{Args, ValueEnum};
use cubelet_sandbox_core::{
    Error, ErrorKind, Timestamp, log::Channel, printable, printable_json, spec::Port,
};
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
};
use rustix::io::{ReadWriteFlags, pwritev2};
use serde::Serialize;
use serde_json::Value;

use crate::failure::{Failure, Outcome, exit_with};

#[allow(missing_docs, reason = "clap would take a doc comment for the command's summary")]
#[derive(Clone, Copy, Debug, Args)]
pub struct Format {
    /// How to print the result
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Style>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Style {
    Text,
    Json,
}

impl Format {
    /// Whether `-o json` was given.
    pub fn is_json(self) -> bool {
        self.output == Some(Style::Json)
    }

    /// Prints `value` as JSON if that was asked for, and calls `print_text` otherwise.
    pub fn print(self, value: &impl Serialize, print_text: impl FnOnce() -> Outcome) -> Outcome {
        if self.is_json() { json(value) } else { print_text() }
    }
}

/// Writes with no buffer between, and waits if the descriptor is non-blocking.
fn write_all(to: BorrowedFd<'_>, mut data: &[u8]) -> nix::Result<()> {
    while !data.is_empty() {
        match nix::unistd::write(to, data) {
            Ok(written) => data = &data[written..],
            Err(Errno::EAGAIN) => wait_until(to, PollFlags::POLLOUT),
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}

pub(crate) fn wait_until(descriptor: BorrowedFd<'_>, ready: PollFlags) {
    // The read or write that follows reports any fault.
    let _ = poll(&mut [PollFd::new(descriptor, ready)], PollTimeout::NONE);
}

/// Writes bytes unchanged, with no buffer.
pub fn write(channel: Channel, data: &[u8]) -> Outcome {
    let written = match channel {
        Channel::Stdout => write_all(io::stdout().as_fd(), data),
        Channel::Stderr => write_all(io::stderr().as_fd(), data),
    };
    written.map_err(|errno| match errno {
        Errno::EPIPE | Errno::ECONNRESET => Failure::ClosedPipe,
        _ => Error::from(io::Error::from(errno)).context("cannot write the output").into(),
    })
}

/// Writes without blocking, and returns the number of bytes. Failures are left for [`write`] to find.
pub(crate) fn try_write(channel: Channel, data: &[u8]) -> usize {
    let to = match channel {
        Channel::Stdout => rustix::stdio::stdout(),
        Channel::Stderr => rustix::stdio::stderr(),
    };
    let (data, at_its_position) = ([io::IoSlice::new(data)], u64::MAX);
    pwritev2(to, &data, at_its_position, ReadWriteFlags::NOWAIT).unwrap_or(0)
}

/// Prints one line, with control characters escaped.
pub fn line(text: impl Display) -> Outcome {
    write(Channel::Stdout, format!("{}\n", printable(&text.to_string())).as_bytes())
}

/// Prints a message to stderr, after `cubelet: `.
pub fn note(text: impl Display) {
    let line = format!("cubelet: {}\n", printable(&text.to_string()));
    let _ = write(Channel::Stderr, line.as_bytes());
}

/// Prints a failure, if there is one, and returns the exit code.
pub(crate) fn report(outcome: Outcome, usual_code: u8) -> u8 {
    match outcome {
        Ok(()) | Err(Failure::ClosedPipe) => 0,
        Err(Failure::Exit(code)) => code,
        Err(Failure::Error(error)) => {
            note(&error);
            match error.kind() {
                ErrorKind::ProgramNotExecutable => 126,
                ErrorKind::ProgramNotFound => 127,
                _ => usual_code,
            }
        }
    }
}

/// Prints the failures among several results. The exit code is 1 if there was any.
pub fn report_each(results: impl IntoIterator<Item = Outcome>) -> Outcome {
    let worst = results.into_iter().map(|result| report(result, 1)).max();
    exit_with(worst.unwrap_or(0).min(1).into())
}

/// Prints a value as indented JSON.
pub fn json(value: &impl Serialize) -> Outcome {
    write_json(serde_json::to_string_pretty(value))
}

pub(crate) fn json_line(value: &impl Serialize) -> Outcome {
    write_json(serde_json::to_string(value))
}

fn write_json(text: serde_json::Result<String>) -> Outcome {
    write(Channel::Stdout, (printable_json(&text.map_err(Error::internal)?) + "\n").as_bytes())
}

/// Prints rows in columns, with control characters escaped.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> Outcome {
    write(Channel::Stdout, columns(rows).as_bytes())
}

fn columns(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let clean = |row: Vec<String>| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>();
    let rows: Vec<_> = rows.into_iter().map(clean).collect();
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for row in &rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().clamp(*width, usize::from(u8::MAX));
        }
    }
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}   "));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// Formats the cells of one row of a [`table`].
pub fn row<const N: usize>(cells: [&dyn Display; N]) -> Vec<String> {
    cells.map(ToString::to_string).into()
}

/// The current time.
pub fn now() -> Timestamp {
    SystemTime::now().into()
}

/// How long ago `time` was, as in `5m`.
pub fn age(time: Timestamp) -> String {
    rounded(now().since(time))
}

fn rounded(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub(crate) fn ports(ports: &[Port]) -> String {
    let published = ports.iter().filter_map(|port| {
        let address = port.host_ip.map(|ip| format!("{ip}:")).unwrap_or_default();
        Some(format!("{address}{}->{}/{}", port.host_port?, port.container_port, port.protocol))
    });
    published.collect::<Vec<_>>().join(",")
}

/// A JSON value as plain text: a string has no quotes, and null is empty.
pub(crate) fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// Keeps an empty cell from shifting the columns for `awk`.
pub fn or_dash(text: String) -> String {
    if text.is_empty() { "-".to_owned() } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_lines_up_and_holds_no_escape_sequence() {
        let text = columns([row([&"NAME", &"STATE"]), row([&"a\x1b[2J", &"é"])]);
        assert_eq!(text, "NAME         STATE\na\\u{1b}[2J   é\n");
    }

    #[test]
    fn json_keeps_its_meaning_without_control_characters() {
        let text = "é\u{9b}2J\u{202e}\x7f\x1b";
        let json = printable_json(&serde_json::to_string(text).unwrap());
        assert_eq!(printable(&json), json);
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }
}
