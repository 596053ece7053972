//! The system calls that have no safe wrapper.

#![allow(unsafe_code)]

use std::{
    io::{self, Write},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
        unix::process::ExitStatusExt,
    },
    panic::{AssertUnwindSafe, catch_unwind},
    process::ExitStatus,
    ptr,
    time::Duration,
};

use nix::{
    errno::Errno,
    sched::CloneFlags,
    sys::signal::{SigHandler, SigSet, Signal},
};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    mount::MountAttrFlags,
    process::{Pid, PidfdFlags, WaitOptions, pidfd_open, waitpid},
    thread::{CapabilitySet, capabilities, set_capabilities},
};

const CLONE_INTO_CGROUP: u64 = 1 << 33;
/// The flags of `clone` that make a namespace.
pub(crate) const NAMESPACES: u32 = (libc::CLONE_NEWNS
    | libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET) as u32;

/// The kernel's `struct clone_args`.
#[repr(C)]
#[derive(Default)]
struct CloneArgs {
    flags: u64,
    pidfd: u64,
    child_tid: u64,
    parent_tid: u64,
    exit_signal: u64,
    stack: u64,
    stack_size: u64,
    tls: u64,
    set_tid: u64,
    set_tid_size: u64,
    cgroup: u64,
}

/// Returns twice, as `fork` does; in the child with `None`. Of `namespaces`, only the flags that
/// make a namespace count.
///
/// # Safety
///
/// `args` has no flag that shares anything with the child, and its pointers are valid. If the
/// process has other threads, the child may make only async-signal-safe calls.
unsafe fn clone3(namespaces: CloneFlags, mut args: CloneArgs) -> io::Result<Option<Pid>> {
    args.flags |= u64::from(namespaces.bits().cast_unsigned() & NAMESPACES);
    // A sibling has the caller's own.
    if args.flags & libc::CLONE_PARENT as u64 == 0 {
        args.exit_signal = libc::SIGCHLD as u64;
    }
    // SAFETY: `args` is valid for its size, and the caller vouches for its content.
    let pid = unsafe { libc::syscall(libc::SYS_clone3, ptr::from_ref(&args), size_of_val(&args)) };
    Ok(Pid::from_raw(Errno::result(pid)? as i32))
}

/// Fails if the process has another thread, whose locks a fork would copy.
pub(crate) fn require_one_thread() -> io::Result<()> {
    // This changes nothing, and the kernel refuses it if there are threads.
    match nix::sched::unshare(CloneFlags::CLONE_THREAD) {
        Err(Errno::EINVAL) => Err(io::Error::other("the process has several threads")),
        other => Ok(other?),
    }
}

/// Runs `child` in a copy of this process, which has new `namespaces`, starts in `cgroup` (of
/// cgroup v2), and exits with the result. Fails in a process that has several threads.
pub(crate) fn fork(
    namespaces: CloneFlags,
    cgroup: Option<BorrowedFd<'_>>,
    child: impl FnOnce() -> i32,
) -> io::Result<Pid> {
    require_one_thread()?;
    let (flags, cgroup) = cgroup.map_or((0, 0), |dir| (CLONE_INTO_CGROUP, dir.as_raw_fd() as u64));
    // SAFETY: nothing is shared, there is no pointer, and the process has one thread.
    let pid = unsafe { clone3(namespaces, CloneArgs { flags, cgroup, ..CloneArgs::default() }) }?;
    Ok(pid.unwrap_or_else(|| exit_with(child)))
}

/// Like [`fork`] with nothing new, for a caller under the seccomp filter, which has no `clone3`.
pub(crate) fn fork_plain(child: impl FnOnce() -> i32) -> io::Result<Pid> {
    require_one_thread()?;
    // SAFETY: the process has one thread.
    let pid = Pid::from_raw(Errno::result(unsafe { libc::fork() })?);
    Ok(pid.unwrap_or_else(|| exit_with(child)))
}

/// Like [`fork`] with nothing new, but the child's parent is the caller's.
pub(crate) fn fork_sibling(child: impl FnOnce() -> i32) -> io::Result<Pid> {
    require_one_thread()?;
    let args = CloneArgs { flags: libc::CLONE_PARENT as u64, ..CloneArgs::default() };
    // SAFETY: nothing is shared, there is no pointer, and the process has one thread.
    let pid = unsafe { clone3(CloneFlags::empty(), args) }?;
    Ok(pid.unwrap_or_else(|| exit_with(child)))
}

/// Exits with the result of `work`. Not even a panic returns to the caller.
fn exit_with(work: impl FnOnce() -> i32) -> ! {
    exit(catch_unwind(AssertUnwindSafe(work)).unwrap_or(125))
}

/// Starts a child in new `namespaces` that does nothing until it is killed, or its parent thread
/// ends. Returns its PID and a pidfd. Any thread may call this.
pub(crate) fn fork_idle(namespaces: CloneFlags) -> io::Result<(Pid, OwnedFd)> {
    let mut pidfd: RawFd = -1;
    let parent = rustix::process::getpid();
    let (flags, address) = (libc::CLONE_PIDFD as u64, ptr::from_mut(&mut pidfd) as u64);
    let args = CloneArgs { flags, pidfd: address, ..CloneArgs::default() };
    // SAFETY: nothing is shared, `pidfd` outlives the call, and the child makes only system calls.
    if let Some(pid) = unsafe { clone3(namespaces, args) }? {
        // SAFETY: the kernel has just stored a new descriptor there.
        return Ok((pid, unsafe { OwnedFd::from_raw_fd(pidfd) }));
    }
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
    while rustix::process::getppid() == Some(parent) {
        rustix::event::pause();
    }
    exit(0)
}

/// Waits up to `timeout` for `events` or a hang-up on one descriptor. Returns what has happened.
pub(crate) fn poll_one(
    fd: impl AsFd,
    events: PollFlags,
    timeout: Duration,
) -> io::Result<PollFlags> {
    let (mut fds, timeout) = ([PollFd::new(&fd, events)], Timespec::try_from(timeout).ok());
    rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
    Ok(fds[0].revents())
}

/// Waits for the process of a pidfd to exit, and does not reap it. Returns whether it did in time.
pub(crate) fn exits_within(pidfd: impl AsFd, timeout: Duration) -> io::Result<bool> {
    Ok(!poll_one(pidfd, PollFlags::IN, timeout)?.is_empty())
}

/// Like [`exits_within`], for a child.
pub(crate) fn child_exits_within(child: Pid, timeout: Duration) -> io::Result<bool> {
    exits_within(pidfd_open(child, PidfdFlags::empty())?, timeout)
}

/// Waits for a child to end. `None` if it is no child of the caller's.
pub(crate) fn reap(child: Pid) -> Option<ExitStatus> {
    let wait = || waitpid(Some(child), WaitOptions::empty());
    let (_, status) = rustix::io::retry_on_intr(wait).ok()??;
    Some(ExitStatus::from_raw(status.as_raw()))
}

/// The raw exit status of a process that has been reaped. Linux tells it from 6.15 on.
pub(crate) fn status_after_reaping(pidfd: impl AsFd) -> Option<i32> {
    /// The first version of the kernel's `struct pidfd_info`.
    #[repr(C)]
    struct Info {
        mask: u64,
        _others: [u32; 13],
        status: i32,
    }
    const EXIT: u64 = 1 << 3;
    let mut info = Info { mask: EXIT, _others: [0; 13], status: 0 };
    let request = nix::request_code_readwrite!(0xff, 11, size_of::<Info>());
    // SAFETY: the request reads and writes as many bytes as its code says.
    let result = unsafe { libc::ioctl(pidfd.as_fd().as_raw_fd(), request, &mut info) };
    (result == 0 && info.mask & EXIT != 0).then_some(info.status)
}

/// The number in `/dev/pts` of a terminal's master.
pub(crate) fn terminal_index(master: impl AsFd) -> io::Result<u32> {
    let mut index = 0_u32;
    // SAFETY: the request writes one number.
    Errno::result(unsafe { libc::ioctl(master.as_fd().as_raw_fd(), libc::TIOCGPTN, &mut index) })?;
    Ok(index)
}

/// Makes those of `wanted` effective that the thread is permitted, and no others.
pub(crate) fn set_effective_capabilities(wanted: CapabilitySet) -> io::Result<()> {
    let mut sets = capabilities(None)?;
    sets.effective = sets.permitted & wanted;
    Ok(set_capabilities(None, sets)?)
}

/// Ends this process without running the exit handlers of the program that it is a copy of.
pub(crate) fn exit(code: i32) -> ! {
    // SAFETY: `_exit` has no precondition.
    unsafe { libc::_exit(code) }
}

/// Closes every descriptor but the standard three and `keep`, and exits with the result of `work`.
/// The callers' values that own the closed descriptors are never dropped.
///
/// # Safety
///
/// The process has one thread, and `work` neither uses nor drops a descriptor that is closed here.
pub(crate) unsafe fn keep_only(keep: &[RawFd], work: impl FnOnce() -> i32) -> ! {
    let mut ends: Vec<u32> = keep.iter().map(|fd| fd.cast_unsigned()).chain([u32::MAX]).collect();
    ends.sort_unstable();
    let mut first = 3;
    for end in ends {
        // SAFETY: only `work` runs after this, and the caller vouches for it.
        if first < end && unsafe { libc::syscall(libc::SYS_close_range, first, end - 1, 0) } != 0 {
            let _ = writeln!(io::stderr(), "cannot close files: {}", io::Error::last_os_error());
            exit(125);
        }
        first = first.max(end.saturating_add(1));
    }
    exit_with(work)
}

/// Gives every signal its default action, and blocks none.
pub(crate) fn reset_signals() -> io::Result<()> {
    let default_action = [0_u64; 4];
    for signal in 1..=64 {
        // SAFETY: zeros are a valid kernel `sigaction`. The C library's wrapper would refuse the two
        // signals that it keeps for itself, which `posix_spawn` leaves ignored.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &default_action, 0_usize, 8_usize) };
    }
    Ok(SigSet::empty().thread_set_mask()?)
}

pub(crate) fn ignore_signal(signal: Signal) -> io::Result<()> {
    // SAFETY: no handler is installed.
    unsafe { nix::sys::signal::signal(signal, SigHandler::SigIgn) }?;
    Ok(())
}

/// Begins to write a file's dirty pages, and does not wait for that.
pub(crate) fn start_writeback(file: &impl AsRawFd) -> io::Result<()> {
    // SAFETY: `sync_file_range` takes no pointer.
    Errno::result(unsafe {
        libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE)
    })?;
    Ok(())
}

/// Sends any signal, real-time ones too, to a process or, if `pid` is negative, to a group.
pub(crate) fn kill(pid: i32, signal: i32) -> io::Result<()> {
    // SAFETY: `kill` takes no pointer.
    Errno::result(unsafe { libc::kill(pid, signal) })?;
    Ok(())
}

/// Sets flags on a mount and all below it and, given a user namespace, ID-maps them. They are
/// made private, so that no later mount of the host appears there without those flags.
pub(crate) fn restrict_mount(
    mount: BorrowedFd<'_>,
    flags: MountAttrFlags,
    users: Option<BorrowedFd<'_>>,
    recursive: bool,
) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: u64::from(flags.bits()) | users.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE as _,
        userns_fd: users.map_or(0, |fd| fd.as_raw_fd() as u64),
    };
    let at = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let (fd, size) = (mount.as_raw_fd(), size_of_val(&attributes));
    // SAFETY: the path is a C string, and `attributes` is valid for `size` bytes.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), at, &attributes, size)
    })?;
    Ok(())
}

/// Brings up the loopback link of this thread's network namespace.
pub(crate) fn raise_loopback() -> io::Result<()> {
    use rustix::net::{AddressFamily, SocketType, socket};

    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ };
    let request = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: this request reads one `ifreq`.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) })?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_with_threads_is_not_forked() {
        let forks = || [fork(CloneFlags::empty(), None, || 0), fork_plain(|| 0)];
        for forked in std::thread::spawn(forks).join().unwrap() {
            assert_eq!(forked.unwrap_err().to_string(), "the process has several threads");
        }
    }
}
