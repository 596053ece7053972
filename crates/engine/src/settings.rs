//! The engine's own settings, with those of garbage collection, eviction, disk quotas and reserves.

use std::{path::PathBuf, time::Duration};

use cubelet_gc_policy::{
    Compute, ContainerPolicy, ImagePolicy, PressurePolicy, QuotaPolicy, Space,
};
use cubelet_sandbox_core::{Error, Result, spec::DiskIo};
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use crate::audit::AuditSettings;

/// The engine's own settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, SmartDefault)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// How many sandboxes can exist at once, ended ones included and hibernated ones not.
    #[default(10_000)]
    pub max_sandboxes: usize,
    /// How many hibernated sandboxes each namespace can have.
    #[default(10_000)]
    pub max_hibernated: usize,
    /// How long a sandbox is idle before it hibernates, unless its spec says. 0, the default, is only
    /// when memory is short.
    pub hibernate_after_idle_seconds: u64,
    /// How many sandboxes are set up at once. Others wait their turn.
    #[default(100)]
    pub max_concurrent_workflows: usize,
    /// How many processes and threads a sandbox can have, unless its containers ask for more.
    #[default(2048)]
    pub pids_limit: u64,
    /// The limits on a sandbox's disk I/O, where its spec has none. There are none by default.
    pub disk_io: DiskIo,
    /// The directories in which manifests can mount host paths. There are none by default.
    pub allowed_host_paths: Vec<PathBuf>,
    /// The public keys of the other roots whose artifacts may bring memory and host paths.
    pub trusted_keys: Vec<String>,
    /// The runtime class that is written into new specs which name none. The default is the first.
    pub default_runtime_class: String,
    /// The file with the key that Secrets are encrypted with. It is made if it is missing. The
    /// default is `secrets.key` in the root.
    pub secrets_key_file: Option<PathBuf>,
    /// The issuer of sandboxes' identity tokens: the URL at which verifiers reach the E2B API.
    #[default("cubelet")]
    pub identity_issuer: String,
    /// What the audit record holds, and for how long.
    pub audit: AuditSettings,
    /// Garbage collection, eviction, disk quotas and reserved resources.
    #[serde(skip)]
    pub node: NodePolicy,
    /// Variables that every container gets, unless its spec sets them.
    #[serde(skip)]
    pub environment: Vec<(String, String)>,
    /// A PEM file of every CA to trust. Containers get it, with the variables that point TLS
    /// libraries to it.
    #[serde(skip)]
    pub ca_bundle: Option<PathBuf>,
}

impl Settings {
    pub(crate) fn validate(&self) -> Result<()> {
        self.node.validate()?;
        self.audit.validate()?;
        self.disk_io.validate("diskIo")?;
        if let Some(path) = self.allowed_host_paths.iter().find(|path| !path.is_absolute()) {
            let path = path.display();
            return Err(Error::invalid(format_args!(
                "allowedHostPaths: {path} is not an absolute path"
            )));
        }
        let ranges = [
            ("maxSandboxes", self.max_sandboxes as u64, 1_000_000),
            ("maxHibernated", self.max_hibernated as u64, 1_000_000),
            ("maxConcurrentWorkflows", self.max_concurrent_workflows as u64, 10_000),
            ("pidsLimit", self.pids_limit, cubelet_sandbox_core::spec::MAX_PIDS),
        ];
        match ranges.into_iter().find(|(_, value, max)| !(1..=*max).contains(value)) {
            Some((key, value, max)) => {
                Err(Error::invalid(format_args!("{key}: {value} is not between 1 and {max}")))
            }
            None => Ok(()),
        }
    }
}

const PERIODS: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(7 * 24 * 3600);
/// The lowest limits that a spec can ask for.
const MIN_LIMITS: Compute = Compute::new(10, 4 << 20);

/// The settings of garbage collection, eviction, disk quotas and reserved resources.
/// `docs/cleanup.md` describes each.
#[derive(Clone, Debug, PartialEq, Eq, SmartDefault)]
#[non_exhaustive]
pub struct NodePolicy {
    /// When dead containers are removed. The TTL is also that of finished sandboxes.
    pub containers: ContainerPolicy,
    /// When images are removed.
    pub images: ImagePolicy,
    /// The percentages of `images` apply to at most this much of a filesystem.
    #[default(Some(Space::new(50 << 30, 5_000_000)))]
    pub images_ceiling: Option<Space>,
    /// The eviction thresholds.
    pub pressure: PressurePolicy,
    /// The percentages of `pressure` apply to at most this much of a filesystem.
    #[default(Some(Space::new(10 << 30, 1_000_000)))]
    pub pressure_ceiling: Option<Space>,
    /// How much disk space sandboxes and namespaces get.
    pub quota: QuotaPolicy,
    /// The time between two collections of dead containers.
    #[default(Duration::from_secs(60))]
    pub container_period: Duration,
    /// The time between two collections of images.
    #[default(Duration::from_secs(300))]
    pub image_period: Duration,
    /// The time between two searches for orphans.
    #[default(Duration::from_secs(300))]
    pub orphan_period: Duration,
    /// The time between two checks of free memory and disk space.
    #[default(Duration::from_secs(2))]
    pub pressure_period: Duration,
    /// The CPU that is reserved for the host, in thousandths of a core.
    pub reserved_cpu_millis: u64,
    /// The memory that is reserved for the host. `None` is a tenth of the machine's, up to 2 GiB.
    pub reserved_memory_bytes: Option<u64>,
    /// The CPU limit of a container that has none of its own. Zero is no limit.
    pub default_cpu_millis: u64,
    /// The memory limit of a container that has none of its own. Zero is no limit, and `None` is
    /// half of what is not reserved.
    pub default_memory_bytes: Option<u64>,
    /// If the store is missing, start with an empty one, and remove the sandboxes that were in it.
    pub discard_unrecorded: bool,
}

impl NodePolicy {
    /// Refuses a value that is out of range, and names its key.
    pub fn validate(&self) -> Result<()> {
        let periods = [
            ("containerGCPeriod", self.container_period),
            ("imageGCPeriod", self.image_period),
            ("orphanGCPeriod", self.orphan_period),
            ("evictionMonitoringPeriod", self.pressure_period),
        ];
        if let Some((key, _)) = periods.iter().find(|(_, period)| !PERIODS.contains(period)) {
            return Err(Error::invalid(format_args!("{key} must be between 100ms and 168h")));
        }
        let problem = if (1..MIN_LIMITS.cpu_millis).contains(&self.default_cpu_millis) {
            "cpu must be at least 10m"
        } else if (1..MIN_LIMITS.memory_bytes).contains(&self.default_memory_bytes.unwrap_or(0)) {
            "memory must be at least 4Mi"
        } else {
            return Ok(());
        };
        Err(Error::invalid(format_args!("defaultLimits.{problem}, or 0 for no limit")))
    }
}
