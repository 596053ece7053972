//! A throw-away host with a Cubelet on it.

use std::{
    env, fs,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    thread,
};

use cubelet_test_host::{Inventory, isolated};
use nix::sys::signal::Signal;
use serde_json::Value;

use super::{Finished, Run, eventually, mount_disk, sh, signal};

/// A program of the workspace, by its path in the target directory.
pub(crate) fn program(name: &str) -> PathBuf {
    let path = env::current_exe().unwrap().parent().unwrap().with_file_name(name);
    assert!(path.exists(), "{name} is not built: run `cargo build --workspace --bins --examples`");
    path
}

/// Runs a test with a daemon up.
pub(crate) fn on_node(test: impl FnOnce(&mut Node)) {
    on_host(|node| {
        node.start();
        test(node);
    });
}

/// Runs a test that starts its own daemon, if any. Afterwards every sandbox is removed, the daemon
/// is stopped, and nothing may be left.
pub(crate) fn on_host(test: impl FnOnce(&mut Node)) {
    isolated(|scratch| {
        let mut node = Node {
            scratch: scratch.to_owned(),
            root: scratch.join("root"),
            socket: "/run/cubelet/cubelet.sock".into(),
            daemon: None,
            before: Inventory::take(),
        };
        test(&mut node);
        node.clean_up();
    });
}

/// Runs a test whose root is a filesystem of about 200 MiB and 8,000 inodes.
pub(crate) fn on_small_disk(test: impl FnOnce(&mut Node)) {
    on_disk("root", "216M", test);
}

/// Runs a test whose root is 1 GiB of XFS, where files can share blocks.
pub(crate) fn on_xfs(test: impl FnOnce(&mut Node)) {
    cubelet_test_host::require("mkfs.xfs", "xfsprogs");
    on_host(|node| {
        let (disk, root) = (node.path("disk"), node.path("root"));
        sh(&format!(
            "truncate -s 1G {disk} && mkfs.xfs -q {disk} && mkdir {root} && mount -o loop {disk} {root}"
        ));
        node.reset_leak_baseline();
        test(node);
    });
}

/// Runs a test with a filesystem of its own at this path.
pub(crate) fn on_disk(path: &str, size: &str, test: impl FnOnce(&mut Node)) {
    on_host(|node| {
        mount_disk(&node.scratch.join("disk"), &node.scratch.join(path), size);
        node.reset_leak_baseline();
        test(node);
    });
}

/// Fails if any path below a root still holds the ID of a sandbox.
fn assert_no_sandbox_files(root: &Path) {
    let holds_id =
        |path: &&str| path.split(|c: char| !c.is_ascii_hexdigit()).any(|run| run.len() == 16);
    let paths = sh(&format!("cd '{}' 2>/dev/null || exit 0; find . -maxdepth 4", root.display()));
    assert_eq!(paths.lines().filter(holds_id).collect::<Vec<_>>(), [""; 0], "files are left");
}

pub(crate) struct Node {
    pub(crate) scratch: PathBuf,
    pub(crate) root: PathBuf,
    pub(crate) socket: PathBuf,
    daemon: Option<Child>,
    before: Inventory,
}

impl Node {
    /// Makes the leak check accept all that the test has set up on the host so far.
    pub(crate) fn reset_leak_baseline(&mut self) {
        self.before = Inventory::take();
    }

    /// Runs a test with a second root on the same host, whose daemon is not started yet.
    pub(crate) fn with_neighbour(&mut self, test: impl FnOnce(&mut Self, &mut Self)) {
        let scratch = self.scratch.join("neighbour");
        fs::create_dir(&scratch).unwrap();
        let (root, socket) = (scratch.join("root"), scratch.join("socket"));
        let mut other = Self { scratch, root, socket, daemon: None, before: Inventory::take() };
        test(self, &mut other);
        other.stop();
        assert_no_sandbox_files(&other.root);
    }

    /// The absolute path of a name in the scratch directory.
    pub(crate) fn path(&self, name: &str) -> String {
        self.scratch.join(name).to_str().unwrap().to_owned()
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        fs::create_dir_all(self.scratch.join(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self.path(name)
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Sets the config of every daemon that is started from now on.
    pub(crate) fn configure(&self, yaml: &str) {
        self.write("config.yaml", yaml);
    }

    pub(crate) fn start(&mut self) {
        self.start_with("");
    }

    /// Starts a daemon with these flags of `serve`.
    pub(crate) fn start_with(&mut self, flags: &str) {
        self.start_as(self.serve(flags));
    }

    /// `cubelet serve` with these flags, and the config.
    pub(crate) fn serve(&self, flags: &str) -> Command {
        let mut serve = self.command(&format!("serve {flags}"));
        if self.scratch.join("config.yaml").exists() {
            serve.args(["--config", &self.path("config.yaml")]);
        }
        serve
    }

    /// Starts a daemon with this command.
    pub(crate) fn start_as(&mut self, mut serve: Command) {
        let log =
            fs::File::options().create(true).append(true).open(self.path("daemon.log")).unwrap();
        let daemon =
            serve.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn();
        self.daemon = Some(daemon.unwrap());
        eventually("the daemon answers", || {
            let exit = self.daemon.as_mut().unwrap().try_wait().unwrap();
            assert_eq!(exit, None, "the daemon has exited");
            // A child of a killed daemon holds the old socket until it executes its program.
            UnixStream::connect(&self.socket).is_ok() && self.attempt("ls").code == Some(0)
        });
    }

    pub(crate) fn daemon_pid(&self) -> u32 {
        self.daemon.as_ref().unwrap().id()
    }

    /// `kill -9`.
    pub(crate) fn crash(&mut self) {
        self.end_with(Signal::SIGKILL);
    }

    pub(crate) fn stop(&mut self) {
        assert!(self.end_with(Signal::SIGTERM).success(), "the daemon did not end cleanly");
    }

    #[track_caller]
    pub(crate) fn assert_daemon_exited(&mut self) {
        let status = self.daemon.take().unwrap().wait().unwrap();
        assert!(status.success(), "the daemon did not end cleanly");
    }

    pub(crate) fn end_with(&mut self, ending: Signal) -> ExitStatus {
        let mut daemon = self.daemon.take().unwrap();
        signal(daemon.id() as i32, ending);
        daemon.wait().unwrap()
    }

    /// `cubelet` with these words as its arguments.
    pub(crate) fn command(&self, words: &str) -> Command {
        let chosen = env::var_os("CUBELET_TEST_BINARY").map(PathBuf::from);
        let mut command = Command::new(chosen.unwrap_or_else(|| program("cubelet")));
        command.args(words.split_whitespace()).current_dir(&self.scratch);
        command.env("CUBELET_ROOT", &self.root).env("CUBELET_SOCKET", &self.socket);
        command
    }

    /// Like [`Node::command`], followed by `sh -c SCRIPT`.
    pub(crate) fn script(&self, words: &str, script: &str) -> Command {
        let mut command = self.command(words);
        command.args(["sh", "-c", script]);
        command
    }

    pub(crate) fn attempt(&self, words: &str) -> Finished {
        self.command(words).finish()
    }

    #[track_caller]
    pub(crate) fn ok(&self, words: &str) -> String {
        self.attempt(words).ok()
    }

    #[track_caller]
    pub(crate) fn sh(&self, words: &str, script: &str) -> String {
        self.script(words, script).finish().ok()
    }

    #[track_caller]
    pub(crate) fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.ok(words)).unwrap()
    }

    #[track_caller]
    pub(crate) fn inspect(&self, name: &str) -> Value {
        self.json(&format!("inspect -o json {name}"))
    }

    /// Waits until the field of a sandbox at a JSON pointer has a value.
    #[track_caller]
    pub(crate) fn until(&self, name: &str, pointer: &str, value: impl Into<Value>) {
        let value = value.into();
        eventually(&format!("{pointer} of {name} is {value}"), || {
            self.inspect(name).pointer(pointer) == Some(&value)
        });
    }

    #[track_caller]
    pub(crate) fn until_logged(&self, name: &str, text: &str) {
        eventually(&format!("{name} logs {text:?}"), || {
            self.attempt(&format!("logs {name}")).stdout().contains(text)
        });
    }

    /// The names that `ls` shows with these flags.
    #[track_caller]
    pub(crate) fn names(&self, flags: &str) -> Vec<String> {
        let listed = self.json(&format!("ls {flags} -o json"));
        let names = listed.as_array().unwrap().iter().map(|each| &each["metadata"]["name"]);
        names.map(|name| name.as_str().unwrap().to_owned()).collect()
    }

    /// Stops the daemon, checks that nothing is left although nothing was removed, and starts it again.
    #[track_caller]
    pub(crate) fn assert_nothing_is_left(&mut self) {
        assert_eq!(self.names("-A"), [""; 0]);
        self.stop();
        self.assert_clean();
        self.start();
    }

    #[track_caller]
    pub(crate) fn assert_clean(&self) {
        self.assert_host_is_clean();
        assert_no_sandbox_files(&self.root);
    }

    /// The leak check, without the files of the root.
    #[track_caller]
    pub(crate) fn assert_host_is_clean(&self) {
        // This outlasts `serve` on purpose, to keep clients from starting a daemon of their own.
        let _ = fs::remove_file(self.socket.with_added_extension("served"));
        self.before.assert_nothing_leaked();
    }

    fn clean_up(&mut self) {
        if self.daemon.is_some() {
            // A set would replace its members.
            for set in self.json("ls sets -A -o json").as_array().unwrap() {
                let [namespace, name] =
                    ["namespace", "name"].map(|key| set["metadata"][key].as_str().unwrap());
                self.ok(&format!("rm --force -n {namespace} set/{name}"));
            }
            for sandbox in self.json("ls -A -o json").as_array().unwrap() {
                self.ok(&format!("rm --force {}", sandbox["metadata"]["uid"].as_str().unwrap()));
            }
            self.stop();
        }
        self.assert_clean();
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = self.read("daemon.log");
            let lines: Vec<_> = log.lines().filter(|line| !line.contains("/Get")).collect();
            eprintln!(
                "the end of the daemon's log:\n{}",
                lines[lines.len().saturating_sub(40)..].join("\n")
            );
        }
    }
}
