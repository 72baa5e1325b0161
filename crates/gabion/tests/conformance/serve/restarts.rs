//! Sandboxes, commands and deadlines outlast their clients and their server.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Signal;
use serde_json::json;

use crate::support::client::{Client, Reply, Sandbox};
use crate::support::*;

/// Answers each line with how many it has had, which only its memory knows.
const COUNTER: &str = "n=0; while read line; do n=$((n + 1)); echo $n; done";

/// Creates sandboxes, and writes files in them, until told to stop. Notes all that was acknowledged.
fn load(api: &Client, is_over: &AtomicBool, written: &Mutex<Vec<(Sandbox, String)>>) {
    while !is_over.load(Ordering::Relaxed) {
        let Ok(created) = api.try_to_create(json!({ "timeout": 3600 })) else {
            std::thread::sleep(std::time::Duration::from_millis(5));
            continue;
        };
        let sandbox = api.sandbox(&created.is(201).json());
        for number in 0..4 {
            let name = format!("file{number}");
            let is_written = if number % 2 == 0 {
                sandbox
                    .start(&format!("printf {name} > {name}; echo done"))
                    .and_then(Reply::rest)
                    .map(|said| assert_eq!(said, "done\n"))
            } else {
                sandbox
                    .inside
                    .send(&format!("POST /files?path={name}"), name.as_bytes())
                    .map(|reply| assert_eq!(reply.status, 200))
            };
            written.lock().unwrap().extend(is_written.ok().map(|()| (sandbox.clone(), name)));
        }
    }
}

#[test]
fn a_server_that_is_killed_under_load_loses_no_sandbox_file_or_process() {
    let world = World::new();
    let mut server = world.serve("");
    let api = server.api.clone();
    let counters = [(); 2]
        .map(|()| api.create(json!({ "timeout": 3600 })))
        .map(|sandbox| (sandbox.leave(COUNTER), sandbox));
    let (is_over, written) = (AtomicBool::new(false), Mutex::new(Vec::new()));
    std::thread::scope(|scope| {
        (0..3).for_each(|_| drop(scope.spawn(|| load(&api, &is_over, &written))));
        let rounds = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for round in 1..=3 {
                let before = written.lock().unwrap().len();
                wait_until("the load is under way", || written.lock().unwrap().len() > before + 5);
                server.end(Signal::KILL);
                server.start_again("");
                for (pid, sandbox) in &counters {
                    let mut listener = sandbox.attach(*pid);
                    sandbox.type_in(*pid, "count\n");
                    assert_eq!(listener.output().unwrap(), format!("{round}\n"));
                }
            }
        }));
        is_over.store(true, Ordering::Relaxed);
        rounds.unwrap();
    });
    for (sandbox, name) in written.into_inner().unwrap() {
        assert_eq!(sandbox.inside.get(&format!("/files?path={name}")).is(200).text, name);
    }
    // Those whose creation nobody heard of are not strays either.
    wait_until("the server lists every sandbox", || {
        api.get("/sandboxes").json().as_array().unwrap().len() == world.sandboxes().len()
    });
}

#[test]
fn deadlines_hold_while_no_server_runs() {
    let world = World::new();
    let mut server = world.serve("");
    let [ending, pausing, staying] =
        [false, true, false].map(|pauses| server.api.create(json!({ "autoPause": pauses })));
    let counter = pausing.leave(COUNTER);
    for sandbox in [&ending, &pausing] {
        sandbox.call("POST", "/timeout", json!({ "timeout": 4 })).is(204);
    }
    let deadline = staying.call("GET", "", "").json()["endAt"].clone();
    server.end(Signal::KILL);
    wait_until("one is gone and one is paused", || {
        let mut states: Vec<_> = world.sandboxes().iter().map(|known| known["state"].to_string()).collect();
        states.sort();
        states == ["\"paused\"", "\"running\""]
    });
    server.start_again("");
    assert_eq!([&ending, &pausing, &staying].map(Sandbox::state), ["gone", "paused", "running"]);
    assert_eq!(staying.call("GET", "", "").json()["endAt"], deadline);
    pausing.call("POST", "/connect", "").is(201);
    pausing.type_in(counter, "count\n");
    assert_eq!(pausing.attach(counter).output().unwrap(), "1\n");
}

#[test]
fn a_command_goes_on_without_its_client_and_can_be_attached_to_again() {
    let world = World::new();
    let sandbox = world.serve("");
    let sandbox = sandbox.api.create(json!({}));
    let pid = sandbox.leave("read line; echo unheard; touch passed; read line; echo heard $line; exit 3");
    // Until then, output would go to the connection that has closed.
    wait_until("the server has seen the client leave", || {
        sandbox.owner.get("/metrics").text.contains("gabion_connections 1\n")
    });
    sandbox.type_in(pid, "go\n");
    wait_until("it has gone on", || sandbox.inside.get("/files?path=passed").status == 200);
    let listener = sandbox.attach(pid);
    sandbox.type_in(pid, "again\n");
    assert_eq!(listener.rest().unwrap(), "unheard\nheard again\nexit status 3");
}

#[test]
fn a_shutdown_is_clean_and_a_retried_create_makes_one_sandbox() {
    let world = World::new();
    let mut server = world.serve("");
    world.gabion("serve --listen 127.0.0.1:0").exits(125).says("already");
    let retrying = server.api.with("Idempotency-Key", "first");
    let first = retrying.create(json!({}));
    assert_eq!(retrying.create(json!({})).id, first.id);
    retrying.try_to_create(json!({ "timeout": 9 })).unwrap().is(409);
    assert_eq!(server.end(Signal::TERM), Some(0));
    assert_eq!(server.log("stopping")[0]["sandboxes"], 1);
    assert_eq!(world.exec(&first.id, "whoami").ok(), "user\n");
    server.start_again("");
    assert_eq!(retrying.create(json!({})).id, first.id);
    assert_ne!(server.key("other").with("Idempotency-Key", "first").create(json!({})).id, first.id);
}

#[test]
fn the_command_line_and_the_api_see_the_same_sandboxes() {
    let world = World::new();
    let server = world.serve("");
    let sandbox = server.api.create(json!({}));
    sandbox.run("echo kept > note");
    world.gabion(&format!("log {}", sandbox.id)).says("echo kept");
    world.gabion(&format!("stop {}", sandbox.id)).ok();
    assert_eq!(sandbox.state(), "paused");
    sandbox.call("POST", "/connect", "").is(201);
    sandbox.call("POST", "/pause", json!({ "memory": false })).is(204);
    world.gabion(&format!("start {}", sandbox.id)).ok();
    assert_eq!(sandbox.run("cat note"), "kept\n");
    world.gabion(&format!("rm --force {}", sandbox.id)).ok();
    assert_eq!(sandbox.state(), "gone");
    sandbox.inside.get("/health").is(502).says("was not found");
    world.create("own", "");
    assert_eq!(server.api.get("/sandboxes").json(), json!([]));
    server.api.get("/sandboxes/own").is(404);
}

#[test]
fn env_points_at_a_dead_port_when_it_fails() {
    let world = World::new();
    let shown = |flags: &str| {
        world.host(&format!("eval \"$($GABION env {flags})\"; echo $E2B_API_URL $E2B_SANDBOX_URL"))
    };
    assert_eq!(shown("--key no/name").ok(), "http://127.0.0.1:1 http://127.0.0.1:1\n");
    assert_eq!(shown("--no-such-flag").ok(), "http://127.0.0.1:1 http://127.0.0.1:1\n");
    let server = world.serve("");
    assert_eq!(shown("").ok(), format!("http://{0} http://{0}\n", server.api.address));
}

#[test]
fn a_server_names_a_damaged_sandbox_once_and_serves_the_others() {
    let world = World::new();
    let mut server = world.serve("");
    let [damaged, whole] = [(); 2].map(|()| server.api.create(json!({ "timeout": 3600 })));
    damaged.call("POST", "/pause", "").is(204);
    server.end(Signal::TERM);
    let record = format!("$GABION_HOME/sandboxes/{}/record.json", damaged.id);
    world.host(&format!("test -e {record}; echo '{{' > {record}")).ok();
    server.start_again("");
    for _ in 0..2 {
        assert_eq!(
            server.api.get("/v2/sandboxes").is(200).says(&whole.id).json().as_array().unwrap().len(),
            1
        );
        damaged.call("GET", "", "").is(404);
    }
    assert_eq!(whole.run("echo fine"), "fine\n");
    let named = server.log("damaged-record");
    assert!(named.len() == 1 && named[0].to_string().contains(&damaged.id), "{named:?}");
    assert_eq!(world.host(&format!("cat {record}")).ok(), "{\n");
}
