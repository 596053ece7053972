//! Freezing and killing all that is in a cgroup.

use std::{
    collections::BTreeSet,
    fs,
    path::Path,
    time::{Duration, Instant},
};

use cubelet_sandbox_core::{Error, ErrorKind, Result};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal},
};

use super::{Cgroup, MONITORS, field, tree, wait_until, write};
use crate::step::Step;

/// How many pidfds are open at once.
const BATCH: usize = 128;

impl Cgroup {
    /// Whether the cgroup is frozen or freezing.
    pub(crate) fn is_frozen(&self) -> bool {
        let read = |dir: &Path, file| fs::read_to_string(dir.join(file)).unwrap_or_default();
        match self {
            Self::V1 { freezer, .. } => read(freezer, "freezer.state").starts_with('F'),
            Self::V2(dir) => read(dir, "cgroup.freeze").starts_with('1'),
        }
    }

    fn ask_freezer(&self, frozen: bool) -> Result<()> {
        match self {
            Self::V1 { freezer, .. } => {
                write(freezer, "freezer.state", if frozen { "FROZEN" } else { "THAWED" })
            }
            Self::V2(dir) => write(dir, "cgroup.freeze", u8::from(frozen)),
        }
        .step(|| if frozen { "cannot freeze the sandbox" } else { "cannot thaw the sandbox" })
    }

    /// Freezes or thaws, and waits for the kernel. A freeze that does not complete is taken back.
    pub(crate) fn set_frozen(&self, frozen: bool, patience: Duration) -> Result<()> {
        self.ask_freezer(frozen)?;
        let read = |dir: &Path, file| fs::read_to_string(dir.join(file)).unwrap_or_default();
        let is_complete = || match self {
            // On v1 a process can slip past a freeze, until it is asked for again.
            Self::V1 { freezer, .. } => {
                self.ask_freezer(true).is_ok() && read(freezer, "freezer.state") == "FROZEN\n"
            }
            Self::V2(dir) => field(&read(dir, "cgroup.events"), "frozen") == Some(1),
        };
        if !frozen || wait_until(patience, is_complete) {
            return Ok(());
        }
        self.ask_freezer(false)?;
        Err(Error::new(
            ErrorKind::DeadlineExceeded,
            "a process is stuck in the kernel and cannot be frozen: try again later",
        ))
    }

    /// Lets SIGKILL end a container of a frozen sandbox. On v1 it takes effect only on a thawed
    /// process, so each is killed and then moved to the monitors' freezer. v2 needs no help.
    pub(crate) fn kill_frozen_container(&self) {
        let Self::V1 { freezer, .. } = self else { return };
        let Some(parent) = freezer.ancestors().nth(2).filter(|_| self.is_frozen()) else { return };
        for pid in members(freezer) {
            // A frozen process cannot end, so its PID is still its own.
            if Pid::from_raw(pid).is_some_and(|pid| kill_process(pid, Signal::KILL).is_ok()) {
                let _ = write(&parent.join(MONITORS), "cgroup.procs", pid);
            }
        }
    }

    /// Kills every process in and below the cgroup, and waits until none is left.
    pub(crate) fn kill_all(&self, patience: Duration) -> Result<()> {
        let (Self::V1 { pids: dir, .. } | Self::V2(dir)) = self;
        let deadline = Instant::now() + patience;
        let is_empty = || {
            let found = members(dir);
            if let Self::V2(dir) = self
                && !found.is_empty()
            {
                let _ = write(dir, "cgroup.kill", 1);
            }
            let pids: Vec<Pid> = found.iter().filter_map(|pid| Pid::from_raw(*pid)).collect();
            let mut last = None;
            for batch in pids.chunks(BATCH) {
                let open = |pid: &Pid| Some((*pid, pidfd_open(*pid, PidfdFlags::empty()).ok()?));
                let handles: Vec<_> = batch.iter().filter_map(open).collect();
                // A PID that is still listed now was not reused before its pidfd was opened.
                let still = members(dir);
                for (_, handle) in handles.into_iter().filter(|h| still.contains(&h.0.as_raw_pid()))
                {
                    let _ = pidfd_send_signal(&handle, Signal::KILL);
                    last = Some(handle);
                }
            }
            if let Self::V1 { freezer, .. } = self
                && !found.is_empty()
            {
                tree(freezer).iter().for_each(|dir| drop(write(dir, "freezer.state", "THAWED")));
            }
            if let Some(handle) = last {
                let left = deadline.saturating_duration_since(Instant::now());
                let wait = Timespec::try_from(left.min(Duration::from_millis(100))).ok();
                let _ = poll(&mut [PollFd::new(&handle, PollFlags::IN)], wait.as_ref());
            }
            found.is_empty() && self.is_known_empty(dir)
        };
        wait_until(patience, is_empty).then_some(()).ok_or_else(|| {
            Error::new(
                ErrorKind::DeadlineExceeded,
                format_args!(
                    "processes in {} have not ended after SIGKILL: try again",
                    dir.display()
                ),
            )
        })
    }

    /// A listing can miss a process that forks, and comes out empty if it cannot be read.
    fn is_known_empty(&self, dir: &Path) -> bool {
        let file = if let Self::V1 { .. } = self { "cgroup.procs" } else { "cgroup.events" };
        match fs::read_to_string(dir.join(file)) {
            Ok(text) => text.is_empty() || field(&text, "populated") == Some(0),
            Err(error) => error.kind() == std::io::ErrorKind::NotFound,
        }
    }
}

/// The processes in and below a cgroup. Those of another PID namespace show as 0.
fn members(top: &Path) -> BTreeSet<i32> {
    tree(top).iter().flat_map(|dir| own_members(dir)).collect()
}

pub(super) fn own_members(dir: &Path) -> Vec<i32> {
    let text = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    text.lines().filter_map(|pid| pid.parse().ok()).collect()
}
