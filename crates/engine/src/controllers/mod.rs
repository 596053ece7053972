//! Controllers: one for each kind of object that needs work done, and the calls that apply and
//! delete objects. The decisions are made in `sandbox-core`.

pub(crate) mod apply;
pub(crate) mod claims;
pub(crate) mod delete;
pub(crate) mod members;
pub(crate) mod readiness;
pub(crate) mod sets;
pub(crate) mod snapshots;
pub(crate) mod templates;
pub(crate) mod volumes;
pub(crate) mod warm_starts;
