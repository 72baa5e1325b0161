//! What the user reads: banners, summaries, reviews and errors, word for word. CONTRIBUTING.md says how to
//! renew a transcript.

use insta::assert_snapshot;
use insta::internals::SettingsBindDropGuard;

use crate::secret_contents::token;
use crate::support::network::Upstream;
use crate::support::*;

/// What differs between runs or between hosts, and what a transcript has in its place.
const FILTERS: [(&str, &str); 4] = [
    (r"(?m)^(gabion: exited [0-9]+ after )[0-9.hms]+", "${1}[time]"),
    (r"(?m)^ +no cgroup, so it limits .*\n", ""),
    (r"> [0-9]{10} [+-][0-9]{4}", "> [date]"),
    (r"\b([0-9a-f]{40}|[0-9a-f]{10})\b", "[id]"),
];

/// A terminal session on the host: each command, its output and its exit status.
struct Transcript {
    world: World,
    text: String,
    /// The filters apply to this thread's snapshots for as long as this lives.
    _filters: SettingsBindDropGuard,
}

/// Another tier or an image has a banner of its own, and other programs.
fn is_default_sandbox() -> bool {
    *TIER == "process" && !is_in_image()
}

impl Transcript {
    /// Starts in a small repository. It is `None` where the transcripts do not apply.
    fn start() -> Option<Self> {
        if is_default_sandbox() { Some(Self::of(World::with_repository())) } else { None }
    }

    fn of(world: World) -> Self {
        let mut settings = insta::Settings::clone_current();
        for (pattern, replacement) in FILTERS {
            settings.add_filter(pattern, replacement);
        }
        Self { world, text: String::new(), _filters: settings.bind_to_scope() }
    }

    /// Runs a line of shell, and records both of its streams together, as a terminal shows them. A workload
    /// that prints should run with `-q`, so that nothing depends on whether it or the banner comes first.
    fn enter(&mut self, line: &str) {
        let outcome = self.world.host(&format!(r#"exec 2>&1; gabion() {{ "$GABION" "$@"; }}; {line}"#));
        let output = outcome.stdout.replace(self.world.root.to_str().unwrap(), "[scratch]");
        self.text.push_str(&format!("$ {line}\n{output}[exit {}]\n", outcome.code));
    }
}

#[test]
fn the_banner_of_a_plain_run() {
    let Some(mut shell) = Transcript::start() else { return };
    shell.enter("gabion run --name demo -- true");
    assert_snapshot!(shell.text, @"
    $ gabion run --name demo -- true
    gabion: demo: process isolation, changes held for review, no network
    gabion: exited 0 after [time]: 1 command
            no changes to the project
    [exit 0]
    ");
}

#[test]
fn the_banner_lists_the_network_rules() {
    let Some(mut shell) = Transcript::start() else { return };
    shell.enter("gabion run --name demo --allow site.test --allow '*.docs.test:443' -- true");
    assert_snapshot!(shell.text, @"
    $ gabion run --name demo --allow site.test --allow '*.docs.test:443' -- true
    gabion: demo: process isolation, changes held for review, network site.test, *.docs.test:443
    gabion: exited 0 after [time]: 1 command
            no changes to the project
    [exit 0]
    ");
}

#[test]
fn the_banner_names_hidden_and_redacted_files() {
    let Some(mut shell) = Transcript::start() else { return };
    shell.world.host("echo PASSWORD=made-up-secret > .env; echo notes > private.txt").ok();
    shell.world.write("client.py", format!("call(\"{}\")\n", token()));
    shell.enter("gabion run --name demo --hide private.txt -- true");
    shell.enter("gabion run -q --hide private.txt -- sh -c 'ls -A; cat client.py'");
    assert_snapshot!(shell.text, @r#"
    $ gabion run --name demo --hide private.txt -- true
    gabion: demo: process isolation, changes held for review, no network, .env, private.txt hidden, client.py redacted
    gabion: exited 0 after [time]: 1 command
            no changes to the project
    [exit 0]
    $ gabion run -q --hide private.txt -- sh -c 'ls -A; cat client.py'
    .git
    client.py
    file
    outer
    sub
    call("REDACTED")
    [exit 0]
    "#);
}

#[test]
fn the_banner_says_that_live_mode_writes_to_the_project() {
    let Some(mut shell) = Transcript::start() else { return };
    shell.enter("gabion run --name demo --workspace-mode live -- touch new");
    shell.enter("git status --short");
    assert_snapshot!(shell.text, @"
    $ gabion run --name demo --workspace-mode live -- touch new
    gabion: demo: process isolation, changes go straight to the project, no network
    gabion: exited 0 after [time]: 1 command
            1 added
            these are in the project already
    [exit 0]
    $ git status --short
    ?? new
    [exit 0]
    ");
}

#[test]
fn an_agent_with_no_key_is_told_how_to_get_one() {
    let Some(mut shell) = Transcript::start() else { return };
    shell.world.host("echo '#!/bin/sh' > ~/bin/claude; chmod +x ~/bin/claude").ok();
    shell.enter("gabion run --name demo -- claude");
    assert_snapshot!(shell.text, @"
    $ gabion run --name demo -- claude
    gabion: claude has no key, and Gabion never uses its login on the host
            fix: log in once with `gabion login claude`, or set ANTHROPIC_AUTH_TOKEN or ANTHROPIC_API_KEY or CLAUDE_CODE_OAUTH_TOKEN
    gabion: demo: process isolation, changes held for review, network @claude
    gabion: exited 0 after [time]: 1 command
            no changes to the project
    [exit 0]
    ");
}

#[test]
fn a_run_with_no_changes_leaves_nothing_to_review() {
    let Some(mut shell) = Transcript::start() else { return };
    shell.enter("gabion run --name demo -- sh -c 'exit 3'");
    shell.enter("gabion diff");
    shell.enter("gabion apply");
    assert_snapshot!(shell.text, @"
    $ gabion run --name demo -- sh -c 'exit 3'
    gabion: demo: process isolation, changes held for review, no network
    gabion: exited 3 after [time]: 1 command
            no changes to the project
    [exit 3]
    $ gabion diff
    gabion: no sandbox of this project has changes
    [exit 0]
    $ gabion apply
    gabion: there is nothing to apply
    [exit 0]
    ");
}

#[test]
fn changes_are_summed_up_shown_applied_and_undone() {
    let Some(mut shell) = Transcript::start() else { return };
    shell.enter("gabion run --name demo -- sh -c 'echo hello > new; echo b > sub/inner; rm outer'");
    shell.enter("gabion diff");
    shell.enter("gabion apply");
    shell.enter("git status --short");
    shell.enter("gabion undo");
    shell.enter("git status --short");
    assert_snapshot!(shell.text, @"
    $ gabion run --name demo -- sh -c 'echo hello > new; echo b > sub/inner; rm outer'
    gabion: demo: process isolation, changes held for review, no network
    gabion: exited 0 after [time]: 2 commands
            1 deleted, 1 changed, 1 added
            next: gabion diff demo, gabion apply demo, or gabion rm --force demo
    [exit 0]
    $ gabion diff
    gabion: demo: 1 deleted, 1 changed, 1 added
    deleted   outer
    modified  sub/inner
    added     new

    diff --git a/outer b/outer
    deleted file mode 100644
    --- a/outer
    +++ /dev/null
    @@ -1,1 +0,0 @@
    -a
    diff --git a/sub/inner b/sub/inner
    --- a/sub/inner
    +++ b/sub/inner
    @@ -1,1 +1,1 @@
    -a
    +b
    diff --git a/new b/new
    new file mode 100644
    --- /dev/null
    +++ b/new
    @@ -0,0 +1,1 @@
    +hello
    [exit 0]
    $ gabion apply
    deleted   outer
    modified  sub/inner
    added     new
    gabion: demo: applied 3 changes, and removed the sandbox; to take it back: gabion undo
    [exit 0]
    $ git status --short
     D outer
     M sub/inner
    ?? new
    [exit 0]
    $ gabion undo
    removed   new
    restored  outer
    restored  sub/inner
    gabion: undid the apply of demo: 3 files
            the changes are in the sandbox again: gabion diff demo
    [exit 0]
    $ git status --short
    [exit 0]
    ");
}

#[test]
fn commits_are_summed_up_shown_and_applied() {
    let Some(mut shell) = Transcript::start() else { return };
    // Only some versions of git start their maintenance after a commit, which would change the count of commands.
    shell.world.host("git config maintenance.auto false").ok();
    shell.enter("gabion run --name demo -- sh -c 'echo b > outer; git commit -qam Second'");
    shell.enter("gabion diff");
    shell.enter("gabion apply");
    shell.enter("git log --format=%s");
    assert_snapshot!(shell.text, @"
    $ gabion run --name demo -- sh -c 'echo b > outer; git commit -qam Second'
    gabion: demo: process isolation, changes held for review, no network
    gabion: exited 0 after [time]: 2 commands
            1 changed, 1 commit
            next: gabion diff demo, gabion apply demo, or gabion rm --force demo
    [exit 0]
    $ gabion diff
    gabion: demo: 1 changed, 1 commit
    modified  outer
    branch    main: 1 new commit
    commit      [id] Second

    diff --git a/outer b/outer
    --- a/outer
    +++ b/outer
    @@ -1,1 +1,1 @@
    -a
    +b
    #
    # commit [id] (main)
    #     tree [id]
    #     parent [id]
    #     author Test <test@example.test> [date]
    #     committer Test <test@example.test> [date]
    #
    #     Second
    # diff --git a/outer b/outer
    # --- a/outer
    # +++ b/outer
    # @@ -1,1 +1,1 @@
    # -a
    # +b
    [exit 0]
    $ gabion apply
    modified  outer
    branch    main: 1 new commit
    gabion: demo: applied 1 change and 1 commit, and removed the sandbox; to take it back: gabion undo
    [exit 0]
    $ git log --format=%s
    Second
    start
    [exit 0]
    ");
}

#[test]
fn files_that_would_run_on_the_host_are_held_back() {
    let Some(mut shell) = Transcript::start() else { return };
    shell.enter("gabion run --name demo -- sh -c 'echo b > outer; echo true > .envrc; echo true > .git/hooks/pre-commit'");
    shell.enter("gabion diff");
    shell.enter("gabion apply");
    shell.enter("gabion apply demo -- .envrc");
    assert_snapshot!(shell.text, @"
    $ gabion run --name demo -- sh -c 'echo b > outer; echo true > .envrc; echo true > .git/hooks/pre-commit'
    gabion: demo: process isolation, changes held for review, no network
    gabion: exited 0 after [time]: 1 command
            1 changed; 2 held back (.envrc, .git/hooks/pre-commit)
            next: gabion diff demo, gabion apply demo, or gabion rm --force demo
    [exit 0]
    $ gabion diff
    gabion: demo: 1 changed, 2 held back
    added     .envrc  (held back: a shell loads it at start)
    added     .git/hooks/pre-commit  (held back: git runs or obeys it)
    modified  outer

    # diff --git a/.envrc b/.envrc
    # new file mode 100644
    # --- /dev/null
    # +++ b/.envrc
    # @@ -0,0 +1,1 @@
    # +true
    # diff --git a/.git/hooks/pre-commit b/.git/hooks/pre-commit
    # new file mode 100644
    # --- /dev/null
    # +++ b/.git/hooks/pre-commit
    # @@ -0,0 +1,1 @@
    # +true
    diff --git a/outer b/outer
    --- a/outer
    +++ b/outer
    @@ -1,1 +1,1 @@
    -a
    +b
    [exit 0]
    $ gabion apply
    modified  outer
    gabion: demo: applied 1 change; to take it back: gabion undo
            held back, as a shell loads it at start; to take it: gabion apply demo -- .envrc
            held back, as git runs or obeys it; to take it: gabion apply demo -- .git/hooks/pre-commit
    [exit 0]
    $ gabion apply demo -- .envrc
    added     .envrc
    gabion: demo: applied 1 change; to take it back: gabion undo
            held back, as git runs or obeys it; to take it: gabion apply demo -- .git/hooks/pre-commit
    [exit 0]
    ");
}

#[test]
fn apply_leaves_a_conflict_alone_until_it_is_settled() {
    let Some(mut shell) = Transcript::start() else { return };
    shell.enter("gabion run --name demo -q -- sh -c 'echo sandbox > outer; touch new'");
    shell.enter("echo host > outer");
    shell.enter("gabion apply");
    shell.enter("cat outer");
    shell.enter("gabion apply demo --prefer sandbox -- outer");
    shell.enter("cat outer");
    assert_snapshot!(shell.text, @"
    $ gabion run --name demo -q -- sh -c 'echo sandbox > outer; touch new'
    [exit 0]
    $ echo host > outer
    [exit 0]
    $ gabion apply
    added     new
    gabion: demo: applied 1 change; to take it back: gabion undo
            conflict: outer changed on the host meanwhile, and was left alone; the sandbox's version is outer.gabion-demo
            to settle one: gabion apply demo --prefer host|sandbox -- PATH
            to merge texts by hand: gabion apply demo --markers, or --tool
    [exit 125]
    $ cat outer
    host
    [exit 0]
    $ gabion apply demo --prefer sandbox -- outer
    modified  outer
    gabion: demo: applied 1 change, and removed the sandbox; to take it back: gabion undo
    [exit 0]
    $ cat outer
    sandbox
    [exit 0]
    ");
}

#[test]
fn undo_refuses_to_overwrite_a_later_edit() {
    let Some(mut shell) = Transcript::start() else { return };
    shell.enter("gabion run --name demo -q --apply -- sh -c 'echo sandbox > outer'");
    shell.enter("echo later > outer");
    shell.enter("gabion undo");
    assert_snapshot!(shell.text, @"
    $ gabion run --name demo -q --apply -- sh -c 'echo sandbox > outer'
    gabion: demo: applied 1 change, and removed the sandbox; to take it back: gabion undo
    [exit 0]
    $ echo later > outer
    [exit 0]
    $ gabion undo
    gabion: nothing was undone, because these have changed since the apply, or are in use: outer
            fix: to leave them as they are and undo the rest: gabion undo --keep-edited
    [exit 125]
    ");
}

#[test]
fn the_summary_names_a_blocked_host() {
    if !is_default_sandbox() {
        return;
    }
    let Some((world, _upstream)) = Upstream::start() else { return };
    let mut shell = Transcript::of(world);
    shell.enter("gabion run --name demo -- curl -s http://site.test");
    assert_snapshot!(shell.text, @"
    $ gabion run --name demo -- curl -s http://site.test
    gabion: demo: process isolation, changes held for review, no network
    gabion: exited 7 after [time]: 1 command, 1 blocked (site.test:80)
            to let that through, add: --allow site.test
            no changes to the project
    [exit 7]
    ");
}

#[test]
fn the_summary_names_files_left_outside_the_project() {
    let Some(mut shell) = Transcript::start() else { return };
    shell.enter("gabion run --name demo -- sh -c 'echo hello > ~/report.txt'");
    assert_snapshot!(shell.text, @"
    $ gabion run --name demo -- sh -c 'echo hello > ~/report.txt'
    gabion: demo: process isolation, changes held for review, no network
    gabion: exited 0 after [time]: 1 command
            1 file left outside the project: [scratch]/home/report.txt
            kept for 7d: gabion cp demo:[scratch]/home/report.txt .
            no changes to the project
    [exit 0]
    ");
}

#[test]
fn a_bad_value_of_a_flag_is_named_with_its_fix() {
    let Some(mut shell) = Transcript::start() else { return };
    shell.enter("gabion run --memory lots -- true");
    shell.enter("gabion run --timeout soon -- true");
    shell.enter("gabion run --allow https://site.test/page -- true");
    shell.enter("gabion run --mount ~/missing -- true");
    assert_snapshot!(shell.text, @"
    $ gabion run --memory lots -- true
    gabion: --memory: `lots` is not a size
            fix: write a number and a unit, such as 512m, 2g or 2GiB
    [exit 125]
    $ gabion run --timeout soon -- true
    gabion: --timeout: `soon` is not a duration
            fix: write a number and a unit, such as 90s, 5m or 1h30m
    [exit 125]
    $ gabion run --allow https://site.test/page -- true
    gabion: --allow: `https://site.test/page` is not a network rule: it is a URL
            fix: give the host alone: site.test, or with a path: site.test/PATH/**
    [exit 125]
    $ gabion run --mount ~/missing -- true
    gabion: cannot mount [scratch]/home/missing: No such file or directory
            fix: name a file or directory that exists, by a path that no link of the project leads out of
    [exit 125]
    ");
}

#[test]
fn a_command_that_cannot_start_is_named() {
    let Some(mut shell) = Transcript::start() else { return };
    shell.enter("gabion run -q -- no-such-program");
    shell.enter("gabion run -q -- ./outer");
    assert_snapshot!(shell.text, @"
    $ gabion run -q -- no-such-program
    gabion: no-such-program: command not found
            fix: if the host has it, `gabion why PATH` says how to show it to the sandbox
    [exit 127]
    $ gabion run -q -- ./outer
    gabion: cannot run ./outer: Permission denied
    [exit 126]
    ");
}

#[test]
fn a_name_that_is_unknown_taken_or_missing_is_an_error() {
    let Some(mut shell) = Transcript::start() else { return };
    shell.enter("gabion run --name demo -q -- touch one");
    shell.enter("gabion apply dmeo");
    shell.enter("gabion run --name demo -- true");
    shell.enter("gabion run --name other -q -- touch two");
    shell.enter("gabion apply");
    assert_snapshot!(shell.text, @"
    $ gabion run --name demo -q -- touch one
    [exit 0]
    $ gabion apply dmeo
    gabion: there is no sandbox called dmeo
            fix: did you mean demo?
    [exit 125]
    $ gabion run --name demo -- true
    gabion: a sandbox called demo exists
            fix: choose another name, or remove it: gabion rm demo
    [exit 125]
    $ gabion run --name other -q -- touch two
    [exit 0]
    $ gabion apply
    gabion: several sandboxes have changes: demo, other
            fix: name one, such as the latest: gabion apply other
    [exit 125]
    ");
}

#[test]
fn undo_needs_an_apply() {
    let Some(mut shell) = Transcript::start() else { return };
    shell.enter("gabion undo");
    assert_snapshot!(shell.text, @"
    $ gabion undo
    gabion: there is no apply in this project to undo
            fix: an apply can be undone for 7 days
    [exit 125]
    ");
}

#[test]
fn the_home_directory_is_refused_as_a_project() {
    let Some(mut shell) = Transcript::start() else { return };
    shell.enter("cd; gabion run -- true");
    assert_snapshot!(shell.text, @"
    $ cd; gabion run -- true
    gabion: the workspace would be [scratch]/home, with your whole home directory in it
            fix: change to a project first, or use --workspace-mode none; if you mean it, say --workspace [scratch]/home
    [exit 125]
    ");
}

#[test]
fn a_mistake_in_the_settings_is_named_with_its_line() {
    let Some(mut shell) = Transcript::start() else { return };
    shell.world.host("mkdir -p ~/.config/gabion").ok();
    shell.enter(r#"echo 'alow = ["site.test"]' > ~/.config/gabion/config.toml"#);
    shell.enter("gabion run -- true");
    assert_snapshot!(shell.text, @r#"
    $ echo 'alow = ["site.test"]' > ~/.config/gabion/config.toml
    [exit 0]
    $ gabion run -- true
    gabion: [scratch]/home/.config/gabion/config.toml:1: unknown key `alow`
            fix: did you mean `allow`?
    [exit 125]
    "#);
}
