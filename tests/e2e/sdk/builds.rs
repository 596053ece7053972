//! E2B's `Template` class, and the released programs that build with it.

use cubelet_test_host::{fixture, prepared};

use super::harness::{
    NEWEST, YEAR_OLD, drive_suite, node_test, on_sdk_host, pytest, python_suite, serve,
};
use crate::support::{Node, Registry, busybox_layout, layout_of};

/// Runs a test beside a registry that has `debian:test`, and then empties the cache of steps.
fn with_registry(config: &str, test: impl FnOnce(&mut Node, &Registry)) {
    on_sdk_host(|node| {
        let registry = Registry::start(node);
        let image = "--config.user nobody --config.workingdir /tmp --config.env FROM_IMAGE=yes \
                     --config.env PATH=/opt/image/bin:/usr/bin:/bin";
        let layer = fixture("debian.tar");
        registry.push(&layout_of(node, "debian", layer.to_str().unwrap(), image), "debian:test");
        serve(node, config);
        test(node, &registry);
        remove_cached_steps(node);
    });
}

pub(super) fn remove_cached_steps(node: &Node) {
    let snapshots = node.json("ls snapshots -A -o json");
    for snapshot in snapshots.as_array().unwrap() {
        let [namespace, name] =
            ["namespace", "name"].map(|it| snapshot["metadata"][it].as_str().unwrap());
        if name.starts_with("build-cache-") {
            node.ok(&format!("rm -n {namespace} snapshot/{name}"));
        }
    }
}

#[test]
fn templates_are_built_from_images() {
    let config = "images: {tenantRegistries: ['127.0.0.1:5000', '127.0.0.1:5001'], \
                  ecrEndpoint: 'http://127.0.0.1:5002'}\n\
                  e2b: {maxConcurrentBuilds: 3, maxUploadStorage: 8Mi}";
    with_registry(config, |node, registry| {
        registry.push(&busybox_layout(node, "busybox", "--config.cmd sh"), "busybox:test");
        let _private = Registry::start_private(node);
        pytest(node, NEWEST, "test_builds.py");
    });
}

#[test]
fn templates_are_built_on_base_with_no_registry() {
    on_sdk_host(|node| {
        serve(node, "");
        for age in [NEWEST, YEAR_OLD] {
            pytest(node, age, "test_builds_on_base.py");
            node_test(node, age, "builds.test.mjs");
        }
        remove_cached_steps(node);
    });
}

#[test]
fn harbor_inspect_and_the_e2b_command_line_work_unchanged() {
    with_registry("", |node, _| {
        let mut suite = python_suite(node, NEWEST, "test_clients.py");
        suite.env("FRAMEWORKS", prepared("sdk/frameworks"));
        drive_suite(node, suite.env("NODE", prepared("sdk/node/bin/node")));
    });
}
