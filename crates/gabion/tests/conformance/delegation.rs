//! `--delegate`: children are within their parent, and reach the host only through it.

use serde_json::{Value, json};

use crate::support::network::*;
use crate::support::web;
use crate::support::*;

fn parent(flags: &str) -> World {
    let world = World::new();
    world.write("notes", "one\ntwo\nthree\nfour\nfive\n");
    world.create("top", &format!("--delegate {flags}"));
    world
}

fn start() -> Option<(World, Upstream)> {
    web::start(|call| {
        let token = call.header("authorization").to_owned();
        call.upstream.note(format!("{} got {token}", call.header("host")));
        call.reply(
            "200 OK",
            if call.path() == "/leak" { SECRET.to_owned() } else { format!("fine {token}\n") },
        );
    })
}

fn state_of(world: &World, name: &str) -> Value {
    let found = world.sandboxes().into_iter().find(|sandbox| sandbox["name"] == name);
    found.map_or(Value::Null, |sandbox| sandbox["state"].clone())
}

#[test]
fn three_children_run_at_once_and_one_is_applied_to_the_parent_alone() {
    let world = parent("");
    let before = world.snapshot();
    // Each waits for its input to end, which is only once all three are seen to run.
    let script = r#"echo draft > plan; mkfifo /tmp/gate; exec 3<> /tmp/gate
        for name in a b c; do
          gabion run -q --name $name -- sh -c "cat; cat plan; echo $name > answer; echo $name >> notes" < /tmp/gate 3>&- &
        done
        timeout 100 sh -c 'until [ "$(gabion ls | grep -c running)" = 3 ]; do sleep 0.1; done' 3>&-
        exec 3>&-; wait; test ! -e answer"#;
    assert_eq!(world.exec("top", script).ok(), "draft\n".repeat(3));
    let diff = world.exec("top", "gabion diff b --json").json();
    let paths: Vec<_> = diff["changes"].as_array().unwrap().iter().map(|change| &change["path"]).collect();
    assert_eq!(paths, ["notes", "answer"]);
    world.exec("top", "gabion apply").exits(125).says("several children");
    world.gabion("apply top.b").exits(125).says("child of top");

    world.exec("top", "gabion apply b").exits(0).says("applied 2 changes of top.b");
    assert_eq!(world.exec("top", "cat answer; tail -n 1 notes").ok(), "b\nb\n");
    assert_eq!((world.snapshot(), state_of(&world, "top.b")), (before, Value::Null));
    world.exec("top", "gabion apply c").exits(125).says("nothing was applied").says("answer, notes");

    let listed = world.gabion("ls --all").ok();
    let starts: Vec<String> = listed.lines().skip(1).map(|line| line.chars().take(7).collect()).collect();
    assert_eq!(starts, ["top    ", "├─ top.", "└─ top."], "{listed}");
    assert_eq!(world.sandboxes().iter().filter(|sandbox| sandbox["parent"] == "top").count(), 2);
    world.gabion("log top --tree").says("top.b").says("echo b > answer");
    world.exec("top", "gabion log b --type exec").says("echo b > answer");
    world.gabion("apply top").ok();
    assert_eq!(world.read("answer"), "b\n");
}

#[test]
fn a_childs_changes_merge_with_what_the_parent_did_meanwhile() {
    let world = parent("");
    world.exec("top", "mkdir old; touch old/file gone; gabion create --name kid").ok();
    let work = "sed -i s/one/ONE/ notes; rm -r old gone; mkdir -p new/empty; ln -s ../notes new/link
        printf '\\0' > new/tool; chmod +x new/tool";
    world.exec("top.kid", work).ok();
    world
        .exec("top", "sed -i s/five/FIVE/ notes; touch old/mine; gabion apply kid --dry-run; test -e gone")
        .ok();
    let after =
        "gabion apply kid >&2; cat new/link; ls old; test -x new/tool; test -d new/empty; test ! -e gone";
    assert_eq!(world.exec("top", after).ok(), "ONE\ntwo\nthree\nfour\nFIVE\nmine\n");

    world.exec("top", "gabion exec kid -- sed -i s/ONE/1/ notes; gabion apply kid; grep -x 1 notes").ok();
    world
        .exec("top", "gabion exec kid -- sed -i s/1/2/ notes; sed -i s/1/3/ notes; gabion apply kid")
        .exits(125);
    world.exec("top", "grep -x 3 notes; gabion apply kid --prefer sandbox; grep -x 2 notes").ok();
    world.exec("top", "gabion run --apply -- touch made; test -e made").ok();
    world.exec("top", "gabion run --apply -- sh -c 'touch failed; exit 3'").exits(3);
    world.exec("top", "test ! -e failed").ok();
}

#[test]
fn a_child_of_a_live_parent_writes_to_the_host_only_by_that_parents_apply() {
    let world = World::new();
    world.write("~/data/kept", "");
    world.write(".env", SECRET);
    world.create("top", "--delegate --workspace-mode live --mount ~/data:rw");
    world.exec("top", "gabion run --name kid -- sh -ec 'rm ~/data/kept; touch made; ! grep -s . .env'").ok();
    assert!(world.has("~/data/kept") && !world.has("made"));
    world.exec("top", "gabion apply kid").ok();
    assert!(world.has("~/data/kept") && world.has("made"));
}

#[test]
fn a_child_takes_back_nothing_that_reached_the_host_after_its_start() {
    let children = "gabion run --name a -- sed -i s/one/ONE/ notes
        gabion run --name b -- sed -i s/five/FIVE/ notes";
    for is_in_git in [false, true] {
        let world = parent("");
        is_in_git.then(|| world.commit_all());
        let script = format!("{children}; sed -i s/three/3/ notes; gabion apply a; gabion apply b");
        world.run("--delegate --workspace-mode live", &script).ok();
        assert_eq!(world.read("notes"), "ONE\ntwo\n3\nfour\nFIVE\n");
    }
    let world = parent("");
    world.exec("top", children).ok();
    for child in ["a", "b"] {
        world.exec("top", &format!("gabion apply {child}")).ok();
        world.gabion("apply top").ok();
    }
    assert_eq!(world.read("notes"), "ONE\ntwo\nthree\nfour\nFIVE\n");

    world.write("picture", b"\xff");
    world.write("gone", "");
    world.create("live", "--delegate --workspace-mode live");
    let work = "echo $0 > picture; echo $0 > new; echo $0 > notes";
    world
        .exec(
            "live",
            &format!("gabion run -- sh -c '{work}; echo >> gone' child; sh -c '{work}; rm gone' parent"),
        )
        .ok();
    world.exec("live", "gabion apply").exits(125).says("gone, new, notes, picture");
}

#[test]
fn a_childs_work_keeps_a_parent_that_has_none() {
    let world = World::new();
    world
        .run("--name top --delegate", "touch own; gabion run --name kid -- touch work")
        .says("top.kid has changes");
    world.gabion("apply top").exits(0).says("top.kid has changes");
    world.run("--name idle --delegate", "gabion run --name kid -- touch work").says("idle.kid has changes");
    world.gabion("prune").ok();
    assert_eq!(world.sandboxes().len(), 4);
    world.gabion("start idle").ok();
    world.exec("idle", "gabion apply kid").ok();
    world.gabion("apply idle").ok();
    assert!(world.has("work"));
}

#[test]
fn more_than_the_parent_has_is_refused_by_name() {
    let mut world = World::new();
    world.set("KEY", SECRET);
    world.write("~/data/file", SECRET);
    world.write(".env", SECRET);
    world.create("top", "--delegate --allow *.shop.test --deny admin.shop.test --pids 200 --disk 1g");
    let beyond = [
        "--allow other.test",
        "--allow *.test",
        "--allow a.shop.test:22",
        "--allow admin.shop.test",
        "--host-port 8080",
        "--secret KEY@a.shop.test",
        "--agent claude",
        "--mcp files",
        "--show .env",
        "--workspace-mode live",
        "--isolation wasm",
        "--image debian",
        "--user root",
        "--pids 500",
        "--disk 2GiB",
    ];
    for flag in beyond {
        let refused = world.exec("top", &format!("set -f; gabion run {flag} -- true")).exits(125);
        flag.split(' ').fold(refused, |refused, word| refused.says(word)).says("more than the parent has");
    }
    for flag in ["--mount ~/data", "--workspace /", "--snapshot any", "-p 8080"] {
        world.exec("top", &format!("gabion run {flag} -- true")).exits(125).says("more than the parent has");
    }
    assert_eq!(world.sandboxes().len(), 1);

    // Neither the host's variables nor a settings file that has changed since give it more.
    world.write("~/.config/gabion/config.toml", "show = ['.env']");
    let within =
        "gabion run -q --rm --allow a.shop.test --pids 50 -e KEY -e OWN -- sh -c 'echo $KEY$OWN; cat .env'";
    assert_eq!(world.exec("top", &format!("OWN=mine {within}")).fails().stdout, "mine\n");
}

#[test]
fn a_parent_can_name_only_its_descendants() {
    let world = parent("");
    world.create("other", "--delegate");
    world.exec("other", "gabion create --name kid").ok();
    for name in ["other", "other.kid", "top", "../other"] {
        for command in
            ["exec {} -- true", "diff {}", "apply {}", "log {}", "allow {} a.test", "stop {}", "rm -f {}"]
        {
            world
                .exec("top", &format!("gabion {}", command.replace("{}", name)))
                .exits(125)
                .says("has no child");
        }
    }
    assert_eq!(world.exec("top", "gabion ls --json").json(), json!([]));
    assert_eq!(world.exec("other", "gabion ls --json").json()[0]["name"], "other.kid");
    for command in ["cp /etc/passwd other:/tmp", "undo", "trust", "serve", "image ls", "prune"] {
        world.exec("top", &format!("gabion {command}")).exits(125).says("not available inside");
    }
    // The door is shut to a child, unless it was given one of its own, and to any other sandbox.
    let knock = "probe talk gabion.internal:81 ''";
    world.exec("other.kid", knock).fails();
    world.run("--rm", knock).fails();
    world.exec("top", "probe talk gabion.internal:81 'not a frame' || true; gabion ls").ok();
}

#[test]
fn narrowing_a_parent_narrows_its_descendants() {
    let Some((world, upstream)) = start() else { return };
    world.create("top", "--delegate --allow api.test --allow other.test --allow git.test");
    world.exec("top", "gabion create --name kid --delegate --allow api.test --allow other.test").ok();
    world.exec("top.kid", "gabion create --name kid --allow api.test").ok();
    let reaches = |name, host| world.exec(name, &format!("curl -sS https://{host}")).code == 0;
    assert!(reaches("top.kid.kid", "api.test") && reaches("top.kid", "other.test"));
    assert!(!reaches("top.kid.kid", "other.test") && !reaches("top.kid", "git.test"));

    world.exec("top", "gabion allow kid git.test").ok();
    assert!(reaches("top.kid", "git.test"));
    world.exec("top", "gabion allow kid model.test").exits(125).says("more than the parent has");
    world.gabion("allow top.kid model.test").exits(125).says("more than the parent has");

    world.gabion("deny top api.test").ok();
    upstream.forget();
    assert!(!reaches("top.kid.kid", "api.test") && !reaches("top.kid", "api.test"));
    world.exec("top", "gabion stop kid; gabion start kid || true").ok();
    assert!(!reaches("top.kid", "api.test") && !upstream.saw("api.test"));
}

#[test]
fn a_secret_is_passed_on_and_neither_sees_it() {
    let Some((mut world, upstream)) = start() else { return };
    world.set("KEY", SECRET);
    world.create("top", "--delegate --secret KEY@api.test --allow other.test");
    world.environment.clear();
    let ask = r#"sh -c 'env; curl -sS -H "Authorization: Bearer $KEY" https://api.test'"#;
    let with =
        |flags: &str| world.exec("top", &format!("gabion run --rm {flags} -- {ask}")).never_says(SECRET);
    with("--allow api.test:443").exits(0).says("fine");
    assert!(!upstream.saw(SECRET));
    with("--secret KEY@api.test").exits(0).says("fine Bearer ****");
    assert!(upstream.saw(&format!("api.test got Bearer {SECRET}")));
    with("--secret KEY@other.test").exits(125).says("KEY@other.test");
    assert_eq!(world.stored_with(SECRET), "");
}

#[test]
fn a_childs_resources_come_out_of_its_parents() {
    let world = parent("--pids 120 --disk 64m");
    let forks = |name, count: u32| -> u32 {
        let started = world.exec(name, &format!("probe forks {count}; kill 0")).stdout;
        wait_until("they have ended", || !world.exec(name, "cat /proc/[0-9]*/comm").stdout.contains("probe"));
        started.trim().parse().unwrap()
    };
    assert_eq!(forks("top", 70), 70);
    world.exec("top", "gabion create --name kid --pids 80").ok();
    world.exec("top", "gabion create --pids 80").exits(125).says("top can spare");
    assert!((50..80).contains(&forks("top.kid", 100)));
    // Without a cgroup, what it has lent is only counted.
    if has_cgroups() && !has_own_kernel() {
        assert!(forks("top", 70) < 40);
    }
    world.exec("top", "gabion stop kid").ok();
    assert_eq!(forks("top", 70), 70);
    world.exec("top", "gabion create --name next --pids 80").ok();

    world.exec("top", "head -c 40M /dev/urandom > mine").ok();
    world.exec("top.next", "head -c 40M /dev/urandom > too");
    wait_until("the family is over its disk limit", || {
        world.gabion("log top --type limit").ok().contains("--disk")
    });
}

#[test]
fn ending_a_parent_ends_its_descendants_and_keeps_their_changes() {
    let world = parent("");
    let family = "gabion create --name kid --delegate; gabion exec kid -- sh -c 'touch made; gabion create --name kid'";
    world.exec("top", family).ok();
    world.gabion("stop top").ok();
    assert_eq!([state_of(&world, "top.kid"), state_of(&world, "top.kid.kid")], ["stopped", "stopped"]);
    for command in ["start top.kid", "fork top.kid"] {
        world.gabion(command).exits(125).says("child of top");
    }
    world.gabion("start top").ok();
    world.exec("top", "gabion start kid; gabion exec kid -- test -e made").ok();

    let supervisor = world.gabion("inspect top --json").json()["supervisor"].as_u64().unwrap();
    signal(supervisor as u32, rustix::process::Signal::KILL);
    wait_until("the child has ended", || state_of(&world, "top.kid") != "running");
    world.gabion("rm top").exits(125).says("top.kid");
    world.gabion("rm --force top").ok();
    assert_eq!(world.sandboxes(), Vec::<Value>::new());
}

#[test]
fn depth_and_number_have_limits() {
    // A microVM's default memory is too little to share among three more machines.
    let world = parent(if differs(Difference::RootOwnsKernel) { "--memory 16g" } else { "" });
    let nested = |last: &str| {
        format!("gabion run --rm --delegate -- gabion run --rm --delegate -- gabion run --rm {last}")
    };
    world.exec("top", &nested("-- cat notes")).exits(0).says("five");
    world.exec("top", &nested("--delegate -- true")).exits(125).says("3 deep");
    world.exec("top", "for n in $(seq 16); do gabion run -q -- touch $n; done").ok();
    world.exec("top", "gabion run -- true").exits(125).says("16 children, which is the limit");
}
