//! A sandbox starts from the project at one moment, and nothing that the host does afterwards reaches it but through sync.

use crate::support::*;

/// Gives a sync that should not happen the time to happen.
const SYNC_TIME: &str = "sleep 1.2";

#[test]
fn a_checkout_on_the_host_puts_nothing_into_the_sandboxs_commit() {
    let world = World::with_repository();
    world.host("git switch -qc other; git rm -q outer; echo other > only-there; git add .; git commit -qm other; git switch -q main").ok();
    let mut running =
        world.start("--name box", "echo up; cat; echo agent >> file; git add -A; git commit -qm agent");
    world.host(&format!("git switch -q other; {SYNC_TIME}")).ok();
    running.finish().exits(0).says("sync waits, because you are on another branch");
    world.gabion("apply").ok();
    assert_eq!(
        world.host("git show --name-only --format=%s main; git status --short").ok(),
        "agent\n\nfile\n"
    );
}

#[test]
fn a_rebase_a_stash_and_a_gc_on_the_host_change_nothing_inside() {
    let world = World::with_repository();
    world.host("echo two > outer; git commit -qam two; echo loose >> file").ok();
    let state = format!(
        "git log --format=%H; git status --short; git stash list; git fsck --no-dangling; {LIST_FILES}"
    );
    let before = world.host(&state).ok();
    let mut running = world.start("", &format!("echo up; cat; {state}"));
    world
        .host("git commit -qa --amend -m amended; echo more >> file; git stash -q; git reset -q --hard HEAD~")
        .ok();
    world.host(&format!("git reflog expire --expire=now --all; git gc -q --prune=now; {SYNC_TIME}")).ok();
    // The loose edit was committed before git moved, so no sync has had a reason to take it away.
    assert_eq!(running.finish().ok(), before);
}

#[test]
fn a_secret_that_the_host_makes_meanwhile_never_comes_in() {
    let world = World::with_repository();
    world.write(".npmrc", "color=false\n");
    let script = "echo up; cat; until test -e marker; do sleep 0.05; done; grep -rs made-up . || :; ls -A; git remote -v";
    let mut running = world.start("--name box", script);
    world.write(".env", SECRET);
    world.write("#.env#", SECRET);
    world.write("sub/keys/id_ed25519", SECRET);
    world.write(".npmrc", format!("color=false\n_authToken={SECRET}\n"));
    world.host(&format!("git remote add origin https://me:{SECRET}@git.test/a; touch marker")).ok();
    running.finish().exits(0).never_says(SECRET).never_says(".env");
    assert_eq!(world.stored_with(SECRET), "");
}

#[test]
fn diff_hides_a_secret_that_the_host_made_where_the_sandbox_has_a_file() {
    let world = World::with_repository();
    world.run("--name box", "echo A=1 > .env; echo color=false > .npmrc").ok();
    world.write(".env", SECRET);
    world.write(".npmrc", format!("_authToken={SECRET}\n"));
    world.gabion("diff").exits(0).says("holds a secret").never_says(SECRET);
    world.gabion("apply --prefer sandbox").says("never applied: .env");
    assert_eq!(world.read(".env"), SECRET);
}

#[test]
fn another_branchs_files_stay_out_beside_a_large_ignored_tree() {
    let world = World::with_repository();
    world.write(".gitignore", "node_modules\n");
    world.host("git add .; git commit -qm ignore; for p in $(seq 30); do mkdir -p node_modules/$p; (cd node_modules/$p; seq 50 | xargs touch); done").ok();
    world.host("git switch -qc other; echo other > only-there; git add .; git commit -qm other; git switch -q main").ok();
    let script = "echo up; cat; test ! -e only-there; ls node_modules/7 | wc -l; echo own > node_modules/7/1
        mv node_modules aside; rm -r aside; mkdir node_modules";
    let mut running = world.start("", script);
    world.host(&format!("git switch -q other; {SYNC_TIME}")).ok();
    assert_eq!(running.finish().ok(), "50\n");
    assert_eq!(world.host("find node_modules -type f -empty | wc -l").ok(), "1500\n");
}

#[test]
fn files_of_another_group_can_be_changed() {
    let world = World::with_repository();
    // Root may use any group. `tests/run` gives its user a second one.
    let group = if is_root() { "echo 4242" } else { "id -G | tr ' ' '\\n' | grep -vx $(id -g) | head -n 1" };
    world.host(&format!("chgrp -R $({group}) file outer sub")).ok();
    world.run("--apply", "echo more >> file; echo more >> sub/inner; touch sub/new; rm outer").ok();
    assert_eq!(world.host("git status --short").ok(), " M file\n D outer\n M sub/inner\n?? sub/new\n");
}

#[test]
fn forks_and_projects_without_git_keep_their_moment_too() {
    let world = World::new();
    world.write("file", "old\n");
    world.create("box", "--no-follow");
    world.host("echo new > file; echo new > added; $GABION fork box --name twin").ok();
    for name in ["box", "twin"] {
        assert_eq!(world.exec(name, "cat *").ok(), "old\n");
    }
}

#[test]
fn sandboxes_share_one_copy_and_a_new_one_stores_only_what_changed() {
    let world = World::new();
    world.host("for i in $(seq 200); do seq $i 999 > $i; done; sleep 0.1").ok();
    let stored = || world.host("find $GABION_HOME/baselines -type f -path '*/0/*' | wc -l").ok();
    for name in ["one", "two", "three"] {
        world.create(name, "");
    }
    assert_eq!(stored(), "200\n");
    world.host("echo new > 7; sleep 0.1").ok();
    world.create("four", "");
    assert_eq!(stored(), "201\n");
}

#[test]
fn a_file_that_keeps_being_rewritten_is_never_torn() {
    let world = World::new();
    world.host("head -c 4000000 /dev/zero | tr '\\0' a > ~/a; tr a b < ~/a > ~/b; cp ~/a file").ok();
    // Each write goes over the old content in place, and the pauses let a copy through.
    let rewriting = "echo up; for i in $(seq 300); do test -e ~/stop && break
        for letter in a b; do dd if=$HOME/$letter of=file conv=notrunc bs=64k status=none; sleep 0.04; done; done";
    let mut writer = Running::of(world.command("sh").args(["-c", rewriting]));
    let letters = "for i in 1 2 3 4 5; do test ! -e file || tr -s ab < file; echo; sleep 0.1; done";
    let seen: String = (0..5).map(|_| world.run("--rm", letters).ok()).collect();
    world.write("~/stop", "");
    writer.finish();
    assert!(seen.lines().all(|line| line.len() <= 1) && !seen.trim().is_empty(), "{seen}");
}

#[test]
fn a_full_disk_during_a_copy_or_a_sync_is_an_error_that_loses_nothing() {
    if !in_own_namespaces() {
        return;
    }
    let world = World::with_repository();
    world.host("mkdir -p $GABION_HOME; mount -t tmpfs -o size=8m,mode=700 none $GABION_HOME").ok();
    let fill = "head -c 12000000 /dev/urandom > large";
    world.host(fill).ok();
    world.run("", "true").exits(125).says("No space left");
    world.host("rm large").ok();
    world.create("box", "--disk 1G");
    world.exec("box", "echo agent > outer").ok();
    world.host(&format!("{fill}; echo user > sub/inner")).ok();
    world.gabion("sync box").exits(125).says("No space left").says("nothing was lost");
    world.host("rm large; $GABION sync box").ok();
    assert_eq!(world.exec("box", "cat outer sub/inner").ok(), "agent\nuser\n");
    assert_eq!(world.changes(), ["modified outer"]);
    world.host("$GABION rm --force box; umount -l $GABION_HOME").ok();
}

#[test]
fn work_follows_a_project_that_is_renamed() {
    for (rename, new_place) in
        [("mv project renamed; mkdir project", "renamed"), ("mkdir deep; mv project deep", "deep/project")]
    {
        let mut world = World::with_repository();
        world.run("--name run", "echo new > outer; git commit -qam agent; echo loose > added").ok();
        world.create("box", "");
        world.exec("box", "sed -i s/^2$/two/ file").ok();
        world.host_at_home(rename).ok();
        world.project = world.path(&format!("~/{new_place}"));
        world.host("sed -i s/^19$/user/ file").ok();
        world.gabion("apply run").exits(0).says("has moved").says("gabion stop box");
        world.host("$GABION stop box; $GABION start box").ok();
        assert_eq!(world.exec("box", "grep [a-z] file; git log -1 --format=%s").ok(), "two\nagent\n");
        world.gabion("apply box").ok();
        assert_eq!(world.host("grep [a-z] file; git status --short").ok(), "two\nuser\n M file\n?? added\n");
    }
}

#[test]
fn a_token_in_a_reflog_stays_out() {
    let world = World::with_repository();
    let pull = format!(
        "git update-ref -m 'pull https://me:{SECRET}@git.test/a main' HEAD $(git commit-tree -m pulled -p HEAD HEAD:)"
    );
    world.host(&pull).ok();
    world.create("box", "");
    for _ in 0..2 {
        world
            .exec("box", "git reflog; cat .git/logs/refs/heads/main")
            .exits(0)
            .says("git.test/a main")
            .never_says(SECRET);
        world.host(&pull).ok();
    }
}

#[test]
fn an_apply_can_be_undone_after_the_project_is_renamed() {
    let mut world = World::with_repository();
    world.run("--name box --apply", "echo new > outer; git commit -qam agent").ok();
    world.host_at_home("mv project renamed").ok();
    world.project = world.path("~/renamed");
    world.gabion("undo").exits(0).says("in the sandbox again");
    assert_eq!(world.read("outer") + &world.subjects("main"), "a\nstart");
    world.gabion("apply box").ok();
    assert_eq!(world.read("outer") + &world.subjects("main"), "new\nagent start");
}

#[test]
fn in_a_project_too_large_to_copy_edits_just_before_and_after_the_start_are_told_apart() {
    let world = World::new();
    world.host("truncate -s 200M $(seq -f sparse%g 90); echo old > before; echo old > after").ok();
    let mut running = world.start("", "echo sandbox | tee before after; cat");
    world.write("after", "new\n");
    running.finish().exits(0).says("over 16 GiB");
    world.gabion("apply").exits(125).says("conflict: after");
    assert_eq!(world.read("before") + &world.read("after"), "sandbox\nnew\n");
}
