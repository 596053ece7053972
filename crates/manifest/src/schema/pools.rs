//! The fields of warm sets, claims, templates and snapshots.

use cubelet_gc_policy::parse_duration;

use super::{
    INT32, INT64, Schema, TEXTS, Type,
    Type::*,
    objects::{METADATA, STATUS, STRATEGY, TEMPLATE},
    one_of, optional, pod, required,
};

pub(super) const DURATION: Type = Parsed(is_duration);

pub(crate) static SET: Schema = kind!("SandboxSet", &SET_SPEC);
pub(crate) static CLAIM: Schema = kind!("SandboxClaim", &CLAIM_SPEC);
pub(crate) static SANDBOX_TEMPLATE: Schema = kind!("SandboxTemplate", &TEMPLATE_SPEC);
pub(crate) static SNAPSHOT: Schema = kind!("SandboxSnapshot", &SNAPSHOT_SPEC);

schema!(SET_SPEC = "SandboxSetSpec" {
    one_of("template", Map(&TEMPLATE)),
    one_of("templateName", Text),
    optional("replicas refillPerSecond minReadySeconds progressDeadlineSeconds", INT32),
    optional("strategy", Map(&STRATEGY)),
});

schema!(CLAIM_SPEC = "SandboxClaimSpec" {
    required("setName", Text),
    optional("replicas", INT32),
    optional("claimTimeout waitReadyTimeout ttlAfterCompleted", DURATION),
    optional("createOnNoStock", Boolean),
    optional("labels annotations env", TextMap),
    optional("shutdownTime", pod::TIME),
    optional("shutdownPolicy", pod::SHUTDOWN_POLICY),
});

schema!(TEMPLATE_SPEC = "SandboxTemplateSpec" {
    one_of("podTemplate", Map(&TEMPLATE)),
    one_of("image", Text),
    optional("start ready runtimeClassName", Text),
    optional("setup", TEXTS),
    optional("setupTimeoutSeconds", INT64),
    optional("warmStart", Boolean),
});

schema!(SNAPSHOT_SPEC = "SandboxSnapshotSpec" {
    required("sandboxName", Text), optional("ttlSeconds", INT32), optional("memory", Boolean),
});

fn is_duration(text: &str) -> Result<(), String> {
    parse_duration(text)
        .map(drop)
        .ok_or_else(|| "write a duration such as 90s, 2m or 1h30m".to_owned())
}
