//! Calls a daemon.

/// The generated client of a service, over a [`Client`]'s connection.
macro_rules! stub {
    ($client:expr, $generated:ident) => {
        $generated::with_origin(
            $client.connection.clone(),
            http::Uri::from_static("http://localhost"),
        )
        .max_decoding_message_size($crate::client::MAX_ANSWER)
    };
}

mod artifacts;
mod audit;
mod builds;
mod connection;
mod images;
mod manifests;
mod node;
mod processes;
mod sandboxes;
mod snapshots;
mod streams;

use std::{ops::Deref, path::Path};

use cubelet_sandbox_core::{Error, Result};
use cubelet_service::{SandboxRef, Service};

use self::connection::Connection;
use crate::{convert::Wire, limits::MAX_MESSAGE};

/// An answer can be larger than the request that it repeats.
const MAX_ANSWER: usize = 4 * MAX_MESSAGE;

/// A connection to a daemon. Its calls are those of [`Service`], to which it dereferences. They
/// fail with the daemon's errors, or with `Unavailable` if the daemon cannot be reached.
///
/// Clones share the connection. If it is lost, the next call makes a new one; no call is repeated.
#[derive(Clone, Debug)]
pub struct Client {
    connection: Connection,
}

fn read<M: Wire<W>, W>(wire: W) -> Result<M> {
    M::from_wire(wire).map_err(|invalid| {
        Error::internal(format_args!("cannot read the daemon's answer: {}", Error::from(invalid)))
    })
}

fn names(target: &SandboxRef) -> (String, String) {
    (target.namespace.to_string(), target.name.to_string())
}

impl Client {
    /// Connects to the daemon on a Unix socket. Fails with `Unavailable` if there is none.
    pub async fn connect(socket: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { connection: Connection::open(socket.as_ref()).await? })
    }
}

impl Service for Client {}

/// Lets a caller use the service traits without importing them.
impl Deref for Client {
    type Target = dyn Service;

    fn deref(&self) -> &Self::Target {
        self
    }
}
