//! Compiles a table of rules into classic BPF: a binary search over runs of call numbers.

use libc::sock_filter;

#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: u32 = 0xc000_00b7;

// Offsets in `struct seccomp_data`.
const NUMBER_AT: u32 = 0;
const ARCHITECTURE_AT: u32 = 4;
const ARGUMENTS_AT: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Allow,
    Fail(i32),
    Notify,
}

/// Tests the low 32 bits of an argument. They are all that the kernel reads of the arguments tested, so a
/// comparison of all 64 could be dodged by setting a high bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Test {
    Is(u32, u32),
    HasAny(u32, u32),
}

/// The first case whose tests all pass decides.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Rule {
    pub cases: Vec<(Vec<Test>, Action)>,
    pub otherwise: Action,
}

impl From<Action> for Rule {
    fn from(otherwise: Action) -> Self {
        Self { cases: Vec::new(), otherwise }
    }
}

#[derive(Debug)]
pub(super) struct Table {
    /// A later rule for a call replaces an earlier one.
    pub rules: Vec<(libc::c_long, Rule)>,
    pub default: Action,
}

pub(super) fn compile(table: &Table) -> Vec<sock_filter> {
    let default = Rule::from(table.default);
    // One past the highest call, so that the last run is the default. That also covers the x32 numbers.
    let count = table.rules.iter().map(|(number, _)| *number as usize + 1).max().unwrap_or(0) + 1;
    let mut by_number = vec![&default; count];
    for (number, rule) in &table.rules {
        by_number[*number as usize] = rule;
    }
    let mut runs: Vec<(u32, &Rule)> = (0..).zip(by_number).collect();
    runs.dedup_by_key(|(_, rule)| *rule);

    let mut program = vec![
        load(ARCHITECTURE_AT),
        jump(libc::BPF_JEQ, ARCHITECTURE, 1, 0),
        statement(libc::BPF_RET, libc::SECCOMP_RET_KILL_PROCESS),
        load(NUMBER_AT),
    ];
    program.extend(search(&runs));
    program
}

fn search(runs: &[(u32, &Rule)]) -> Vec<sock_filter> {
    if let [(_, rule)] = runs {
        return decide(rule);
    }
    let (low, high) = runs.split_at(runs.len() / 2);
    let (below, from) = (search(low), high[0].0);
    let branch = match u8::try_from(below.len()) {
        Ok(distance) => vec![jump(libc::BPF_JGE, from, distance, 0)],
        Err(_) => {
            vec![jump(libc::BPF_JGE, from, 0, 1), statement(libc::BPF_JMP | libc::BPF_JA, below.len() as u32)]
        }
    };
    [branch, below, search(high)].concat()
}

fn decide(rule: &Rule) -> Vec<sock_filter> {
    let mut program = Vec::new();
    for (tests, action) in &rule.cases {
        for (position, test) in tests.iter().enumerate() {
            let (comparison, argument, value) = match *test {
                Test::Is(argument, value) => (libc::BPF_JEQ, argument, value),
                Test::HasAny(argument, bits) => (libc::BPF_JSET, argument, bits),
            };
            let rest_of_case = 2 * (tests.len() - position - 1) + 1;
            program
                .extend([load(ARGUMENTS_AT + 8 * argument), jump(comparison, value, 0, rest_of_case as u8)]);
        }
        program.push(finish(*action));
    }
    program.push(finish(rule.otherwise));
    program
}

fn finish(action: Action) -> sock_filter {
    let value = match action {
        Action::Allow => libc::SECCOMP_RET_ALLOW,
        Action::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
        Action::Notify => libc::SECCOMP_RET_USER_NOTIF,
    };
    statement(libc::BPF_RET, value)
}

fn load(offset: u32) -> sock_filter {
    statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset)
}

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn jump(comparison: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: (libc::BPF_JMP | comparison) as u16, jt, jf, k }
}

#[cfg(test)]
mod tests {
    use super::super::rules;
    use super::*;
    use crate::{Confinement, Users};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// Runs a program as the kernel would.
    fn run(program: &[sock_filter], architecture: u32, number: u32, arguments: [u64; 6]) -> u32 {
        let mut data = vec![number, architecture, 0, 0];
        data.extend(arguments.iter().flat_map(|argument| [*argument as u32, (argument >> 32) as u32]));
        let (mut at, mut held) = (0, 0);
        loop {
            let step = program[at];
            let branch = |taken: bool| usize::from(if taken { step.jt } else { step.jf });
            at += 1 + match step.code {
                0x20 => {
                    held = data[step.k as usize / 4];
                    0
                }
                0x05 => step.k as usize,
                0x15 => branch(held == step.k),
                0x35 => branch(held >= step.k),
                0x45 => branch(held & step.k != 0),
                0x06 => return step.k,
                other => panic!("unknown instruction {other:#x}"),
            };
        }
    }

    fn meaning(table: &Table, number: u32, arguments: [u64; 6]) -> u32 {
        let passes = |test: &Test| match *test {
            Test::Is(argument, value) => arguments[argument as usize] as u32 == value,
            Test::HasAny(argument, bits) => arguments[argument as usize] as u32 & bits != 0,
        };
        let rule = table.rules.iter().rfind(|(known, _)| *known == i64::from(number));
        let action = rule.map_or(table.default, |(_, rule)| {
            rule.cases
                .iter()
                .find(|(tests, _)| tests.iter().all(passes))
                .map_or(rule.otherwise, |case| case.1)
        });
        finish(action).k
    }

    fn arguments() -> impl Strategy<Value = [u64; 6]> {
        let low = prop_oneof![
            0..20_u32,
            (0..32_u32).prop_map(|bit| 1 << bit),
            Just(libc::TIOCSTI as u32),
            any::<u32>()
        ];
        prop::array::uniform6(
            (low, any::<u32>()).prop_map(|(low, high)| u64::from(high) << 32 | u64::from(low)),
        )
    }

    fn table() -> impl Strategy<Value = Table> {
        let action = || prop_oneof![Just(Action::Allow), Just(Action::Notify), (1..5).prop_map(Action::Fail)];
        let test = prop_oneof![
            (0..6_u32, 0..20_u32).prop_map(|(argument, value)| Test::Is(argument, value)),
            (0..6_u32, 0..20_u32).prop_map(|(argument, bits)| Test::HasAny(argument, bits)),
        ];
        let cases = prop::collection::vec((prop::collection::vec(test, 1..3), action()), 0..3);
        let rule = (cases, action()).prop_map(|(cases, otherwise)| Rule { cases, otherwise });
        (prop::collection::vec((0..500_i64, rule), 0..200), action())
            .prop_map(|(rules, default)| Table { rules, default })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(4), ..ProptestConfig::default() })]

        #[test]
        fn a_program_means_what_its_table_says(random in table(), arguments in arguments()) {
            for table in [random, rules::allow_list(), rules::audited(Confinement { kernel: crate::Kernel::Host, users: Users::Pretended, forbid_set_id: true })] {
                let program = compile(&table);
                for number in (0..520).chain([0x4000_0000, 0x4000_003b, u32::MAX]) {
                    prop_assert_eq!(run(&program, ARCHITECTURE, number, arguments), meaning(&table, number, arguments));
                }
            }
        }

        #[test]
        fn no_argument_opens_what_is_closed(mut arguments in arguments(), number in 0..520_u32) {
            let program = compile(&rules::audited(Confinement { kernel: crate::Kernel::Host, users: Users::One, forbid_set_id: false }));
            let allowed = |number: i64, arguments| run(&program, ARCHITECTURE, number as u32, arguments) == libc::SECCOMP_RET_ALLOW;
            prop_assert!(allowed(libc::SYS_read, arguments));
            for closed in [libc::SYS_mount, libc::SYS_bpf, libc::SYS_keyctl, libc::SYS_io_uring_setup, libc::SYS_setns, libc::SYS_clone3] {
                prop_assert!(!allowed(closed, arguments));
            }
            prop_assert!(!allowed(i64::from(number) | 0x4000_0000, arguments));
            prop_assert_eq!(run(&program, 0x4000_0003, number, arguments), libc::SECCOMP_RET_KILL_PROCESS);
            arguments[0] |= libc::CLONE_NEWUSER as u64;
            prop_assert!(!allowed(libc::SYS_clone, arguments) && !allowed(libc::SYS_unshare, arguments));
            arguments[1] = arguments[1] << 32 | libc::TIOCSTI;
            prop_assert!(!allowed(libc::SYS_ioctl, arguments));
        }
    }
}
