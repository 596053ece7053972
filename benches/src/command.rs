//! Other programs, run within a time limit.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::{self, File},
    os::unix::net::UnixStream,
    process::Stdio,
    time::Duration,
};

use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
    time,
};

use crate::{
    Result,
    sample::{Sample, Stopwatch},
};

const PATIENCE: Duration = Duration::from_secs(60);
// Files, since a detached container would hold a pipe open; in memory, to keep the disk out of it.
const STDOUT: &str = "/run/bench.stdout";
const STDERR: &str = "/run/bench.stderr";

/// Fails, naming `what`, if `work` fails or hangs.
pub(crate) async fn bounded<T>(what: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    let done = time::timeout(PATIENCE, work).await;
    done.unwrap_or_else(|_| Err(format!("not done after {PATIENCE:?}").into()))
        .map_err(|error| format!("{what}: {error}").into())
}

/// A command line. It inherits only `PATH`, so that no setting of the caller's changes a result.
#[derive(Clone)]
pub(crate) struct Line {
    words: Vec<OsString>,
    env: Vec<(&'static str, OsString)>,
}

impl Line {
    pub(crate) fn new(program: impl AsRef<OsStr>) -> Self {
        let path = env::var_os("PATH").unwrap_or_default();
        Self { words: vec![program.as_ref().into()], env: vec![("PATH", path)] }
    }

    pub(crate) fn arg(&self, word: impl AsRef<OsStr>) -> Self {
        self.args([word])
    }

    pub(crate) fn args(&self, words: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        let mut line = self.clone();
        line.words.extend(words.into_iter().map(|word| word.as_ref().into()));
        line
    }

    pub(crate) fn env(mut self, name: &'static str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name, value.as_ref().into()));
        self
    }

    /// Runs it, and returns its output if it succeeds.
    pub(crate) async fn output(&self) -> Result<String> {
        self.explained(STDERR, async {
            let status = self.command(STDERR)?.stdout(fresh(STDOUT)?).status().await?;
            if !status.success() {
                return Err(status.to_string().into());
            }
            Ok(fs::read_to_string(STDOUT)?.trim().to_owned())
        })
        .await
    }

    /// Times it as a whole process.
    pub(crate) async fn sample(&self) -> Result<Sample> {
        self.explained(STDERR, async {
            let mut command = self.command(STDERR)?;
            let mut buffer = [0; 256];
            let mut stopwatch = Stopwatch::start();
            let mut child = command.stdout(Stdio::piped()).spawn()?;
            let mut stdout = child.stdout.take().ok_or("it has no pipe")?;
            while let count @ 1.. = stdout.read(&mut buffer).await? {
                stopwatch.saw(&buffer[..count]);
            }
            stopwatch.stop(child.wait().await?.code())
        })
        .await
    }

    /// Starts it as a daemon, and returns its process ID once it listens.
    pub(crate) async fn serve(&self, socket: &str, log: &str) -> Result<u32> {
        self.explained(log, async {
            let mut daemon = self.command(log)?.stdout(Stdio::null()).spawn()?;
            while UnixStream::connect(socket).is_err() {
                if let Some(status) = daemon.try_wait()? {
                    return Err(status.to_string().into());
                }
                time::sleep(Duration::from_millis(1)).await;
            }
            Ok(daemon.id().ok_or("it has exited")?)
        })
        .await
    }

    /// Starts it with pipes for its input and output.
    pub(crate) fn converse(&self, log: &str) -> Result<Child> {
        Ok(self.command(log)?.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?)
    }

    fn command(&self, stderr: &str) -> Result<Command> {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]).env_clear().envs(self.env.iter().cloned());
        command.stdin(Stdio::null()).stderr(fresh(stderr)?);
        Ok(command)
    }

    async fn explained<T>(&self, stderr: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let line = self.words.join(OsStr::new(" "));
        bounded(&line.to_string_lossy(), work).await.map_err(|error| {
            let complaint = fs::read_to_string(stderr).unwrap_or_default();
            format!("{error}\n{complaint}").trim_end().into()
        })
    }
}

/// A file that no earlier process still has open.
fn fresh(path: &str) -> Result<File> {
    let _ = fs::remove_file(path);
    Ok(File::create_new(path).map_err(|error| format!("cannot create {path}: {error}"))?)
}
