//! Running CRIU: its scratch directory, its cache, and the cause of its failure.

use std::{
    fs, io,
    os::{
        fd::AsRawFd,
        unix::{fs::chown, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use cubelet_sandbox_core::{Error, Result, adapter::CheckpointDirs};
use rustix::{
    fs::CWD,
    io::{FdFlags, fcntl_setfd},
    process::Pid,
    thread::{self, CapabilitySet},
};
use tempfile::TempDir;

use super::{
    Criu, IMAGES,
    rpc::{Client, Dump, Event},
    size_limit,
};
use crate::{
    container::{Sandbox, mounts::open_dir},
    step::Step,
};

pub(super) const LOG: &str = "criu.log";
/// CRIU's cache, in `XDG_RUNTIME_DIR`.
const CACHE: &str = "criu.kdat";

/// A directory in the stage for one run of CRIU, which keeps its cache only on a tmpfs.
pub(super) struct Scratch(TempDir);

impl Scratch {
    pub(super) fn new(sandbox: &Sandbox, criu: &Criu) -> Result<Self> {
        let make = || -> io::Result<Self> {
            let (dir, root) = (TempDir::new_in(&sandbox.stage)?, Some(sandbox.users.first_id));
            chown(&dir, root, root)?;
            if let Some(cache) = cubelet_tree::if_exists(fs::read(criu.cache_of_this_boot()?))? {
                fs::write(dir.path().join(CACHE), cache)?;
                chown(dir.path().join(CACHE), root, root)?;
            }
            Ok(Self(dir))
        };
        make().step(|| "cannot make a directory for CRIU")
    }

    pub(super) fn path(&self) -> &Path {
        self.0.path()
    }

    /// Has CRIU probe the kernel unless it has since the boot. That needs the host's privileges.
    pub(super) fn fill_cache(&self, sandbox: &Sandbox, criu: &Criu) -> Result<()> {
        match self.path().join(CACHE).exists() {
            true => Ok(()),
            false => self.run(sandbox, criu, &["check", "--unprivileged"], |_| Ok(())),
        }
    }

    pub(super) fn dump(
        &self,
        sandbox: &Sandbox,
        criu: &Criu,
        dirs: &CheckpointDirs,
        dump: Dump<'_>,
    ) -> Result<()> {
        let lost = || "cannot reach CRIU";
        let (images, scratch) = (
            open_dir(CWD, dirs.state.join(IMAGES)).step(lost)?,
            open_dir(CWD, self.path()).step(lost)?,
        );
        let (client, server) = Client::pair().step(lost)?;
        fcntl_setfd(&server, FdFlags::empty()).step(lost)?;
        self.run(sandbox, criu, &["swrk", &server.as_raw_fd().to_string()], move |pid| {
            drop(server);
            client.dump(images.as_raw_fd(), scratch.as_raw_fd(), dump).step(lost)?;
            let watched = size_limit::watch(dirs, pid, sandbox.users.first_id, &client.0);
            match client.next() {
                Ok(Event::Done) => watched.step(|| "cannot limit CRIU"),
                _ => Err(self.failure()),
            }
        })
    }

    /// Runs CRIU with the host's privileges, as the user who owns the sandbox's user namespace. That
    /// user may read the limits of its processes, even on a host with no `CAP_SYS_RESOURCE`.
    fn run(
        &self,
        sandbox: &Sandbox,
        criu: &Criu,
        words: &[&str],
        meanwhile: impl FnOnce(Pid) -> Result<()>,
    ) -> Result<()> {
        let (mut command, owner) = (criu.command(self.path()), sandbox.users.first_id);
        // SAFETY: the closure makes only system calls.
        unsafe { command.args(words).pre_exec(move || become_privileged_user(owner)) };
        let before = fs::read(self.path().join(CACHE)).ok();
        let mut child =
            command.spawn().step(|| format!("cannot run {}", criu.program.display()))?;
        let outcome = meanwhile(Pid::from_child(&child));
        let _ = child.wait();
        let after = fs::read(self.path().join(CACHE)).ok();
        if let Some(cache) = after.filter(|after| Some(after) != before.as_ref()) {
            let _ = criu.keep_cache(&cache);
        }
        outcome
    }

    /// The first errors in the log. Later ones only follow from them.
    pub(super) fn failure(&self) -> Error {
        let log = fs::read(self.path().join(LOG)).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let errors = log.lines().filter_map(|line| line.split_once("Error (")?.1.split_once("): "));
        let errors = errors.map(|(_, text)| text).filter(|text| !is_harmless(text));
        let mut causes = Vec::from_iter(errors.take(3).map(|text| format!("{:.300}", text.trim())));
        causes.dedup();
        match causes.is_empty() {
            true => {
                Error::precondition("CRIU ended with no message: it may have run out of memory")
            }
            false => Error::precondition(format_args!("CRIU says {:?}", causes.join("; "))),
        }
    }
}

/// CRIU reports that it may not raise its limit on files, or suspend a filter, and needs neither.
fn is_harmless(error: &str) -> bool {
    error.contains("RLIMIT_NOFILE") || (error.contains("suspend") && error.contains("seccomp"))
}

impl Criu {
    /// CRIU with none of the daemon's environment.
    pub(super) fn command(&self, scratch: &Path) -> Command {
        let mut command = Command::new(&self.program);
        command.env_clear().env("PATH", cubelet_tree::SYSTEM_PATH).env("XDG_RUNTIME_DIR", scratch);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    /// CRIU notices a cache of another build of itself, but not one of another kernel.
    fn cache_of_this_boot(&self) -> io::Result<PathBuf> {
        Ok(self.cache.join(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim()))
    }

    fn keep_cache(&self, content: &[u8]) -> io::Result<()> {
        let _ = fs::remove_dir_all(&self.cache);
        fs::create_dir_all(&self.cache)?;
        let file = tempfile::NamedTempFile::new_in(&self.cache)?;
        fs::write(&file, content)?;
        Ok(file.persist(self.cache_of_this_boot()?).map(drop)?)
    }
}

fn become_privileged_user(id: u32) -> io::Result<()> {
    let (user, mut sets) = (rustix::process::Uid::from_raw(id), thread::capabilities(None)?);
    thread::set_keep_capabilities(true)?;
    thread::set_thread_res_uid(user, user, user)?;
    (sets.effective, sets.inheritable) = (sets.permitted, sets.permitted);
    thread::set_capabilities(None, sets)?;
    let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in all.filter(|capability| sets.permitted.contains(*capability)) {
        thread::configure_capability_in_ambient_set(capability, true)?;
    }
    Ok(())
}
