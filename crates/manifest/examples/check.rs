//! Prints the objects of a manifest as JSON, and its warnings.
//!
//! `cargo run -p cubelet-manifest --example check < crates/manifest/samples/pod.yaml`

use std::{
    io::{Read, stdin},
    process::ExitCode,
};

use cubelet_manifest::{MAX_BYTES, parse, to_json};
use cubelet_sandbox_core::{Context, Result};

fn check() -> Result<()> {
    let mut content = Vec::new();
    stdin().take(MAX_BYTES as u64 + 1).read_to_end(&mut content).context(|| "cannot read stdin")?;
    let parsed = parse("stdin", &content, "")?;
    parsed.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    parsed.objects.iter().for_each(|(_, object)| println!("{:#}", to_json(object)));
    Ok(())
}

fn main() -> ExitCode {
    check()
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
