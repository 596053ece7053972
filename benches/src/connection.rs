//! Cubelet over a gRPC connection that is already open.

use cubelet_api::Client;
use cubelet_engine::{CreateRequest, SandboxRef};
use cubelet_sandbox_core::{
    adapter::{Command, Output, Process},
    spec::{Container, RestartPolicy, SandboxSpec},
};
use futures_util::TryStreamExt;

use crate::{
    Result,
    command::bounded,
    image,
    runtime::CUBELET_SOCKET,
    sample::{ECHO, Sample, Stopwatch},
};

pub(crate) struct Connection(Client);

impl Connection {
    pub(crate) async fn open() -> Result<Self> {
        Ok(Self(Client::connect(CUBELET_SOCKET).await?))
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
