//! The queue, on a virtual clock.

mod properties;

use std::time::Duration;

use cubelet_events::{Policy, Pushed, Queue};

const START: Duration = Duration::ZERO;

fn queue_of(events: &[(char, u8)]) -> Queue<char, u8> {
    let mut queue = Queue::new(Policy::default());
    for &(key, event) in events {
        assert_eq!(queue.push(key, event), Pushed::Queued);
    }
    queue
}

#[test]
fn the_wait_doubles_from_a_second_to_five_minutes_and_ends_with_a_success() {
    let mut queue = queue_of(&[('a', 1), ('a', 2)]);
    let mut now = START;
    for seconds in [1, 2, 4, 8, 16, 32, 64, 128, 256].into_iter().chain([300; 100]) {
        assert_eq!(queue.pop(now), Some(('a', 1)));
        queue.failed(&'a', now);
        now += Duration::from_secs(seconds);
        assert_eq!(queue.next_deadline(), Some(now));
        assert_eq!(queue.pop(now - Duration::from_nanos(1)), None);
    }
    assert_eq!(queue.pop(now), Some(('a', 1)));
    queue.succeeded(&'a');
    assert_eq!(queue.pop(now), Some(('a', 2)));
    queue.failed(&'a', now);
    assert_eq!(queue.next_deadline(), Some(now + Duration::from_secs(1)));
}

#[test]
fn an_event_equal_to_the_one_in_flight_is_handled_again() {
    let mut queue = queue_of(&[('a', 1)]);
    assert_eq!(queue.pop(START), Some(('a', 1)));
    assert_eq!(queue.push('a', 1), Pushed::Queued);
    assert_eq!(queue.push('a', 1), Pushed::Duplicate);
    queue.succeeded(&'a');
    assert_eq!(queue.pop(START), Some(('a', 1)));
}

#[test]
fn keys_take_turns() {
    let mut queue = queue_of(&[('a', 1), ('a', 2), ('a', 3), ('b', 1), ('b', 2), ('c', 1)]);
    let mut order = String::new();
    while let Some((key, _)) = queue.pop(START) {
        order.push(key);
        queue.succeeded(&key);
    }
    assert_eq!(order, "abcaba");
}

#[test]
fn far_deadlines_do_not_overflow() {
    let mut queue = Queue::new(Policy::default().with_retry(Duration::MAX, Duration::MAX));
    assert_eq!(queue.push('a', 1), Pushed::Queued);
    for _ in 0..2 {
        assert_eq!(queue.pop(Duration::MAX), Some(('a', 1)));
        queue.failed(&'a', Duration::MAX);
        assert_eq!(queue.next_deadline(), Some(Duration::MAX));
    }
}
