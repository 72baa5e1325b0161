//! What only the simulated tier has.

use crate::SHELL;
use crate::support::*;

/// One a line, with `⏎` for a newline. They are model-written, as an agent's would be.
const SNIPPETS: &str = include_str!("snippets.txt");

#[rustfmt::skip]
const PROJECT: [(&str, &str); 14] = [
    ("README.md", "# Shop\n\nA small shop.  \nLicense: MIT\nTODO: more\n"),
    ("package.json", "{\n  \"name\": \"shop\",\n  \"version\": \"1.2.3\",\n  \"scripts\": {\"test\": \"jest\", \"build\": \"tsc -p .\"},\n  \"dependencies\": {\"zod\": \"^3\", \"express\": \"^4\"}\n}\n"),
    ("config.ini", "# settings\nhost = shop.test\n\nport = 8080\nreport = no\n"),
    ("run.sh", "#!/bin/bash\necho \"$# arguments: $*\"\n"),
    ("src/app.py", "import os\nfrom util import old_name\n\n\ndef load(path):\n    # TODO: cache what has been read\n    with open(path) as file:\n        return old_name(file.read())\n"),
    ("src/util.py", "def old_name(text):\n\n    return text.strip()  # FIXME: unicode\n"),
    ("src/index.js", "// TODO\nexport const a = 1\n"),
    ("src/lib/deep.rs", "fn main() {}\n"),
    ("docs/guide.md", "TODO: write\n"),
    ("docs/api.md", "# API\n"),
    ("docs/old/empty", ""),
    ("data/users.csv", "id,name,mail,age\n1,ada,ada@shop.test,36\n2,bob,bob@mail.test,101\n3,cy,cy@shop.test,7\n"),
    ("data/words.txt", "pear\napple\npear\nplum\napple\npear\n"),
    ("logs/app.log", "2026-01-01 10:00 INFO start 12ms\n2026-01-01 10:01 ERROR failed 340ms\n2026-01-02 09:00 INFO retry 7ms\n"),
];

pub fn is_like_bash(snippet: &str) -> bool {
    is_like_bash_in(|world| PROJECT.iter().for_each(|(path, content)| world.write(path, content)), snippet)
}

pub fn is_like_bash_in(make_project: impl Fn(&World), snippet: &str) -> bool {
    let [real, simulated] = [false, true].map(|is_simulated| {
        let (world, script) = (SHELL.world(), snippet.replace('⏎', "\n"));
        make_project(&world);
        let mut command = world.command(if is_simulated { &GABION } else { std::path::Path::new("env") });
        let outcome = output(
            command
                .args(is_simulated.then_some(["run", "-q", "--"]).iter().flatten())
                .args(["bash", "-c", &script]),
        );
        (is_simulated && !world.sandboxes().is_empty()).then(|| world.gabion("apply").ok());
        (outcome.code, outcome.stdout, world.snapshot())
    });
    (real != simulated).then(|| println!("{snippet}\n  bash: {real:?}\n  ours: {simulated:?}")).is_none()
}

#[test]
fn files_that_real_tools_keep_are_kept() {
    let snippets = [
        r#"rm -rf "$UNSET"; echo $?; rm -r ""; echo $?; cd src; rm -rf . ./ lib/..; echo $?"#,
        r#"mv "" x; echo $?; mv README.md ""; echo $?; cp -r "" y; echo $?; chmod -R 700 ""; echo $?; find "" -delete; echo $?"#,
        "mv -n README.md config.ini; cp -n run.sh package.json; mv -t docs run.sh; cp -t docs src/*.py; mv -T docs/old new",
        "cp -r src/. docs; cp -a src copy; cp -rT data logs; cp src x; echo $?; cp README.md README.md; echo $?",
        "ln README.md hard; echo more >> hard; ln -s docs link; ln -sfn src link; ln -f run.sh run.sh; echo $?; ln -s src/app.py",
        "rm docs; echo $?; rm -v docs/old/empty; rm -d docs/old; rm -f none; echo $?; rm -rf -- data logs/; sleep 0.01s",
    ];
    assert_eq!(snippets.map(is_like_bash), [true; 6]);
    SHELL.world().run("", "echo a > a; echo b > b; mv --backup a b").exits(125).says("--backup");
}

#[test]
fn a_busy_tool_can_be_stopped_and_a_recursion_ends_only_its_command() {
    let world = SHELL.world();
    world.create("box", "");
    world.host("$GABION exec --timeout 1s box -- awk 'BEGIN { while (1) n++ }'").exits(124);
    assert_eq!(world.exec("box", "jq -n 'def f: [f]; f' || echo refused").ok(), "refused\n");
}

#[test]
fn a_tool_that_cannot_be_stopped_ends_its_sandbox_and_the_log_names_its_timeout() {
    let world = SHELL.world();
    world.create("box", "");
    world.exec("box", "echo kept > kept.txt").ok();
    world.host("$GABION exec --timeout 1s box -- awk 'BEGIN { while (1) {} }'").exits(124);
    world.host("$GABION log box").says("(--timeout 1s): the sandbox was stopped");
    world.host("$GABION diff box").says("+kept");
}

#[test]
fn the_first_tool_of_a_script_is_logged() {
    let world = SHELL.world();
    world.write("first.sh", "#!/bin/bash\nbasename a/first-tool\n");
    world
        .host("chmod +x first.sh && $GABION run -q -- ./first.sh && $GABION log --json")
        .says("a/first-tool");
}

#[test]
fn snippets_do_what_they_do_in_bash() {
    let manual = include_str!("../../../../docs/concepts/light.md");
    let different: Vec<&str> = SNIPPETS.lines().filter(|snippet| !is_like_bash(snippet)).collect();
    assert_eq!(SNIPPETS.lines().count(), 100);
    assert!(different.len() <= 10, "{different:#?}");
    assert!(manual.contains(&format!("{} give the same", 100 - different.len())), "{different:#?}");
}

#[test]
fn a_command_that_it_lacks_names_the_tier_that_has_it() {
    let world = SHELL.world();
    world.gabion("run -- python3 -V").exits(127).says("--isolation wasm");
    world
        .run("", "echo | cargo build")
        .exits(127)
        .says("cargo: command not found")
        .says("--isolation process");
    world.run("", "false; echo unreachable").exits(1).never_says("unreachable");
    world.run("", "if true; then").exits(2).says("bash: ");
    world.run("", "f() { f; }; f").exits(125).says("gave up");
}

#[test]
fn state_lasts_between_commands_and_goes_with_a_fork() {
    let world = SHELL.world();
    world.host("mkdir sub other").ok();
    world.create("box", "");
    world
        .exec(
            "box",
            "cd sub; export A=\"it's\"; B=2; list=(x 'y z'); declare -A map=([k]=v); greet() { echo hi $1; }",
        )
        .ok();
    let show = "basename $PWD; env | grep ^A=; echo $B ${list[1]} ${map[k]} ${C-none}; greet you";
    let expected = "sub\nA=it's\n2 y z v none\nhi you\n";
    assert_eq!(world.exec("box", show).ok(), expected);
    // Those of one command do not last, and nor does its `-e`.
    assert_eq!(
        world
            .host(
                "$GABION exec -w other -e A=once -e C=once box -- sh -c 'false; echo $A $C $(basename $PWD)'"
            )
            .ok(),
        "once once other\n"
    );
    world.gabion("fork box --name copy").ok();
    assert_eq!([world.exec("box", show).ok(), world.exec("copy", show).ok()], [expected; 2]);
    assert!(world.changes().is_empty());
}

#[test]
fn input_is_waited_for_only_by_a_script_that_reads_it() {
    let world = SHELL.world();
    world.write("count.sh", "wc -l\n");
    for script in [
        "cat",
        "grep -A 1 b",
        "sed -e s/x/y/ -e s/y/z/",
        "timeout 5 cat",
        "jq -Rr --arg a x .",
        "x=$(cat); echo \"$x\"",
        "while read -r l; do echo $l; done",
        "f() { sort; }; f",
    ] {
        assert_eq!(world.host(&format!("echo b | $GABION run -q -- sh -c '{script}'")).ok(), "b\n");
    }
    assert_eq!(
        world
            .host(
                "echo b | $GABION run -q -- sh -c 'sh count.sh'; echo 'echo piped' | $GABION run -q -- bash"
            )
            .ok(),
        "1\npiped\n"
    );
    // Its input stays open.
    let mut running =
        world.start("", "ls | cat; grep wc count.sh; head -n 1 count.sh; wc -l < count.sh; echo end");
    assert_eq!([(); 4].map(|()| running.line()).concat(), "wc -l\nwc -l\n1\nend\n");

    world.create("box", "");
    let typed =
        r"printf 'a=1\nif true; then\necho $a\nfi\nexit 3\necho late\n' | $GABION exec box -- bash -i";
    assert_eq!(world.host(typed).exits(3).says("box$ > > ").stdout, "1\n");
}

#[test]
fn what_was_printed_before_a_refusal_is_kept() {
    let world = SHELL.world();
    for script in [
        "echo one; echo two; ls --author; echo three",
        "for word in one two; do echo $word; done; ls --author 2>&1 | wc -l",
        "f() { echo two; echo $(ls --author) three; }; echo one; f",
    ] {
        let outcome = world.run("-q", script).exits(125).says("does not have").never_says("cancelled");
        assert_eq!(outcome.stdout, "one\ntwo\n", "{script}");
    }
    world.run("-q", "echo warning >&2; ls --author").exits(125).says("warning\n");
}
