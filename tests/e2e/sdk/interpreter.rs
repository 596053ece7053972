//! The code interpreter's template: built by its one command, and used by its SDKs.

use std::process::Command;

use cubelet_test_host::prepared;

use super::harness::{
    NEWEST, YEAR_OLD, client, drive_suite, js_suite, node_test, on_sdk_host, pytest, python,
    python_suite, repository, serve, serve_with_tls,
};
use crate::{
    network::outside_world,
    support::{Node, Run, markdown::Page, sh},
};

fn build(node: &Node) -> Command {
    let mut build = client(node, repository().join("templates/code-interpreter-v1/build"), NEWEST);
    build.env("PIP_NO_INDEX", "1").env("PIP_FIND_LINKS", "http://site.test/wheels/");
    build.env("PIP_TRUSTED_HOST", "site.test");
    build
}

/// One test, since the build takes most of a minute.
#[test]
fn the_template_builds_and_runs_code_for_every_sdk() {
    on_sdk_host(|node| {
        let _servers = outside_world(node);
        sh(&format!(
            r#"mkdir {0} && cd {0} && ln -s {1}/interpreter/*.whl {1}/wheels/iniconfig*.whl . &&
               for wheel in *.whl; do echo "<a href='$wheel'>$wheel</a>"; done >index.html"#,
            node.path("site/wheels"),
            prepared("sdk/interpreter").parent().unwrap().display(),
        ));
        serve(node, &crate::hibernation::settings());
        let mut build = build(node);
        build.arg("--minimal");
        drive_suite(node, &mut build);
        let steps = |node: &Node| node.ok("ls snapshots -q -l !cubelet.dev/warm-start");
        let built = steps(node);
        drive_suite(node, &mut build);
        assert_eq!(steps(node), built, "the same recipe was built twice");

        let manual = Page::read("docs/code-interpreter.md");
        let printed = python(node, NEWEST).arg("-").feed(manual.example("python").as_bytes()).ok();
        assert!(printed.replace(".0", "").starts_with("[(0, 1), (1, 4), (2, 9)] "), "{printed}");
        node.command("apply --dry-run -f -").feed(manual.example("yaml").as_bytes()).ok();

        pytest(node, NEWEST, "test_interpreter.py");
        node_test(node, NEWEST, "interpreter.test.mjs");

        // The year-old SDKs reach the interpreter only by HTTPS, at the sandbox's own name.
        node.stop();
        let env = serve_with_tls(node);
        let mut python = python_suite(node, YEAR_OLD, "test_interpreter.py");
        // What tests the template more than the SDK need not run twice.
        python.args(["-k", "state or output_comes or error or rich or contexts"]);
        drive_suite(node, python.envs(env.clone()));
        let mut js = js_suite(node, YEAR_OLD, "interpreter.test.mjs");
        drive_suite(node, js.envs(env));
    });
}

/// `INTERPRETER_MIRROR` names a directory. Its `wheels` has an `index.html` and all that pip needs,
/// with `py-rattler` and `jjava`. Its `conda` is a channel with `r-irkernel` and `openjdk`.
#[test]
#[ignore = "it needs a gigabyte of packages in INTERPRETER_MIRROR"]
fn the_full_template_has_every_library_and_language() {
    on_sdk_host(|node| {
        let _servers = outside_world(node);
        sh(&format!(r#"ln -s "${{INTERPRETER_MIRROR:?}}"/* {}"#, node.path("site")));
        serve(node, &crate::hibernation::settings());
        let mut build = build(node);
        build.env("CONDA_CHANNEL", "http://site.test/conda");
        drive_suite(node, build.args(["--language", "r", "--language", "java"]));
        pytest(node, NEWEST, "test_interpreter_full.py");
    });
}
