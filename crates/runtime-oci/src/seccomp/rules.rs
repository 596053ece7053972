//! Which system calls a container may make. A name that an architecture lacks is skipped there.

/// Allowed with any arguments. Some need a capability that no container has.
pub(super) const ALLOWED: &[&str] = &[
    // Reading and writing.
    "read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek sendfile splice
     tee vmsplice copy_file_range fadvise64 readahead fallocate fsync fdatasync sync syncfs
     sync_file_range cachestat io_setup io_destroy io_submit io_cancel io_getevents io_pgetevents",
    // Descriptors, and waiting on them.
    "open openat openat2 creat close close_range dup dup2 dup3 fcntl flock pipe pipe2 poll ppoll
     select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
     eventfd eventfd2 inotify_init inotify_init1 inotify_add_watch inotify_rm_watch memfd_create",
    // Names and attributes of files.
    "access faccessat faccessat2 stat lstat fstat newfstatat fstatat statx statfs fstatfs getdents
     getdents64 getcwd chdir fchdir chroot mkdir mkdirat rmdir mknod mknodat link linkat symlink
     symlinkat readlink readlinkat unlink unlinkat rename renameat renameat2 truncate ftruncate
     chmod fchmod fchmodat fchmodat2 chown lchown fchown fchownat umask utime utimes futimesat
     utimensat name_to_handle_at getxattr lgetxattr fgetxattr getxattrat setxattr lsetxattr
     fsetxattr setxattrat listxattr llistxattr flistxattr listxattrat removexattr lremovexattr
     fremovexattr removexattrat",
    // Memory.
    "brk mmap munmap mremap mprotect madvise msync mincore mlock mlock2 munlock mlockall munlockall
     mseal membarrier remap_file_pages pkey_alloc pkey_free pkey_mprotect map_shadow_stack
     get_mempolicy",
    // Processes and threads.
    "fork vfork execve execveat exit exit_group wait4 waitid getpid getppid gettid getpgid getpgrp
     setpgid getsid setsid set_tid_address set_robust_list get_robust_list rseq futex futex_wait
     futex_waitv futex_wake futex_requeue prctl arch_prctl get_thread_area set_thread_area
     pidfd_open restart_syscall ptrace process_vm_readv process_vm_writev process_mrelease",
    // Scheduling and resources.
    "sched_yield sched_getaffinity sched_setaffinity sched_getattr sched_setattr sched_getparam
     sched_setparam sched_getscheduler sched_setscheduler sched_get_priority_max
     sched_get_priority_min sched_rr_get_interval getpriority setpriority ioprio_get ioprio_set
     getcpu getrlimit setrlimit prlimit64 getrusage times sysinfo uname getrandom",
    // Credentials, and giving up more.
    "getuid geteuid getresuid getgid getegid getresgid getgroups setuid setreuid setresuid setfsuid
     setgid setregid setresgid setfsgid setgroups capget capset seccomp landlock_create_ruleset
     landlock_add_rule landlock_restrict_self",
    // Signals.
    "kill tkill tgkill pidfd_send_signal pause sigaltstack signalfd signalfd4 rt_sigaction
     rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_tgsigqueueinfo rt_sigreturn rt_sigsuspend
     rt_sigtimedwait",
    // Time.
    "time gettimeofday clock_gettime clock_getres clock_nanosleep nanosleep adjtimex clock_adjtime
     alarm getitimer setitimer timer_create timer_delete timer_gettime timer_settime
     timer_getoverrun timerfd_create timerfd_gettime timerfd_settime",
    // Sockets that exist.
    "bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt
     sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg",
    // System V and POSIX IPC.
    "msgget msgctl msgsnd msgrcv semget semctl semop semtimedop shmget shmctl shmat shmdt mq_open
     mq_unlink mq_getsetattr mq_notify mq_timedsend mq_timedreceive",
];

/// Refused with EPERM, which programs expect of these. Any other call gets ENOSYS; so the C library
/// falls back from `clone3`, whose flags a filter cannot see.
pub(super) const FORBIDDEN: &[&str] = &[
    "mount umount2 pivot_root setns open_by_handle_at bpf perf_event_open userfaultfd fanotify_init
     init_module finit_module delete_module kexec_load kexec_file_load reboot swapon swapoff acct
     quotactl syslog vhangup iopl ioperm sethostname setdomainname settimeofday clock_settime
     mbind set_mempolicy migrate_pages move_pages kcmp pidfd_getfd",
];

/// A test of the low 32 bits of an argument, which are all that the kernel reads of these.
#[derive(Clone, Copy)]
pub(super) enum Test {
    HasAnyBit(u32),
    IsOneOf(&'static [u32]),
    IsNoneOf(&'static [u32]),
}

/// Refuses a call with `errno` if each test holds for the argument of its index.
pub(super) struct Refusal {
    pub(super) when: &'static [(u32, Test)],
    pub(super) errno: i32,
}

const NAMESPACES: u32 = (libc::CLONE_NEWNS
    | libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET) as u32;
/// For `clone`, this bit is part of the exit signal.
const TIME_NAMESPACE: u32 = 0x80;

const NETLINK: u32 = libc::AF_NETLINK as u32;
const FAMILIES: &[u32] =
    &[libc::AF_UNIX as u32, libc::AF_INET as u32, libc::AF_INET6 as u32, NETLINK];
const NETLINK_PROTOCOLS: &[u32] = &[
    libc::NETLINK_ROUTE as u32,
    libc::NETLINK_SOCK_DIAG as u32,
    libc::NETLINK_KOBJECT_UEVENT as u32,
    libc::NETLINK_GENERIC as u32,
];
const SOCKETS: &[Refusal] = &[
    Refusal { when: &[(0, Test::IsNoneOf(FAMILIES))], errno: libc::EAFNOSUPPORT },
    Refusal {
        when: &[(0, Test::IsOneOf(&[NETLINK])), (2, Test::IsNoneOf(NETLINK_PROTOCOLS))],
        errno: libc::EPROTONOSUPPORT,
    },
];

/// Typing into a terminal, and the console's own commands.
const TERMINAL_INJECTION: &[u32] = &[libc::TIOCSTI as u32, libc::TIOCLINUX as u32];
/// Linux and its 32-bit form, each also with the old version string; no address randomisation,
/// which debuggers ask for; and the query.
const PERSONALITIES: &[u32] = &[0, 0x8, 0x2_0000, 0x2_0008, 0x4_0000, u32::MAX];

const fn forbid(when: &'static [(u32, Test)]) -> Refusal {
    Refusal { when, errno: libc::EPERM }
}

/// Allowed unless a refusal applies.
pub(super) const CONDITIONAL: &[(&str, &[Refusal])] = &[
    ("clone", &[forbid(&[(0, Test::HasAnyBit(NAMESPACES))])]),
    ("unshare", &[forbid(&[(0, Test::HasAnyBit(NAMESPACES | TIME_NAMESPACE))])]),
    ("socket", SOCKETS),
    ("socketpair", SOCKETS),
    ("ioctl", &[forbid(&[(1, Test::IsOneOf(TERMINAL_INJECTION))])]),
    // The default error spares the OCI profile a hundred rules.
    (
        "personality",
        &[Refusal { when: &[(0, Test::IsNoneOf(PERSONALITIES))], errno: libc::ENOSYS }],
    ),
];

pub(super) fn names(groups: &'static [&'static str]) -> impl Iterator<Item = &'static str> {
    groups.iter().flat_map(|group| group.split_ascii_whitespace())
}
