//! Containers that another daemon runs, in sandboxes of the built-in runtime.
//!
//! That daemon, the *host*, is the parent of a container's first process, and alone knows how it
//! ends. The sandbox's monitor does all else: output, logs, records, commands and files.
//!
//! 1. [`BuiltinRuntime::stage`](crate::BuiltinRuntime::stage) mounts the files, and gives a spec.
//! 2. The host creates the container, and [`Staged::adopt`] tells the monitor.
//! 3. The host starts it, and [`clear_stage`] removes what it needed for that.
//! 4. [`BuiltinRuntime::conclude`](crate::BuiltinRuntime::conclude) reports its end, and [`unstage`]
//!    removes the rest.

use std::path::{Path, PathBuf};

use cubelet_sandbox_core::adapter::Attempt;
use serde::{Deserialize, Serialize};

pub use crate::client::hosted::{Staged, clear_stage, unstage};

/// Which kernel a hosted container runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kernel {
    /// The machine's, so that the monitor's commands can join it.
    Shared,
    /// One of its own, as in a VM. Only the host can start a command there.
    Own,
}

/// The directory in which a host finds what it needs to start one run.
#[derive(Clone, Debug)]
pub struct Place(PathBuf);

impl Place {
    /// It is in `/run`, since the sandbox's root cannot pass through Cubelet's own directories.
    pub(crate) fn of(run: &Attempt) -> Self {
        let name = run.container.replace('/', "-");
        Self(format!("/run/cubelet-{}.{name}.{}", run.sandbox, run.number).into())
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.0
    }

    pub(crate) fn tree(&self) -> PathBuf {
        self.0.join("mounts")
    }

    /// The FIFO that the host reads input from, if the container takes any.
    pub fn stdin(&self) -> PathBuf {
        self.0.join("stdin")
    }

    /// The FIFO that the host writes output to.
    pub fn stdout(&self) -> PathBuf {
        self.0.join("stdout")
    }

    /// The FIFO that the host writes errors to, unless the container has a terminal.
    pub fn stderr(&self) -> PathBuf {
        self.0.join("stderr")
    }
}
