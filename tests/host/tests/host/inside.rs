//! What a test finds on its host.

use std::fs;
use std::path::Path;

use cubelet_test_host::{eventually, isolated, sh};

use crate::{PRIVATE_HOST, assert_contains, is_pure_v2};

#[test]
fn a_test_is_root_and_alone() {
    isolated(|scratch| {
        assert_eq!(fs::read_dir("/run").unwrap().count(), 0);
        assert_eq!(fs::read_dir(scratch).unwrap().count(), 0);
        assert_eq!(sh("id -u"), "0");
        assert_eq!(std::os::unix::process::parent_id(), 1);
        assert_eq!(sh("ip -o link show up | cut -d: -f2"), " lo");
        assert!(!["tmpfs", "overlayfs"].contains(&&*sh("stat -fc %T $CUBELET_TEST_SCRATCH")));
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

#[test]
fn limits_can_be_set_on_new_cgroups() {
    isolated(|_| {
        let own = sh("cut -d: -f3 /proc/self/cgroup | sort -u");
        if is_pure_v2() {
            assert_eq!(own, "/cubelet-leaf");
            sh("cd /sys/fs/cgroup; mkdir child; cd child
                echo 64M >memory.max; echo 50000 >cpu.max; echo 9 >pids.max");
        } else {
            assert_eq!(own, "/");
            sh("cd /sys/fs/cgroup; mkdir memory/child cpu/child pids/child
                echo 64M >memory/child/memory.limit_in_bytes
                echo 50000 >cpu/child/cpu.cfs_quota_us; echo 9 >pids/child/pids.max");
        }
    });
}

#[test]
fn the_machines_cgroup_mounts_are_not_even_listed() {
    isolated(|_| {
        assert_eq!(sh("awk '/ - cgroup2? / { print $4 }' /proc/self/mountinfo | sort -u"), "/");
    });
}

/// The outer host plays the real machine.
#[test]
fn the_machines_settings_and_state_are_hidden_and_safe() {
    isolated(|_| {
        sh("mkdir /etc/cubelet; echo real | tee /etc/cubelet/config.yaml /var/lib/cubelet/store
            echo real | tee /etc/hosts /run/resolv.conf; ln -sf /run/resolv.conf /etc/resolv.conf");
        let mounts = sh("cat /proc/self/mountinfo");

        let seen = sh(&format!(
            "'{PRIVATE_HOST}' sh -ec '
                test ! -e /etc/cubelet; test ! -e /var/lib/cubelet/store
                cat /etc/resolv.conf /etc/hosts
                mkdir /etc/cubelet; mount -t tmpfs tmpfs /mnt
                echo test | tee /etc/cubelet/config.yaml /var/lib/cubelet/store /etc/hosts /etc/resolv.conf'"
        ));

        assert_contains(&seen, "nameserver 127.0.0.1\n127.0.0.1 localhost\n");
        let files = "/etc/cubelet/config.yaml /var/lib/cubelet/store /etc/hosts /etc/resolv.conf";
        assert_eq!(sh(&format!("cat {files}")), ["real"; 4].join("\n"));
        assert_eq!(sh("cat /proc/self/mountinfo"), mounts);
    });
}
