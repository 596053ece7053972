//! Starting the launcher, and keeping one running.

use std::{
    hash::{BuildHasher, RandomState},
    io::Read,
    os::{fd::OwnedFd, unix::process::CommandExt},
    path::PathBuf,
    process::{self, Child, Command, Stdio},
};

use cubelet_sandbox_core::{Error, ErrorKind, InstanceId, Result};
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use super::{
    blocking,
    link::{Link, in_time},
};
use crate::{
    Settings,
    cgroup::{self, Cgroup},
    launcher,
    protocol::{Launch, LauncherConfig},
    step::Step,
    wire::Frame,
};

const LAUNCHER: &str = "the runtime's helper";

pub(super) struct Helper {
    program: PathBuf,
    config: LauncherConfig,
    running: Mutex<Option<Running>>,
}

struct Running {
    process: Owned,
    link: Link,
    parent: Cgroup,
}

/// A child that ends with this value.
struct Owned(Child);

impl Drop for Owned {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Helper {
    pub(super) fn new(instance: InstanceId, settings: &Settings) -> Result<Self> {
        let program = match &settings.helper {
            Some(path) => path.clone(),
            // This name still works after the program's file was replaced by an upgrade.
            None if launcher::hook_was_called() => format!("/proc/{}/exe", process::id()).into(),
            None => {
                return Err(Error::new(
                    ErrorKind::FailedPrecondition,
                    "the built-in runtime has no helper: call run_helper_if_requested() first in \
                     main, or set `helper` to the path of cubelet-helper",
                ));
            }
        };
        let config = LauncherConfig { instance, cgroup_parent: settings.cgroup_parent.clone() };
        Ok(Self { program, config, running: Mutex::new(None) })
    }

    /// The cgroup that new sandboxes go below.
    pub(super) async fn parent_cgroup(&self) -> Result<Cgroup> {
        in_time(LAUNCHER, async { Ok(self.running().await?.parent.clone()) }).await
    }

    /// Like [`Self::parent_cgroup`], but starts no launcher: an undo must work without one.
    pub(super) async fn current_parent_cgroup(&self) -> Option<Cgroup> {
        self.running.lock().await.as_ref().map(|running| running.parent.clone())
    }

    /// Has a monitor forked that takes over both sockets. If that fails, they are closed.
    pub(super) async fn launch(&self, listener: OwnedFd, creator: OwnedFd) -> Result<()> {
        in_time(LAUNCHER, async {
            self.running().await?.link.send(&Launch, &[listener, creator]).await
        })
        .await
    }

    /// Ends the launcher. A later call starts another.
    pub(super) async fn stop(&self) -> Result<()> {
        let Some(Running { process, .. }) = self.running.lock().await.take() else {
            return Ok(());
        };
        blocking(move || {
            drop(process);
            Ok(())
        })
        .await
    }

    async fn running(&self) -> Result<MappedMutexGuard<'_, Running>> {
        let mut slot = self.running.lock().await;
        if slot.take_if(|running| running.link.has_hung_up()).is_some() {
            tracing::warn!("the runtime's helper has died, and is started again");
        }
        let running = match slot.take() {
            Some(running) => running,
            None => self.spawn().await?,
        };
        Ok(MutexGuard::map(slot, |slot| slot.insert(running)))
    }

    async fn spawn(&self) -> Result<Running> {
        let (mut link, theirs) = Link::pair()?;
        let mut command = self.command();
        command.stdin(theirs).stdout(Stdio::null()).stderr(Stdio::piped());
        let name = command.get_program().display().to_string();
        let spawned = blocking(move || Ok(command.spawn().map(Owned))).await?;
        let mut process = spawned.step(|| format!("cannot start {name} as {LAUNCHER}"))?;
        let mut errors = process.0.stderr.take();

        link.send(&self.config, &[]).await?;
        if let Some(Frame::Message(parent)) = link.frame::<Result<Cgroup>>().await? {
            return Ok(Running { process, link, parent: parent? });
        }
        let said = blocking(move || {
            let mut said = Vec::new();
            let _ = errors.as_mut().map(|errors| errors.take(1024).read_to_end(&mut said));
            drop(process);
            Ok(String::from_utf8_lossy(&said)
                .lines()
                .next()
                .unwrap_or("it said nothing")
                .to_owned())
        });
        let advice = match self.uses_scope() {
            true => "check systemd, or set cgroupParent to do without it",
            false => "it must call run_helper_if_requested() first in main",
        };
        Err(Error::new(
            ErrorKind::FailedPrecondition,
            format_args!("{name} did not start as {LAUNCHER} ({}): {advice}", said.await?),
        ))
    }

    fn uses_scope(&self) -> bool {
        self.config.cgroup_parent.is_none() && cgroup::has_systemd()
    }

    /// Under systemd, sandboxes need a unit of their own: they outlive the daemon's, and only a
    /// delegated one may be divided into cgroups.
    fn command(&self) -> Command {
        let mut command =
            Command::new(if self.uses_scope() { "systemd-run".as_ref() } else { &*self.program });
        command.env_clear();
        if self.uses_scope() {
            let unique = RandomState::new().hash_one(()) as u32;
            command
                .env("PATH", "/usr/bin:/bin:/run/current-system/sw/bin")
                .args(["--scope", "--quiet", "--collect", "--description=Cubelet sandboxes"])
                .args(["--property=Delegate=yes", "--property=TasksMax=infinity"])
                .arg(format!("--unit=cubelet-{}-{unique:08x}", self.config.instance))
                .arg("--")
                .arg(&self.program);
        } else {
            command.arg0("cubelet-helper");
        }
        command.arg(launcher::ARGUMENT);
        command
    }
}
