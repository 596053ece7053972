//! Images that other tools make.

use std::{net::TcpStream, process::Command};

use cubelet_test_host::fixture;

use super::{Background, Node, Run, eventually, require, sh};

/// Makes an OCI layout, with the tag `latest`, of one layer. `config` is flags of `umoci config`.
pub(crate) fn layout_of(node: &Node, name: &str, layer: &str, config: &str) -> String {
    require("umoci", "umoci");
    let layout = node.path(&format!("{name}.oci"));
    sh(&format!(
        "umoci init --layout {layout} && umoci new --image {layout}:latest &&
         umoci raw add-layer --image {layout}:latest {layer} &&
         umoci config --image {layout}:latest {config}"
    ));
    layout
}

/// Busybox, with a user `app` (1234).
pub(crate) fn busybox_layout(node: &Node, name: &str, config: &str) -> String {
    let (busybox, tree) =
        (require("busybox", "busybox-static"), node.path(&format!("{name}.tree")));
    sh(&format!(
        "mkdir -p {tree}/bin {tree}/etc {tree}/tmp && cd {tree} && chmod 1777 tmp &&
         cp {} bin/busybox &&
         for applet in $(bin/busybox --list); do [ -e bin/$applet ] || ln bin/busybox bin/$applet; done &&
         printf 'root:x:0:0::/root:/bin/sh\\napp:x:1234:1234::/home/app:/bin/sh\\n' >etc/passwd &&
         printf 'root:x:0:\\napp:x:1234:\\n' >etc/group && tar -cf {tree}.tar .",
        busybox.display()
    ));
    layout_of(node, name, &format!("{tree}.tar"), config)
}

pub(crate) fn debian_layout(node: &Node) -> String {
    layout_of(node, "debian", fixture("debian.tar").to_str().unwrap(), "--config.cmd bash")
}

impl Node {
    /// Starts a registry at 127.0.0.1:5000, whose config is `registry.yaml`.
    pub(crate) fn registry(&self) -> Background {
        let config = format!(
            "version: 0.1\nlog: {{level: error, accesslog: {{disabled: true}}}}\nstorage: {{filesystem: {{rootdirectory: {}}}}}\nhttp: {{addr: '127.0.0.1:5000'}}\n",
            self.path("registry")
        );
        let mut registry = Command::new(require("docker-registry", "docker-registry"));
        let registry = registry.args(["serve", &self.write("registry.yaml", config)]).background();
        eventually("the registry listens", || TcpStream::connect("127.0.0.1:5000").is_ok());
        registry
    }
}
