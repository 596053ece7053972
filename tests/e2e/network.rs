//! A sandbox's network, against a test host in a namespace of its own.

use std::{
    io::Read,
    net::{Ipv4Addr, TcpStream, UdpSocket},
    path::Path,
    process::Command,
    time::Duration,
};

use crate::support::{Background, Node, Run, eventually, on_host, on_node, require, sh};

/// The test host has an address for documentation, which counts as public, and a private one.
pub(crate) const PUBLIC: &str = "198.51.100.2";
const PRIVATE: &str = "10.77.0.2";

/// Makes the test host, and starts a resolver on 127.0.0.53 that knows `site.test`.
pub(crate) fn outside_host(node: &mut Node) -> Background {
    sh(&format!(
        "ip netns add outside && ip link add uplink type veth peer name eth0 netns outside &&
         ip addr add 198.51.100.1/24 dev uplink && ip link set uplink mtu 1400 up &&
         ip -n outside addr add {PUBLIC}/24 dev eth0 && ip -n outside addr add {PRIVATE}/32 dev eth0 &&
         ip -n outside link set eth0 up && ip -n outside link set lo up &&
         ip route add default via {PUBLIC} &&
         echo nameserver 127.0.0.53 >/etc/resolv.conf && iptables -P FORWARD DROP"
    ));
    node.reset_leak_baseline();
    let dns = format!(
        "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --bind-interfaces \
         --listen-address=127.0.0.53 --address=/site.test/other.test/unnamed.test/{PUBLIC} \
         --address=/private.test/{PRIVATE} --address=/host.test/198.51.100.1 \
         --address=/localhost/127.0.0.1"
    );
    Command::new(require("dnsmasq", "dnsmasq-base")).args(dns.split_whitespace()).background()
}

pub(crate) fn until_served(url: &str) {
    eventually("the test host serves", || {
        Command::new("curl").args(["-ksf", "--noproxy", "*", url]).finish().code == Some(0)
    });
}

/// Makes the test host, with a web server.
pub(crate) fn outside_world(node: &mut Node) -> [Background; 2] {
    let resolver = outside_host(node);
    node.write("site/index.html", "welcome");
    let mut web = Command::new("ip");
    web.args("netns exec outside busybox httpd -f -p 80 -h".split(' ')).arg(node.path("site"));
    let servers = [web.background(), resolver];
    until_served("site.test");
    servers
}

fn reaches(node: &Node, words: &str, host: &str) -> bool {
    let fetched = node.attempt(&format!("{words} curl -sS --max-time 60 {host}"));
    // 6 is a name that does not resolve, 7 a connection that is refused, and 52 one that is closed.
    assert!(
        fetched.stdout() == "welcome" || matches!(fetched.code, Some(6 | 7 | 52)),
        "{fetched:?}"
    );
    fetched.code == Some(0)
}

#[test]
fn egress_follows_the_rules_with_forwarding_dropped_and_a_resolver_on_loopback() {
    on_host(|node| {
        let _servers = outside_world(node);
        node.start();
        let only_one_name = "--deny 0.0.0.0/0 --allow site.test";
        for (flags, host, expected) in [
            ("", "site.test", true),
            ("", PRIVATE, false),
            ("--allow 10.77.0.0/24", PRIVATE, true),
            ("--deny 198.51.100.0/24", PUBLIC, false),
            ("--deny 198.51.100.0/24 --allow 198.51.100.2:80", PUBLIC, true),
            (only_one_name, "site.test", true),
            (only_one_name, "other.test", false),
            (only_one_name, PUBLIC, false),
            ("--network none", PUBLIC, false),
        ] {
            assert_eq!(
                reaches(node, &format!("run --rm {flags} host"), host),
                expected,
                "{flags} to {host}"
            );
        }
        assert_eq!(node.ok("run --rm host cat /sys/class/net/eth0/mtu"), "1400");
        assert_eq!(node.ok("run --rm --network none host ls /sys/class/net"), "lo");
    });
}

#[test]
fn the_network_comes_back_after_a_firewall_flush_and_goes_on_without_the_daemon() {
    on_host(|node| {
        let _servers = outside_world(node);
        node.start();
        node.ok("run -d --name box host sleep 1000");
        sh("nft flush ruleset && iptables -P FORWARD DROP");
        eventually("egress is back", || {
            node.attempt("exec box -- curl -s --max-time 2 site.test").stdout() == "welcome"
        });
        assert!(!reaches(node, "exec box --", PRIVATE));

        node.write("gate/other", "");
        node.sh(
            "run -d -v ./gate:/gate host",
            &format!("until [ -e /gate/open ]; do sleep 0.05; done; curl -so /gate/page {PUBLIC}"),
        );
        node.crash();
        node.write("gate/open", "");
        eventually("the page is fetched", || node.read("gate/page") == "welcome");
        node.start();
    });
}

#[test]
fn ports_are_published_on_loopback_and_sandboxes_cannot_reach_each_other() {
    on_node(|node| {
        let server = "import socket, threading
def echo():
    while True:
        data, peer = udp.recvfrom(99)
        udp.sendto(data.upper(), peer)
udp = socket.socket(type=socket.SOCK_DGRAM); udp.bind(('', 53)); threading.Thread(target=echo).start()
tcp = socket.create_server(('', 80)); print('up', flush=True)
while True:
    tcp.accept()[0].sendall(b'hello')";
        node.command("run -d --name server -p 8080:80 -p 5353:53/udp host python3 -c")
            .arg(server)
            .finish()
            .ok();
        node.until_logged("server", "up");
        let ip = node.inspect("server")["status"]["podIP"].as_str().unwrap().to_owned();
        for address in ["127.0.0.1:8080".to_owned(), format!("{ip}:80")] {
            let mut greeting = String::new();
            TcpStream::connect(address).unwrap().read_to_string(&mut greeting).unwrap();
            assert_eq!(greeting, "hello");
        }
        let (udp, mut answer) = (UdpSocket::bind("127.0.0.1:0").unwrap(), [0; 4]);
        udp.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        udp.send_to(b"ping", "127.0.0.1:5353").unwrap();
        udp.recv(&mut answer).unwrap();
        assert_eq!(&answer, b"PING");
        assert!(!reaches(node, "run --rm host", &ip));
    });
}

#[test]
fn a_company_network_gets_its_allow_rules_proxy_and_ca() {
    on_host(|node| {
        let _servers = outside_world(node);
        let (key, certificate) = (node.path("key.pem"), node.path("ca.pem"));
        sh(&format!(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=intranet \
             -addext subjectAltName=IP:{PRIVATE} -keyout {key} -out {certificate} 2>&1"
        ));
        let in_outside = |words: String| {
            Command::new("ip")
                .args(["netns", "exec", "outside"])
                .args(words.split(' '))
                .current_dir(node.path("site"))
                .background()
        };
        sh("ip -n outside link set lo up");
        let proxy = node.write("proxy.conf", "Port 3128\nLogLevel Critical\n");
        require("tinyproxy", "tinyproxy-bin");
        let _intranet = [
            in_outside(format!(
                "openssl s_server -quiet -WWW -accept 443 -key {key} -cert {certificate}"
            )),
            in_outside(format!("tinyproxy -d -c {proxy}")),
        ];
        eventually("the intranet serves", || {
            [443, 3128].iter().all(|port| TcpStream::connect((PRIVATE, *port)).is_ok())
        });

        node.configure(&format!(
            "network: {{allow: ['{PRIVATE}:80']}}\nproxy: {{https: 'http://{PRIVATE}:3128'}}\nextraCas: [ca.pem]\n"
        ));
        node.start();
        let page = format!("https://{PRIVATE}/index.html");
        assert!(reaches(node, "run --rm host", PRIVATE));
        assert!(reaches(node, "run --rm host", &page));
        assert!(!reaches(node, "run --rm -e https_proxy= -e HTTPS_PROXY= host", &page));
    });
}

#[test]
fn only_an_explicit_address_opens_a_port_past_the_hosts_firewall() {
    on_host(|node| {
        let _servers = outside_world(node);
        sh("iptables -A INPUT -i uplink -j REJECT");
        node.reset_leak_baseline();
        node.start();
        node.ok(
            "run -d -p 8080:80 -p 0.0.0.0:8081:80 -v ./site:/site host busybox httpd -f -h /site",
        );
        let from_outside = |port: u16| {
            sh(&format!("ip netns exec outside curl -s --noproxy '*' 198.51.100.1:{port} || true"))
        };
        eventually("the server", || from_outside(8081) == "welcome");
        assert_eq!(from_outside(8080), "");
        sh("iptables -I INPUT -p tcp --dport 8080 -j ACCEPT");
        assert_eq!(from_outside(8080), "welcome");
        sh("iptables -D INPUT -p tcp --dport 8080 -j ACCEPT");
    });
}

#[test]
fn bandwidth_comes_from_a_flag_an_annotation_or_the_node() {
    on_host(|node| {
        node.configure("network: {ingressBandwidth: 9M, egressBandwidth: 8M}");
        node.start();
        let rates = |name: &str| {
            let ip: Ipv4Addr =
                node.inspect(name)["status"]["podIP"].as_str().unwrap().parse().unwrap();
            let link = format!("-{:06x} root", ip.to_bits() & 0xff_ffff);
            let on_host = sh(&format!("tc qdisc show | grep -e '{link}'"));
            [on_host, node.exec(name, "/usr/sbin/tc qdisc show dev eth0")].map(|shown| {
                shown.split(' ').skip_while(|it| *it != "rate").nth(1).unwrap().to_owned()
            })
        };
        node.ok("run -d --name flag --ingress-bandwidth 2M host sleep 1000");
        assert_eq!(rates("flag"), ["2Mbit", "8Mbit"]);
        assert_eq!(node.exec("flag", "/usr/sbin/tc qdisc del dev eth0 root || echo kept"), "kept");

        let pod = "{apiVersion: v1, kind: Pod,
            metadata: {name: noted, annotations: {kubernetes.io/egress-bandwidth: 3M}},
            spec: {containers: [{name: c, image: host, command: [sleep, '1000']}]}}";
        node.ok(&format!("apply -f {}", node.write("pod.yaml", pod)));
        node.ok("wait noted --for ready");
        assert_eq!(rates("noted"), ["9Mbit", "3Mbit"]);

        let refused = node.attempt("run --rm --egress-bandwidth 10m host true");
        assert!(
            format!("{refused:?}").contains("egressBandwidth: 10m is not from 1k"),
            "{refused:?}"
        );
    });
}

#[test]
fn closed_sockets_of_a_sandbox_are_bounded_even_with_no_network() {
    on_node(|node| {
        let script = "import socket
servers = [socket.create_server(('127.0.0.1', 0)) for _ in range(8)]
for count in range(6000):
    server = servers[count % 8]
    with socket.create_connection(server.getsockname()):
        server.accept()[0].close()
print(open('/proc/net/sockstat').read().split(' tw ')[1].split()[0])";
        let held =
            node.command("run --rm --network none host python3 -c").arg(script).finish().ok();
        assert!((1..4200).contains(&held.parse::<u32>().unwrap()), "{held}");
    });
}

#[test]
fn socket_buffers_are_held_to_the_memory_limit() {
    on_node(|node| {
        let script = "import socket
server, held, queued = socket.create_server(('127.0.0.1', 0)), [], 0
for _ in range(64):
    client = socket.create_connection(server.getsockname())
    held += [client, server.accept()[0]]
    client.setblocking(False)
    try:
        while True:
            queued += client.send(bytes(65536))
    except BlockingIOError:
        print(queued >> 20, flush=True)";
        // Cgroup v2 has only the one limit, and may end the program for want of memory.
        let memory = if Path::new("/sys/fs/cgroup/memory").is_dir() { "512m" } else { "32m" };
        let words = format!("run --rm -m {memory} --network none host python3 -c");
        let ran = node.command(&words).arg(script).finish();
        let mebibytes = ran.stdout().lines().last().and_then(|line| line.parse::<u32>().ok());
        assert!(mebibytes.is_some_and(|queued| queued <= 48), "{ran:?}");
    });
}
