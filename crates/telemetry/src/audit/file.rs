//! Appends entries to a file or a pipe, as JSON lines.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::{FileTypeExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use cubelet_sandbox_core::{Context, Result, audit::AuditEntry};

use super::{Sink, json_line};

pub(super) struct JsonLines(PathBuf);

impl JsonLines {
    pub(super) fn new(path: &Path) -> Result<Self> {
        let this = Self(path.to_owned());
        // To open a pipe is to wait for its reader.
        if !path.metadata().is_ok_and(|it| it.file_type().is_fifo()) {
            this.open().context(|| format!("auditExport.file: cannot open {}", path.display()))?;
        }
        Ok(this)
    }

    /// The file is opened for each batch, so it can be rotated by renaming it.
    fn open(&self) -> io::Result<File> {
        File::options().create(true).append(true).mode(0o600).open(&self.0)
    }

    fn append(&self, lines: &str) -> io::Result<()> {
        let mut file = self.open()?;
        let before = file.metadata()?;
        if !before.is_file() {
            return file.write_all(lines.as_bytes());
        }
        // Half a line, as on a full disk, would spoil the next.
        let written = file.write_all(lines.as_bytes()).and_then(|()| file.sync_data());
        written.inspect_err(|_| drop(file.set_len(before.len())))
    }
}

impl Sink for JsonLines {
    fn send(&self, entries: &[AuditEntry]) -> Result<()> {
        let lines = entries.iter().map(|entry| json_line(entry).map(|line| line + "\n"));
        let lines: String = lines.collect::<Result<_>>()?;
        self.append(&lines).context(|| format!("cannot write {}", self.0.display()))
    }
}
