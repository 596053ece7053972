//! Draining, and what comes back after it.

use std::time::Duration;

use cubelet_sandbox_core::{
    machine::{Input, Task},
    status::Phase,
};
use serde_json::json;

use crate::{pods::deaf, world::World};

const DRAIN: Input = Input::Drain { grace: None };

#[test]
fn a_sandbox_that_restarts_waits_for_the_undo_or_for_the_next_boot() {
    for reboots in [false, true] {
        let mut world = World::new(json!({"restartPolicy": "Always"}));
        world.until(1000).send(DRAIN).until(500_000);
        assert_eq!((world.exits(0), world.state(0)), (vec![(1000, 143)], "Drained".to_owned()));
        assert!(!world.machine.is_draining() && !world.host.holds.contains("ports"));
        if reboots {
            world.restart(0, 500_000)
        } else {
            world.send(Input::Undrain)
        };
        assert_eq!(world.until(600_000).starts(0), [0, 500_000]);
    }
}

#[test]
fn an_exit_with_zero_at_the_signal_is_not_the_end_of_the_work() {
    for (policy, ending, starts) in
        [("OnFailure", (Phase::Running, ""), 2), ("Never", (Phase::Failed, "Drained"), 1)]
    {
        let mut world = deaf(json!({"restartPolicy": policy}));
        world.until(1000).send(DRAIN).until(2000).host.exit(0, 0, 2000);
        world.restart(usize::MAX, 3000).until(9000);
        assert_eq!((world.ending(), world.starts(0).len()), (ending, starts));
    }
}

#[test]
fn a_job_that_finished_unseen_has_succeeded() {
    let mut world = World::new(json!({"restartPolicy": "Never"}));
    world.until(0).host.exit(0, 0, 500);
    assert_eq!(world.restart(0, 1000).send(DRAIN).until(9000).ending(), (Phase::Succeeded, ""));
}

#[test]
fn sidecars_go_last_and_a_second_drain_shortens_the_wait() {
    let sidecar = json!({"name": "side", "restartPolicy": "Always"});
    let mut world = World::new(json!({"initContainers": [sidecar], "restartPolicy": "Always"}));
    world.host.deaf.insert(1);
    world.until(1000).send(DRAIN).until(2000);
    assert_eq!(world.signals(), [(1000, 1, 15)]);
    world.send(Input::Drain { grace: Some(Duration::from_secs(5)) }).until(60_000);
    assert_eq!((world.exits(1), world.exits(0)), (vec![(7000, 137)], vec![(7000, 143)]));
}

#[test]
fn a_paused_sandbox_is_thawed_for_its_signal_and_with_kept_files_comes_back_paused() {
    let spec = json!({"containers": [{"keepFiles": true}], "restartPolicy": "OnFailure"});
    let mut world = World::new(spec);
    world.until(0).send(Input::SetPaused(true)).until(1000).send(DRAIN).until(2000);
    assert_eq!(world.exits(0), [(1000, 143)]);
    world.restart(0, 3000).until(60_000);
    assert_eq!((world.status().paused, world.starts(0)), (true, vec![0]));
    assert_eq!(world.send(Input::SetPaused(false)).until(70_000).starts(0), [0, 60_000]);
}

#[test]
fn a_sandbox_that_has_not_begun_is_left_for_later() {
    let mut world = World::new(json!({"restartPolicy": "Never"}));
    world.send(DRAIN).until(60_000);
    assert_eq!((world.status().phase, world.times(|_: &Task| true)), (Phase::Pending, vec![]));
    assert_eq!(world.send(Input::Undrain).until(70_000).starts(0), [60_000]);
}
