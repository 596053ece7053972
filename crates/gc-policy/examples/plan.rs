//! Reads the kubelet's settings, and prints what a node that is short of inodes should remove.

use std::time::Duration;

use cubelet_gc_policy::{Container, ContainerPolicy, Filesystem, Image, ImagePolicy, Layer, Space};

const CONFIG: &str = r#"{
    "kind": "KubeletConfiguration",
    "maximumDeadContainersPerContainer": 2,
    "imageMaximumGCAge": "12h"
}"#;

fn main() -> Result<(), serde_json::Error> {
    let now = Duration::from_secs(1_000_000);
    let ago = |minutes: u64| now - Duration::from_secs(minutes * 60);

    let containers = [
        Container::dead("backup-0", "backup", ago(90)),
        Container::dead("web-0", "web", ago(9)).in_live_sandbox(true),
        Container::dead("web-1", "web", ago(6)).in_live_sandbox(true),
        Container::dead("web-2", "web", ago(3)).in_live_sandbox(true),
        Container::in_use("web-3", "web"),
    ];
    for removal in serde_json::from_str::<ContainerPolicy>(CONFIG)?.plan(&containers, now) {
        println!("container {}: {}", removal.id, removal.reason);
    }

    let layer = |id, megabytes: u64, inodes| Layer::new(id, Space::new(megabytes << 20, inodes));
    let base = layer("debian", 80, 6_000);
    let images = [
        Image::new("backup:1", [base.clone(), layer("tools", 20, 500)], ago(2_000)),
        Image::new("web:1", [base.clone(), layer("modules-1", 150, 40_000)], ago(300)),
        Image::new("web:2", [base, layer("modules-2", 150, 40_000)], ago(10)).in_use(true),
    ];
    let disk = Filesystem::new(Space::new(10 << 30, 100_000), Space::new(9 << 30, 5_000));
    for removal in serde_json::from_str::<ImagePolicy>(CONFIG)?.plan(&images, disk, now).removals {
        let Space { bytes, inodes, .. } = removal.frees;
        println!("image {}: {}; frees {bytes} bytes, {inodes} inodes", removal.id, removal.reason);
    }
    Ok(())
}
