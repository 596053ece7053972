//! The daemon's own log on standard error, and the export of its traces and its audit record.
//!
//! This crate is plumbing between Cubelet's own crates. Any release may change it.

#![forbid(unsafe_code)]

mod audit;
#[cfg(debug_assertions)]
mod crash_points;
#[cfg(feature = "otlp")]
mod traces;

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

pub use self::audit::AuditExport;

/// The log file is rotated at this size.
const MAX_FILE_BYTES: u64 = 8 << 20;

/// What to log, and where.
#[derive(Debug)]
pub struct Options<'a> {
    /// The least severe level that Cubelet's crates log.
    pub level: Level,
    /// Whether each line is a JSON object.
    pub json: bool,
    /// A file that takes the place of standard error.
    pub file: Option<&'a Path>,
    /// The base URL of an OTLP collector.
    pub collector: Option<&'a str>,
}

/// Installs the global subscriber. Dropping the result sends the last traces.
pub fn install(options: &Options<'_>) -> Result<impl Sized + use<>> {
    let (spans, exporter) = options.collector.map(traces::start).transpose()?.unzip();
    let writer = match options.file {
        Some(path) => {
            let file = LogFile::open(path).context(|| format!("cannot open {}", path.display()))?;
            BoxMakeWriter::new(Mutex::new(file))
        }
        None => BoxMakeWriter::new(io::stderr),
    };
    let libraries = match options.level {
        Level::TRACE => Level::DEBUG,
        level => level.min(Level::WARN),
    };
    let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    // A log that cannot be written, as on a full disk, must not stop the daemon.
    let lines = fmt::layer().with_writer(writer).log_internal_errors(false);
    let lines = match options.json {
        false => lines.with_ansi(colour).with_target(false).boxed(),
        true => lines.json().flatten_event(true).with_current_span(false).boxed(),
    };
    let filter = Targets::new().with_target("cubelet", options.level).with_default(libraries);
    // Joined by `and_then`, a layer that is `None` would turn every level off.
    let mut layers = vec![lines.with_filter(filter).boxed()];
    layers.extend(spans.map(Layer::boxed));
    #[cfg(debug_assertions)]
    layers.extend(crash_points::layer().map(Layer::boxed));
    let subscriber = tracing_subscriber::registry().with(layers);
    tracing::subscriber::set_global_default(subscriber).map_err(Error::internal)?;
    Ok(exporter)
}

#[cfg(not(feature = "otlp"))]
mod traces {
    use super::{Error, Result};

    pub(super) fn start(_: &str) -> Result<(tracing_subscriber::layer::Identity, ())> {
        Err(not_built("otlpEndpoint"))
    }

    pub(super) fn not_built(setting: &str) -> Error {
        Error::invalid("this Cubelet was built without the feature otlp").context(setting)
    }
}

/// Standard error as a file that is rotated. Panics are written there too.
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
        if self.size >= MAX_FILE_BYTES {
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
