//! What must not be left once every sandbox has been removed.

use std::collections::BTreeSet;
use std::fs;
use std::time::{Duration, Instant};

use crate::support::server::Server;
use crate::support::*;

/// Oldest first.
pub fn processes() -> Vec<u32> {
    assert_eq!(status_of(1, "Name"), "tini", "only tests/soak may run this");
    let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    let mut all: Vec<u32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    all.sort_unstable();
    all
}

pub fn command_line(pid: u32) -> Vec<String> {
    let text = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    text.split('\0').filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

/// A line for each process, descriptor of the server's, mount, cgroup and file.
fn inventory(world: &World, server: &Server<'_>) -> Vec<String> {
    let mut found = Vec::new();
    for pid in processes() {
        found.push(format!("process {} {:?}", status_of(pid, "Name"), command_line(pid)));
        let is_servers = pid == server.pid() || status_of(pid, "PPid") == server.pid().to_string();
        let descriptors = is_servers.then(|| fs::read_dir(format!("/proc/{pid}/fd")).ok()).flatten();
        for target in descriptors.into_iter().flatten().flatten().flat_map(|entry| entry.path().read_link()) {
            found.push(format!(
                "descriptor {}",
                target.to_string_lossy().trim_end_matches(|end| "0123456789[]".contains(end))
            ));
        }
    }
    found.extend(
        fs::read_to_string("/proc/self/mountinfo").unwrap().lines().map(|line| format!("mount {line}")),
    );
    // Logs are kept for a month, and with them the server's note of whose each is.
    let kept = ".*/(logs|keys/[^/]*/sandboxes)/[^./][^/]*";
    let script = format!(
        "find {} -regextype egrep -regex '{kept}' -o -print; find /dev/null {} -type d",
        std::env::temp_dir().display(),
        cgroups()
    );
    let listed = output(world.command("sh").args(["-c", &script]));
    found.extend(listed.stdout.lines().map(|path| format!("file {path}")));
    found
}

/// Those that `tests/soak` has made for this test, on a host that has version 1.
fn cgroups() -> String {
    std::env::var("GABION_TEST_CGROUPS").unwrap()
}

pub struct Baseline(Vec<String>);

impl Baseline {
    /// After one sandbox of each door, so that what is made on first use is there.
    pub fn take(world: &World, server: &Server<'_>) -> Self {
        world.run("--rm", "true").ok();
        server.api.create(serde_json::json!({})).run("true");
        clean_up(world);
        let mut last = Vec::new();
        wait_until("all is still", || {
            std::thread::sleep(Duration::from_millis(200));
            std::mem::replace(&mut last, inventory(world, server)) == last
        });
        Self(last)
    }

    pub fn clean_up_and_compare(&self, world: &World, server: &Server<'_>) {
        let began = Instant::now();
        loop {
            clean_up(world);
            let mut strays = inventory(world, server);
            for known in &self.0 {
                strays.iter().position(|line| line == known).map(|place| strays.swap_remove(place));
            }
            if strays.is_empty() {
                return;
            }
            assert!(began.elapsed() < PATIENCE, "{:#?}", BTreeSet::from_iter(strays));
            std::thread::sleep(Duration::from_millis(200));
        }
    }
}

fn clean_up(world: &World) {
    let names: Vec<_> =
        world.sandboxes().iter().map(|known| known["name"].as_str().unwrap().to_owned()).collect();
    if !names.is_empty() {
        world.gabion(&format!("rm --force {}", names.join(" "))).ok();
    }
    // `prune` spares what another process may be making at this moment, so a day has to pass.
    let places = format!("{} {}", world.state.display(), cgroups());
    let age = format!("find {places} -name logs -prune -o -exec touch -chd '2 days ago' {{}} +");
    output(world.command("sh").args(["-c", &age]));
    world.gabion("prune").ok();
}
