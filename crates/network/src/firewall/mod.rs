//! This instance's nftables tables, and its accept rules in other firewalls.

mod chains;
pub(crate) mod foreign;
pub(crate) mod legacy;
pub(crate) mod sets;

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4},
};

use cubelet_sandbox_core::spec::Protocol;

pub(crate) use self::chains::Ruleset;
use self::sets::Member;
use crate::{
    dns,
    host::baseline::Baseline,
    interface_names::{Names, TABLE_PREFIX},
    netlink::{
        Socket,
        nftables::{self, ChainKind, Hook, IPV4, IPV6, Table, Transaction},
    },
    policy::{DnsEntry, Scope, Tier},
    ports::HostPort,
};

fn table(names: &Names, family: u8) -> Table {
    Table { family, name: names.table.clone() }
}

fn forwarding_guard() -> Table {
    Table { family: IPV4, name: format!("{TABLE_PREFIX}forwarding") }
}

/// The tables of a running instance.
pub(crate) struct Firewall {
    /// Owns the live table. It also stays open because closing one can wait for RCU.
    socket: Socket,
    ipv4: Table,
    ipv6: Table,
    pub(crate) ruleset: Ruleset,
    node_rules: Vec<Member>,
}

impl Firewall {
    /// Makes the live table. The others are left as they are until [`Firewall::write`].
    pub(crate) fn start(
        names: &Names,
        ruleset: Ruleset,
        node_rules: Vec<Member>,
        forwarder: dns::Ports,
        proxy: Option<u16>,
    ) -> io::Result<Self> {
        let mut socket = Socket::netfilter()?;
        let live = Table { family: IPV4, name: format!("{}-live", names.table) };
        let mut transaction = Transaction::new();
        transaction.add_owned_table(&live);
        for (name, entry, rules) in ruleset.live(forwarder, proxy) {
            transaction.add_chain(&live, name, entry, &rules);
        }
        transaction.commit(&mut socket)?;
        Ok(Self { socket, ipv4: table(names, IPV4), ipv6: table(names, IPV6), ruleset, node_rules })
    }

    pub(crate) fn socket(&mut self) -> &mut Socket {
        &mut self.socket
    }

    /// Replaces the tables, with these members for the sandboxes.
    pub(crate) fn write(&mut self, mut members: Vec<Member>) -> io::Result<()> {
        let mut transaction = Transaction::new();
        for table in [&self.ipv4, &self.ipv6] {
            transaction.reset_table(table);
        }
        for set in sets::all() {
            transaction.add_set(&self.ipv4, &set);
        }
        for (table, chains) in [&self.ipv4, &self.ipv6].into_iter().zip(self.ruleset.chains()) {
            for (name, entry, rules) in chains {
                transaction.add_chain(table, name, entry, &rules);
            }
        }
        let older_links = self.ruleset.baseline.iter().flat_map(|baseline| &baseline.links);
        members.extend(older_links.map(|link| sets::older_link(link)));
        members.extend([Protocol::Tcp, Protocol::Udp].map(sets::transport));
        members.extend_from_slice(&self.node_rules);
        members.sort_by_key(|(set, _)| *set);
        // The kernel fills sets of ranges a moment after it switches to the new rules. Until the
        // second step lets them in, sandboxes' packets are dropped, and so miss no deny rule.
        let (sandboxes, rest): (Vec<_>, Vec<_>) =
            members.into_iter().partition(|(set, _)| *set == sets::SANDBOXES.name);
        transaction.set_elements(&self.ipv4, &rest, true);
        transaction.commit(&mut self.socket)?;
        self.change(&[], &sandboxes)
    }

    pub(crate) fn change(&mut self, removed: &[Member], added: &[Member]) -> io::Result<()> {
        let mut transaction = Transaction::new();
        transaction.set_elements(&self.ipv4, removed, false);
        transaction.set_elements(&self.ipv4, added, true);
        transaction.commit(&mut self.socket)
    }

    /// Whether the tables have as many rules as were written.
    pub(crate) fn looks_intact(&mut self) -> io::Result<bool> {
        for (table, chains) in [&self.ipv4, &self.ipv6].into_iter().zip(self.ruleset.chains()) {
            let written: usize = chains.iter().map(|(_, _, rules)| rules.len()).sum();
            if nftables::rules(&mut self.socket, table, None)?.len() != written {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The ports that other Cubelets publish, whether or not their daemons are up.
    pub(crate) fn ports_of_others(&mut self) -> io::Result<Vec<HostPort>> {
        let mut found = Vec::new();
        for table in nftables::tables(&mut self.socket)? {
            if table.family == IPV4 && table.name.starts_with(TABLE_PREFIX) && table != self.ipv4 {
                found.extend(mappings(&mut self.socket, &table)?.iter().map(|(from, _)| *from));
            }
        }
        Ok(found)
    }
}

fn mappings(socket: &mut Socket, table: &Table) -> io::Result<Vec<(HostPort, SocketAddrV4)>> {
    let mut elements = nftables::elements(socket, table, sets::PORTS.name)?;
    elements.extend(nftables::elements(socket, table, sets::BOUND_PORTS.name)?);
    Ok(elements.iter().filter_map(sets::parse_mapping).collect())
}

/// The state that an earlier process left only in its tables.
#[derive(Default)]
pub(crate) struct Inherited {
    pub(crate) mappings: Vec<(HostPort, SocketAddrV4)>,
    /// The entries that DNS answers added, each with its sandbox's address.
    pub(crate) dns_entries: Vec<(Ipv4Addr, DnsEntry)>,
}

pub(crate) fn inherited(names: &Names) -> io::Result<Inherited> {
    let (mut socket, table) = (Socket::netfilter()?, table(names, IPV4));
    let mut dns_entries = Vec::new();
    for tier in Tier::ALL {
        for with_port in [false, true] {
            let set = sets::egress(tier, Scope::Names, with_port);
            let elements = nftables::elements(&mut socket, &table, set.name)?;
            dns_entries.extend(elements.iter().filter_map(|one| sets::parse_dns_entry(tier, one)));
        }
    }
    Ok(Inherited { mappings: mappings(&mut socket, &table)?, dns_entries })
}

/// Removes the tables that outlive the process, and the accept rules in other firewalls.
pub(crate) fn remove(socket: &mut Socket, names: &Names) -> io::Result<()> {
    foreign::remove_accept_rules(socket, names)?;
    legacy::remove_accept_rules(names)?;
    let mut transaction = Transaction::new();
    transaction.delete_table(&table(names, IPV4));
    transaction.delete_table(&table(names, IPV6));
    transaction.commit(socket)
}

/// Keeps the host from forwarding for others after the last Cubelet has left.
pub(crate) fn leave_forwarding_guard(baseline: &Baseline) -> io::Result<()> {
    let (table, mut transaction) = (forwarding_guard(), Transaction::new());
    transaction.reset_table(&table);
    transaction.add_set(&table, &sets::OLDER_LINKS);
    let older_links: Vec<_> = baseline.links.iter().map(|link| sets::older_link(link)).collect();
    transaction.set_elements(&table, &older_links, true);
    let entry = ChainKind::Filter(Hook::Forward, chains::FILTERING);
    transaction.add_chain(&table, "forward", entry, &chains::for_others(baseline));
    transaction.commit(&mut Socket::netfilter()?)
}

/// Removes what [`leave_forwarding_guard`] left, if it is there.
pub(crate) fn remove_forwarding_guard(socket: &mut Socket) -> io::Result<()> {
    if !nftables::tables(socket)?.contains(&forwarding_guard()) {
        return Ok(());
    }
    let mut transaction = Transaction::new();
    transaction.delete_table(&forwarding_guard());
    transaction.commit(socket)
}
