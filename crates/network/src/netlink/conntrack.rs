//! Tracked connections, which keep their address translation after the rules change.

use std::{io, net::SocketAddrV4};

use nix::errno::Errno;

use super::{Attrs, Fields, Requests, Socket, tolerate};

const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const HEADER: [u8; 4] = [libc::AF_INET as u8, 0, 0, 0];

const TUPLE_ORIGINAL: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const ID: u16 = 12;
const ZONE: u16 = 18;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
const IP_SOURCE: u16 = 1;
const IP_DESTINATION: u16 = 2;
const PROTOCOL_NUMBER: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;

pub(crate) struct Flow {
    pub(crate) is_tcp: bool,
    pub(crate) is_udp: bool,
    pub(crate) client: SocketAddrV4,
    /// Where the client sent to.
    pub(crate) asked: SocketAddrV4,
    /// Where that led, after translation.
    pub(crate) server: SocketAddrV4,
}

fn parse(fields: Fields<'_>) -> Option<Flow> {
    let end = |tuple: Fields<'_>, address, port| {
        let port = tuple.nested(TUPLE_PROTOCOL).array(port).map_or(0, u16::from_be_bytes);
        Some(SocketAddrV4::new(tuple.nested(TUPLE_IP).address(address)?, port))
    };
    let original = fields.nested(TUPLE_ORIGINAL);
    let [protocol] = original.nested(TUPLE_PROTOCOL).array(PROTOCOL_NUMBER)?;
    Some(Flow {
        is_tcp: i32::from(protocol) == libc::IPPROTO_TCP,
        is_udp: i32::from(protocol) == libc::IPPROTO_UDP,
        client: end(original, IP_SOURCE, SOURCE_PORT)?,
        asked: end(original, IP_DESTINATION, DESTINATION_PORT)?,
        server: end(fields.nested(TUPLE_REPLY), IP_SOURCE, SOURCE_PORT)?,
    })
}

/// Forgets the stale flows, in one walk of the table.
pub(crate) fn forget(socket: &mut Socket, stale: impl Fn(&Flow) -> bool) -> io::Result<()> {
    let doomed = socket.dump(GET, &HEADER, &Attrs::new(), |payload| {
        let fields = Fields::after(HEADER.len(), payload);
        parse(fields).filter(&stale)?;
        let identity = fields.iter().filter(|(kind, _)| [TUPLE_ORIGINAL, ID, ZONE].contains(kind));
        Some(identity.fold(Attrs::new(), |attrs, (kind, value)| attrs.bytes(kind, value)))
    })?;
    doomed.iter().try_for_each(|flow| {
        tolerate(socket.execute(&Requests::one(DELETE, 0, &HEADER, flow)), Errno::ENOENT)
    })
}
