//! Settles what a process is to be before a runtime starts it, for runtimes know no user names, and
//! have no one way to say that a program is missing.

use std::os::{
    fd::{AsRawFd, RawFd},
    unix::net::UnixStream,
};

use cubelet_guest::ExecFailure;
use cubelet_sandbox_core::{Error, Result, adapter::Command};
use nix::sched::CloneFlags;
use rustix::process::WaitOptions;

use super::bundle::reap;
use crate::{
    OciProcess,
    container::{Privileges, Sandbox, privileges, program},
    step::Step,
    sys,
    wire::{self, Inbox, Received},
};

pub(super) type Plan = Result<OciProcess, ExecFailure>;

/// Has a child `enter` the container's files with the descriptors in `keep`, give up its privileges,
/// and look around. It runs nothing of the container's.
pub(super) fn make(
    sandbox: &Sandbox,
    keep: &[RawFd],
    enter: impl FnOnce() -> Result<()>,
    command: &Command,
    privileges: &Privileges,
    log_in: bool,
) -> Result<Plan> {
    let (ours, theirs) = UnixStream::pair().step(|| "cannot make a socket")?;
    let keep = [keep, &[theirs.as_raw_fd(), sandbox.users.namespace.as_raw_fd()]].concat();
    let child = sys::fork(CloneFlags::CLONE_NEWNS, None, &keep, || {
        let plan = enter().and_then(|()| {
            privileges::become_container_root(sandbox, privileges)?;
            sys::close_all_but(&[theirs.as_raw_fd()]).step(|| "cannot close files")?;
            match log_in {
                true => look_around(&program::logged_in(command)?, privileges),
                false => look_around(command, privileges),
            }
        });
        i32::from(wire::send_message(&theirs, &plan, &[]).is_err())
    });
    let child = child.step(|| "cannot start a process")?;
    drop(theirs);
    let answer = Inbox::default().receive(&ours);
    reap(child, WaitOptions::empty());
    match answer? {
        Received::Message(plan) => plan,
        _ => Err(Error::internal("cannot look up the user and the program")),
    }
}

fn look_around(command: &Command, privileges: &Privileges) -> Result<Plan> {
    let account = program::take_place(command, privileges)?;
    let env = program::environment(command, &account);
    let argv = match command.argv.is_empty() {
        true => Ok(Vec::new()),
        false => cubelet_guest::resolve(&command.argv, &env),
    };
    Ok(argv.map(|argv| OciProcess {
        argv,
        env,
        working_dir: command.working_dir.clone(),
        terminal: command.terminal,
        ..privileges.process_of(&account)
    }))
}
