//! Giving up all that a container must not have.

use std::io;

use cubelet_guest::Account;
use cubelet_sandbox_core::{Error, Result};
use nix::sched::{CloneFlags, setns};
use rustix::{
    io::Errno,
    process::{self, DumpableBehavior, Gid, Signal, Uid},
    thread::{self, CapabilitySet, CapabilitySets},
};

use super::Sandbox;
use crate::{
    step::{Step, from_user_io},
    user_ids::BLOCK,
};

/// Docker's set, without `NET_RAW` and `MKNOD`.
const CAPABILITIES: CapabilitySet = CapabilitySet::AUDIT_WRITE
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_CHROOT);

/// Turns the host's root into the container's, with its filter and capabilities. Only then may
/// the container's files be read.
pub(super) fn become_container_root(sandbox: &Sandbox) -> Result<()> {
    setns(&sandbox.users.namespace, CloneFlags::CLONE_NEWUSER)
        .step(|| "cannot enter the user namespace")?;
    set_ids(0, 0, &[0]).step(|| "cannot become the container's root")?;
    // While `CAP_SYS_ADMIN` is held the filter needs no `no_new_privs`, which would break `sudo`.
    sandbox.filter.install().step(|| "cannot install the seccomp filter")?;
    drop_capabilities().step(|| "cannot drop capabilities")
}

pub(super) fn look_up(user: &str) -> Result<Account> {
    let mut account = Account::look_up(user).map_err(from_user_io)?;
    if account.uid >= BLOCK || account.gid >= BLOCK {
        return Err(Error::invalid(format_args!(
            "the user {user:?} has IDs {}:{}, and a sandbox has only those below {BLOCK}: name another",
            account.uid, account.gid
        )));
    }
    account.groups.retain(|group| *group < BLOCK);
    Ok(account)
}

/// Any user but root loses all capabilities by this.
pub(super) fn become_user(account: &Account) -> Result<()> {
    let switch = || {
        thread::set_keep_capabilities(true)?;
        set_ids(account.uid, account.gid, &account.groups)?;
        thread::set_keep_capabilities(false)?;
        hold(if account.uid == 0 { CAPABILITIES } else { CapabilitySet::empty() })
    };
    switch().step(|| format!("cannot become user {}", account.uid))
}

/// A change of IDs resets whether a process can be traced, and whether it dies with its parent.
fn set_ids(uid: u32, gid: u32, groups: &[u32]) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    thread::set_thread_groups(&groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

fn drop_capabilities() -> io::Result<()> {
    let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in all.filter(|capability| !CAPABILITIES.contains(*capability)) {
        match thread::remove_capability_from_bounding_set(capability) {
            // The kernel knows no more.
            Err(Errno::INVAL) => break,
            other => other?,
        }
    }
    hold(CAPABILITIES)
}

fn hold(set: CapabilitySet) -> io::Result<()> {
    let sets =
        CapabilitySets { effective: set, permitted: set, inheritable: CapabilitySet::empty() };
    Ok(thread::set_capabilities(None, sets)?)
}
