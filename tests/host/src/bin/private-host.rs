//! Runs any command on a throw-away host: for benchmarks, and for work by hand.

use std::process::exit;
use std::time::Duration;

use cubelet_test_host::Host;

const USAGE: &str = "\
Runs a command as root on a throw-away host, and removes all that it leaves.

Usage: private-host [OPTIONS] [--] COMMAND [ARG...]

  --hide-unified     with hybrid cgroups, show only v1 (crun needs that)
  --timeout SECONDS  end the host after this long, with exit code 124

$CUBELET_TEST_SCRATCH names an empty directory on a real disk.";

fn main() {
    let mut args = std::env::args_os().skip(1);
    let (mut hide_unified, mut limit) = (false, None);
    let program = loop {
        let Some(arg) = args.next() else { refuse("name a command") };
        match arg.to_str() {
            Some("-h" | "--help") => return println!("{USAGE}"),
            Some("--hide-unified") => hide_unified = true,
            Some("--timeout") => {
                let seconds = args.next().and_then(|text| text.to_str()?.parse().ok());
                let valid = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
                limit = Some(valid.unwrap_or_else(|| refuse("--timeout takes seconds")));
            }
            Some("--") => break args.next().unwrap_or_else(|| refuse("name a command")),
            Some(flag) if flag.starts_with('-') => refuse(&format!("unknown option {flag:?}")),
            _ => break arg,
        }
    };
    let mut host = Host::new(program).args(args);
    if hide_unified {
        host = host.hide_unified();
    }
    if let Some(limit) = limit {
        host = host.time_limit(limit);
    }
    eprintln!("private-host: {}", host.exec());
    exit(Host::FAILED);
}

fn refuse(problem: &str) -> ! {
    eprintln!("private-host: {problem}; see --help");
    exit(2);
}
