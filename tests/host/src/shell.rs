//! Set-up commands.

use std::fs::{File, OpenOptions};
use std::io::{Read, Seek};
use std::process::{Command, Stdio};

/// Runs `script` with `sh -e`, and returns its standard output without the final line breaks.
///
/// Fails, showing all its output, if the script does. What the script leaves running in the
/// background is not waited for.
#[track_caller]
pub fn sh(script: &str) -> String {
    // Files, since a background process would hold a pipe open.
    let (stdout, stderr) = (unnamed_file(), unnamed_file());
    let status = Command::new("/bin/sh")
        .args(["-ec", script])
        .stdin(Stdio::null())
        .stdout(stdout.try_clone().expect("cannot duplicate a descriptor"))
        .stderr(stderr.try_clone().expect("cannot duplicate a descriptor"))
        .status()
        .expect("cannot start /bin/sh");
    let output = contents(stdout);
    assert!(status.success(), "`{script}` failed ({status}):\n{output}{}", contents(stderr));
    output.trim_end_matches('\n').to_owned()
}

fn unnamed_file() -> File {
    tempfile::Builder::new()
        .make(|path| OpenOptions::new().read(true).append(true).create_new(true).open(path))
        .expect("cannot make a temporary file")
        .into_file()
}

fn contents(mut file: File) -> String {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).expect("cannot read the output");
    String::from_utf8_lossy(&bytes).into_owned()
}
