//! Deletes a sandbox that ignores SIGTERM. Its 30-second grace period passes on a virtual clock.

use std::collections::VecDeque;

use cubelet_sandbox_core::{
    Metadata, Result, Timestamp,
    machine::{Admission, Effect, Input, Machine, Outcome},
    spec::{Container, SandboxSpec},
};

fn main() -> Result<()> {
    let mut spec = SandboxSpec::new(Container::new("host", ["sleep", "infinity"]));
    spec.fill_defaults();
    spec.validate()?;

    let start = Timestamp::default();
    let mut now = start;
    let mut machine = Machine::new(Metadata::default(), spec, Admission::OnceStarted, now);
    let mut inputs = VecDeque::from([Input::Tick]);
    while let Some(input) = inputs.pop_front() {
        for effect in machine.handle(input, now) {
            match effect {
                // An engine would do the work. Here each task succeeds, and no process exits.
                Effect::Perform(task) => {
                    println!("{:>2}s {task:?}", now.since(start).as_secs());
                    inputs.push_back(Input::Done(task, Ok(Outcome::Done)));
                }
                Effect::Acknowledge => inputs.push_back(Input::Delete { grace: None }),
                _ => {}
            }
        }
        if let Some(deadline) = machine.deadline().filter(|_| inputs.is_empty()) {
            now = deadline;
            inputs.push_back(Input::Tick);
        }
    }
    Ok(())
}
