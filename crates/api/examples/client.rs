//! Runs a program in a sandbox of a running daemon, and prints its output.
//!
//! Start `cubelet serve`, then run this as root. `CUBELET_SOCKET` names another socket.

use std::{env, error::Error};

use cubelet_api::Client;
use cubelet_engine::CreateRequest;
use cubelet_sandbox_core::{
    adapter::Output,
    spec::{Container, SandboxSpec},
};
use futures_util::TryStreamExt;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let socket = env::var_os("CUBELET_SOCKET").unwrap_or("/run/cubelet/cubelet.sock".into());
    let client = Client::connect(socket).await?;

    let spec = SandboxSpec::new(Container::new("host", ["echo", "hello from a sandbox"]));
    let (created, mut process) = client.run(CreateRequest::new(spec)).await?;
    while let Some(output) = process.output.try_next().await? {
        if let Output::Data(_, data) = output {
            print!("{}", String::from_utf8_lossy(&data));
        }
    }
    client.destroy(&created.sandbox.metadata.uid.into(), None).await?;
    Ok(())
}
