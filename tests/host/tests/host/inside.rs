//! What a test finds on its host.

use std::fs;
use std::path::Path;

use cubelet_test_host::{Inventory, eventually, isolated, sh};

#[test]
fn a_test_is_root_and_alone() {
    isolated(|scratch| {
        assert_eq!(fs::read_dir("/run").unwrap().count(), 0);
        assert_eq!(fs::read_dir(scratch).unwrap().count(), 0);
        assert_eq!(sh("id -u"), "0");
        assert_eq!(std::os::unix::process::parent_id(), 1);
        assert_eq!(sh("ip -o link show up | cut -d: -f2"), " lo");
        assert!(!["tmpfs", "overlayfs"].contains(&&*sh("stat -fc %T $CUBELET_TEST_SCRATCH")));
        Inventory::take().assert_nothing_leaked();
    });
}

#[test]
fn orphans_are_reaped() {
    isolated(|_| {
        let orphan = sh("sleep 1000 & echo $!");
        sh(&format!("kill {orphan}"));
        eventually("the orphan is reaped", || !Path::new("/proc").join(&orphan).exists());
    });
}
