//! The same rules as the filter has, in the OCI spec's form.
//!
//! That form has no "unless" and no "none of", and leaves open which of two matching rules wins. So
//! the arguments of a call are cut into cases that do not overlap, each with one verdict.

use serde_json::{Value, json};

use super::rules::{self, Refusal, Test};

/// The arguments that rules look at.
const ARGUMENTS: usize = 3;

/// The values whose bits under `mask` are `value`.
#[derive(Clone, Copy, Default)]
struct Pattern {
    mask: u32,
    value: u32,
}

type Case = [Pattern; ARGUMENTS];

impl Test {
    /// Whether it holds for all of `pattern`, or for none. If neither, a bit that bears on it.
    fn decide(self, Pattern { mask, value }: Pattern) -> Result<bool, u32> {
        let top = |bits: u32| 1 << bits.ilog2();
        match self {
            Self::HasAnyBit(bits) if value & bits != 0 => Ok(true),
            Self::HasAnyBit(bits) if bits & !mask == 0 => Ok(false),
            Self::HasAnyBit(bits) => Err(top(bits & !mask)),
            Self::IsOneOf(values) if values.iter().all(|each| each & mask != value) => Ok(false),
            Self::IsOneOf(_) if mask == u32::MAX => Ok(true),
            Self::IsOneOf(_) => Err(top(!mask)),
            Self::IsNoneOf(values) => {
                Self::IsOneOf(values).decide(Pattern { mask, value }).map(|holds| !holds)
            }
        }
    }
}

/// The error that all of a case gets, if any. Else the argument and the bit to cut it at.
fn verdict(refusals: &[Refusal], case: &Case) -> Result<Option<i32>, (usize, u32)> {
    'refusals: for refusal in refusals {
        for (index, test) in refusal.when {
            let index = *index as usize;
            if !test.decide(case[index]).map_err(|bit| (index, bit))? {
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
        Err((index, bit)) => ([0, bit].into_iter())
            .flat_map(|value| {
                let mut half = case;
                half[index].mask |= bit;
                half[index].value |= value;
                cases(refusals, half)
            })
            .collect(),
    }
}

fn rule<'a>(names: impl IntoIterator<Item = &'a str>, case: &Case, errno: Option<i32>) -> Value {
    let patterns = case.iter().enumerate().filter(|(_, pattern)| pattern.mask != 0);
    let arguments = patterns.map(|(index, Pattern { mask, value })| {
        json!({ "index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value })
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
    let any = Case::default();
    let mut all = vec![
        rule(rules::names(rules::ALLOWED), &any, None),
        rule(rules::names(rules::FORBIDDEN), &any, Some(libc::EPERM)),
    ];
    for (name, refusals) in rules::CONDITIONAL {
        all.extend(cases(refusals, any).iter().map(|(case, errno)| rule([*name], case, *errno)));
    }
    json!({ "defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": libc::ENOSYS, "syscalls": all })
}
