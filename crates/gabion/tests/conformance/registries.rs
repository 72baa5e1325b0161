//! Pulls from a stand-in registry that misbehaves. `tests/real_images` has a real one.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};

use serde_json::{Value, json};

use crate::support::images::*;
use crate::support::*;

fn mark(text: &str) -> Vec<u8> {
    Tar::default().file("mark", text).bytes()
}

/// Three layers, with the digest of each as it is served.
pub fn usual() -> (Blobs, Value, Vec<String>) {
    let mut blobs = Blobs::default();
    let manifest = blobs.image(
        ARCHITECTURE,
        json!({ "Cmd": ["cat", "/mark"] }),
        &[SYSTEM.clone(), mark("first"), mark("pulled")],
    );
    let parsed: Value = serde_json::from_slice(&blobs.0[manifest["digest"].as_str().unwrap()]).unwrap();
    let layers =
        parsed["layers"].as_array().unwrap().iter().map(|layer| layer["digest"].as_str().unwrap().to_owned());
    (blobs, manifest, layers.collect())
}

#[test]
fn a_run_pulls_this_platforms_image_once_with_its_layers_in_parallel() {
    let (world, (mut blobs, own, layers)) = (World::new(), usual());
    let foreign = blobs.image("s390x", json!({}), &[mark("foreign")]);
    let sibling = blobs.image(ARCHITECTURE, json!({}), &[SYSTEM.clone(), mark("sibling")]);
    let [both, alone] = [json!([foreign, own]), json!([foreign])].map(|manifests| {
        blobs.add("index.v1+json", json!({ "schemaVersion": 2, "manifests": manifests }).to_string().into())
    });
    let (together, waiting) = (Barrier::new(3), layers.clone());
    let tags = [("latest", &both), ("index", &alone), ("foreign", &foreign), ("sibling", &sibling)];
    // None of the three is served until all have been asked for.
    let registry = Registry::start(blobs, &tags, move |asked| {
        waiting.iter().any(|layer| asked.path.ends_with(layer)).then(|| together.wait());
        false
    });
    let name = format!("{}/acme/tool", registry.address);
    assert_eq!(world.gabion(&format!("run --image {name}")).says("pulling").ok(), "pulled");
    assert_eq!(
        world
            .gabion(&format!("run --image {name}@{}", both["digest"].as_str().unwrap()))
            .never_says("pull ")
            .ok(),
        "pulled"
    );
    world.gabion(&format!("image pull {name}:sibling")).ok();
    assert_eq!(
        (registry.count(&layers[0]), registry.count("manifests/latest"), world.shelf("blobs").len()),
        (1, 1, 8)
    );
    for tag in ["index", "foreign"] {
        world
            .gabion(&format!("image pull {name}:{tag}"))
            .exits(125)
            .says("it is for linux/s390x, and this machine's platform is");
    }
    world
        .gabion(&format!("image pull {name}:latets"))
        .exits(125)
        .says("the tag latets of acme/tool was not found")
        .says("did you mean latest?");
    let listed = world.gabion("image ls --json").json();
    assert_eq!(
        json!([listed[1]["name"], listed[1]["layers"], listed[1]["digest"], listed[2]]),
        json!([format!("{name}:latest"), 3, own["digest"], null])
    );
}

#[test]
fn damage_or_a_kill_leaves_no_image_and_the_next_pull_keeps_what_was_whole() {
    for (fault, words) in [("wrong", "has another digest"), ("short", "is truncated"), ("kill", "")] {
        let (world, (blobs, manifest, layers)) = (World::new(), usual());
        let (last, bytes, faults) =
            (layers[2].clone(), blobs.0[&layers[2]].clone(), Arc::new(AtomicUsize::new(1)));
        let is_faulty = faults.clone();
        let registry = Registry::start(blobs, &[("latest", &manifest)], move |asked| match fault {
            _ if !asked.path.ends_with(&last) || is_faulty.load(Ordering::SeqCst) == 0 => false,
            "wrong" => asked.reply("200 OK", vec![7; bytes.len()]),
            _ => {
                let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", bytes.len());
                asked.stream.write_all(&[head.as_bytes(), &bytes[..20]].concat()).unwrap();
                wait_until("it has been killed", || {
                    fault == "short" || is_faulty.load(Ordering::SeqCst) == 0
                });
                true
            }
        });
        let pull = format!("image pull {}/tool", registry.address);
        if fault == "kill" {
            let mut child = world.command(&*GABION).args(pull.split(' ')).arg("-q").spawn().unwrap();
            wait_until("two layers are being unpacked", || {
                world
                    .shelf("drafts")
                    .iter()
                    .filter(|name| name.contains('-') && !name.ends_with("lock"))
                    .count()
                    == 2
            });
            child.kill().and_then(|()| child.wait()).unwrap();
        } else {
            world.gabion(&pull).exits(125).says(words);
        }
        assert_eq!(world.gabion("image ls --json").json(), json!([]));
        world.run("--rm", "true").ok();
        faults.store(0, Ordering::SeqCst);
        world
            .host(&format!(
                "$GABION {pull} & $GABION {pull}; wait $!; $GABION run --image {}/tool",
                registry.address
            ))
            .exits(0)
            .says("pulled");
        assert_eq!([registry.count(&layers[0]), registry.count(&layers[1])], [1, 1], "{fault}");
    }
}

#[test]
fn a_manifest_or_a_layer_that_is_not_what_was_asked_for_is_refused() {
    let (world, (mut blobs, manifest, _)) = (World::new(), usual());
    let mut lying: Value = serde_json::from_slice(&blobs.0[manifest["digest"].as_str().unwrap()]).unwrap();
    let pinned = digest(b"another manifest");
    blobs.0.insert(pinned.clone(), lying.to_string().into());
    lying["layers"][2] = blobs.add("layer.v1.tar", mark("swapped"));
    let swapped = blobs.add("manifest.v1+json", lying.to_string().into());
    lying["layers"][2]["digest"] = "sha256:../../../format".into();
    let climbing = blobs.add("manifest.v1+json", lying.to_string().into());
    let registry = Registry::start(blobs, &[("swapped", &swapped), ("climbing", &climbing)], |_| false);
    for (ending, words) in [
        (format!("@{pinned}"), "another digest"),
        (":swapped".into(), "another digest"),
        (":climbing".into(), "not a SHA-256"),
    ] {
        world.gabion(&format!("image pull {}/tool{ending}", registry.address)).exits(125).says(words);
    }
    assert_eq!(world.gabion("image ls --json").json(), json!([]));
}

#[test]
fn a_token_comes_from_a_login_in_dockers_file_or_helper_and_goes_to_no_other_server() {
    let (world, (blobs, manifest, _)) = (World::new(), usual());
    let storage = Registry::start(blobs.clone(), &[], |_| false);
    let elsewhere = storage.address.clone();
    let registry = Registry::start(blobs, &[("latest", &manifest)], move |asked| {
        let realm = format!("http://{}/token", asked.stream.local_addr().unwrap());
        match asked.path {
            // The login is `someone` and `made-up-secret`.
            path if path.starts_with("/token")
                && asked.head.contains("Basic c29tZW9uZTptYWRlLXVwLXNlY3JldA==") =>
            {
                assert!(path.ends_with("service=a%2Cb&scope=repository%3Atool%3Apull"));
                asked.reply("200 OK", r#"{"token": "made-up-token"}"#)
            }
            path if path.starts_with("/token") => asked.reply("401 Unauthorized", ""),
            path if path.contains("/busy/") => asked.reply(
                "429 Too Many Requests\r\nRetry-After: 90",
                r#"{"errors":[{"message":"slow \u001b[2Jdown"}]}"#,
            ),
            _ if !asked.head.contains("Bearer made-up-token") => asked.reply(
                &format!("401 Unauthorized\r\nWWW-Authenticate: Bearer realm=\"{realm}\",service=\"a,b\""),
                "",
            ),
            path if path.contains("/blobs/") => {
                asked.reply(&format!("307 Temporary Redirect\r\nLocation: http://{elsewhere}{path}"), "")
            }
            _ => false,
        }
    });
    let (address, pull) =
        (&registry.address, || world.gabion(&format!("image pull {}/tool", registry.address)));
    let configure = |settings: Value| world.write("~/.docker/config.json", settings.to_string());
    pull().exits(125).says("wants a login").says(&format!("docker login {address}"));
    configure(json!({ "auths": { address: { "username": "someone", "password": "made-up-wrong" } } }));
    pull().exits(125).says("refused the login of someone").says(".docker/config.json").never_says("made-up");
    configure(
        json!({ "credsStore": "gone", "auths": { format!("https://{address}/v1/"): { "auth": "c29tZW9uZTptYWRlLXVwLXNlY3JldA==" } } }),
    );
    pull().ok();
    configure(json!({ "credHelpers": { address: "vault" } }));
    pull().exits(125).says("docker-credential-vault");
    world.write_script(
        "~/bin/docker-credential-vault",
        &format!(
            r#"[ "$1 $(cat)" = 'get {address}' ] && echo '{{"Username": "someone", "Secret": "{SECRET}"}}'"#
        ),
    );
    pull().ok();
    assert_eq!(
        (storage.count("/blobs/"), storage.count("uthorization"), world.stored_with("made-up")),
        (4, 0, String::new())
    );
    world
        .gabion(&format!("image pull {address}/busy"))
        .exits(125)
        .says("rate limit")
        .says("in 90 seconds")
        .never_says("\x1b");
}

#[test]
fn a_short_name_is_docker_hubs_and_a_mirror_comes_first() {
    if !in_own_namespaces() {
        return;
    }
    let (world, (blobs, manifest, _)) = (World::new(), usual());
    world.write("~/resolv.conf", "");
    world.host("ip link set lo up; mount --bind ~/resolv.conf /etc/resolv.conf").ok();
    give_up_privileges();
    let registry = Registry::start(blobs, &[("3.13", &manifest)], |_| false);
    world.gabion("image pull python:3.13").exits(125).says("cannot reach https://registry-1.docker.io");
    world.write(
        "gabion.toml",
        format!(
            "image = 'python:3.13'\nregistry-mirror = ['localhost:1', 'http://{}/hub']",
            registry.address
        ),
    );
    world.run("", "test ! -e /mark").exits(0).says("not trusted").says("image python:3.13");
    world.gabion("trust").ok();
    assert_eq!(
        world.gabion("run").says("passing over the mirror localhost:1").says("in python:3.13").ok(),
        "pulled"
    );
    world
        .gabion(&format!(
            "image pull ghcr.test/acme/tool:3.13 --registry-mirror ghcr.test={}",
            registry.address
        ))
        .ok();
    assert_eq!(
        [
            registry.count("/v2/hub/library/python/manifests/3.13"),
            registry.count("/v2/acme/tool/manifests/3.13")
        ],
        [1, 1]
    );
    world.gabion("image rm docker.io/library/python:3.13").ok();
}
