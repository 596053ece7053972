//! Plans and settings.

mod containers;
mod images;
mod logs;
mod orphans;
mod pressure;
mod settings;

use std::time::Duration;

use proptest::test_runner::{Config, RngSeed};

const NOW: Duration = at(100);

const fn at(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn config() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
