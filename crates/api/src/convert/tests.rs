use std::{fmt::Debug, sync::Arc, time::Duration};

use cubelet_engine::{Change, Created, Filter, Timing, WaitFor};
use cubelet_sandbox_core::{
    Error, Event, Sandbox, State, Timestamp,
    adapter::{Command, Image, PullProgress, TerminalSize},
    log::{Channel, Entry},
    spec::{Container, SandboxSpec},
};
use proptest::{prelude::*, test_runner::RngSeed};
use prost::Message;
use serde_json::{from_value, json};

use super::Wire;
use crate::wire;

fn round_trip<W: Message + Default, M: Wire<W>>(model: &M) -> M {
    M::from_wire(W::decode(&*model.to_wire().encode_to_vec()).unwrap()).unwrap()
}

fn assert_survives<W: Message + Default, M: Wire<W> + PartialEq + Debug>(model: M) {
    assert_eq!(round_trip(&model), model);
}

/// Every field that the schema carries, set to something other than its default.
fn full_sandbox() -> Arc<Sandbox> {
    let time = "2030-01-31T12:00:00.5Z";
    let port = json!({
        "name": "dns", "containerPort": 53, "hostPort": 0, "hostIP": "127.0.0.1", "protocol": "UDP",
    });
    let container = json!({
        "name": "main", "image": "busybox", "imagePullPolicy": "Always", "command": ["sh"],
        "args": ["-c", ""], "workingDir": "/w", "user": "1:2", "env": [{"name": "A", "value": "é"}],
        "ports": [port], "resources": {"limits": {"cpu": "250m", "memory": "1Gi", "pids": "9"}},
        "volumeMounts": [{"name": "a", "mountPath": "/a", "readOnly": true}],
        "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true},
        "stdin": true, "tty": true, "init": true,
    });
    let ended = json!({"terminated": {
        "exitCode": 137, "reason": "OOMKilled", "message": "m", "startedAt": time, "finishedAt": time,
    }});
    let sandbox = json!({
        "metadata": {
            "name": "web", "namespace": "team", "labels": {"a": "b"}, "annotations": {"c": "d"},
            "uid": "00000000000000ff", "revision": 7, "creationTimestamp": time,
            "deletionTimestamp": time,
        },
        "spec": {
            "containers": [container],
            "volumes": [
                {"name": "a", "hostPath": {"path": "/srv"}},
                {"name": "b", "emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}},
            ],
            "restartPolicy": "OnFailure", "terminationGracePeriodSeconds": 0, "hostname": "h",
            "network": {"mode": "None", "allow": ["*.a.com:443"], "deny": ["10.0.0.0/8"]},
            "shmSize": "2Mi", "autoRemove": true,
        },
        "status": {
            "phase": "Failed", "reason": "r", "message": "m", "podIP": "10.1.2.3", "ports": [port],
            "paused": true,
            "conditions": [{
                "type": "Ready", "status": "True", "lastTransitionTime": time, "reason": "r",
                "message": "m",
            }],
            "containerStatuses": [
                {
                    "name": "main", "image": "busybox", "imageID": "sha256:1", "ready": true,
                    "state": {"running": {"startedAt": time}}, "lastState": ended, "restartCount": 2,
                },
                {"state": {"waiting": {"reason": "r", "message": "m"}}},
            ],
        },
    });
    from_value(sandbox).unwrap()
}

#[test]
fn a_sandbox_survives_the_wire() {
    assert_survives::<wire::Sandbox, _>(full_sandbox());
    assert_survives::<wire::Sandbox, _>(Sandbox::default());
    for change in [Change::Added, Change::Modified, Change::Deleted] {
        assert_survives::<wire::WatchResponse, _>(change(full_sandbox()));
    }
}

#[test]
fn a_create_answers_with_its_id_address_and_ports_at_the_top() {
    let mut created = Created::default();
    created.sandbox = full_sandbox();
    created.timings = vec![Timing::new("total", Duration::from_micros(1500))];
    let answer: wire::CreateResponse = created.to_wire();
    assert_eq!((&*answer.id, answer.ip()), ("00000000000000ff", "10.1.2.3"));
    assert_eq!(answer.ports[0].container_port, 53);
    let back = round_trip::<wire::CreateResponse, _>(&created);
    assert_eq!((back.sandbox, back.timings), (created.sandbox, created.timings));
}

#[test]
fn images_commands_and_events_survive_the_wire() {
    let image = json!({
        "id": "sha256:1", "names": ["a", "b"], "sizeBytes": 5, "addedAt": "2030-01-31T12:00:00Z",
        "config": {
            "user": "u", "env": [["A", "b"]], "entrypoint": ["e"], "cmd": ["c"], "workingDir": "/w",
            "stopSignal": "SIGRTMIN+3",
        },
    });
    assert_survives::<wire::Image, Image>(from_value(image).unwrap());
    let progress = json!({"layer": "l", "stage": "Unpacking", "doneBytes": 1, "totalBytes": 2});
    assert_survives::<wire::PullProgress, PullProgress>(from_value(progress).unwrap());
    let command = json!({
        "argv": ["a"], "env": [["A", "b"]], "workingDir": "/w", "user": "u", "stdin": true,
        "terminal": {"rows": 1, "columns": 2},
    });
    assert_survives::<wire::Command, Command>(from_value(command).unwrap());
    let event = Event::new(
        Timestamp::from_unix_nanos(1),
        &full_sandbox().metadata,
        cubelet_sandbox_core::Severity::Warning,
        "Failed",
        "why",
    );
    assert_survives::<wire::Event, _>(event);
}

#[test]
fn a_filter_survives_the_wire() {
    let mut filter = Filter::default();
    filter.namespace = "team".into();
    filter.selector = "a=b,c notin (d,e),!f".parse().unwrap();
    filter.states = vec![State::Paused, State::Unknown];
    assert_eq!(format!("{:?}", round_trip::<wire::Filter, _>(&filter)), format!("{filter:?}"));
}

#[test]
fn what_is_left_out_is_the_default() {
    let container = wire::Container { image: "host".into(), ..Default::default() };
    let spec = wire::SandboxSpec { containers: vec![container], ..Default::default() };
    let expected = SandboxSpec::new(Container::new("host", [""; 0]));
    assert_eq!(SandboxSpec::from_wire(spec).unwrap(), expected);
    let size = TerminalSize::from_wire(wire::TerminalSize::default());
    assert_eq!(size.unwrap(), TerminalSize::default());
}

#[test]
fn a_bad_value_is_named_by_its_path() {
    let refusal = |damage: fn(&mut wire::SandboxSpec)| {
        let mut spec = full_sandbox().spec.to_wire();
        damage(&mut spec);
        Error::from(SandboxSpec::from_wire(spec).unwrap_err()).to_string()
    };
    assert_eq!(
        refusal(|spec| spec.containers[0].ports[0].host_port = Some(65536)),
        "containers[0].ports[0].host_port: 65536 is more than 65535"
    );
    assert!(refusal(|spec| spec.shm_size = Some("x".into())).starts_with("shm_size: \"x\" is not"));
    assert!(refusal(|spec| spec.volumes[1].source = None).starts_with("volumes[1]: "));
    assert!(refusal(|spec| spec.restart_policy = 99).starts_with("restart_policy: use one of"));
    assert!(WaitFor::from_wire(0).is_err());
    assert!(Duration::from_wire(prost_types::Duration { seconds: -1, nanos: 0 }).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn any_output_at_any_time_survives_the_wire(nanos: i64, data: Vec<u8>) {
        let entry = Entry::new(Timestamp::from_unix_nanos(nanos), Channel::Stderr, data);
        assert_survives::<wire::LogEntry, _>(entry);
    }

    #[test]
    fn any_duration_survives_the_wire(nanos: u64) {
        assert_survives::<prost_types::Duration, _>(Duration::from_nanos(nanos));
    }
}
