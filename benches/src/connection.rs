//! Cubelet over a gRPC connection that is already open.

use std::time::{Duration, Instant};

use cubelet_api::Client;
use cubelet_engine::{CreateRequest, ListRequest, SandboxRef};
use cubelet_sandbox_core::{
    SandboxId, State,
    adapter::{Command, Output, Process},
    spec::{Container, RestartPolicy, SandboxSpec},
};
use futures_util::TryStreamExt;

use crate::{
    Result,
    command::bounded,
    image,
    runtime::SLEEP,
    sample::{ECHO, Sample, Stopwatch},
};

pub(crate) struct Connection(Client);

impl Connection {
    pub(crate) async fn open(socket: &str) -> Result<Self> {
        Ok(Self(Client::connect(socket).await?))
    }

    /// Returns once its program runs.
    pub(crate) async fn start_idle(&self) -> Result<SandboxId> {
        let request = CreateRequest::new(SandboxSpec::new(Container::new(image::NAME, SLEEP)));
        let sandbox =
            bounded("Create", async { Ok(self.0.create(request).await?.sandbox) }).await?;
        match (sandbox.state(), sandbox.status.ip) {
            (State::Running, Some(_)) => Ok(sandbox.metadata.uid),
            _ => Err("a new sandbox does not run, or has no network".into()),
        }
    }

    pub(crate) async fn destroy(&self, id: SandboxId) -> Result<()> {
        let destroy = async { Ok(self.0.destroy(&id.into(), Some(Duration::ZERO)).await?) };
        bounded("Destroy", destroy).await.map(drop)
    }

    pub(crate) async fn get(&self, name: &str) -> Result<Duration> {
        let (target, began) = (SandboxRef::new("default", name), Instant::now());
        bounded("Get", async { Ok(self.0.get(&target).await?) }).await?;
        Ok(began.elapsed())
    }

    pub(crate) async fn count_running(&self) -> Result<usize> {
        let (mut request, mut running) = (ListRequest::default(), 0);
        loop {
            let page = self.0.list(&request).await?;
            running += page.sandboxes.iter().filter(|each| each.state() == State::Running).count();
            if page.next_page_token.is_empty() {
                return Ok(running);
            }
            request.page_token = page.next_page_token;
        }
    }

    pub(crate) async fn run(&self) -> Result<Sample> {
        let mut spec = SandboxSpec::new(Container::new(image::NAME, ECHO));
        spec.restart_policy = RestartPolicy::Never;
        bounded("Run and Destroy over gRPC", async {
            let mut stopwatch = Stopwatch::start();
            let (created, process) = self.0.run(CreateRequest::new(spec)).await?;
            let code = follow(process, &mut stopwatch).await?;
            let destroyed = self.0.destroy(&created.sandbox.metadata.uid.into(), None).await?;
            let mut sample = stopwatch.stop(code)?;
            created.sandbox.status.ip.ok_or("the sandbox had no network")?;
            for (call, timings) in [("create", created.timings), ("destroy", destroyed.timings)] {
                for timing in timings {
                    sample.steps.push((format!("{call}: {}", timing.step), timing.duration));
                }
            }
            Ok(sample)
        })
        .await
    }

    pub(crate) async fn exec(&self, name: &str) -> Result<Sample> {
        let (target, command) = (SandboxRef::new("default", name), Command::new(ECHO));
        bounded("Exec over gRPC", async {
            let mut stopwatch = Stopwatch::start();
            let code = follow(self.0.exec(&target, "", &command).await?, &mut stopwatch).await?;
            stopwatch.stop(code)
        })
        .await
    }
}

/// Returns the exit code.
pub(crate) async fn follow(mut process: Process, stopwatch: &mut Stopwatch) -> Result<Option<i32>> {
    while let Some(output) = process.output.try_next().await? {
        match output {
            Output::Data(_, data) => stopwatch.saw(&data),
            Output::Exit(code) => return Ok(Some(code)),
            _ => {}
        }
    }
    Ok(None)
}
