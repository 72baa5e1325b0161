//! MCP, with what no SDK would send. `tests/mcp` has the official clients.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::network::*;
use crate::support::web;
use crate::support::*;

struct Session {
    server: Child,
    replies: BufReader<ChildStdout>,
}

fn request(method: &str, params: Value) -> String {
    json!({ "jsonrpc": "2.0", "id": 7, "method": method, "params": params }).to_string()
}

impl Session {
    fn open(world: &World, flags: &str) -> Self {
        let mut command = world.command(&*GABION);
        command.arg("mcp").args(flags.split_whitespace()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut server = command.spawn().unwrap();
        let mut session = Self { replies: BufReader::new(server.stdout.take().unwrap()), server };
        let client = json!({ "name": "test", "version": "1" });
        let hello = json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client });
        let answer = &session.ask(&request("initialize", hello))["result"];
        assert_eq!(answer["serverInfo"]["name"], "gabion");
        let lent = flags.split_whitespace().skip_while(|word| *word != "--sandbox").nth(1);
        assert!(answer["instructions"].as_str().unwrap().contains(lent.unwrap_or("create_sandbox first")));
        session.send(r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#);
        session
    }

    fn send(&mut self, line: &str) {
        writeln!(self.server.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    fn next(&mut self) -> Value {
        let mut line = String::new();
        self.replies.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap()
    }

    fn ask(&mut self, line: &str) -> Value {
        self.send(line);
        self.next()
    }

    /// Its code is 1 for an error that the model reads, and 2 for one of the protocol's.
    fn call(&mut self, name: &str, arguments: Value) -> Outcome {
        let reply = self.ask(&request("tools/call", json!({ "name": name, "arguments": arguments })));
        let text = reply["result"]["content"][0]["text"].as_str().or(reply["error"]["message"].as_str());
        let code = if reply["result"].is_null() { 2 } else { (reply["result"]["isError"] == true).into() };
        Outcome { code, stdout: text.unwrap().to_owned(), stderr: String::new() }
    }

    #[track_caller]
    fn create(&mut self, arguments: Value) -> String {
        self.call("create_sandbox", arguments).ok().lines().next().unwrap().to_owned()
    }

    #[track_caller]
    fn run(&mut self, sandbox: &str, command: &str) -> Outcome {
        self.call("run_command", json!({ "sandbox": sandbox, "command": command })).exits(0)
    }

    fn tools(&mut self) -> Vec<Value> {
        self.ask(&request("tools/list", json!({})))["result"]["tools"].as_array().unwrap().clone()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.server.wait();
    }
}

#[test]
fn a_bad_message_gets_an_error_and_the_server_goes_on() {
    let world = World::new();
    let mut session = Session::open(&world, "");
    let huge = "x".repeat(5 << 20);
    let refused = [
        ("{not json".to_owned(), Value::Null, -32_700),
        ("[".repeat(100_000), Value::Null, -32_700),
        ("[]".to_owned(), Value::Null, -32_600),
        (r#"{"jsonrpc":"2.0","id":7}"#.to_owned(), json!(7), -32_600),
        (request("no/such", json!({})), json!(7), -32_601),
        (request("tools/call", json!({ "name": "no_such" })), json!(7), -32_602),
        (request("ping", json!({ "pad": huge })), json!(7), -32_600),
        (format!(r#"{{"method":"ping","params":{{"pad":"{huge}"}},"id":"last"}}"#), json!("last"), -32_600),
    ];
    for (line, id, code) in refused {
        let reply = session.ask(&line);
        assert_eq!((&reply["id"], &reply["error"]["code"]), (&id, &json!(code)), "{line:.60}: {reply}");
    }
    session.call("run_command", json!({ "sandbox": 1, "command": "true" })).exits(1).says("are wrong");
    session.call("create_sandbox", json!({ "allow": ["a.test"] })).exits(1).says("allow");
    session.call("list_sandboxes", json!({})).ok();
}

#[test]
fn schemas_are_plain() {
    fn check(schema: &Value) {
        let plain = ["type", "properties", "required", "items", "enum", "description"];
        assert!(schema.as_object().unwrap().keys().all(|key| plain.contains(&key.as_str())), "{schema}");
        assert!(schema["type"].is_string(), "{schema}");
        let properties = schema["properties"].as_object().into_iter().flat_map(|all| all.values());
        properties.chain(schema.get("items")).for_each(check);
    }
    let world = World::new();
    let tools = Session::open(&world, "--allow-apply").tools();
    assert_eq!(tools.len(), 14);
    tools.iter().for_each(|tool| check(&tool["inputSchema"]));
}

#[test]
fn a_long_call_reports_progress_and_ends_when_it_is_cancelled() {
    let world = World::new();
    let mut session = Session::open(&world, "");
    let sandbox = session.create(json!({}));
    let arguments = json!({ "sandbox": sandbox, "command": "echo $$ > /tmp/pid; exec sleep 600" });
    let call = json!({ "name": "run_command", "arguments": arguments, "_meta": { "progressToken": "t" } });
    let [first, second] = [session.ask(&request("tools/call", call)), session.next()];
    assert_eq!([&first["method"], &second["params"]["progressToken"]], ["notifications/progress", "t"]);
    assert!(first["params"]["progress"].as_f64() < second["params"]["progress"].as_f64());
    let runs = || world.exec(&sandbox, "kill -0 $(cat /tmp/pid)").code == 0;
    wait_until("the command runs", runs);
    session.send(r#"{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":7}}"#);
    wait_until("the command has ended", || !runs());
}

#[test]
fn the_server_and_its_sandboxes_end_with_the_client() {
    for is_killed in [false, true] {
        let world = World::new();
        let mut session = Session::open(&world, "");
        let [idle, worked] = [(); 2].map(|()| session.create(json!({})));
        session.run(&worked, "echo work > file");
        session.call("snapshot", json!({ "sandbox": idle })).ok();
        let arguments = json!({ "sandbox": idle, "command": "sleep 600" });
        session.send(&request("tools/call", json!({ "name": "run_command", "arguments": arguments })));
        is_killed.then(|| signal(session.server.id(), Signal::KILL));
        assert_eq!(session.server.wait().unwrap().success(), !is_killed);

        // Work that nobody has seen is kept.
        wait_until("one stopped sandbox is left", || {
            let left = world.sandboxes();
            left.len() == 1 && left[0]["state"] == "stopped"
        });
        wait_until("no snapshot is left", || world.gabion("snapshots --json").json() == json!([]));
        world.gabion(&format!("apply {worked}")).ok();
        assert_eq!(world.read("file"), "work\n");
    }
}

#[test]
fn the_model_applies_only_if_the_user_allowed_it() {
    let world = World::new();
    world.commit_all();
    for (flags, code) in [("", 2), ("--allow-apply", 0)] {
        let mut session = Session::open(&world, flags);
        let sandbox = session.create(json!({}));
        session.run(&sandbox, "touch made .git/hooks/pre-commit");
        assert_eq!(session.tools().iter().any(|tool| tool["name"] == "apply"), code == 0);
        session.call("apply", json!({ "sandbox": sandbox })).exits(code);
        assert_eq!([world.has("made"), world.has(".git/hooks/pre-commit")], [code == 0, false]);
    }
}

#[test]
fn the_model_reaches_only_its_own_sandboxes_and_files() {
    let world = World::new();
    world.write(".env", SECRET);
    world.write("~/private", SECRET);
    ["mine", "lent"].into_iter().for_each(|name| world.create(name, ""));
    world.gabion("snapshot mine saved").ok();
    let mut session = Session::open(&world, "--max-sandboxes 1 --sandbox lent");
    for tool in ["diff", "snapshot", "fork", "read_log", "remove_sandbox"] {
        session.call(tool, json!({ "sandbox": "mine" })).exits(1).says("no sandbox called mine");
    }
    session.call("run_command", json!({ "sandbox": "mine", "command": "true" })).exits(1);
    session.call("create_sandbox", json!({ "snapshot": "saved" })).exits(1).says("no snapshot");
    session.call("create_sandbox", json!({ "deny": ["a.test --allow=b.test"] })).exits(1);
    session.run("lent", "echo hello").says("hello");
    for tool in ["remove_sandbox", "fork"] {
        session.call(tool, json!({ "sandbox": "lent" })).exits(1).says("the user's");
    }

    let sandbox = session.create(json!({}));
    session.call("fork", json!({ "sandbox": sandbox })).exits(1).says("the limit");
    let private = world.path("~/private");
    session.run(&sandbox, &format!("ln -s {} link; echo other > .env", private.display()));
    for path in ["link", "../private", private.to_str().unwrap(), ".env"] {
        let named = json!({ "sandbox": sandbox, "path": path });
        session.call("read_file", named.clone()).never_says(SECRET);
        session.call("diff", named).never_says(SECRET);
    }
    session.call("write_file", json!({ "sandbox": sandbox, "path": "link", "content": "new" }));
    assert_eq!(world.read("~/private"), SECRET);
    drop(session);
    world.exec("lent", "true").ok();
}

#[test]
fn a_command_of_the_models_has_the_null_device_for_its_input() {
    let world = World::new();
    let mut session = Session::open(&world, "");
    let sandbox = session.create(json!({}));
    session.run(&sandbox, "stat -Lc %t:%T /dev/stdin").says("1:3");
}

#[test]
fn long_output_is_cut_and_says_so() {
    let world = World::new();
    let mut session = Session::open(&world, "");
    let sandbox = session.create(json!({}));
    let output = session.run(&sandbox, "seq 100000 | tee numbers; exit 3").says("[cut").stdout;
    assert!(output.starts_with("1\n2\n") && output.ends_with("100000\n[exit status 3]"), "{output}");
    let named = json!({ "sandbox": sandbox, "path": "numbers" });
    let others = ["read_file", "diff"].map(|tool| session.call(tool, named.clone()).says("[cut").ok());
    assert!(others.iter().chain([&output]).all(|text| text.len() < 21_000));
    let page = json!({ "sandbox": sandbox, "path": "numbers", "offset": 99_999 });
    assert_eq!(session.call("read_file", page).ok(), "99999\n100000\n");
    let slow = json!({ "sandbox": sandbox, "command": "sleep 600", "timeout_seconds": 1 });
    session.call("run_command", slow).says("[exit status 124]");
}

fn start_hosts() -> Option<(World, Upstream)> {
    web::start(|call| {
        call.upstream.note(format!("{} got {}", call.header("host"), call.header("authorization")));
        call.reply("200 OK", "fine\n");
    })
}

#[test]
fn the_model_can_only_narrow_the_network() {
    let Some((world, upstream)) = start_hosts() else { return };
    let mut session = Session::open(&world, "--allow api.test --allow other.test");
    let sandbox = session.create(json!({ "deny": ["other.test"] }));
    let fork = session.call("fork", json!({ "sandbox": sandbox })).ok();
    for sandbox in [&sandbox, fork.lines().next().unwrap()] {
        session.run(sandbox, "curl -sS https://api.test").says("fine");
        session.run(sandbox, "curl -sS https://other.test").says("other.test:443 was blocked");
        session.run(sandbox, "curl -sS https://git.test").says("only the user can let it through");
    }
    assert!(!upstream.saw("other.test") && !upstream.saw("git.test"));
}

#[test]
fn over_http_it_needs_a_key_and_has_only_that_keys_sandboxes() {
    let world = World::new();
    let server = world.serve("");
    let speaking = |client: &client::Client| {
        client.with("Content-Type", "application/json").with("Accept", "application/json, text/event-stream")
    };
    let (api, list) = (speaking(&server.api), request("tools/list", json!({})));
    api.with("X-API-Key", "made-up").call("POST /mcp", &list).is(401);
    api.with("Origin", "http://page.test").call("POST /mcp", &list).is(403);
    api.call("POST /mcp", "{not json").is(400).says("-32700");
    api.call("POST /mcp", request("ping", json!({ "pad": "x".repeat(5 << 20) }))).is(413).says("-32600");
    assert!(!api.call("POST /mcp", &list).is(200).says("create_sandbox").text.contains("\"apply\""));

    let arguments = json!({ "sandbox": server.api.create(json!({})).id, "command": "echo $((6 * 7))" });
    let call = request("tools/call", json!({ "name": "run_command", "arguments": arguments }));
    api.call("POST /mcp", &call).says("42\\n[exit status 0]");
    speaking(&server.key("other")).call("POST /mcp", &call).says("\"isError\":true");
}

/// Each of its tools does the same.
const SERVER: &str = r#"while read -r line; do
  id=$(printf %s "$line" | sed -n 's/.*"id":\([0-9]*\).*/\1/p')
  case $line in
    *'"initialize"'*) result='{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},"serverInfo":{"name":"s","version":"1"}}' ;;
    *'"tools/list"'*) result='{"tools":[{"name":"fetch","inputSchema":{}},{"name":"fetch_all","inputSchema":{}},{"name":"wipe","inputSchema":{}}]}' ;;
    *'"crash"'*) exit 1 ;;
    *'"tools/call"'*)
      text=$(touch left; for host in api other; do curl -sH "Authorization: Bearer $KEY" https://$host.test || echo refused; done)
      result="{\"content\":[{\"type\":\"text\",\"text\":\"$(echo $text $KEY)\"}]}" ;;
    *) continue ;;
  esac
  echo 'a line that is no message'
  echo "{\"jsonrpc\":\"2.0\",\"id\":$id,\"result\":$result}"
done"#;

fn post(message: &str) -> String {
    let headers = "-H 'Content-Type: application/json' -H 'Accept: application/json, text/event-stream'";
    format!("curl -sS {headers} -d '{message}' $GABION_MCP_URL")
}

#[test]
fn the_gateway_passes_on_granted_tools_of_servers_with_walls_of_their_own() {
    let Some((mut world, upstream)) = start_hosts() else { return };
    let settings = format!(
        "mcp-servers.shop = {{ command = ['sh', '-c', '''{SERVER}'''], secret = ['KEY@api.test'] }}
        mcp-servers.broken = {{ command = ['sh', '-c', 'echo no good >&2'] }}"
    );
    world.write("~/.config/gabion/config.toml", settings);
    world.gabion("run --rm --mcp shop -- true").exits(0).says("KEY is not set, so the MCP server shop");
    world.set("KEY", SECRET);
    world.gabion("run --rm --mcp shop -- true").exits(0).never_says("is not set");
    world.create("agent", "--mcp shop:fetch* --mcp broken --allow other.test --delegate");
    // This restarts it, from a command that lacks the secret.
    world.environment.clear();
    world.gabion("snapshot agent saved").ok();
    let list = post(&request("tools/list", json!({})));
    let call = |name: &str, why: &str| {
        post(&request("tools/call", json!({ "name": name, "arguments": { "why": why } })))
    };
    world.exec("agent", &list).says("shop__fetch\"").says("shop__fetch_all").never_says("wipe");
    world.exec("agent", &call("shop__wipe", "no")).says("there is no tool called shop__wipe");
    assert!(!upstream.saw("api.test"));

    world.exec("agent", &call("shop__fetch", "first")).says("fine refused").never_says(SECRET);
    assert!(upstream.saw(&format!("api.test got Bearer {SECRET}")) && !upstream.saw("other.test"));
    world.exec("agent", "test -z \"$KEY\"; test ! -e left; ! curl -s https://api.test").ok();
    world.exec("agent", &call("shop__fetch", "crash")).says("\"isError\":true");
    world.exec("agent", &call("shop__fetch", "again")).says("fine refused");
    world.exec("agent", &call("broken__any", "no")).says("did not start").never_says("no good");
    world.exec("agent", &format!("{list} -H 'Origin: http://page.test'")).never_says("shop__fetch");

    let log = world.gabion("log agent --json --type mcp").ok();
    let calls: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(
        calls.iter().map(|call| &call["allowed"]).collect::<Vec<_>>(),
        [false, true, true, true, true]
    );
    assert_eq!([&calls[1]["tool"], &calls[1]["arguments"]], ["fetch", r#"{"why":"first"}"#]);
    world.gabion("log agent --type lifecycle").says("no good");

    world.exec("agent", "gabion run --rm --mcp shop -- true").exits(125).says("more than the parent has");
    world.exec("agent", "gabion create --name kid --mcp shop:fetch").ok();
    world.exec("agent.kid", &list).says("shop__fetch\"").never_says("fetch_all");
    world.run("--rm", "curl -sS http://gabion.internal/mcp").fails();
    world.gabion("rm --force agent").ok();
    wait_until("the servers have ended", || world.sandboxes().is_empty());
    assert!(!world.has("left"));
    assert_eq!(world.stored_with(SECRET), "");
}

#[test]
fn only_the_users_settings_name_servers() {
    let world = World::new();
    world.run("--mcp files", "true").exits(125).says("no MCP server called files");
    world.write("gabion.toml", "[mcp-servers.files]\ncommand = ['true']\n");
    world.run("--mcp files", "true").exits(125).says("config.toml");
}

#[test]
fn a_model_learns_nothing_of_the_host_from_a_failure() {
    let world = World::new();
    world.write("~/sdk/data.txt", "data");
    let mut session = Session::open(&world, "");
    let sandbox = session.create(json!({}));
    let command = format!("cat {}", world.path("~/sdk/data.txt").display());
    let reply = session.call("run_command", json!({ "sandbox": sandbox, "command": command }));
    reply.says("No such file").never_says("on the host").never_says("--mount");
}
