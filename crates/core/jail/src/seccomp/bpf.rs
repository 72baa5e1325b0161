//! Compiles a table of rules into the classic BPF of seccomp(2). The program is a binary search over runs of
//! call numbers that have the same rule.

use libc::sock_filter;

/// The kernel's `AUDIT_ARCH_X86_64`.
#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: u32 = 0xc000_003e;
/// The kernel's `AUDIT_ARCH_AARCH64`.
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: u32 = 0xc000_00b7;

// These are offsets in `struct seccomp_data`.
const NUMBER_OFFSET: u32 = 0;
const ARCHITECTURE_OFFSET: u32 = 4;
const ARGUMENTS_OFFSET: u32 = 16;

/// What the kernel does with a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Allow,
    /// The call is not made, and returns this error number. The number 0 makes it seem to succeed.
    Fail(i32),
    /// The call waits for the filter's listener.
    Notify,
}

/// Tests the low 32 bits of an argument. They are all that the kernel reads of the arguments tested, so a
/// comparison of all 64 could be dodged by setting a high bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Test {
    /// The argument at this position equals this value.
    Is(u32, u32),
    /// The argument at this position differs from this value.
    IsNot(u32, u32),
    /// The argument at this position has at least one of these bits.
    HasAny(u32, u32),
}

/// The action for a call whose arguments pass all of `tests`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Case {
    tests: Vec<Test>,
    action: Action,
}

impl Case {
    pub fn new(tests: Vec<Test>, action: Action) -> Self {
        Self { tests, action }
    }
}

/// The rule for one system call. The first case whose tests all pass decides.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Rule {
    pub cases: Vec<Case>,
    pub otherwise: Action,
}

impl From<Action> for Rule {
    fn from(otherwise: Action) -> Self {
        Self { cases: Vec::new(), otherwise }
    }
}

/// A whole filter.
#[derive(Debug)]
pub(super) struct Table {
    /// Each rule with the number of its call. A later rule for a call replaces an earlier one.
    pub rules: Vec<(libc::c_long, Rule)>,
    /// The action for every call that has no rule.
    pub default: Action,
}

/// The consecutive call numbers that share a rule. A run ends where the next one begins.
struct Run<'a> {
    first: u32,
    rule: &'a Rule,
}

pub(super) fn compile(table: &Table) -> Vec<sock_filter> {
    let default = Rule::from(table.default);
    // The list goes one past the highest call, so that the last run is the default. That also covers the x32
    // numbers.
    let count = table.rules.iter().map(|(number, _)| *number as usize + 1).max().unwrap_or(0) + 1;
    let mut by_number = vec![&default; count];
    for (number, rule) in &table.rules {
        by_number[*number as usize] = rule;
    }
    let mut runs: Vec<Run<'_>> = (0..).zip(by_number).map(|(first, rule)| Run { first, rule }).collect();
    runs.dedup_by_key(|run| run.rule);

    // The architecture is checked first, because a call's number means nothing without it.
    let mut program = vec![
        load(ARCHITECTURE_OFFSET),
        jump(libc::BPF_JEQ, ARCHITECTURE, 1, 0),
        statement(libc::BPF_RET, libc::SECCOMP_RET_KILL_PROCESS),
        load(NUMBER_OFFSET),
    ];
    program.extend(compile_search(&runs));
    program
}

/// Compiles the search for the run that has the call's number, which is in the accumulator.
fn compile_search(runs: &[Run<'_>]) -> Vec<sock_filter> {
    if let [run] = runs {
        return compile_rule(run.rule);
    }
    let (low, high) = runs.split_at(runs.len() / 2);
    let low_code = compile_search(low);
    let pivot = high[0].first;
    let branch = match u8::try_from(low_code.len()) {
        Ok(distance) => vec![jump(libc::BPF_JGE, pivot, distance, 0)],
        // A conditional jump skips at most 255 instructions, so a longer one goes through an unconditional
        // jump.
        Err(_) => vec![
            jump(libc::BPF_JGE, pivot, 0, 1),
            statement(libc::BPF_JMP | libc::BPF_JA, low_code.len() as u32),
        ],
    };
    [branch, low_code, compile_search(high)].concat()
}

fn compile_rule(rule: &Rule) -> Vec<sock_filter> {
    let mut program = Vec::new();
    for Case { tests, action } in &rule.cases {
        for (position, test) in tests.iter().enumerate() {
            // A test that fails skips the remaining tests, of two instructions each, and the return.
            let rest_of_case = (2 * (tests.len() - position - 1) + 1) as u8;
            let (argument, comparison) = match *test {
                Test::Is(argument, value) => (argument, jump(libc::BPF_JEQ, value, 0, rest_of_case)),
                Test::IsNot(argument, value) => (argument, jump(libc::BPF_JEQ, value, rest_of_case, 0)),
                Test::HasAny(argument, bits) => (argument, jump(libc::BPF_JSET, bits, 0, rest_of_case)),
            };
            program.extend([load(ARGUMENTS_OFFSET + 8 * argument), comparison]);
        }
        program.push(return_action(*action));
    }
    program.push(return_action(rule.otherwise));
    program
}

fn return_action(action: Action) -> sock_filter {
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

/// Compares the accumulator with `value`, and skips one of two numbers of instructions.
fn jump(comparison: u32, value: u32, skip_if_true: u8, skip_if_false: u8) -> sock_filter {
    sock_filter { code: (libc::BPF_JMP | comparison) as u16, jt: skip_if_true, jf: skip_if_false, k: value }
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
        let mut at = 0;
        let mut accumulator = 0;
        loop {
            let step = program[at];
            let branch = |taken: bool| usize::from(if taken { step.jt } else { step.jf });
            at += 1 + match step.code {
                0x20 => {
                    accumulator = data[step.k as usize / 4];
                    0
                }
                0x05 => step.k as usize,
                0x15 => branch(accumulator == step.k),
                0x35 => branch(accumulator >= step.k),
                0x45 => branch(accumulator & step.k != 0),
                0x06 => return step.k,
                other => panic!("unknown instruction {other:#x}"),
            };
        }
    }

    /// Returns what the table says of a call, without compiling it.
    fn meaning(table: &Table, number: u32, arguments: [u64; 6]) -> u32 {
        let passes = |test: &Test| match *test {
            Test::Is(argument, value) => arguments[argument as usize] as u32 == value,
            Test::IsNot(argument, value) => arguments[argument as usize] as u32 != value,
            Test::HasAny(argument, bits) => arguments[argument as usize] as u32 & bits != 0,
        };
        let rule = table.rules.iter().rfind(|(known, _)| *known == i64::from(number));
        let action = rule.map_or(table.default, |(_, rule)| {
            rule.cases
                .iter()
                .find(|case| case.tests.iter().all(passes))
                .map_or(rule.otherwise, |case| case.action)
        });
        return_action(action).k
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
            (0..6_u32, 0..20_u32).prop_map(|(argument, value)| Test::IsNot(argument, value)),
            (0..6_u32, 0..20_u32).prop_map(|(argument, bits)| Test::HasAny(argument, bits)),
        ];
        let case = (prop::collection::vec(test, 1..3), action())
            .prop_map(|(tests, action)| Case::new(tests, action));
        let cases = prop::collection::vec(case, 0..3);
        let rule = (cases, action()).prop_map(|(cases, otherwise)| Rule { cases, otherwise });
        (prop::collection::vec((0..500_i64, rule), 0..200), action())
            .prop_map(|(rules, default)| Table { rules, default })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(4), ..ProptestConfig::default() })]

        #[test]
        fn a_program_means_what_its_table_says(random in table(), arguments in arguments()) {
            for table in [random, rules::allow_list(), rules::audited(Confinement { kernel: crate::Kernel::Host, users: Users::Pretended, forbid_set_id: true, visible_cores: Some(1) })] {
                let program = compile(&table);
                for number in (0..520).chain([0x4000_0000, 0x4000_003b, u32::MAX]) {
                    prop_assert_eq!(run(&program, ARCHITECTURE, number, arguments), meaning(&table, number, arguments));
                }
            }
        }

        #[test]
        fn no_argument_opens_what_is_closed(mut arguments in arguments(), number in 0..520_u32) {
            let program = compile(&rules::audited(Confinement { kernel: crate::Kernel::Host, users: Users::One, forbid_set_id: false, visible_cores: None }));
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
