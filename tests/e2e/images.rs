//! Sandboxes on imported and pulled images.

pub(crate) mod host;
mod tenants;

use crate::support::{
    Registry, Run, busybox_layout, debian_layout, layout_of, on_node, require, sh,
};

#[test]
fn the_images_user_variables_entrypoint_and_directory_apply() {
    on_node(|node| {
        let config = "--config.user app --config.env GREETING=hello --config.workingdir /srv/app
                      --config.entrypoint sh --config.entrypoint -c --config.cmd 'echo $GREETING $(id -u) $PWD $HOME'";
        let layout = busybox_layout(node, "app", &config.replace('\n', " "));
        node.ok(&format!("image import {layout} --name app:1"));
        assert_eq!(node.ok("run --rm app:1"), "hello 1234 /srv/app /home/app");
        assert_eq!(node.ok("run --rm app:1 whoami"), "app");
        assert_eq!(
            node.ok("run --rm -u root -e GREETING=hi --entrypoint env app:1")
                .matches("GREETING=hi")
                .count(),
            1
        );
    });
}

#[test]
fn the_images_stop_signal_is_the_one_sent() {
    on_node(|node| {
        let layout = busybox_layout(node, "app", "--config.stopsignal SIGUSR2");
        node.ok(&format!("image import {layout} --name app"));
        let mut run = node
            .script("run --name app app", "trap 'exit 12' USR2; echo up; sleep 1000 & wait")
            .background();
        assert_eq!(run.line(), "up");
        node.attempt("image rm app").refused(&["app"]);
        node.ok("rm --grace 600 app");
        assert_eq!(run.wait().0, Some(12));
        node.ok("image rm app");
    });
}

#[test]
fn debian_works_with_its_users_packages_and_sudo() {
    on_node(|node| {
        node.ok(&format!("image import {} --name debian", debian_layout(node)));
        node.ok("run -d --name deb debian sleep 1000");
        let set_up = "useradd -m dev && echo 'dev ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/dev &&
                      mkdir -p /pkg/DEBIAN && echo built >/pkg/marker &&
                      printf 'Package: demo\\nVersion: 1\\nArchitecture: all\\nMaintainer: -\\nDescription: -\\n' >/pkg/DEBIAN/control &&
                      dpkg-deb -b /pkg /demo.deb";
        node.sh("exec deb --", set_up);
        assert_eq!(
            node.sh(
                "exec -u dev deb --",
                "sudo dpkg -i /demo.deb >/dev/null && cat /marker && sudo id -u"
            ),
            "built\n0"
        );
    });
}

#[test]
fn a_lone_static_binary_runs_execs_and_copies() {
    on_node(|node| {
        let (busybox, layer) = (require("busybox", "busybox-static"), node.path("static.tar"));
        sh(&format!("tar -chf {layer} -C {} busybox", busybox.parent().unwrap().display()));
        let layout = layout_of(node, "static", &layer, "--config.entrypoint /busybox");
        require("skopeo", "skopeo");
        sh(&format!(
            "skopeo --insecure-policy copy oci:{layout}:latest docker-archive:{}:static:1",
            node.path("saved.tar")
        ));
        node.command("image import -").feed(&std::fs::read(node.path("saved.tar")).unwrap()).ok();

        node.ok("run -d --init --name lone static:1 sleep 1000");
        node.write("note", "hello");
        node.ok("cp note lone:/note");
        assert_eq!(node.ok("exec lone -- /busybox cat /note"), "hello");
        assert_eq!(node.attempt("exec lone -- sh").code, Some(127));
    });
}

#[test]
fn run_pulls_what_it_lacks_from_a_registry() {
    on_node(|node| {
        let (registry, image) = (Registry::start(node), "127.0.0.1:5000/team/app:1");
        registry.push(&busybox_layout(node, "app", "--config.cmd true"), "team/app:1");

        let runs: Vec<_> = (0..3)
            .map(|_| node.command(&format!("run --rm {image} echo pulled")).background())
            .collect();
        runs.into_iter()
            .for_each(|mut run| assert_eq!(run.wait(), (Some(0), "pulled\n".to_owned())));
        node.ok(&format!("image pull {image}"));
        assert_eq!(
            node.attempt("run --rm 127.0.0.1:5000/team/app:2").refused(&["team/app:2"]),
            125
        );

        drop(registry);
        node.ok(&format!("run --rm {image}"));
        assert!(node.ok("image ls").contains(image));
        node.ok(&format!("image rm {image}"));
        node.attempt(&format!("run --rm {image}")).refused(&["127.0.0.1:5000"]);
        node.assert_nothing_is_left();
    });
}
