//! Prints how much longer planning takes for 100,000 items than for 10,000.

// The crate has no clock; its benchmark needs one.
#![allow(clippy::disallowed_methods)]

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::hint::black_box;
use std::time::{Duration, Instant};

use cubelet_gc_policy::{
    Consumer, Container, ContainerPolicy, Filesystem, Image, ImagePolicy, Layer, OrphanPolicy,
    PressurePolicy, Readings, Records, Resource, Space,
};

const ROUNDS: usize = 21;
const NOW: Duration = Duration::from_secs(7200);

/// The same in every run, and in no order.
fn scattered(index: u64, below: u64) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((index, below)) % below
}

fn time_of(index: u64) -> Duration {
    Duration::from_millis(scattered(index, 7_200_000))
}

fn full_disk(count: u64) -> Filesystem {
    Filesystem::new(Space::new(count * 3000, count * 10), Space::new(0, count))
}

fn containers(count: u64) -> impl Fn() -> usize {
    let run = |id| Container::dead(id, scattered(id, count / 4), time_of(id));
    let runs: Vec<_> = (0..count).map(run).collect();
    let policy = ContainerPolicy::default().with_limits(Some(2), Some(count as usize / 10));
    move || policy.plan(&runs, NOW).len()
}

fn images(count: u64) -> impl Fn() -> usize {
    let image = |id| {
        let layers = [scattered(id, 20), 20 + scattered(id, count / 10), count + id];
        Image::new(id, layers.map(|id| Layer::new(id, Space::new(1000, 3))), time_of(id))
    };
    let images: Vec<_> = (0..count).map(image).collect();
    move || ImagePolicy::default().plan(&images, full_disk(count), NOW).removals.len()
}

fn orphans(count: u64) -> impl Fn() -> usize {
    let found: Vec<_> = (0..count).map(|id| Resource::owned_by(id, scattered(id, count))).collect();
    let records = Records::Complete((0..count).step_by(2).collect());
    move || OrphanPolicy::default().plan(&found, &records, NOW).map_or(0, |it| it.removals.len())
}

fn evictions(count: u64) -> impl Fn() -> usize {
    let consumer = |id| Consumer::new(id, 0, Space::ZERO, Space::new(scattered(id, 2000), 1));
    let consumers: Vec<_> = (0..count).map(consumer).collect();
    let readings = Readings::new(1 << 30, 1 << 30, full_disk(count));
    move || PressurePolicy::default().plan(&consumers, &readings).evictions.len()
}

/// The small inventory is planned for in ten copies, so that it is no warmer in the caches than the
/// large one, and both samples are as likely to be interrupted.
fn compare<Plan: Fn() -> usize>(name: &str, prepare: impl Fn(u64) -> Plan) {
    let [small, large] = [(10_000, 10), (100_000, 1)].map(|(count, copies)| {
        let plans: Vec<_> = (0..copies).map(|_| prepare(count)).collect();
        let times = (0..ROUNDS).map(|_| {
            let began = Instant::now();
            plans.iter().for_each(|plan| assert!(black_box(plan()) > 0, "the plan is empty"));
            began.elapsed() / copies
        });
        times.min().unwrap_or_default().as_secs_f64() * 1000.0
    });
    println!("{name:<12}{small:>10.2} ms{large:>10.2} ms{:>8.1}", large / small);
}

fn main() {
    println!("{:<12}{:>13}{:>13}{:>8}", format!("best of {ROUNDS}"), "10,000", "100,000", "ratio");
    compare("containers", containers);
    compare("images", images);
    compare("orphans", orphans);
    compare("evictions", evictions);
}
