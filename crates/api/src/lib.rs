//! Cubelet's gRPC API: a [`Server`] over an engine, and a [`Client`] whose methods mirror the
//! engine's.
//!
//! The schema is the package `cubelet.v1`, under `proto/`. Its Rust types are private: callers use
//! the model of `cubelet-sandbox-core` and the requests of `cubelet-engine`.
//!
//! A service is a file in each of `proto/`, `server/` and `client/`, and a line in the router.

#![forbid(unsafe_code)]

mod changes;
mod client;
mod convert;
mod limits;
mod manifests;
mod server;
mod status;

#[allow(unreachable_pub, clippy::all, reason = "generated")]
mod wire {
    tonic::include_proto!("cubelet.v1");

    pub(crate) const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}

pub use changes::{Changes, CloneRequest};
pub use client::Client;
pub use manifests::{
    ApplyRequest, ApplyResponse, Declared, MAX_APPLY_BYTES, Manifest, ManifestFile,
};
pub use server::{Server, Socket};
