//! The format of an artifact: a snapshot or a hibernated sandbox on its way to another root.
//!
//! An artifact is a signed sequence of parts. The first is a [`Manifest`], which says what the others
//! are. `docs/export.md` has the layout.
//!
//! This crate is plumbing between Cubelet's own crates. Any release may change it.

#![forbid(unsafe_code)]

mod framing;
mod keys;
mod manifest;

use std::fmt::Display;

use cubelet_sandbox_core::Error;

pub use self::{
    framing::{Encoder, Part, PartReader, Verified, verify},
    keys::{PublicKey, SigningKey},
    manifest::{CheckpointFile, Manifest},
};

fn damaged(why: impl Display) -> Error {
    Error::invalid(format_args!("it is damaged: {why}"))
}
