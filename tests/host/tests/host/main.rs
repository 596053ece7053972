//! The throw-away host and the leak check, on the real kernel.

mod command;
mod ending;
mod harness;
mod helpers;
mod inside;
mod leaks;

use std::process::{Command, Output};

const PRIVATE_HOST: &str = env!("CARGO_BIN_EXE_private-host");
const SUBJECT: &str = "CUBELET_TEST_IS_SUBJECT";

/// Tests of how tests fail run themselves again, as the subject, and watch.
fn is_subject() -> bool {
    std::env::var_os(SUBJECT).is_some()
}

fn subject() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]).env(SUBJECT, "1");
    command
}

fn all_text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

fn panic_message(action: impl FnOnce()) -> String {
    let payload = std::panic::catch_unwind(std::panic::AssertUnwindSafe(action)).unwrap_err();
    *payload.downcast::<String>().unwrap()
}

#[track_caller]
fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

fn is_pure_v2() -> bool {
    std::fs::exists("/sys/fs/cgroup/cgroup.controllers").unwrap()
}
