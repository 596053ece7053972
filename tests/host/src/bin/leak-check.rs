//! Runs a command, and fails if it leaves anything on the machine: for scripts, and for work by hand.

use std::process::{Command, ExitCode};

use cubelet_test_host::Inventory;

const USAGE: &str = "Usage: leak-check [--ignore TEXT]... COMMAND [ARG...]";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (mut rest, mut before) = (&arguments[..], Inventory::take());
    while let [flag, text, more @ ..] = rest
        && flag == "--ignore"
    {
        (rest, before) = (more, before.ignoring(text));
    }
    let [program, arguments @ ..] = rest else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    let status = Command::new(program).args(arguments).status();
    if !status.unwrap_or_else(|error| panic!("cannot run {program}: {error}")).success() {
        return ExitCode::FAILURE;
    }
    before.assert_nothing_leaked();
    ExitCode::SUCCESS
}
