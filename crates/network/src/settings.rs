//! What a machine's owner can choose.

use std::{net::IpAddr, path::PathBuf};

use cubelet_sandbox_core::{Error, Result, spec::Destination};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::{CniSettings, policy, subnet};

/// The settings of a [`crate::RoutedNetwork`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// The sandboxes' addresses, from a /8 to a /30. `None` picks a /20 that the machine does not use.
    pub subnet: Option<Ipv4Net>,
    /// The MTU of sandboxes' links. `None` follows the uplink.
    pub mtu: Option<u32>,
    /// What every sandbox can reach, unless its own rules deny it.
    pub allow: Vec<Destination>,
    /// The name servers to ask. Empty means those of `resolv_conf`.
    pub dns: Vec<IpAddr>,
    /// The file that names the host's name servers, search domains and options.
    pub resolv_conf: PathBuf,
    /// Where the plugins for a cluster's pods are.
    pub cni: CniSettings,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            subnet: None,
            mtu: None,
            allow: Vec::new(),
            dns: Vec::new(),
            resolv_conf: "/etc/resolv.conf".into(),
            cni: CniSettings::default(),
        }
    }
}

impl Settings {
    pub(crate) fn validate(&self) -> Result<()> {
        self.subnet.map_or(Ok(()), subnet::validate)?;
        if let Some(mtu) = self.mtu.filter(|mtu| !(576..=65535).contains(mtu)) {
            return Err(Error::invalid(format_args!(
                "network.mtu is {mtu}: give a number from 576 to 65535"
            )));
        }
        policy::check_count("network.allow", self.allow.len())
    }
}
