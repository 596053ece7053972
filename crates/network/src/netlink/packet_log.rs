//! NFLOG, through which the firewall passes copies of packets to this process.

use std::{io, net::Ipv4Addr};

use nix::sys::socket::SockProtocol;

use super::{Attrs, Fields, Message, Requests, Socket, array_at};

const PACKET: u16 = 0x400;
const CONFIGURE: u16 = 0x401;
const HEADER: usize = 4;

const COMMAND: u16 = 1;
const MODE: u16 = 2;
const BATCH_SIZE: u16 = 5;
const BIND: u8 = 1;
const COPY_PACKET: u8 = 2;
/// The longest IPv4 header, and two ports.
const COPIED_BYTES: u32 = 64;

const PAYLOAD: u16 = 9;
const PREFIX: u16 = 10;

/// How many groups are tried, since another program may have one.
const TRIES: u16 = 64;

/// The headers of a logged packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Packet {
    pub(crate) source: Ipv4Addr,
    pub(crate) destination: Ipv4Addr,
    pub(crate) protocol: i32,
    /// The destination's, for TCP and UDP.
    pub(crate) port: Option<u16>,
}

impl Packet {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (length, protocol) = (usize::from(bytes.first()? & 15) * 4, i32::from(*bytes.get(9)?));
        let has_port = [libc::IPPROTO_TCP, libc::IPPROTO_UDP].contains(&protocol);
        Some(Self {
            source: array_at::<4>(bytes, 12)?.into(),
            destination: array_at::<4>(bytes, 16)?.into(),
            protocol,
            port: array_at(bytes, length + 2).filter(|_| has_port).map(u16::from_be_bytes),
        })
    }
}

/// Takes the first free group from `first` on. The socket has it until it closes.
pub(crate) fn bind(first: u16) -> io::Result<(Socket, u16)> {
    let mut socket = Socket::listen(SockProtocol::NetlinkNetFilter, 0)?;
    let mode = [&COPIED_BYTES.to_be_bytes()[..], &[COPY_PACKET, 0]].concat();
    let attrs = Attrs::new().bytes(COMMAND, &[BIND]).bytes(MODE, &mode).big(BATCH_SIZE, 1);
    let mut bound = Ok(());
    for group in (0..TRIES).map(|step| first.wrapping_add(step)) {
        let header = [[0; 2], group.to_be_bytes()].concat();
        bound = socket.execute(&Requests::one(CONFIGURE, 0, &header, &attrs));
        if bound.is_ok() {
            return Ok((socket, group));
        }
    }
    bound.map(|()| (socket, first))
}

/// The prefix of the rule that logged a packet, and the packet.
pub(crate) fn parse<'a>(message: &Message<'a>) -> Option<(&'a str, Packet)> {
    let fields = (message.kind == PACKET).then(|| Fields::after(HEADER, message.payload))?;
    Some((fields.text(PREFIX)?, Packet::parse(fields.bytes(PAYLOAD)?)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_packets() {
        let head = [0x46, 0, 0, 0, 0, 0, 0, 0, 64, 6, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2];
        let with_options = [&head[..], &[1; 4], &[0, 9, 1, 187]].concat();
        let packet = Packet::parse(&with_options).unwrap();
        assert_eq!((packet.destination, packet.port), ([10, 0, 0, 2].into(), Some(443)));
        cubelet_fuzz::fuzz(&[with_options], |bytes| {
            let Some(packet) = Packet::parse(bytes) else { return false };
            assert_eq!(packet.source.octets(), bytes[12..16]);
            true
        });
    }
}
