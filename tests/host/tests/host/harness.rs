//! How `isolated` reports to the test harness.

use cubelet_test_host::isolated;

use crate::{all_text, assert_contains, is_subject, subject};

fn output_of_failing_subject() -> String {
    let output = subject().output().unwrap();
    assert!(!output.status.success(), "{}", all_text(&output));
    all_text(&output)
}

#[test]
fn the_body_runs_once_however_the_harness_is_called() {
    if is_subject() {
        return isolated(|_| println!("the body ran"));
    }
    for args in [&["--show-output"][..], &["--nocapture"], &["--show-output", "--test-threads=1"]] {
        let output = subject().args(args).output().unwrap();
        let text = all_text(&output);
        assert!(output.status.success(), "{text}");
        assert_eq!(text.matches("the body ran").count(), 1, "{text}");
    }
}

#[test]
fn a_failure_inside_fails_the_test_and_shows_its_output() {
    if is_subject() {
        return isolated(|_| {
            println!("a clue");
            panic!("the reason");
        });
    }
    let text = output_of_failing_subject();
    assert_contains(&text, "a clue");
    assert_contains(&text, "the reason");
}

#[test]
fn a_body_that_exits_early_does_not_pass() {
    if is_subject() {
        return isolated(|_| std::process::exit(0));
    }
    assert_contains(&output_of_failing_subject(), "0 times");
}

#[test]
fn a_thread_that_is_not_a_test_does_not_pass() {
    if is_subject() {
        let thread = std::thread::Builder::new().name("no_such_test".into());
        return thread.spawn(|| isolated(|_| ())).unwrap().join().unwrap();
    }
    assert_contains(&output_of_failing_subject(), "0 times");
}

#[test]
fn a_test_that_hangs_times_out() {
    if is_subject() {
        return isolated(|_| {
            loop {
                std::thread::park();
            }
        });
    }
    let output = subject().env("CUBELET_TEST_TIME_SCALE", "0.001").output().unwrap();
    assert!(!output.status.success());
    assert_contains(&all_text(&output), "timed out after 600ms");
}
