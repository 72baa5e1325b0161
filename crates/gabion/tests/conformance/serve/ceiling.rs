//! No request gets more time, disk or memory than the operator gives, or anything of the operator's own.

use rustix::process::Signal;
use serde_json::json;

use crate::support::client::{Client, Sandbox};
use crate::support::server::plan_to_run;
use crate::support::*;

/// The child has a tracer already, so a pause can only signal it. Its timer sends SIGCONT, and it spins for a minute.
const ESCAPE: &str = "import ctypes, os, time
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
if os.fork(): time.sleep(1000)
assert libc.ptrace(0, 0, 0, 0) == 0 and libc.timer_create(1, (ctypes.c_int * 16)(0, 0, 18), ctypes.byref(timer)) == 0
assert libc.timer_settime(timer, 0, (ctypes.c_long * 4)(1, 0, 1, 0), None) == 0
print(\"ready\", flush=True)
while time.process_time() < 60: pass";

#[test]
fn a_request_for_more_than_the_ceiling_is_refused_with_the_flag() {
    let world = World::new();
    let server = world.serve("--timeout 10m --allow api.test");
    let (api, sandbox) = (&server.api, server.api.create(json!({})));
    for (fields, status, words) in [
        (json!({ "timeout": 601 }), 400, "gabion serve --timeout"),
        (json!({ "cpuCount": 100_000 }), 400, "gabion serve --cpus"),
        (json!({ "memoryMB": 1_u64 << 40 }), 400, "gabion serve --memory"),
        (json!({ "network": { "allowOut": ["other.test"] } }), 403, "gabion serve --allow other.test"),
        (json!({ "network": { "allowOut": ["api.test:22"] } }), 403, "gabion serve --allow api.test:22"),
        (json!({ "network": { "allowOut": ["localhost:7420"] } }), 403, "gabion serve --allow"),
        (json!({ "network": { "rules": { "other.test": [] } } }), 403, "gabion serve --allow other.test"),
    ] {
        api.try_to_create(fields).unwrap().is(status).says(words);
    }
    for (rest, field) in
        [("/timeout", "timeout"), ("/connect", "timeout"), ("/fork", "timeout"), ("/refreshes", "duration")]
    {
        sandbox.call("POST", rest, json!({ field: 601 })).is(400).says("10m");
        assert!(sandbox.call("POST", rest, json!({ field: 600 })).status < 300);
    }
    sandbox.call("PUT", "/network", json!({ "allowOut": ["other.test"] })).is(403);
    let build = api.ask_to_build(json!({ "name": "small", "memoryMB": 128, "maxMemoryMB": 256 }));
    api.call(&format!("POST /v2/templates/{build}"), json!({ "fromTemplate": "base" })).is(202);
    api.wait_for_build(&build);
    api.try_to_create(json!({ "templateID": "small", "memoryMB": 257 }))
        .unwrap()
        .is(400)
        .says("maximum of 256");
}

#[test]
fn no_sandbox_may_reach_the_server() {
    let world = World::new();
    for rule in ["--host-port 7421", "--allow 127.0.0.1:7421"] {
        world
            .gabion(&format!("serve --listen 127.0.0.1:7421 {rule}"))
            .exits(125)
            .says("the server's own port");
    }
}

#[test]
fn no_way_of_resuming_loses_the_deadline() {
    let world = World::new();
    let server = world.serve("");
    for (pauses, keeps_memory, end) in
        [(true, true, "paused"), (true, false, "paused"), (false, true, "gone"), (false, false, "gone")]
    {
        let sandbox = server.api.create(json!({ "autoPause": pauses }));
        sandbox.call("POST", "/pause", json!({ "memory": keeps_memory })).is(204);
        sandbox.call("POST", "/connect", json!({ "timeout": 0 }));
        wait_until(end, || {
            world.sandboxes().iter().all(|known| known["state"] != "running") && sandbox.state() == end
        });
    }
}

#[test]
fn a_sandbox_that_undoes_its_pause_is_stopped() {
    let world = World::new();
    let server = world.serve("");
    let [quiet, loose, unheld] = [(); 3].map(|()| server.api.create(json!({})));
    if has_own_kernel() {
        // The host stops all of that kernel, so nothing in it can go on.
        loose.leave("sh -c 'while :; do echo >> /tmp/ticks; done'");
        let written =
            || world.host("find $GABION_HOME/sandboxes -name 'work-*' -prune -o -name ticks -printf %s").ok();
        wait_until("it is at work", || !written().is_empty());
        loose.call("POST", "/pause", "").is(204);
        let before = written();
        // Saving it is work for what runs the kernel, which is not taken for the workload's.
        world.gabion(&format!("snapshot {} saved", loose.id)).exits(0).never_says("not the processes");
        std::thread::sleep(std::time::Duration::from_secs(2));
        assert_eq!(world.gabion(&format!("inspect {} --json", loose.id)).json()["state"], "paused");
        return assert_eq!(written(), before);
    }
    assert_eq!(loose.start(&format!("python3 -c '{ESCAPE}'")).unwrap().output().unwrap().trim(), "ready");
    for sandbox in [&quiet, &unheld] {
        sandbox.leave("sleep 1000");
    }
    let about = |sandbox: &Sandbox| world.gabion(&format!("inspect {} --json", sandbox.id)).json();
    let inside = |sandbox: &Sandbox| descendants(about(sandbox)["supervisor"].as_u64().unwrap() as u32);
    for sandbox in [&quiet, &loose, &unheld] {
        sandbox.call("POST", "/pause", "").is(204);
    }
    // The last of the guest's children holds the others.
    signal(*inside(&unheld).last().unwrap(), Signal::KILL);
    // A timer could do this from inside too.
    signal(inside(&loose)[1], Signal::KILL);
    wait_until("both are stopped", || {
        [&loose, &unheld].iter().all(|sandbox| about(sandbox)["state"] == "stopped")
    });
    assert_eq!(about(&quiet)["state"], "paused");
}

#[test]
fn snapshots_forks_and_volumes_do_not_add_to_the_disk_without_end() {
    let world = World::new();
    let server = world.serve("--disk 16m");
    let (api, fill) = (&server.api, |path: &str| format!("head -c 10M /dev/zero > {path}"));
    let sandbox = api.create(json!({}));
    sandbox.inside.call("POST /files?path=large", " ".repeat(16 << 20)).is(507);
    assert_eq!(sandbox.run(&fill("one")), "");
    sandbox.call("POST", "/snapshots", json!({ "name": "same" })).is(201);
    assert_eq!(sandbox.run(&fill("two")), "");
    sandbox.call("POST", "/snapshots", json!({ "name": "same" })).is(507).says("gabion serve --disk");
    sandbox.call("POST", "/fork", "").is(507);

    let volume = api.call("POST /volumes", json!({ "name": "data" })).is(201).json();
    let content = Client::new(&api.address)
        .with("Authorization", &format!("Bearer {}", volume["token"].as_str().unwrap()));
    let target = |what: &str, path: &str| {
        format!("/volumecontent/{}/{what}?path={path}", volume["volumeID"].as_str().unwrap())
    };
    let upload =
        |path: &str| content.call(&format!("PUT {}", target("file", path)), " ".repeat(10 << 20)).status;
    let statuses = std::thread::scope(|scope| {
        ["a", "b", "c"].map(|name| scope.spawn(move || upload(name))).map(|call| call.join().unwrap())
    });
    assert!(statuses.iter().filter(|status| **status == 201).count() <= 1, "{statuses:?}");
    assert!(statuses.contains(&201) || upload("a") == 201);
    let mounted = json!({ "volumeMounts": [{ "name": "data", "path": "/data" }] });
    let writer = api.create(mounted.clone());
    let said = writer.run(&fill("/data/more"));
    assert_eq!(said, "", "{}", world.gabion(&format!("log {}", writer.id)).stdout);
    api.try_to_create(mounted).unwrap().is(507);
    writer.call("POST", "/fork", "").is(507);
    writer.call("POST", "/pause", json!({ "memory": false })).is(204);
    writer.call("POST", "/connect", "").is(507).says("the volume");
    content.call(&format!("DELETE {}", target("path", "more")), "").is(204);
    writer.call("POST", "/connect", "").is(201);
    // What is too deep to measure counts as too much.
    content.call(&format!("PUT {}", target("file", &"d/".repeat(500))), "").is(201);
    content.call(&format!("PUT {}", target("file", "small")), "").is(507);
}

#[test]
fn a_build_ends_with_its_template_or_at_the_timeout() {
    let world = World::new();
    let mut server = world.serve("");
    let api = server.api.clone();
    let build = api.begin_build("slow", plan_to_run("echo begun; sleep 1000"));
    wait_until("its step runs", || api.get(&format!("/templates/{build}/status")).text.contains("\"begun\""));
    api.call("DELETE /templates/slow", "").is(204);
    let is_over = || api.get("/metrics").text.contains("gabion_builds 0") && world.sandboxes().is_empty();
    wait_until("nothing is left of it", || is_over() && !world.gabion("image ls").ok().contains("template"));
    server.end(Signal::TERM);
    server.start_again("--timeout 2s");
    let status = api.build("slow", plan_to_run("sleep 1000"));
    assert!(status["reason"]["message"].as_str().unwrap().contains("gabion serve --timeout"), "{status}");
    wait_until("its step has ended", is_over);
}

#[test]
fn nothing_of_the_operators_reaches_a_sandbox() {
    let mut world = World::new();
    world.set("KEY", SECRET);
    world.write("~/.gitconfig", format!("[user]\nname = {SECRET}\n[include]\npath = ~/work\n"));
    world.write("~/work", format!("[user]\nemail = {SECRET}\n"));
    world.write("~/shared/note", SECRET);
    world.write("note", SECRET);
    let settings = "env = ['KEY']\nmount = ['~/shared']\nallow = ['api.test']\ndeny = ['denied.test']\n";
    world.write("~/.config/gabion/config.toml", settings);
    let search = "env | grep -q made-up-secre[t] && echo environment; grep -rlsa made-up-secre[t] ~ /home /root /etc /tmp /workspace; true";
    world.run("", search).says("environment").says("/work\n").says("shared/note");
    let server = world.serve("");
    assert_eq!(server.api.create(json!({})).run(search), "");
    let policy = server.api.get("/gabion/v1/policy").json();
    assert_eq!([&policy["allow"], &policy["deny"]], [&json!([]), &json!(["denied.test"])]);
}

#[test]
fn a_templates_links_lead_nowhere_on_the_host() {
    let world = World::new();
    world.write("~/decoy/note", SECRET);
    let (server, decoy) = (world.serve(""), world.path("~/decoy"));
    for (name, place) in [("etc", "/etc/ssl"), ("home", "/home/user"), ("usr", "/usr"), ("volume", "/data")] {
        let (layer, hash) = (
            images::Tar::default().symlink(&place[1..], decoy.to_str().unwrap()).bytes(),
            format!("hash{name}"),
        );
        let build = server.api.ask_to_build(json!({ "name": name }));
        let link =
            server.api.get(&format!("/templates/{}/files/{hash}", build.split('/').next().unwrap())).json();
        let target = link["url"].as_str().unwrap().split_once(&server.api.address).unwrap().1;
        assert_eq!(server.api.send(&format!("PUT {target}"), &images::gzip(&layer)).unwrap().status, 200);
        let step = json!({ "type": "COPY", "args": [".", "/", "", ""], "filesHash": hash });
        server
            .api
            .call(&format!("POST /v2/templates/{build}"), json!({ "fromTemplate": "base", "steps": [step] }))
            .is(202);
        assert_eq!(server.api.wait_for_build(&build)["status"], "ready");
        server.api.call("POST /volumes", json!({ "name": name })).is(201);
        let sandbox = server
            .api
            .create(json!({ "templateID": name, "volumeMounts": [{ "name": name, "path": "/data/inner" }] }));
        sandbox.inside.get(&format!("/files?path={place}/note")).is(404);
        sandbox.inside.call(&format!("POST /files?path={place}/new"), "");
        assert_eq!(world.host("ls -A ~/decoy").ok(), "note\n");
    }
}

#[test]
fn a_sandbox_that_the_operator_wakes_has_a_deadline_again() {
    let world = World::new();
    let server = world.serve("");
    for (keeps_memory, waking) in [(true, "resume"), (false, "start")] {
        let sandbox = server.api.create(json!({}));
        sandbox.call("POST", "/pause", json!({ "memory": keeps_memory })).is(204);
        world.gabion(&format!("{waking} {}", sandbox.id)).ok();
        let end = sandbox.call("GET", "", "").is(200).json()["endAt"].as_str().map(gabion_base::Time::parse);
        assert!(end.flatten().unwrap().since(gabion_base::Time::now()).as_secs() > 200);
        assert_eq!(sandbox.run("sudo su user -c 'id -un'"), "user\n");
    }
}
