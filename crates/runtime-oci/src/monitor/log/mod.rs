//! Writing a container's log.

use std::{fs::File, io::Write, os::unix::fs::OpenOptionsExt, time::SystemTime};

use cubelet_sandbox_core::{
    Result,
    adapter::ContainerConfig,
    log::{self, Channel},
};

use crate::step::Step;

/// A container's log. What a full disk does not take is lost; the container goes on.
pub(super) struct Log {
    file: File,
    is_torn: bool,
}

impl Log {
    pub(super) fn open(config: &ContainerConfig) -> Result<Self> {
        let path = &config.log_path;
        let file = File::options().append(true).create(true).mode(0o600).open(path);
        Ok(Self {
            file: file.step(|| format!("cannot open the log {}", path.display()))?,
            is_torn: false,
        })
    }

    pub(super) fn append(&mut self, channel: Channel, data: &[u8]) {
        let mut entries = if self.is_torn { vec![b'\n'] } else { Vec::new() };
        log::encode(SystemTime::now().into(), channel, data, &mut entries);
        if let Ok(written @ 1..) = self.file.write(&entries) {
            self.is_torn = entries[written - 1] != b'\n';
        }
    }
}
