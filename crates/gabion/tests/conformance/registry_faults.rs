//! Registries that are busy, break connections, redirect to one another, or differ in what they let a client delete.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use gabion_image::{Artifact, ArtifactRepository, Deletion, RegistrySettings};
use gabion_policy::image::Reference;
use serde_json::json;

use crate::registries::usual;
use crate::support::images::*;
use crate::support::web::{self, Call};
use crate::support::*;

/// Counts the requests of each kind, so that a server can fail the first few.
#[derive(Default)]
struct Attempts(Mutex<BTreeMap<String, usize>>);

impl Attempts {
    /// Returns 1 for the first request of this kind, and so on.
    fn next(&self, kind: &str) -> usize {
        *self.0.lock().unwrap().entry(kind.to_owned()).and_modify(|count| *count += 1).or_insert(1)
    }
}

/// Promises all of `body`, and sends only the first `length` bytes.
fn cut_short(asked: &mut Asked<'_>, start: &str, body: &[u8], length: usize) -> bool {
    let head = format!("HTTP/1.1 {start}\r\nContent-Length: {}\r\n\r\n", body.len());
    let sent = [head.as_bytes(), &body[..length.min(body.len())]].concat();
    std::io::Write::write_all(asked.stream, &sent).unwrap();
    true
}

#[test]
fn a_pull_tries_again_and_waits_as_long_as_it_is_told() {
    let (world, (blobs, manifest, _)) = (World::new(), usual());
    let attempts = Attempts::default();
    let registry = Registry::start(blobs, &[("latest", &manifest)], move |asked| {
        let dates = "Date: Sun, 06 Nov 1994 08:49:37 GMT\r\nRetry-After: Sun, 06 Nov 1994 08:51:07 GMT";
        match (asked.path, attempts.next(asked.path)) {
            ("/v2/", _) => false,
            ("/v2/down/manifests/latest", _) => asked.reply("503 Service Unavailable", ""),
            ("/v2/later/manifests/latest", _) => {
                asked.reply(&format!("429 Too Many Requests\r\n{dates}"), "")
            }
            ("/v2/tool/manifests/latest", 1) => asked.reply("429 Too Many Requests\r\nRetry-After: 1", ""),
            ("/v2/tool/manifests/latest", 2) => cut_short(asked, "200 OK", b"{\"schema", 3),
            (_, 1) => asked.reply("502 Bad Gateway", ""),
            // The connection ends with no reply.
            (_, 2) => true,
            _ => false,
        }
    });
    let pull = |name: &str| world.gabion(&format!("image pull {}/{name}", registry.address));
    pull("tool").exits(0).says("answered 429; trying again in 1.0 s").says("broke the connection");
    assert_eq!(world.gabion(&format!("run --image {}/tool", registry.address)).ok(), "pulled");
    pull("later").exits(125).says("try again in 90 seconds");
    pull("down").exits(125).says("answered 503");
    pull("tool:missing").exits(125).says("was not found");
    assert_eq!([registry.count("/later/"), registry.count("/down/"), registry.count("/missing")], [1, 5, 3]);
}

#[test]
fn a_layer_is_resumed_for_as_long_as_it_makes_progress() {
    for takes_ranges in [true, false] {
        let (world, (blobs, manifest, layers)) = (World::new(), usual());
        let (layer, bytes) = (layers[0].clone(), blobs.0[&layers[0]].clone());
        let (piece, attempts) = (bytes.len() / 6 + 1, Attempts::default());
        let registry = Registry::start(blobs, &[("latest", &manifest)], move |asked| {
            if !asked.path.ends_with(&layer) {
                return false;
            }
            let range = asked.head.lines().find_map(|line| line.strip_prefix("range: bytes="));
            match range {
                Some(range) if takes_ranges => {
                    let start: usize = range.trim_end_matches('-').parse().unwrap();
                    let status = format!("206 Partial\r\nContent-Range: bytes {start}-{}/*", bytes.len() - 1);
                    cut_short(asked, &status, &bytes[start..], piece)
                }
                _ => cut_short(asked, "200 OK", &bytes, piece * attempts.next("")),
            }
        });
        assert_eq!(world.gabion(&format!("run --image {}/tool", registry.address)).ok(), "pulled");
        assert_eq!(registry.count(&layers[0]), 6);
        assert_eq!(registry.count(&format!("range: bytes={}-", 5 * piece)), 1);
    }
}

#[test]
fn a_second_registry_gets_a_token_of_its_own_and_no_login() {
    let (world, (blobs, manifest, _)) = (World::new(), usual());
    let second = Registry::start(blobs, &[("latest", &manifest)], |asked| {
        let realm = format!("http://{}/token", asked.stream.local_addr().unwrap());
        if asked.path == "/token?scope=repository%3Amoved%2Ftool%3Apull" {
            asked.reply("200 OK", r#"{"token": "second-token"}"#)
        } else if asked.path.starts_with("/v2/moved/tool/") && asked.head.contains("Bearer second-token") {
            false
        } else {
            asked.reply(&format!("401 Unauthorized\r\nWWW-Authenticate: Bearer realm=\"{realm}\""), "")
        }
    });
    let moved = format!("http://{}/v2/moved/", second.address);
    let first = Registry::start(Blobs::default(), &[], move |asked| {
        if !asked.head.contains("Basic ") {
            return asked.reply("401 Unauthorized\r\nWWW-Authenticate: Basic realm=\"first\"", "");
        }
        asked
            .reply(&format!("307 Temporary Redirect\r\nLocation: {}", asked.path.replace("/v2/", &moved)), "")
    });
    let login = json!({ "username": "someone", "password": SECRET });
    let logins = json!({ "auths": { &first.address: login, &second.address: login } });
    world.write("~/.docker/config.json", logins.to_string());
    assert_eq!(world.gabion(&format!("run --image {}/tool", first.address)).ok(), "pulled");
    assert_eq!(second.count("/token"), 1);
    world
        .gabion(&format!("image pull {}/private", first.address))
        .exits(125)
        .says(&format!("redirects to http://{}, which wants a login", second.address));
    assert_eq!(second.count("Basic"), 0);
}

/// A registry that can be written to. Each repository behaves as the registry that it is named after.
#[derive(Default)]
struct WritableRegistry {
    /// Blobs and manifests, by `REPOSITORY DIGEST`.
    contents: Mutex<BTreeMap<String, Vec<u8>>>,
    /// The digest of each `REPOSITORY TAG`.
    tags: Mutex<BTreeMap<String, String>>,
    uploads: AtomicUsize,
    attempts: Attempts,
}

impl WritableRegistry {
    fn answer(&self, call: &mut Call<'_>) {
        let (method, target, path) =
            (call.method().to_owned(), call.target().to_owned(), call.path().to_owned());
        if path == "/token" {
            // The token is the scopes that it was asked for.
            let status =
                if target.contains("quay") && target.contains("delete") { "400 Bad" } else { "200 OK" };
            return call.reply(status, json!({ "token": target }).to_string());
        }
        let [_, _, repository, kind, name] = path.splitn(5, '/').collect::<Vec<_>>()[..] else {
            return call.reply("404 Not Found", "");
        };
        let action = if method == "DELETE" && repository != "quay" { "delete" } else { "push" };
        if !call.header("authorization").contains(action) {
            let challenge =
                format!("realm=\"https://hub.test/token\",scope=\"repository:{repository}:{action}\"");
            return call.reply(&format!("401 Unauthorized\r\nWWW-Authenticate: Bearer {challenge}"), "");
        }
        if repository == "busy" && self.attempts.next(&format!("{method} {kind}")) == 1 {
            return call.reply("503 Service Unavailable", "");
        }

        let (mut contents, mut tags) = (self.contents.lock().unwrap(), self.tags.lock().unwrap());
        let key = |name: &str| format!("{repository} {name}");
        match (method.as_str(), kind) {
            ("GET", "tags") => {
                let names: Vec<&str> = tags.keys().filter_map(|tag| tag.strip_prefix(&key(""))).collect();
                call.reply("200 OK", json!({ "tags": names }).to_string());
            }
            ("GET" | "HEAD", _) => {
                match contents.get(&key(tags.get(&key(name)).map_or(name, String::as_str))) {
                    Some(bytes) if method == "GET" => call.reply("200 OK", bytes),
                    Some(_) => call.reply("200 OK", ""),
                    None => call.reply("404 Not Found", ""),
                }
            }
            ("POST", _) => {
                let number = self.uploads.fetch_add(1, Ordering::SeqCst);
                call.reply(&format!("202 Accepted\r\nLocation: /v2/{repository}/blobs/uploads/{number}"), "");
            }
            ("PUT", _) => {
                contents.insert(key(&digest(&call.body)), call.body.clone());
                if kind == "manifests" {
                    tags.insert(key(name), digest(&call.body));
                }
                call.reply("201 Created", "");
            }
            _ if repository == "ghcr" => call.reply("405 Method Not Allowed", ""),
            _ if repository == "gcr" && tags.values().any(|tagged| tagged == name) => {
                call.reply("400 Bad", "")
            }
            _ if repository == "gcr" && tags.remove(&key(name)).is_some() => call.reply("202 Accepted", ""),
            _ if contents.remove(&key(name)).is_some() => {
                tags.retain(|_, tagged| tagged != name);
                call.reply("202 Accepted", "");
            }
            _ => call.reply("400 Bad", ""),
        }
    }
}

#[test]
fn a_push_tries_again_with_a_new_upload() {
    let registry = WritableRegistry::default();
    let Some((world, upstream)) = web::start(move |call| registry.answer(call)) else { return };
    world.import_layers("tool", json!({}), &[]).ok();
    world.gabion("image push tool hub.test/busy").exits(0).says("answered 503");
    assert_eq!(upstream.count("PUT /v2/busy/blobs/uploads/0?"), 1);
    assert_eq!(upstream.count("PUT /v2/busy/blobs/"), 3);
    world.host("GABION_HOME=~/other $GABION image pull hub.test/busy").ok();
}

/// Only a cluster's nodes keep artifacts, so this test calls their client itself.
#[test]
fn an_artifact_is_deleted_in_whatever_way_the_registry_allows() {
    let registry = Arc::new(WritableRegistry::default());
    if let Some(authority) = std::env::var_os("ARTIFACTS_CA") {
        return write_and_delete_artifacts(std::fs::read(authority).unwrap());
    }
    let served = registry.clone();
    let Some((world, _upstream)) = web::start(move |call| served.answer(call)) else { return };
    // The client looks for logins in its process's home directory, so it gets a process in the world's.
    let mut client = world.command(std::env::current_exe().unwrap());
    client
        .args(["--exact", std::thread::current().name().unwrap()])
        .env("ARTIFACTS_CA", world.path("~/ca.crt"));
    output(&mut client).exits(0).says("1 passed");
    let contents = registry.contents.lock().unwrap();
    let is_kept = |bytes: &[u8]| String::from_utf8_lossy(bytes).contains("the first note");
    let keeping =
        contents.iter().filter(|(_, bytes)| is_kept(bytes)).map(|(key, _)| key.split(' ').next().unwrap());
    assert_eq!(keeping.collect::<Vec<_>>(), ["ghcr"]);
}

fn write_and_delete_artifacts(authority: Vec<u8>) {
    let settings = RegistrySettings { mirrors: &[], insecure: &[], trusted: (authority, Vec::new()) };
    let with_note = |note: &str| Artifact { note: note.to_owned(), blobs: Vec::new() };
    for (name, deletion) in [
        ("distribution", Deletion::Deleted),
        ("quay", Deletion::Deleted),
        ("gcr", Deletion::Deleted),
        ("ghcr", Deletion::Untagged),
    ] {
        let reference = Reference::parse(&format!("hub.test/{name}")).unwrap();
        let repository = ArtifactRepository::connect(&settings, &reference).unwrap();
        repository.write("first", &with_note("the first note")).unwrap();
        repository.write("second", &with_note("the second note")).unwrap();
        assert_eq!(repository.delete("first").unwrap(), deletion, "{name}");
        assert!(repository.read("first").unwrap().is_none(), "{name}");
        assert_eq!(repository.tags().unwrap(), ["second"], "{name}");
        repository.write("first", &with_note("again")).unwrap();
        assert_eq!(repository.read("first").unwrap().unwrap().note, "again");
        assert_eq!(repository.tags().unwrap(), ["first", "second"], "{name}");
    }
}
