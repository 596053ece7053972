//! Runs sandboxes on one Linux machine. This library gives a program the engine with the built-in
//! runtime, image store and network, as the `cubelet` daemon has them.
//!
//! Call [`run_helper_if_requested`] first in `main`, then [`start`]. See `examples/embed.rs`.
//! With `default-features = false`, the command line and the gRPC server are left out.

#[cfg(feature = "cli")]
mod commands;
mod config;
#[cfg(feature = "cli")]
mod daemon;
mod wiring;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub use commands::main;
pub use config::{
    AuditExport, ClassConfig, Config, ListenAddress, Log, LogFormat, LogLevel, Proxy,
};
#[cfg(feature = "e2b")]
pub use cubelet_e2b as e2b;
pub use cubelet_engine::{self as engine, Engine};
pub use cubelet_runtime_oci::{Dialect, run_helper_if_requested};
pub use cubelet_sandbox_core::{self as model, Error, ErrorKind, Result};
pub use wiring::{checks, start};
