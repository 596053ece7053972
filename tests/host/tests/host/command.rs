//! The `private-host` program.

use std::io::Write;
use std::process::{Command, Output, Stdio};

use crate::{PRIVATE_HOST, all_text, assert_contains};

fn private_host(args: &[&str]) -> Output {
    Command::new(PRIVATE_HOST).args(args).output().unwrap()
}

#[test]
fn input_arguments_environment_and_directory_reach_the_command() {
    let mut host = Command::new(PRIVATE_HOST)
        .args(["sh", "-c", r#"cat; echo "$0|$GREETING|$PWD""#, "a $b 'c'"])
        .env("GREETING", "hello")
        .current_dir("/usr")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    host.stdin.take().unwrap().write_all(b"input|").unwrap();
    assert_eq!(all_text(&host.wait_with_output().unwrap()), "input|a $b 'c'|hello|/usr\n");
}

#[test]
fn exit_codes_are_a_shells() {
    for (args, code, message) in [
        (&["sh", "-c", "kill -KILL $$"][..], 137, ""),
        (&["sh", "-c", "kill -40 $$"], 125, "real-time signal"),
        (&["no-such-program"], 127, "no-such-program"),
        (&["/etc/passwd"], 126, "/etc/passwd"),
        (&["--timeout", "0.1", "sleep", "1000"], 124, "timed out"),
        (&["--timeout", "-1", "true"], 2, "--timeout takes seconds"),
        (&["--wrong", "true"], 2, "--wrong"),
        (&[], 2, "name a command"),
    ] {
        let output = private_host(args);
        assert_eq!(output.status.code(), Some(code), "{args:?}: {}", all_text(&output));
        assert_contains(&all_text(&output), message);
    }
}

#[test]
fn the_unified_hierarchy_can_be_hidden_on_a_hybrid_machine() {
    let listing = ["ls", "/sys/fs/cgroup"];
    let all = all_text(&private_host(&listing));
    let hidden = all_text(&private_host(&[&["--hide-unified"], &listing[..]].concat()));
    assert_contains(&hidden, "memory");
    assert_eq!(hidden, all.replace("unified\n", ""));
    assert_eq!(all.contains("unified\n"), std::fs::exists("/sys/fs/cgroup/unified").unwrap());
}
