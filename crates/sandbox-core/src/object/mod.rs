//! The objects that can be declared: sandboxes, sets and snapshots of them, configuration and
//! storage.

mod body;
mod claim;
mod data;
mod key;
mod pod_template;
mod set;
mod snapshot;
mod storage;
mod template;
mod template_plan;
mod warm_start;

pub use self::{
    body::{Body, Object},
    claim::{ClaimDecision, ClaimPhase, ClaimSpec, ClaimStatus, SandboxClaim},
    data::KeyValues,
    key::{Kind, ObjectKey},
    pod_template::PodTemplate,
    set::{Amount, Set, SetPlan, SetSpec, SetStatus, Strategy},
    snapshot::{Snapshot, SnapshotPhase, SnapshotSpec, SnapshotStatus},
    storage::{PersistentVolume, ReclaimPolicy, VolumeClaim, VolumeClaimKey},
    template::{SandboxTemplate, TemplateSpec, TemplateStatus},
    template_plan::TemplatePlan,
};
