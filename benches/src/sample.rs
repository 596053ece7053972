//! One checked measurement, and statistics over many.

use std::time::{Duration, Instant};

use crate::Result;

/// What every sample runs.
pub(crate) const ECHO: [&str; 2] = ["echo", "hello"];
const ECHOED: &[u8] = b"hello\n";

/// The times of one request.
#[derive(Debug, Default)]
pub(crate) struct Sample {
    pub(crate) first_output: Duration,
    pub(crate) returned: Duration,
    /// From the return until nothing is left.
    pub(crate) deferred: Duration,
    /// The steps that Cubelet reports.
    pub(crate) steps: Vec<(String, Duration)>,
}

/// Times a request, and keeps its output.
pub(crate) struct Stopwatch {
    began: Instant,
    first_output: Option<Duration>,
    output: Vec<u8>,
}

impl Stopwatch {
    pub(crate) fn start() -> Self {
        Self { began: Instant::now(), first_output: None, output: Vec::new() }
    }

    pub(crate) fn saw(&mut self, output: &[u8]) {
        self.first_output.get_or_insert(self.began.elapsed());
        self.output.extend(output);
    }

    /// Fails unless the request did what [`ECHO`] does.
    pub(crate) fn stop(self, exit_code: Option<i32>) -> Result<Sample> {
        let returned = self.began.elapsed();
        match self.first_output {
            Some(first_output) if exit_code == Some(0) && self.output == ECHOED => {
                Ok(Sample { first_output, returned, ..Sample::default() })
            }
            _ => {
                let output = String::from_utf8_lossy(&self.output);
                let code = exit_code.map_or("none".into(), |code| code.to_string());
                Err(format!("echo went wrong: exit code {code}, output {output:?}").into())
            }
        }
    }
}

/// Some times, in milliseconds. There must be at least one.
#[derive(Clone)]
pub(crate) struct Times(Vec<f64>);

impl FromIterator<Duration> for Times {
    fn from_iter<I: IntoIterator<Item = Duration>>(times: I) -> Self {
        let mut sorted: Vec<_> = times.into_iter().map(|time| time.as_secs_f64() * 1e3).collect();
        sorted.sort_by(f64::total_cmp);
        Self(sorted)
    }
}

impl Times {
    pub(crate) fn median(&self) -> f64 {
        (self.0[(self.0.len() - 1) / 2] + self.0[self.0.len() / 2]) / 2.0
    }

    /// The 99th percentile by nearest rank, which is the maximum of fewer than 100.
    pub(crate) fn tail(&self) -> f64 {
        self.0[(self.0.len() * 99).div_ceil(100) - 1]
    }

    pub(crate) fn name_of_tail(count: usize) -> &'static str {
        if count < 100 { "max" } else { "p99" }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds_up_to(count: u64) -> Times {
        (1..=count).rev().map(Duration::from_secs).collect()
    }

    #[test]
    fn the_median_is_the_middle_or_between_the_two_middles() {
        assert_eq!([1, 3, 4].map(|count| seconds_up_to(count).median()), [1e3, 2e3, 2.5e3]);
    }

    #[test]
    fn the_tail_is_called_max_exactly_when_it_is_the_maximum() {
        for count in 1..300 {
            let is_maximum = seconds_up_to(count).tail() == count as f64 * 1e3;
            assert_eq!(Times::name_of_tail(count as usize) == "max", is_maximum, "{count}");
        }
        assert_eq!(seconds_up_to(200).tail(), 198e3);
    }

    #[test]
    fn only_the_right_output_and_exit_code_make_a_sample() {
        let accepts = |parts: &[&str], code| {
            let mut stopwatch = Stopwatch::start();
            parts.iter().for_each(|part| stopwatch.saw(part.as_bytes()));
            stopwatch.stop(code).is_ok()
        };
        assert!(accepts(&["hel", "lo\n"], Some(0)));
        assert!(!accepts(&["hello\n"], Some(1)));
        assert!(!accepts(&["hello\n"], None));
        assert!(!accepts(&["hello\n", "more"], Some(0)));
        assert!(!accepts(&[], Some(0)));
    }
}
