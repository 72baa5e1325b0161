//! Records that cannot be read are named and left alone, and nothing takes their place.

use crate::support::*;

#[test]
fn a_damaged_record_or_a_newer_format_is_named_and_left_alone() {
    let world = World::new();
    for name in ["broken", "lost", "fine"] {
        world.run(&format!("--name {name}"), &format!("touch {name}")).ok();
    }
    let damage = "cd $GABION_HOME; echo '{' > sandboxes/broken/record.json; rm sandboxes/lost/record.json
        touch -d '40 days ago' logs/* sandboxes/*";
    world.host(damage).ok();
    world.gabion("diff broken").exits(125).says("record.json");
    for unnamed in ["diff", "apply"] {
        world.gabion(unnamed).exits(125).says("has a damaged record");
    }
    world.gabion("apply fine").ok();
    let elsewhere = "mkdir ~/other; cd ~/other; $GABION run -- touch made; $GABION apply; test -e made";
    world.host(elsewhere).ok();
    world.gabion("prune --force").exits(0).says("broken has a damaged").says("lost has a damaged");
    assert!(world.sandboxes().iter().map(|sandbox| &sandbox["state"]).eq(["damaged"; 2]));
    world.gabion("log broken").exits(0).says("touch broken");
    world.host("echo 99 > $GABION_HOME/format").ok();
    world.run("", "true").exits(125).says("upgrade Gabion");
}

#[test]
fn a_running_sandbox_with_a_damaged_record_can_be_ended() {
    let world = World::new();
    for name in ["kept", "gone"] {
        world.create(name, "");
        world.exec(name, "touch made").ok();
        let supervisor =
            world.gabion(&format!("inspect {name} --json")).json()["supervisor"].as_u64().unwrap();
        let inside = descendants(supervisor as u32);
        world.host(&format!("echo garbage > $GABION_HOME/sandboxes/{name}/record.json")).ok();
        world.gabion("prune").says(&format!("{name} has a damaged record"));
        world.gabion(if name == "kept" { "stop kept" } else { "rm --force gone" }).ok();
        wait_until_gone(&inside);
    }
    assert_eq!((world.sandboxes().len(), world.changes()), (1, vec!["added made".to_owned()]));
}

#[test]
fn undo_does_not_pass_over_an_apply_whose_record_is_damaged() {
    let world = World::new();
    for name in ["first", "second"] {
        world.run(&format!("--name {name} --apply"), &format!("touch {name}")).ok();
    }
    world.host("truncate -s 20 $(ls -d $GABION_HOME/undo/* | tail -n 1)/plan").ok();
    world.gabion("undo").exits(125).says("/plan").says("gabion undo first");
    world.gabion("prune").exits(0).says("/plan");
    assert!(world.has("first") && world.has("second"));
    world.gabion("undo first").exits(0).says("damaged");
    world.run("--apply", "touch third").ok();
    world.gabion("undo").ok();
    assert_eq!(["first", "second", "third"].map(|file| world.has(file)), [false, true, false]);
}

#[test]
fn a_damaged_journal_snapshot_or_key_holds_up_nothing_else() {
    let world = World::new();
    world.create("box", "");
    world.host("$GABION snapshot box saved; $GABION keys create ci; $GABION keys create other").ok();
    let files = "journals/1/plan snapshots/saved.json serve/keys/ci.json";
    world.host(&format!("cd $GABION_HOME; mkdir journals/1; echo '{{' | tee {files}")).ok();
    world.run("--apply", "touch made").exits(0).says("journals/1/plan");
    world.gabion("prune").exits(0).says("snapshots/saved.json");
    world.gabion("keys ls").exits(0).says("other").says("keys/ci.json");
    world.gabion("keys create ci").exits(125).says("restore that file");
    assert!(world.has("made"));
    assert_eq!(world.host(&format!("cd $GABION_HOME; cat {files}")).ok(), "{\n".repeat(3));
}

#[test]
fn a_directory_with_other_files_is_not_taken_for_the_state() {
    let mut world = World::new();
    for file in ["cache/mine", "journals/2024/mine", "trash/mine", "notes"] {
        world.set("GABION_HOME", world.path("~/data"));
        world.write(&format!("~/data/{file}"), "mine");
        let listing = || world.host("find ~/data -printf '%p %m\\n'").ok();
        let before = listing();
        for command in ["ls", "doctor", "prune --force", "run -- true"] {
            world.gabion(command).exits(125).says("has other files").says("data/gabion");
        }
        assert_eq!(listing(), before);
        world.host("rm -r ~/data").ok();
    }
    // A new disk, on which a first run was cut short.
    world.host("mkdir -p ~/data/lost+found/1 ~/data/cache; touch ~/data/.draft-1; $GABION ls").ok();
}
