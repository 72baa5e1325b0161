//! Each option that a real tool's help lists does the same in the simulated shell, or ends the script with an error.

use std::collections::BTreeSet;

use crate::SHELL;
use crate::shell::is_like_bash_in;
use crate::support::*;

const TABLE: &str = include_str!("../../../tiers/shell/data/options.txt");
/// Each line is `TOOL OPTION: SCRIPT`, or `TOOL: SCRIPT`. The script is run with each spelling of the option in the place of
/// `§`. They are model-written.
const CASES: &str = include_str!("options.txt");
const FILES: &str = r#"mkdir -p d/sub/deep d/empty e
printf 'pear\nApple\n\n\n\tTabbed  line\npear\nplum tree\napple\n' > a
printf 'pear\napple\nfig\n' > b
printf '10\n9\n-3\n2.5\n1e2\n9\n' > n
printf 'id,name,age\n1,ada,36\n2,bob,101\nno commas\n3,cy,7\n' > c
printf '1 one\n2 two\n4 four\n' > s1
printf '1 eins\n3 drei\n4 vier\n' > s2
printf 'a\na\nA\nb\nc x\nd x\ne\ne\n' > u
printf 'b\0a\0c\0a\0' > z
printf 'the quick brown fox jumps over the lazy dog, and then it runs far away into the woods again today\n' > w
printf '{"b": [1, 2, {"c": "é"}], "a": "text"}\n' > j
printf 'pear\n' > d/one.txt; printf 'fig\npear\n' > d/sub/two.md; printf 'x\n' > d/sub/deep/three.txt; : > d/zero; : > .hidden; : > 'd/.dot'
printf '#!/bin/sh\necho ran\n' > x; chmod 755 x; ln -s a l; ln -s d dl; ln -s none broken
touch -d '2020-01-02 03:04:05' a; touch -d '2021-01-02 03:04:05' b; touch -d '2019-01-02 03:04:05' n
"#;

struct Section {
    tools: Vec<&'static str>,
    is_checked: bool,
    /// The spellings of each.
    options: Vec<Vec<&'static str>>,
}

fn sections() -> Vec<Section> {
    let mut sections = Vec::new();
    for section in TABLE.split("\n[[").skip(1) {
        let (tools, rest) = section.split_once("]]").unwrap();
        let spellings = |line: &'static str| {
            line.split(' ').filter(|word| word.starts_with('-') && *word != "-").collect()
        };
        sections.push(Section {
            tools: tools.split(' ').collect(),
            is_checked: !rest.starts_with(" no-options"),
            options: rest.lines().skip(1).filter(|line| line.starts_with('-')).map(spellings).collect(),
        });
    }
    sections
}

fn cases_of(subject: &str) -> Vec<&'static str> {
    CASES.lines().filter_map(|line| line.strip_prefix(subject)?.strip_prefix(": ")).collect()
}

#[test]
fn each_option_that_it_has_does_what_the_real_one_does() {
    let mut scripts = Vec::new();
    for Section { tools, options, .. } in sections() {
        scripts.extend(cases_of(tools[0]).into_iter().map(str::to_owned));
        for spellings in options {
            let cases = cases_of(&format!("{} {}", tools[0], spellings[0]));
            assert!(!cases.is_empty(), "{} {} has no case", tools[0], spellings[0]);
            for spelling in spellings {
                scripts.extend(cases.iter().map(|case| case.replace('§', spelling)));
            }
        }
    }
    let original = World::new();
    original.host(FILES).ok();
    let copy = |world: &World| drop(world.host(&format!("cp -a {}/. .", original.project.display())).ok());
    let different: Vec<&String> = scripts.iter().filter(|script| !is_like_bash_in(copy, script)).collect();
    println!("{} scripts", scripts.len());
    assert_eq!(different, [""; 0]);
}

#[test]
fn each_other_option_of_the_real_tool_is_an_error() {
    let (world, mut refused) = (SHELL.world(), 0);
    for Section { tools, options, .. } in sections().into_iter().filter(|section| section.is_checked) {
        let help = world.host(&format!("bash -c 'command -v {0} && {0} --help' 2>&1 || true", tools[0])).ok();
        assert!(!help.is_empty(), "this machine lacks {}", tools[0]);
        let mut listed = BTreeSet::new();
        for word in help.split(|found: char| !found.is_ascii_alphanumeric() && found != '-') {
            let name = word.trim_start_matches('-');
            let is_option =
                word.starts_with("--") || (word.starts_with('-') && (name.len() == 1 || tools[0] == "find"));
            if is_option && name.starts_with(char::is_alphabetic) {
                listed.insert(word);
            }
        }
        for option in listed {
            if !["--help", "--version"].contains(&option)
                && !options.iter().flatten().any(|known| *known == option)
            {
                let script = format!("{} {option} 1 || true; echo went on", tools[0]);
                world.run("-q --rm", &script).exits(125).says("does not have").never_says("went on");
                refused += 1;
            }
        }
    }
    println!("{refused} options are refused");
}

#[test]
fn a_construct_that_it_would_get_wrong_ends_the_script() {
    let world = SHELL.world();
    world.write("loop.sh", "for i in {1..20000}; do :; done\n");
    world.write("latin", b"caf\xe9\n");
    for script in [
        "echo {1..300}{1..400} | wc -w",
        "bash loop.sh",
        "echo $(stat -c %i latin)",
        "xargs grep --odd < loop.sh",
        "find . -exec /usr/bin/head -z {} +",
        "seq 200000 | tail -1",
        "yes | head -20000 | wc -l",
        "head -c 2000000 /dev/zero | wc -c",
        "umask 077",
        "expr 2 + 3 \\* 4",
        r"printf 'a\x00b' | wc -c",
        "test latin -ef latin",
        "grep -lc a latin",
        "du -sh .",
        "echo $(date -d '2024-01-01 + 1 month')",
        "[[ latin -nt none ]]",
        "grep -E 'a|{' loop.sh",
        r#"awk '{print | "sort"}' loop.sh"#,
    ] {
        let outcome = world.run("-q", &format!("{script} || true; touch went-on"));
        outcome.exits(125).says("does not have").says("--isolation process");
        assert!(world.sandboxes().is_empty(), "{script}");
    }
    world.run("-q", "sed s/c/C/ latin || true").exits(125).says("not UTF-8");
    world.run("-q", "echo 1+1 | bc").exits(127).says("--isolation process");
}
