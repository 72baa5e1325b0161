use std::io::BufRead;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn every_one_of_a_thousand_static_programs_is_logged_and_no_failed_probe() {
    let mut world = World::new();
    world.write("~/first/probe", "not executable");
    world.set("PATH", format!("/nowhere:{0}/first:/usr/bin:/bin:{0}/bin", world.home.display()));
    world.gabion("run -- probe spawn 1000").exits(0).says("1001 commands");
    let records = world.log("exec");
    let probe = world.path(if is_in_image() { "/usr/local/bin/probe" } else { "~/bin/probe" });
    assert!(records.iter().all(|record| record["path"] == probe.to_str().unwrap()));
    let numbers: Vec<String> =
        records[1..].iter().map(|record| record["argv"][2].as_str().unwrap().to_owned()).collect();
    assert_eq!(numbers, (0..1000).map(|number| number.to_string()).collect::<Vec<_>>());
}

#[test]
fn an_exec_has_its_time_pid_arguments_and_directory() {
    let world = World::new();
    let began = gabion_base::Time::now();
    let pid = world.run("-q", "cd /usr; sh -c 'echo $$; exec probe nothing \"a b\" \"\"'; true").ok();
    let record = world.log("exec").pop().unwrap();
    assert_eq!((&record["argv"], &record["cwd"]), (&json!(["probe", "nothing", "a b", ""]), &json!("/usr")));
    assert_eq!(record["pid"].to_string(), pid.trim());
    assert!(
        (began..gabion_base::Time::now())
            .contains(&gabion_base::Time::parse(record["time"].as_str().unwrap()).unwrap())
    );
}

#[test]
fn programs_run_by_descriptor_or_through_proc_are_logged() {
    let world = World::new();
    let by_descriptor =
        format!("probe syscall {} 5 '' 0 0 {} 5< /bin/true || true", libc::SYS_execveat, libc::AT_EMPTY_PATH);
    world
        .run("-q", &format!("{by_descriptor}; /dev/fd/6 nothing 6< $(command -v probe); /proc/self/exe -c :"))
        .ok();
    let paths: Vec<Value> = world.log("exec").iter().skip(2).map(|record| record["path"].clone()).collect();
    let probe = world.path(if is_in_image() { "/usr/local/bin/probe" } else { "~/bin/probe" });
    let rest = if differs(Difference::ResolvedPrograms) {
        [probe.to_str().unwrap(), "/usr/bin/dash"]
    } else {
        ["/dev/fd/6", "/proc/self/exe"]
    };
    assert_eq!(paths, ["/usr/bin/true", rest[0], rest[1]]);
}

#[test]
fn a_program_is_logged_whatever_its_arguments() {
    let world = World::new();
    let script = r"/bin/true $(printf 'a\377'); A=$(printf '\377') /bin/true b; a=$(printf %0100000d); probe nothing $a $a $a $a; true";
    world.run("", script).exits(0).says("4 commands");
    let records = world.log("exec");
    assert_eq!(
        [&records[1]["argv"][1], &records[2]["argv"][1], &records[3]["argv"][1]],
        ["a\\xff", "b", "nothing"]
    );
    assert!(records[3]["truncated"] == true && records[3]["argv"][3].as_str().unwrap().len() == 100_000);
}

#[test]
fn output_status_and_files_are_logged_and_outlive_the_sandbox() {
    let world = World::new();
    world.host("touch edit gone").ok();
    world
        .run(
            "--rm --name box",
            r"echo a > edit; rm gone; touch new; printf 'out\377'; printf err >&2; exit 3",
        )
        .exits(3);
    assert!(world.sandboxes().is_empty());
    let fields = |kind: &str, names: [&str; 2]| {
        world.log(kind).iter().map(|record| names.map(|name| record[name].clone())).collect::<Value>()
    };
    assert_eq!(
        fields("file", ["kind", "path"]),
        json!([["deleted", "gone"], ["modified", "edit"], ["added", "new"]])
    );
    assert_eq!(fields("output", ["stream", "base64"]), json!([["stdout", "b3V0/w=="], ["stderr", null]]));
    assert_eq!(fields("exit", ["pid", "code"]), json!([[world.log("exec")[0]["pid"], 3]]));
    world.gabion("log box").says("stderr: err").says("box removed");
}

#[test]
fn the_log_filters_by_time_and_draws_a_tree() {
    let world = World::new();
    world.run("-q", "sh -c 'probe nothing a; probe nothing b; true'; probe nothing c; true").ok();
    let tree = world.gabion("log --tree").ok();
    let shape: Vec<&str> = tree.lines().map(|line| line.split('[').next().unwrap()).collect();
    assert_eq!(shape, ["", "├─ ", "│  ├─ ", "│  └─ ", "└─ "]);
    let middle = world.log("exec")[3]["time"].as_str().unwrap().to_owned();
    let count = |filter: &str| world.gabion(&format!("log --type exec {filter}")).ok().lines().count();
    assert_eq!(
        [&format!("--since {middle}"), &format!("--until {middle}"), "--since 1h", "--until 1h"].map(count),
        [2, 4, 5, 0]
    );
    world.gabion("log --since yesterweek").exits(125).says("yesterweek");
    world.gabion("log --type exce").exits(125).says("exec");
}

#[test]
fn the_log_can_be_followed_until_the_sandbox_stops() {
    let world = World::new();
    let mut running = world.start("--name box", "echo up; cat; probe nothing late");
    let mut follower = world
        .command(&*GABION)
        .args(["log", "box", "--follow"])
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = std::io::BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.ends_with("stdout: up")));
    running.finish().ok();
    assert!(lines.collect::<String>().contains("] probe nothing late"));
    assert!(follower.wait().unwrap().success());
}

#[test]
fn text_from_a_sandbox_cannot_act_on_the_terminal() {
    let world = World::new();
    let script = r#"bad=$(printf 'a\033[2J\302\233\342\200\256\nforged'); probe nothing "$bad"; echo "$bad"; mkdir .vscode; touch ".vscode/$bad""#;
    let summary = world.run("", script).exits(0).stderr;
    let reports = ["log", "log --tree", "log --json", "diff", "diff --json", "apply"]
        .map(|report| world.gabion(report))
        .map(|shown| shown.stdout + &shown.stderr);
    for report in reports.iter().chain([&summary]) {
        assert!(
            report.contains("[2J")
                && !report.contains(['\u{1b}', '\u{9b}', '\u{202e}'])
                && !report.contains("\nforged"),
            "{report}"
        );
    }
}

#[test]
fn a_command_that_cannot_be_logged_fails_and_the_next_record_is_whole() {
    let world = World::new();
    world.create("box", "");
    let limit = format!("--fsize={}", 300 + world.host("cat $GABION_HOME/logs/*").ok().len());
    let record = world.host("cat $GABION_HOME/sandboxes/box/record.json").json();
    world.host(&format!("prlimit --pid {} {limit}", record["supervisor"])).ok();
    assert_ne!(world.exec("box", &format!("true {}", "x".repeat(400))).code, 0);
    world.gabion("rm --force box").ok();
    world.gabion("log box --type lifecycle").exits(0).says("removed");
}
