//! Runs a program in a sandbox, with no daemon. Run it as root; `CUBELET_ROOT` names the directory
//! for its state.

use cubelet::{
    Config,
    engine::CreateRequest,
    model::{
        adapter::Output,
        spec::{Container, SandboxSpec},
    },
};
use futures_util::TryStreamExt;

fn main() -> cubelet::Result<()> {
    cubelet::run_helper_if_requested(); // Before any thread exists.
    tokio::runtime::Runtime::new()?.block_on(async {
        let mut config = Config::default();
        config.root =
            std::env::var_os("CUBELET_ROOT").unwrap_or("/var/lib/cubelet-embed".into()).into();
        let engine = cubelet::start(&config).await?;

        let spec = SandboxSpec::new(Container::new("host", ["echo", "hello from a sandbox"]));
        let (created, mut process) = engine.run(CreateRequest::new(spec)).await?;
        while let Some(output) = process.output.try_next().await? {
            match output {
                Output::Data(_, data) => print!("{}", String::from_utf8_lossy(&data)),
                Output::Exit(code) => println!("exit code {code}"),
                _ => {}
            }
        }
        engine.destroy(&created.sandbox.metadata.uid.into(), None).await?;
        engine.shutdown().await
    })
}
