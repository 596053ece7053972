//! Compiles the messages with protox, so that a build needs no `protoc`.

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["containerd.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().btree_map(".").compile_fds(files)?)
}
