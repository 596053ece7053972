//! `cubelet completions`.

use std::process::ExitCode;

use clap::{Args, CommandFactory};
use clap_complete::Shell;
use cubelet_sandbox_core::log::Channel;

use super::{Cli, failure::Outcome, output};

#[derive(Debug, Args)]
pub(super) struct Completions {
    /// The shell
    shell: Shell,
}

impl Completions {
    pub(super) fn run(self) -> Outcome {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "cubelet", &mut script);
        output::write(Channel::Stdout, &script)?;
        Ok(ExitCode::SUCCESS)
    }
}
