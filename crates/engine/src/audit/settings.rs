//! The section `engine.audit` of the config.

use cubelet_sandbox_core::{Error, Quantity, Result};
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

const MIN_BYTES: u64 = 256 << 10;

/// What the audit record holds, and for how long.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, SmartDefault)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
#[non_exhaustive]
pub struct AuditSettings {
    /// Without this, only events and lifecycle entries are recorded.
    #[default(true)]
    pub enabled: bool,
    /// Without this, only a command's program is recorded.
    #[default(true)]
    pub command_arguments: bool,
    /// How long an entry is kept.
    #[default(30)]
    pub retention_days: u32,
    /// The most that one namespace's entries can take.
    #[default("64Mi".parse().expect("it is a quantity"))]
    pub namespace_size: Quantity,
    /// The most that all entries can take. They never get more than 2% of the root's filesystem.
    #[default("1Gi".parse().expect("it is a quantity"))]
    pub total_size: Quantity,
}

impl AuditSettings {
    pub(crate) fn validate(&self) -> Result<()> {
        let is_small = |size: &Quantity| size.is_negative() || size.units() < MIN_BYTES;
        let problem = if !(1..=3650).contains(&self.retention_days) {
            format!("retentionDays: {} is not between 1 and 3650", self.retention_days)
        } else if is_small(&self.namespace_size) {
            format!("namespaceSize: {} is less than 256Ki", self.namespace_size)
        } else if is_small(&self.total_size) {
            format!("totalSize: {} is less than 256Ki", self.total_size)
        } else {
            return Ok(());
        };
        Err(Error::invalid(format_args!("audit.{problem}")))
    }
}
