//! The leak check catches each kind of leak, and nothing else.

use std::process::Command;
use std::time::Duration;

use cubelet_test_host::{Inventory, eventually, isolated, sh};

use crate::{assert_contains, is_pure_v2, panic_message};

#[track_caller]
fn assert_caught(leak: &str, named: &str, undo: &str) {
    let before = Inventory::take().waiting_at_most(Duration::ZERO);
    sh(leak);
    assert_contains(&panic_message(|| before.assert_nothing_leaked()), named);
    sh(undo);
    assert_eq!(before.leaks(), [""; 0]);
}

#[test]
fn a_process_is_a_leak_but_a_zombie_or_a_thread_is_not() {
    isolated(|_| {
        let before = Inventory::take();
        std::thread::spawn(std::thread::park);
        let mut child = Command::new("sleep").arg("1234").spawn().unwrap();
        eventually("the process is named", || before.leaks().concat().ends_with(" sleep 1234"));
        child.kill().unwrap();
        before.assert_nothing_leaked();
        child.wait().unwrap();
    });
}

#[test]
fn a_spare_monitor_is_a_leak_unless_a_launcher_has_it() {
    isolated(|scratch| {
        let start = |name| {
            let _ = std::os::unix::fs::symlink("/bin/sleep", scratch.join(name));
            Command::new(scratch.join(name)).arg("1234").spawn().unwrap()
        };
        let end = |mut child: std::process::Child| child.kill().and(child.wait()).unwrap();
        let launcher = start("cubelet-launch");
        let before = Inventory::take();
        let [first, second] = ["cubelet-spare"; 2].map(start);
        eventually("one leak", || before.leaks().len() == 1);
        end(second);
        before.assert_nothing_leaked();
        end(launcher);
        assert_contains(&before.leaks().concat(), "cubelet-spare 1234");
        end(first);
    });
}

#[test]
fn a_mount_is_a_leak_even_on_top_of_its_equal() {
    isolated(|_| {
        assert_caught("mount -t tmpfs x /mnt", "mount: /mnt (tmpfs)", "umount /mnt");
        sh("mount -t tmpfs x /mnt");
        assert_caught("mount -t tmpfs x /mnt", "mount: /mnt (tmpfs)", "umount /mnt");
    });
}

#[test]
fn a_cgroup_is_a_leak() {
    isolated(|_| {
        let top = if is_pure_v2() { "/sys/fs/cgroup" } else { "/sys/fs/cgroup/memory" };
        sh(&format!("mkdir {top}/a"));
        let dir = format!("{top}/a/b");
        assert_caught(&format!("mkdir {dir}"), &format!("cgroup: {dir}"), &format!("rmdir {dir}"));
    });
}

#[test]
fn links_addresses_routes_and_routing_rules_are_leaks() {
    isolated(|_| {
        assert_caught("ip link add near type veth peer name far", "link: far", "ip link del near");
        for (change, named) in [
            ("address {} 192.0.2.1/32 dev lo", "address: 192.0.2.1/32 on lo"),
            ("route {} 192.0.2.0/24 dev lo table 7", "route: 192.0.2.0/24 dev lo table 7"),
            ("route {} 2001:db8::/64 dev lo", "route: 2001:db8::/64"),
            ("rule {} fwmark 5 table 7", "fwmark 0x5 lookup 7"),
            ("-6 rule {} fwmark 5 table 7", "routing rule: -6"),
        ] {
            let ip = |verb| format!("ip {}", change.replace("{}", verb));
            assert_caught(&ip("add"), named, &ip("del"));
        }
    });
}

#[test]
fn what_the_kernel_adds_to_a_link_is_no_leak() {
    isolated(|_| {
        sh("ip link add near type veth peer name far");
        let before = Inventory::take();
        sh("ip link set near up; ip link set far up");
        eventually("it has an address", || sh("ip -6 route show table local").contains("fe80:"));
        assert_eq!(before.leaks(), [""; 0]);
    });
}

#[test]
fn nftables_tables_rules_and_elements_are_leaks() {
    isolated(|_| {
        assert_caught("nft add table ip t", "nftables: table ip t", "nft delete table ip t");
        let ports: Vec<_> = (1..40).map(|port| port.to_string()).collect();
        sh(&format!(
            "nft 'add table ip t; add chain ip t c; add set ip t s {{ type inet_service; }}'
             nft 'add element ip t s {{ {} }}'",
            ports.join(", ")
        ));
        assert_caught(
            "nft add rule ip t c drop",
            "table ip t, chain c: drop",
            "nft flush chain ip t c",
        );
        let element = |verb| format!("nft '{verb} element ip t s {{ 99 }}'");
        assert_caught(&element("add"), "table ip t, set s: 99", &element("delete"));

        let before = Inventory::take();
        sh("nft 'delete element ip t s { 3 }'");
        assert_eq!(before.leaks(), [""; 0]);
    });
}

#[test]
fn legacy_iptables_rules_chains_and_policies_are_leaks() {
    isolated(|_| {
        for (leak, named, undo) in [
            ("-A FORWARD -j DROP", "iptables: filter: -A FORWARD -j DROP", "-F"),
            ("-t nat -N OURS", "iptables: nat: chain OURS", "-t nat -X"),
            ("-P FORWARD DROP", "chain FORWARD DROP", "-P FORWARD ACCEPT"),
        ] {
            let [leak, undo] = [leak, undo].map(|args| format!("iptables-legacy {args}"));
            assert_caught(&leak, named, &undo);
        }
    });
}

#[test]
fn files_in_run_are_leaks_but_for_cubelets_directories_and_locks() {
    isolated(|_| {
        assert_caught("mkdir /run/other", "directory: /run/other", "rmdir /run/other");
        assert_caught("touch /run/other.lock", "file: /run/other.lock", "rm /run/other.lock");
        assert_caught(
            "mkdir -p /run/cubelet/a; cd /run/cubelet; touch subnets.lock a/lock a/socket",
            "file: /run/cubelet/a/socket",
            "rm /run/cubelet/a/socket",
        );
    });
}

#[test]
fn new_files_in_a_watched_directory_are_leaks() {
    isolated(|scratch| {
        sh("cd $CUBELET_TEST_SCRATCH; mkdir watched; touch watched/old");
        let before = Inventory::take().watching(scratch.join("watched"));
        sh("cd $CUBELET_TEST_SCRATCH; touch elsewhere; ln -s /usr watched/new");
        assert_eq!(before.leaks(), [format!("file: {}/watched/new", scratch.display())]);
    });
}

#[test]
fn deferred_clean_up_is_waited_for() {
    isolated(|_| {
        let before = Inventory::take();
        sh("touch /run/late; (sleep 0.5; rm /run/late) &");
        before.assert_nothing_leaked();
    });
}
