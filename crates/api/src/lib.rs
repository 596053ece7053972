//! Cubelet's gRPC API: a [`Server`] over an engine, and a [`Client`] whose methods mirror the
//! engine's.
//!
//! The schema is the package `cubelet.v1`, under `proto/`. Its Rust types are private: callers use
//! the model of `cubelet-sandbox-core` and the requests of `cubelet-engine`.

#![forbid(unsafe_code)]

mod client;
mod convert;
mod limits;
mod server;
mod status;

#[allow(unreachable_pub, clippy::large_enum_variant, reason = "generated")]
mod wire {
    tonic::include_proto!("cubelet.v1");

    pub(crate) const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}

pub use client::Client;
pub use server::{Server, Socket};
