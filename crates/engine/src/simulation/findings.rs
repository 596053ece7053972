//! What seeds have found, as scripts: a seed tells another story once the engine changes.

use std::time::Duration;

use cubelet_sandbox_core::{
    Sandbox, State,
    object::{Body, ClaimSpec, Kind, Set},
    spec::{Container, SandboxSpec},
};
use tokio::simulation::elapsed;

use super::{
    promises::TTL,
    run::{Run, play},
    specs::{self, MISSING_IMAGE, SERVER},
    world::world,
};
use crate::Engine;

const SECOND: Duration = Duration::from_secs(1);

fn passes(script: fn(&mut Run)) {
    assert_eq!(play(0, false, script).violation, None);
}

impl Run {
    fn ask<T: Send + 'static, F>(&mut self, call: impl FnOnce(Engine) -> F) -> T
    where
        F: Future<Output = T> + Send + 'static,
    {
        self.finish("a call", call(self.engine.clone().unwrap())).unwrap()
    }

    fn apply_pod(&mut self, image: &str) {
        let mut pod = specs::object(Kind::Sandbox, "pod", 0);
        pod.body = Body::Sandbox(Box::new(SandboxSpec::new(Container::new(image, [SERVER]))));
        self.ask(async |engine| engine.apply(vec![(String::new(), pod)], false).await).unwrap();
        self.wait(SECOND, |_| false);
    }

    fn pod(&self) -> Option<std::sync::Arc<Sandbox>> {
        self.engine.as_ref().unwrap().get(&"pod".into()).ok()
    }
}

#[test]
fn an_update_that_cannot_be_stored_changes_nothing() {
    passes(|run| {
        run.apply_pod("red");
        let before = run.pod();
        world(|world| world.disk.fails_until = elapsed() + SECOND);
        let updated = run.ask(async |engine| {
            let target = "pod".into();
            let update = engine.update(&target, |_, spec| {
                spec.containers[0].resources.limits.memory = Some("64Mi".parse()?);
                Ok(())
            });
            update.await
        });
        assert!(updated.is_err());
        run.wait(5 * SECOND, |_| false);
        assert_eq!(run.pod(), before);
    });
}

#[test]
fn a_sandbox_that_never_started_is_kept_for_the_ttl_after_its_stop() {
    passes(|run| {
        run.apply_pod(MISSING_IMAGE);
        run.wait(2 * TTL, |_| false);
        run.ask(async |engine| engine.stop(&"pod".into(), None).await).unwrap();
        run.crash();
        run.wait(TTL / 2, |_| false);
        assert_eq!(run.pod().unwrap().state(), State::Failed);
        run.wait(TTL, |_| false);
        assert_eq!(run.pod(), None);
    });
}

#[test]
fn a_pool_that_serves_claims_does_not_back_off_for_members_that_die_now_and_then() {
    passes(|run| {
        let (mut pool, mut set) = (specs::object(Kind::Set, "pool", 0), Set::default());
        (set.spec.replicas, set.spec.warm) = (1, true);
        set.spec.template.spec = SandboxSpec::new(Container::new("red", [SERVER]));
        pool.body = Body::Set(Box::new(set));
        run.ask(async |engine| engine.apply(vec![(String::new(), pool)], false).await).unwrap();
        for _ in 0..6 {
            run.wait(SECOND, |_| false);
            let mut claim = ClaimSpec::new("pool");
            (claim.create_on_no_stock, claim.claim_timeout) = (false, SECOND);
            let claimed = run.ask(async |engine| engine.claim("", claim).await).unwrap();
            let target = claimed.sandboxes[0].metadata.uid.into();
            run.ask(async move |engine| engine.destroy(&target, Some(Duration::ZERO)).await)
                .unwrap();
            run.wait(SECOND, |_| false);
            world(|world| {
                world.machine.drop_empty_entries();
                let member = *world.machine.sandboxes.keys().next().unwrap();
                world.machine.end_process(member, "main", 137);
            });
        }
    });
}
