//! The names of an instance's interfaces and tables on the host, and its numbers and marks.

use std::net::Ipv4Addr;

use cubelet_sandbox_core::InstanceId;

/// The prefix of every Cubelet's table names.
pub(crate) const TABLE_PREFIX: &str = "cubelet-";

/// The bit of the packet mark that says "Cubelet's table has checked this packet".
pub(crate) const MARK: u32 = 0x1000;
/// The bit that says "this connection is for the egress proxy", or "is from it".
pub(crate) const PROXY_MARK: u32 = 0x2000;

#[derive(Clone, Debug)]
pub(crate) struct Names {
    /// The name of the nftables tables, and the start of comments in other tables.
    pub(crate) table: String,
    pub(crate) link_prefix: String,
    /// Identifies objects that have no name: the metric of routes, and the group of links to delete.
    pub(crate) number: u32,
}

impl Names {
    pub(crate) fn new(instance: InstanceId) -> Self {
        let digits = instance.to_string();
        let bits = u32::from_str_radix(&digits, 16).expect("an instance ID is six hex digits");
        Self {
            table: format!("{TABLE_PREFIX}{digits}"),
            link_prefix: format!("cl{digits}-"),
            number: 0x0c00_0000 | bits,
        }
    }

    /// The host's end of the link to an address. The name has the 15 bytes that one may have.
    pub(crate) fn link(&self, address: Ipv4Addr) -> String {
        format!("{}{:06x}", self.link_prefix, address.to_bits() & 0xff_ffff)
    }
}

/// Whether a link leads to a sandbox of any Cubelet.
pub(crate) fn is_sandbox_link(name: &str) -> bool {
    let parts = name.strip_prefix("cl").and_then(|rest| rest.split_once('-'));
    parts.is_some_and(|(instance, _)| instance.parse::<InstanceId>().is_ok())
}
