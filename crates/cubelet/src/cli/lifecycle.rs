//! `cubelet wait`, `rm`, `pause` and `resume`.

use std::{process::ExitCode, time::Duration};

use clap::{Args, ValueEnum};
use cubelet_engine::WaitFor;
use cubelet_sandbox_core::{Error, ErrorKind, Sandbox, status::ContainerState};
use futures_util::future::join_all;
use tokio::time;

use super::{
    Globals,
    connect::connect,
    failure::{Outcome, report_each},
    output::{self, Format},
    values,
};

#[derive(Debug, Args)]
pub(super) struct Wait {
    /// The sandbox's name or ID
    name: String,
    /// What to wait for; `exited` prints the exit code
    #[arg(long = "for", value_name = "WHAT", default_value = "exited", ignore_case = true)]
    until: Until,
    /// Fail after this long, such as 30 or 5m
    #[arg(long, value_name = "TIME", value_parser = values::duration, allow_negative_numbers = true)]
    timeout: Option<Duration>,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Until {
    Ready,
    Exited,
    #[value(alias = "delete")]
    Deleted,
}

impl Wait {
    pub(super) async fn run(self, globals: &Globals) -> Outcome {
        let (until, unmet) = match self.until {
            Until::Ready => (WaitFor::Ready, "is not ready"),
            Until::Exited => (WaitFor::Exited, "has not exited"),
            Until::Deleted => (WaitFor::Deleted, "is not deleted"),
        };
        let (client, target) = (connect(globals).await?, globals.target(&self.name));
        // A timeout of zero still asks once.
        let patience =
            self.timeout.map_or(Duration::MAX, |timeout| timeout.max(Duration::from_millis(250)));
        let sandbox =
            time::timeout(patience, client.wait(&target, until)).await.map_err(|_| {
                let timeout = humantime::format_duration(self.timeout.unwrap_or_default());
                let message = format!("timed out: sandbox {} {unmet} after {timeout}", self.name);
                Error::new(ErrorKind::DeadlineExceeded, message)
            })??;
        if self.format.is_json() {
            output::json(&sandbox)?;
        } else if self.until == Until::Exited {
            let unknown = || {
                Error::new(
                    ErrorKind::Aborted,
                    format_args!("sandbox {} ended with no exit code", self.name),
                )
            };
            output::line(sandbox.as_deref().and_then(exit_code).ok_or_else(unknown)?)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// That of the first container that failed, else 0.
fn exit_code(sandbox: &Sandbox) -> Option<i32> {
    let codes =
        sandbox.status.container_statuses.iter().filter_map(|container| match &container.state {
            ContainerState::Terminated(end) => Some(end.exit_code),
            _ => None,
        });
    codes.reduce(|first, next| if first == 0 { next } else { first })
}

#[derive(Debug, Args)]
pub(super) struct Remove {
    /// The time between the stop signal and SIGKILL [default: the sandbox's]
    #[arg(long, alias = "grace-period", value_name = "SECONDS", value_parser = values::duration, allow_negative_numbers = true)]
    grace: Option<Duration>,
    /// Kill at once
    #[arg(short, long)]
    force: bool,
    /// Names or IDs
    #[arg(required = true, value_name = "[sandbox/]NAME", value_parser = without_kind)]
    names: Vec<String>,
}

fn without_kind(text: &str) -> Result<String, Error> {
    match text.split_once('/') {
        None => Ok(text.to_owned()),
        Some(("sandbox" | "sandboxes" | "pod" | "pods", name)) => Ok(name.to_owned()),
        Some(_) => Err(Error::invalid("the only kind is sandbox; give a namespace with -n")),
    }
}

impl Remove {
    pub(super) async fn run(self, globals: &Globals) -> Outcome {
        let grace = if self.force { Some(Duration::ZERO) } else { self.grace };
        let client = connect(globals).await?;
        let remove =
            async |name: &String| match client.destroy(&globals.target(name), grace).await?.sandbox
            {
                Some(_) => output::line(name),
                None => {
                    output::note(format_args!("there is no sandbox {name}; nothing to remove"));
                    Ok(())
                }
            };
        report_each(join_all(self.names.iter().map(remove)).await)
    }
}

#[derive(Debug, Args)]
pub(super) struct Names {
    /// Names or IDs
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
}

impl Names {
    pub(super) async fn set_paused(self, globals: &Globals, paused: bool) -> Outcome {
        let client = connect(globals).await?;
        let set = async |name: &String| {
            let target = globals.target(name);
            if paused { client.pause(&target).await } else { client.resume(&target).await }?;
            output::line(name)
        };
        report_each(join_all(self.names.iter().map(set)).await)
    }
}
