//! Commits, branches and stashes on their way to the host.

use crate::support::*;

const REFS: &str = "git for-each-ref; git symbolic-ref HEAD; git stash list --format='%H %s'; git status --short; git fsck --strict --no-dangling";

#[test]
fn commits_branches_stashes_and_rebases_arrive_only_at_apply() {
    for set_up in
        ["git init -q", "git init -q --object-format=sha256", "git init -q; git config core.splitIndex true"]
    {
        let world = World::new();
        world.host(&format!("{set_up}; seq 20 > file; git add .; git commit -qm start; git branch merged; git switch -qc topic; touch mine; git add .; git commit -qm mine; git switch -q main; git gc -q")).ok();
        let (before, refs_before) = (world.snapshot(), world.host(REFS).ok());
        let script = format!(
            "echo one >> file; git commit -qam one; git tag -m note v1; git branch -qd merged; git switch -q topic; git rebase -q main
            git gc -q; echo stashed >> file; git stash -q; git switch -qc new; touch added; git add .; git commit -qm two; echo dirty >> file; {REFS}"
        );
        let inside = world.run("", &script).ok();
        world
            .gabion("diff")
            .says("branch    main: 1 new commit")
            .says(" two\n")
            .says("rewritten")
            .says("from main to new");
        assert_eq!(world.gabion("diff --json").json()["commits"], 3);
        assert_eq!(world.snapshot(), before);
        world.gabion("apply").exits(0).says("removed the sandbox");
        assert_eq!(world.host(REFS).ok(), inside, "{set_up}");
        world.gabion("undo").ok();
        assert_eq!(world.host(REFS).ok(), refs_before);
        world.gabion("apply").ok();
        assert_eq!(world.host(REFS).ok(), inside);
    }
}

#[test]
fn git_works_in_a_linked_worktree_and_apply_moves_that_branch_alone() {
    let mut world = World::with_repository();
    world.write(".env", SECRET);
    world.host(&format!("git add .; git commit -qm secret; git remote add origin https://me:{SECRET}@git.test/a; git branch idle; git worktree add -q ../linked")).ok();
    let main = world.project.clone();
    world.project = world.path("~/linked");
    let script = format!(
        "test ! -e {}/file; git remote -v; echo new > file; git add -A; git commit -qm inside; git update-ref refs/heads/main HEAD; git branch -f idle",
        main.display()
    );
    world.run("--name box", &script).exits(0).never_says(SECRET);
    world.gabion("apply").exits(0).says("another working tree has it checked out");
    assert_eq!(
        ["linked", "main", "idle"].map(|branch| world.subjects(branch)),
        ["inside secret start", "secret start", "secret start"]
    );
    assert_eq!(
        world
            .host("git status --short; git -C ../project status --short; git show --format= --name-only")
            .ok(),
        "file\n"
    );
    world
        .run(
            "--workspace-mode live",
            "git commit -q --allow-empty -m live; touch $(git rev-parse --git-common-dir)/hooks/post-commit",
        )
        .fails();
    assert_eq!(world.subjects("-1"), "live");
}

#[test]
fn git_works_in_a_subdirectory_and_leaves_the_rest_alone() {
    let mut world = World::with_repository();
    world.write(".gitignore", "*.log\n");
    world.host("git add .; git commit -qm ignore; echo mine >> outer").ok();
    world.project = world.path("sub");
    let script = "test ! -e ../outer; git status --short; echo new > inner; touch a.log; git add -A; git commit -qm inside";
    assert_eq!(world.run("", script).says("whole repository's history").says("1 ignored").ok(), "");
    world.host("$GABION diff --patch | git apply --check -v").says("sub/inner");
    world.gabion("apply").ok();
    assert_eq!(
        world.host("git show --format=%s --name-only; git status --short").ok(),
        "inside\n\nsub/inner\n M ../outer\n"
    );
    world.run("--hide ../.git", "git status").exits(128);
    world.run("--name reach", "git update-index --no-skip-worktree ../file; git commit -qam reach").ok();
    world.gabion("apply reach").says("main is held back");
    assert_eq!(world.subjects("-1"), "inside");
}

#[test]
fn a_git_file_of_the_project_opens_no_other_repository() {
    let world = World::new();
    world.host(&format!("git init -q ../private; cd ../private; echo {SECRET} > file; git add .; git commit -qm start; git worktree add -q ../other")).ok();
    for target in [".git", ".git/worktrees/other"] {
        world.write(".git", format!("gitdir: {}/{target}\n", world.path("~/private").display()));
        world.host("git show").says(SECRET);
        world.run("", "git show").exits(128).never_says(SECRET);
    }
}

#[test]
fn commits_in_a_submodule_and_its_parent_arrive_together() {
    let mut world = World::with_repository();
    world.host("git init -q ../library; cd ../library; touch code; git add .; git commit -qm library").ok();
    world.host("git -c protocol.file.allow=always submodule -q add ../library lib; git commit -qm module; git -C lib switch -q --detach").ok();
    let clean = "git submodule status | cut -c1; git status --short; git fsck --no-dangling; git -C lib fsck --no-dangling; git -C lib log -1 --format=%s";
    world
        .run("", "echo new > lib/code; git -C lib commit -qam inner; git commit -qam outer")
        .exits(0)
        .says("2 commits");
    world.gabion("apply").exits(0).says("removed the sandbox");
    assert_eq!(world.host(clean).ok(), " \ninner\n");
    world.project = world.path("lib");
    world.run("--apply", "echo newer > code; git commit -qam alone").ok();
    assert_eq!(world.host("git status --short; git log --format=%s").ok(), "alone\ninner\nlibrary\n");
}

#[test]
fn both_sets_of_commits_survive_when_the_user_commits_too() {
    let world = World::with_repository();
    let mut running = world.start(
        "--name box",
        "echo up; cat; git commit -q --allow-empty -m first; echo new > sub/inner; git commit -qm agent sub",
    );
    world.host("echo mine > outer; git commit -qam user").ok();
    running.finish().ok();
    world.gabion("apply").exits(0).says("replayed");
    assert_eq!(world.subjects("main"), "agent first user start");
    assert_eq!(world.read("outer") + &world.read("sub/inner"), "mine\nnew\n");
}

#[test]
fn a_user_who_has_switched_branch_stays_there() {
    let world = World::with_repository();
    world.run("", "echo new > sub/inner; git commit -qam agent; touch loose").ok();
    world.host("git switch -qc hotfix; echo mine > outer; git commit -qam user").ok();
    world.gabion("apply").exits(0).says("removed the sandbox");
    assert_eq!([world.subjects("HEAD"), world.subjects("main")], ["user start", "agent start"]);
    assert_eq!(world.host("git status --short").ok(), "?? loose\n");
}

#[test]
fn no_branch_loses_a_commit_unless_it_is_named() {
    for script in [
        "git reset -q --soft HEAD~",
        "git reset -q --soft HEAD~; git commit -qm other --date=2020-01-01T00:00:00",
        "git switch -q --detach HEAD~; git branch -qD main",
        "rm -rf .git; git init -q; git commit -q --allow-empty -m other --date=2020-01-01T00:00:00",
    ] {
        let world = World::with_repository();
        world.host("echo mine > outer; git commit -qam user").ok();
        world.run("--name box", script).ok();
        world.gabion("apply").exits(0).says("gabion apply box -- .git/refs/heads/main");
        assert_eq!(world.subjects("main"), "user start", "{script}");
        world.gabion("apply box -- .git/refs/heads/main").ok();
        world.host("git log main").never_says("user");
    }
}

#[test]
fn a_commit_that_touches_a_held_back_file_moves_no_checked_out_branch() {
    for switch in ["true", "git switch -qc topic"] {
        let world = World::with_repository();
        world
            .run(
                "--name box",
                &format!("{switch}; touch plain .envrc.sample .bashrc; git add .; git commit -qm planted"),
            )
            .ok();
        world.gabion("apply").exits(0).says("it would check out a change to .bashrc");
        assert_eq!(
            (world.subjects("HEAD").as_str(), world.has(".bashrc"), world.has("plain")),
            ("start", false, true)
        );
        world.gabion("apply box -- .bashrc").exits(0).says("removed the sandbox");
        assert_eq!(world.host("git status --short; git log --format=%s").ok(), "planted\nstart\n");
    }
}

#[test]
fn nothing_that_a_sandbox_put_in_git_runs_on_the_host() {
    let world = World::with_repository();
    world.write_script("~/trap", "touch ~/sprung");
    world.host("for hook in reference-transaction post-index-change; do ln -s ~/trap .git/hooks/$hook; done; git config core.fsmonitor ~/trap").ok();
    let script = format!(
        "git config --unset core.fsmonitor; echo new > file; git commit -qam inside; git config core.pager {0}; git config core.fsmonitor {0}
        echo /nowhere > .git/objects/info/alternates; mkdir .git/refs/replace; git rev-parse HEAD > .git/refs/replace/$(git rev-parse HEAD~)",
        world.path("~/trap").display()
    );
    world.run("", &script).ok();
    world.host("$GABION diff; $GABION apply; $GABION undo; $GABION apply").ok();
    assert!(
        !world.has("~/sprung")
            && !world.has(".git/objects/info/alternates")
            && !world.has(".git/refs/replace")
    );
    assert_eq!(world.subjects("main"), "inside start");
    world.host("git status; test -e ~/sprung").ok();
}

#[test]
fn damaged_and_hostile_objects_stay_in_the_sandbox() {
    let blob = "$(git rev-parse HEAD:file)";
    let path = |id: &str| format!(".git/objects/$(echo {id} | sed 's,..,&/,')");
    for script in [
        format!("git commit -qam inside; rm -f {}", path(blob)),
        format!("git commit -qam inside; cp -f {} {}", path("$(echo forged | git hash-object -w --stdin)"), path(blob)),
        "tree=$(printf '100644 blob %s\t.git\n' $(git hash-object -w file) | git mktree); git branch evil $(git commit-tree -m evil $tree)".to_owned(),
        "git hash-object -w file > .git/refs/heads/blob".to_owned(),
    ] {
        let world = World::with_repository();
        let before = world.host("git for-each-ref; git count-objects -v").ok();
        world.run("--name box", &format!("echo new > file; {script}")).ok();
        world.gabion("apply").exits(125).says("stays in the sandbox");
        assert_eq!((world.host("git fsck; git for-each-ref; git count-objects -v").ok(), world.read("file")), (before, "new\n".into()));
        world.gabion("rm box").exits(125);
    }
}

#[test]
fn a_repository_that_the_sandbox_made_arrives_whole() {
    let world = World::new();
    world.write("file", "old");
    let before = world.snapshot();
    let inside = world.run("", &format!("git init -q; git add .; git commit -qm first; git branch other; echo new > file; git stash -q; {REFS}")).ok();
    world.gabion("apply").exits(0).says("removed the sandbox");
    assert_eq!(world.host(REFS).ok(), inside);
    world.gabion("undo").ok();
    assert_eq!(world.snapshot(), before);
    world.host("$GABION apply; git commit -q --allow-empty -m mine").ok();
    world.gabion("undo").exits(125).says(".git");
}

#[test]
fn what_the_user_staged_and_stashed_is_kept() {
    let world = World::with_repository();
    world.write(".env", SECRET);
    world.host("git add .; git commit -qm secret; echo stashed > outer; git stash -q").ok();
    world.run("", "echo new > file; git commit -qam inside; echo own > outer; git stash -q").ok();
    world.host("echo staged > sub/inner; git add sub; echo later > outer; git stash push -q outer").ok();
    world.gabion("apply").ok();
    let stashes =
        "for i in 0 1 2; do git show stash@{$i}:outer; done; git status --short; git ls-files -v .env";
    assert_eq!(world.host(stashes).ok(), "own\nlater\nstashed\nM  sub/inner\nH .env\n");
    world.host("git commit -qm mine").ok();
    world.gabion("undo").exits(125).says("refs/heads/main");
}

#[test]
fn a_branch_stays_while_its_commits_are_held_back_elsewhere() {
    let world = World::with_repository();
    world.host("git switch -qc feature; git commit -q --allow-empty -m mine; git switch -q main").ok();
    world
        .run(
            "",
            "git merge -q feature; touch .bashrc; git add .; git commit -qm planted; git branch -qd feature",
        )
        .ok();
    world.gabion("apply").exits(0).says("feature is held back");
    assert_eq!(world.subjects("feature"), "mine start");
}

#[test]
fn only_what_the_user_has_seen_approves_a_commit() {
    for (script, named) in [
        ("echo unseen > .bashrc; git add .; git commit -qm planted; echo harmless > .bashrc", ".bashrc"),
        (
            "mkdir bare; touch bare/HEAD bare/config bare/plain; git add .; git commit -qm planted",
            "bare/plain",
        ),
    ] {
        let world = World::with_repository();
        world.run("--name box", script).ok();
        world.gabion(&format!("apply box -- {named} .git")).exits(0).says("main is held back");
        assert_eq!(world.subjects("main"), "start");
    }
}

#[test]
fn a_diverted_branch_that_the_user_has_checked_out_stays_where_it_is() {
    let world = World::with_repository();
    world.create("box", "--no-follow");
    world.exec("box", "echo agent > outer; git commit -qam first; sleep 600 &").ok();
    world.host("echo user > outer; git commit -qam user; $GABION apply; git switch -q gabion/box/main").ok();
    world.exec("box", "touch .bashrc; git add .; git commit -qm planted").ok();
    world.gabion("apply").exits(0).says("gabion-box-");
    assert_eq!(world.subjects("HEAD"), "first start");
}

#[test]
fn an_unfinished_rebase_leaves_the_users_head_alone() {
    let world = World::with_repository();
    world.host("git branch topic; echo main > file; git commit -qam main; git switch -q topic; echo topic > file; git commit -qam topic").ok();
    world.run("", "git rebase main").fails();
    world.gabion("apply").exits(0).says("in the middle of a rebase").never_says("removed the sandbox");
    assert_eq!(world.host("git symbolic-ref HEAD").ok(), "refs/heads/topic\n");
}

#[test]
fn large_files_and_new_repositories_arrive_under_an_agents_directory_too() {
    let mut world = World::new();
    world.write("~/.claude/worktrees/one/file", "");
    world.project = world.path("~/.claude/worktrees/one");
    let script = "git init -q sub; cd sub; git commit -q --allow-empty -m inside; id=$(echo large | sha256sum | cut -c-64)
        mkdir -p .git/lfs/objects/aa/bb; cd .git/lfs/objects/aa/bb; echo large > $id; echo forged > $(echo $id | tr 0-9 1-90)";
    world.run("--apply", script).ok();
    assert_eq!(world.host("cd sub; git log --format=%s; cat .git/lfs/objects/*/*/*").ok(), "inside\nlarge\n");
}

#[test]
fn undo_leaves_a_repository_that_is_in_use() {
    for (script, meanwhile) in [
        ("git init -q; git commit -q --allow-empty -m inside", "git worktree add -q ../linked"),
        (
            "git commit -q --allow-empty -m inside; git branch topic; git reset -q HEAD~",
            "git switch -q topic",
        ),
    ] {
        let world = World::new();
        (!script.contains("init")).then(|| world.commit_all());
        world.run("--apply", script).ok();
        world.host(meanwhile).ok();
        world.gabion("undo").exits(125).says("nothing was undone");
        world.gabion("undo --keep-edited").ok();
        assert_eq!(world.subjects("-1"), "inside");
    }
}

#[test]
fn a_deleted_branch_that_the_user_needs_is_kept_and_reported() {
    for (outside, why) in [
        (
            "git switch -q topic; git commit -qm mine --allow-empty; git switch -q main",
            "you moved it meanwhile",
        ),
        ("git switch -q topic", "you have it checked out"),
        ("git worktree add -q ../other topic", "another working tree has it checked out"),
    ] {
        let world = World::with_repository();
        world.host("git branch topic").ok();
        world.run("", "git branch -qD topic").ok();
        let tip = world.host(&format!("{outside}; git rev-parse topic")).ok();
        world.gabion("diff").says(&format!("topic: deleted in the sandbox, and kept because {why}"));
        let listed = world.gabion("diff --json").json()["history"][0].clone();
        assert_eq!((listed["action"].as_str(), listed["reason"].as_str()), (Some("kept"), Some(why)));
        let applied = world.gabion("apply").exits(0).says("removed the sandbox");
        applied.says(&format!("topic is kept although the sandbox deleted it, because {why}"));
        assert_eq!(world.host("git rev-parse topic").ok(), tip);
    }
}

/// The ways in which git keeps refs, each as the commands before and after the refs are made.
fn ref_storages() -> Vec<(&'static str, &'static str)> {
    let mut storages = vec![("git init -q", "true"), ("git init -q", "git pack-refs --all")];
    // The git of the tests' image is too old for a reftable.
    if !is_in_image() {
        storages.push(("git init -q --ref-format=reftable", "true"));
    }
    storages
}

fn world_with_tags((before, after): (&str, &str)) -> World {
    let world = World::new();
    let refs = "git tag v1; git tag -m note old/v2; git tag stays; git notes add -m note";
    world.host(&format!("{before}; echo a > file; git add .; git commit -qm start; {refs}; {after}")).ok();
    world
}

/// `action ref` for each ref that `diff` lists.
fn listed_refs(world: &World, name: &str) -> Vec<String> {
    let diff = world.gabion(&format!("diff {name} --json")).json();
    let describe = |item: &serde_json::Value| format!("{} {}", item["action"], item["ref"]).replace('"', "");
    diff["history"].as_array().unwrap().iter().map(describe).collect()
}

#[test]
fn a_deleted_tag_or_note_is_held_back_until_named() {
    for storage in ref_storages() {
        let world = world_with_tags(storage);
        world.run("--name box", "git tag -d v1 old/v2; git update-ref -d refs/notes/commits").ok();
        world.host("git tag later").ok();
        let deleted = ["deleted refs/notes/commits", "deleted refs/tags/old/v2", "deleted refs/tags/v1"];
        assert_eq!(listed_refs(&world, "box"), deleted, "{storage:?}");
        world.gabion("apply").exits(0).says("gabion apply box -- .git/refs/tags/v1");
        assert_eq!(world.host("git tag | xargs").ok(), "later old/v2 stays v1\n");
        world.gabion("apply box -- .git/refs/tags/v1 .git/refs/notes/commits").ok();
        assert_eq!(world.host("git tag | xargs; git notes list").ok(), "later old/v2 stays\n");
        world.gabion("undo").ok();
        assert_eq!(listed_refs(&world, "box"), deleted, "{storage:?}");

        world.gabion("apply box -- .git/refs/tags/v1 .git/refs/notes/commits").ok();
        world.host("git tag v1; git tag -f old/v2").ok();
        assert_eq!(listed_refs(&world, "box"), ["kept refs/tags/old/v2"]);
        world.gabion("apply").exits(0).says("removed the sandbox");
        assert_eq!(world.host("git tag | xargs").ok(), "later old/v2 stays v1\n");
    }
}

#[test]
fn a_tag_that_the_user_made_later_never_looks_deleted() {
    for storage in ref_storages() {
        let world = world_with_tags(storage);
        world.create("box", "");
        world.exec("box", "git pack-refs --all").ok();
        world
            .host("git tag synced; git tag -d stays; git pack-refs --all; $GABION sync box; git tag stays")
            .ok();
        assert_eq!(listed_refs(&world, "box"), [""; 0], "{storage:?}");
        world.host("$GABION stop box; git tag restarted; git pack-refs --all; $GABION start box").ok();
        world.exec("box", "git tag -d v1; git pack-refs --all").ok();
        world.host("$GABION snapshot box saved; git tag later; git pack-refs --all").ok();
        world.create("copy", "--snapshot saved");
        world.host("$GABION stop box; $GABION start box").ok();
        for name in ["box", "copy"] {
            assert_eq!(listed_refs(&world, name), ["deleted refs/tags/v1"], "{name} {storage:?}");
        }
        world.gabion("rollback box saved --force").ok();
        assert_eq!(listed_refs(&world, "box"), ["deleted refs/tags/v1"], "{storage:?}");
    }
}

#[test]
fn a_tag_that_is_made_again_after_its_deletion_was_applied_is_back_inside() {
    let world = world_with_tags(("git init -q", "true"));
    world.create("box", "--no-follow");
    world.exec("box", "rm .git/refs/tags/v1").ok();
    world
        .host("$GABION apply box -- .git/refs/tags/v1; $GABION stop box; git tag v1; $GABION start box")
        .ok();
    assert_eq!(listed_refs(&world, "box"), [""; 0]);
    assert_eq!(world.exec("box", "git tag -l v1").ok(), "v1\n");
}

#[test]
fn content_that_is_only_staged_in_a_split_index_gets_a_branch() {
    let stage = "echo staged > f7; echo new > added; git add f7 added; git rm -q f9";
    let never_shared = "git config splitIndex.maxPercentChange 100; git update-index --split-index";
    for (outside, inside) in [
        ("git init -q", format!("{stage}; git update-index --split-index")),
        ("git init -q", format!("git update-index --index-version 4 --split-index; {stage}")),
        ("git init -q --object-format=sha256; git config core.splitIndex true", stage.to_owned()),
        (&format!("git init -q; {never_shared}"), format!("touch f1*; git add f1*; {stage}")),
    ] {
        let world = World::new();
        let files = "for n in $(seq 200); do echo $n > f$n; done; git add .; git commit -qm start";
        world.host(&format!("{outside}; {files}; git update-index -q --refresh")).ok();
        world.run("--name box", &format!("{inside}; echo 7 > f7; rm added")).ok();
        world.gabion("apply").exits(0).says("gabion/box/staged").says("removed the sandbox");
        let rescued = world.host("git show gabion/box/staged:f7 gabion/box/staged:added").ok();
        assert_eq!(rescued, "staged\nnew\n", "{outside}; {inside}");
    }
}

#[test]
fn a_split_index_whose_shared_index_is_damaged_keeps_the_sandbox() {
    let world = World::with_repository();
    let script = "echo staged > outer; git add outer; git update-index --split-index; echo a > outer
        truncate -s 50 .git/sharedindex.*";
    world.run("", script).ok();
    world.gabion("apply").never_says("removed the sandbox").says("stays in the sandbox");
    assert_eq!(world.sandboxes().len(), 1);
}

#[test]
fn a_hidden_file_in_a_split_index_does_not_look_deleted() {
    let world = World::with_repository();
    world.host("git update-index --split-index").ok();
    assert_eq!(
        world.run("--hide outer", "git status --short; git ls-files | xargs").ok(),
        "file outer sub/inner\n"
    );
}

#[test]
fn a_packed_branch_does_not_look_deleted_after_a_sync() {
    let world = World::with_repository();
    let branch = world.host("git pack-refs --all; git branch --show-current").ok().to_owned();
    world.create("box", "");
    world.host("git tag later").ok();
    world.exec("box", "git rev-parse --verify later").ok();
    assert_eq!(listed_refs(&world, "box"), [""; 0]);
    world.host("git checkout -qb other; $GABION apply box").ok();
    world.host(&format!("git rev-parse --verify refs/heads/{branch}")).ok();
}

#[test]
fn the_deletion_of_a_tag_that_came_by_sync_or_was_applied_is_listed() {
    let world = World::with_repository();
    world.create("box", "");
    world.host("git tag synced").ok();
    world.exec("box", "git tag applied synced").ok();
    world.gabion("apply box").ok();
    assert_eq!(listed_refs(&world, "box"), [""; 0]);
    world.exec("box", "git tag -d synced applied").ok();
    assert_eq!(listed_refs(&world, "box"), ["deleted refs/tags/applied", "deleted refs/tags/synced"]);
}
