//! What a call into a light tier costs, beside the bare libraries and bubblewrap in one run. `GABION_TEST_GUESTS` has what
//! `tests/wasm-guests` builds.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod support;

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gabion_guest::protocol::{FIRST_JOB, Job, Stdio, Work};
use gabion_jail::{Content, Entry, MountOrigin, Plan};
use gabion_light::files::Files;
use gabion_light::{Brief, Process, Runner, Sandbox};
use serde_json::json;
use support::*;
use wasmtime_wasi::p1::WasiP1Ctx;
use wasmtime_wasi::p2::pipe::MemoryOutputPipe;

const REPEATS: usize = 40;
const SCRIPT: &str = "echo hello | tr a-z A-Z";

fn guests() -> PathBuf {
    std::env::var_os("GABION_TEST_GUESTS").expect("GABION_TEST_GUESTS is not set").into()
}

fn timed(mut call: impl FnMut()) -> impl FnMut() -> Duration {
    move || {
        let began = Instant::now();
        call();
        began.elapsed()
    }
}

/// All that the guest does for a command, with its messages to the supervisor. Those are read afterwards.
fn in_guest(runner: &dyn Runner, words: &[&str], output: &'static str) -> impl FnMut() -> Duration {
    let content = Content::Bind { from: MountOrigin::Public(guests()), is_directory: true, writable: false };
    let plan = Plan { entries: vec![Entry { path: "/work".into(), content }], ..Plan::default() };
    let (work, (ours, mut supervisor)) =
        (Work::Program(words.iter().map(Into::into).collect()), UnixStream::pair().unwrap());
    let job = Job {
        work,
        environment: Vec::new(),
        directory: "/work".into(),
        stdio: Stdio::default(),
        user: None,
        is_input_null: false,
        is_traced: false,
    };
    let (name, user, usual) = ("bench".into(), "user".into(), job.clone());
    let brief = Brief { name, user, usual, memory: 1 << 30, most_commands: 1, trusted: Vec::new() };
    let sandbox = Sandbox::new(Files::new(&plan, false).unwrap().0, brief, ours);
    move || {
        let (job, began, mut said) = (job.clone(), Instant::now(), [0; 4096]);
        Process::new(&sandbox, FIRST_JOB, false).perform(job, runner, || ());
        let (took, length) = (began.elapsed(), supervisor.read(&mut said).unwrap());
        assert!(String::from_utf8_lossy(&said[..length]).contains(output));
        took
    }
}

fn compare(
    bench: &Bench,
    tier: &str,
    [mut bare, mut ours]: [&mut dyn FnMut() -> Duration; 2],
    script: &str,
    output: &str,
) {
    let server = Server::start(bench, tier);
    let sandbox = server.api.create(json!({ "timeout": 3600 }));
    let upload = sandbox.inside.with("Content-Type", "application/octet-stream");
    upload
        .send("POST /files?path=tool.wasm", &std::fs::read(guests().join("tool.wasm")).unwrap())
        .unwrap()
        .whole()
        .unwrap()
        .is(200);
    let mut served = timed(|| assert_eq!(sandbox.run(script), output));
    let mut bubblewrap = bubblewrap(bench.scratch.path(), USABLE);
    let medians = medians_of([&mut bare, &mut ours, &mut served, &mut || run(&mut bubblewrap)], REPEATS);
    let names = ["the bare library", "gabion's guest", "through the server", "bubblewrap"];
    table(&format!("A call in the {tier} tier"), names, medians);
    sandbox.call("DELETE", "", "").is(204);
}

fn wasm(bench: &Bench) {
    let runner = gabion_wasm::Wasm::new(bench.scratch.path()).unwrap();
    let engine = wasmtime::Engine::default();
    let mut linker = wasmtime::Linker::<WasiP1Ctx>::new(&engine);
    wasmtime_wasi::p1::add_to_linker_sync(&mut linker, |wasi| wasi).unwrap();
    let module = wasmtime::Module::from_file(&engine, guests().join("tool.wasm")).unwrap();
    let linked = linker.instantiate_pre(&module).unwrap();
    let mut bare = timed(|| {
        let output = MemoryOutputPipe::new(100);
        let mut store = wasmtime::Store::new(
            &engine,
            wasmtime_wasi::WasiCtx::builder().arg("tool").stdout(output.clone()).build_p1(),
        );
        let start =
            linked.instantiate(&mut store).unwrap().get_typed_func::<(), ()>(&mut store, "_start").unwrap();
        start.call(&mut store, ()).unwrap();
        assert_eq!(output.contents(), "hello\n");
    });
    compare(
        bench,
        "wasm",
        [&mut bare, &mut in_guest(&runner, &["tool.wasm"], "hello\n")],
        "tool.wasm",
        "hello\n",
    );
}

fn simulated(bench: &Bench) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut bare =
        timed(|| assert_eq!(runtime.block_on(bashkit::Bash::new().exec(SCRIPT)).unwrap().stdout, "HELLO\n"));
    let mut ours = in_guest(&gabion_shell::Shell, &["bash", "-c", SCRIPT], "HELLO\n");
    compare(bench, "simulated", [&mut bare, &mut ours], SCRIPT, "HELLO\n");
}

fn starts(bench: &Bench) {
    let (project, tool) = (bench.project("small"), guests().join("tool.wasm"));
    let cases = [("process", "/bin/true"), ("simulated", "true"), ("wasm", tool.to_str().unwrap())];
    let commands = cases
        .map(|(tier, command)| bench.command(&project, &format!("run -q --isolation {tier} -- {command}")));
    table("A whole `gabion run`", cases.map(|(tier, _)| tier), medians(commands, 10));
}

fn main() {
    // The first forks, so it comes before any thread.
    Bench::run_parts(&[("wasm", wasm), ("simulated", simulated), ("starts", starts)]);
}
