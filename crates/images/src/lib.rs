//! Pulls, imports and unpacks OCI images, and makes root filesystems on them.
//!
//! [`ImageStore`] is a [`StorageDriver`](cubelet_sandbox_core::adapter::StorageDriver). It needs
//! root, since layers keep their owners and overlayfs's markers, but it mounts only the disks of
//! sandboxes and snapshots.

mod catalog;
mod digest;
mod disk;
mod driver;
#[doc(hidden)]
pub mod external;
mod finalize;
mod holds;
mod host;
mod import;
mod layers;
mod logins;
mod manifest;
mod orphans;
mod publish;
mod pull;
mod records;
mod reference;
mod registry;
mod rootfs;
mod settings;
mod shared_task;
mod snapshot;
mod state;
mod store;
mod tarball;
mod unpack;

use cubelet_sandbox_core::{Error, Result};
pub use settings::Settings;
pub use store::ImageStore;

/// Runs work that waits for the disk, away from the runtime's worker threads.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::internal)?
}

/// Does `work` between two of the points at which the crash tests stop the daemon.
fn between_crash_points<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let pass = |moment| {
        if cfg!(debug_assertions) {
            tracing::trace!(target: "crash_point", "{moment} {what}");
        }
    };
    pass("before");
    let done = work();
    pass("after");
    done
}

/// Quotes untrusted text for a message, and truncates it if it is long.
fn excerpt(text: &str) -> String {
    match text.char_indices().nth(120) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
