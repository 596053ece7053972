//! The bounds that server and client keep to.

/// The largest message. It is gRPC's usual limit, so other clients need no setting.
pub(crate) const MAX_MESSAGE: usize = 4 << 20;
/// The most bytes of input, output or archive in one message.
pub(crate) const MAX_CHUNK: usize = 256 << 10;
/// The most calls at once on one connection. Others wait their turn.
pub(crate) const MAX_CALLS: u32 = 1024;
/// How much of one call can be in flight, unread.
pub(crate) const CALL_WINDOW: u32 = 512 << 10;
/// Room for every call's window, so that calls which are not read cannot hold up the others.
pub(crate) const CONNECTION_WINDOW: u32 = CALL_WINDOW * (MAX_CALLS + 1);
/// The largest HTTP/2 frame that is received.
pub(crate) const MAX_FRAME: u32 = 128 << 10;
/// The most bytes of headers in a request.
pub(crate) const MAX_HEADERS: u32 = 16 << 10;
/// The largest image archive.
pub(crate) const MAX_IMPORT: u64 = 64 << 30;
