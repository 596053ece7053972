//! What is promised, and whether a run keeps it.

use std::fmt::{self, Display, Formatter};

use crate::{
    markdown::{cell, table},
    sample::Times,
};

/// The side of a limit that a ratio has to be on.
#[derive(Clone, Copy)]
pub(crate) enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

pub(crate) struct Goal {
    pub(crate) what: String,
    pub(crate) ours: String,
    pub(crate) against: String,
    pub(crate) ratio: f64,
    /// Of the two tails, where there are samples. It is shown, and not judged.
    pub(crate) tail_ratio: Option<f64>,
    pub(crate) bound: Bound,
}

impl Goal {
    /// Our median time is at most `limit` times the peer's.
    pub(crate) fn of_times(what: &str, ours: &Times, peer: (&str, &Times), limit: f64) -> Self {
        let (name, theirs) = peer;
        Self {
            what: what.to_owned(),
            ours: cell(ours),
            against: format!("{name}: {}", cell(theirs)),
            ratio: ours.median() / theirs.median(),
            tail_ratio: Some(ours.tail() / theirs.tail()),
            bound: Bound::AtMost(limit),
        }
    }

    pub(crate) fn of_amounts(
        what: &str,
        ours: f64,
        (name, theirs): (&str, f64),
        unit: &str,
        bound: Bound,
    ) -> Self {
        let amount = |value: f64| format!("{value:.*}{unit}", if value < 10.0 { 2 } else { 0 });
        Self {
            what: what.to_owned(),
            ours: amount(ours),
            against: format!("{name}: {}", amount(theirs)),
            ratio: ours / theirs,
            tail_ratio: None,
            bound,
        }
    }

    fn is_met(&self) -> bool {
        match self.bound {
            Bound::AtMost(limit) => self.ratio <= limit,
            Bound::AtLeast(limit) => self.ratio >= limit,
        }
    }
}

impl Display for Goal {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { what, ours, against, ratio, .. } = self;
        let tail = self.tail_ratio.map(|tail| format!(" ({tail:.3})")).unwrap_or_default();
        let bound = match self.bound {
            Bound::AtMost(limit) => format!("≤ {limit}"),
            Bound::AtLeast(limit) => format!("≥ {limit}"),
        };
        let verdict = if self.is_met() { "met" } else { "**missed**" };
        writeln!(f, "| {what} | {ours} | {against} | {ratio:.3}{tail} | {bound} | {verdict} |")
    }
}

pub(crate) fn write(f: &mut Formatter<'_>, goals: &[Goal]) -> fmt::Result {
    table(f, "Goals", &["what", "Cubelet", "against", "ratio", "goal", ""])?;
    goals.iter().try_for_each(|goal| goal.fmt(f))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn times_are_judged_by_their_medians() {
        let times = |all: [u64; 3]| Times::from_iter(all.map(Duration::from_secs));
        let (ours, theirs) = (times([1, 2, 30]), times([9, 10, 10]));
        let judged = |limit| Goal::of_times("start", &ours, ("peer", &theirs), limit).to_string();
        assert!(judged(0.2).ends_with("| 0.200 (3.000) | ≤ 0.2 | met |\n"), "{}", judged(0.2));
        assert!(judged(0.19).ends_with("| **missed** |\n"));
    }

    #[test]
    fn a_rate_has_to_reach_its_goal_and_a_ratio_that_is_no_number_misses() {
        let rate = |ours, theirs| Goal::of_amounts("", ours, ("", theirs), "", Bound::AtLeast(10.));
        assert_eq!(
            [rate(100., 10.), rate(99., 10.), rate(0., 0.)].map(|it| it.is_met()),
            [true, false, false]
        );
    }
}
