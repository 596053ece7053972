//! The manual's examples, taken from its Markdown and run in their order, as a reader would.
//!
//! A shell block runs. A YAML block is applied if it is a manifest, and else is a daemon's config. A
//! Python block runs with the E2B SDK. `reader.sh` has what each page takes for granted.

mod references;

use std::{env, fs, os::unix::fs::symlink, path::Path, process::Command, time::Duration};

use cubelet_test_host::{PODMAN_CONFIG, isolated, prepared, scaled};

use crate::{
    containerd::start_containerd,
    support::{
        Node, Registry, Run, busybox_layout,
        markdown::{Example, Page, repository},
        on_host, program, require,
    },
};

/// A shell block with one of these builds, tests or installs something, or needs the internet.
/// [`references`] checks its paths and flags.
const NOT_RUN: [&str; 11] = [
    "scripts/",
    "benches/",
    "cargo test",
    "cargo run",
    "cargo install",
    "cargo build -p",
    "apt ",
    "dpkg ",
    "systemctl",
    "journalctl",
    "templates/",
];

/// The example as lines for `reader.sh`, if it is one that runs.
fn as_shell(Example { language, text, .. }: &Example) -> Option<String> {
    let taker = match language.as_str() {
        "sh" if NOT_RUN.iter().any(|words| text.contains(words)) => return None,
        "sh" => return Some(text.clone()),
        "yaml" if text.contains("apiVersion:") => "manifest_example",
        "yaml" => "config_example",
        "python" => "python_example",
        _ => return None,
    };
    Some(format!("{taker} <<'END_OF_EXAMPLE'\n{text}END_OF_EXAMPLE\n"))
}

/// Runs a page's examples through `shell`, which runs the command that it is given.
fn follow(path: &str, scratch: &Path, mut shell: Command) {
    let name = Path::new(path).file_stem().unwrap().to_str().unwrap();
    let mut script = format!("source \"$REPOSITORY/tests/e2e/manual/reader.sh\"\nbegin {name}\n");
    let examples = Page::read(path).examples;
    let steps = examples.iter().filter_map(|it| Some((it.line, as_shell(it)?)));
    let steps: Vec<_> = steps.map(|(line, it)| format!("echo '== {path}:{line}'\n{it}")).collect();
    assert!(!steps.is_empty(), "{path} has no example to run");
    script.extend(steps);
    fs::write(scratch.join("page.sh"), script + "finish\n").unwrap();
    fs::write(scratch.join("containers.conf"), PODMAN_CONFIG).unwrap();

    let tools = require("grpcurl", "grpcurl");
    let search =
        format!("{}:/usr/sbin:{}", env::var("PATH").unwrap(), tools.with_file_name("").display());
    // Shorter than the test's own limit, so that the output of an example that hangs is shown.
    let limit = scaled(Duration::from_secs(300)).as_secs().to_string();
    shell
        .args(["timeout", &limit, "bash"])
        .arg(scratch.join("page.sh"))
        .env("PATH", search)
        .env("CUBELET", program("cubelet"));
    shell.env("REPOSITORY", repository()).env("SCRATCH", scratch);
    shell.env("SDK", prepared("sdk/newest/python"));
    let ended = shell.finish();
    let said = fs::read_to_string(scratch.join("said")).unwrap_or_default();
    assert_eq!(ended.code, Some(0), "{}{said}", ended.stderr);
}

fn on_a_machine(path: &str, set_up: impl FnOnce(&mut Node, &dyn Fn(&Node))) {
    on_host(|node| set_up(node, &|node| follow(path, &node.scratch, Command::new("env"))));
}

fn without_setup(path: &str) {
    on_a_machine(path, |node, follow| follow(node));
}

/// Busybox stands in for every image that the manual names.
fn with_a_registry(path: &str) {
    on_a_machine(path, |node, follow| {
        let _registry = serve_images(node);
        follow(node);
    });
}

fn serve_images(node: &Node) -> Registry {
    let layout = busybox_layout(node, "image", "--config.cmd sleep --config.cmd 1000");
    crate::support::sh(&format!(
        "cd {}; mkdir -p top/bin; echo 'exec sh' >top/bin/bash; chmod +x top/bin/bash
         tar -C top -cf top.tar bin; umoci raw add-layer --image {layout}:latest top.tar
         tar -C {layout} -cf app.tar .",
        node.scratch.display()
    ));
    let registry = Registry::start(node);
    for name in ["library/debian:12", "library/nginx:latest", "web:2"] {
        registry.push(&layout, name);
    }
    registry
}

fn beside_containerd(path: &str) {
    on_a_machine(path, |node, follow| {
        let (_registry, containerd) = (serve_images(node), start_containerd(node));
        symlink(containerd.socket(), "/run/containerd/containerd.sock").unwrap();
        node.reset_leak_baseline();
        follow(node);
        containerd.assert_idle();
    });
}

/// In the shell that `scripts/cluster` opens.
fn in_a_cluster(path: &str) {
    prepared("kubernetes/bin/kube-apiserver");
    isolated(|scratch| {
        let mut visit = Command::new(repository().join("scripts/lib/cluster"));
        visit.arg("visit");
        follow(path, scratch, visit);
    });
}

macro_rules! pages {
    ($($name:ident: $path:literal $how:ident,)*) => {
        const FOLLOWED: &[&str] = &[$($path),*];
        $(
            #[test]
            fn $name() {
                $how($path);
            }
        )*
    };
}

pages! {
    readme: "README.md" without_setup,
    api: "docs/api.md" without_setup,
    audit: "docs/audit.md" without_setup,
    cleanup: "docs/cleanup.md" without_setup,
    cli: "docs/cli.md" with_a_registry,
    configuration: "docs/configuration.md" without_setup,
    containerd: "docs/containerd.md" beside_containerd,
    dockerfiles: "docs/dockerfiles.md" with_a_registry,
    e2b: "docs/e2b.md" without_setup,
    e2b_templates: "docs/e2b-templates.md" without_setup,
    egress: "docs/egress.md" without_setup,
    export: "docs/export.md" without_setup,
    images: "docs/images.md" with_a_registry,
    kubernetes: "docs/kubernetes.md" in_a_cluster,
    logs: "docs/logs.md" without_setup,
    manifests: "docs/manifests.md" without_setup,
    memory: "docs/memory.md" without_setup,
    monitoring: "docs/monitoring.md" without_setup,
    network: "docs/network.md" without_setup,
    pods: "docs/pods.md" without_setup,
    pools: "docs/pools.md" with_a_registry,
    runtimes: "docs/runtimes.md" without_setup,
    storage: "docs/storage.md" without_setup,
}

#[test]
fn every_page_with_an_example_to_run_is_followed() {
    // Its template takes a minute to build, so `sdk::interpreter` runs its examples.
    let elsewhere = "docs/code-interpreter.md";
    let mut pages = Page::all();
    pages.retain(|page| page.path != elsewhere && !FOLLOWED.contains(&&*page.path));
    pages.retain(|page| page.examples.iter().any(|example| as_shell(example).is_some()));
    assert_eq!(Vec::from_iter(pages.iter().map(|page| &page.path)), [""; 0]);
}
