//! One sandbox's handler fails three times, on a virtual clock. The other sandbox is not held up.

use std::time::Duration;

use cubelet_events::{EventKind, Policy, Queue};

fn main() {
    let mut queue = Queue::new(Policy::default());
    for (sandbox, event) in [
        ("db", EventKind::Paused),
        ("db", EventKind::Paused),
        ("db", EventKind::Resumed),
        ("web", EventKind::Lost),
    ] {
        println!("push {sandbox} {event:?}: {:?}", queue.push(sandbox, event.clone()));
    }

    let mut now = Duration::ZERO;
    loop {
        while let Some((sandbox, event)) = queue.pop(now) {
            if sandbox == "db" && now < Duration::from_secs(5) {
                println!("{now:>4?} {sandbox} {event:?} failed");
                queue.failed(&sandbox, now);
            } else {
                println!("{now:>4?} {sandbox} {event:?} handled");
                queue.succeeded(&sandbox);
            }
        }
        let Some(deadline) = queue.next_deadline() else { break };
        now = deadline;
    }
}
