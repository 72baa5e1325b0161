//! Rules on methods and paths, and on what git does.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::{Arc, OnceLock};

use serde_json::json;

use crate::support::network::*;
use crate::support::web::{self, Call};
use crate::support::*;

fn run(world: &World, rules: &[(&str, &str)], script: &str) -> Outcome {
    let flags = rules.iter().flat_map(|(flag, rule)| [*flag, *rule]);
    output(world.command(&*GABION).arg("run").args(flags).args(["--rm", "--", "sh", "-ec", script]))
}

/// The status of each request, which is curl's arguments and then a URL.
fn statuses(world: &World, rules: &[(&str, &str)], requests: &[&str]) -> String {
    let lines = requests
        .iter()
        .map(|request| format!("curl -s --path-as-is -o /dev/null -w '%{{http_code}} ' {request} || :\n"));
    run(world, rules, &lines.collect::<String>()).ok()
}

fn start() -> Option<(World, Upstream)> {
    web::start(|call| call.reply("200 OK", if call.method() == "HEAD" { "" } else { "fine" }))
}

#[test]
fn only_the_methods_and_paths_that_are_allowed_pass() {
    let Some((world, upstream)) = start() else { return };
    let rules = [("--allow", "GET *.test/docs/**"), ("--allow", "post,put api.test/items/*")];
    for host in ["https://api.test", "http://api.test"] {
        let passing = ["HOST/docs", "HOST/docs/a/b?c", "-I HOST/docs/", "-d x HOST/items/7"]
            .map(|request| request.replace("HOST", host));
        assert_eq!(statuses(&world, &rules, &passing.each_ref().map(String::as_str)), "200 ".repeat(4));
        upstream.forget();
        let refused = [
            "HOST/",
            "HOST/docsx",
            "HOST/Docs/a",
            "-d x HOST/docs/a",
            "-X DELETE HOST/items/7",
            "-d x HOST/items/7/owner",
            "-d x HOST/items/7%2fowner",
            "-d x HOST/items/",
            "-H 'Upgrade: websocket' -H 'Connection: upgrade' HOST/docs/a",
        ]
        .map(|request| request.replace("HOST", host));
        assert_eq!(statuses(&world, &rules, &refused.each_ref().map(String::as_str)), "403 ".repeat(9));
        assert!(!upstream.saw("HTTP"));
    }
    assert_eq!(
        statuses(&world, &rules, &["https://two.test/docs/a", "-d x https://two.test/docs/a"]),
        "200 403 "
    );
    run(&world, &rules, "curl -s -X DELETE 'https://api.test/items/7?token=hush'")
        .says("gabion: no rule allows this request")
        .says("1 blocked (DELETE api.test:443/items/7)")
        .says("add: --allow 'DELETE api.test/items/7'");
    let record = &world.log("http")[0];
    assert_eq!(
        json!([record["method"], record["path"], record["allowed"], record["status"]]),
        json!(["DELETE", "/items/7", false, 403])
    );
    assert!(!record.to_string().contains("hush"));
}

#[test]
fn a_denied_request_is_denied_however_it_is_spelled() {
    let Some((world, upstream)) = start() else { return };
    let rules = [
        ("--allow", "*.test"),
        ("--allow", PUBLIC),
        ("--deny", "api.test/admin"),
        ("--deny", "DELETE api.test"),
    ];
    let spellings = [
        "/admin",
        "/admin/users",
        "/ADMIN",
        "//admin",
        "/%61dmin",
        "/%2561dmin",
        "/admin;x",
        "/admin%2fusers",
        "/%2fadmin",
    ];
    let mut requests: Vec<String> =
        spellings.iter().map(|path| format!("'https://api.test{path}'")).collect();
    requests.extend(["-X DELETE", "-X delete"].map(|method| format!("{method} https://api.test")));
    assert_eq!(
        statuses(&world, &rules, &requests.iter().map(String::as_str).collect::<Vec<_>>()),
        "403 ".repeat(11)
    );
    let by_address = format!("--connect-to api.test:443:{PUBLIC}:443 https://api.test/admin");
    assert_eq!(
        statuses(&world, &rules, &[&by_address, "-H 'Host: api.test' http://other.test/admin"]),
        "000 000 "
    );
    assert!(!upstream.saw("HTTP"));
    assert_eq!(
        statuses(&world, &rules, &["https://api.test/administer", "https://other.test/admin"]),
        "200 200 "
    );
    let by_range = [("--allow", "*.test"), ("--deny", "POST 203.0.113.0/24")];
    assert_eq!(statuses(&world, &by_range, &["https://api.test", "-d x https://api.test"]), "200 403 ");
}

#[test]
fn an_ambiguous_or_oversized_request_is_refused() {
    let Some((world, upstream)) = start() else { return };
    let rules = [("--allow", "api.test/**"), ("--allow", "two.test/**")];
    for host in ["api.test", "two.test"] {
        let requests = [
            "HOST/a/../b",
            "HOST/a/%2e%2E/b",
            "HOST/a/..%2fb",
            "'HOST/a/..;/b'",
            "'HOST/a\\b'",
            "HOST/a%00",
            "HOST/a%zz",
            "-H 'X-HTTP-Method-Override: DELETE' HOST",
            "'HOST/?_method=DELETE'",
            "-H 'X-Forwarded-Host: other.test' HOST",
            "-H 'Host: other.test' HOST",
            "-H 'Host: api.test:8443' HOST",
            "-X TRACE HOST",
        ]
        .map(|request| request.replace("HOST", &format!("https://{host}")));
        assert_eq!(
            statuses(&world, &rules, &requests.each_ref().map(String::as_str)),
            "400 ".repeat(13),
            "{host}"
        );
        let large = format!("-H \"X-Large: $(head -c 70000 /dev/zero | tr '\\0' a)\" https://{host}");
        assert_ne!(statuses(&world, &rules, &[&large]), "200 ");
    }
    for request in [
        "POST / HTTP/1.1|Host: api.test|Transfer-Encoding: chunked|Content-Length: 5||0||",
        "POST / HTTP/1.1|Host: api.test|Content-Length: 1|Content-Length: 1||a",
        "POST / HTTP/1.1|Host: api.test|Transfer-Encoding: gzip, chunked||0||",
        "GET / HTTP/1.1|Host: api.test|Host: other.test||",
        "GET / HTTP/1.1|Host: api.test|X-Folded: a| b||",
        "GET http://other.test/ HTTP/1.1|Host: api.test||",
        "GET / HTTP/1.0||",
        "CONNECT api.test:80 HTTP/1.1|Host: api.test||",
    ] {
        run(&world, &rules, &format!("probe talk api.test:80 '{request}'")).says(" 400 ").says("1 blocked");
    }
    assert!(!upstream.saw("HTTP"));
}

#[test]
fn why_explains_a_request_and_the_banner_names_a_rule_that_limits_nothing() {
    let world = World::new();
    let why = |subject: &str| {
        world.host(&format!("$GABION why --allow 'GET api.test/docs/**' --secret KEY@api.test '{subject}'"))
    };
    why("https://api.test/docs/a").says("is allowed: GET /docs/a passes, and gets KEY");
    why("POST api.test/docs/a").says("is blocked").says("--allow 'POST api.test/docs/a'");
    run(&world, &[("--allow", "git-fetch git.test"), ("--allow", "*.test")], "true")
        .says("`git-fetch git.test` limits nothing");
    for rule in [
        "FETCH api.test",
        "GET api.test/a**",
        "GET api.test/../a",
        "git-push git.test/a b c",
        "GET localhost",
        "GET api.test/a?b",
        "GET api.test/a\u{96}",
        "git-push git.test/a main\u{202e}",
    ] {
        run(&world, &[("--allow", rule)], "true").exits(125).says("is not a network rule");
    }
}

/// Runs the real `git http-backend`, for whoever has the password.
fn serve_git(call: &mut Call<'_>, root: &str) {
    use base64::Engine;
    let login = base64::engine::general_purpose::STANDARD.encode(format!("x-access-token:{SECRET}"));
    if call.header("authorization") != format!("Basic {login}") {
        return call.reply("401 Unauthorized\r\nWWW-Authenticate: Basic realm=\"git\"", "");
    }
    let mut backend = Command::new("git");
    backend.arg("http-backend").env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin").envs([
        ("GIT_PROJECT_ROOT", root),
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "someone"),
        ("REQUEST_METHOD", call.method()),
        ("PATH_INFO", call.path()),
        ("QUERY_STRING", call.target().split_once('?').map_or("", |(_, query)| query)),
        ("CONTENT_TYPE", call.header("content-type")),
        ("HTTP_CONTENT_ENCODING", call.header("content-encoding")),
        ("HTTP_GIT_PROTOCOL", call.header("git-protocol")),
    ]);
    let mut child = backend.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, body) = (child.stdin.take().unwrap(), call.body.clone());
    std::thread::spawn(move || input.write_all(&body));
    let printed = child.wait_with_output().unwrap().stdout;
    let end = memchr::memmem::find(&printed, b"\r\n\r\n").unwrap();
    call.reply(&format!("200 OK\r\n{}", String::from_utf8_lossy(&printed[..end])), &printed[end + 4..]);
}

/// `acme/shop.git` and `acme/other.git`, each with the branches `main` and `agent/old`.
pub fn start_git() -> Option<(World, Upstream)> {
    let root = Arc::new(OnceLock::<String>::new());
    let known = root.clone();
    let (mut world, upstream) = web::start(move |call| serve_git(call, known.get().unwrap()))?;
    root.set(world.path("~/served").display().to_string()).unwrap();
    world.set("TOKEN", SECRET);
    world.commit_all();
    world
        .host(
            "git branch agent/old; for name in shop other; do git clone -q --bare . ~/served/acme/$name.git
        git -C ~/served/acme/$name.git config receive.advertisePushOptions true; done",
        )
        .ok();
    Some((world, upstream))
}

fn refs(world: &World) -> String {
    world.host("for name in shop other; do git -C ~/served/acme/$name.git log --no-walk --all --format='%s:%D'; done").ok()
}

fn in_clone(world: &World, rules: &[(&str, &str)], script: &str) -> Outcome {
    let rules = [rules, &[("--secret", "TOKEN@git.test")]].concat();
    run(
        world,
        &rules,
        &format!(
            "cd /tmp; git clone -q https://git.test/acme/shop.git; cd shop; git commit -qm new --allow-empty; echo cloned; {script}"
        ),
    )
}

#[test]
fn a_rule_can_allow_fetching_alone() {
    let Some((world, _upstream)) = start_git() else { return };
    let before = refs(&world);
    let rules = [("--allow", "git-fetch git.test/acme/shop")];
    in_clone(&world, &rules, "git fetch; git -c protocol.version=0 ls-remote; git clone -q --depth 1 https://git.test/acme/shop.git/ again").ok();
    in_clone(&world, &rules, "git push origin HEAD:agent/new")
        .says("cloned")
        .says("remote: gabion: no rule")
        .says("--allow 'git-push git.test/acme/shop'");
    in_clone(&world, &rules, "git ls-remote https://git.test/acme/other.git").says("403");
    let push = format!(
        "printf '0076{} {} refs/heads/agent/old\\0 report-status0000'",
        "1".repeat(40),
        "0".repeat(40)
    );
    let script = format!(
        "{push} | curl -sf -u x-access-token:$TOKEN --data-binary @- https://git.test/acme/shop.git/git-receive-pack"
    );
    in_clone(&world, &rules, &script).exits(22);
    in_clone(&world, &[("--deny", "git-push git.test")], "git push origin HEAD:agent/new")
        .says("cloned")
        .says("the deny rule");
    assert_eq!(refs(&world), before);
}

#[test]
fn a_rule_can_allow_pushes_to_one_repository_and_some_branches() {
    let Some((world, _upstream)) = start_git() else { return };
    let (before, rules) = (refs(&world), [("--allow", "git-push git.test/acme/shop.git agent/*")]);
    // Over 1 MiB, git first sends an empty push, and then this one in chunks.
    let large = "head -c 3000000 /dev/urandom > large; git add large; git commit -qm large; git push origin";
    for (push, words) in [
        ("git push origin HEAD:main", "main (gabion: no rule allows a push to refs/heads/main)"),
        (&format!("{large} HEAD:main"), "--allow 'git-push git.test/acme/shop main'"),
        ("git push origin HEAD:agent/new HEAD:main", "remote rejected"),
        ("git push origin HEAD:refs/tags/agent/v1", "no rule allows a push to refs/tags/agent/v1"),
        ("git push origin :agent/old", "a push may not delete refs/heads/agent/old"),
        ("git push -o merge_request.auto_merge origin HEAD:agent/new", "400"),
        ("git push https://git.test/acme/other.git HEAD:agent/new", "403"),
        (
            "printf 0000more | curl -s --data-binary @- https://git.test/acme/shop.git/git-receive-pack; false",
            "not a push as git sends one",
        ),
    ] {
        let outcome = in_clone(&world, &rules, push).says("cloned").says(words);
        assert_ne!(outcome.code, 0, "{push}");
    }
    let denying = [("--deny", "git-push git.test/acme main")];
    in_clone(&world, &denying, "git push origin HEAD:main").fails().says("the deny rule");
    assert_eq!(refs(&world), before);

    in_clone(
        &world,
        &rules,
        &format!("git push origin HEAD:agent/old; {large} HEAD:refs/heads/agent/deep/new"),
    )
    .ok();
    assert!(["new:agent/old", "large:agent/deep/new"].iter().all(|line| refs(&world).contains(line)));
    let last = world.log("http").pop().unwrap();
    assert_eq!(
        json!([last["refs"], last["secrets"], last["allowed"]]),
        json!([["refs/heads/agent/deep/new"], ["TOKEN"], true])
    );
    in_clone(&world, &denying, "git push origin HEAD:other").ok();
    world.host("git -C ~/served/acme/shop.git fsck").ok();
    assert_eq!(world.stored_with(SECRET), "");
}
