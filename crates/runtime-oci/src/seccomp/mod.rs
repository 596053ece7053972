//! The system call filter.
//!
//! The kernel translates and analyses a filter each time that it is installed, at a cost that grows
//! with its length. So this one is a binary search over runs of numbers that share a verdict.

mod profile;
mod rules;

use std::{collections::BTreeMap, io};

use libc::{
    BPF_ABS, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W,
    SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS, sock_filter,
};
use syscalls::Sysno;

pub(crate) use self::profile::profile;
use self::rules::{Refusal, Test};

#[cfg(target_arch = "x86_64")]
const AUDIT_ARCH: u32 = 0xC000_003E;
#[cfg(target_arch = "aarch64")]
const AUDIT_ARCH: u32 = 0xC000_00B7;
#[cfg(not(all(target_endian = "little", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("the built-in runtime has a seccomp filter for x86-64 and AArch64 only");

// Offsets in the kernel's `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGUMENTS: u32 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Allow,
    Fail(i32),
    /// An index into [`rules::CONDITIONAL`].
    Depends(usize),
}

pub(crate) struct Filter(Vec<sock_filter>);

impl Filter {
    pub(crate) fn compile() -> Self {
        let allowed = rules::names(rules::ALLOWED).map(|name| (name, Verdict::Allow));
        let forbidden =
            rules::names(rules::FORBIDDEN).map(|name| (name, Verdict::Fail(libc::EPERM)));
        let conditional = (rules::CONDITIONAL.iter().enumerate())
            .map(|(index, (name, _))| (*name, Verdict::Depends(index)));
        let verdicts: BTreeMap<u32, Verdict> = (allowed.chain(forbidden).chain(conditional))
            .filter_map(|(name, verdict)| Some((name.parse::<Sysno>().ok()?.id() as u32, verdict)))
            .collect();

        // The last run reaches to the end of the numbers, and so takes in those of the x32 ABI.
        let end = verdicts.keys().last().map_or(0, |last| last + 1);
        let verdict_of = |number| *verdicts.get(&number).unwrap_or(&Verdict::Fail(libc::ENOSYS));
        let mut runs: Vec<_> = (0..=end).map(|number| (number, verdict_of(number))).collect();
        runs.dedup_by_key(|(_, verdict)| *verdict);

        let mut program = vec![
            load(ARCH),
            jump(BPF_JEQ, AUDIT_ARCH, 1, 0),
            give(SECCOMP_RET_KILL_PROCESS),
            load(NUMBER),
        ];
        program.extend(search(&runs));
        Self(program)
    }

    /// Binds this thread, and all that it starts, for good.
    pub(crate) fn install(&self) -> io::Result<()> {
        crate::sys::install_seccomp(&self.0)
    }
}

/// Code that gives the verdict of the run that the loaded number is in.
fn search(runs: &[(u32, Verdict)]) -> Vec<sock_filter> {
    match runs {
        [(_, Verdict::Allow)] => vec![give(SECCOMP_RET_ALLOW)],
        [(_, Verdict::Fail(errno))] => vec![fail(*errno)],
        [(_, Verdict::Depends(index))] => {
            let refusals = rules::CONDITIONAL[*index].1.iter().flat_map(refuse);
            refusals.chain([give(SECCOMP_RET_ALLOW)]).collect()
        }
        _ => {
            let (low, high) = runs.split_at(runs.len() / 2);
            let below = search(low);
            let branch = match u8::try_from(below.len()) {
                Ok(distance) => vec![jump(BPF_JGE, high[0].0, distance, 0)],
                Err(_) => vec![jump(BPF_JGE, high[0].0, 0, 1), skip(below.len())],
            };
            [branch, below, search(high)].concat()
        }
    }
}

/// Code that fails the call if the refusal applies, and otherwise goes on after itself.
fn refuse(refusal: &Refusal) -> Vec<sock_filter> {
    refusal.when.iter().rfold(vec![fail(refusal.errno)], |then, (argument, test)| {
        let past = then.len() as u8;
        let tests = match *test {
            Test::HasAnyBit(bits) => vec![jump(BPF_JSET, bits, 0, past)],
            Test::IsOneOf(values) => (values.iter().zip((0..values.len() as u8).rev()))
                .map(|(value, left)| jump(BPF_JEQ, *value, left, if left == 0 { past } else { 0 }))
                .collect(),
            Test::IsNoneOf(values) => (values.iter().zip((0..values.len() as u8).rev()))
                .map(|(value, left)| jump(BPF_JEQ, *value, left + past, 0))
                .collect(),
        };
        [vec![load(ARGUMENTS + 8 * argument)], tests, then].concat()
    })
}

fn instruction(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: u32) -> sock_filter {
    instruction(BPF_LD | BPF_W | BPF_ABS, offset)
}

fn jump(comparison: u32, value: u32, if_so: u8, if_not: u8) -> sock_filter {
    sock_filter { jt: if_so, jf: if_not, ..instruction(BPF_JMP | comparison, value) }
}

fn skip(instructions: usize) -> sock_filter {
    instruction(BPF_JMP | BPF_JA, instructions as u32)
}

fn give(action: u32) -> sock_filter {
    instruction(BPF_RET, action)
}

fn fail(errno: i32) -> sock_filter {
    give(SECCOMP_RET_ERRNO | errno.cast_unsigned())
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use serde_json::Value;

    use super::*;

    /// What the kernel would make of a call.
    fn interpret(filter: &Filter, arch: u32, number: u32, arguments: [u32; 3]) -> u32 {
        let (mut next, mut value) = (0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = filter.0[next];
            let branch = |holds| usize::from(if holds { jt } else { jf });
            next += 1;
            match u32::from(code) {
                BPF_RET => return k,
                code if code == BPF_LD | BPF_W | BPF_ABS => {
                    value = match k {
                        NUMBER => number,
                        ARCH => arch,
                        _ => arguments[(k - ARGUMENTS) as usize / 8],
                    }
                }
                code if code == BPF_JMP | BPF_JA => next += k as usize,
                code if code == BPF_JMP | BPF_JEQ => next += branch(value == k),
                code if code == BPF_JMP | BPF_JGE => next += branch(value >= k),
                code if code == BPF_JMP | BPF_JSET => next += branch(value & k != 0),
                code => panic!("unknown instruction {code}"),
            }
        }
    }

    /// What the rules say of a call.
    fn expected(number: u32, arguments: [u32; 3]) -> u32 {
        let name = Sysno::new(number as usize).map_or("", |call| call.name());
        let holds = |(index, test): &(u32, Test)| match (*test, arguments[*index as usize]) {
            (Test::HasAnyBit(bits), value) => value & bits != 0,
            (Test::IsOneOf(values), value) => values.contains(&value),
            (Test::IsNoneOf(values), value) => !values.contains(&value),
        };
        let errno = match rules::CONDITIONAL.iter().find(|(known, _)| *known == name) {
            Some((_, refusals)) => {
                refusals.iter().find(|r| r.when.iter().all(holds)).map(|r| r.errno)
            }
            None if rules::names(rules::ALLOWED).any(|known| known == name) => None,
            None if rules::names(rules::FORBIDDEN).any(|known| known == name) => Some(libc::EPERM),
            None => Some(libc::ENOSYS),
        };
        errno.map_or(SECCOMP_RET_ALLOW, |errno| SECCOMP_RET_ERRNO | errno.cast_unsigned())
    }

    /// What the one rule of the OCI profile that matches a call says, or else its default.
    fn verdict_of_profile(profile: &Value, name: &str, arguments: [u64; 3]) -> u32 {
        let number = |value: &Value| value.as_u64().unwrap();
        let holds = |test: &Value| {
            let argument = arguments[number(&test["index"]) as usize];
            match test["op"].as_str().unwrap() {
                "SCMP_CMP_GT" => argument > number(&test["value"]),
                _ => argument & number(&test["value"]) == number(&test["valueTwo"]),
            }
        };
        let refusal = |errno: &Value| SECCOMP_RET_ERRNO | number(errno) as u32;
        let rules = profile["syscalls"].as_array().unwrap().iter();
        let matching = (rules
            .filter(|rule| rule["names"].as_array().unwrap().contains(&name.into())))
        .filter(|rule| rule["args"].as_array().unwrap().iter().all(holds));
        match Vec::from_iter(matching)[..] {
            [] => refusal(&profile["defaultErrnoRet"]),
            [rule] if rule["action"] == "SCMP_ACT_ALLOW" => SECCOMP_RET_ALLOW,
            [rule] => refusal(&rule["errnoRet"]),
            ref several => panic!("these overlap: {several:?}"),
        }
    }

    #[test]
    fn the_profile_is_short() {
        assert!(profile()["syscalls"].as_array().unwrap().len() < 130);
    }

    #[test]
    fn every_number_gets_the_verdict_of_its_rule() {
        let filter = Filter::compile();
        for number in (0..600).chain(0x4000_0000..0x4000_0010).chain([u32::MAX]) {
            let verdict = interpret(&filter, AUDIT_ARCH, number, [0; 3]);
            assert_eq!(verdict, expected(number, [0; 3]), "call {number}");
        }
    }

    #[test]
    fn a_call_of_another_architecture_kills() {
        assert_eq!(interpret(&Filter::compile(), 0x4000_0003, 1, [0; 3]), SECCOMP_RET_KILL_PROCESS);
    }

    #[test]
    fn every_name_is_a_system_call_and_has_one_rule() {
        let mut seen = std::collections::BTreeSet::new();
        let conditional = rules::CONDITIONAL.iter().map(|(name, _)| *name);
        for name in
            rules::names(rules::ALLOWED).chain(rules::names(rules::FORBIDDEN)).chain(conditional)
        {
            let on_x86 = name.parse::<syscalls::x86_64::Sysno>().is_ok();
            assert!(on_x86 || name.parse::<syscalls::aarch64::Sysno>().is_ok(), "{name}");
            assert!(seen.insert(name), "{name}");
        }
    }

    fn argument() -> impl Strategy<Value = u32> {
        prop_oneof![
            0..40_u32,
            Just(libc::AF_NETLINK as u32),
            0x5410..0x5420_u32,
            (0..32).prop_map(|bit| 1_u32 << bit),
            Just(u32::MAX)
        ]
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn arguments_decide_as_the_rules_say(arguments in [argument(), argument(), argument()]) {
            let (filter, profile) = (Filter::compile(), profile());
            for (name, _) in rules::CONDITIONAL {
                let number = name.parse::<Sysno>().unwrap().id() as u32;
                let verdict = interpret(&filter, AUDIT_ARCH, number, arguments);
                prop_assert_eq!(verdict, expected(number, arguments), "{}", name);
                let wide = arguments.map(u64::from);
                prop_assert_eq!(verdict_of_profile(&profile, name, wide), verdict, "{}", name);
                // Bits that the kernel ignores get nothing past the profile.
                let disguised = verdict_of_profile(&profile, name, wide.map(|low| low | 1 << 32));
                prop_assert!(disguised == verdict || disguised != SECCOMP_RET_ALLOW, "{}", name);
            }
        }
    }
}
