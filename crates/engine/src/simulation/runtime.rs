//! The fake runtime. It does what it is told, and reports an order that the engine must not give.

use async_trait::async_trait;
use cubelet_events::EventKind;
use cubelet_sandbox_core::{
    Error, ErrorKind, Result, SandboxId, Signal,
    adapter::{
        Attempt, BoxStream, ByteStream, CheckpointDirs, Command, ContainerConfig, ContainerReport,
        Feature, Guest, HostResource, HostResourceKind, Input, Limits, MemoryVolume,
        NetworkNamespace, Output, Process, ProcessId, ProcessUsage, Runtime, SandboxConfig,
        SandboxReport, TerminalSize,
    },
};
use futures_util::stream;
use tokio::{simulation::elapsed, sync::mpsc};

use super::{
    machine::{self, PROCESS_BYTES},
    specs::{BROKEN_IMAGE, ONCE, SERVER, STUBBORN, pick, up_to},
    world::{Fake, World, call, require, world},
};
use crate::{RuntimeEvent, now};

const KILLED: i32 = 137;

fn not_running() -> Error {
    Error::precondition("the sandbox does not run")
}

pub(super) fn not_simulated<T>() -> Result<T> {
    Err(Error::new(ErrorKind::Unimplemented, "this is not simulated"))
}

impl World {
    fn start(&mut self, config: &ContainerConfig) -> Result<()> {
        let (run, argv) = (&config.attempt, &config.command.argv);
        let rootfs =
            Attempt { number: config.rootfs.overlays[0].target.parse().unwrap(), ..run.clone() };
        let held = self.machine.of(run.sandbox);
        let (image, has_twin) =
            (held.rootfs.get(&rootfs).cloned(), held.processes.contains_key(&run.container));
        if !held.monitor || image.as_deref() == Some(BROKEN_IMAGE) {
            let error = match held.monitor {
                true => Error::new(ErrorKind::ProgramNotFound, "no such program"),
                false => not_running(),
            };
            self.promises.disturb(run.sandbox);
            return Err(error);
        }
        require!(self, image.is_some(), "{run:?} starts on a root filesystem that is gone");
        require!(self, !has_twin, "{run:?} starts while the run before it goes on");
        let is_new = self.machine.started.insert(run.clone());
        require!(self, is_new, "{run:?} starts twice");
        self.check_start(run, argv.iter().any(|word| word == ONCE));
        self.count("container start");

        let is_server = [SERVER, STUBBORN].contains(&argv[0].as_str());
        let process = machine::Process {
            number: run.number,
            rootfs: rootfs.number,
            memory_limit: config.limits.memory_bytes,
            ignores_signals: argv[0] == STUBBORN,
            fate: (!is_server)
                .then(|| (elapsed() + up_to(pick(&[3, 50, 3000])), pick(&[0, 0, 0, 0, 1]))),
        };
        let mut report = ContainerReport::default();
        (report.name, report.attempt, report.started_at) =
            (run.container.clone(), run.number, now());
        let held = self.machine.of(run.sandbox);
        held.checkpoint = None;
        held.processes.insert(run.container.clone(), process);
        held.reports.insert(run.container.clone(), report);
        Ok(())
    }

    fn process(&mut self, run: &Attempt) -> Option<&mut machine::Process> {
        let found = self.machine.of(run.sandbox).processes.get_mut(&run.container);
        found.filter(|process| process.number == run.number)
    }

    fn require_stopped(&mut self, id: SandboxId) {
        let held = self.machine.of(id);
        let is_stopped = !held.monitor && held.processes.is_empty();
        require!(self, is_stopped, "{id} is taken apart or made again while it runs");
    }
}

#[async_trait]
impl Runtime for Fake {
    type Event = RuntimeEvent;

    fn events(&self) -> BoxStream<RuntimeEvent> {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        world(|world| world.machine.hints = Some(sender));
        Box::pin(stream::poll_fn(move |context| receiver.poll_recv(context)))
    }

    fn features(&self, class: &str) -> &[Feature] {
        use Feature::*;
        match class {
            "pause-only" => &[Pause],
            _ => &[
                UserNamespace,
                Network,
                SeveralContainers,
                Limits,
                ProcessLimit,
                Resize,
                Pause,
                Snapshots,
                EphemeralStorage,
                Init,
                Terminals,
                FileOperations,
                BackgroundProcesses,
                GroupSignals,
                Checkpoints,
            ],
        }
    }

    async fn create_cgroup(&self, id: SandboxId, _: &Limits) -> Result<()> {
        call("create_cgroup", id, |world| {
            world.require_record(id);
            if world.machine.pressure.is_some_and(|it| elapsed() < it.until) {
                world.promises.disturb(id);
            }
            let held = world.machine.of(id);
            (held.cgroup, held.directory) = (true, true);
            Ok(())
        })
        .await
    }

    async fn create_sandbox(&self, config: &SandboxConfig) -> Result<NetworkNamespace> {
        call("create_sandbox", config.id, |world| {
            world.require_stopped(config.id);
            let held = world.machine.of(config.id);
            (held.monitor, held.watched) = (true, true);
            Ok(std::os::fd::OwnedFd::from(std::fs::File::open("/dev/null")?).into())
        })
        .await
    }

    async fn open_memory_volume(
        &self,
        _: SandboxId,
        _: &str,
        _: Option<u64>,
    ) -> Result<MemoryVolume> {
        not_simulated()
    }

    async fn start_container(&self, config: &ContainerConfig) -> Result<Option<Process>> {
        call("start_container", config.attempt.sandbox, |world| world.start(config).map(|()| None))
            .await
    }

    async fn signal_container(&self, run: &Attempt, signal: Signal) -> Result<()> {
        call("signal_container", run.sandbox, |world| {
            let has_monitor = world.machine.of(run.sandbox).monitor;
            let Some(process) = world.process(run).filter(|_| has_monitor) else { return Ok(()) };
            if signal == Signal::KILL {
                world.machine.end_process(run.sandbox, &run.container, KILLED);
            } else if !process.ignores_signals {
                process.fate.get_or_insert((elapsed() + up_to(pick(&[3, 1500])), 0));
            }
            world.check_kill(run.sandbox);
            Ok(())
        })
        .await
    }

    async fn set_paused(&self, id: SandboxId, paused: bool) -> Result<()> {
        call(if paused { "freeze" } else { "thaw" }, id, |world| {
            let held = world.machine.of(id);
            held.frozen = held.cgroup.then_some(paused).ok_or_else(not_running)?;
            held.checkpoint.take_if(|_| !paused);
            world.machine.hint(id, if paused { EventKind::Paused } else { EventKind::Resumed });
            Ok(())
        })
        .await
    }

    async fn save_container(&self, run: &Attempt, dirs: &CheckpointDirs) -> Result<()> {
        call("save_container", run.sandbox, |world| {
            let process = world.process(run).cloned();
            let held = world.machine.of(run.sandbox);
            let process =
                process.filter(|_| held.monitor && held.frozen).ok_or_else(not_running)?;
            if !dirs.unflushed {
                held.checkpoint = Some((run.container.clone(), process));
            }
            Ok([&dirs.state, &dirs.links].into_iter().try_for_each(std::fs::create_dir_all)?)
        })
        .await
    }

    async fn restore_container(
        &self,
        config: &ContainerConfig,
        dirs: &CheckpointDirs,
    ) -> Result<()> {
        let (run, id) = (&config.attempt, config.attempt.sandbox);
        if dirs.state.ends_with("state") {
            let from_snapshot = |world: &mut World| {
                require!(
                    world,
                    dirs.state.exists(),
                    "{run:?} goes on from a snapshot that has no memory"
                );
                world.count("start from memory");
                world.start(config)
            };
            return call("start_container", id, from_snapshot).await;
        }
        call("restore_container", id, |world| {
            let held = world.machine.of(id);
            if !held.monitor {
                return Err(not_running());
            }
            if held.reports.contains_key(&run.container) {
                return Err(Error::new(ErrorKind::AlreadyExists, "it was started already"));
            }
            let saved = held.checkpoint.take().filter(|_| dirs.state.exists());
            require!(
                world,
                saved.is_some(),
                "{run:?} is restored from a checkpoint that is gone or stale"
            );
            let (name, mut process) = saved.ok_or_else(not_running)?;
            let rootfs = config.rootfs.overlays[0].target.parse();
            let is_same =
                (&name, process.number, Ok(process.rootfs)) == (&run.container, run.number, rootfs);
            require!(world, is_same, "{run:?} is restored as another run, or on other files");
            world.count("restore");
            process.memory_limit = config.limits.memory_bytes;
            let mut report = ContainerReport::default();
            (report.name, report.attempt, report.started_at) = (name.clone(), run.number, now());
            let held = world.machine.of(id);
            held.processes.insert(name.clone(), process);
            held.reports.insert(name, report);
            Ok(())
        })
        .await
    }

    async fn inspect(&self, id: SandboxId) -> Result<SandboxReport> {
        call("inspect", id, |world| {
            let (held, mut report) = (world.machine.of(id), SandboxReport::default());
            held.watched = held.monitor;
            (report.alive, report.paused) = (held.monitor, held.monitor && held.frozen);
            report.containers = held.reports.values().cloned().collect();
            Ok(report)
        })
        .await
    }

    async fn stop_sandbox(&self, id: SandboxId) -> Result<()> {
        call("stop_sandbox", id, |world| {
            while let Some(container) = world.machine.of(id).processes.keys().next().cloned() {
                if !world.is_durably_hibernated(id) {
                    world.check_kill(id);
                }
                world.machine.end_process(id, &container, KILLED);
            }
            world.machine.kill_monitor(id);
            world.machine.of(id).frozen = false;
            Ok(())
        })
        .await
    }

    async fn remove_cgroup(&self, id: SandboxId) -> Result<()> {
        call("remove_cgroup", id, |world| {
            world.require_stopped(id);
            let held = world.machine.of(id);
            (held.cgroup, held.frozen) = (false, false);
            Ok(())
        })
        .await
    }

    async fn remove_sandbox(&self, id: SandboxId) -> Result<()> {
        call("remove_sandbox", id, |world| {
            world.require_stopped(id);
            let held = world.machine.of(id);
            (held.directory, held.reports) = Default::default();
            Ok(())
        })
        .await
    }

    async fn resize_container(&self, run: &Attempt, limits: &Limits) -> Result<()> {
        call("resize_container", run.sandbox, |world| {
            world.process(run).into_iter().for_each(|it| it.memory_limit = limits.memory_bytes);
            Ok(())
        })
        .await
    }

    async fn usage(&self, id: SandboxId) -> Result<ProcessUsage> {
        call("usage", id, |world| {
            let mut usage = ProcessUsage::default();
            usage.memory_bytes = world.machine.of(id).processes.len() as u64 * PROCESS_BYTES;
            Ok(usage)
        })
        .await
    }

    async fn host_resources(&self) -> Result<Vec<HostResource>> {
        call("runtime resources", SandboxId::default(), |world| {
            let has_some = |held: &machine::Resources| held.cgroup || held.directory;
            Ok(world.machine.host_resources(HostResourceKind::Cgroup, has_some))
        })
        .await
    }

    async fn shutdown(&self) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl Guest for Fake {
    async fn exec(&self, run: &Attempt, _: &Command) -> Result<Process> {
        call("exec", run.sandbox, |world| {
            world.process(run).ok_or_else(not_running)?;
            let output = Box::pin(stream::iter([Ok(Output::Exit(0))]));
            Ok(Process::new(ProcessId(1), Box::new(Fake), output))
        })
        .await
    }

    async fn signal(&self, _: SandboxId, _: ProcessId, _: Signal) -> Result<()> {
        Ok(())
    }

    async fn resize(&self, _: SandboxId, _: ProcessId, _: TerminalSize) -> Result<()> {
        not_simulated()
    }

    async fn copy_out(&self, _: &Attempt, _: &str) -> Result<ByteStream> {
        not_simulated()
    }

    async fn copy_in(&self, _: &Attempt, _: &str, _: ByteStream) -> Result<()> {
        not_simulated()
    }
}

#[async_trait]
impl Input for Fake {
    async fn write(&mut self, _: &[u8]) -> Result<()> {
        not_simulated()
    }
}

#[test]
fn a_class_is_refused_every_feature_that_it_does_not_list() {
    use std::sync::Arc;

    use cubelet_sandbox_core::spec::{Container, SandboxSpec};

    let class = crate::RuntimeClass::new("pause-only", Arc::new(Fake), Arc::new(Fake));
    for &feature in Fake.features("any other") {
        let refusal = class.require(feature).err();
        assert_eq!(refusal.is_none(), feature == Feature::Pause, "{feature}");
        let cause = format!("runtime class pause-only does not support {feature};");
        assert!(refusal.is_none_or(|error| error.message().starts_with(&cause)));
    }
    let spec = SandboxSpec::new(Container::new("host", ["true"]));
    assert!(class.check(&spec).unwrap_err().message().contains("has no user namespace"));
    let error = class.allow_host_users(true).check(&spec).unwrap_err();
    assert!(error.message().starts_with("spec.network.mode: "), "{error}");
}
