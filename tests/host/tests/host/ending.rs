//! However a host ends, nothing of it stays. An outer host plays the real machine.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};

use cubelet_test_host::{Inventory, eventually, isolated, sh};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::{PRIVATE_HOST, is_subject, subject};

/// Leaves what is hardest to remove, then writes the name of its loop device to `$READY`.
const MESS: &str = r#"
    cd "$CUBELET_TEST_SCRATCH"
    mkdir busy; mount -t tmpfs tmpfs busy
    truncate -s 1M disk; device=$(losetup --find --show disk)
    (cd busy; exec setsid sleep 1000) &
    if cd /sys/fs/cgroup/freezer 2>/dev/null; then
        mkdir -p a/b; echo $! >a/b/cgroup.procs
        echo FROZEN | tee a/freezer.state a/b/freezer.state
        until grep -q FROZEN a/b/freezer.state; do sleep 0.01; done
    else
        cd /sys/fs/cgroup; mkdir -p a/b; echo $! >a/b/cgroup.procs; echo 1 >a/cgroup.freeze
    fi
    echo "${device#/dev/} $CUBELET_TEST_SCRATCH" >"$READY.new"; mv "$READY.new" "$READY"
"#;

/// Starts `command`, which makes the mess, then has `end` end it.
fn assert_all_is_removed(scratch: &Path, command: &mut Command, end: impl FnOnce(Child)) {
    let ready = scratch.join("ready");
    let before = Inventory::take().watching(std::env::temp_dir());
    let child = command.env("READY", &ready).process_group(0).spawn().unwrap();
    eventually("the mess is made", || ready.exists());
    end(child);
    before.assert_nothing_leaked();

    let note = std::fs::read_to_string(&ready).unwrap();
    let (device, its_scratch) = note.trim().split_once(' ').unwrap();
    let backing_file = format!("/sys/block/{device}/loop/backing_file");
    eventually("the loop device is free", || {
        !std::fs::read_to_string(&backing_file).is_ok_and(|file| file.starts_with(its_scratch))
    });
    std::fs::remove_file(ready).unwrap();
}

fn host_that_makes_a_mess(then: &str) -> Command {
    let mut command = Command::new(PRIVATE_HOST);
    command.args(["sh", "-ec", &format!("{MESS} {then}")]);
    command
}

fn signal_group(child: &Child, signal: Signal) {
    killpg(Pid::from_raw(child.id() as i32), signal).unwrap();
}

#[test]
fn a_command_that_exits_leaves_nothing() {
    isolated(|scratch| {
        assert_all_is_removed(scratch, &mut host_that_makes_a_mess("exit 3"), |mut host| {
            assert_eq!(host.wait().unwrap().code(), Some(3));
        });
    });
}

#[test]
fn an_interrupted_command_leaves_nothing() {
    isolated(|scratch| {
        for signal in [Signal::SIGINT, Signal::SIGTERM] {
            let mut command = host_that_makes_a_mess("trap '' INT TERM; sleep 1000");
            assert_all_is_removed(scratch, &mut command, |mut host| {
                signal_group(&host, signal);
                assert_eq!(host.wait().unwrap().code(), Some(128 + signal as i32));
            });
        }
    });
}

#[test]
fn a_test_whose_process_group_is_killed_leaves_nothing() {
    isolated(|scratch| {
        if is_subject() {
            sh(&format!("{MESS} sleep 1000"));
        } else {
            // Without this, the subject would take the outer host for its own.
            let mut command = subject();
            command.env_remove("CUBELET_TEST_HOST_TEST");
            assert_all_is_removed(scratch, &mut command, |mut test| {
                signal_group(&test, Signal::SIGKILL);
                test.wait().unwrap();
            });
        }
    });
}

#[test]
fn a_hosts_cgroups_are_below_the_callers() {
    isolated(|_| {
        let hierarchy = if crate::is_pure_v2() { "/sys/fs/cgroup" } else { "/sys/fs/cgroup/pids" };
        // On v2 the caller's cgroup has a process in it, so it cannot pass on controllers as it is.
        let found = sh(&format!(
            "mkdir {hierarchy}/caller; echo $$ >{hierarchy}/caller/cgroup.procs
             echo 20 >{hierarchy}/caller/pids.max
             '{PRIVATE_HOST}' sh -c 'echo started; for i in $(seq 30); do sleep 1000 & done; echo all' || true"
        ));
        assert_eq!(found, "started");
    });
}
