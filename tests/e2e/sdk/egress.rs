//! The egress proxy, against servers on the test host.

use std::process::Command;

use cubelet_test_host::prepared;

use super::{
    builds::remove_cached_steps,
    daemon::certificate,
    harness::{NEWEST, on_sdk_host, pytest, repository, serve},
};
use crate::{
    hibernation,
    network::{outside_host, until_served},
    support::{Node, Run, sh},
};

/// The host gets the servers' CA, which sandboxes then get only with the proxy's.
fn beside_servers(test: impl FnOnce(&mut Node)) {
    on_sdk_host(|node| {
        let _resolver = outside_host(node);
        let (own, key) = certificate(node, "site", "DNS:site.test,DNS:*.site.test,DNS:other.test");
        let mut servers = Command::new("ip");
        servers.args(["netns", "exec", "outside", "/usr/bin/python3", "-B"]);
        servers.arg(repository().join("tests/sdk/python/servers/outside.py"));
        servers.args([own, key, node.path("outside.log")]);
        let _servers = servers.env("PYTHONPATH", prepared("sdk/newest/python")).background();
        until_served("https://site.test");
        sh(&format!("cat {} >>/etc/ssl/certs/ca-certificates.crt", node.path("ca.pem")));
        serve(node, &hibernation::settings());
        test(node);
    });
}

#[test]
fn names_headers_secrets_and_socks() {
    beside_servers(|node| {
        pytest(node, NEWEST, "test_egress.py");
        remove_cached_steps(node);
    });
}

#[test]
#[ignore = "needs the programs that scripts/test-egress installs"]
fn real_clients_trust_the_proxy() {
    beside_servers(|node| pytest(node, NEWEST, "test_egress_clients.py"));
}
