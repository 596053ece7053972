//! The addresses that one sandbox's lookups have put in the firewall.

use std::collections::VecDeque;

use crate::{dns::NameRules, policy::Learned};

const MAX_LEARNED: usize = 1024;
const MAX_NAMES_EACH: usize = 4;

#[derive(Debug)]
struct Known {
    lesson: Learned,
    /// The latest names that led to it. There are none if an earlier process learned it.
    names: Vec<String>,
}

/// The one that was answered longest ago is first.
#[derive(Debug, Default)]
pub(crate) struct Lessons(VecDeque<Known>);

impl Lessons {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Learned> {
        self.0.iter().map(|known| &known.lesson)
    }

    /// Notes addresses, forgetting the oldest beyond the limit. Returns what is forgotten, and
    /// what is new.
    pub(crate) fn note(
        &mut self,
        name: Option<&str>,
        lessons: &[Learned],
    ) -> (Vec<Learned>, Vec<Learned>) {
        let mut added = Vec::new();
        for &lesson in lessons.iter().take(MAX_LEARNED) {
            let place = self.0.iter().position(|known| known.lesson == lesson);
            let mut known = place.and_then(|place| self.0.remove(place)).unwrap_or_else(|| {
                added.push(lesson);
                Known { lesson, names: Vec::new() }
            });
            if let Some(name) = name {
                known.names.retain(|other| other != name);
                known.names.insert(0, name.to_owned());
                known.names.truncate(MAX_NAMES_EACH);
            }
            self.0.push_back(known);
        }
        let forgotten = self.0.drain(..self.0.len().saturating_sub(MAX_LEARNED));
        (forgotten.map(|known| known.lesson).collect(), added)
    }

    /// What the same answers would have taught under other rules.
    pub(crate) fn under(
        &self,
        old: &NameRules,
        new: &NameRules,
        is_safe: impl Fn(&Learned) -> bool,
    ) -> Self {
        let mut kept = Self::default();
        for Known { lesson, names } in &self.0 {
            if names.is_empty() && new.upholds(old, lesson) {
                kept.note(None, &[*lesson]);
            }
            for name in names.iter().rev() {
                let mut lessons = new.lessons(name, &[lesson.address]);
                lessons.retain(&is_safe);
                kept.note(Some(name), &lessons);
            }
        }
        kept
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Tier;

    #[test]
    fn the_address_that_was_answered_longest_ago_is_forgotten_first() {
        let lesson =
            |bits: usize| Learned { tier: Tier::Allow, port: None, address: (bits as u32).into() };
        let mut lessons = Lessons::default();
        lessons.note(None, &(0..MAX_LEARNED).map(lesson).collect::<Vec<_>>());
        let changes = lessons.note(None, &[lesson(0), lesson(MAX_LEARNED), lesson(MAX_LEARNED)]);
        assert_eq!(changes, (vec![lesson(1)], vec![lesson(MAX_LEARNED)]));
        assert_eq!(lessons.iter().count(), MAX_LEARNED);
    }
}
