//! Limits, changing them, and measuring use.

use cubelet_events::EventKind;
use cubelet_sandbox_core::adapter::Limits;

use crate::{output::*, rig::*};

/// Leaves room for a runtime that keeps a kernel of its own within the limit.
const SMALL: u64 = 128 << 20;
const GREEDY: &str = "exec dd if=/dev/zero of=/dev/null bs=200M count=1";

fn memory(bytes: u64) -> Limits {
    let mut limits = Limits::default();
    limits.memory_bytes = Some(bytes);
    limits
}

pub(crate) async fn going_over_either_memory_limit_is_reported_with_137(rig: &Rig<'_>) {
    for (outer, inner) in [(memory(SMALL), Limits::default()), (Limits::default(), memory(SMALL))] {
        let sandbox = rig.create(rig.new_id(), &outer).await;
        let mut config = rig.container(sandbox, "main", 0, GREEDY).await;
        config.limits = inner;
        assert_eq!(rig.run(&config).await.code, 137);
        rig.await_event(sandbox, EventKind::OutOfMemory { container: "main".into(), attempt: 0 })
            .await;
        assert!(rig.report(&config.attempt).await.oom_kills >= 1);
        rig.runtime.stop_sandbox(sandbox).await.unwrap();
        assert!(rig.report(&config.attempt).await.oom_kills >= 1);
    }
}

pub(crate) async fn a_new_memory_limit_holds_at_once(rig: &Rig<'_>) {
    let mut config = rig.script(FOREVER).await;
    config.limits = memory(SMALL);
    let container = rig.detach(config).await;
    rig.runtime.resize_container(&container, &memory(4 * SMALL)).await.unwrap();
    rig.sh(&container, GREEDY).await;

    let mut config = rig.script(FOREVER).await;
    config.limits = memory(4 * SMALL);
    let container = rig.detach(config).await;
    rig.runtime.resize_container(&container, &memory(SMALL)).await.unwrap();
    assert_eq!(rig.exec(&container, &shell(GREEDY)).await.code, 137);
}

pub(crate) async fn forks_stop_at_a_containers_process_limit(rig: &Rig<'_>) {
    let mut config = rig.script("for n in $(seq 30); do sleep 100000 & echo $n; done").await;
    config.limits.pids = Some(20);
    let ended = rig.run(&config).await;
    assert!(ended.stdout.ends_with("\n19\n") && ended.stderr.contains("can't fork"), "{ended:?}");
}

pub(crate) async fn shared_memory_has_its_size(rig: &Rig<'_>) {
    let script = "head -c 2000000 /dev/zero >/dev/shm/big; wc -c </dev/shm/big";
    assert_eq!(rig.run(&rig.script(script).await).await.success(), "1048576\n");
}

pub(crate) async fn usage_grows_with_what_a_sandbox_holds(rig: &Rig<'_>) {
    let container = rig.idle().await;
    let before = rig.runtime.usage(container.sandbox).await.unwrap();
    // More processes than the threads that a runtime may still have had in it, just after the start.
    let holder = "for n in $(seq 12); do sleep 100000 & done
        dd if=/dev/zero bs=40M count=1 | (head -c 1 >/dev/null; echo full; sleep 100000)";
    let mut process = rig.runtime.exec(&container, &shell(holder)).await.unwrap();
    read_until(&mut process, "full").await;
    let after = rig.runtime.usage(container.sandbox).await.unwrap();
    assert!(after.memory_bytes > before.memory_bytes + (30 << 20), "{before:?}, then {after:?}");
    assert!(
        after.cpu_nanos > before.cpu_nanos && after.pids > before.pids,
        "{before:?}, then {after:?}"
    );
}
