//! The results, as Markdown.

use std::fmt::{self, Display, Formatter};

use crate::{
    chart::Bar,
    goal::{self, Goal},
    rounds::Rounds,
    sample::Times,
};

/// What one part of the benchmark found.
pub(crate) trait Findings {
    fn goals(&self) -> Vec<Goal>;

    /// What its goals leave unsaid.
    fn details(&self, _: &mut Formatter<'_>) -> fmt::Result {
        Ok(())
    }

    fn bars(&self) -> Vec<Bar> {
        Vec::new()
    }
}

pub(crate) struct Report {
    pub(crate) machine: Vec<String>,
    pub(crate) rounds: Rounds,
    pub(crate) parts: Vec<Box<dyn Findings>>,
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Rounds { warm_up, counted } = self.rounds;
        self.machine.iter().try_for_each(|line| writeln!(f, "- {line}"))?;
        writeln!(f, "- Rounds: {counted}, after {warm_up} of warm-up.")?;
        let tail = Times::name_of_tail(counted);
        writeln!(f, "- Times are milliseconds, and they and their ratios are: median ({tail}).")?;
        goal::write(f, &Vec::from_iter(self.parts.iter().flat_map(|part| part.goals())))?;
        self.parts.iter().try_for_each(|part| part.details(f))
    }
}
