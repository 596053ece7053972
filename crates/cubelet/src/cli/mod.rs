//! The command line.

mod apply;
mod archive;
mod attach;
mod claim;
mod cleanup;
mod completions;
mod connect;
mod copy;
mod daemon;
mod describe;
mod doctor;
mod drain;
mod environment;
mod events;
mod exec;
mod failure;
mod image;
mod key;
mod lifecycle;
mod list;
mod logs;
mod man;
mod output;
mod port_forward;
mod progress;
mod reset;
mod run;
mod scale;
mod shutdown;
mod snapshot;
mod stats;
mod sys;
mod target;
mod update;
mod values;

use std::{path::PathBuf, process::ExitCode};

use clap::{Args, CommandFactory, Parser, Subcommand, error::ErrorKind as Usage};
use cubelet_engine::SandboxRef;
use cubelet_sandbox_core::{Context, DEFAULT_NAMESPACE, Error, object::Kind};

use self::failure::{Failure, OWN_FAILURE, Outcome};

/// Runs programs in isolated sandboxes.
#[derive(Debug, Parser)]
#[command(name = "cubelet", version, args_override_self = true)]
struct Cli {
    #[command(flatten)]
    globals: Globals,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Global options")]
struct Globals {
    /// The daemon's socket [env: CUBELET_SOCKET] [default: /run/cubelet/cubelet.sock]
    #[arg(long, global = true, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The namespace of the sandboxes [default: default]
    #[arg(short, long, global = true)]
    namespace: Option<String>,
}

impl Globals {
    /// A sandbox by its name or ID, with or without the kind that `apply` prints before it.
    fn target(&self, name: &str) -> SandboxRef {
        let with_kind = name.split_once('/').filter(|(kind, _)| kind.parse() == Ok(Kind::Sandbox));
        let name = with_kind.map_or(name, |(_, name)| name);
        SandboxRef::new(self.namespace.clone().unwrap_or_default(), name)
    }

    /// The namespace to list, which is empty for all of them.
    fn scope(&self, all: bool) -> String {
        let namespace = self.namespace.as_deref().filter(|namespace| !namespace.is_empty());
        if all { "" } else { namespace.unwrap_or(DEFAULT_NAMESPACE) }.to_owned()
    }
}

// Only the flags of the command that is named are built, which starts each sooner.
#[derive(Debug, Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run a program in a new sandbox
    Run(Box<run::Run>),
    /// Run a command in a running sandbox
    Exec(exec::Exec),
    /// Make, change or delete what Kubernetes manifests declare
    Apply(apply::Apply),
    /// List sandboxes, or objects of another kind
    #[command(aliases = ["ps", "get"])]
    Ls(list::List),
    /// Describe a sandbox or another object, with its recent events
    #[command(alias = "describe")]
    Inspect(describe::Inspect),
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
    Scale(scale::Scale),
    /// Freeze sandboxes
    Pause(lifecycle::Names),
    /// Thaw paused sandboxes
    #[command(alias = "unpause")]
    Resume(lifecycle::Names),
    /// Change a sandbox's limits, image, labels or network rules in place
    Update(Box<update::Update>),
    /// Save a sandbox's files, but not its memory or volumes
    Snapshot(snapshot::Snapshot),
    /// Start a new sandbox from a snapshot or a template
    Clone(snapshot::CloneCommand),
    /// Write a snapshot as an OCI image
    Export(snapshot::Export),
    /// Take ready sandboxes out of a SandboxSet
    Claim(claim::Claim),
    /// Pull, import, list, pin and remove images
    Image(image::ImageCommand),
    /// Make, list and revoke keys to the E2B API
    #[command(subcommand)]
    Key(key::KeyCommand),
    /// Print what happened to sandboxes
    Events(events::Events),
    /// Show what sandboxes use of CPU, memory, disk and network
    Stats(stats::Stats),
    /// Collect dead containers, images and orphans now
    Gc(cleanup::Gc),
    /// Show where the disk space is
    Df(cleanup::Df),
    /// End every sandbox gracefully, and start none until told to
    Drain(drain::Drain),
    /// Stop the daemon, and delete every sandbox and all of Cubelet's state
    Reset(reset::Reset),
    /// Run the daemon
    Serve(Box<daemon::Serve>),
    /// Check that this machine can run sandboxes
    Doctor(doctor::Doctor),
    /// Print a shell's completion script
    Completions(completions::Completions),
    /// Write the man pages
    #[command(hide = true)]
    Man(man::Man),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let (outcome, runs_program) = match Cli::try_parse() {
        Ok(Cli { globals, command }) => {
            let runs_program = matches!(command, Command::Run(_) | Command::Exec(_));
            (dispatch(command, &globals), runs_program)
        }
        Err(error) => usage(&error),
    };
    outcome.unwrap_or_else(|failure| failure.report(if runs_program { OWN_FAILURE } else { 1 }))
}

fn dispatch(command: Command, globals: &Globals) -> Outcome {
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
        Command::Pause(names) => block_on(names.set_paused(globals, true)),
        Command::Resume(names) => block_on(names.set_paused(globals, false)),
        Command::Update(update) => block_on(update.run(globals)),
        Command::Snapshot(snapshot) => block_on(snapshot.run(globals)),
        Command::Clone(clone) => block_on(clone.run(globals)),
        Command::Export(export) => block_on(export.run(globals)),
        Command::Claim(claim) => block_on(claim.run(globals)),
        Command::Image(image) => block_on(image.run(globals)),
        Command::Key(key) => block_on(key.run(globals)),
        Command::Events(events) => block_on(events.run(globals)),
        Command::Stats(stats) => block_on(stats.run(globals)),
        Command::Gc(gc) => block_on(gc.run(globals)),
        Command::Df(df) => block_on(df.run(globals)),
        Command::Drain(drain) => block_on(drain.run(globals)),
        Command::Reset(reset) => reset.run(globals),
        Command::Serve(serve) => serve.run(globals),
        Command::Doctor(doctor) => block_on(doctor.run(globals)),
        Command::Completions(completions) => completions.run(),
        Command::Man(man) => man.run(),
    }
}

fn block_on(command: impl Future<Output = Outcome>) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.context(|| "cannot start")?;
    let outcome = runtime.block_on(command);
    // A thread may be stuck in a read of standard input, or a write to a pipe that nobody reads.
    runtime.shutdown_background();
    outcome
}

/// Prints help, or turns a mistake in the arguments into one line.
fn usage(error: &clap::Error) -> (Outcome, bool) {
    let bare = error.kind() == Usage::DisplayHelpOnMissingArgumentOrSubcommand;
    if bare || !error.use_stderr() {
        let _ = error.print();
        return (Ok(ExitCode::from(u8::from(bare))), false);
    }
    let matches = Cli::command().ignore_errors(true).try_get_matches().ok();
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
    fn the_flags_are_consistent() {
        Cli::command().debug_assert();
    }

    /// A doc comment on a struct of flags would take the place of its command's summary.
    #[test]
    fn building_a_commands_flags_leaves_its_summary() {
        let summaries = |cli: &clap::Command| {
            let commands = cli.get_subcommands().filter(|each| each.get_name() != "help");
            Vec::from_iter(commands.map(|each| each.get_about().map(ToString::to_string)))
        };
        let mut cli = Cli::command();
        let before = summaries(&cli);
        cli.build();
        assert_eq!(summaries(&cli), before);
    }

    #[test]
    fn a_mistake_is_one_line_with_its_tip() {
        let line = |args: &[&str]| one_line(&Cli::try_parse_from(args).unwrap_err());
        assert_eq!(
            line(&["cubelet", "run", "--memroy", "1g", "host"]),
            "unexpected argument '--memroy' found (a similar argument exists: '--memory')"
        );
        assert!(line(&["cubelet", "logs"]).ends_with("not provided: <NAME>"));
    }
}
