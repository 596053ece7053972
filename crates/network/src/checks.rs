//! The network checks of `cubelet doctor`.

use std::{fs::File, io, os::fd::AsFd, thread};

use cubelet_sandbox_core::{
    Context, Error, InstanceId, Result,
    adapter::{Check, Verdict},
};
use ipnet::Ipv4Net;
use nix::sched::{CloneFlags, unshare};

use crate::{
    Settings,
    connections::{self, ConnectionLimiter},
    dns::{Ports, Upstream},
    firewall::{Firewall, Ruleset, legacy},
    host::{self, explain_nftables, routing},
    interface_names::Names,
    netlink::{Socket, conntrack, link, packet_log, route::PROTOCOL, routing_socket},
    policy::range,
    subnet,
};

const TRIAL_SUBNET: Ipv4Net = range([192, 0, 2, 0], 24);

/// Tries what a [`crate::RoutedNetwork`] needs, in a network namespace of its own. It changes
/// nothing on the host, and blocks for some tens of milliseconds.
///
/// A missing kernel feature is a warning, since sandboxes without a network still run.
pub fn checks(settings: &Settings) -> Vec<Check> {
    if let Err(error) = settings.validate() {
        return vec![Check::new("network settings", Verdict::Failed, error.message())];
    }
    let upstream = Upstream::new(settings);
    let mut outcomes = vec![
        ("network links", in_scratch_namespace(try_links)),
        ("network firewall", in_scratch_namespace(try_firewall)),
        ("network subnet", try_subnet(settings, &upstream)),
        ("network connections", Ok(describe_shares(settings))),
        ("network DNS", Ok(describe_dns(&upstream))),
    ];
    if legacy::in_use() {
        let program = legacy::program().map(|path| format!("opened with {}", path.display()));
        let advice = "legacy iptables rules exist and may block sandboxes: install iptables-legacy";
        outcomes.push(("legacy iptables", program.ok_or_else(|| Error::internal(advice))));
    }
    let check = |(name, outcome): (_, Result<String>)| match outcome {
        Ok(detail) => Check::new(name, Verdict::Ok, detail),
        Err(error) => Check::new(name, Verdict::Warning, error.message()),
    };
    outcomes.into_iter().map(check).collect()
}

fn in_scratch_namespace(trial: fn() -> Result<String>) -> Result<String> {
    let thread = thread::Builder::new().spawn(move || {
        let entered = unshare(CloneFlags::CLONE_NEWNET).map_err(io::Error::from);
        entered.context(|| "cannot make a network namespace, which takes root")?;
        trial()
    });
    thread?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn trial_names() -> Names {
    Names::new(InstanceId::from_bits(0))
}

fn try_links() -> Result<String> {
    let mut socket = routing_socket()?;
    let here = File::open("/proc/thread-self/ns/net").context(|| "cannot read /proc")?;
    let ends = (("near", [2, 0, 0, 0, 0, 1]), ("far", [2, 0, 0, 0, 0, 2]));
    link::add_veth(&mut socket, ends.0, ends.1, here.as_fd(), 1500)
        .context(|| "load the module veth, or use --network none: cannot make a veth link")?;
    routing::install(&mut socket, &trial_names(), TRIAL_SUBNET).context(
        || "use a kernel with IP_MULTIPLE_TABLES, or --network none: cannot add a routing rule",
    )?;
    Ok("veth links and routing rules work".into())
}

fn try_firewall() -> Result<String> {
    let names = trial_names();
    let ruleset = Ruleset {
        link_prefix: names.link_prefix.clone(),
        subnet: TRIAL_SUBNET,
        fallback_dns: None,
        baseline: Some(Default::default()),
        log_group: Some(packet_log::bind(0).map_err(explain_nftables)?.1),
    };
    let started = Firewall::start(&names, ruleset, Vec::new(), Ports { udp: 1, tcp: 1 }, Some(1));
    let mut firewall = started.map_err(explain_nftables)?;
    firewall.write(Vec::new()).map_err(explain_nftables)?;
    conntrack::delete(firewall.socket(), |_| false).map_err(explain_nftables)?;
    drop(firewall);
    let limiter = ConnectionLimiter::new(names, Default::default());
    limiter.stop();
    limiter.set_subnet(Some(TRIAL_SUBNET))?;
    Ok("nftables, NAT and connection tracking work".into())
}

fn try_subnet(settings: &Settings, upstream: &Upstream) -> Result<String> {
    let survey = || -> io::Result<_> {
        let mut socket = Socket::route()?;
        // A claim on just the configured subnet is most likely this Cubelet's own daemon.
        let claimed = routing::claims(&mut socket)?;
        let own = claimed.iter().find(|claim| Some(claim.to) == settings.subnet);
        let in_use = routing::ranges_in_use(&mut socket, |route| {
            route.protocol != PROTOCOL || own.is_none_or(|own| own.metric != route.metric)
        })?;
        Ok((in_use, routing::uplink_mtu(&mut socket)?))
    };
    let (mut in_use, mtu) = survey().context(|| "cannot list the host's routes")?;
    in_use.extend(host::server_ranges(upstream.current().servers.iter().map(|server| server.ip())));
    let subnet = subnet::choose(settings.subnet, None, &in_use)?;
    let (count, mtu) = (subnet::capacity(subnet), settings.mtu.unwrap_or(mtu));
    Ok(format!("{subnet} is available, for {count} sandboxes, with MTU {mtu}"))
}

fn describe_shares(settings: &Settings) -> String {
    let shares = connections::shares(&settings.connections);
    format!("a sandbox may hold {} tracked connections, and all {}", shares.each, shares.total)
}

fn describe_dns(upstream: &Upstream) -> String {
    let conf = upstream.current();
    let servers: Vec<_> = conf.servers.iter().map(|server| server.ip().to_string()).collect();
    let servers = servers.join(", ");
    match upstream.fallback() {
        Some(server) => {
            format!("lookups go to {servers}, and to {server} while the daemon is down")
        }
        None => format!("lookups go to {servers}, and fail while the daemon is down"),
    }
}
