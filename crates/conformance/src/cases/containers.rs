//! Starting containers, their output, and how they end.

use std::fs;

use cubelet_events::EventKind;
use cubelet_sandbox_core::{
    ErrorKind, Signal,
    adapter::{Command, Feature, Limits},
    log::Channel,
};

use crate::{output::*, rig::*};

pub(crate) async fn output_and_exit_code_reach_the_caller_the_log_and_the_report(rig: &Rig<'_>) {
    let config = rig.script("echo one; echo two >/dev/stderr; printf three; exit 7").await;
    let ended = rig.run(&config).await;
    assert_eq!((ended.code, &*ended.stdout, &*ended.stderr), (7, "one\nthree", "two\n"));
    assert_eq!(logged(&config, Channel::Stdout), "one\nthree");
    assert_eq!(logged(&config, Channel::Stderr), "two\n");

    let exited = EventKind::Exited { container: "main".into(), attempt: 0 };
    rig.await_event(config.attempt.sandbox, exited).await;
    let report = rig.report(&config.attempt).await;
    assert_eq!((report.exit.unwrap().code, report.oom_kills), (7, 0));
    assert!(report.started_at <= report.exit.unwrap().at);

    rig.runtime.stop_sandbox(config.attempt.sandbox).await.unwrap();
    assert!(!rig.runtime.inspect(config.attempt.sandbox).await.unwrap().alive);
    assert_eq!(rig.report(&config.attempt).await, report);
}

pub(crate) async fn a_start_that_fails_says_why_and_leaves_no_report(rig: &Rig<'_>) {
    let mut config = rig.script("").await;
    let sandbox = config.attempt.sandbox;
    let cases = [
        ("nowhere", "", ErrorKind::ProgramNotFound, "nowhere"),
        ("/etc/passwd", "", ErrorKind::ProgramNotExecutable, "permission denied"),
        ("/etc", "", ErrorKind::ProgramNotExecutable, "directory"),
        ("true", "zed", ErrorKind::InvalidArgument, "zed"),
        ("true", "70000", ErrorKind::InvalidArgument, "65536"),
    ];
    for ((program, user, kind, word), init) in cases.iter().flat_map(|c| [(c, false), (c, true)]) {
        (config.command.argv, config.command.user) = (vec![(*program).into()], (*user).into());
        config.init = init && rig.has(Feature::Init);
        let error = rig.runtime.start_container(&config).await.unwrap_err();
        assert!(error.kind() == *kind && error.message().contains(word), "{error:?}");
        assert_eq!(rig.runtime.inspect(sandbox).await.unwrap().containers, []);
    }
    (config.command.argv, config.command.user) = (shell("echo ok").argv, String::new());
    assert_eq!(rig.run(&config).await.success(), "ok\n");
}

pub(crate) async fn a_container_has_its_user_groups_environment_and_directory(rig: &Rig<'_>) {
    let mut config = rig.script("id; pwd; umask; echo $HOME $A >/dev/stdout; hostname").await;
    (config.command.user, config.command.working_dir) = ("ann".into(), "/new/dir".into());
    config.command.env.extend([("A".into(), "1".into()), ("A".into(), "2".into())]);
    let expected = "uid=1000(ann) gid=100(users) groups=10(wheel),100(users)\n/new/dir\n0022\n/home/ann 2\nbox\n";
    assert_eq!(rig.run(&config).await.success(), expected);

    let mut idle = rig.script(FOREVER).await;
    idle.command = config.command.clone();
    idle.command.argv = shell(FOREVER).argv;
    let command = Command::new(config.command.argv);
    assert_eq!(rig.exec(&rig.detach(idle).await, &command).await.success(), expected);
}

pub(crate) async fn a_signal_reaches_the_first_process_and_death_by_one_is_128_plus_n(
    rig: &Rig<'_>,
) {
    let config = rig.script("trap 'echo got' TERM; echo ready; while :; do sleep 0.05; done").await;
    let mut process = rig.start(&config).await;
    read_until(&mut process, "ready").await;
    rig.runtime.signal_container(&config.attempt, Signal::TERM).await.unwrap();
    read_until(&mut process, "got").await;
    rig.runtime.signal_container(&config.attempt, Signal::KILL).await.unwrap();
    assert_eq!(finish(process).await.code, 137);
    rig.runtime.signal_container(&config.attempt, Signal::KILL).await.unwrap();
}

pub(crate) async fn the_init_reaps_orphans_and_forwards_signals(rig: &Rig<'_>) {
    let mut config = rig.script(FOREVER).await;
    config.init = true;
    let container = rig.detach(config).await;
    let orphan = rig.sh(&container, "sleep 0.1 >/dev/null 2>&1 & echo $!").await;
    rig.sh(&container, &format!("while [ -e /proc/{} ]; do sleep 0.05; done", orphan.trim())).await;
    rig.runtime.signal_container(&container, "USR1".parse().unwrap()).await.unwrap();
    assert_eq!(rig.exit_code(&container).await, 128 + 10);
}

pub(crate) async fn a_container_stays_up_until_its_program_fails_or_it_is_signalled_from_outside(
    rig: &Rig<'_>,
) {
    for argv in [vec![], vec!["true"]] {
        let mut config = rig.script("").await;
        (config.command.argv, config.stay_up) = (Command::new(argv).argv, true);
        let container = rig.detach(config).await;
        let alone = "while [ $(ps -o ppid | grep -cw 1) != 0 ]; do sleep 0.05; done";
        rig.sh(&container, &format!("(sleep 0.1 &); {alone}; kill 1")).await;
        assert_eq!(rig.sh(&container, "cat /proc/1/comm").await, "cubelet-init\n");
        rig.runtime.signal_container(&container, Signal::TERM).await.unwrap();
        assert_eq!(rig.exit_code(&container).await, 0);
    }

    let mut config = rig.script("exit 3").await;
    config.stay_up = true;
    assert_eq!(rig.run(&config).await.code, 3);

    let mut config = rig.script("trap 'exit 0' TERM; echo ready; sleep 100000 & wait").await;
    config.stay_up = true;
    let mut process = rig.start(&config).await;
    read_until(&mut process, "ready").await;
    rig.runtime.signal_container(&config.attempt, Signal::TERM).await.unwrap();
    assert_eq!(finish(process).await.code, 0);
}

pub(crate) async fn input_arrives_whole_and_then_ends(rig: &Rig<'_>) {
    let mut config = rig.script("wc -c </dev/stdin").await;
    config.command.stdin = true;
    let mut process = rig.start(&config).await;
    process.input.write(&vec![b'x'; 3_000_000]).await.unwrap();
    assert_eq!(finish(process).await.success(), "3000000\n");
    assert_eq!(rig.run(&rig.script("wc -c").await).await.success(), "0\n");
}

pub(crate) async fn a_slow_reader_holds_the_process_up_and_loses_nothing_to_a_stop(rig: &Rig<'_>) {
    let config = rig.script("head -c 20000000 /dev/zero; touch /tmp/done").await;
    let process = rig.start(&config).await;
    until(|| fs::metadata(&config.log_path).unwrap().len() > 100_000).await;
    rig.sh(&config.attempt, "sleep 0.5; [ ! -e /tmp/done ]").await;

    rig.destroy(config.attempt.sandbox).await;
    let ended = finish(process).await;
    assert_eq!((ended.code, ended.stdout.len()), (137, logged(&config, Channel::Stdout).len()));
}

pub(crate) async fn a_container_goes_on_when_its_reader_leaves(rig: &Rig<'_>) {
    let config = rig.script("seq 200000").await;
    drop(rig.start(&config).await);
    assert_eq!(rig.exit_code(&config.attempt).await, 0);
    assert_eq!(logged(&config, Channel::Stdout).lines().count(), 200_000);
}

pub(crate) async fn containers_of_a_sandbox_share_its_namespaces_but_not_their_processes(
    rig: &Rig<'_>,
) {
    let script = "for n in net ipc uts user pid mnt; do readlink /proc/self/ns/$n; done";
    let first = rig.idle().await;
    let ours = rig.sh(&first, &format!("echo shared >/dev/shm/note; {script}")).await;
    let second =
        rig.container(first.sandbox, "side", 0, &format!("{script}; cat /dev/shm/note")).await;
    let theirs = rig.run(&second).await.success();
    let same: Vec<bool> = ours.lines().zip(theirs.lines()).map(|(a, b)| a == b).collect();
    assert_eq!(same, [true, true, true, true, false, false]);
    assert!(theirs.ends_with("shared\n"));
}

pub(crate) async fn a_number_starts_once_and_a_stopped_sandbox_can_be_made_again(rig: &Rig<'_>) {
    let config = rig.script("exit 1").await;
    let id = config.attempt.sandbox;
    rig.run(&config).await;
    let again = rig.runtime.start_container(&config).await.unwrap_err();
    assert_eq!(again.kind(), ErrorKind::AlreadyExists);

    rig.runtime.stop_sandbox(id).await.unwrap();
    rig.runtime.remove_cgroup(id).await.unwrap();
    rig.create(id, &Limits::default()).await;
    assert_eq!(rig.report(&config.attempt).await.exit.unwrap().code, 1);
    rig.run(&rig.container(id, "main", 1, "exit 2").await).await;
    rig.runtime.stop_sandbox(id).await.unwrap();
    let report = rig.report(&config.attempt).await;
    assert_eq!((report.attempt, report.exit.unwrap().code), (1, 2));
}
