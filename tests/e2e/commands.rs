//! `exec` and `cp`.

use std::{
    fs::{self, File},
    io::{Read, Write},
    os::unix::fs::symlink,
    process::Command,
};

use nix::{
    pty::{Winsize, openpty},
    sys::{signal::Signal, termios::tcgetattr},
};

use crate::support::{Run, on_node, sh, signal};

#[test]
fn exec_has_input_exit_codes_and_the_containers_settings() {
    on_node(|node| {
        node.ok("run -d --name box -e A=1 -w /var host sleep 1000");
        assert_eq!(node.command("exec -i box -- tr a-z A-Z").feed(b"shout").ok(), "SHOUT");
        assert_eq!(node.sh("exec box --", "echo $A $PWD $(id -u)"), "1 /var 0");
        assert_eq!(
            node.sh("exec -e A=2 -w /tmp -u nobody box --", "echo $A $PWD $(id -un)"),
            "2 /tmp nobody"
        );
        assert_eq!(node.script("exec box --", "exit 9").finish().code, Some(9));
        assert_eq!(node.attempt("exec box -- no-such-program").refused(&["no-such-program"]), 127);
        assert_eq!(node.attempt("exec box -- /etc/passwd").refused(&["/etc/passwd"]), 126);
    });
}

#[test]
fn exec_passes_signals_on() {
    on_node(|node| {
        node.ok("run -d --name box host sleep 1000");
        let script = "trap 'echo caught; exit 5' TERM; echo up; read never";
        let mut exec = node.script("exec -i box --", script).background();
        assert_eq!(exec.line(), "up");
        signal(exec.pid(), Signal::SIGTERM);
        assert_eq!(exec.wait(), (Some(5), "caught\n".to_owned()));

        let mut exec = node.script("exec -i box --", "read line; echo $line").background();
        exec.write("input stays open\n");
        assert_eq!(exec.wait(), (Some(0), "input stays open\n".to_owned()));
    });
}

#[test]
fn a_terminal_has_its_size_follows_a_resize_and_is_restored() {
    on_node(|node| {
        node.ok("run -d --name box host sleep 1000");
        for words in ["exec -it box --", "run --rm -it host"] {
            let size = Winsize { ws_row: 31, ws_col: 101, ws_xpixel: 0, ws_ypixel: 0 };
            let pty = openpty(&size, None).unwrap();
            let (mut screen, terminal) = (File::from(pty.master), File::from(pty.slave));
            let before = tcgetattr(&terminal).unwrap();
            let script = r#"trap 'exit 7' INT; stty size; while [ "$(stty size)" != '40 120' ]; do sleep 0.05; done
                            echo resized; while :; do sleep 0.05; done"#;
            let mut command = node.script(words, script);
            command.stdin(terminal.try_clone().unwrap()).stdout(terminal.try_clone().unwrap());
            let mut client = command.spawn().unwrap();

            read_until(&mut screen, "31 101\r\n");
            let resize = Command::new("stty")
                .args(["rows", "40", "cols", "120"])
                .stdin(terminal.try_clone().unwrap())
                .status();
            assert!(resize.unwrap().success());
            signal(client.id() as i32, Signal::SIGWINCH);
            read_until(&mut screen, "resized\r\n");
            screen.write_all(b"\x03").unwrap();
            assert_eq!(client.wait().unwrap().code(), Some(7), "{words}");
            assert_eq!(tcgetattr(&terminal).unwrap(), before);
        }
    });
}

fn read_until(screen: &mut File, text: &str) {
    let mut seen = Vec::new();
    while !seen.ends_with(text.as_bytes()) {
        let mut byte = [0];
        screen.read_exact(&mut byte).unwrap();
        seen.extend(byte);
    }
}

#[test]
fn cp_carries_a_tree_in_and_out_even_after_the_end() {
    on_node(|node| {
        node.write("source/sub dir/file", "content");
        symlink("sub dir/file", node.path("source/link")).unwrap();
        sh(&format!("chmod 750 '{}'", node.path("source/sub dir/file")));
        let script = "until [ -e /tmp/go ]; do sleep 0.05; done; echo result >/tmp/copy/result";
        node.sh("run -d --name job -u 1000 host", script);
        node.ok("cp source job:/tmp/copy");
        assert_eq!(node.sh("exec job --", "stat -Lc '%u %a %s' /tmp/copy/link"), "1000 750 7");

        node.attempt("exec job -- touch /tmp/go");
        assert_eq!(node.ok("wait job --for exited"), "0");
        node.ok("cp job:/tmp/copy back");
        assert_eq!(
            (node.read("back/link"), node.read("back/result")),
            ("content".into(), "result\n".into())
        );
        node.attempt("cp job:/no/such/file here").refused(&["/no/such/file"]);
        assert!(!fs::exists(node.path("here")).unwrap());
    });
}

#[test]
fn cp_follows_a_sandboxs_symlinks_only_inside_it() {
    on_node(|node| {
        let outside = node.write("outside/file", "the host's");
        node.write("payload", "overwritten");
        node.ok("run -d --name box host sleep 1000");
        node.sh(
            "exec box --",
            &format!(
                "mkdir -p {0} && echo inner >{outside} && ln -s {0} /link",
                node.path("outside")
            ),
        );
        node.ok("cp box:/link/file fetched");
        node.ok("cp payload box:/link/file");
        assert_eq!(
            (node.read("fetched"), node.read("outside/file")),
            ("inner\n".into(), "the host's".into())
        );
    });
}
