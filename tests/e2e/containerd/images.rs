//! Images in containerd's namespace.

use cubelet_test_host::Containerd;

use super::{beside_containerd, config, on_containerd};
use crate::support::{Node, Registry, busybox_layout, eventually, sh};

/// Busybox below a layer that adds `/NAME`, deletes `/bin/yes`, and gives a file to `app`.
fn two_layers(node: &Node, name: &str) -> String {
    let (layout, tree) =
        (busybox_layout(node, name, "--config.cmd true"), node.path(&format!("{name}.top")));
    sh(&format!(
        "mkdir -p {tree}/bin && cd {tree} && echo {name} >{name} && chown 1234 {name} && touch bin/.wh.yes &&
         tar -cf {tree}.tar * && umoci raw add-layer --image {layout}:latest {tree}.tar"
    ));
    layout
}

#[track_caller]
fn assert_runs(node: &Node, image: &str, name: &str) {
    let script = format!("cat /{name}; stat -c %U /{name}; test ! -e /bin/yes && touch /bin/new");
    assert_eq!(node.sh(&format!("run --rm {image}"), &script), format!("{name}\napp"));
}

fn import_with_ctr(containerd: &Containerd, namespace: &str, layout: &str, flags: &str) {
    sh(&format!("tar -cf {layout}.tar -C {layout} ."));
    containerd.ctr(namespace, &format!("images import {flags} {layout}.tar"));
}

#[track_caller]
fn assert_empty(containerd: &Containerd) {
    for listing in ["images ls -q", "content ls -q", "leases ls -q"] {
        assert_eq!(containerd.ctr("cubelet", listing), "", "{listing}");
    }
    assert_eq!(containerd.ctr("cubelet", "snapshots ls").lines().count(), 1);
}

#[test]
fn images_that_containerd_has_are_used_unpacked_or_not() {
    on_containerd(|node, containerd| {
        import_with_ctr(
            containerd,
            "cubelet",
            &two_layers(node, "one"),
            "--base-name images.test/one",
        );
        import_with_ctr(
            containerd,
            "cubelet",
            &two_layers(node, "two"),
            "--no-unpack --base-name images.test/two",
        );
        assert_runs(node, "images.test/one", "one");
        assert_runs(node, "images.test/two", "two");
        assert!(!node.ok("image ls --runtime builtin").contains("images.test"));

        // Its layers stay for as long as a sandbox needs them.
        node.ok("run -d --name web images.test/one sleep 1000");
        node.attempt("image rm images.test/one").refused(&["uses it"]);
        containerd.ctr("cubelet", "images rm --sync images.test/one:latest");
        assert_eq!(node.ok("exec web -- cat /one"), "one");
        node.ok("rm --force web");
        node.ok("image rm images.test/two");
        eventually("it is not listed", || !node.ok("image ls").contains("images.test"));
        node.ok("gc");
        assert_empty(containerd);
    });
}

#[test]
fn a_pull_and_an_import_end_up_in_containerd_and_a_bad_one_leaves_nothing() {
    on_containerd(|node, containerd| {
        let (layout, image) = (two_layers(node, "app"), "127.0.0.1:5000/team/app:1");
        let registry = Registry::start(node);
        registry.push(&layout, "team/app:1");

        std::thread::scope(|scope| {
            (0..3).for_each(|_| drop(scope.spawn(|| assert_runs(node, image, "app"))))
        });
        node.ok(&format!("image pull {image}"));
        node.attempt("run --rm 127.0.0.1:5000/team/app:2").refused(&["team/app:2"]);
        drop(registry);
        node.ok(&format!("image import {layout} --name images.test/copy"));
        containerd.assert_idle();
        let checked = containerd.ctr("cubelet", "images check");
        assert_eq!(
            checked
                .lines()
                .filter(|line| line.contains(" complete ") && line.ends_with("true"))
                .count(),
            2,
            "{checked}"
        );

        node.ok(&format!("image rm {image}"));
        assert_eq!(containerd.ctr("cubelet", "images ls -q"), "images.test/copy:latest");
        assert_runs(node, "images.test/copy", "app");
        eventually("it can be removed", || {
            node.attempt("image rm images.test/copy").code == Some(0)
        });
        assert_empty(containerd);

        sh(&format!("cd {layout}/blobs/sha256 && echo >>$(ls -S | head -1)"));
        node.attempt(&format!("image import {layout} --name bad")).refused(&["damaged"]);
        containerd.assert_idle();
        eventually("no blob is left", || containerd.ctr("cubelet", "content ls -q").is_empty());
        assert_empty(containerd);
    });
}

#[test]
fn collection_takes_unused_images_of_our_namespace_alone() {
    beside_containerd(|node, containerd| {
        let [used, spare] = ["used", "spare"].map(|name| two_layers(node, name));
        import_with_ctr(containerd, "cubelet", &used, "--base-name images.test/used");
        node.start();
        node.ok("run -d --name web images.test/used sleep 1000");
        node.ok(&format!("image import {} --name images.test/pinned", two_layers(node, "pinned")));
        node.stop();
        for namespace in ["cubelet", "other"] {
            import_with_ctr(containerd, namespace, &spare, "--base-name images.test/spare");
        }

        let eager = "node: {imageMinimumGCAge: 0s, imageGCHighThresholdPercent: 1, imageGCLowThresholdPercent: 0}";
        node.configure(&format!("{}{eager}", config(containerd, "", "")));
        node.start();
        node.ok("gc");
        let listed = |namespace| containerd.ctr(namespace, "images ls -q");
        assert_eq!(listed("cubelet"), "images.test/pinned:latest\nimages.test/used:latest");
        assert_eq!(listed("other"), "images.test/spare:latest");
        assert!(containerd.ctr("other", "images check").contains(" complete "));
    });
}
