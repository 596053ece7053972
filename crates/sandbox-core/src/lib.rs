//! Cubelet's model of a sandbox, and the state machines that decide its life.
//!
//! Nothing here does I/O or reads a clock. A [`Sandbox`] has a [`spec`] (the desired state) and a
//! [`status`] (the observed state), in Kubernetes' vocabulary; its JSON form is shaped as a Pod.
//! The [`adapter`] traits are what an engine needs from a runtime, an image store and a network.

#![forbid(unsafe_code)]

pub mod adapter;
pub mod audit;
#[doc(hidden)]
pub mod encoding;
#[doc(hidden)]
pub mod launch;
pub mod log;
pub mod machine;
pub mod object;
pub mod spec;
pub mod status;

mod clock;
mod error;
mod event;
#[cfg(test)]
mod fuzzed;
mod id;
mod newtypes;
mod quantity;
mod retry;
mod sandbox;
mod selector;
mod signal;
mod text;
mod time;
mod validation;

pub use error::{Context, Error, ErrorKind, Result};
pub use event::{Event, Severity};
pub use id::{InstanceId, SandboxId};
pub use newtypes::{Digest, ImageRef, Name, Namespace};
pub use quantity::Quantity;
pub use sandbox::{DEFAULT_NAMESPACE, Metadata, Origin, Sandbox, Source, State};
pub use selector::Selector;
pub use signal::Signal;
#[doc(hidden)]
pub use text::{printable, printable_json, without_logins};
pub use time::Timestamp;
