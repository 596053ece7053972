//! The daemon's own log, on standard error.

use std::{
    fs::{self, File},
    io::{self, IsTerminal, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Mutex,
};

use cubelet_sandbox_core::{Context, Error, Result};
use tracing::Level;
use tracing_subscriber::{
    Layer,
    filter::Targets,
    fmt::{self, writer::BoxMakeWriter},
    prelude::*,
};

#[cfg(feature = "otlp")]
use super::traces;
use crate::{Config, LogFormat, LogLevel};

const MAX_FILE: u64 = 8 << 20;

pub(super) fn file(root: &Path) -> PathBuf {
    root.join("daemon.log")
}

/// With a `root`, standard error becomes a file there. Dropping the result sends the last traces.
pub(super) fn install(config: &Config, root: Option<&Path>) -> Result<impl Sized + use<>> {
    let (log, collector) = (&config.log, config.otlp_endpoint.as_deref());
    let (spans, exporter) = collector.map(traces::start).transpose()?.unzip();
    let writer = match root.map(file) {
        Some(path) => {
            let file =
                LogFile::open(&path).context(|| format!("cannot open {}", path.display()))?;
            BoxMakeWriter::new(Mutex::new(file))
        }
        None => BoxMakeWriter::new(io::stderr),
    };
    let (ours, libraries) = match log.level {
        LogLevel::Error => (Level::ERROR, Level::ERROR),
        LogLevel::Warn => (Level::WARN, Level::WARN),
        LogLevel::Info => (Level::INFO, Level::WARN),
        LogLevel::Debug => (Level::DEBUG, Level::WARN),
        LogLevel::Trace => (Level::TRACE, Level::DEBUG),
    };
    let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    // A log that cannot be written, as on a full disk, must not stop the daemon.
    let lines = fmt::layer().with_writer(writer).log_internal_errors(false);
    let lines = match log.format {
        LogFormat::Text => lines.with_ansi(colour).with_target(false).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_current_span(false).boxed(),
    };
    let filter = Targets::new().with_target("cubelet", ours).with_default(libraries);
    // Joined by `and_then`, a layer that is `None` would turn every level off.
    let mut layers = vec![lines.with_filter(filter).boxed()];
    layers.extend(spans.map(Layer::boxed));
    #[cfg(debug_assertions)]
    layers.extend(super::crash_points::layer().map(Layer::boxed));
    let subscriber = tracing_subscriber::registry().with(layers);
    tracing::subscriber::set_global_default(subscriber).map_err(Error::internal)?;
    Ok(exporter)
}

#[cfg(not(feature = "otlp"))]
mod traces {
    use super::{Error, Result};

    pub(super) fn start(_: &str) -> Result<(tracing_subscriber::layer::Identity, ())> {
        Err(Error::invalid("otlpEndpoint: this Cubelet was built without the feature otlp"))
    }
}

/// Standard error as a file that is set aside when it is full, so that panics land there too.
struct LogFile {
    path: PathBuf,
    size: u64,
}

impl LogFile {
    fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().create(true).append(true).mode(0o600).open(path)?;
        nix::unistd::dup2_stderr(&file)?;
        Ok(Self { path: path.to_owned(), size: file.metadata()?.len() })
    }
}

impl Write for LogFile {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.size >= MAX_FILE {
            let _ = fs::rename(&self.path, self.path.with_added_extension("1"));
            *self = Self::open(&self.path)?;
        }
        let written = io::stderr().write(line)?;
        self.size += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
