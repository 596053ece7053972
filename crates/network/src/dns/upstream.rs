//! The name servers that the host uses.

use std::{
    fs::File,
    io::Read,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use super::{PORT, resolv_conf::ResolvConf};
use crate::{Settings, locked};

const FRESH_FOR: Duration = Duration::from_secs(1);
const MAX_FILE: u64 = 64 << 10;
/// Where systemd-resolved lists the servers behind its stub.
const BEHIND_STUB: &str = "/run/systemd/resolve/resolv.conf";
const STUB: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);

fn read(path: &Path) -> ResolvConf {
    let mut bytes = Vec::new();
    // A missing file means the defaults.
    let _ = File::open(path).and_then(|file| file.take(MAX_FILE).read_to_end(&mut bytes));
    ResolvConf::parse(&String::from_utf8_lossy(&bytes), |link| {
        nix::net::if_::if_nametoindex(link).ok()
    })
}

fn first_routable(conf: &ResolvConf) -> Option<Ipv4Addr> {
    conf.servers.iter().find_map(|server| match server.ip() {
        IpAddr::V4(address) if !address.is_loopback() && !address.is_unspecified() => Some(address),
        _ => None,
    })
}

/// Follows the host's `resolv.conf`.
pub(crate) struct Upstream {
    path: PathBuf,
    configured: Vec<SocketAddr>,
    cached: Mutex<Option<(Instant, Arc<ResolvConf>)>>,
}

impl Upstream {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            path: settings.resolv_conf.clone(),
            configured: settings.dns.iter().map(|server| SocketAddr::new(*server, PORT)).collect(),
            cached: Mutex::default(),
        }
    }

    /// The configuration, if it is known without reading a file.
    pub(super) fn fresh(&self) -> Option<Arc<ResolvConf>> {
        let cached = locked(&self.cached).clone();
        cached.filter(|(read_at, _)| read_at.elapsed() < FRESH_FOR).map(|(_, conf)| conf)
    }

    pub(crate) fn current(&self) -> Arc<ResolvConf> {
        self.fresh().unwrap_or_else(|| {
            let mut conf = read(&self.path);
            if !self.configured.is_empty() {
                conf.servers.clone_from(&self.configured);
            }
            let conf = Arc::new(conf);
            *locked(&self.cached) = Some((Instant::now(), conf.clone()));
            conf
        })
    }

    /// A server that a sandbox's packets can be routed to, with no forwarder in between.
    pub(crate) fn fallback(&self) -> Option<Ipv4Addr> {
        let conf = self.current();
        first_routable(&conf).or_else(|| {
            conf.servers.iter().find(|server| server.ip() == STUB)?;
            first_routable(&read(Path::new(BEHIND_STUB)))
        })
    }
}
