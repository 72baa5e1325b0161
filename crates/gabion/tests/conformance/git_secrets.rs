//! A secret that only a stash, a reflog or an index holds cannot be read from git's objects, and git still works.

use crate::support::*;

const EVERY_OBJECT: &str = "git cat-file --batch-all-objects --batch";
/// Each of these fails if an object is missing that a ref, a reflog or the index leads to.
const HEALTHY: &str =
    "git fsck --strict --no-dangling; git log --all --reflog -p; git gc -q; git fsck --strict --no-dangling";

/// The git of the tests' image is too old for a reftable.
fn newest_ref_format() -> &'static str {
    if is_in_image() { "files" } else { "reftable" }
}

#[test]
fn a_secret_that_git_holds_outside_its_history_is_not_readable() {
    let ways = [
        "git stash -qu",
        "git stash -qu; git stash pop -q",
        "git add .",
        "git add .; git reset -q",
        "git add .; git gc -q; git reset -q; echo changed >> .env",
        "git add .; git commit -qm oops; git reset -q HEAD~",
        "git add .; git commit -qm oops; echo more > outer; git commit -qam later; git reset -q HEAD~2",
        "git add .; git commit -qm oops; $GABION run --rm -- true; git rm -rq --cached .env .npmrc .ssh; git commit -q --amend -m ok --allow-empty",
        "git update-index --split-index; git add .",
        "git add .; git reset -q; git fsck --lost-found",
        "git add .; GIT_EDITOR='sed -i 1ioops' git commit -qv; git reset -q HEAD~",
        "mv .env plain; ln -s plain .env; git add .",
    ];
    for (number, way) in ways.into_iter().enumerate() {
        for packing in ["true", "git gc -q"] {
            let world = World::new();
            let format = ["files", "files GIT_DEFAULT_HASH=sha256", newest_ref_format()][number % 3];
            world
                .host(&format!(
                    "GIT_DEFAULT_REF_FORMAT={format} git init -q; echo a > outer; git add .; git commit -qm start"
                ))
                .ok();
            world.write(".env", format!("A={SECRET}\n"));
            world.write(".npmrc", format!("_authToken={SECRET}\n"));
            world.write(".ssh/config", SECRET);
            world.host(&format!("{way}; {packing}")).ok();
            world.host(EVERY_OBJECT).says(SECRET);
            let inside = world
                .run("--rm", &format!("{EVERY_OBJECT}; grep -ra made-up .git || :; {HEALTHY}; git commit -q --allow-empty -m agent"));
            assert!(inside.code == 0 && !inside.stdout.contains(SECRET), "{way}; {packing}: {inside:?}");
            inside.never_says("error").never_says("warning");
        }
    }
}

#[test]
fn a_stash_has_all_but_its_secrets_and_stays_whole_on_the_host() {
    for format in ["files", newest_ref_format()] {
        let world = World::new();
        world.host(&format!("GIT_DEFAULT_REF_FORMAT={format} git init -q; echo A= > prod.env; echo a > outer; git add .; git commit -qm start")).ok();
        world
            .host(&format!(
                "echo older > outer; git stash -qm older; echo A={SECRET} > .env; echo B={SECRET} > prod.env"
            ))
            .ok();
        world.host("echo newer > outer; echo note > note; git stash -qum newer").ok();
        let stashes = world.host("git stash list --format='%H %s'").ok();

        let script =
            "git stash list --format=%s; git stash apply -q; cat outer note; ls -A; git stash -qum agent";
        let inside = world.run("", script).says("lacks .env").ok();
        assert_eq!(inside, "On main: newer\nOn main: older\nnewer\nnote\n.git\nnote\nouter\nprod.env\n");
        world.gabion("apply").ok();
        assert_eq!(world.host("git stash list --format='%H %s' | tail -n +2").ok(), stashes);
        world.host("git fsck --strict; git show stash@{1}^3:.env").exits(0).says(SECRET);
    }
}

#[test]
fn a_staged_secret_stays_out_of_the_sandboxs_commit_and_staged_on_the_host() {
    let world = World::with_repository();
    world.host(&format!("echo {SECRET} > .env; git add .env")).ok();
    world.run("--apply", "echo agent > outer; git commit -qam agent").ok();
    assert_eq!(
        world.host("git show --name-only --format=%s; git status --short").ok(),
        "agent\n\nouter\nA  .env\n"
    );
}

#[test]
fn a_sync_brings_no_secret_in_gits_objects() {
    let world = World::with_repository();
    world.create("box", "");
    world.exec("box", "sleep 600 &").ok();
    world.host(&format!("echo {SECRET} > .env; echo note > note; git stash -qu")).ok();
    for meanwhile in ["true", "git gc -q", "git stash apply -q; git add .; git stash -q"] {
        world.host(meanwhile).ok();
        let script = format!("{EVERY_OBJECT}; git fsck --strict --no-dangling; git stash show -up");
        world.exec("box", &script).exits(0).says("+note").never_says(SECRET);
    }
    world.exec("box", "git stash drop -q").ok();
    assert_eq!(world.gabion("diff box --json").json()["history"], serde_json::json!([]));
}

#[test]
fn work_on_a_commit_that_stands_in_for_one_with_a_secret_is_applied() {
    let world = World::with_repository();
    world.host(&format!("echo {SECRET} > .env; echo lost > lost; git add .; git commit -qm lost; git reset -q --hard HEAD~")).ok();
    world.run("--apply", "git reset -q --hard HEAD@{1}").ok();
    assert_eq!(
        world.host("git fsck --strict --no-dangling; git show --name-only --format=%s").ok(),
        "lost\n\nlost\n"
    );
}

#[test]
fn history_and_what_is_shown_stay_whole() {
    let world = World::with_repository();
    world.host("echo A= > .env.example; git add .; git commit -qm example; git rm -q .env.example; git commit -qm gone").ok();
    world.host(&format!("echo A= > .env; git stash -qu; echo {SECRET} > .env; git stash -qu")).ok();
    assert_eq!(world.run("", "git show HEAD~:.env.example").ok(), "A=\n");
    for path in [".env", ".git/objects"] {
        world.run(&format!("--show {path}"), "git show stash^3:.env").exits(0).says(SECRET);
    }
    world.host("echo private > notes; git stash -qu").ok();
    world.run("--hide notes", EVERY_OBJECT).exits(0).never_says("private");
}

#[test]
fn objects_that_cannot_be_searched_are_hidden() {
    let world = World::with_repository();
    world.host(&format!("echo {SECRET} > .env; git stash -qu; git gc -q; cd .git/objects/pack; chmod u+w *.idx; truncate -s 1100 *.idx")).ok();
    world.run("", "test ! -e .git/objects").exits(0).says("cannot be searched for secrets");
}

#[test]
fn a_reftables_logs_lose_their_logins() {
    let world = World::new();
    world.host("git init -q --ref-format=reftable; git commit -q --allow-empty -m start").ok();
    // Enough for several blocks of logs, and for an index of them.
    let many = "seq -f 'create refs/heads/many-%g HEAD' 600 | git update-ref -m 'a message' --stdin";
    world.host(&format!("{many}; git update-ref -m 'pull https://me:{SECRET}@git.test/a' refs/heads/topic HEAD; git pack-refs")).ok();
    let script = "git reflog topic; git reflog many-99; git log -g --all --oneline | wc -l; git commit -q --allow-empty -m agent; git gc -q";
    world
        .run("", script)
        .exits(0)
        .says("pull https://git.test/a")
        .says("a message")
        .says("603")
        .never_says(SECRET);
}

#[test]
fn a_merge_of_a_commit_with_a_secret_can_be_finished() {
    let world = World::with_repository();
    world.host(&format!("git switch -qc gone; echo {SECRET} > .env; echo gone > outer; git add .; git commit -qm gone; git switch -q main")).ok();
    world.host("echo main > outer; git commit -qam main; git merge gone || git branch -qD gone").ok();
    world.run("", &format!("git commit -qam merged; {EVERY_OBJECT}; {HEALTHY}")).exits(0).never_says(SECRET);
}

#[test]
fn a_ref_that_leads_to_a_withheld_secret_is_neither_shown_nor_applied() {
    let world = World::with_repository();
    world.host(&format!("echo {SECRET} > .env; git stash -qu")).ok();
    let [stash, blob] =
        ["stash", "stash^3:.env"].map(|name| world.host(&format!("git rev-parse {name}")).ok());
    world.host("git stash pop -q").ok();
    let in_tree = format!(
        "printf '100644 blob {}\\tnote\\n' | git mktree --missing | xargs git commit-tree -m note",
        blob.trim()
    );
    for (name, tip) in [("stash", format!("echo {}", stash.trim())), ("tree", in_tree)] {
        world
            .run(
                &format!("--name {name}"),
                &format!("git fsck 2>&1 | grep commit && exit 1; {tip} > .git/refs/heads/found"),
            )
            .ok();
        world.gabion(&format!("diff {name}")).never_says(SECRET);
        world.gabion(&format!("apply {name}")).exits(125).says("was never given");
    }
}

#[test]
fn the_banner_names_a_token_that_was_edited_out_thousands_of_commits_ago() {
    let world = World::new();
    world
        .host(
            r#"git init -q -b main
            commit() { printf 'commit refs/heads/main\ncommitter A <a@b.test> 1 +0000\ndata 0\nM 644 inline %s\ndata <<END\n%s\nEND\n' "$@"; }
            {
                commit client.py "token = 'ghp_$(printf q7Zr2Lm9Xw4T%.0s 1 2 3)'"
                commit client.py 'token = read_token()'
                for number in $(seq 2500); do commit count.txt "$number"; done
            } | git fast-import --quiet
            git reset -q --hard"#,
        )
        .ok();
    world.run("", "true").exits(0).says("client.py");

    // Nor does it get lost when its name has become a directory's.
    world.host("git rm -q client.py; mkdir client.py; touch client.py/a; git add .; git commit -qm a; rm -r $GABION_HOME/cache/*").ok();
    world.run("", "true").exits(0).says("client.py");
}
