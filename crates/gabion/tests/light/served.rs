//! Both tiers through the server.

use serde_json::json;

use crate::{Tier, in_both};

in_both!(commands_and_files_are_served);

fn commands_and_files_are_served(tier: Tier) {
    let world = tier.world();
    let server = world.serve("");
    let sandbox = server.api.create(json!({ "envVars": { "NAME": "value" } }));
    let inside = &sandbox.inside;
    inside
        .with("Content-Type", "application/octet-stream")
        .call("POST /files?path=deep/note", "text")
        .is(200);
    let script = match tier.0 {
        "wasm" => {
            r#"python -c 'import os; open("made", "w").write(open("deep/note").read()); print(os.environ["NAME"], os.getcwd())'"#
        }
        _ => "cp deep/note made; echo $NAME $PWD",
    };
    assert_eq!(sandbox.run(script), "value /home/user\n");
    inside.get("/files?path=/home/user/made").is(200).says("text");
    inside.get("/files?path=missing").is(404);
    let call = |method: &str, fields| inside.call(&format!("POST /filesystem.Filesystem/{method}"), fields);
    call("MakeDir", json!({ "path": "a/b" })).is(200);
    call("Move", json!({ "source": "made", "destination": "/tmp/c/moved" })).is(200);
    call("Remove", json!({ "path": "deep" })).is(200);
    let listed = call("ListDir", json!({ "path": "~", "depth": 2 })).is(200).json();
    let paths: Vec<_> =
        listed["entries"].as_array().unwrap().iter().map(|entry| entry["path"].clone()).collect();
    assert_eq!(json!(paths), json!(["/home/user/a", "/home/user/a/b"]));
    assert_eq!(call("Stat", json!({ "path": "/tmp/c/moved" })).is(200).json()["entry"]["owner"], "user");

    inside.get("/files?path=/tmp/c/moved&username=root").is(200);
    inside.get("/files?path=/tmp/c/moved&username=stranger").is(401).says("has no user stranger");
    let changed = |id: &str| {
        let diff = server.api.get(&format!("/gabion/v1/sandboxes/{id}/diff")).is(200).json();
        let change =
            |change: &serde_json::Value| format!("{} {}", change["kind"], change["path"]).replace('"', "");
        diff["changes"].as_array().unwrap().iter().map(change).collect::<Vec<_>>()
    };
    assert_eq!(
        changed(&sandbox.id),
        ["added /home/user/a", "added /home/user/a/b", "added /tmp/c", "added /tmp/c/moved"]
    );

    sandbox.call("POST", "/pause", "").is(204);
    sandbox.call("POST", "/connect", json!({ "timeout": 60 })).is(201);
    let forks = sandbox.call("POST", "/fork", json!({})).is(201).json();
    let fork = server.api.sandbox(&forks[0]["sandbox"]);
    fork.inside.get("/files?path=/tmp/c/moved").is(200).says("text");
    fork.inside.call("POST /filesystem.Filesystem/Remove", json!({ "path": "/tmp/c/moved" })).is(200);
    assert_eq!(changed(&fork.id), ["deleted /tmp/c/moved"]);
    let lacking = sandbox.run("gcc --version");
    assert!(lacking.contains("127") && lacking.contains("--isolation"), "{lacking}");
}
