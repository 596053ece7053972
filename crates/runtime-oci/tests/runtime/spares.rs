//! The monitor that is forked ahead of its sandbox.

use std::{fs, os::unix::fs::symlink};

use cubelet_sandbox_core::adapter::{Mount, MountSource};
use cubelet_test_host::{eventually, sh};

use crate::rig::*;

/// Waits until it has its network, and returns its PID and that namespace's name.
fn spare() -> (i32, String) {
    let network = |of: &str| fs::read_link(format!("/proc/{of}/ns/net")).ok();
    let mut found = None;
    eventually("a spare monitor", || {
        let pids = pids_of("cubelet-spare");
        found = pids.first().and_then(|pid| Some((*pid, network(&pid.to_string())?)));
        pids.len() == 1
            && found.as_ref().is_some_and(|(_, own)| Some(own) != network("self").as_ref())
    });
    found.map(|(pid, own)| (pid, own.display().to_string())).unwrap()
}

#[test]
fn the_next_sandbox_gets_the_spare_with_its_own_ids_and_the_hosts_later_mounts() {
    with_rig(async |rig| {
        let first = rig.idle().await;
        let (pid, network) = spare();
        assert_eq!(fs::read_dir("/run/cubelet/user-ids").unwrap().count(), 1);
        sh("mount --make-rprivate / && mount -t tmpfs late /mnt && echo late > /mnt/file");

        let mut config = rig.script("readlink /proc/self/ns/net; cat /data/file").await;
        config.mounts.push(Mount::new(MountSource::Host("/mnt".into()), "/data", true));
        assert_eq!(rig.run(&config).await.success(), format!("{network}\nlate\n"));
        assert!(pids_of("cubelet-monitor").contains(&pid));
        let ids = rig.container(config.attempt.sandbox, "ids", 0, "cat /proc/self/uid_map");
        let ids = rig.run(&ids).await.success();
        assert_ne!(ids, rig.sh(&first, "cat /proc/self/uid_map").await);
        let claim = format!("/run/cubelet/user-ids/{}", ids.split_whitespace().nth(1).unwrap());
        assert!(fs::read_link(claim).unwrap().ends_with(config.attempt.sandbox.to_string()));
        assert_ne!(spare().1, network);
        sh("umount /mnt");
    });
}

#[test]
fn a_spare_whose_ids_another_cubelet_has_claimed_is_not_used() {
    with_rig(async |rig| {
        let mut two_blocks = settings();
        two_blocks.user_id_count = 2 * 65_536;
        let blocks = [0, 65_536].map(|offset| (two_blocks.first_user_id + offset).to_string());
        rig.restart(two_blocks).await;
        let first = rig.idle().await;
        let own = rig.sh(&first, "cat /proc/self/uid_map").await;
        let (pid, _) = spare();
        let spares = blocks.iter().find(|block| !own.contains(*block)).unwrap();
        let claim = format!("/run/cubelet/user-ids/{spares}");
        symlink("/elsewhere", &claim).unwrap();

        rig.destroy(first.sandbox).await;
        assert_eq!(rig.sh(&rig.idle().await, "cat /proc/self/uid_map").await, own);
        eventually("the spare's end", || !fs::exists(format!("/proc/{pid}")).unwrap());
        fs::remove_file(claim).unwrap();
    });
}

#[test]
fn a_spare_that_died_is_done_without_and_one_whose_daemon_died_ends() {
    with_rig(async |rig| {
        rig.idle().await;
        spare();
        signal_only("cubelet-spare", "KILL");
        assert_eq!(rig.run(&rig.script("echo hello").await).await.success(), "hello\n");
        spare();
        rig.restart(settings()).await;
        eventually("the spare's end", || pids_of("cubelet-spare").is_empty());
    });
}
