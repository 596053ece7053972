//! The small helpers, and what they say when they fail.

use cubelet_test_host::{eventually, fixture, require, sh};

use crate::{all_text, assert_contains, is_subject, panic_message, subject};

#[test]
fn a_missing_prerequisite_is_named_with_its_remedy() {
    assert!(require("sh", "dash").ends_with("sh"));
    let message = panic_message(|| drop(require("no-such-program", "its-package")));
    assert_contains(&message, "`no-such-program`: install its-package");
    let message = panic_message(|| drop(fixture("nothing.tar")));
    assert_contains(&message, "target/fixtures/nothing.tar: run scripts/prepare-tests");
}

#[test]
fn a_script_stops_at_its_first_failure_and_shows_why() {
    assert_eq!(sh("echo one; echo noise >&2; echo two"), "one\ntwo");
    let message = panic_message(|| drop(sh("echo $((6 * 7)) >&2; false; true")));
    assert_contains(&message, "42");
}

#[test]
fn a_wait_in_vain_names_what_it_waited_for() {
    if is_subject() {
        return eventually("pigs fly", || false);
    }
    let output = subject().env("CUBELET_TEST_TIME_SCALE", "0.001").output().unwrap();
    assert_contains(&all_text(&output), "waited 30ms in vain for: pigs fly");
}
