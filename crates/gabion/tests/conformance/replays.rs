//! What becomes of a sandbox's commits when the user has moved their branch, and what `diff` shows of commits.

use crate::support::*;

const CLEAN: &str = "git status --short; git fsck --strict --no-dangling";

#[test]
fn three_agents_work_lands_on_one_branch_with_a_clean_tree() {
    let world = World::with_repository();
    for (name, line) in [("one", 2), ("two", 10), ("three", 19)] {
        let commit =
            format!("git commit -q --author '{name} <{name}@agents.test>' --date 2020-01-01T00:00:00+02:00");
        let script = format!(
            "sed -i s/^{line}$/{name}/ file; {commit} -am {name} -m body; echo > {name}; git add .; {commit} -m more"
        );
        world.run(&format!("--name {name}"), &script).ok();
    }
    world.gabion("apply one").ok();
    for name in ["two", "three"] {
        let shown = world.gabion(&format!("diff {name} --json")).json()["history"][0].clone();
        world.gabion(&format!("apply {name}")).exits(0).says("replayed").says("removed the sandbox");
        assert_eq!(world.host("git rev-parse main").ok().trim(), shown["to"]);
    }
    assert_eq!(world.subjects("main"), "more three more two more one start");
    assert_eq!(
        world.host("git log -1 --format='%an %aI %b' HEAD~").ok(),
        "three 2020-01-01T00:00:00+02:00 body\n\n"
    );
    assert_eq!(world.host(&format!("{CLEAN}; grep [a-z] file")).ok(), "one\ntwo\nthree\n");
    world.gabion("undo").exits(0).says("in the sandbox again");
    assert_eq!(world.host(CLEAN).ok() + &world.subjects("main"), "more two more one start");
}

#[test]
fn a_commit_that_the_user_dropped_does_not_return() {
    let world = World::with_repository();
    world.host("echo regret > outer; git commit -qam regret").ok();
    world.run("", "echo new > sub/inner; git commit -qam agent").ok();
    world.host("git reset -q --hard HEAD~; $GABION apply").ok();
    assert_eq!(world.host(&format!("{CLEAN}; cat outer")).ok() + &world.subjects("main"), "a\nagent start");
}

#[test]
fn a_lasting_sandbox_is_replayed_again_and_again() {
    let world = World::with_repository();
    world.create("box", "--no-follow");
    for round in 1..=3 {
        world.exec("box", &format!("echo {round} >> sub/inner; git commit -qam agent{round}")).ok();
        world.host(&format!("echo {round} >> outer; git commit -qam user{round}; $GABION apply")).ok();
    }
    assert_eq!(
        world.host(CLEAN).ok() + &world.subjects("main"),
        "agent3 user3 agent2 user2 agent1 user1 start"
    );
}

#[test]
fn a_held_back_file_stays_held_back_in_a_replayed_commit() {
    let world = World::with_repository();
    world.run("--name box", "echo planted > .bashrc; git add .; git commit -qm agent").ok();
    world.host("echo mine > outer; git commit -qam user").ok();
    world.gabion("apply").exits(0).says("it would check out a change to .bashrc");
    assert_eq!((world.subjects("main").as_str(), world.has(".bashrc")), ("user start", false));
    world.gabion("apply box -- .bashrc").exits(0).says("removed the sandbox");
    assert_eq!(world.host(CLEAN).ok() + &world.subjects("main"), "agent user start");
}

#[test]
fn commits_that_cannot_be_replayed_go_on_a_side_branch_and_leave_no_loose_edits() {
    for (inside, outside) in [
        ("echo agent > outer; git commit -qam agent", "echo user > outer"),
        ("echo agent > outer; git commit -qam agent", "git rm -q outer"),
        ("git mv file own; git commit -qm agent", "git mv file users"),
        ("echo agent > sub/new; git add .; git commit -qm agent", "git mv sub moved"),
        ("echo agent > place; git add .; git commit -qm agent", "mkdir place; echo user > place/file"),
        (
            "git switch -qc topic; git commit -q --allow-empty -m side; git switch -q main; git merge -q --no-ff topic",
            "touch user",
        ),
    ] {
        let world = World::with_repository();
        world
            .run(
                "--name box",
                &format!("echo new > added; git add .; git commit -qm first; {inside}; echo loose > loose"),
            )
            .ok();
        world.host(&format!("{outside}; git add -A; git commit -qm user")).ok();
        world.gabion("apply").exits(0).says("git merge gabion/box/main").says("removed the sandbox");
        assert_eq!(world.host(CLEAN).ok() + &world.subjects("main"), "?? loose\nuser start", "{inside}");
        world.host("git merge -q --no-edit gabion/box/main").never_says("would be overwritten");
        assert_eq!(world.read("added"), "new\n");
    }
}

#[test]
fn later_work_follows_earlier_work_onto_its_side_branch() {
    let world = World::with_repository();
    world.create("box", "--no-follow");
    world.exec("box", "echo agent > outer; git commit -qam first").ok();
    world.host("echo user > outer; git commit -qam user; $GABION apply").ok();
    world.exec("box", "echo new > added; git add .; git commit -qm second; echo uncommitted >> added").ok();
    world.gabion("apply").exits(0).says("gabion/box/uncommitted");
    assert_eq!(
        [world.subjects("main"), world.subjects("gabion/box/main")],
        ["user start", "second first start"]
    );
    assert_eq!(
        world.host(&format!("{CLEAN}; git show gabion/box/uncommitted:added")).ok(),
        "new\nuncommitted\n"
    );
}

/// What the console's page is told of the changes of the only sandbox.
fn changes_in_console(world: &World) -> String {
    let listing: serde_json::Value = serde_json::from_str(&world.gabion("ls --json").ok()).unwrap();
    let call = serde_json::json!({ "sandbox": listing[0]["id"] });
    let script = format!(
        r#"$GABION console --listen 127.0.0.1:0 > ~/url & trap "kill $!" EXIT
        until [ -s ~/url ]; do sleep 0.05; done; url=$(cat ~/url); site=${{url%%/#*}}
        curl -fsS -H "Host: ${{site#http://}}" -H "Authorization: Bearer ${{url##*=}}" -d '{call}' "127.0.0.1:${{site##*:}}/api/changes""#
    );
    world.host(&script).ok()
}

#[test]
fn diff_shows_what_every_commit_tag_and_stash_holds() {
    let world = World::with_repository();
    let script = r"git switch -qc idea; echo on-a-branch > idea; git add .; git commit -qm subject -m in-a-body; git switch -q main
        echo passing > passing; git add .; git commit -qm add; git rm -q passing; git commit -qm remove
        git tag -m in-a-tag v1; echo stashed > outer; echo untracked > new; git stash -qu
        printf 'diff --git a/x b/x\n\033[2J' | git commit -q --allow-empty -F -; echo loose >> file";
    world.run("--name box", script).ok();
    let shown = world.gabion("diff").exits(0).never_says("\u{1b}");
    let for_console = changes_in_console(&world);
    for content in ["+on-a-branch", "in-a-body", "+passing", "-passing", "in-a-tag", "+stashed", "+untracked"]
    {
        assert!(
            shown.stdout.lines().any(|line| line.starts_with("# ") && line.ends_with(content)),
            "{content}: {shown:?}"
        );
        assert!(for_console.contains(content), "{content}");
    }
    world.gabion("diff --patch").exits(0).never_says("#").never_says("on-a-branch");
    assert_eq!(world.host("$GABION diff | git apply; git status --short").ok(), " M file\n");
}

#[test]
fn diff_shows_what_a_branch_gains_or_loses_without_a_new_commit() {
    let world = World::with_repository();
    world.write(".env", SECRET);
    world
        .host("git branch behind; echo gained > outer; git add .; git commit -qm user; git branch ahead; echo more >> .env")
        .ok();
    world.run("--name box", "git branch -f behind main; git branch -f ahead HEAD~").ok();
    world.gabion("diff").exits(0).says("# +gained").says("# -gained").says(".env").never_says(SECRET);
}

#[test]
fn an_edit_that_the_user_took_back_does_not_return_in_a_commit_that_swept_it_up() {
    for meanwhile in ["true", "echo user > sub/inner; git commit -qam user"] {
        let world = World::with_repository();
        world.host("sed -i s/^2$/regret/ file; rm outer; echo regret > scratch").ok();
        world.run("", "sed -i s/^19$/agent/ file; git add -A; git commit -qm agent").ok();
        world.host(&format!("git checkout -q .; rm scratch; {meanwhile}; $GABION apply")).ok();
        assert_eq!(
            world
                .host(&format!("{CLEAN}; git show --format=%s --name-status; git grep -h '[a-z][a-z]' file"))
                .ok(),
            "agent\n\nM\tfile\nagent\n"
        );
    }
}

#[test]
fn what_the_user_has_staged_does_not_undo_a_commit() {
    for (line, is_merged) in [(19, true), (2, false)] {
        let world = World::with_repository();
        world.run("", "sed -i s/^2$/agent/ file; git commit -qam agent").ok();
        world.host(&format!("sed -i s/^{line}$/staged/ file; git add file; sed -i s/^10$/later/ file")).ok();
        let applied = world.gabion("apply");
        assert_eq!(
            applied.stderr.contains("you have staged other changes to file"),
            !is_merged,
            "{applied:?}"
        );
        let committed = world
            .host("git commit -qm user; git fsck --no-dangling; git show HEAD:file | grep [a-z] | xargs")
            .ok();
        assert_eq!(
            committed + &world.subjects("main"),
            if is_merged { "agent staged\nuser agent start" } else { "staged\nuser start" }
        );
    }
}

#[test]
fn an_ignored_file_arrives_with_the_commit_that_tracks_it() {
    let world = World::with_repository();
    world.host("echo '*.log' > .gitignore; git add .; git commit -qm ignore").ok();
    world
        .run("--apply", "echo a > kept.log; echo b > other.log; git add -f kept.log; git commit -qm agent")
        .ok();
    assert_eq!(world.host(&format!("{CLEAN}; ls *.log")).ok(), "kept.log\n");
}

#[test]
fn an_edit_follows_a_file_that_the_other_side_has_renamed() {
    let (edit, rename) =
        ("sed -i s/^2$/edited/ file", "mkdir dir; mv file dir/moved; sed -i s/^19$/renamed/ dir/moved");
    for (inside, outside) in [(edit, rename), (rename, edit)] {
        for commit in ["true", "git add -A; git commit -qm work"] {
            let world = World::with_repository();
            world.run("", &format!("{inside}; {commit}")).ok();
            world.host(&format!("{outside}; {commit}")).ok();
            let before = world.files_in(".");
            world.host("cp -a . ../patched; $GABION diff | git -C ../patched apply").ok();
            world.gabion("apply").exits(0).says("removed the sandbox");
            assert_eq!(world.host("ls; grep [a-z] dir/moved").ok(), "dir\nouter\nsub\nedited\nrenamed\n");
            assert_eq!(world.files_in("."), world.files_in("../patched"));
            if commit != "true" {
                assert_eq!(world.host(CLEAN).ok() + &world.subjects("main"), "work work start");
            }
            world.gabion("undo").ok();
            assert_eq!(world.files_in("."), before);
            world.gabion("apply").exits(0).says("merged with the host's edits");
        }
    }
}

#[test]
fn a_lasting_sandbox_goes_on_from_a_file_that_the_user_has_renamed() {
    let world = World::with_repository();
    world.create("box", "");
    world.exec("box", "sed -i s/^2$/first/ file; sleep 600 &").ok();
    world.host("mv file moved; $GABION sync; $GABION apply").ok();
    assert_eq!(world.exec("box", "ls; sed -i s/^10$/second/ moved").ok(), "moved\nouter\nsub\n");
    world.gabion("apply").ok();
    assert_eq!(world.host("ls; grep [a-z] moved").ok(), "moved\nouter\nsub\nfirst\nsecond\n");
}

#[test]
fn an_edit_is_not_lost_or_misplaced_by_a_rename() {
    let world = World::with_repository();
    world.run("--name box", "mv file moved").ok();
    world.host("sed -i s/^2$/user/ file").ok();
    world.gabion("apply box -- file").exits(125).says("conflict: file");
    assert!(world.read("file").contains("user"));

    for outside in ["mv file .bashrc", "mv file .env", "rm file; mv twin moved", "cp file one; mv file two"] {
        let world = World::new();
        world.host("seq 20 > file; seq 21 > twin").ok();
        world.run("", "sed -i s/^2$/agent/ file").ok();
        world.host(outside).ok();
        world.gabion("apply").exits(125).says("conflict: file was removed");
        assert!(world.host("grep -rl agent .").ok().starts_with("./file.gabion-"));
    }
}

#[test]
fn a_staged_rename_takes_in_the_edit_of_a_commit() {
    let world = World::with_repository();
    world.run("", "sed -i s/^2$/agent/ file; git commit -qam agent").ok();
    world.host("cp file file.orig; git mv file moved; $GABION apply").ok();
    assert_eq!(
        world.host("git status --short; grep -l agent moved file.orig").ok(),
        "R  file -> moved\n?? file.orig\nmoved\n"
    );
}

#[test]
fn undo_gives_a_merged_rename_back_also_after_a_sync() {
    let world = World::with_repository();
    world.create("box", "");
    world.exec("box", "mv file moved; sed -i s/^2$/agent/ moved").ok();
    world.host("sed -i s/^19$/user/ file; $GABION apply; $GABION sync; $GABION undo; $GABION sync; $GABION apply").ok();
    assert_eq!(world.host("ls; grep [a-z] moved").ok(), "moved\nouter\nsub\nagent\nuser\n");
}

#[test]
fn a_tag_on_a_replayed_commit_stays_on_the_original_and_is_reported() {
    let world = World::with_repository();
    let script = "git tag old; echo 1 > outer; git commit -qam one; git tag light
        echo 2 > outer; git commit -qam two; git tag -m note heavy; git rev-parse light heavy";
    let tags = world.run("", script).ok();
    world.host("echo mine > sub/inner; git commit -qam user").ok();
    world.gabion("diff").says("(stays on the original of a commit that is replayed onto main)");
    let history = world.gabion("diff --json").json()["history"].clone();
    let marked = history.as_array().unwrap().iter().filter(|item| item["replayed_onto"] == "refs/heads/main");
    let marked: Vec<_> = marked.map(|item| item["ref"].as_str().unwrap()).collect();
    assert_eq!(marked, ["refs/tags/heavy", "refs/tags/light"]);
    let applied = world.gabion("apply").exits(0).never_says("the tag old");
    applied.says("the tag light stays on the sandbox's own commit").says("the tag heavy stays");
    assert_eq!(world.host("git rev-parse light heavy").ok(), tags);
    assert_eq!(world.subjects("main"), "two one user start");
}

#[test]
fn a_file_that_both_sides_renamed_alike_is_merged() {
    for commit in ["true", "git add -A; git commit -qm renamed"] {
        for (edit, expected) in [("s/^2$/sandbox/", "sandbox\nuser\n"), ("s/^none$//", "user\n")] {
            let world = World::with_repository();
            world
                .run("", &format!("mv file sub/moved; sed -i '{edit}' sub/moved; echo b > outer; {commit}"))
                .ok();
            world.host(&format!("mv file sub/moved; sed -i s/^19$/user/ sub/moved; {commit}")).ok();
            world.gabion("apply").exits(0).says("removed the sandbox").never_says("gabion/");
            assert_eq!(world.host("grep [a-z] sub/moved; test ! -e file").ok(), expected);
            if commit != "true" {
                assert_eq!(world.host(CLEAN).ok() + &world.subjects("main"), "renamed renamed start");
            }
        }
    }
}

#[test]
fn equal_names_merge_only_if_they_come_from_one_file_and_the_edits_fit() {
    for (inside, outside) in [
        ("mv file new; sed -i s/^2$/sandbox/ new", "mv file new; sed -i s/^2$/user/ new"),
        ("cp file new; sed -i s/^2$/sandbox/ new", "mv file new; sed -i s/^19$/user/ new"),
    ] {
        let world = World::with_repository();
        world.run("", inside).ok();
        world.host(outside).ok();
        world.gabion("apply").exits(125).says("conflict: new");
        assert_eq!(world.host("grep [a-z] new").ok(), "user\n");
    }
}
