//! What the stronger tiers cost, beside bare runsc and a cold boot in one run.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod support;

use std::fs;
use std::process::Command;

use support::*;

const EMULATED: &str = "--isolation microvm --vm-accel emulated";

fn in_tier(bench: &Bench, project: &std::path::Path, flags: &str, command: &[&str]) -> Command {
    let mut gabion = bench.command(project, &format!("run -q --rm {flags} --"));
    gabion.args(command);
    gabion
}

fn gvisor(bench: &Bench) {
    let project = bench.project("small");
    let commands = [bench.runsc(), in_tier(bench, &project, "--isolation gvisor", &["/bin/true"])];
    table("Start of /bin/true", ["runsc run", "gabion on gVisor"], medians(commands, 4));

    let project = bench.project("work");
    (0..2000).for_each(|index| fs::write(project.join(format!("f{index}")), "some text\n").unwrap());
    for (title, script) in [
        ("2,000 files read and written", "for f in f*; do read -r line < $f; echo $line > $f.copy; done"),
        ("200 programs", "for i in $(seq 200); do /bin/true; done"),
    ] {
        let commands = ["process", "gvisor"]
            .map(|tier| in_tier(bench, &project, &format!("--isolation {tier}"), &["sh", "-c", script]));
        table(title, ["process", "gvisor"], medians(commands, 1));
    }
}

fn microvm(bench: &Bench) {
    let project = bench.project("machine");
    run(&mut bench.command(&project, "prepare -q microvm"));
    let [mut cold, saved] = [(); 2].map(|()| in_tier(bench, &project, EMULATED, &["/bin/true"]));
    cold.env("GABION_COLD_BOOT", "1");
    table("Start of /bin/true, emulated", ["a cold boot", "a saved boot"], medians([cold, saved], 1));
}

fn main() {
    Bench::run_parts(&[("gvisor", gvisor), ("microvm", microvm)]);
}
