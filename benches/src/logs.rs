//! How fast a container's output gets into its log.

use std::time::Instant;

use crate::{
    Result,
    goal::{Bound, Goal},
    report::Findings,
    residue,
    runtime::Runtime,
    sample::Times,
};

const MEGABYTES: u32 = 200;
const LINE_BYTES: usize = 100;
/// The most samples, since each takes seconds.
const MOST_ROUNDS: usize = 5;
const LAST_LINE: &str = "the end";

/// Megabytes a second: Cubelet's, and podman's.
pub(crate) struct Throughput([f64; 2]);

impl Findings for Throughput {
    fn goals(&self) -> Vec<Goal> {
        let (what, peer) = (format!("logging lines of {LINE_BYTES} bytes"), ("podman", self.0[1]));
        vec![Goal::of_amounts(&what, self.0[0], peer, " MB/s", Bound::AtLeast(1.0))]
    }
}

/// The time of a container that logs nothing is taken off, so that a slow start costs nothing.
pub(crate) async fn measure(runtimes: [&Runtime; 2], rounds: usize) -> Result<Throughput> {
    let mut times = runtimes.map(|_| [Vec::new(), Vec::new()]);
    for _ in 0..rounds.min(MOST_ROUNDS) {
        for (runtime, times) in runtimes.iter().zip(&mut times) {
            eprintln!("logs: {}", runtime.name);
            for (megabytes, times) in [0, MEGABYTES].into_iter().zip(times) {
                // Copying a cached file is much faster than any log, so the writer is not measured.
                let script = format!(
                    "busybox yes {line} | busybox head -c 1000000 >/tmp/megabyte
                     busybox cat /dev/null {files}; echo {LAST_LINE}",
                    line = "x".repeat(LINE_BYTES - 1),
                    files = "/tmp/megabyte ".repeat(megabytes as usize),
                );
                let began = Instant::now();
                runtime.run_detached("logger", &script).await?;
                times.push(began.elapsed());
                if runtime.last_logged("logger").await? != LAST_LINE {
                    return Err(format!("{} did not log the last line", runtime.name).into());
                }
                runtime.remove("logger").await?;
                residue::long_rest()?;
            }
        }
    }
    Ok(Throughput(times.map(|times| {
        let [silent, loud] = times.map(|times| Times::from_iter(times).median());
        f64::from(MEGABYTES) * 1e3 / (loud - silent)
    })))
}
