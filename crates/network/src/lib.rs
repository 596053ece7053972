//! Addresses, links, port maps and egress rules for Cubelet sandboxes.
//!
//! [`RoutedNetwork`] implements [`cubelet_sandbox_core::adapter::Network`] with one routed veth
//! link per sandbox, a fixed set of nftables rules and a DNS forwarder. It talks to the kernel
//! directly, and needs neither `ip` nor `nft`. [`checks`] says whether a machine can run it.
//! [`ClusterNetwork`] attaches the pods of a Kubernetes cluster with CNI plugins instead.

#![forbid(unsafe_code)]

mod bandwidth;
mod checks;
mod cni;
mod connection_log;
mod connections;
mod dns;
mod dns_firewall_entries;
mod firewall;
mod host;
mod instance;
mod interface_names;
mod lease;
mod namespace;
mod netlink;
mod policy;
mod ports;
mod proxy;
mod raw_sockets;
mod routed;
mod settings;
mod state;
mod subnet;
mod veth;
mod watch;

pub use checks::checks;
pub use cni::{ClusterNetwork, CniSettings};
pub use connections::ConnectionSettings;
#[doc(hidden)]
pub use dns::host_resolver;
pub use routed::RoutedNetwork;
pub use settings::Settings;
