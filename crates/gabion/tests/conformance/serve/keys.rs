//! Keys: what each can reach, and how much each can have.

use base64::Engine;
use serde_json::{Value, json};

use crate::support::client::{Client, Reply, Sandbox};
use crate::support::server::plan_to_run;
use crate::support::*;

/// Every call of the control plane that names a sandbox, each in a state that the one before leaves.
const OF_A_SANDBOX: [(&str, &str); 19] = [
    ("GET /sandboxes/ID", ""),
    ("GET /sandboxes/ID/metrics", ""),
    ("GET /sandboxes/ID/logs", ""),
    ("GET /v2/sandboxes/ID/logs", ""),
    ("GET /gabion/v1/sandboxes/ID/audit", ""),
    ("GET /gabion/v1/sandboxes/ID/diff", ""),
    ("GET /gabion/v1/sandboxes/ID/policy", ""),
    ("POST /gabion/v1/sandboxes/ID/policy/deny", r#"{"rules":["api.test"]}"#),
    ("POST /sandboxes/ID/connect", ""),
    ("POST /v2/sandboxes/ID/connect", ""),
    ("POST /sandboxes/ID/timeout", r#"{"timeout":600}"#),
    ("POST /sandboxes/ID/refreshes", ""),
    ("PUT /sandboxes/ID/network", ""),
    ("PUT /sandboxes/ID/paused-retention", ""),
    ("POST /sandboxes/ID/fork", ""),
    ("POST /sandboxes/ID/snapshots", ""),
    ("POST /sandboxes/ID/pause", ""),
    ("POST /sandboxes/ID/resume", ""),
    ("DELETE /sandboxes/ID", ""),
];

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn signed(sandbox: &Sandbox, path: &str) -> String {
    let digest = images::digest(format!("{path}:read::{}", sandbox.token).as_bytes());
    let bytes: Vec<u8> =
        (7..71).step_by(2).map(|at| u8::from_str_radix(&digest[at..at + 2], 16).unwrap()).collect();
    let signature = base64::engine::general_purpose::STANDARD_NO_PAD.encode(bytes).replace('+', "%2B");
    format!("/files?path={path}&signature=v1_{signature}")
}

#[test]
fn no_call_of_the_control_plane_reaches_another_keys_sandbox() {
    let world = World::new();
    let server = world.serve("");
    let (owner, other) = (&server.api, server.key("other"));
    let (sandbox, _others) = (owner.create(json!({ "metadata": { "mark": "x" } })), other.create(json!({})));
    for list in [
        "/sandboxes",
        "/v2/sandboxes?metadata=mark%3Dx",
        &format!("/sandboxes/metrics?sandbox_ids={}", sandbox.id),
    ] {
        owner.get(list).is(200).says(&sandbox.id);
        assert!(!other.get(list).is(200).text.contains(&sandbox.id), "{list}");
    }
    for (line, body) in OF_A_SANDBOX {
        let (line, unknown) = (line.replace("ID", &sandbox.id), line.replace("ID", "snothing"));
        assert_eq!(
            other.call(&line, body).is(404).text.replace(&sandbox.id, "snothing"),
            other.call(&unknown, body).text
        );
        Client::new(&owner.address).call(&line, body).is(401);
        owner.with("X-API-Key", &sandbox.token).call(&line, body).is(401);
        let answer = owner.call(&line, body);
        assert!(answer.status < 300, "{line}: {answer:?}");
    }
    let trail = format!("/gabion/v1/sandboxes/{}/audit", sandbox.id);
    assert_eq!([owner, &other].map(|key| key.get(&trail).status), [200, 404]);
}

#[test]
fn no_token_reaches_inside_another_sandbox() {
    let world = World::new();
    let server = world.serve("");
    let private = json!({ "network": { "allowPublicTraffic": false } });
    let credentials =
        [&server.api, &server.key("other")].map(|key| key.try_to_create(private.clone()).unwrap().json());
    let [sandbox, others] = [0, 1].map(|index| server.api.sandbox(&credentials[index]));
    sandbox.inside.call("POST /files?path=note", SECRET).is(200);
    let process =
        ["Start", "Connect", "List", "SendInput", "StreamInput", "SendSignal", "CloseStdin", "Update"];
    let files = [
        "Stat",
        "MakeDir",
        "Move",
        "ListDir",
        "Remove",
        "WatchDir",
        "CreateWatcher",
        "GetWatcherEvents",
        "RemoveWatcher",
    ];
    let lines = (process.map(|name| format!("POST /process.Process/{name}")).into_iter())
        .chain(files.map(|name| format!("POST /filesystem.Filesystem/{name}")))
        .chain(["GET /health", "GET /files?path=note", "POST /files?path=other"].map(str::to_owned));
    let other_key = world.gabion("keys create other").ok();
    let by_name = |port: u16| {
        Client::new(&server.api.address).with("Host", &format!("{port}-{}.gabion.localhost", sandbox.id))
    };
    for line in lines {
        for token in [&others.token, other_key.trim(), ""] {
            for client in [&sandbox.inside, &by_name(49983)] {
                client
                    .with("X-Access-Token", token)
                    .with("X-API-Key", other_key.trim())
                    .call(&line, "{}")
                    .is(401);
            }
        }
        assert_ne!(sandbox.inside.call(&line, "{}").status, 401, "{line}");
    }
    // With the right token these get as far as finding that nothing listens.
    for (port, refused) in [(8000, 403), (49999, 401)] {
        let status = |index: usize| {
            by_name(port)
                .with("E2B-Traffic-Access-Token", text(&credentials[index]["trafficAccessToken"]))
                .get("/")
                .status
        };
        assert!(status(0) != refused && status(1) == refused, "{port}");
    }
    let anyone = Client::new(&server.api.address);
    assert_eq!(anyone.get(&signed(&sandbox, "note")).text, SECRET);
    anyone.get(&signed(&others, "note")).is(404);
    by_name(49983).get(&signed(&others, "note")).is(401);
    anyone.get(&signed(&sandbox, "note").replace("note", "other")).is(401);
    anyone.call(&format!("POST {}", signed(&sandbox, "note")), "").is(401);
}

#[test]
fn no_key_reaches_anothers_templates_snapshots_volumes_or_secrets() {
    let world = World::new();
    let server = world.serve("--allow api.test");
    let (owner, other) = (&server.api, &server.key("other"));
    let plan = plan_to_run("head -c 9 /dev/urandom | base64 > ~/token");
    let build = owner.begin_build("tools", plan.clone());
    let template = text(&owner.wait_for_build(&build)["templateID"]).to_owned();
    let built = owner.create(json!({ "templateID": "tools" }));
    let snapshot = built.call("POST", "/snapshots", "").is(201).json();
    let [volume, others] = [(owner, "data"), (other, "own")]
        .map(|(key, name)| key.call("POST /volumes", json!({ "name": name })).is(201).json());
    let secret = owner.call("POST /secrets", json!({ "name": "key", "value": SECRET })).is(201).json();
    let rules = json!({ "api.test": [{ "transform": { "headers": { "X-Key": "${e2b.secrets.key}" } } }] });
    for fields in [
        json!({ "templateID": "tools" }),
        json!({ "templateID": template }),
        json!({ "templateID": snapshot["snapshotID"] }),
        json!({ "volumeMounts": [{ "name": "data", "path": "/data" }] }),
        json!({ "network": { "rules": rules } }),
    ] {
        assert!(matches!(other.try_to_create(fields.clone()).unwrap().status, 400 | 404), "{fields}");
        owner.create(fields);
    }
    let content = format!("/volumecontent/{}/dir?path=/", text(&volume["volumeID"]));
    let listed = |volume: &Value| {
        Client::new(&owner.address)
            .with("Authorization", &format!("Bearer {}", text(&volume["token"])))
            .get(&content)
            .status
    };
    assert_eq!([&volume, &others].map(listed), [200, 401]);
    let paths = [
        format!("/templates/{template}"),
        format!("/templates/{build}/status"),
        format!("/templates/{template}/files/abc"),
        format!("/volumes/{}", text(&volume["volumeID"])),
        format!("/secrets/{}", text(&secret["secretID"])),
    ];
    for path in paths {
        assert!(owner.get(&path).status < 300 && other.get(&path).status == 404, "{path}");
        assert!(
            other.call(&format!("DELETE {path}"), "").status >= 400 && owner.get(&path).status < 300,
            "{path}"
        );
    }
    for list in ["/templates", "/snapshots", "/secrets"] {
        assert_eq!([owner, other].map(|key| key.get(list).json() == json!([])), [false, true], "{list}");
    }

    let images = world.gabion("image ls --json").json();
    let image =
        images.as_array().unwrap().iter().find(|image| text(&image["name"]).contains("template:")).unwrap();
    let from = other.ask_to_build(json!({ "name": "thief" }));
    other.call(&format!("POST /v2/templates/{from}"), json!({ "fromImage": image["name"] })).is(403);
    let by_id =
        other.build("thief", json!({ "fromImage": text(&image["id"]).trim_start_matches("sha256:")[..12] }));
    assert!(text(&by_id["reason"]["message"]).contains("is not stored here"), "{by_id}");
    // The same steps share their layers within a key, and never between keys.
    let token = |key: &Client| {
        key.build("again", plan.clone());
        key.create(json!({ "templateID": "again" })).run("cat token")
    };
    assert_eq!([owner, other].map(|key| token(key) == built.run("cat token")), [true, false]);
}

#[test]
fn tokens_are_stored_hashed_and_can_be_revoked() {
    let world = World::new();
    let server = world.serve("");
    let token = world.gabion("keys create team").ok();
    let team = server.api.with("X-API-Key", token.trim());
    let sandbox = team.create(json!({}));
    assert_eq!(sandbox.run(&format!("env | grep -c {}", &sandbox.token[..8])), "0\nexit status 1");
    for token in [token.trim(), &sandbox.token] {
        assert_eq!(world.stored_with(token), "");
        assert!(!server.log_text().contains(token));
    }
    world.gabion("keys revoke team").ok();
    team.get("/sandboxes").is(401).says("gabion env");
    sandbox.inside.get("/health").is(401);
    let team = server.key("team");
    team.sandbox(&team.call(&format!("POST /sandboxes/{}/connect", sandbox.id), "").is(200).json())
        .inside
        .get("/health")
        .is(204);
    world.gabion("keys rm team").exits(125).says("--force");
    world.gabion("keys rm --force team").ok();
    team.get("/sandboxes").is(401);
    assert!(world.sandboxes().is_empty());
}

#[test]
fn a_call_over_a_quota_is_429_also_in_a_race() {
    let world = World::new();
    let server = world.serve("--max-sandboxes 3");
    let small = server.key("small --max-sandboxes 2 --max-templates 1 --max-volumes 1 --max-secrets 0");
    let mut answers = std::thread::scope(|scope| {
        [(); 6]
            .map(|()| scope.spawn(|| small.try_to_create(json!({})).unwrap()))
            .map(|call| call.join().unwrap())
    });
    answers.sort_by_key(|answer| answer.status);
    assert_eq!(answers.each_ref().map(|answer| answer.status), [201, 201, 429, 429, 429, 429]);
    let sandbox = small.sandbox(&answers[0].json());
    sandbox.call("POST", "/fork", "").is(429).says("gabion keys set small --max-sandboxes");
    server.api.create(json!({}));
    server.api.try_to_create(json!({})).unwrap().is(429).says("gabion serve --max-sandboxes");
    small.call("POST /volumes", json!({ "name": "one" })).is(201);
    small.call("POST /volumes", json!({ "name": "two" })).is(429);
    small.call("POST /secrets", json!({ "name": "key", "value": "x" })).is(429);
    let builds = ["tools:a", "tools:b"].map(|name| small.ask_to_build(json!({ "name": name })));
    let started =
        builds.map(|build| small.call(&format!("POST /v2/templates/{build}"), plan_to_run("true")).status);
    assert_eq!(started, [202, 429]);
    sandbox.call("POST", "/snapshots", "").is(429);
    world.gabion("keys set small --max-templates 2").ok();
    sandbox.call("POST", "/snapshots", "").is(201);
    sandbox.call("DELETE", "", "").is(204);
    small.create(json!({}));
}

#[test]
fn a_key_that_holds_too_much_memory_is_refused_and_the_others_are_not() {
    use std::io::Write;

    let world = World::new();
    let server = world.serve("");
    let (greedy, modest) = (server.api.create(json!({})), server.key("other").create(json!({})));
    let (line, most) = ("POST /process.Process/SendInput", vec![b' '; 4 << 20]);
    let unfinished = |_| {
        let mut stream = greedy.inside.open(line, most.len() as u64).unwrap();
        // The one that passes the limit is cut off.
        let _ = stream.write_all(&most[1..]);
        stream
    };
    let mut held: Vec<_> = (0..64).map(unfinished).collect();
    let status = |sandbox: &Sandbox| {
        sandbox.inside.send(line, &most[..1 << 20]).and_then(Reply::whole).unwrap().status
    };
    wait_until("the server has read them all", || {
        status(&greedy) == 429 || {
            held.push(unfinished(0));
            false
        }
    });
    assert_eq!(status(&modest), 404);
    drop(held);
    wait_until("they are let go", || status(&greedy) == 404);
}
