//! The audit record, and usage totals.

use cubelet_sandbox_core::audit::{AuditCommand, AuditEntry, AuditFile, AuditNetwork};
use cubelet_service::{AuditRequest, UsageTotal};

use super::{Invalid, Wire, field};
use crate::wire;

message!(AuditRequest, AuditRequest {
    namespace, name, sandbox as sandbox_id, kinds, since, after, newest_first, follow,
});
message!(AuditEntry);
message!(AuditCommand);
message!(AuditFile);
message!(AuditNetwork);
message!(UsageTotal);
