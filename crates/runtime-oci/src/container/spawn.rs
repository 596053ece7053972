//! Forking a monitor's child for a job.

use std::{
    fs::{self, File},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::Path,
};

use cubelet_sandbox_core::{
    Result,
    adapter::{Attempt, CheckpointDirs, FileOperation},
};
use nix::sched::{CloneFlags, setns, unshare};
use rustix::{
    fs::{CWD, Mode},
    process::{self, Pid, Signal},
};

use super::{
    Filesystem, Namespaces, NewCommand, NewContainer, Privileges, Sandbox, SavedContainer,
    checkpoint::{self, Criu},
    external::{proxy, relay, resolve, start},
    files,
    filesystem::{pivot, pivot_and_report},
    limit_files::LimitFiles,
    mounts::{Root, open_dir},
    privileges::{confine, enter_user_namespace},
    program,
    progress::{OpenNamespaces, Progress, exit_code, in_child, intercept_calls},
    waiter,
};
use crate::{
    ExternalRuntime,
    cgroup::{Cgroup, fork_into},
    external::Kernel,
    intercept::volume_guard::VolumeGuard,
    protocol::Direction,
    step::Step,
    sys,
    wire::FrameReader,
};

/// The job of a child that enters a container and gives up its privileges.
pub(crate) enum Job<'a> {
    Container(NewContainer<'a>),
    Exec {
        new: NewCommand<'a>,
        guards_set_id: bool,
        has_waiter: bool,
    },
    Files {
        container: &'a Namespaces,
        user: &'a str,
        operation: &'a FileOperation,
        privileges: &'a Privileges,
    },
    Copy {
        files: Files<'a>,
        direction: Direction,
        path: &'a str,
        user: &'a str,
    },
}

/// Where a copy finds a container's files.
#[derive(Clone, Copy)]
pub(crate) enum Files<'a> {
    Mounted(&'a Namespaces),
    Unmounted(&'a Filesystem),
}

/// The job of a child that stays the host's root, in a mount namespace of its own.
#[derive(Clone, Copy)]
pub(crate) enum ExternalJob<'a> {
    /// Has an OCI runtime start a container.
    Container(NewContainer<'a>, &'a ExternalRuntime),
    /// Represents a container that another daemon runs.
    Proxy(NewContainer<'a>, Kernel),
    /// Prints a command with its user and program looked up.
    Resolve(NewCommand<'a>),
    /// Has an OCI runtime start a command, and represents that.
    Relay(NewCommand<'a>, &'a ExternalRuntime, &'a Attempt),
    Save(&'a SavedContainer<'a>),
    /// Starts a container from a checkpoint.
    Restore(NewContainer<'a>, (&'a Criu, &'a CheckpointDirs)),
}

const CANNOT_FORK: &str = "cannot start a process (the container has ended, or is at a limit)";

/// A child's PID, and the socket of its [`Progress`](super::Progress).
type Child = (Pid, UnixStream);

/// Forks a child for `job` in `cgroup`.
pub(crate) fn spawn(sandbox: &Sandbox, job: &Job<'_>, cgroup: Option<&Cgroup>) -> Result<Child> {
    let (new, needed) = match job {
        Job::Container(new) => (
            CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID,
            Vec::from_iter(new.guard.map(AsFd::as_fd)),
        ),
        Job::Copy { files: Files::Unmounted(_), .. } => (CloneFlags::CLONE_NEWNS, Vec::new()),
        Job::Exec { new: NewCommand { namespaces: container, .. }, .. }
        | Job::Files { container, .. }
        | Job::Copy { files: Files::Mounted(container), .. } => {
            (CloneFlags::empty(), container.fds())
        }
    };
    let work = |monitor: &UnixStream| run(sandbox, job, monitor);
    // SAFETY: `needed` has the job's descriptors, except a PID namespace, which only the parent uses.
    let start = |cgroup, work: &dyn Fn(&UnixStream) -> Result<i32>| unsafe {
        fork(sandbox, cgroup, new, &needed, work)
    };
    match job {
        Job::Exec { new, has_waiter: true, .. } => {
            let wait = |monitor: &UnixStream| {
                let command = fork_into(cgroup, CloneFlags::empty(), |joined| {
                    exit_code(
                        joined.and_then(|()| start_session()).and_then(|()| work(monitor)),
                        monitor,
                    )
                });
                waiter::run(command.step(|| CANNOT_FORK)?, new.namespaces, monitor)
            };
            in_pid_namespace(&new.namespaces.pid, || start(None, &wait))
        }
        Job::Exec { new, .. } => in_pid_namespace(&new.namespaces.pid, || start(cgroup, &work)),
        _ => start(cgroup, &work),
    }
}

/// Forks a child for `job` in `cgroup`. The child dies with the monitor.
pub(crate) fn spawn_external(
    sandbox: &Sandbox,
    job: ExternalJob<'_>,
    cgroup: Option<&Cgroup>,
) -> Result<Child> {
    let needed = match job {
        ExternalJob::Container(new, _)
        | ExternalJob::Proxy(new, _)
        | ExternalJob::Restore(new, _) => new.guard.map(AsFd::as_fd),
        ExternalJob::Save(saved) => Some(saved.lock),
        ExternalJob::Resolve(new) | ExternalJob::Relay(new, ..) => {
            Some(new.namespaces.mount.as_fd())
        }
    };
    let work = |monitor: &UnixStream| {
        let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
        let _ = rustix::thread::set_name(c"cubelet-runtime");
        match job {
            ExternalJob::Container(new, runtime) => start::run(sandbox, new, runtime, monitor),
            ExternalJob::Proxy(new, kernel) => proxy::run(sandbox, new, kernel, monitor),
            ExternalJob::Save(saved) => checkpoint::save(sandbox, saved, monitor),
            ExternalJob::Restore(new, from) => checkpoint::restore(sandbox, new, from, monitor),
            ExternalJob::Resolve(new) => resolve::print(sandbox, new, monitor),
            ExternalJob::Relay(new, runtime, run) => {
                relay::run(sandbox, new, runtime, run, monitor)
            }
        }
    };
    // SAFETY: of a container's namespaces, these jobs enter only the mount namespace.
    unsafe { fork(sandbox, cgroup, CloneFlags::CLONE_NEWNS, needed.as_slice(), work) }
}

/// # Safety
///
/// `work` uses no descriptor of the monitor's but `needed` and the sandbox's user namespace.
unsafe fn fork(
    sandbox: &Sandbox,
    cgroup: Option<&Cgroup>,
    namespaces: CloneFlags,
    needed: &[BorrowedFd<'_>],
    work: impl Fn(&UnixStream) -> Result<i32>,
) -> Result<Child> {
    let (ours, theirs) = UnixStream::pair().step(|| "cannot make a socket")?;
    let own = [theirs.as_fd(), sandbox.users.namespace.as_fd()];
    let keep = Vec::from_iter(needed.iter().chain(&own).map(AsRawFd::as_raw_fd));
    let forked = fork_into(cgroup, namespaces, |joined| {
        let run = || {
            joined?;
            start_session()?;
            // A daemon's protection from the OOM killer is not for its sandboxes.
            let _ = fs::write("/proc/self/oom_score_adj", "0");
            work(&theirs)
        };
        // SAFETY: a forked child has one thread, and the caller vouches for `work`.
        unsafe { sys::keep_only(&keep, || exit_code(run(), &theirs)) }
    });
    let pid = forked.step(|| CANNOT_FORK)?;
    ours.set_nonblocking(true).step(|| "cannot set up a socket")?;
    Ok((pid, ours))
}

fn start_session() -> Result<()> {
    process::setsid().map(drop).step(|| "cannot start a session")
}

/// Entering a PID namespace affects only later children.
pub(super) fn in_pid_namespace<T>(
    namespace: &OwnedFd,
    fork: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let own = File::open("/proc/self/ns/pid").step(|| "cannot open a namespace")?;
    setns(namespace, CloneFlags::CLONE_NEWPID).step(|| "cannot enter the container")?;
    let forked = fork();
    setns(own, CloneFlags::CLONE_NEWPID).step(|| "cannot leave the container")?;
    forked
}

/// The child's main function. Returns only if it fails to enter the container.
fn run(sandbox: &Sandbox, job: &Job<'_>, monitor: &UnixStream) -> Result<i32> {
    process::umask(Mode::empty());
    let privileges = match *job {
        Job::Container(new) => Privileges::of(new.config),
        Job::Exec { new, guards_set_id, .. } => {
            new.namespaces.enter()?;
            intercept_calls(sandbox.filter.interception(guards_set_id), monitor)?;
            new.privileges.clone()
        }
        Job::Files { container, privileges, .. } => {
            container.enter().map(|()| privileges.clone())?
        }
        Job::Copy { files: Files::Mounted(container), .. } => {
            container.enter().map(|()| Privileges::of_copy())?
        }
        Job::Copy { files: Files::Unmounted(files), .. } => {
            pivot_and_report(files.mount_again(sandbox)?.0, monitor)?;
            Privileges::of_copy()
        }
    };
    match *job {
        Job::Container(new) => build_container(sandbox, new, monitor)?,
        _ => enter_user_namespace(&sandbox.users)?,
    }
    confine(sandbox.filter, &privileges)?;
    process::umask(Mode::from_raw_mode(0o022));
    let finish = || match *job {
        Job::Container(new) => program::run_first(new.config, sandbox.criu.is_some(), monitor),
        Job::Exec { new: NewCommand { command, log_in, .. }, .. } => match log_in {
            true => program::run_command(&program::logged_in(command)?, &privileges, monitor),
            false => program::run_command(command, &privileges, monitor),
        },
        Job::Files { user, operation, .. } => files::serve(user, operation, &privileges, monitor),
        Job::Copy { direction, path, user, .. } => {
            files::copy(direction == Direction::In, Path::new(path), user, monitor)
        }
    };
    // SAFETY: a forked child has one thread, and `finish` takes no descriptor from the job.
    unsafe { sys::keep_only(&[monitor.as_raw_fd()], || exit_code(finish(), monitor)) }
}

/// Makes a container around the caller, which becomes the sandbox's root.
fn build_container(sandbox: &Sandbox, new: NewContainer<'_>, monitor: &UnixStream) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWCGROUP).step(|| "cannot make a cgroup namespace")?;
    let proc = open_dir(CWD, "/proc").step(|| "cannot open /proc")?;
    pivot(mount_container(sandbox, new, None, monitor)?.0)?;
    // CRIU saves only from a mount namespace that belongs to the user namespace. A guard's marks
    // stay on the mounts that such a copy is made from, so then it has to come first, and costs a fork.
    let mut needs_copy = sandbox.criu.is_some();
    if new.guard.is_some() && std::mem::take(&mut needs_copy) {
        enter_copy_of_mounts(sandbox, &proc)?;
    }
    guard_volumes(new.guard, &proc)?;
    intercept_calls(sandbox.filter.interception(new.guard.is_some()), monitor)?;
    enter_user_namespace(&sandbox.users)?;
    if needs_copy {
        unshare(CloneFlags::CLONE_NEWNS).step(|| "cannot make a mount namespace")?;
    }
    OpenNamespaces::own(&proc)?.hand_over(monitor)
}

/// Moves the host's root into a copy of its mount namespace that belongs to the sandbox.
fn enter_copy_of_mounts(sandbox: &Sandbox, proc: &OwnedFd) -> Result<()> {
    let doing = || "cannot make a mount namespace";
    let (ours, theirs) = UnixStream::pair().step(doing)?;
    in_child(CloneFlags::empty(), || {
        enter_user_namespace(&sandbox.users)?;
        unshare(CloneFlags::CLONE_NEWNS).step(doing)?;
        OpenNamespaces::own(proc)?.hand_over(&theirs)
    })?;
    let mut reader = FrameReader::default();
    reader.receive::<Progress>(&ours)?;
    let copy = reader.take_fds().into_iter().next().ok_or(rustix::io::Errno::BADF).step(doing)?;
    setns(copy, CloneFlags::CLONE_NEWNS).step(doing)
}

/// Mounts all of a container. The caller is in its PID and cgroup namespaces, and has its own mounts.
pub(super) fn mount_container(
    sandbox: &Sandbox,
    new: NewContainer<'_>,
    boot_id: Option<&str>,
    monitor: &UnixStream,
) -> Result<Root> {
    let NewContainer { config, cgroup, .. } = new;
    process::umask(Mode::empty());
    let limit_files = LimitFiles::mount(monitor)?;
    let root =
        Filesystem::of(config).mount(sandbox, cgroup, &config.command.working_dir, boot_id)?;
    limit_files.cover(&root, &sandbox.stage).map(|()| root)
}

/// Guards the volumes in the caller's mount namespace. `proc` is the host's.
pub(super) fn guard_volumes(guard: Option<&VolumeGuard>, proc: &OwnedFd) -> Result<()> {
    guard.map_or(Ok(()), |guard| guard.watch(proc, "self")).step(|| "cannot guard the volumes")
}
