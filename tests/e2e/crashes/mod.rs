//! Injects a fault at every crash point that an operation passes, and checks the recovery.
//!
//! A first run records the points, so a new step or store write is covered by itself.

mod durability;
mod e2b;
mod invariants;
mod machine;
mod operations;
mod points;

use std::{env, fs, os::unix::net::UnixStream, path::Path};

use nix::{
    sys::{
        signal::{Signal, kill},
        socket::{getsockopt, sockopt::PeerCredentials},
    },
    unistd::Pid,
};

use self::{
    operations::Operation,
    points::{Listener, Point},
};
use crate::support::{Finished, Node, eventually, on_host, pids_of, sh, signal};

/// With this variable set, every fault is injected at every point.
const EXHAUSTIVE: &str = "CUBELET_TEST_EVERY_POINT";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    /// SIGKILL for the daemon.
    Daemon,
    /// SIGKILL for the launcher and every monitor, while the daemon goes on.
    Monitors,
    /// All processes, mounts, links and cgroups go, and all that had not reached the disk.
    Power,
}

impl Fault {
    /// Whether a quick run injects the fault here. Every run also does right after the answer.
    fn is_due(self, point: &Point) -> bool {
        let is_write = point.name.ends_with(" write");
        match self {
            _ if env::var_os(EXHAUSTIVE).is_some() => true,
            // A wait for the store adds little to the points of its write.
            _ if point.name.ends_with(" store") => false,
            Self::Daemon => true,
            Self::Monitors => point.name.starts_with("before") && !is_write,
            Self::Power => point.name.starts_with("after") && is_write,
        }
    }
}

/// What the caller of an operation was told, and the fault that was injected.
struct Outcome {
    answer: Finished,
    fault: Fault,
}

impl Outcome {
    fn is_acknowledged(&self) -> bool {
        self.answer.code == Some(0)
    }

    fn spared_containers(&self) -> bool {
        self.fault == Fault::Daemon
    }
}

#[derive(Clone)]
enum Moment {
    Never,
    At(Point),
    AfterTheAnswer,
}

fn survives(fault: Fault, mut operation: impl Operation) {
    on_host(|node| {
        sh(&format!("mkdir -m 777 {}", node.path("host")));
        let (shared, settings) = (node.path("host"), operation.node_settings());
        node.configure(&format!(
            "engine: {{allowedHostPaths: [{shared}]}}\nnode: {{evictionHard: {{}}, {settings}}}\n{}",
            operation.other_settings(),
        ));
        if fault == Fault::Power {
            machine::make_disk(node);
        }
        operation.stage(node);
        node.reset_leak_baseline();

        let (points, _) = round(node, &mut operation, Fault::Daemon, Moment::Never);
        assert!(
            !points.is_empty(),
            "the daemon reports no crash points: they need a `cubelet` built with debug assertions"
        );
        let due = points.into_iter().filter(|point| fault.is_due(point));
        let (mut struck, mut missed) = (0, Vec::new());
        for moment in due.map(Moment::At).chain([Moment::AfterTheAnswer]) {
            // Work that runs side by side does not always take the same number of writes.
            match (round(node, &mut operation, fault, moment.clone()).1, moment) {
                (false, Moment::At(point)) => missed.push(point.to_string()),
                _ => struck += 1,
            }
        }
        println!("survived {struck} points; not reached again: {missed:?}");
        assert!(missed.len() <= struck, "most points were not reached again");
    });
}

/// One operation, from an empty machine to an empty machine. Returns what [`Listener`] does.
fn round(
    node: &mut Node,
    operation: &mut impl Operation,
    fault: Fault,
    moment: Moment,
) -> (Vec<Point>, bool) {
    let mut serve = node.serve("");
    serve.env(points::VARIABLE, points::socket(node));
    node.start_as(if fault == Fault::Power { machine::booting(node, &serve) } else { serve });
    node.write("host/starts", "");
    operation.prepare(node);

    let target = match &moment {
        Moment::At(point) => Some(point.clone()),
        _ => None,
    };
    println!("{fault:?}: {}", target.as_ref().map_or("the end".to_owned(), Point::to_string));
    let (daemon, root) = (daemon_of(node), node.root.clone());
    let inject = move || inject(fault, daemon, &root);
    let (answer, (points, struck)) = if let Moment::AfterTheAnswer = moment {
        (operation.perform(node), (Vec::new(), false))
    } else {
        let listener = Listener::start(node, target, inject.clone());
        (operation.perform(node), listener.finish())
    };
    if !struck {
        answer.ok();
        inject();
    }

    match fault {
        Fault::Daemon => node.crash_and_start(),
        Fault::Monitors => {}
        Fault::Power => {
            node.end_with(Signal::SIGTERM);
            machine::recover_disk(node);
            node.start();
        }
    }
    let outcome = Outcome { answer, fault };
    invariants::until_status_is_true(node);
    operation.check(node, &outcome);
    let left = invariants::assert_nothing_ran_twice(node, &outcome);
    invariants::remove_and_check_for_leaks(node, &left);
    (points, struck)
}

fn daemon_of(node: &Node) -> i32 {
    getsockopt(&UnixStream::connect(&node.socket).unwrap(), PeerCredentials).unwrap().pid()
}

fn inject(fault: Fault, daemon: i32, root: &Path) {
    if fault == Fault::Monitors {
        let helpers = || pids_of("cubelet-helper --cubelet-runtime-helper");
        let is_ours = |pid: &i32| {
            let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
            ["cubelet-launch", "cubelet-monitor", "cubelet-spare"].contains(&name.trim())
        };
        let doomed: Vec<_> = helpers().into_iter().filter(is_ours).collect();
        assert!(!doomed.is_empty(), "neither the launcher nor a monitor was found");
        // One may end by itself meanwhile.
        doomed.iter().for_each(|pid| _ = kill(Pid::from_raw(*pid), Signal::SIGKILL));
        eventually("they are dead", || helpers().iter().all(|pid| !doomed.contains(pid)));
        return;
    }
    signal(daemon, Signal::SIGKILL);
    if fault == Fault::Power {
        machine::cut_off_disk(root);
    }
}

/// Three tests for each operation.
macro_rules! matrix {
    ($($name:ident: $operation:expr,)*) => {$(
        mod $name {
            use super::{operations::*, *};

            #[test]
            fn survives_a_kill_of_the_daemon() {
                survives(Fault::Daemon, $operation);
            }

            #[test]
            fn survives_a_kill_of_the_monitors() {
                survives(Fault::Monitors, $operation);
            }

            #[test]
            fn survives_a_power_cut() {
                survives(Fault::Power, $operation);
            }
        }
    )*};
}

matrix! {
    create: Create,
    apply: Apply,
    destroy: Destroy,
    restart: Restart,
    pause: SetPaused(true),
    resume: SetPaused(false),
    hibernate: SetHibernated(true),
    wake: SetHibernated(false),
    update: Update,
    snapshot: Snapshot,
    snapshot_memory: SnapshotMemory,
    rollback: Rollback,
    export: Export,
    import: Import,
    claim: Claim,
    pull: Pull::default(),
    collect: Collect,
}
