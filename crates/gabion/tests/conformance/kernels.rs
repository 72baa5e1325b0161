//! What only a tier with a kernel of its own has. Under `process`, each test checks that it says so.

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

/// For each line that it gets through a pipe, it adds its count, some random bytes, the host name and the time to a file.
const COUNTER: &str = "mkfifo /tmp/ask; n=100; exec 3<> /tmp/ask 4>> answers
    while read -r line <&3; do n=$((n + 1)); echo $n $(od -An -N8 -tx8 /dev/urandom) $(hostname) $(date +%s) >&4; done &";

fn ask(world: &World, name: &str) -> Vec<String> {
    let script = "had=$(wc -l < answers); echo > /tmp/ask; until [ $(wc -l < answers) -gt $had ]; do sleep 0.05; done; tail -n1 answers";
    let answer = world.host(&format!("$GABION exec --timeout 1m {name} -- sh -c '{script}'")).ok();
    answer.split_whitespace().map(str::to_owned).collect()
}

fn counting(world: &World) {
    world.create("box", "");
    world.exec("box", COUNTER).ok();
    assert_eq!(ask(world, "box")[0], "101");
}

#[test]
fn a_counter_goes_on_in_two_forks_which_draw_different_numbers() {
    let world = World::new();
    counting(&world);
    let forked = world.gabion("fork box --name copy --count 2").exits(0);
    if !differs(Difference::SavesMemory) {
        forked.says("no processes or memory");
        return assert_eq!(world.gabion("stats copy-1 --json").json()[0]["processes"], 0);
    }
    forked.says("processes and memory");
    let [one, two, source] = ["copy-1", "copy-2", "box"].map(|name| ask(&world, name));
    assert_eq!([&one[0], &two[0], &source[0]], ["102"; 3]);
    assert!(one[1] != two[1] && one[1] != source[1], "{one:?} {two:?} {source:?}");
    assert_eq!([&one[2], &two[2], &source[2]], ["copy-1", "copy-2", "box"]);
    assert_eq!(ask(&world, "copy-1")[0], "103");
    assert_eq!(world.exec("copy-2", "cut -d' ' -f1 answers").ok(), "101\n102\n");
    world.gabion("log copy-1 --type exec").says("od -An");

    world.exec("box", "cat /etc/hostname").ok();
    world
        .host("$GABION pause box; $GABION snapshot box first; $GABION fork box --name second")
        .exits(0)
        .never_says("not the processes");
    assert_eq!(world.exec("second", "cat /etc/hostname").ok(), "second\n");
    world.gabion("resume box").ok();
    assert_eq!([&ask(&world, "box")[0], &ask(&world, "second")[0]], ["103"; 2]);
}

#[test]
fn a_snapshot_keeps_processes_for_later_and_gives_up_its_files_where_it_cannot() {
    let world = World::new();
    counting(&world);
    let has_memory = differs(Difference::SavesMemory);
    assert_eq!(world.gabion("snapshot box saved --json").json()["memory"], has_memory);
    assert_eq!(world.gabion("snapshot box plain --files-only --json").json()["memory"], false);
    if !has_memory {
        return;
    }
    assert_eq!(ask(&world, "box")[0], "102");
    world.gabion("rollback box saved").exits(0).says("files and processes");
    std::thread::sleep(std::time::Duration::from_secs(3));
    let began = gabion_base::Time::now().0 / 1_000_000_000;
    world.create("later", "--snapshot saved");
    for name in ["box", "later"] {
        let answer = ask(&world, name);
        assert!(
            answer[0] == "102" && answer[3].parse::<i64>().unwrap() >= began - 1,
            "{answer:?} at {began}"
        );
    }

    let gives_files = |flags: &str, reason: &str| {
        world
            .gabion(&format!("create --name other --snapshot saved {flags}"))
            .exits(0)
            .says("not the processes")
            .says(reason);
        assert_eq!(world.exec("other", "cut -d' ' -f1 answers").ok(), "101\n");
        world.gabion("rm --force other").ok();
    };
    gives_files("--pids 77", "--pids");
    gives_files("--isolation process", "process tier");
    world.host("cd $GABION_HOME/layers; for state in */state */checkpoint.img; do [ ! -s $state ] || truncate -s 3000 $state; done").ok();
    gives_files("", "is damaged");
    world.gabion("rollback box saved").exits(0).says("not the processes");
    world.gabion("log box --type lifecycle").says("memory-lost");
    assert_eq!(world.exec("box", "wc -l < answers").ok(), "1\n");
    assert_eq!(world.gabion("diff box --json").json()["changes"][0]["path"], "answers");
}

#[test]
fn a_deleted_file_that_is_open_is_saved_or_said_to_be_in_the_way() {
    let world = World::new();
    world.create("box", "");
    world.exec("box", "echo kept > /tmp/gone; exec 3< /tmp/gone; rm /tmp/gone; (until [ -e go ]; do sleep 0.1; done; cat <&3 > got) &").ok();
    let forked = world.gabion("fork box --name copy").exits(0);
    let read = |name: &str| {
        world.host(&format!("$GABION exec --timeout 1m {name} -- sh -c 'touch go; until [ -s got ]; do sleep 0.1; done; cat got'")).ok()
    };
    match TIER.as_str() {
        "microvm" => assert_eq!(read("copy"), "kept\n"),
        "gvisor" => drop(forked.says("has a deleted file open")),
        _ => drop(forked.says("no processes")),
    }
    assert_eq!(read("box"), "kept\n");
}

#[test]
fn a_crash_of_the_kernel_ends_the_sandbox_and_keeps_its_changes() {
    let world = World::new();
    let mut running = world.start("", "echo work > result; echo up; probe wait");
    let processes = descendants(running.pid());
    let is_kernel = |pid: &&u32| {
        let line = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        ["runsc-sandbox", "qemu-system", "gabion-guest"]
            .iter()
            .position(|name| String::from_utf8_lossy(&line).contains(name))
            .is_some_and(|at| (at < 2) == has_own_kernel())
    };
    signal(*processes.iter().find(is_kernel).unwrap(), Signal::KILL);
    running.finish().exits(125).says(if has_own_kernel() { "changes are kept" } else { "was killed" });
    wait_until_gone(&processes);
    world.gabion("apply").ok();
    assert_eq!(world.read("result"), "work\n");
}

#[test]
fn a_command_that_outlasts_its_timeout_takes_the_sandbox_with_it() {
    let world = World::new();
    world.create("box", "");
    let processes =
        descendants(world.gabion("inspect box --json").json()["supervisor"].as_u64().unwrap() as u32);
    std::thread::scope(|scope| {
        let command = scope.spawn(|| world.gabion("exec --timeout 5s box -- probe wait"));
        wait_until("it runs", || !world.log("exec").is_empty());
        // As root in a microVM could do to its guest.
        signal(processes[0], Signal::STOP);
        command.join().unwrap().exits(124);
    });
    wait_until_gone(&processes);
    world.gabion("log box --type limit").says("the command was stopped");
}

#[test]
fn a_live_file_that_the_host_replaces_is_another_file() {
    let world = World::new();
    world.write("file", "old\n");
    world.create("box", "--workspace-mode live");
    world
        .exec("box", "exec 3>> file; (until [ -e go ]; do sleep 0.1; done; echo late >&3; touch done) &")
        .ok();
    world.host("mv file ~/old; echo newer > file").ok();
    assert_eq!(
        world.exec("box", "cat file; touch go; until [ -e done ]; do sleep 0.1; done").ok(),
        "newer\n"
    );
    assert_eq!([world.read("~/old"), world.read("file")], ["old\nlate\n", "newer\n"]);
}

#[test]
fn a_tier_that_cannot_start_is_refused_with_the_fix_and_nothing_runs() {
    let mut world = World::new();
    // Not the one that the tests share.
    std::fs::create_dir_all(world.state.join("machines")).unwrap();
    let run = |world: &World, flags: &str| {
        world.run(&format!("--workspace-mode live {flags}"), "touch ran").exits(125).says("fix: ")
    };
    world.write_script("~/bin/qemu-system-x86_64", "exit 1");
    run(&world, "--isolation microvm --vm-accel emulated").says("gabion prepare microvm");
    world.write("~/kernel", "no kernel");
    world.host("$GABION prepare microvm --kernel ~/kernel --modules ~").exits(125).says("is no kernel");
    world.write_script("~/bin/runsc", "exit 1");
    run(&world, "--isolation gvisor").says("is a script");
    world.host("cp ~/bin/probe ~/bin/runsc").ok();
    run(&world, "--isolation gvisor").says("gVisor has ended");
    world.set("GABION_BOOT_TIMEOUT", "soon");
    run(&world, "--isolation gvisor").says("GABION_BOOT_TIMEOUT");
    assert!(!world.has("ran") && world.sandboxes().is_empty());
}

#[test]
fn only_a_flag_or_trust_weakens_the_walls() {
    let world = World::new();
    world.write("gabion.toml", "isolation = 'process'\n");
    let weakened = world.gabion("create --name box").exits(0).says(&format!("{} isolation", *TIER));
    assert_eq!(weakened.stderr.contains("isolation process"), has_own_kernel());
    world.host("rm -f ~/.config/gabion/config.toml; $GABION snapshot box saved; $GABION stop box; $GABION start box").ok();
    world.create("copy", "--snapshot saved");
    let tiers: Vec<_> = world.sandboxes().iter().map(|sandbox| sandbox["isolation"].clone()).collect();
    assert_eq!(tiers, [json!(*TIER), json!(*TIER)]);
}
