//! Starts a daemon for a client that found none, and tells the client how that went.

use std::{
    env,
    fs::File,
    io::{self, BufRead, BufReader, Write},
    os::{fd::AsFd, unix::process::CommandExt},
    path::Path,
    process::{Command, Stdio},
};

use cubelet_sandbox_core::{Context, Error, ErrorKind, Result};
use nix::unistd::{dup2_stdout, geteuid};

use super::{logging, refuse_if_served};
use crate::cli::{Globals, connect::Sources, sys};

/// Returns once a daemon listens on `socket`: the one that this starts, or one that was quicker.
pub(in crate::cli) fn start(socket: &Path, sources: &Sources, globals: &Globals) -> Result<()> {
    if !geteuid().is_root() {
        let message = format!(
            "the daemon is down at {}, and only root can start it; use sudo, or have root run \
             'cubelet serve' with a socketGroup that you are in",
            socket.display()
        );
        return Err(Error::new(ErrorKind::PermissionDenied, message));
    }
    let config = sources.load(globals)?;
    // `serve` may have come up since we looked.
    if let Err(error) = refuse_if_served(&config) {
        return if super::ownership::is_listening(socket) { Ok(()) } else { Err(error) };
    }

    let doing = || "cannot start the daemon";
    let mut command = Command::new(env::current_exe().context(doing)?);
    command.arg0("cubelet").args(["serve", "--on-demand"]);
    command.arg("--root").arg(&config.root).arg("--socket").arg(socket);
    if let Some(file) = sources.file()? {
        command.arg("--config").arg(file);
    }
    command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    sys::detach(&mut command);
    let mut daemon = command.spawn().context(doing)?;

    let mut report = String::new();
    if let Some(pipe) = daemon.stdout.take() {
        BufReader::new(pipe).read_line(&mut report).context(doing)?;
    }
    if let Ok(started) = serde_json::from_str::<Result<()>>(&report) {
        return started.context(doing);
    }
    let ended = daemon.wait_with_output().context(doing)?;
    let message = match String::from_utf8_lossy(&ended.stderr).trim() {
        "" => format!("it ended ({}); see {}", ended.status, logging::file(&config.root).display()),
        said => said.trim_start_matches("cubelet: ").to_owned(),
    };
    Err(Error::internal(message).context(doing()))
}

/// The client that started this daemon, and waits to hear from it.
pub(super) struct Starter(File);

impl Starter {
    /// Takes standard output for the report, so that no child inherits it.
    pub(super) fn take() -> Result<Self> {
        let take = || -> io::Result<Self> {
            let pipe = io::stdout().as_fd().try_clone_to_owned()?;
            dup2_stdout(File::options().write(true).open("/dev/null")?)?;
            Ok(Self(pipe.into()))
        };
        take().context(|| "cannot detach from the client")
    }

    pub(super) fn report(mut self, started: &Result<()>) {
        if let Ok(report) = serde_json::to_string(started) {
            // The client may have been interrupted.
            let _ = writeln!(self.0, "{report}");
        }
    }
}
