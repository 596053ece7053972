//! The expressions of an nftables rule. Numbers are those of `linux/netfilter/nf_tables.h`.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddrV4},
    time::Duration,
};

use ipnet::IpNet;

use super::Attrs;

const VERDICT: u32 = 0;
/// The first of the 32-bit registers, where keys are put together.
const KEY: u32 = 8;
/// A register beyond the longest key.
const SPARE: u32 = 20;
const META_MARK: u32 = 3;
const CT_ZONE: u32 = 17;
pub(super) const OBJECT_CT_TIMEOUT: u32 = 7;

pub(crate) const ESTABLISHED_OR_RELATED: u32 = 2 | 4;
pub(crate) const RELATED: u32 = 4;
pub(crate) const NEW: u32 = 8;
pub(crate) const UNTRACKED: u32 = 64;
/// The status of a connection that has its entry in the table, as after its first packet.
pub(crate) const CONFIRMED: u32 = 8;
pub(crate) const DESTINATION_TRANSLATED: u32 = 32;

/// A field or property of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Field {
    InLink,
    OutLink,
    InLinkKind,
    OutLinkKind,
    Source,
    Destination,
    Source6,
    Destination6,
    NextHop,
    NextHop6,
    /// One of `NFPROTO_`.
    Family,
    /// One of `ETH_P_`.
    EtherType,
    /// Bytes at an offset from the start of the IP header.
    Header {
        offset: u32,
        length: u32,
    },
    /// One of `RTN_`.
    DestinationType,
    Protocol,
    Port,
    /// The port that the client sent to, before any translation.
    OriginalPort,
    /// The address that opened the packet's connection.
    Client,
    /// The address that answers it, after any translation.
    Server,
    Mark,
    ConnectionState,
    ConnectionStatus,
}

impl Field {
    pub(crate) fn length(self) -> u32 {
        match self {
            Self::InLink | Self::OutLink | Self::InLinkKind | Self::OutLinkKind => 16,
            Self::Source6 | Self::Destination6 | Self::NextHop6 => 16,
            Self::Header { length, .. } => length,
            Self::Protocol | Self::Family => 1,
            Self::Port | Self::OriginalPort | Self::EtherType => 2,
            _ => 4,
        }
    }

    /// The type by which `nft` knows how to print it.
    pub(crate) fn datatype(self) -> u32 {
        match self {
            Self::InLink | Self::OutLink | Self::InLinkKind | Self::OutLinkKind => 41,
            Self::Source | Self::Destination | Self::NextHop | Self::Client | Self::Server => 7,
            Self::Source6 | Self::Destination6 | Self::NextHop6 => 8,
            Self::EtherType => 10,
            Self::Protocol => 12,
            Self::Port => 13,
            _ => 4,
        }
    }
}

/// The shape of a set, or of a map to an address and port.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Set {
    pub(crate) name: &'static str,
    pub(crate) key: &'static [Field],
    pub(crate) has_ranges: bool,
    pub(crate) is_map: bool,
    /// For a set that rules add to, the most members that it takes.
    pub(crate) dynamic_size: Option<u32>,
    /// How long a member stays.
    pub(crate) timeout: Option<Duration>,
}

impl Set {
    pub(crate) const fn new(name: &'static str, key: &'static [Field]) -> Self {
        Self { name, key, has_ranges: false, is_map: false, dynamic_size: None, timeout: None }
    }
}

pub(crate) fn value(bytes: &[u8]) -> Attrs {
    Attrs::new().bytes(1, bytes)
}

pub(crate) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// A stateful condition: a rate limit or a connection count.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Meter {
    /// The packet is within this many a second, with a burst of as many.
    WithinRate(u32),
    OverRate(u32),
    OverRatePerMinute(u32),
    /// More than this many of the connections that it has seen are still open.
    OverConnections(u32),
}

impl Meter {
    fn expression(self) -> Attrs {
        let limit = |rate: u32, seconds, is_over: bool| {
            let data = Attrs::new().big64(1, rate.into()).big64(2, seconds);
            ("limit", data.big(3, rate).big(4, 0).big(5, is_over.into()))
        };
        let (name, data) = match self {
            Self::WithinRate(rate) => limit(rate, 1, false),
            Self::OverRate(rate) => limit(rate, 1, true),
            Self::OverRatePerMinute(rate) => limit(rate, 60, true),
            Self::OverConnections(count) => ("connlimit", Attrs::new().big(1, count).big(2, 1)),
        };
        Attrs::new().text(1, name).nested(2, data)
    }
}

/// A rule: conditions, then actions.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rule(pub(super) Attrs);

impl Rule {
    pub(crate) fn new() -> Self {
        Self::default()
    }

    fn then(self, name: &str, data: Attrs) -> Self {
        Self(self.0.nested(1, Attrs::new().text(1, name).nested(2, data)))
    }

    fn load(self, field: Field, register: u32) -> Self {
        let into = Attrs::new().big(1, register);
        let (name, data) = match field {
            Field::InLink => ("meta", into.big(2, 6)),
            Field::OutLink => ("meta", into.big(2, 7)),
            Field::InLinkKind => ("meta", into.big(2, 26)),
            Field::OutLinkKind => ("meta", into.big(2, 27)),
            Field::Protocol => ("meta", into.big(2, 16)),
            Field::Mark => ("meta", into.big(2, META_MARK)),
            Field::Source => ("payload", into.big(2, 1).big(3, 12).big(4, 4)),
            Field::Destination => ("payload", into.big(2, 1).big(3, 16).big(4, 4)),
            Field::Source6 => ("payload", into.big(2, 1).big(3, 8).big(4, 16)),
            Field::Destination6 => ("payload", into.big(2, 1).big(3, 24).big(4, 16)),
            Field::Header { offset, length } => {
                ("payload", into.big(2, 1).big(3, offset).big(4, length))
            }
            Field::NextHop => ("rt", into.big(2, 1)),
            Field::NextHop6 => ("rt", into.big(2, 2)),
            Field::Family => ("meta", into.big(2, 15)),
            Field::EtherType => ("meta", into.big(2, 1)),
            Field::OriginalPort => ("ct", into.big(2, 12).bytes(3, &[0])),
            Field::Client => ("ct", into.big(2, 19).bytes(3, &[0])),
            Field::Server => ("ct", into.big(2, 19).bytes(3, &[1])),
            Field::Port => ("payload", into.big(2, 2).big(3, 2).big(4, 2)),
            Field::DestinationType => ("fib", into.big(2, 3).big(3, 2)),
            Field::ConnectionState => ("ct", into.big(2, 0)),
            Field::ConnectionStatus => ("ct", into.big(2, 2)),
        };
        self.then(name, data)
    }

    fn load_key(mut self, key: &[Field]) -> Self {
        let mut register = KEY;
        for field in key {
            self = self.load(*field, register);
            register += field.length().div_ceil(4);
        }
        self
    }

    fn constant(self, register: u32, bytes: &[u8]) -> Self {
        self.then("immediate", Attrs::new().big(1, register).nested(2, value(bytes)))
    }

    fn and_xor(self, register: u32, mask: impl AsRef<[u8]>, xor: impl AsRef<[u8]>) -> Self {
        let (mask, xor) = (mask.as_ref(), xor.as_ref());
        let data = Attrs::new().big(1, register).big(2, register).big(3, mask.len() as u32);
        self.then("bitwise", data.nested(4, value(mask)).nested(5, value(xor)))
    }

    fn compare(self, equal: bool, bytes: &[u8]) -> Self {
        self.then("cmp", Attrs::new().big(1, KEY).big(2, u32::from(!equal)).nested(3, value(bytes)))
    }

    /// The field starts with these bytes.
    pub(crate) fn is(self, field: Field, bytes: impl AsRef<[u8]>) -> Self {
        self.load(field, KEY).compare(true, bytes.as_ref())
    }

    pub(crate) fn differs(self, field: Field, bytes: impl AsRef<[u8]>) -> Self {
        self.load(field, KEY).compare(false, bytes.as_ref())
    }

    pub(crate) fn within(self, field: Field, range: impl Into<IpNet>) -> Self {
        let range = range.into();
        let mask = octets(range.netmask());
        (self.load(field, KEY).and_xor(KEY, &mask, vec![0; mask.len()]))
            .compare(true, &octets(range.network()))
    }

    pub(crate) fn has_any(self, field: Field, bits: u32) -> Self {
        self.load(field, KEY).and_xor(KEY, bits.to_ne_bytes(), [0; 4]).compare(false, &[0; 4])
    }

    pub(crate) fn has_none(self, field: Field, bits: u32) -> Self {
        self.load(field, KEY).and_xor(KEY, bits.to_ne_bytes(), [0; 4]).compare(true, &[0; 4])
    }

    /// Matches a fragment. Only for a rule about IPv4.
    pub(crate) fn fragment(self) -> Self {
        let more_and_offset = Field::Header { offset: 6, length: 2 };
        self.load(more_and_offset, KEY).and_xor(KEY, [0x3f, 0xff], [0; 2]).compare(false, &[0; 2])
    }

    /// Matches a packet without the SYN flag. Only for a rule about TCP.
    pub(crate) fn lacks_syn(self) -> Self {
        let flags = Attrs::new().big(1, KEY).big(2, 2).big(3, 13).big(4, 1);
        self.then("payload", flags).and_xor(KEY, [2], [0]).compare(true, &[0])
    }

    pub(crate) fn in_set(self, key: &[Field], set: &str) -> Self {
        self.load_key(key).then("lookup", Attrs::new().text(1, set).big(2, KEY))
    }

    pub(crate) fn not_in_set(self, key: &[Field], set: &str) -> Self {
        self.load_key(key).then("lookup", Attrs::new().text(1, set).big(2, KEY).big(5, 1))
    }

    /// Looks up an address and port, for [`Rule::dnat_to_mapped`].
    pub(crate) fn in_map(self, key: &[Field], map: &str) -> Self {
        self.load_key(key).then("lookup", Attrs::new().text(1, map).big(2, KEY).big(3, KEY))
    }

    /// One meter for all packets that get this far.
    pub(crate) fn meter(self, meter: Meter) -> Self {
        Self(self.0.nested(1, meter.expression()))
    }

    /// Adds the key to a set, or renews it there. It does not match if the set is full. With a
    /// meter, each key has one of its own, which has to match too.
    pub(crate) fn add_or_update(self, key: Field, set: &Set, meter: Option<Meter>) -> Self {
        self.add_to_set(key, set, set.timeout.is_some(), meter)
    }

    /// Adds the key to a set. A member that is there already keeps its time.
    pub(crate) fn add_once(self, key: Field, set: &Set) -> Self {
        self.add_to_set(key, set, false, None)
    }

    fn add_to_set(self, key: Field, set: &Set, renews: bool, meter: Option<Meter>) -> Self {
        let mut data = Attrs::new().text(1, set.name).big(3, renews.into()).big(4, KEY);
        if let Some(meter) = meter {
            data = data.nested(7, meter.expression());
        }
        self.load(key, KEY).then("dynset", data)
    }

    /// Gives a new connection the named timeouts, if they are for its protocol.
    pub(crate) fn use_timeouts(self, name: &str) -> Self {
        self.then("objref", Attrs::new().big(1, OBJECT_CT_TIMEOUT).text(2, name))
    }

    /// Sends an untracked copy as the host's own packet, with this next hop.
    pub(crate) fn duplicate_to(self, next_hop: Ipv4Addr) -> Self {
        self.constant(KEY, &next_hop.octets()).then("dup", Attrs::new().big(1, KEY))
    }

    /// Has an untracked packet tracked after all, by putting it in the default zone.
    pub(crate) fn track(self) -> Self {
        self.constant(KEY, &[0; 2]).then("ct", Attrs::new().big(2, CT_ZONE).big(4, KEY))
    }

    /// Passes a copy of the packet to the socket that has an NFLOG group.
    pub(crate) fn log(self, group: u16, prefix: &str) -> Self {
        self.then("log", Attrs::new().bytes(1, &group.to_be_bytes()).text(2, prefix))
    }

    pub(crate) fn count(self) -> Self {
        self.then("counter", Attrs::new())
    }

    pub(crate) fn add_mark(self, bits: u32) -> Self {
        (self.load(Field::Mark, SPARE).and_xor(SPARE, (!bits).to_ne_bytes(), bits.to_ne_bytes()))
            .then("meta", Attrs::new().big(2, META_MARK).big(3, SPARE))
    }

    fn translation(of_destination: bool) -> Attrs {
        Attrs::new().big(1, of_destination.into()).big(2, libc::NFPROTO_IPV4 as u32).big(3, KEY)
    }

    pub(crate) fn dnat_to_mapped(self) -> Self {
        self.then("nat", Self::translation(true).big(5, KEY + 1))
    }

    pub(crate) fn dnat_to(self, to: SocketAddrV4) -> Self {
        (self.constant(KEY, &to.ip().octets()).constant(KEY + 1, &to.port().to_be_bytes()))
            .dnat_to_mapped()
    }

    pub(crate) fn snat_to(self, source: Ipv4Addr) -> Self {
        self.constant(KEY, &source.octets()).then("nat", Self::translation(false))
    }

    pub(crate) fn masquerade(self) -> Self {
        self.then("masq", Attrs::new())
    }

    pub(crate) fn reset(self) -> Self {
        self.then("reject", Attrs::new().big(1, 1))
    }

    /// Answers with ICMP's "administratively prohibited".
    pub(crate) fn reject(self) -> Self {
        self.then("reject", Attrs::new().big(1, 0).bytes(2, &[13]))
    }

    /// As [`Rule::reject`], in a table that is for both IPv4 and IPv6.
    pub(crate) fn reject_inet(self) -> Self {
        self.then("reject", Attrs::new().big(1, 2).bytes(2, &[3]))
    }

    fn verdict(self, verdict: Attrs) -> Self {
        let data = Attrs::new().nested(2, verdict);
        self.then("immediate", Attrs::new().big(1, VERDICT).nested(2, data))
    }

    pub(crate) fn accept(self) -> Self {
        self.verdict(Attrs::new().big(1, libc::NF_ACCEPT as u32))
    }

    pub(crate) fn drop_packet(self) -> Self {
        self.verdict(Attrs::new().big(1, libc::NF_DROP as u32))
    }

    pub(crate) fn jump(self, chain: &str) -> Self {
        self.verdict(Attrs::new().big(1, libc::NFT_JUMP as u32).text(2, chain))
    }

    /// Goes on after the rule that jumped here.
    pub(crate) fn return_to_caller(self) -> Self {
        self.verdict(Attrs::new().big(1, libc::NFT_RETURN as u32))
    }

    pub(crate) fn goto(self, chain: &str) -> Self {
        self.verdict(Attrs::new().big(1, libc::NFT_GOTO as u32).text(2, chain))
    }
}
