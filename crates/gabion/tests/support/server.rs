//! A `gabion serve` of the test's own.

use std::fs::{self, File};
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};

use rustix::process::Signal;
use serde_json::{Value, json};

use super::client::Client;
use super::{GABION, World, signal, wait_until};

pub struct Server<'a> {
    world: &'a World,
    process: Child,
    /// With the key `default`.
    pub api: Client,
}

impl World {
    /// Each server has an address of the loopback to itself, which stays free while it is down.
    pub fn serve(&self, flags: &str) -> Server<'_> {
        static COUNT: AtomicU8 = AtomicU8::new(1);
        let ([low, high, ..], count) =
            (std::process::id().to_le_bytes(), COUNT.fetch_add(1, Ordering::Relaxed));
        let address = format!("127.{}.{low}.{count}:7420", high.max(1));
        let mut server =
            Server { world: self, process: spawn(self, &address, flags), api: Client::new(&address) };
        server.wait_until_up();
        server.api = server.key("default");
        server
    }
}

fn spawn(world: &World, address: &str, flags: &str) -> Child {
    let log = File::options().create(true).append(true).open(world.root.join("serve.log")).unwrap();
    let mut serve = world.command(&*GABION);
    serve.args(["serve", "--listen", address]).args(flags.split_whitespace());
    serve.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn().unwrap()
}

impl Server<'_> {
    fn wait_until_up(&mut self) {
        wait_until("the server answers", || {
            assert!(self.process.try_wait().unwrap().is_none(), "{}", self.log_text());
            self.api.send("GET /health", b"").is_ok()
        });
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// A client with a new token. `arguments` are the key's name and its flags.
    pub fn key(&self, arguments: &str) -> Client {
        self.api.with("X-API-Key", self.world.gabion(&format!("keys create {arguments}")).ok().trim())
    }

    /// Returns its exit status.
    pub fn end(&mut self, how: Signal) -> Option<i32> {
        signal(self.pid(), how);
        self.process.wait().unwrap().code()
    }

    pub fn has_ended(&mut self) -> bool {
        self.process.try_wait().unwrap().is_some()
    }

    pub fn start_again(&mut self, flags: &str) {
        self.process = spawn(self.world, &self.api.address, flags);
        self.wait_until_up();
    }

    pub fn log_text(&self) -> String {
        fs::read_to_string(self.world.root.join("serve.log")).unwrap()
    }

    pub fn log(&self, event: &str) -> Vec<Value> {
        let text = self.log_text();
        let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines.filter(|line| line["event"] == event).collect()
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

impl Client {
    /// Asks for a build. Returns its path, as `TEMPLATE/builds/BUILD`.
    #[track_caller]
    pub fn ask_to_build(&self, fields: Value) -> String {
        let asked = self.call("POST /v3/templates", fields).is(202).json();
        format!("{}/builds/{}", asked["templateID"].as_str().unwrap(), asked["buildID"].as_str().unwrap())
    }

    #[track_caller]
    pub fn begin_build(&self, name: &str, plan: Value) -> String {
        let build = self.ask_to_build(json!({ "name": name }));
        self.call(&format!("POST /v2/templates/{build}"), plan).is(202);
        build
    }

    /// Its last status.
    pub fn wait_for_build(&self, build: &str) -> Value {
        let status = || self.get(&format!("/templates/{build}/status")).is(200).json();
        wait_until("the build has ended", || status()["status"] != "building");
        status()
    }

    #[track_caller]
    pub fn build(&self, name: &str, plan: Value) -> Value {
        self.wait_for_build(&self.begin_build(name, plan))
    }
}

/// The plan of a build that runs one command on `base`.
pub fn plan_to_run(script: &str) -> Value {
    json!({ "fromTemplate": "base", "steps": [{ "type": "RUN", "args": [script] }] })
}
