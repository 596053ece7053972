//! Commands in a running container, and terminals.

use std::{
    io::{Read, Write},
    net::TcpListener,
};

use cubelet_sandbox_core::{
    ErrorKind, Signal,
    adapter::{Command, Guest, Process, Runtime, TerminalSize},
};
use cubelet_test_host::eventually;

use crate::rig::*;

#[test]
fn a_command_exits_as_it_would_in_a_shell() {
    with_rig(async |rig| {
        let container = rig.idle().await;
        let scripts = "echo 'exit 5' >/plain; echo '#!/gone' >/lost; head -c 99 /dev/zero >/alien";
        rig.sh(&container, &format!("{scripts}; chmod +x /plain /lost /alien")).await;
        for (program, code, word) in [
            ("false", 1, ""),
            ("/plain", 5, ""),
            ("nowhere", 127, "not found"),
            ("/lost", 127, "interpreter"),
            ("/etc/passwd", 126, "permission denied"),
            ("/alien", 126, "architecture"),
        ] {
            let ended = rig.exec(&container, &Command::new([program])).await;
            assert!(ended.code == code && ended.stderr.contains(word), "{program}: {ended:?}");
        }
    });
}

#[test]
fn a_command_may_have_its_own_user_directory_and_variables() {
    with_rig(async |rig| {
        let container = rig.idle().await;
        let mut command = shell("echo $(id -u):$(id -G) $PWD $PATH $A");
        (command.user, command.working_dir) = ("ann:wheel".into(), "/tmp".into());
        command.env.push(("A".into(), "a b".into()));
        assert_eq!(
            rig.exec(&container, &command).await.success(),
            "1000:10 /tmp /bin:/usr/bin a b\n"
        );

        for dir in ["/missing", "/proc/self/fd/3", "/proc/self/cwd"] {
            command.working_dir = dir.into();
            let error = rig.runtime.exec(&container, &command).await.unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidArgument && error.message().contains(dir),
                "{error}"
            );
        }
    });
}

#[test]
fn a_command_streams_both_ways_at_once() {
    with_rig(async |rig| {
        let mut cat = Command::new(["cat"]);
        cat.stdin = true;
        let Process { mut input, output, .. } =
            rig.runtime.exec(&rig.idle().await, &cat).await.unwrap();
        let text: String = (0..500_000).map(|number| format!("{number}\n")).collect();
        let write = async {
            input.write(text.as_bytes()).await.unwrap();
            drop(input);
        };
        assert!(tokio::join!(write, read_all(output)).1.success() == text);
    });
}

#[test]
fn a_signal_reaches_the_whole_group_past_blocked_input() {
    with_rig(async |rig| {
        let container = rig.idle().await;
        let mut command = shell("/bin/tail -f /dev/null & echo ready; wait");
        command.stdin = true;
        let mut process = rig.runtime.exec(&container, &command).await.unwrap();
        read_until(&mut process, "ready").await;
        eventually("the child's start", || !pids_of("tail").is_empty());
        let flood = vec![0; 10_000_000];
        let signal = rig.runtime.signal(container.sandbox, process.id, Signal::TERM);
        let (written, signalled) = tokio::join!(process.input.write(&flood), signal);
        written.and(signalled).unwrap();
        let id = process.id;
        assert_eq!(finish(process).await.code, 143);
        eventually("the child's end", || pids_of("tail").is_empty());
        rig.runtime.signal(container.sandbox, id, Signal::TERM).await.unwrap();
    });
}

#[test]
fn what_a_command_leaves_running_neither_delays_its_exit_nor_loses_its_output_pipe() {
    with_rig(async |rig| {
        let container = rig.idle().await;
        let wait_for = |file| format!("until [ -e {file} ]; do sleep 0.05; done");
        let script = format!("({}; seq 100000 && touch /wrote) & echo left", wait_for("/go"));
        assert_eq!(rig.sh(&container, &script).await, "left\n");
        rig.sh(&container, &format!("touch /go; {}", wait_for("/wrote"))).await;
    });
}

#[test]
fn commands_end_with_their_container_and_no_more_start() {
    with_rig(async |rig| {
        let container = rig.idle().await;
        let process = rig.runtime.exec(&container, &shell(FOREVER)).await.unwrap();
        rig.runtime.signal_container(&container, Signal::KILL).await.unwrap();
        assert_eq!(finish(process).await.code, 137);
        rig.exit_code(&container).await;
        let error = rig.runtime.exec(&container, &shell("true")).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::FailedPrecondition);
    });
}

#[test]
fn the_number_of_commands_is_bounded() {
    with_rig(async |rig| {
        let (container, sleep) = (rig.idle().await, Command::new(["sleep", "100000"]));
        for _ in 0..256 {
            rig.runtime.exec(&container, &sleep).await.unwrap();
        }
        let error = rig.runtime.exec(&container, &sleep).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ResourceExhausted);
    });
}

#[test]
fn a_terminal_has_its_size_is_resized_and_passes_ctrl_c() {
    with_rig(async |rig| {
        let script = "test -O $(tty) && stty size; read line; stty size </dev/tty; exec cat";
        let mut config = rig.script(script).await;
        config.command.terminal = Some(TerminalSize { rows: 30, columns: 100 });
        (config.command.stdin, config.command.user, config.init) = (true, "ann".into(), true);
        let idle = rig.idle().await;
        let first = (config.attempt.sandbox, rig.start(&config).await);
        let command = (idle.sandbox, rig.runtime.exec(&idle, &config.command).await.unwrap());

        for (sandbox, mut process) in [first, command] {
            read_until(&mut process, "30 100\r\n").await;
            let size = TerminalSize { rows: 50, columns: 132 };
            rig.runtime.resize(sandbox, process.id, size).await.unwrap();
            process.input.write(b"\n").await.unwrap();
            read_until(&mut process, "50 132\r\n").await;
            // Once as the terminal's echo, and once from `cat`.
            process.input.write(b"a\n").await.unwrap();
            read_until(&mut process, "a\r\na\r\n").await;
            process.input.write(b"\x03").await.unwrap();
            assert_eq!(finish(process).await.code, 130);
        }
    });
}

#[test]
fn a_terminal_loses_no_output_and_is_hung_up_when_its_reader_leaves() {
    with_rig(async |rig| {
        let container = rig.idle().await;
        let mut command = Command::new(["seq", "30000"]);
        command.terminal = Some(TerminalSize::default());
        assert_eq!(rig.exec(&container, &command).await.success().lines().count(), 30_000);

        command.argv = ["tail", "-f", "/dev/null"].map(Into::into).into();
        let process = rig.runtime.exec(&container, &command).await.unwrap();
        eventually("the start", || !pids_of("tail").is_empty());
        drop(process);
        eventually("the hang-up", || pids_of("tail").is_empty());
    });
}

#[test]
fn a_container_stays_up_until_its_program_fails_or_it_is_signalled_from_outside() {
    with_rig(async |rig| {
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
    });
}

#[test]
fn a_connection_reaches_the_sandboxes_own_loopback_and_not_the_hosts() {
    with_rig(async |rig| {
        for address in ["127.0.0.1:8000", "[::1]:8000"] {
            let container = rig.idle().await;
            let _on_the_host = TcpListener::bind(address).unwrap();
            let connect = || rig.runtime.connect(container.sandbox, address.parse().unwrap());
            assert_eq!(connect().await.unwrap_err().kind(), ErrorKind::Unavailable);

            rig.sh(&container, &format!("echo inside >/tmp/a; httpd -h /tmp -p {address}")).await;
            let (mut stream, mut answer) = (connect().await.unwrap(), String::new());
            stream.set_nonblocking(false).unwrap();
            stream.write_all(b"GET /a HTTP/1.0\r\n\r\n").unwrap();
            stream.read_to_string(&mut answer).unwrap();
            assert!(answer.ends_with("inside\n"), "{answer}");
        }
    });
}
