//! E2B's lifecycle events and webhooks, and the keys that the audit record names.

use super::{
    daemon::certificate,
    harness::{NEWEST, on_sdk_host, pytest, serve},
};

#[test]
fn events_webhooks_and_keys() {
    on_sdk_host(|node| {
        certificate(node, "hook", "DNS:localhost");
        serve(node, "network: {allow: [127.0.0.1]}\nextraCas: [ca.pem]");
        pytest(node, NEWEST, "test_events.py");
    });
}
