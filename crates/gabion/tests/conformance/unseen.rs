//! What `apply` does about changes that a sandbox has made since the user's `diff`.

use crate::support::terminal::Session;
use crate::support::*;

/// Runs a command at the terminal that is to end without a question, and with success.
fn succeed(session: &mut Session, command: &str) {
    session.enter(&format!("GABION_PAGER= {command}; echo status $?"));
    session.expect("status 0");
    session.expect_prompt();
}

/// Runs an apply that is to ask about exactly these paths, and answers it.
fn answer(session: &mut Session, arguments: &str, paths: &[&str], reply: &str) {
    session.enter(&format!("gabion apply {arguments}; echo status $?"));
    session.expect_question("apply anyway? [y/N]");
    session.expect_words(&format!("since your diff, {} path", paths.len()));
    for path in paths {
        session.expect(&format!("          {path}"));
    }
    session.press(&format!("{reply}\r"));
    session.expect(if reply == "y" { "status 0" } else { "status 125" });
    session.expect_prompt();
}

#[test]
fn apply_asks_about_what_has_changed_or_appeared_since_the_diff() {
    let world = World::with_repository();
    world.create("box", "");
    world.exec("box", "echo seen | tee edited same mode; git commit -qm seen --allow-empty").ok();
    let mut session = Session::open(&world);
    succeed(&mut session, "gabion diff box");
    let script = "touch -r edited /tmp/time; echo evil > edited; touch -r /tmp/time edited; echo seen > same
        chmod +x mode; touch new; rm outer; git commit -qm unseen --allow-empty";
    world.exec("box", script).ok();
    world.host("$GABION stop box; $GABION start box; $GABION diff box").ok();
    let before = world.snapshot();
    answer(&mut session, "box", &[".git/refs/heads/main", "edited", "mode", "new", "outer"], "n");
    assert_eq!(world.snapshot(), before);

    succeed(&mut session, "gabion apply box -- same");
    succeed(&mut session, "gabion diff box -- mode outer");
    succeed(&mut session, "gabion diff box --stat");
    answer(&mut session, "box", &[".git/refs/heads/main", "edited"], "y");
    assert_eq!(world.read("edited") + &world.subjects("main"), "evil\nunseen seen start");

    world.exec("box", "echo later > edited").ok();
    succeed(&mut session, "gabion apply box");
    assert_eq!(world.read("edited"), "later\n");
}

#[test]
fn apply_does_not_ask_about_the_users_own_work_or_what_was_there_at_the_diff() {
    let world = World::with_repository();
    world.host("echo build > .gitignore").ok();
    let script =
        "echo new > new; git add new; git commit -qm agent; mv file moved; mkdir build empty; touch build/out
        sleep 0.1";
    world.run("--name box", script).ok();
    let mut session = Session::open(&world);
    succeed(&mut session, "gabion diff box -- new");
    world.host("echo mine > outer; git commit -qam user").ok();
    succeed(&mut session, "gabion apply box --ignored");
    assert!(world.has("moved") && world.has("build/out"));
}

#[test]
fn a_script_is_never_asked() {
    let world = World::new();
    world.create("box", "");
    world.exec("box", "echo seen > file").ok();
    succeed(&mut Session::open(&world), "gabion diff box");
    world.exec("box", "echo later > file").ok();
    world.gabion("apply box").exits(0).never_says("since your diff");
    assert_eq!(world.read("file"), "later\n");
}
