//! The system calls that have no safe wrapper.

#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
    panic::{AssertUnwindSafe, catch_unwind},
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
    process::{Pid, PidfdFlags, pidfd_open},
};

const CLONE_INTO_CGROUP: u64 = 1 << 33;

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

/// Returns twice, as `fork` does; in the child with `None`.
///
/// # Safety
///
/// If the process has other threads, the child may make only async-signal-safe calls.
unsafe fn clone3(args: &CloneArgs) -> io::Result<Option<Pid>> {
    // SAFETY: `args` is valid for its size, and shares no memory or stack with the child.
    let pid = unsafe { libc::syscall(libc::SYS_clone3, ptr::from_ref(args), size_of_val(args)) };
    Ok(Pid::from_raw(Errno::result(pid)? as i32))
}

/// Runs `child` in a copy of this process, which has new `namespaces`, starts in `cgroup` (of
/// cgroup v2), and exits with the result.
///
/// Only the helper's processes, which have one thread, call this. The copy has no file descriptor
/// but the standard three and `keep`, so `child` must use and own no other.
pub(crate) fn fork(
    namespaces: CloneFlags,
    cgroup: Option<BorrowedFd<'_>>,
    keep: &[RawFd],
    child: impl FnOnce() -> i32,
) -> io::Result<Pid> {
    let args = CloneArgs {
        flags: u64::from(namespaces.bits().cast_unsigned())
            | cgroup.map_or(0, |_| CLONE_INTO_CGROUP),
        exit_signal: libc::SIGCHLD as u64,
        cgroup: cgroup.map_or(0, |dir| dir.as_raw_fd() as u64),
        ..CloneArgs::default()
    };
    // SAFETY: the caller has one thread.
    match unsafe { clone3(&args) }? {
        Some(pid) => Ok(pid),
        None => be_child(keep, child),
    }
}

/// Like [`fork`] with nothing new, for a caller under the seccomp filter, which has no `clone3`.
pub(crate) fn fork_filtered(keep: &[RawFd], child: impl FnOnce() -> i32) -> io::Result<Pid> {
    // SAFETY: the caller has one thread.
    match Pid::from_raw(Errno::result(unsafe { libc::fork() })?) {
        Some(pid) => Ok(pid),
        None => be_child(keep, child),
    }
}

/// Like [`fork_filtered`], but closes nothing, which gVisor may have no call for.
pub(crate) fn fork_plain(child: impl FnOnce() -> i32) -> io::Result<Pid> {
    // SAFETY: the caller has one thread.
    let pid = Pid::from_raw(Errno::result(unsafe { libc::fork() })?);
    Ok(pid.unwrap_or_else(|| exit(child())))
}

fn be_child(keep: &[RawFd], child: impl FnOnce() -> i32) -> ! {
    // The frames above, whose values own the closed descriptors, are never returned to.
    let run = AssertUnwindSafe(|| close_all_but(keep).map_or(125, |()| child()));
    exit(catch_unwind(run).unwrap_or(125))
}

/// Starts a child in new `namespaces` that does nothing until it is killed, or its parent thread
/// ends. Returns its PID and a pidfd. Any thread may call this.
pub(crate) fn fork_idle(namespaces: CloneFlags) -> io::Result<(Pid, OwnedFd)> {
    let mut pidfd: RawFd = -1;
    let parent = rustix::process::getpid();
    let args = CloneArgs {
        flags: u64::from((namespaces.bits() | libc::CLONE_PIDFD).cast_unsigned()),
        pidfd: ptr::from_mut(&mut pidfd) as u64,
        exit_signal: libc::SIGCHLD as u64,
        ..CloneArgs::default()
    };
    // SAFETY: the child makes plain system calls, and nothing else.
    if let Some(pid) = unsafe { clone3(&args) }? {
        // SAFETY: the kernel has just stored a new descriptor there.
        return Ok((pid, unsafe { OwnedFd::from_raw_fd(pidfd) }));
    }
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
    while rustix::process::getppid() == Some(parent) {
        rustix::event::pause();
    }
    exit(0)
}

/// Waits for a child, and does not reap it.
pub(crate) fn ends_within(child: Pid, time: Duration) -> io::Result<bool> {
    let (child, limit) = (pidfd_open(child, PidfdFlags::empty())?, Timespec::try_from(time).ok());
    let wait = || poll(&mut [PollFd::new(&child, PollFlags::IN)], limit.as_ref());
    Ok(rustix::io::retry_on_intr(wait)? > 0)
}

/// Ends this process without running the exit handlers of the program that it is a copy of.
pub(crate) fn exit(code: i32) -> ! {
    // SAFETY: `_exit` has no precondition.
    unsafe { libc::_exit(code) }
}

/// Closes every descriptor but the standard three and `keep`. The caller never again uses or
/// drops a value that owns one of them.
pub(crate) fn close_all_but(keep: &[RawFd]) -> io::Result<()> {
    let mut ends: Vec<u32> = keep.iter().map(|fd| fd.cast_unsigned()).chain([u32::MAX]).collect();
    ends.sort_unstable();
    let mut first = 3;
    for end in ends {
        if first < end {
            // SAFETY: by the rule above, nothing uses these descriptors again.
            Errno::result(unsafe { libc::syscall(libc::SYS_close_range, first, end - 1, 0) })?;
        }
        first = first.max(end.saturating_add(1));
    }
    Ok(())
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

/// Installs a filter on this thread. Without `no_new_privs` that takes `CAP_SYS_ADMIN`.
pub(crate) fn install_seccomp(program: &[libc::sock_filter]) -> io::Result<()> {
    let len = program.len().try_into().map_err(|_| Errno::E2BIG)?;
    let filter = libc::sock_fprog { len, filter: program.as_ptr().cast_mut() };
    // SAFETY: the kernel only reads the `len` instructions.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &filter)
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
