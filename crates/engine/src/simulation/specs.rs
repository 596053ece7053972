//! Seeded random choices, specs and objects.

use std::time::Duration;

use cubelet_sandbox_core::{
    Metadata,
    object::{
        Body, ClaimSpec, KeyValues, Kind, Object, SandboxClaim, SandboxTemplate, Set, VolumeClaim,
    },
    spec::{Container, Port, Protocol, RestartPolicy, SandboxSpec, ShutdownPolicy},
};
use serde::de::DeserializeOwned;

use crate::now;

/// Programs that run until they are told to stop, or until they are killed. Any other ends soon.
pub(super) const SERVER: &str = "server";
pub(super) const STUBBORN: &str = "stubborn";
/// The argument of a program that must not be started again unless somebody asks for it.
pub(super) const ONCE: &str = "once";
pub(super) const MISSING_IMAGE: &str = "missing";
pub(super) const BROKEN_IMAGE: &str = "broken";
/// The annotation that holds the number of the operation that last changed something.
pub(super) const VERSION: &str = "version";

fn parse<T: DeserializeOwned>(json: &str) -> T {
    serde_json::from_str(json).unwrap()
}

pub(super) fn image() -> &'static str {
    if one_in(12) { pick(&[MISSING_IMAGE, BROKEN_IMAGE]) } else { pick(&["red", "green", "blue"]) }
}

/// One of the few names that things of a kind have, so that requests meet.
pub(super) fn name(kind: Kind) -> &'static str {
    match kind {
        Kind::Sandbox => pick(&["a", "b", "c", "d", "e", "f"]),
        Kind::Snapshot | Kind::SandboxClaim => pick(&["one", "two", "three"]),
        _ => "only",
    }
}

fn container(name: &str, program: &str, policy: RestartPolicy) -> Container {
    let once = (policy == RestartPolicy::Never).then_some(ONCE);
    let mut container = Container::new(image(), [program].into_iter().chain(once));
    container.name = name.to_owned();
    container
}

fn server(policy: RestartPolicy) -> SandboxSpec {
    let mut spec = SandboxSpec::new(container("main", pick(&[SERVER, SERVER, STUBBORN]), policy));
    spec.restart_policy = policy;
    spec.termination_grace_period_seconds = Some(pick(&[0, 1, 5]));
    spec.containers[0].keep_files = one_in(4);
    spec
}

pub(super) fn sandbox() -> SandboxSpec {
    use RestartPolicy::{Always, Never, OnFailure};
    let policy = pick(&[Never, Never, OnFailure, Always]);
    let mut spec = server(policy);
    let main = &mut spec.containers[0];
    match fastrand::u8(..24) {
        0..4 if policy != Always => main.args[0] = "job".to_owned(),
        4 => main.ports.push(Port::published(8080, 80, Protocol::Tcp)),
        5 => {
            main.lifecycle = parse(
                r#"{"postStart": {"exec": {"command": ["hook"]}}, "preStop": {"exec": {"command": ["hook"]}}}"#,
            )
        }
        6 => {
            main.readiness_probe =
                Some(parse(r#"{"exec": {"command": ["probe"]}, "periodSeconds": 60}"#))
        }
        7 => main.env_from = parse(r#"[{"configMapRef": {"name": "only"}}]"#),
        8 | 9 => {
            main.volume_mounts = parse(r#"[{"name": "data", "mountPath": "/data"}]"#);
            spec.volumes = parse(pick(&[
                r#"[{"name": "data", "emptyDir": {}}]"#,
                r#"[{"name": "data", "persistentVolumeClaim": {"claimName": "only"}}]"#,
            ]));
        }
        10 => spec.containers.push(container("second", SERVER, policy)),
        11 => spec.init_containers.push(container("init", "job", policy)),
        12 => {
            spec.init_containers.push(container("sidecar", SERVER, Always));
            spec.init_containers[0].restart_policy = Some(Always);
        }
        13 => {
            spec.shutdown_time = Some(now() + up_to(5000));
            spec.shutdown_policy = pick(&[
                ShutdownPolicy::Delete,
                ShutdownPolicy::Pause,
                ShutdownPolicy::Hibernate,
                ShutdownPolicy::Retain,
            ]);
        }
        14..18 => spec.hibernate_after_idle_seconds = Some(pick(&[1, 3])),
        _ => {}
    }
    spec.auto_remove = one_in(6);
    spec
}

pub(super) fn claim() -> ClaimSpec {
    let mut claim = ClaimSpec::new(name(Kind::Set));
    (claim.replicas, claim.create_on_no_stock) = (pick(&[1, 1, 1, 2]), !one_in(3));
    (claim.claim_timeout, claim.ttl_after_completed) = (up_to(10_000), up_to(pick(&[0, 60_000])));
    claim
}

pub(super) fn object(kind: Kind, name: &str, version: u64) -> Object {
    let body = match kind {
        Kind::Sandbox => Body::Sandbox(Box::new(sandbox())),
        Kind::Set => {
            let mut set = Set::default();
            (set.spec.replicas, set.spec.warm) = (fastrand::u32(..3), true);
            match one_in(4) {
                true => set.spec.template_name = self::name(Kind::Template).into(),
                false => set.spec.template.spec = server(RestartPolicy::OnFailure),
            }
            Body::Set(Box::new(set))
        }
        Kind::Template => {
            let mut template = SandboxTemplate::default();
            template.spec.template.spec = server(RestartPolicy::OnFailure);
            template.spec.setup.push("install".to_owned());
            Body::Template(Box::new(template))
        }
        Kind::SandboxClaim => Body::SandboxClaim(Box::new(SandboxClaim::new(claim()))),
        Kind::VolumeClaim => Body::VolumeClaim(VolumeClaim::default()),
        _ => Body::ConfigMap(KeyValues::default()),
    };
    let mut metadata = Metadata::default();
    metadata.name = name.into();
    metadata.annotations.insert(VERSION.to_owned(), version.to_string());
    Object::new(metadata, body)
}

pub(super) fn one_in(times: u32) -> bool {
    fastrand::u32(..times) == 0
}

pub(super) fn pick<T: Copy>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())]
}

/// A time of up to this many milliseconds.
pub(super) fn up_to(millis: u64) -> Duration {
    Duration::from_millis(fastrand::u64(..=millis))
}
