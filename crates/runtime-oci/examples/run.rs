//! Runs a command in a sandbox whose image is a static `/bin/busybox`. As root: `run id`.

use std::{
    env, fs,
    io::{self, Write},
};

use cubelet_runtime_oci::{BuiltinRuntime, Settings};
use cubelet_sandbox_core::{
    InstanceId, SandboxId,
    adapter::{Command, ContainerConfig, Limits, Output, Overlay, Runtime, SandboxConfig},
};
use futures_util::TryStreamExt;

type Outcome = Result<(), Box<dyn std::error::Error>>;

fn main() -> Outcome {
    cubelet_runtime_oci::run_helper_if_requested();
    tokio::runtime::Runtime::new()?.block_on(run())
}

async fn run() -> Outcome {
    let scratch = tempfile::tempdir_in("/var/tmp")?;
    let [image, upper, work] = ["image", "upper", "work"].map(|name| scratch.path().join(name));
    [&image, &upper, &work].into_iter().try_for_each(fs::create_dir)?;
    fs::copy("/bin/busybox", image.join("busybox"))?;

    let id = SandboxId::from_bits(1);
    let mut sandbox = SandboxConfig::default();
    (sandbox.id, sandbox.hostname) = (id, "example".into());
    let mut root = Overlay::default();
    (root.target, root.lower, root.upper, root.work) = ("/".into(), vec![image], upper, work);
    let mut container = ContainerConfig::default();
    (container.attempt.sandbox, container.attempt.container) = (id, "main".into());
    container.rootfs.overlays.push(root);
    container.command = Command::new(["/busybox".into()].into_iter().chain(env::args().skip(1)));
    container.log_path = scratch.path().join("log");
    container.attach = true;

    let instance = InstanceId::from_bits(std::process::id().into());
    let runtime =
        BuiltinRuntime::start(&scratch.path().join("runtime"), instance, Settings::default())
            .await?;
    let outcome = async {
        runtime.create_cgroup(id, &Limits::default()).await?;
        runtime.create_sandbox(&sandbox).await?;
        let mut process = runtime.start_container(&container).await?.ok_or("not attached")?;
        while let Some(output) = process.output.try_next().await? {
            match output {
                Output::Data(_, data) => io::stdout().write_all(&data)?,
                last => println!("{last:?}"),
            }
        }
        Ok(())
    };
    let outcome = outcome.await;

    runtime.stop_sandbox(id).await?;
    runtime.remove_cgroup(id).await?;
    runtime.remove_sandbox(id).await?;
    runtime.shutdown().await?;
    outcome
}
