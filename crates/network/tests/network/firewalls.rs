//! Living with the host's own firewall.

use cubelet_test_host::{eventually, sh};

use crate::{rig::*, traffic::*};

fn attach_server(cubelet: &Cubelet) -> Sandbox {
    let mut request = publishing(8080, None);
    request.allow = destinations(&[ON_HOST]);
    let sandbox = cubelet.attach(request);
    sandbox.serve_80();
    sandbox
}

#[track_caller]
fn assert_works(rig: &Rig, sandbox: &Sandbox) {
    sandbox.reaches(PUBLIC);
    sandbox.reaches(ON_HOST);
    sandbox.is_refused(PRIVATE);
    rig.world.reaches("198.51.100.1:8080");
    rig.world.call(&format!("{}:80", sandbox.ip()), SILENCE).unwrap_err();
    rig.host.reaches(&format!("{}:80", sandbox.ip()));
}

#[track_caller]
fn assert_recovers(rig: &Rig, sandbox: &Sandbox) {
    eventually("the way out", || sandbox.call(PUBLIC, SILENCE).is_ok());
    eventually("the way to the host", || sandbox.call(ON_HOST, SILENCE).is_ok());
    assert_works(rig, sandbox);
}

fn works_beside(iptables: &str) {
    with_uplink_unchecked(|rig| {
        let policies = |policy| {
            sh(&format!("for c in INPUT FORWARD OUTPUT; do {iptables} -w -P $c {policy}; done"))
        };
        policies("DROP");
        let before = sh(&format!("{iptables} -w -S"));
        leak_checked(|| {
            let cubelet = Cubelet::start(&rig.scratch);
            let sandbox = attach_server(&cubelet);
            assert_works(rig, &sandbox);
            let listed = sh(&format!("{iptables} -w -S"));
            let rule =
                "-A FORWARD -i cl000001-+ -m comment --comment cubelet-000001-from -j ACCEPT";
            assert!(listed.replace('"', "").contains(rule), "{listed}");

            sh(&format!("{iptables} -w -F"));
            eventually("the openings", || sh(&format!("{iptables} -w -S")) == listed);
            assert_works(rig, &sandbox);
            sh(&format!(
                "{iptables}-save > /run/saved; {iptables}-restore -w < /run/saved; rm /run/saved"
            ));
            assert_works(rig, &sandbox);
            cubelet.finish(&[&sandbox]);
            assert_eq!(sh(&format!("{iptables} -w -S")), before);
        });

        policies("ACCEPT");
        let cubelet = Cubelet::start(&rig.scratch);
        let sandbox = attach_server(&cubelet);
        sh(&format!("{iptables} -w -A FORWARD -j REJECT; {iptables} -w -P INPUT DROP"));
        assert_recovers(rig, &sandbox);
        cubelet.finish(&[&sandbox]);
        assert!(!sh(&format!("{iptables} -w -S")).contains("cubelet"));
    });
}

#[test]
fn it_works_when_iptables_nft_drops_by_default() {
    works_beside("iptables-nft");
}

#[test]
fn it_works_when_iptables_legacy_drops_by_default() {
    works_beside("iptables-legacy");
}

#[test]
fn it_works_when_a_native_table_that_drops_appears_later() {
    with_uplink(|rig| {
        let cubelet = Cubelet::start(&rig.scratch);
        let sandbox = attach_server(&cubelet);
        sh("nft 'table inet wall {
              chain a { type filter hook input priority 0; counter reject; }
              chain b { type filter hook forward priority -10; policy drop; }
            }'");
        assert_recovers(rig, &sandbox);
        cubelet.finish(&[&sandbox]);
        assert!(!sh("nft list table inet wall").contains("cubelet"));
        sh("nft delete table inet wall");
    });
}

#[test]
fn everything_comes_back_after_it_is_removed() {
    with_uplink(|rig| {
        let cubelet = Cubelet::start(&rig.scratch);
        let sandbox = attach_server(&cubelet);
        let state = || {
            sh("nft list table ip cubelet-000001 2>&1 | sort; nft list tables | sort
                ip rule; ip -4 route show table all; cat /proc/sys/net/ipv4/ip_forward")
        };
        let whole = state();
        for damage in [
            "nft flush ruleset",
            "nft flush chain ip cubelet-000001 to_world",
            "nft flush set ip cubelet-000001 sandboxes",
            "ip rule del priority 93; ip route del unreachable 10.212.0.0/20",
            "ip route flush proto 203",
            "echo 0 > /proc/sys/net/ipv4/ip_forward",
        ] {
            sh(damage);
            eventually(damage, || state() == whole);
            assert_recovers(rig, &sandbox);
        }
        cubelet.finish(&[&sandbox]);
    });
}

#[test]
fn nothing_gets_through_while_the_table_is_being_put_back() {
    with_uplink(|rig| {
        let cubelet = Cubelet::start(&rig.scratch);
        let sandbox = cubelet.attach(rules(&[], &["203.0.113.6"]));
        let listeners = [
            rig.host.udp("198.51.100.1:9"),
            rig.world.udp("192.168.77.5:9"),
            rig.world.udp("203.0.113.6:9"),
        ];
        let damage = "for _ in $(seq 30); do nft flush ruleset; nft add table cubelet-000001; done";
        std::thread::scope(|scope| {
            let flusher = scope.spawn(|| sh(damage));
            let sender = sandbox.udp("0.0.0.0:0");
            while !flusher.is_finished() {
                for listener in &listeners {
                    sender.send_to(b"x", listener.local_addr().unwrap()).unwrap();
                }
            }
        });
        assert_eq!(listeners.each_ref().map(hears), [false; 3]);
        eventually("the way out", || sandbox.call(PUBLIC, SILENCE).is_ok());
        cubelet.finish(&[&sandbox]);
    });
}

#[test]
fn a_flush_while_the_daemon_is_down_stops_all_forwarding_for_sandboxes() {
    with_uplink(|rig| {
        let cubelet = Cubelet::start(&rig.scratch);
        let (sandbox, neighbour) = (attach_server(&cubelet), cubelet.plain());
        let (outside, inside) =
            (rig.world.udp("192.168.77.5:9"), neighbour.udp(&format!("{}:9", neighbour.ip())));
        drop(cubelet);
        sh("nft flush ruleset");
        assert!(!sandbox.delivers("0.0.0.0:0", &outside));
        assert!(!sandbox.delivers("0.0.0.0:0", &inside));
        assert!(!rig.world.delivers("198.51.100.2:0", &inside));
        assert!(rig.host.delivers("0.0.0.0:0", &inside));

        let cubelet = Cubelet::restart(&rig.scratch, &[sandbox.record(), neighbour.record()]);
        assert_works(rig, &sandbox);
        cubelet.finish(&[&sandbox, &neighbour]);
    });
}

#[test]
fn nft_can_read_back_the_rules_that_it_lists() {
    with_uplink(|rig| {
        let cubelet = Cubelet::start(&rig.scratch);
        let sandbox = attach_server(&cubelet);
        let saved = rig.scratch.join("saved.nft");
        std::fs::write(&saved, sh("nft list ruleset") + "\n").unwrap();
        Place::new().sh(&format!("nft -f {}", saved.display()));
        cubelet.finish(&[&sandbox]);
    });
}
