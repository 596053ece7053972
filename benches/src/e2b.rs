//! The E2B API, through its Python SDK and on the wire, beside `podman exec`.

use std::{
    fmt::{self, Formatter},
    fs,
    path::Path,
    time::Duration,
};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::{
    Result,
    command::{Line, bounded},
    goal::Goal,
    markdown::{cell, table},
    report::Findings,
    residue,
    rounds::{EXEC_TARGET, Rounds, order},
    runtime::Runtime,
    sample::Times,
};

const ADDRESS: &str = "127.0.0.1:8787";
const SOCKET: &str = "/run/cubelet/e2b.sock";
const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// The calls of `e2b_calls.py`, then podman's, with the titles of their rows.
const ROWS: [(&str, &str); 6] = [
    ("cold", "`Sandbox.create()` and a first command, cold"),
    ("warm", "`Sandbox.create()` and a first command, from a warm set"),
    ("sdk", "`commands.run`"),
    ("shell", "a command on the wire, in a login shell as the SDKs send it"),
    ("wire", "a command on the wire"),
    ("podman", "`podman exec`"),
];
/// The largest share of podman's time that a command on the wire may take.
const GOAL: f64 = 0.1;

/// The times of each of [`ROWS`].
pub(crate) struct E2b([Times; ROWS.len()]);

/// It has a daemon of its own, so that the other measurements are of one that serves no HTTP.
pub(crate) async fn measure(binary: &Path, podman: &Runtime, rounds: &Rounds) -> Result<E2b> {
    let cubelet = Line::new(binary).env("CUBELET_SOCKET", SOCKET);
    cubelet.args(["serve", "--root", "e2b", "--listen", ADDRESS]).serve(SOCKET, "e2b.log").await?;
    let warm = cubelet.args(["--namespace", "warm"]);
    warm.args(["apply", "-f", &format!("{REPOSITORY}/templates/base.yaml")]).output().await?;
    let url = format!("http://{ADDRESS}");
    let mut script = (Line::new("/usr/bin/python3")
        .arg(format!("{REPOSITORY}/benches/e2b_calls.py")))
    .env("PYTHONPATH", format!("{REPOSITORY}/target/sdk/newest/python"))
    .env("E2B_API_URL", &url)
    .env("E2B_SANDBOX_URL", &url)
    .env("E2B_API_KEY", fs::read_to_string("e2b/api-key")?.trim())
    .env("WARM_KEY", warm.args(["key", "create"]).output().await?)
    .converse("e2b-calls.log")?;
    let (mut asks, answers) = script.stdin.take().zip(script.stdout.take()).ok_or("no pipes")?;
    let mut answers = BufReader::new(answers).lines();

    let mut times = ROWS.map(|_| Vec::new());
    for round in 0..rounds.warm_up + rounds.counted {
        if round % 10 == 0 {
            eprintln!("E2B: round {}", round + 1);
        }
        for index in order(round, ROWS.len()) {
            warm.args(["wait", "set/base"]).output().await?;
            residue::rest()?;
            let (call, title) = ROWS[index];
            let time = bounded(title, async {
                if call == "podman" {
                    return Ok(podman.exec(EXEC_TARGET).await?.returned);
                }
                asks.write_all(format!("{call}\n").as_bytes()).await?;
                match answers.next_line().await? {
                    Some(nanos) => Ok(Duration::from_nanos(nanos.parse()?)),
                    None => Err(fs::read_to_string("e2b-calls.log")?.into()),
                }
            });
            let time = time.await?;
            times[index].extend((round >= rounds.warm_up).then_some(time));
        }
    }
    Ok(E2b(times.map(Times::from_iter)))
}

impl Findings for E2b {
    fn goals(&self) -> Vec<Goal> {
        let [.., shell, _, podman] = &self.0;
        let what = "an E2B command on the wire, in a login shell";
        vec![Goal::of_times(what, shell, ("`podman exec`", podman), GOAL)]
    }

    fn details(&self, f: &mut Formatter<'_>) -> fmt::Result {
        table(f, "E2B", &["", "time", "÷ podman exec"])?;
        let [.., podman] = &self.0;
        ROWS.iter().zip(&self.0).try_for_each(|((_, title), times)| {
            writeln!(f, "| {title} | {} | {:.3} |", cell(times), times.median() / podman.median())
        })
    }
}
