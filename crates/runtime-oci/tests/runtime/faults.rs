//! Daemons, launchers and monitors that die or hang, and disks that fill up.

use std::fs;

use cubelet_events::EventKind;
use cubelet_runtime_oci::BuiltinRuntime;
use cubelet_sandbox_core::{
    ErrorKind,
    adapter::{Limits, Runtime},
    log::Channel,
};
use cubelet_test_host::{eventually, sh};

use crate::rig::*;

#[test]
fn a_containers_input_stays_open_when_its_daemon_dies() {
    with_rig(async |rig| {
        let mut config = rig.script("cat").await;
        config.command.stdin = true;
        // All of a daemon's sockets close at once, and it sends nothing more.
        let doomed = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let runtime = &rig.runtime;
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let process = doomed.block_on(async {
                    let mut process = runtime.start_container(&config).await.unwrap().unwrap();
                    process.input.write(b"first\n").await.unwrap();
                    process
                });
                drop(doomed);
                drop(process);
            });
        });
        eventually("the echo", || logged(&config, Channel::Stdout) == "first\n");
        rig.sh(&config.attempt, "sleep 0.2").await;
        assert_eq!(rig.report(&config.attempt).await.exit, None);
    });
}

#[test]
fn a_killed_monitor_is_reported_and_its_sandbox_is_killed() {
    with_rig(async |rig| {
        let mut events = rig.runtime.events();
        let container = rig.idle().await;
        // A change of user clears the signal that a process gets when its parent dies.
        let script = "exec su ann -c 'exec /bin/tail -f /dev/null'";
        rig.detach(rig.container(container.sandbox, "stubborn", 0, script)).await;
        eventually("both programs", || pids_of("tail").len() + pids_of("sleep").len() == 2);

        signal_only("cubelet-monitor", "KILL");
        await_event(&mut events, container.sandbox, EventKind::Lost).await;
        let report = rig.runtime.inspect(container.sandbox).await.unwrap();
        assert!(!report.alive && report.containers.len() == 2, "{report:?}");
        eventually("the first container's end", || pids_of("sleep").is_empty());
        assert_eq!(pids_of("tail").len(), 1);
        rig.runtime.stop_sandbox(container.sandbox).await.unwrap();
        assert_eq!(pids_of("tail").len(), 0);
    });
}

#[test]
fn a_stopped_monitor_times_out_is_not_taken_for_dead_and_comes_back() {
    with_rig(async |rig| {
        let container = rig.idle().await;
        let id = container.sandbox;
        let side = rig.container(id, "side", 0, "echo once");
        signal_only("cubelet-monitor", "STOP");
        let runtime = &rig.runtime;
        let (inspected, started, stopped) = tokio::join!(
            runtime.inspect(id),
            runtime.start_container(&side),
            runtime.stop_sandbox(id)
        );
        for error in [inspected.unwrap_err(), started.unwrap_err(), stopped.unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::DeadlineExceeded);
        }
        assert_eq!(fs::read_dir("/run/cubelet/user-ids").unwrap().count(), 1);

        signal_only("cubelet-monitor", "CONT");
        assert_eq!(rig.report(&container).await.exit, None);
        assert_eq!(rig.run(&side).await.success(), "once\n");
    });
}

#[test]
fn a_killed_launcher_is_replaced_and_takes_no_sandbox_with_it() {
    with_rig(async |rig| {
        let older = rig.idle().await;
        let id = rig.new_id();
        rig.runtime.create_cgroup(id, &Limits::default()).await.unwrap();
        eventually("the last fork", || !pids_of("cubelet-spare").is_empty());
        signal_only("cubelet-launch", "KILL");
        rig.runtime.create_sandbox(&sandbox_config(id)).await.unwrap();
        assert_eq!(rig.run(&rig.container(id, "main", 0, "echo new")).await.success(), "new\n");
        assert_eq!(rig.sh(&older, "echo old").await, "old\n");
    });
}

#[test]
fn a_host_name_that_the_kernel_refuses_is_named() {
    with_rig(async |rig| {
        let id = rig.new_id();
        rig.runtime.create_cgroup(id, &Limits::default()).await.unwrap();
        let mut config = sandbox_config(id);
        config.hostname = "x".repeat(100);
        let error = rig.runtime.create_sandbox(&config).await.unwrap_err();
        assert!(error.message().contains("host name"), "{error}");
    });
}

#[test]
fn user_ids_run_out_clearly_and_a_stale_record_frees_nobodys() {
    with_rig(async |rig| {
        let mut one_block = settings();
        one_block.user_id_count = 65_536;
        rig.restart(one_block).await;
        let (first, second) = (rig.sandbox().await, rig.new_id());
        rig.runtime.create_cgroup(second, &Limits::default()).await.unwrap();
        let error = rig.runtime.create_sandbox(&sandbox_config(second)).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::ResourceExhausted && error.message().contains("userIdCount")
        );

        // A reboot ends the monitor and empties /run.
        signal_only("cubelet-monitor", "KILL");
        fs::remove_dir_all("/run/cubelet").unwrap();
        rig.runtime.create_sandbox(&sandbox_config(second)).await.unwrap();
        rig.destroy(first).await;
        assert_eq!(fs::read_dir("/run/cubelet/user-ids").unwrap().count(), 1);
    });
}

#[test]
fn a_full_disk_stops_no_container_and_no_undo() {
    with_rig(async |rig| {
        let small = rig.image.with_file_name("small");
        let sandboxes = rig.dir.join("runtime/sandboxes");
        let places = [&small, &sandboxes].map(|dir| format!("'{}'", dir.display()));
        sh(&format!(
            "mkdir {0} {1} && mount -t tmpfs -o size=64k x {0} && mount --bind {0} {1}",
            places[0], places[1]
        ));
        let mut config = rig.script("seq 100000; exit 4").await;
        fs::write(small.join("filler"), [0; 1 << 17]).unwrap_err();
        config.log_path = small.join("log");

        let ended = rig.run(&config).await;
        assert_eq!((ended.code, ended.stdout.lines().count()), (4, 100_000));
        assert_eq!(rig.exit_code(&config.attempt).await, 4);
        let id = rig.new_id();
        let error = rig.runtime.create_cgroup(id, &Limits::default()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ResourceExhausted);
        rig.destroy(id).await;
        rig.destroy(config.attempt.sandbox).await;
        sh(&format!("umount {} {}", places[1], places[0]));
    });
}

#[test]
fn a_configured_cgroup_parent_is_used_and_an_older_one_goes_with_its_last_sandbox() {
    with_rig(async |rig| {
        let older = rig.idle().await.sandbox;
        let mut elsewhere = settings();
        elsewhere.cgroup_parent = Some("/elsewhere".into());
        rig.restart(elsewhere).await;
        let newer = rig.idle().await.sandbox;
        let dirs = cgroup_dirs(newer);
        let expected = format!("elsewhere/cubelet-{INSTANCE}/sandboxes/{newer}");
        assert!(!dirs.is_empty() && dirs.iter().all(|dir| dir.ends_with(&expected)), "{dirs:?}");

        rig.destroy(older).await;
        rig.destroy(newer).await;
        rig.runtime.shutdown().await.unwrap();
        dirs.iter().for_each(|dir| fs::remove_dir(dir.ancestors().nth(3).unwrap()).unwrap());
    });
}

#[test]
fn a_helper_that_is_missing_or_is_another_program_is_named() {
    with_rig(async |rig| {
        let cases = [
            (None, "run_helper_if_requested"),
            (Some("/gone"), "/gone"),
            (Some("/bin/false"), "/bin/false"),
        ];
        for (helper, word) in cases {
            let mut settings = settings();
            settings.helper = helper.map(Into::into);
            let error = BuiltinRuntime::start(&rig.dir.join("other"), INSTANCE, settings)
                .await
                .unwrap_err();
            assert!(error.message().contains(word), "{error}");
        }
    });
}
