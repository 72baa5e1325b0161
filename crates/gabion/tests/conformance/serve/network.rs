//! What a served sandbox can reach, and the secrets that are added to its requests.

use serde_json::{Value, json};

use crate::support::client::Sandbox;
use crate::support::*;

fn reaches(sandbox: &Sandbox, hosts: [&str; 2]) -> [bool; 2] {
    hosts.map(|host| sandbox.run(&format!("curl -s http://{host}")).contains(&format!("hello from {host}")))
}

#[test]
fn egress_is_denied_until_the_operator_allows_it_and_the_first_refusal_says_how() {
    let Some((world, upstream)) = network::Upstream::start() else { return };
    let server = world.serve("");
    let sandbox =
        server.api.create(json!({ "allow_internet_access": true, "network": { "allowOut": ["0.0.0.0/0"] } }));
    let advice = "gabion serve --allow api.test";
    assert!(sandbox.run("curl -s http://api.test").contains(advice));
    assert!(!sandbox.run("curl -s http://api.test").contains(advice));
    assert!(server.log("blocked")[0]["message"].as_str().unwrap().contains(advice) && !upstream.saw("api"));
    world.gabion(&format!("allow {} api.test", sandbox.id)).ok();
    assert_eq!(reaches(&sandbox, ["api.test", "other.test"]), [true, false]);
}

#[test]
fn a_clients_rules_only_narrow_and_last_through_reboots_and_forks() {
    let Some((world, _upstream)) = network::Upstream::start() else { return };
    let (server, hosts) = (world.serve("--allow api.test --allow other.test"), ["api.test", "other.test"]);
    let sandbox = server.api.create(json!({ "allow_internet_access": false }));
    assert_eq!(reaches(&sandbox, hosts), [false, false]);
    for (rules, reached) in [
        (json!({}), [true, true]),
        (json!({ "denyOut": ["api.test"] }), [false, true]),
        (json!({ "denyOut": ["203.0.113.0/24"] }), [false, false]),
        (json!({ "allowOut": ["*.test"], "denyOut": ["0.0.0.0/0"] }), [true, true]),
        (json!({ "allowOut": ["api.test"] }), [true, false]),
    ] {
        sandbox.call("PUT", "/network", &rules).is(204);
        assert_eq!(reaches(&sandbox, hosts), reached, "{rules}");
        assert_eq!(reaches(&sandbox, ["hub.test", network::PUBLIC]), [false, false], "{rules}");
    }
    sandbox.call("POST", "/pause", json!({ "memory": false })).is(204);
    sandbox.call("POST", "/connect", "").is(201);
    let fork = server.api.sandbox(&sandbox.call("POST", "/fork", "").json()[0]["sandbox"]);
    assert_eq!([&sandbox, &fork].map(|sandbox| reaches(sandbox, hosts)), [[true, false]; 2]);

    let denial = json!({ "rules": ["api.test"] });
    server.api.call(&format!("POST /gabion/v1/sandboxes/{}/policy/deny", fork.id), denial).is(200);
    fork.call("PUT", "/network", json!({ "allowOut": hosts })).is(204);
    fork.call("POST", "/pause", json!({ "memory": false })).is(204);
    fork.call("POST", "/connect", "").is(201);
    assert_eq!(reaches(&fork, hosts), [false, true]);
}

#[test]
fn a_secret_reaches_its_host_and_nothing_of_the_sandbox() {
    let Some((world, upstream)) = web::start(|call| call.reply("200 OK", call.head.clone())) else { return };
    let server = world.serve("--allow api.test --allow other.test");
    let api = &server.api;
    api.call("POST /secrets", json!({ "name": "key", "value": SECRET })).is(201);
    let headers = json!({ "Authorization": "Bearer ${e2b.secrets.key}" });
    let sandbox = api
        .create(json!({ "network": { "rules": { "api.test": [{ "transform": { "headers": headers } }] } } }));
    let said =
        sandbox.run("curl -sS https://other.test http://api.test; curl -sS https://api.test:443 | tee reply");
    assert!(said.contains("Bearer ***") && !said.contains(SECRET) && upstream.count(SECRET) == 1, "{said}");
    sandbox.leave("sleep 1000");
    sandbox.call("POST", "/snapshots", "").is(201);
    let supervisor =
        world.gabion(&format!("inspect {} --json", sandbox.id)).json()["supervisor"].as_u64().unwrap();
    let inside: Vec<_> = descendants(supervisor as u32).into_iter().map(memory_has_secret).collect();
    // Only root can read them all. Another kernel has more, and some come and go.
    let were_read = inside.starts_with(&[Some(false); 2]) && (inside.len() == 2 || has_own_kernel());
    assert!(!inside.contains(&Some(true)) && (were_read || !is_root()), "{inside:?}");
    let places = world.stored_with(SECRET);
    assert!(places.lines().count() == 1 && places.contains("serve/keys/default/secrets/"), "{places}");
    let told = [sandbox.call("GET", "", "").text, api.get("/secrets/key").text, server.log_text()];
    assert!(!told.concat().contains(SECRET));

    let sent = |change: &str, body: Value| {
        assert!(api.call(change, if body.is_null() { String::new() } else { body.to_string() }).status < 300);
        upstream.forget();
        sandbox.run("curl -sS https://api.test");
        [upstream.saw("GET /"), upstream.saw("Bearer newer-value"), upstream.saw("Bearer")]
    };
    assert_eq!(sent("POST /secrets/key", json!({ "value": "newer-value" })), [true; 3]);
    assert_eq!(sent("DELETE /secrets/key", Value::Null), [true, false, false]);
    assert_eq!(world.stored_with("newer-value"), "");
}
