use crate::support::*;

/// Without cgroups, a limit that was asked for must be refused, and the default must be owned up to.
fn refused_without_cgroups(world: &World, flag: &str) -> bool {
    if !has_cgroups() {
        world
            .run(flag, "echo ran")
            .exits(125)
            .says(&format!("cannot enforce {flag}"))
            .says("fix: ")
            .never_says("ran\n");
        world.run("", "true").exits(0).says("no cgroup");
        world.gabion("doctor").exits(0).says("is refused");
    }
    !has_cgroups()
}

fn limits_hit(world: &World) -> Vec<String> {
    world.log("limit").iter().map(|record| record["limit"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn memory_is_capped_and_the_message_names_the_limit() {
    let world = World::new();
    // A microVM has only so much.
    if *TIER != "microvm" && refused_without_cgroups(&world, "--memory 64MiB") {
        return;
    }
    world.run("-q --memory 64m", "exec probe memory 200").exits(137).says("--memory 64MiB");
    assert_eq!(limits_hit(&world), ["memory"]);
    let outcome = world.run("--memory 64m", "probe memory 200 || echo survived").says("--memory 64MiB");
    if differs(Difference::FatalMemory) {
        outcome.exits(137)
    } else {
        outcome.exits(0).says("survived")
    };
    world.run("--memory 64m", "head -c 200M /dev/zero > /dev/shm/fill").says("--memory 64MiB");
    world.run("--memory 400m", "probe memory 200").exits(0).never_says("limit reached");
}

#[test]
fn cpu_is_capped() {
    let world = World::new();
    if refused_without_cgroups(&world, "--cpus 0.1") {
        return;
    }
    // The share of a core that it got. Other load can only lower that, so the twin asks the kernel instead.
    let percent: u32 =
        world.run("--cpus 0.1", "probe spin 300").says("--cpus 0.1").ok().trim().parse().unwrap();
    // Another kernel cannot tell the time that it was held up from the time that it ran.
    assert!(percent <= 15 || has_own_kernel(), "{percent}%");
    assert_eq!(limits_hit(&world), ["cpus"]);
    world.run("--cpus 64", "probe spin 300").exits(0).never_says("limit reached");
}

#[test]
fn processes_are_capped_and_the_message_names_the_limit() {
    let world = World::new();
    assert_eq!(world.run("--pids 20", "exec probe forks 60").says("--pids 20").ok(), "19\n");
    assert_eq!(limits_hit(&world), ["pids"]);
    assert_eq!(world.run("--pids 100", "exec probe forks 60").never_says("limit reached").ok(), "60\n");
}

#[test]
fn every_limit_has_a_default() {
    let world = World::new();
    world.run("", "true").ok();
    let policy = &world.log("policy")[0];
    let unified = std::path::Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
    let by_cgroups =
        policy["message"].as_str().unwrap().matches(if unified { "cgroup v2" } else { "cgroup v1" });
    assert_eq!(by_cgroups.count(), if has_cgroups() { 3 } else { 0 }, "{policy}");
    for name in ["memory_bytes", "cpus", "pids", "disk_bytes"] {
        assert!(policy["limits"][name].as_f64().unwrap() > 0.0, "{policy}");
    }
    world.create("box", "--disk 1300m -e NAME=value");
    let about = world.gabion("inspect box --json").json();
    assert_eq!(about["limits"]["disk_bytes"], 1300 << 20);
    let flags = about["flags"].to_string();
    assert!(flags.contains(r#""--disk","1300m""#) && flags.contains(r#""--env","NAME""#), "{flags}");
}

#[test]
fn cgroups_are_removed_afterwards() {
    let world = World::new();
    let mut running = world.start("", "echo up; cat");
    let find = format!(
        "find /sys/fs/cgroup -name 'gabion-{}*' 2> /dev/null || true",
        world.sandboxes()[0]["id"].as_str().unwrap()
    );
    assert_eq!(!world.host(&find).ok().is_empty(), has_cgroups());
    running.finish().ok();
    wait_until("they are gone", || world.host(&find).ok().is_empty());
}

#[test]
fn a_runaway_write_stops_and_the_sandbox_can_still_be_reviewed() {
    let world = World::new();
    world.run("--disk 8m --name one", "echo kept > small; head -c 64M /dev/zero > large").says("--disk 8MiB");
    assert_eq!(limits_hit(&world), ["disk"]);
    world.gabion("apply one").ok();
    assert!(world.read("small") == "kept\n" && world.path("large").metadata().unwrap().len() <= 8 << 20);
    world.run("--disk 100m --rm", "head -c 64M /dev/zero > large").exits(0).never_says("limit reached");

    world.run("--disk 8m --rm", "truncate -s 1G sparse").says("--disk 8MiB");

    let many = "for i in $(seq 16); do head -c 1M /dev/zero > $i; done";
    let escapes = [
        format!("{many}; probe wait"),
        format!("cd /tmp; {many}; probe wait"),
        format!("mkdir ~/dark; cd ~/dark; chmod 300 .; {many}; chmod 0 .; probe wait"),
        "probe unlinked 16 1".to_owned(),
        "probe apart unlinked 16 1".to_owned(),
    ];
    for script in escapes {
        world.run("--disk 8m", &script).exits(137).says("--disk 8MiB");
    }
    world
        .run("--disk 8m --workspace-mode live", &format!("{many}; probe wait"))
        .exits(137)
        .says("--disk 8MiB");
    world.gabion("prune --force").ok();
    assert!(world.sandboxes().is_empty());
}

#[test]
fn space_cannot_be_taken_at_a_stroke() {
    let world = World::new();
    let unseen = if differs(Difference::MissingCalls) { "" } else { "--keep-size" };
    let script = &format!("for i in 1 2 3 4; do fallocate {unseen} -l 20M $(mktemp); echo $i; done");
    assert_eq!(
        world.run("--disk 50m", script).fails().says("No space left").says("--disk 50MiB").stdout,
        "1\n2\n"
    );
    assert_eq!(world.run("--disk 100m", script).ok(), "1\n2\n3\n4\n");
}

#[test]
fn a_timeout_ends_the_whole_tree_and_cannot_be_caught() {
    let world = World::new();
    let mut running = world
        .start("--timeout 4s", "trap '' TERM INT HUP; touch made; setsid probe wait & echo up; probe wait");
    let processes = descendants(running.pid());
    // The limit holds even while the command line is suspended.
    signal(running.pid(), rustix::process::Signal::STOP);
    wait_until_gone(&processes[1..]);
    signal(running.pid(), rustix::process::Signal::CONT);
    running.finish().exits(124).says("--timeout 4s");
    assert_eq!(
        (limits_hit(&world), world.changes()),
        (vec!["timeout".to_owned()], vec!["added made".to_owned()])
    );
    world.run("--timeout 5m", "sleep 0.1").ok();
}
