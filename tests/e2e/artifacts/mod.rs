//! `export` and `import`, between two roots.

mod files;
mod memory;
mod refusals;

use crate::{
    hibernation::settings,
    support::{Node, eventually, on_host, sh},
};

/// Runs a test with two daemons, of which the second does not trust the first.
fn with_two_roots(test: impl FnOnce(&mut Node, &mut Node)) {
    on_host(|near| two_roots(near, test));
}

fn two_roots(near: &mut Node, test: impl FnOnce(&mut Node, &mut Node)) {
    near.configure(&settings());
    near.start();
    near.with_neighbour(|near, far| {
        far.configure(&far_config(""));
        far.start();
        test(near, far);
        [near, far].into_iter().for_each(|node| remove_all(node));
    });
}

fn far_config(more: &str) -> String {
    format!("{}network: {{subnet: 10.77.0.0/16}}\n{more}", settings())
}

fn restart(far: &mut Node, more: &str) {
    far.stop();
    far.configure(&far_config(more));
    far.start();
}

/// The section `engine` of a root that trusts `other`, with more keys.
fn trusting(other: &Node, more: &str) -> String {
    format!("engine: {{trustedKeys: ['{}'], {more}}}\n", other.ok("signing-key"))
}

/// Exports to a file, and returns its path.
fn export(node: &Node, words: &str) -> String {
    let file = node.path("artifact");
    node.ok(&format!("export --artifact {words} {file}"));
    file
}

fn remove_all(node: &Node) {
    for kind in ["sandboxes", "snapshots"] {
        for object in node.json(&format!("ls {kind} -A -o json")).as_array().unwrap() {
            let [namespace, name] =
                ["namespace", "name"].map(|key| object["metadata"][key].as_str().unwrap());
            node.ok(&format!("rm --force -n {namespace} {kind}/{name}"));
        }
    }
}

/// No object, image, layer, checkpoint or upload is there. A skeleton of `host` may be.
#[track_caller]
pub(crate) fn assert_is_empty(node: &Node) {
    eventually("no object is left", || {
        node.names("-A").is_empty() && node.names("snapshots -A").is_empty()
    });
    let dirs = "spool checkpoints sandboxes images/images images/layers images/disks images/rootfs";
    let root = node.root.display();
    let list = format!("cd {root}; find {dirs} -mindepth 1 -maxdepth 1 ! -name 'h*' 2>&- || true");
    eventually("no file is left", || sh(&list).trim().is_empty());
}
