//! What E2B lacks, and what an operator watches.

use std::io::BufRead;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn the_audit_trail_streams_until_its_sandbox_is_gone() {
    let world = World::new();
    let server = world.serve("");
    let sandbox = server.api.create(json!({}));
    let trail = format!("/gabion/v1/sandboxes/{}/audit", sandbox.id);
    let stream = server.api.send(&format!("GET {trail}?type=exec,lifecycle&follow=true"), b"").unwrap();
    let mut records = stream.body.lines().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    sandbox.run("/bin/echo marker");
    assert!(records.any(|record| record["argv"] == json!(["/bin/echo", "marker"])));
    sandbox.call("DELETE", "", "").is(204);
    let rest: Vec<Value> = records.collect();
    assert!(!rest.is_empty() && rest.iter().all(|record| record["type"] == "lifecycle"), "{rest:?}");
    assert_eq!(server.api.get(&trail).text, world.gabion(&format!("log --json {}", sandbox.id)).ok());
    server.api.get(&format!("{trail}?type=colour")).is(400);
}

#[test]
fn a_diff_has_what_changed_since_the_creation_and_follows_no_link() {
    let world = World::new();
    world.write("~/decoy", SECRET);
    let server = world.serve("");
    let first = server.api.create(json!({}));
    first.run("echo old > changed; touch deleted kept");
    first.call("POST", "/snapshots", json!({ "name": "start" })).is(201);
    let sandbox = server.api.create(json!({ "templateID": "start" }));
    sandbox.run(&format!("echo new > changed; rm deleted; ln -s {} link", world.path("~/decoy").display()));
    sandbox.call("POST", "/snapshots", "").is(201);
    sandbox.run("echo added > added");
    let diff = server.api.get(&format!("/gabion/v1/sandboxes/{}/diff?patch=true&path=/home", sandbox.id));
    let diff = diff.is(200).says(r"-old\n+new\n");
    let describe = |change: &Value| {
        format!("{} {}", change["kind"], change["path"]).replace(['"'], "").replace("/home/user/", "")
    };
    let changes: Vec<_> = diff.json()["changes"].as_array().unwrap().iter().map(describe).collect();
    assert_eq!(changes, ["added added", "modified changed", "deleted deleted", "added link"]);
    assert!(!diff.text.contains(SECRET));
}

#[test]
fn a_diff_sees_an_edit_that_keeps_the_size_and_the_time() {
    let world = World::new();
    let server = world.serve("");
    let first = server.api.create(json!({}));
    first.run("echo old > file; touch -d 2020-01-01 file");
    first.call("POST", "/snapshots", json!({ "name": "start" })).is(201);
    let sandbox = server.api.create(json!({ "templateID": "start" }));
    sandbox.run("echo new > file; touch -d 2020-01-01 file");
    let diff = server.api.get(&format!("/gabion/v1/sandboxes/{}/diff?patch=true&path=/home", sandbox.id));
    let changes = diff.is(200).says(r"-old\n+new\n").json()["changes"].clone();
    assert_eq!((&changes[0]["kind"], &changes[0]["path"]), (&json!("modified"), &json!("/home/user/file")));
}

fn required<'a>(description: &'a Value, schema: &'a Value) -> Vec<&'a str> {
    let schema = schema["$ref"].as_str().map_or(schema, |name| description.pointer(&name[1..]).unwrap());
    let list = |name: &str| schema[name].as_array().into_iter().flatten();
    list("required")
        .filter_map(Value::as_str)
        .chain(list("allOf").flat_map(|part| required(description, part)))
        .collect()
}

#[test]
fn every_route_of_the_description_answers_with_the_fields_that_it_names() {
    let world = World::new();
    let server = world.serve("");
    let (sandbox, description) =
        (server.api.create(json!({})), server.api.get("/gabion/v1/openapi.json").json());
    let mut checked = 0;
    for (path, methods) in description["paths"].as_object().unwrap() {
        for (method, operation) in
            methods.as_object().unwrap().iter().filter(|(name, _)| *name != "parameters")
        {
            let line = format!("{} /gabion/v1{}", method.to_uppercase(), path.replace("{id}", &sandbox.id));
            let answer = server
                .api
                .call(&line, if method == "post" { r#"{"rules":["api.test"]}"# } else { "" })
                .is(200);
            let schema = &operation["responses"]["200"]["content"]["application/json"]["schema"];
            for field in required(&description, schema) {
                assert!(answer.json().get(field).is_some(), "{line} has no {field}");
                checked += 1;
            }
        }
    }
    assert!(checked > 10, "{checked}");
}

#[test]
fn health_metrics_and_the_log_tell_what_happened() {
    let world = World::new();
    let server = world.serve("");
    let anyone = client::Client::new(&server.api.address);
    anyone.get("/health").is(200);
    anyone.get("/metrics").is(401);
    let [paused, running] = [(); 2].map(|()| server.api.create(json!({})));
    paused.call("POST", "/pause", "").is(204);
    running.inside.get(&format!("/files?path={SECRET}&username=%1b%5b31m"));
    let metrics = server.api.get("/metrics").is(200).text;
    for line in [
        "gabion_sandboxes{state=\"running\"} 1",
        "gabion_sandboxes{state=\"paused\"} 1",
        "gabion_sandboxes_created_total 2",
        "gabion_requests_total{part=\"control\",status=\"201\"} 2",
        "gabion_request_seconds_bucket{part=\"envd\",le=\"+Inf\"} 1",
    ] {
        assert!(metrics.lines().any(|known| known == line), "no {line} in {metrics}");
    }
    assert_eq!(server.log("created")[1]["sandbox"], running.id);
    let request = server.log("request").into_iter().find(|line| line["part"] == "envd").unwrap();
    assert_eq!([&request["key"], &request["path"], &request["sandbox"]], ["default", "/files", &running.id]);
    assert!(!server.log_text().contains('\x1b'));
}
