//! The child of the monitor that restores a container.
//!
//! CRIU runs as the sandbox's root, in the container's cgroup, and makes the first process a child of
//! the monitor. It waits at two stages. Once the PID namespace exists, the container's files are
//! mounted around that process. Just before the processes go on, the monitor gets their streams.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{fs::PermissionsExt, net::UnixStream, process::CommandExt},
    },
    path::Path,
};

use cubelet_sandbox_core::{Context, Error, Result, adapter::CheckpointDirs};
use nix::sched::{CloneFlags, setns, unshare};
use rustix::{
    fs::{CWD, Mode, OFlags},
    io::{FdFlags, fcntl_setfd},
    process::{Pid, PidfdFlags, pidfd_open},
};

use super::{
    Criu, IMAGES, Manifest, Owner, Restored, Stream,
    criu::Scratch,
    damaged, images,
    machine_files::{self, Replaced},
    memory_volumes, own_addresses, processes_inside,
    rpc::{Client, Event},
};
use crate::{
    container::{
        NewContainer, Progress, Sandbox,
        filesystem::{mount_disk, pivot},
        mounts::{Detached, open_dir},
        privileges::enter_user_namespace,
        progress::{OpenNamespaces, announce_ready, exit_code, in_child, intercept_calls},
        spawn::{guard_volumes, in_pid_namespace, mount_container},
    },
    procfs,
    step::Step,
    sys,
    wire::{self, FrameReader, Received},
};

/// One restore, from the moment at which CRIU runs.
struct Restore<'a> {
    sandbox: &'a Sandbox,
    new: NewContainer<'a>,
    manifest: Manifest,
    replaced: Vec<Replaced>,
    monitor: &'a UnixStream,
    /// The first process, once it has the container's files.
    first: Option<Pid>,
    /// The master of each terminal, by its index.
    terminals: BTreeMap<u32, OwnedFd>,
}

/// Restores a checkpoint. The caller has a new mount namespace.
pub(in crate::container) fn restore(
    sandbox: &Sandbox,
    new: NewContainer<'_>,
    (criu, dirs): (&Criu, &CheckpointDirs),
    monitor: &UnixStream,
) -> Result<i32> {
    new.config.disks.iter().try_for_each(|disk| mount_disk(disk))?;
    let (mut manifest, images) = (Manifest::read(&dirs.state)?, dirs.state.join(IMAGES));
    let mut pages = manifest.files.split_off_pages();
    manifest.files.check_content(&dirs.state)?;
    let mut check_pages = || std::mem::take(&mut pages).check_content(&dirs.state);
    let replaced = machine_files::replaced(&manifest.machine_files, &new.config.rootfs, dirs)?;
    let scratch = Scratch::new(sandbox, criu)?;
    scratch.fill_cache(sandbox, criu)?;
    unshare(CloneFlags::CLONE_NEWCGROUP).step(|| "cannot make a cgroup namespace")?;
    memory_volumes::restore(sandbox, &new.config.mounts, &dirs.state)?;
    cover_files_image(&images, &manifest, &replaced, &scratch)?;

    let client = start_criu(sandbox, new, (criu, &scratch), &images, monitor)?;
    let (first, terminals) = Default::default();
    let mut restore = Restore { sandbox, new, manifest, replaced, monitor, first, terminals };
    let (lost, mut checked) = (|| "cannot reach CRIU", Ok(()));
    loop {
        match client.next().step(lost)? {
            Event::Stage { name, first, fd } => {
                // At its last stage, CRIU would go on despite a failure.
                let kill = |first: Pid| sys::kill(first.as_raw_pid(), libc::SIGKILL);
                if name == "pre-resume" {
                    checked = checked.and_then(|()| check_pages());
                }
                let passed =
                    checked.clone().and_then(|()| restore.pass(&name, Pid::from_raw(first), fd));
                passed.inspect_err(|_| _ = restore.first.map(kill))?;
                client.proceed().step(lost)?;
                // CRIU now reads the pages too, so this takes little time of its own.
                if name == "post-setup-namespaces" {
                    checked = check_pages();
                }
            }
            Event::Done if restore.first.is_some() => {
                return announce_ready(monitor, Vec::new()).map(|()| 0);
            }
            _ => {
                return checked
                    .and(Err(scratch.failure()))
                    .context(|| "cannot restore the processes");
            }
        }
    }
}

/// Covers the image of the open files with one that fits this sandbox's address and this machine.
fn cover_files_image(
    images: &Path,
    manifest: &Manifest,
    replaced: &[Replaced],
    scratch: &Scratch,
) -> Result<()> {
    let present = own_addresses()?;
    if present == manifest.addresses && replaced.is_empty() {
        return Ok(());
    }
    let edited =
        images::files_for(images, [&manifest.addresses, &present], replaced).map_err(damaged)?;
    let cover = || -> io::Result<()> {
        let path = scratch.path().join(images::FILES);
        fs::write(&path, edited)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o644))?;
        Detached::bind(CWD, path)?.attach(CWD, images.join(images::FILES)).map(drop)
    };
    cover().step(|| "cannot edit CRIU's images")
}

/// Starts CRIU as a child of the monitor, and has it begin.
fn start_criu(
    sandbox: &Sandbox,
    new: NewContainer<'_>,
    (criu, scratch): (&Criu, &Scratch),
    images: &Path,
    monitor: &UnixStream,
) -> Result<Client> {
    let doing = || format!("cannot run {}", criu.program.display());
    // The sandbox's root has no path to these.
    let (images, scratch) =
        (open_dir(CWD, images).step(doing)?, open_dir(CWD, scratch.path()).step(doing)?);
    let (ours, theirs) = UnixStream::pair().step(doing)?;
    let exec = || -> Result<i32> {
        intercept_calls(sandbox.filter.interception(new.guard.is_some()), monitor)?;
        enter_user_namespace(&sandbox.users)?;
        unshare(CloneFlags::CLONE_NEWNS).step(doing)?;
        // CRIU opens its directories in `/proc`, as descriptors of whoever made its socket.
        let (client, server) = Client::pair().step(doing)?;
        wire::send_message(&theirs, &(), &[client.0.as_fd()])?;
        for inherited in [server.as_fd(), images.as_fd(), scratch.as_fd()] {
            fcntl_setfd(inherited, FdFlags::empty()).step(doing)?;
        }
        sys::reset_signals().step(doing)?;
        let mut command =
            criu.command(Path::new(&format!("/proc/self/fd/{}", scratch.as_raw_fd())));
        Err(command.args(["swrk", &server.as_raw_fd().to_string()]).exec()).step(doing)
    };
    sys::fork_sibling(|| exit_code(exec(), monitor)).step(doing)?;
    drop(theirs);
    let mut reader = FrameReader::default();
    let socket = matches!(reader.receive(&ours)?, Received::Message(())).then(|| reader.take_fds());
    let socket = socket.and_then(|mut fds| fds.pop());
    let client = Client(socket.ok_or_else(|| Error::internal("CRIU did not start"))?);
    client.restore(images.as_raw_fd(), scratch.as_raw_fd()).step(doing)?;
    Ok(client)
}

impl Restore<'_> {
    /// Does what is due at one of CRIU's stages.
    fn pass(&mut self, stage: &str, pid: Option<Pid>, fd: Option<OwnedFd>) -> Result<()> {
        match (stage, pid, self.first, fd) {
            ("pre-restore", ..) => {}
            ("setup-namespaces", Some(first), ..) => {
                self.tell(&Progress::FirstProcess(first.as_raw_pid()), None)?;
                self.build_around(first)?;
                self.first = Some(first);
            }
            // The processes would get the host's files.
            (_, _, None, _) => {
                return Err(Error::internal(format!("CRIU came to {stage} too early")));
            }
            ("orphan-pts-master", .., Some(master)) => {
                let index = sys::terminal_index(&master).step(|| "cannot restore a terminal")?;
                self.terminals.insert(index, master);
            }
            ("pre-resume", _, Some(first), _) => {
                self.remove_stand_ins(first)?;
                self.hand_over()?;
            }
            _ => {}
        }
        Ok(())
    }

    fn tell(&self, progress: &Progress, fd: Option<OwnedFd>) -> Result<()> {
        wire::send_message(self.monitor, progress, fd.as_ref().map(AsFd::as_fd).as_slice())
    }

    /// Mounts the container's files, and makes them the root of the mount namespace of `first`.
    fn build_around(&self, first: Pid) -> Result<()> {
        let Self { sandbox, new, monitor, .. } = *self;
        let open = |name| File::open(procfs::path(first, name)).step(|| "cannot open a namespace");
        let (mounts, ipc, pids) = (open("ns/mnt")?, open("ns/ipc")?, open("ns/pid")?.into());
        let namespaces = OpenNamespaces::of_restored(first.as_raw_pid())?;
        let build = || {
            setns(&ipc, CloneFlags::CLONE_NEWIPC).step(|| "cannot enter the container")?;
            // What its mount namespace has of the host is locked together, so the tree is made in this one.
            let root = mount_container(sandbox, new, self.manifest.boot_id.as_deref(), monitor)?;
            let tree =
                Detached::bind_tree(&root.0).step(|| "cannot copy the container's mounts")?;
            setns(&mounts, CloneFlags::CLONE_NEWNS).step(|| "cannot enter the container")?;
            let root =
                tree.attach(CWD, &sandbox.stage).step(|| "cannot mount the container's files")?;
            let proc = open_dir(CWD, "/proc").step(|| "cannot open /proc")?;
            pivot(root)?;
            guard_volumes(new.guard, &proc)?;
            enter_user_namespace(&sandbox.users)?;
            self.replaced.iter().try_for_each(Replaced::put_back)
        };
        in_pid_namespace(&pids, || in_child(CloneFlags::CLONE_NEWNS, build))?;
        namespaces.hand_over(monitor)
    }

    fn remove_stand_ins(&self, first: Pid) -> Result<()> {
        let doing = || "cannot remove the old versions of the machine's files";
        let remove = || {
            let mounts = File::open(procfs::path(first, "ns/mnt")).step(doing)?;
            setns(mounts, CloneFlags::CLONE_NEWNS).step(doing)?;
            enter_user_namespace(&self.sandbox.users)?;
            self.replaced.iter().try_for_each(|file| fs::remove_file(&file.stand_in)).step(doing)
        };
        if self.replaced.is_empty() { Ok(()) } else { in_child(CloneFlags::empty(), remove) }
    }

    /// Gives the monitor the background commands, and its ends of all streams.
    fn hand_over(&mut self) -> Result<()> {
        let (state, processes) = (&self.manifest.monitor, processes_inside(self.new.cgroup));
        let find = |inner: &u32| {
            processes
                .get(inner)
                .copied()
                .ok_or_else(|| damaged(format!("it lacks process {inner}")))
        };
        self.tell(&Progress::Restored(Restored::LastProcessId(state.last_process_id)), None)?;
        for command in &state.commands {
            let pidfd = pidfd_open(find(&command.process.pid)?, PidfdFlags::empty());
            let pidfd = pidfd.step(|| "cannot follow a command")?;
            self.tell(&Progress::Restored(Restored::Command(command.clone())), Some(pidfd))?;
        }
        let reopen = |inode, access| {
            let open = |(holder, fd): &(u32, u32)| {
                reopen_pipe(find(holder)?, *fd, access)
                    .step(|| "cannot restore the standard streams")
            };
            self.manifest.pipes.get(inode).map(open).transpose()
        };
        let commands = state.commands.iter().map(|it| (Owner::Command(it.process.id), &it.streams));
        let others = [(Owner::First, &state.first), (Owner::Leftover, &state.leftovers)];
        for (owner, streams) in commands.chain(others) {
            for stream in streams {
                let end = match stream {
                    Stream::Output(_, inode) => reopen(inode, OFlags::RDONLY)?,
                    Stream::Input(inode) => reopen(inode, OFlags::WRONLY)?,
                    Stream::Terminal { index, .. } => self.terminals.remove(index),
                };
                // No process had the other end of one that is missing.
                if end.is_some() {
                    self.tell(&Progress::Restored(Restored::Stream(owner, *stream)), end)?;
                }
            }
        }
        Ok(())
    }
}

/// Opens either end of a pipe that CRIU has made again.
fn reopen_pipe(holder: Pid, fd: u32, access: OFlags) -> io::Result<OwnedFd> {
    let path = procfs::path(holder, &format!("fd/{fd}"));
    if !fs::read_link(&path)?.to_string_lossy().starts_with("pipe:") {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let end = rustix::fs::open(path, access | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
    // As at its start, so that any user can open it as `/dev/stdout`.
    rustix::fs::fchmod(&end, Mode::from_raw_mode(0o666))?;
    Ok(end)
}
