//! What passes between a network and the egress proxy.

use std::{
    net::{Ipv4Addr, SocketAddrV4},
    sync::Arc,
};

use async_trait::async_trait;

use crate::{Result, SandboxId};

#[expect(clippy::disallowed_types, reason = "the stream is only passed on")]
type Stream = std::net::TcpStream;

/// Takes the connections that a [`Network`](super::Network) diverts, and hears what it sees.
pub trait Interceptor: Send + Sync + 'static {
    /// Takes over a connection. It must not block.
    fn serve(&self, connection: Intercepted);

    /// Notes a lookup or a connection that did not come to [`Interceptor::serve`]. It must not block.
    fn observe(&self, sandbox: SandboxId, observation: Observation);
}

/// A sandbox's connection, which the network has diverted before judging it.
#[non_exhaustive]
#[derive(derive_new::new, derive_more::Debug)]
#[debug("Intercepted {{ sandbox: {sandbox}, destination: {destination}, .. }}")]
pub struct Intercepted {
    /// The client.
    pub sandbox: SandboxId,
    /// The connection. It does not block.
    pub stream: Stream,
    /// What the sandbox dialled.
    pub destination: SocketAddrV4,
    /// The way on. Hold it for as long as the connection lasts.
    pub route: Arc<dyn Route>,
}

/// Applies a sandbox's current egress rules for one of its connections.
#[async_trait]
pub trait Route: Send + Sync {
    /// Says which addresses, if any, the connection may go on to.
    async fn judge(&self, server: Server<'_>, port: u16) -> Ruling;

    /// Connects to an address that was allowed. The stream does not block.
    async fn connect(&self, address: SocketAddrV4) -> Result<Stream>;

    /// Returns once the rules have changed since the last call, or since the connection began.
    async fn changed(&self);

    /// Whether the connection is one of the few that may have large buffers.
    fn has_large_buffers(&self) -> bool;
}

/// What is known of the server that a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server<'a> {
    /// A name, which is resolved.
    Name(&'a str),
    /// A name, and the address that was dialled. The name is resolved if a rule is about it.
    Dialled(&'a str, Ipv4Addr),
    /// A name, and the address that stands for it.
    Resolved(&'a str, Ipv4Addr),
    /// An address, which no rule about a name opens.
    Address(Ipv4Addr),
    /// An address, under the rules about the names that the sandbox has resolved to it.
    LookedUp(Ipv4Addr),
}

/// What the rules say of a connection.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ruling {
    /// The addresses that may be dialled. There are none if it is denied.
    pub addresses: Vec<Ipv4Addr>,
    /// The rule that decided, in words.
    pub rule: String,
    /// Whether a rule is about the name.
    pub is_by_name: bool,
    /// Whether a rule is about any name, so that a server's other names may be denied.
    pub names_matter: bool,
}

/// Something that a sandbox did on the network.
#[derive(Clone, Debug, PartialEq, Eq, derive_new::new)]
#[non_exhaustive]
pub struct Observation {
    /// What it did.
    pub kind: ObservationKind,
    /// A name or an address.
    #[new(into)]
    pub host: String,
    /// The port, if it has one.
    pub port: Option<u16>,
    /// Whether it was let through.
    pub is_allowed: bool,
    /// The rule that decided, in words.
    #[new(into)]
    pub rule: String,
}

/// The kind of an [`Observation`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ObservationKind {
    /// A name was looked up.
    Lookup,
    /// A connection was opened.
    Connection,
    /// The secret of this name was put in a request.
    Secret(String),
}
