//! The expressions of an nftables rule. Numbers are those of `linux/netfilter/nf_tables.h`.

use std::net::{Ipv4Addr, SocketAddrV4};

use ipnet::Ipv4Net;

use super::Attrs;

const VERDICT: u32 = 0;
/// The first of the 32-bit registers, where keys are put together.
const KEY: u32 = 8;
/// A register beyond the longest key.
const SPARE: u32 = 20;
const META_MARK: u32 = 3;

pub(crate) const ESTABLISHED_OR_RELATED: u32 = 2 | 4;
pub(crate) const NEW: u32 = 8;
pub(crate) const DESTINATION_TRANSLATED: u32 = 32;

/// Something about a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Field {
    InLink,
    OutLink,
    InLinkKind,
    OutLinkKind,
    Source,
    Destination,
    /// One of `RTN_`.
    DestinationType,
    Protocol,
    Port,
    Mark,
    ConnectionState,
    ConnectionStatus,
}

impl Field {
    pub(crate) fn length(self) -> u32 {
        match self {
            Self::InLink | Self::OutLink | Self::InLinkKind | Self::OutLinkKind => 16,
            Self::Protocol => 1,
            Self::Port => 2,
            _ => 4,
        }
    }

    /// The type by which `nft` knows how to print it.
    pub(crate) fn datatype(self) -> u32 {
        match self {
            Self::InLink | Self::OutLink | Self::InLinkKind | Self::OutLinkKind => 41,
            Self::Source | Self::Destination => 7,
            Self::Protocol => 12,
            Self::Port => 13,
            _ => 4,
        }
    }
}

pub(crate) fn value(bytes: &[u8]) -> Attrs {
    Attrs::new().bytes(1, bytes)
}

/// A rule: conditions, then what is done.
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

    fn and_xor(self, register: u32, mask: [u8; 4], xor: [u8; 4]) -> Self {
        let data = Attrs::new().big(1, register).big(2, register).big(3, 4);
        self.then("bitwise", data.nested(4, value(&mask)).nested(5, value(&xor)))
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

    pub(crate) fn within(self, field: Field, range: Ipv4Net) -> Self {
        (self.load(field, KEY).and_xor(KEY, range.netmask().octets(), [0; 4]))
            .compare(true, &range.network().octets())
    }

    pub(crate) fn has_any(self, field: Field, bits: u32) -> Self {
        self.load(field, KEY).and_xor(KEY, bits.to_ne_bytes(), [0; 4]).compare(false, &[0; 4])
    }

    pub(crate) fn has_none(self, field: Field, bits: u32) -> Self {
        self.load(field, KEY).and_xor(KEY, bits.to_ne_bytes(), [0; 4]).compare(true, &[0; 4])
    }

    /// For a rule that is about TCP only.
    pub(crate) fn lacks_syn(self) -> Self {
        let flags = Attrs::new().big(1, KEY).big(2, 2).big(3, 13).big(4, 1);
        let syn = Attrs::new().big(1, KEY).big(2, KEY).big(3, 1);
        self.then("payload", flags)
            .then("bitwise", syn.nested(4, value(&[2])).nested(5, value(&[0])))
            .compare(true, &[0])
    }

    pub(crate) fn in_set(self, key: &[Field], set: &str) -> Self {
        self.load_key(key).then("lookup", Attrs::new().text(1, set).big(2, KEY))
    }

    pub(crate) fn not_in_set(self, key: &[Field], set: &str) -> Self {
        self.load_key(key).then("lookup", Attrs::new().text(1, set).big(2, KEY).big(5, 1))
    }

    /// Looks up an address and port, for [`Rule::redirect_to_mapped`].
    pub(crate) fn in_map(self, key: &[Field], map: &str) -> Self {
        self.load_key(key).then("lookup", Attrs::new().text(1, map).big(2, KEY).big(3, KEY))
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

    pub(crate) fn redirect_to_mapped(self) -> Self {
        self.then("nat", Self::translation(true).big(5, KEY + 1))
    }

    pub(crate) fn redirect_to(self, to: SocketAddrV4) -> Self {
        (self.constant(KEY, &to.ip().octets()).constant(KEY + 1, &to.port().to_be_bytes()))
            .redirect_to_mapped()
    }

    pub(crate) fn send_as(self, source: Ipv4Addr) -> Self {
        self.constant(KEY, &source.octets()).then("nat", Self::translation(false))
    }

    pub(crate) fn masquerade(self) -> Self {
        self.then("masq", Attrs::new())
    }

    pub(crate) fn reset(self) -> Self {
        self.then("reject", Attrs::new().big(1, 1))
    }

    /// Answers with ICMP's "administratively prohibited".
    pub(crate) fn prohibit(self) -> Self {
        self.then("reject", Attrs::new().big(1, 0).bytes(2, &[13]))
    }

    fn verdict(self, verdict: Attrs) -> Self {
        let data = Attrs::new().nested(2, verdict);
        self.then("immediate", Attrs::new().big(1, VERDICT).nested(2, data))
    }

    pub(crate) fn accept(self) -> Self {
        self.verdict(Attrs::new().big(1, libc::NF_ACCEPT as u32))
    }

    pub(crate) fn discard(self) -> Self {
        self.verdict(Attrs::new().big(1, libc::NF_DROP as u32))
    }

    pub(crate) fn jump(self, chain: &str) -> Self {
        self.verdict(Attrs::new().big(1, libc::NFT_JUMP as u32).text(2, chain))
    }

    /// Goes on after the rule that jumped here.
    pub(crate) fn go_back(self) -> Self {
        self.verdict(Attrs::new().big(1, libc::NFT_RETURN as u32))
    }

    pub(crate) fn goto(self, chain: &str) -> Self {
        self.verdict(Attrs::new().big(1, libc::NFT_GOTO as u32).text(2, chain))
    }
}
