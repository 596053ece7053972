//! The `cubelet` command line: parses the arguments, and runs the commands that call a daemon.
//!
//! The commands that need the machine itself, such as `serve`, come from the binary, through
//! [`Host`]. This crate is plumbing between Cubelet's own crates. Any release may change it.

mod apply;
mod archive;
mod artifact;
mod attach;
mod audit;
mod build;
mod claim;
mod cleanup;
mod copy;
mod environment;
mod events;
mod exec;
mod failure;
mod globals;
mod grace;
mod image;
mod inspect;
mod lifecycle;
mod list;
mod logs;
mod manual;
pub mod output;
mod pause;
mod port_forward;
mod progress;
mod run;
mod secret;
mod shutdown;
mod signals;
mod snapshot;
mod stats;
mod target;
mod update;
mod usage;
mod values;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand, error::ErrorKind as Usage};
use cubelet_sandbox_core::{Context, Error, Result};

use self::globals::GlobalFlags;
pub use self::{
    failure::{Failure, Outcome},
    globals::{Globals, SLOW_WAIT, connect_to, path_from_flag_or_variable},
    grace::Grace,
    output::Format,
    signals::Signals,
};

/// The exit code of `run` and `exec` when Cubelet fails, and not the program.
const OWN_FAILURE: u8 = 125;

/// The commands and settings that need the engine or an adapter. The binary implements this.
pub trait Host: Subcommand {
    /// The subcommands of `cubelet key`.
    type Key: Subcommand;

    /// Runs one of the binary's own commands.
    fn run(self, globals: &Globals) -> Outcome;
    /// Runs a subcommand of `cubelet key`.
    fn run_key(command: Self::Key, globals: &Globals) -> Outcome;
    /// The daemon's socket, for when neither a flag nor a variable names one.
    fn configured_socket() -> Result<PathBuf>;
    /// Starts a daemon on demand, and returns once one listens on `socket`.
    fn start_daemon(socket: &Path) -> Result<()>;
}

/// Runs programs in isolated sandboxes.
#[derive(Parser)]
#[command(name = "cubelet", version, args_override_self = true)]
struct Cli<H: Subcommand = (), Key: Subcommand = ()> {
    #[command(flatten)]
    flags: GlobalFlags,
    #[command(subcommand)]
    command: Command<H, Key>,
}

// Only the flags of the command that is named are built, which starts each sooner.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command<H: Subcommand, Key: Subcommand> {
    /// Run a program in a new sandbox
    Run(Box<run::Run>),
    /// Run a command in a running sandbox
    Exec(exec::Exec),
    /// Create, change or delete the objects in Kubernetes manifests
    Apply(apply::Apply),
    /// List sandboxes, or objects of another kind
    #[command(aliases = ["ps", "get"])]
    Ls(list::List),
    /// Describe a sandbox or another object, with its recent events
    #[command(alias = "describe")]
    Inspect(inspect::Inspect),
    /// Print a container's output
    Logs(logs::Logs),
    /// Copy files to or from a sandbox
    Cp(copy::Cp),
    /// Reach ports of a sandbox through local ones
    PortForward(port_forward::PortForward),
    /// Wait until a sandbox or a set is ready, has exited, or is deleted
    Wait(lifecycle::Wait),
    /// Stop and delete sandboxes, or delete other objects
    #[command(alias = "delete")]
    Rm(lifecycle::Remove),
    /// Change how many members a set keeps
    Scale(lifecycle::Scale),
    /// Freeze sandboxes, or hibernate them
    Pause(pause::Pause),
    /// Let paused or hibernated sandboxes go on
    #[command(alias = "unpause")]
    Resume(pause::Resume),
    /// Change a sandbox's limits, image, labels or network rules in place
    Update(Box<update::Update>),
    /// Save a sandbox's files, and its memory if asked, but not its volumes
    Snapshot(snapshot::Snapshot),
    /// Start a new sandbox from a snapshot or a template
    Clone(snapshot::CloneCommand),
    /// Copy a sandbox with its running processes
    Fork(snapshot::Fork),
    /// Return a sandbox to a snapshot, in place
    Rollback(snapshot::Rollback),
    /// List the files that a sandbox has added, changed or deleted
    Diff(snapshot::Diff),
    /// Write a snapshot as an OCI image, or it or a hibernated sandbox for another machine
    Export(artifact::Export),
    /// Take in a snapshot or a hibernated sandbox that was exported
    Import(artifact::Import),
    /// Print the public key of this machine's exports
    SigningKey(artifact::SigningKey),
    /// Take ready sandboxes out of a SandboxSet
    Claim(claim::Claim),
    /// Build an image from a Dockerfile
    Build(Box<build::Build>),
    /// Pull, push, import, export, tag, list, pin and remove images
    Image(image::ImageCommand),
    /// Store, list and remove secrets that sandboxes can use and never see
    #[command(subcommand)]
    Secret(secret::SecretCommand),
    /// Make, list and revoke keys to the E2B API
    #[command(subcommand)]
    Key(Key),
    /// Print the events of sandboxes and of the node
    Events(events::Events),
    /// Print who did what, and what sandboxes reached
    Audit(audit::Audit),
    /// Show what each namespace and key has used so far
    Usage(usage::Usage),
    /// Show the CPU, memory, disk and network usage of sandboxes
    Stats(stats::Stats),
    /// Collect dead containers, images and orphans now
    Gc(cleanup::Gc),
    /// Show disk usage
    Df(cleanup::Df),
    /// End every sandbox gracefully, and start none until told to
    Drain(lifecycle::Drain),
    #[command(flatten)]
    Host(H),
    /// Print a shell's completion script
    Completions(manual::Completions),
    /// Write the man pages
    #[command(hide = true)]
    Man(manual::Man),
}

/// The definition of every command and flag.
pub fn definition<H: Host>() -> clap::Command {
    Cli::<H, H::Key>::command()
}

/// Runs the command that the process's arguments name.
pub fn main<H: Host>() -> ExitCode {
    let (outcome, runs_program) = match Cli::<H, H::Key>::try_parse() {
        Ok(Cli { flags, command }) => {
            let runs_program = matches!(command, Command::Run(_) | Command::Exec(_));
            let (configured_socket, start_daemon) = (H::configured_socket, H::start_daemon);
            let globals = Globals { flags, configured_socket, start_daemon };
            (dispatch(command, &globals), runs_program)
        }
        Err(error) => usage(&error, definition::<H>),
    };
    output::report(outcome, if runs_program { OWN_FAILURE } else { 1 }).into()
}

fn dispatch<H: Host>(command: Command<H, H::Key>, globals: &Globals) -> Outcome {
    match command {
        Command::Run(run) => block_on(run.run(globals)),
        Command::Exec(exec) => block_on(exec.run(globals)),
        Command::Apply(apply) => block_on(apply.run(globals)),
        Command::Ls(list) => block_on(list.run(globals)),
        Command::Inspect(inspect) => block_on(inspect.run(globals)),
        Command::Logs(logs) => block_on(logs.run(globals)),
        Command::Cp(copy) => block_on(copy.run(globals)),
        Command::PortForward(forward) => block_on(forward.run(globals)),
        Command::Wait(wait) => block_on(wait.run(globals)),
        Command::Rm(remove) => block_on(remove.run(globals)),
        Command::Scale(scale) => block_on(scale.run(globals)),
        Command::Pause(pause) => block_on(pause.run(globals)),
        Command::Resume(resume) => block_on(resume.run(globals)),
        Command::Update(update) => block_on(update.run(globals)),
        Command::Snapshot(snapshot) => block_on(snapshot.run(globals)),
        Command::Clone(clone) => block_on(clone.run(globals)),
        Command::Fork(fork) => block_on(fork.run(globals)),
        Command::Rollback(rollback) => block_on(rollback.run(globals)),
        Command::Diff(diff) => block_on(diff.run(globals)),
        Command::Export(export) => block_on(export.run(globals)),
        Command::Import(import) => block_on(import.run(globals)),
        Command::SigningKey(key) => block_on(key.run(globals)),
        Command::Claim(claim) => block_on(claim.run(globals)),
        Command::Build(build) => block_on(build.run(globals)),
        Command::Image(image) => block_on(image.run(globals)),
        Command::Secret(secret) => block_on(secret.run(globals)),
        Command::Key(key) => H::run_key(key, globals),
        Command::Events(events) => block_on(events.run(globals)),
        Command::Audit(audit) => block_on(audit.run(globals)),
        Command::Usage(usage) => block_on(usage.run(globals)),
        Command::Stats(stats) => block_on(stats.run(globals)),
        Command::Gc(gc) => block_on(gc.run(globals)),
        Command::Df(df) => block_on(df.run(globals)),
        Command::Drain(drain) => block_on(drain.run(globals)),
        Command::Host(command) => command.run(globals),
        Command::Completions(completions) => completions.run(definition::<H>()),
        Command::Man(man) => man.run(definition::<H>()),
    }
}

/// Runs a command on a Tokio runtime with one thread.
pub fn block_on(command: impl Future<Output = Outcome>) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.context(|| "cannot start")?;
    let outcome = runtime.block_on(command);
    // A thread may be stuck in a read of standard input, or a write to a pipe that nobody reads.
    runtime.shutdown_background();
    outcome
}

/// Prints help, or turns a mistake in the arguments into one line.
fn usage(error: &clap::Error, definition: fn() -> clap::Command) -> (Outcome, bool) {
    let bare = error.kind() == Usage::DisplayHelpOnMissingArgumentOrSubcommand;
    if bare || !error.use_stderr() {
        let _ = error.print();
        return (failure::exit_with(bare.into()), false);
    }
    let matches = definition().ignore_errors(true).try_get_matches().ok();
    let command = matches.as_ref().and_then(|matches| matches.subcommand_name());
    let help = command.map_or("cubelet".to_owned(), |command| format!("cubelet {command}"));
    let error = Error::invalid(format_args!("{}; see '{help} --help'", one_line(error)));
    (Err(Failure::Error(error)), matches!(command, Some("run" | "exec")))
}

fn one_line(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let mut paragraphs = text.trim_start_matches("error: ").split("\n\n");
    let problem = paragraphs.next().unwrap_or_default().lines().map(str::trim);
    let problem = problem.collect::<Vec<_>>().join(" ");
    let tips = paragraphs.flat_map(str::lines).filter_map(|line| line.trim().strip_prefix("tip: "));
    tips.filter(|tip| tip.contains("similar")).fold(problem, |line, tip| format!("{line} ({tip})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_is_one_line_with_its_tip() {
        let line = |args: &[&str]| one_line(&<Cli>::try_parse_from(args).err().unwrap());
        assert_eq!(
            line(&["cubelet", "run", "--memroy", "1g", "host"]),
            "unexpected argument '--memroy' found (a similar argument exists: '--memory')"
        );
        assert!(line(&["cubelet", "logs"]).ends_with("not provided: <NAME>"));
    }
}
