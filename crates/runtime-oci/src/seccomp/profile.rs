//! The same rules as the filter has, in the OCI spec's form.
//!
//! That form has no "unless" and no "none of", and leaves open which of two matching rules wins. So
//! the arguments of a call are cut into cases that do not overlap, each with one verdict. A runtime
//! parses and compiles them at every start, so they are kept few.

use serde_json::{Value, json};

use super::rules::{self, Refusal, Test};

/// The arguments that rules look at.
const ARGUMENTS: usize = 3;

const DEFAULT_ERRNO: i32 = libc::ENOSYS;
/// Up to this, a list of allowed values is taken for small numbers rather than flags.
const SMALL: u32 = 0xff;

/// A set of values of one argument.
#[derive(Clone, Copy, PartialEq)]
enum Pattern {
    /// Those whose bits under `mask` are `value`.
    Bits { mask: u64, value: u64 },
    /// Those above this, in all 64 bits. They are refused, though the kernel would read only 32.
    Above(u32),
}

const ANY: Pattern = Pattern::Bits { mask: 0, value: 0 };

type Case = [Pattern; ARGUMENTS];

impl Test {
    /// Whether it holds for all of `pattern`, or for none. If neither, two halves of `pattern`.
    fn decide(self, pattern: Pattern) -> Result<bool, [Pattern; 2]> {
        // A refusal ends the cutting, so only the test that made such a pattern meets it.
        let Pattern::Bits { mask, value } = pattern else {
            return Ok(matches!(self, Self::IsNoneOf(_)));
        };
        let cut_at_top = |bits: u32| {
            let bit = 1 << bits.ilog2();
            Err([0, bit].map(|set| Pattern::Bits { mask: mask | bit, value: value | set }))
        };
        let (known, low) = (mask as u32, value as u32);
        match self {
            Self::HasAnyBit(bits) if low & bits != 0 => Ok(true),
            Self::HasAnyBit(bits) if bits & !known == 0 => Ok(false),
            Self::HasAnyBit(bits) => cut_at_top(bits & !known),
            Self::IsOneOf(values) if values.iter().all(|each| each & known != low) => Ok(false),
            Self::IsOneOf(_) if known == u32::MAX => Ok(true),
            Self::IsOneOf(_) => cut_at_top(!known),
            Self::IsNoneOf(values) => match values.iter().max() {
                Some(most @ ..=SMALL) if pattern == ANY => {
                    let bound = (most + 1).next_power_of_two() - 1;
                    Err([Pattern::Bits { mask: !u64::from(bound), value }, Pattern::Above(bound)])
                }
                _ => Self::IsOneOf(values).decide(pattern).map(|holds| !holds),
            },
        }
    }
}

/// The error that all of a case gets, if any. Else the argument to cut it at, and the halves.
fn verdict(refusals: &[Refusal], case: &Case) -> Result<Option<i32>, (usize, [Pattern; 2])> {
    'refusals: for refusal in refusals {
        for (index, test) in refusal.when {
            let index = *index as usize;
            if !test.decide(case[index]).map_err(|halves| (index, halves))? {
                continue 'refusals;
            }
        }
        return Ok(Some(refusal.errno));
    }
    Ok(None)
}

fn cases(refusals: &[Refusal], case: Case) -> Vec<(Case, Option<i32>)> {
    match verdict(refusals, &case) {
        Ok(errno) => vec![(case, errno)],
        Err((index, halves)) => (halves.into_iter())
            .flat_map(|pattern| {
                let mut half = case;
                half[index] = pattern;
                cases(refusals, half)
            })
            .collect(),
    }
}

fn rule<'a>(names: impl IntoIterator<Item = &'a str>, case: &Case, errno: Option<i32>) -> Value {
    let patterns = case.iter().enumerate().filter(|(_, pattern)| **pattern != ANY);
    let arguments = patterns.map(|(index, pattern)| match pattern {
        Pattern::Bits { mask, value } => {
            json!({ "index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value })
        }
        Pattern::Above(bound) => json!({ "index": index, "op": "SCMP_CMP_GT", "value": bound }),
    });
    let mut rule = json!({
        "names": Vec::from_iter(names),
        "action": if errno.is_some() { "SCMP_ACT_ERRNO" } else { "SCMP_ACT_ALLOW" },
        "args": Vec::from_iter(arguments),
    });
    if let Some(errno) = errno {
        rule["errnoRet"] = errno.into();
    }
    rule
}

pub(crate) fn profile() -> Value {
    let any = [ANY; ARGUMENTS];
    let mut all = vec![
        rule(rules::names(rules::ALLOWED), &any, None),
        rule(rules::names(rules::FORBIDDEN), &any, Some(libc::EPERM)),
    ];
    for (name, refusals) in rules::CONDITIONAL {
        let mut cases = cases(refusals, any);
        cases.retain(|(_, errno)| *errno != Some(DEFAULT_ERRNO));
        all.extend(cases.iter().map(|(case, errno)| rule([*name], case, *errno)));
    }
    json!({ "defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": DEFAULT_ERRNO, "syscalls": all })
}
