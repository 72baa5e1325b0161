//! A `gabion serve` of the benchmark's own.

use std::process::Child;

use serde_json::Value;

use super::client::Client;
use super::{Bench, run};

pub struct Server<'a> {
    pub bench: &'a Bench,
    process: Child,
    pub api: Client,
}

impl<'a> Server<'a> {
    pub fn start(bench: &'a Bench, tier: &str) -> Self {
        let command = |words: &str| bench.command(bench.scratch.path(), words);
        let process = command(&format!("serve --listen 127.0.0.1:0 --isolation {tier}")).spawn().unwrap();
        let said = command("env --json").env("XDG_CACHE_HOME", bench.scratch.path()).output().unwrap();
        let variables: Value = serde_json::from_slice(&said.stdout).unwrap();
        let [url, key] = ["E2B_API_URL", "E2B_API_KEY"].map(|name| variables[name].as_str().unwrap());
        Self { bench, process, api: Client::new(url.trim_start_matches("http://")).with("X-API-Key", key) }
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
        run(&mut self.bench.command(self.bench.scratch.path(), "keys rm --force default"));
    }
}
