//! Cubelet's service traits, with their requests and answers.
//!
//! The engine implements them for this machine, and the gRPC client for a daemon. The API servers
//! and the command line call only these traits, and do not know what serves them.
//!
//! - [`Service`] has the calls that the gRPC API carries.
//! - [`FullService`] adds those that it does not, which the E2B API needs.
//! - [`Builds`] builds Dockerfiles. The engine does not implement it: a builder on top of it does.
//!
//! The engine and the client dereference to a trait object, so their callers import no trait.

#![forbid(unsafe_code)]

mod artifacts;
mod audit;
mod builds;
mod caller;
mod changes;
mod cluster_node;
mod dockerfiles;
mod full_service;
mod manifests;
mod report;
mod request;
mod service;
#[cfg(feature = "tls")]
mod tls;
mod volume_files;

#[doc(hidden)]
pub use self::cluster_node::*;
#[cfg(feature = "tls")]
#[doc(hidden)]
pub use self::tls::tls_into_sandbox;
pub use self::{
    artifacts::*, audit::*, builds::*, caller::*, changes::*, dockerfiles::*, full_service::*,
    manifests::*, report::*, request::*, service::*, volume_files::*,
};
