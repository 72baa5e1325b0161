//! What is done with one sandbox, and what it was told had worked.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::client::{Client, Reply, Sandbox};
use crate::support::*;

enum Door {
    Run,
    Lasting,
    Api(Box<Sandbox>),
}

pub struct Life {
    name: String,
    door: Door,
    /// Each is both the name and the content of a file.
    written: Vec<String>,
    /// Those of them that a command wrote, whose status arrived.
    commands: Vec<String>,
    may_be_gone: bool,
}

fn writing(mark: &str) -> String {
    format!("printf {mark} > {mark} && /bin/echo {mark}")
}

/// It may fail, or be killed, but it may not crash.
fn attempt(command: &mut Command) -> Outcome {
    let outcome = output(command);
    assert!(outcome.code >= 0 || outcome.code == -libc::SIGKILL, "{command:?}: {outcome:#?}");
    outcome.never_says("panicked")
}

impl Life {
    pub fn live(world: &World, api: &Client, seed: u64, number: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed << 32 | number);
        let name = format!("soak{number}");
        let mut life =
            Self { name, door: Door::Run, written: Vec::new(), commands: Vec::new(), may_be_gone: false };
        match random.u8(..3) {
            0 => life.run(world, &mut random),
            1 => life.last(world, &mut random),
            _ => life.serve(api, &mut random),
        }
        life
    }

    pub fn writes(&self) -> usize {
        self.written.len()
    }

    fn note(&mut self, mark: String, outcome: &Outcome) {
        assert!(outcome.code != 0 || outcome.stdout == format!("{mark}\n"), "{outcome:#?}");
        self.commands.extend((outcome.code == 0).then(|| mark.clone()));
        self.written.extend(outcome.stdout.contains(&mark).then_some(mark));
    }

    fn run(&mut self, world: &World, random: &mut fastrand::Rng) {
        self.may_be_gone = random.u8(..4) == 0;
        let flags = format!("-q --name {} {}", self.name, if self.may_be_gone { "--rm" } else { "" });
        let script = format!("{} && sleep 0.{}", writing("mark0"), random.u8(..3));
        self.note("mark0".into(), &attempt(&mut world.run_command(&flags, &script)));
    }

    fn last(&mut self, world: &World, random: &mut fastrand::Rng) {
        let name = self.name.clone();
        let gabion = |words: &[&str]| attempt(world.command(&*GABION).args(words));
        self.door = Door::Lasting;
        gabion(&["create", "-q", "--name", &name]);
        for mark in (0..2).map(|step| format!("mark{step}")) {
            self.note(mark.clone(), &gabion(&["exec", &name, "--", "sh", "-c", &writing(&mark)]));
            let steps: &[&[&str]] = match random.u8(..8) {
                0 => &[&["stop", "--timeout=0", &name], &["start", &name]],
                1 => &[&["pause", &name], &["resume", &name]],
                2 => &[&["fork", &name]],
                3 => &[&["start", &name]],
                _ => &[],
            };
            steps.iter().for_each(|step| drop(gabion(step)));
        }
        self.may_be_gone = random.u8(..3) == 0;
        self.may_be_gone.then(|| gabion(&["rm", "--force", &name]));
    }

    fn serve(&mut self, api: &Client, random: &mut fastrand::Rng) {
        // As the SDKs do, while the server is down.
        let (retrying, mut created) = (api.with("Idempotency-Key", &self.name), None);
        wait_until("the server answers", || {
            created = retrying.try_to_create(json!({ "timeout": 3600 })).ok();
            created.is_some()
        });
        let Some(created) = created.filter(|created| created.status == 201) else { return };
        let sandbox = api.sandbox(&created.json());
        let call = |line: &str| api.send(&line.replace("ID", &sandbox.id), b"").and_then(Reply::whole);
        if sandbox.start(&writing("mark0")).and_then(Reply::rest).is_ok_and(|said| said == "mark0\n") {
            self.note("mark0".into(), &Outcome { code: 0, stdout: "mark0\n".into(), stderr: String::new() });
        }
        if random.u8(..4) == 0 {
            let _ = (call("POST /sandboxes/ID/pause"), call("POST /sandboxes/ID/connect"));
        }
        if sandbox.inside.send("POST /files?path=mark1", b"mark1").is_ok_and(|reply| reply.status == 200) {
            self.written.push("mark1".into());
        }
        self.may_be_gone = random.u8(..3) == 0;
        self.may_be_gone.then(|| call("DELETE /sandboxes/ID"));
        (self.name, self.door) = (sandbox.id.clone(), Door::Api(Box::new(sandbox)));
    }

    /// While nothing goes wrong.
    pub fn check(&self, world: &World) {
        self.commands.iter().for_each(|mark| self.check_log(world, mark));
        if self.written.is_empty() || self.may_be_gone {
            return;
        }
        let name = &self.name;
        match &self.door {
            Door::Run => drop(world.gabion(&format!("diff {name} --patch")).exits(0).says("\n+mark0\n")),
            Door::Lasting => {
                world.gabion(&format!("start {name}")).ok();
                world.gabion(&format!("resume {name}")).ok();
                let read = world.exec(name, &format!("cat {}", self.written.join(" ")));
                assert_eq!(read.ok(), self.written.concat(), "{name}");
            }
            Door::Api(sandbox) => {
                let connected = sandbox.call("POST", "/connect", "");
                assert!([200, 201].contains(&connected.status), "{name}: {connected:?}");
                for mark in &self.written {
                    assert_eq!(
                        sandbox.inside.get(&format!("/files?path={mark}")).is(200).text,
                        *mark,
                        "{name}"
                    );
                }
            }
        }
    }

    fn check_log(&self, world: &World, mark: &str) {
        let log = world.gabion(&format!("log {} --json", self.name)).ok();
        let records: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let find = |kind: &str, fits: &dyn Fn(&Value) -> bool| {
            let found = records.iter().position(|record| record["type"] == kind && fits(record));
            found.unwrap_or_else(|| panic!("{} has no {kind} record of {mark}:\n{log}", self.name))
        };
        find("exec", &|record| record["argv"] == json!(["/bin/echo", mark]));
        let printed = find("output", &|record| record["text"] == format!("{mark}\n"));
        let is_its_end =
            |record: &Value| record["type"] == "exit" && record["pid"] == records[printed]["pid"];
        assert!(records[printed..].iter().any(is_its_end), "{} has no exit of {mark}:\n{log}", self.name);
    }
}
