//! What `exec`, `diff`, snapshots and forks cost, each beside its peer in one run.
#![allow(clippy::unwrap_used)]

mod support;

use std::path::Path;

use support::*;

impl Bench {
    fn exec_in(&self, project: &Path, name: &str, script: &str) {
        run(self.command(project, &format!("exec {name} -- sh -ec")).arg(script));
    }

    fn exec(&self) {
        let project = self.project("small");
        run(&mut self.command(&project, "create --name box"));
        let commands = [
            bubblewrap(&project, USABLE),
            bubblewrap(&project, "--ro-bind / /"),
            self.command(&project, "exec box -- /bin/true"),
        ];
        table("/bin/true", ["bubblewrap", "bubblewrap, one bind", "gabion exec"], medians(commands, 40));
        run(&mut self.command(&project, "rm --force box"));
    }

    fn diff(&self) {
        let project = self.large_project();
        run(&mut self.command(&project, "create --name large"));
        let changes = "for i in 1 2 3 4 5 6; do echo new >> d$((i * 1200))/f1.txt; done; rm d0/f2.txt d12/f3.txt; echo a > a; echo b > d24/b";
        self.exec_in(&project, "large", &format!("{changes}; git status"));
        let listed = self.command(&project, "diff large --name-only").output().unwrap().stdout;
        assert_eq!(String::from_utf8_lossy(&listed).lines().count(), 10);
        let mut status = git(&project);
        status.arg("status");
        let commands =
            [status, self.command(&project, "diff large"), self.command(&project, "exec large -- /bin/true")];
        table(
            "10 changes in 100,000 files",
            ["git status", "gabion diff", "gabion exec"],
            medians(commands, 5),
        );
        run(&mut self.command(&project, "rm --force large"));
    }

    /// 1 GiB in 16,384 files, half in the project and half in the home directory.
    fn snapshots(&self) {
        let project = self.project("saved");
        run(&mut self.command(&project, "create --name source"));
        let fill = "for top in . ~; do for i in $(seq 64); do mkdir -p $top/data/$i; head -c 8m /dev/urandom | split -b 64k - $top/data/$i/; done; done";
        self.exec_in(&project, "source", fill);
        let unsaved = self.disk_used("");
        let took = run(&mut self.command(&project, "snapshot source large"));
        let saved = self.disk_used("");
        run(&mut self.command(&project, "fork source --name fork --count 20"));
        (1..=20).for_each(|fork| {
            self.exec_in(&project, &format!("fork-{fork}"), "test -s data/64/aa; echo own > file")
        });
        let percent = |after: i64, before: i64| 100.0 * (after - before) as f64 / before as f64;
        println!(
            "\nA snapshot of {} MiB took {took:.2?} and added {:.2}% to the disk",
            unsaved / 1024,
            percent(saved, unsaved)
        );
        println!("20 forks of it added {:.2}%", percent(self.disk_used(""), saved));
        (1..=20).for_each(|fork| _ = run(&mut self.command(&project, &format!("rm --force fork-{fork}"))));

        let mut times = Vec::new();
        for generation in 1..=300 {
            self.exec_in(
                &project,
                "source",
                &format!("echo {generation} | tee {generation} ~/{generation} >> log"),
            );
            times.push(run(&mut self.command(&project, "snapshot --force source deep")));
        }
        let median = |part: &[std::time::Duration]| *part.to_vec().select_nth_unstable(part.len() / 2).1;
        println!(
            "Snapshots 1 to 50 took {:.2?} each, and 251 to 300 took {:.2?}",
            median(&times[..50]),
            median(&times[250..])
        );
        run(&mut self.command(&project, "rm --force source"));
        let start = |flags: &str| self.command(&project, &format!("run -q{flags} -- /bin/true"));
        let commands = [start(""), start(" --snapshot large"), start(" --snapshot deep")];
        table(
            "Start of /bin/true",
            ["empty", "1 GiB snapshot", "its 300th generation"],
            medians(commands, 20),
        );
    }
}

fn main() {
    Bench::run_parts(&[("exec", Bench::exec), ("diff", Bench::diff), ("snapshots", Bench::snapshots)]);
}
