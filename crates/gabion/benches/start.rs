//! What a start and an idle sandbox cost, beside bubblewrap, runc and `git status` in one run.
//! `docs/performance.md` describes the method. Run it with `cargo bench -p gabion`.
#![allow(clippy::unwrap_used, clippy::expect_used)]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const GABION: &str = env!("CARGO_BIN_EXE_gabion");
const ROUNDS: usize = 15;

struct Bench {
    scratch: tempfile::TempDir,
}

impl Bench {
    /// With the user's own home and `PATH`, so that their toolchains and caches are part of the cost.
    fn gabion(&self, project: &Path, command: &[&str]) -> Command {
        let mut gabion = Command::new(GABION);
        gabion.args(["run", "-q", "--"]).args(command).current_dir(project);
        gabion.env("GABION_HOME", self.scratch.path().join("state"));
        gabion.env("XDG_CONFIG_HOME", self.scratch.path().join("config"));
        gabion
    }

    fn project(&self, name: &str) -> PathBuf {
        let project = self.scratch.path().join(name);
        fs::create_dir(&project).unwrap();
        fs::write(project.join(".env"), "KEY=made-up\n").unwrap();
        run(git(&project).args(["init", "-q"]));
        project
    }

    fn runc(&self) -> Command {
        let bundle = self.scratch.path().join("bundle");
        fs::create_dir_all(bundle.join("rootfs")).unwrap();
        let rootless = (!rustix::process::geteuid().is_root()).then_some("--rootless");
        run(Command::new("runc").arg("spec").args(rootless).current_dir(&bundle));
        let mut spec: serde_json::Value =
            serde_json::from_slice(&fs::read(bundle.join("config.json")).unwrap()).unwrap();
        spec["process"]["terminal"] = false.into();
        spec["process"]["args"] = ["/bin/true"].into();
        for system in ["/usr", "/bin", "/lib", "/lib64"].into_iter().filter(|path| Path::new(path).exists()) {
            let mount =
                serde_json::json!({ "destination": system, "source": system, "options": ["rbind", "ro"] });
            spec["mounts"].as_array_mut().unwrap().push(mount);
        }
        fs::write(bundle.join("config.json"), spec.to_string()).unwrap();
        let mut runc = Command::new("runc");
        runc.arg("--root")
            .arg(self.scratch.path().join("runc"))
            .args(["run", "gabion-bench"])
            .current_dir(bundle);
        runc
    }

    fn start(&self) {
        let project = self.project("small");
        let bubblewrap = |arguments: &str| {
            let mut bubblewrap = Command::new("bwrap");
            bubblewrap.arg("--unshare-all").args(arguments.split(' ')).arg("/bin/true").current_dir(&project);
            bubblewrap
        };
        let system =
            "--ro-bind /usr /usr --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64";
        let usable = bubblewrap(&format!("{system} --dev /dev --proc /proc --tmpfs /tmp --bind . /project"));
        let mut with_empty_home = self.gabion(&project, &["/bin/true"]);
        with_empty_home.env("HOME", self.project("home")).env("PATH", "/usr/bin:/bin");
        for name in ["CARGO_HOME", "RUSTUP_HOME", "PYENV_ROOT", "NVM_DIR"] {
            with_empty_home.env_remove(name);
        }
        let commands = [
            usable,
            bubblewrap("--ro-bind / / --dev /dev --proc /proc"),
            bubblewrap("--ro-bind / /"),
            self.gabion(&project, &["/bin/true"]),
            with_empty_home,
            self.runc(),
            Command::new("/bin/true"),
        ];
        let names = [
            "bubblewrap",
            "bubblewrap, all of /",
            "bubblewrap, one bind",
            "gabion",
            "gabion, no toolchains",
            "runc",
            "no sandbox",
        ];
        table("Start of /bin/true", names, medians(commands, 40));
    }

    /// 10,000 directories, twelve deep, with ten files in each and a secret in every tenth. All is committed.
    fn large_project(&self) {
        let project = self.project("large");
        let mut directory = project.clone();
        for index in 0..10_000 {
            directory = if index % 12 == 0 { &project } else { &directory }.join(format!("d{index}"));
            fs::create_dir(&directory).unwrap();
            for file in 0..10 {
                let name =
                    if file == 0 && index % 120 < 12 { ".env".to_owned() } else { format!("f{file}.txt") };
                fs::write(directory.join(name), format!("{file}\n")).unwrap();
            }
        }
        run(git(&project).args(["add", "-A"]));
        run(git(&project).args([
            "-c",
            "user.name=Bench",
            "-c",
            "user.email=bench@example.test",
            "commit",
            "-qm",
            "all",
        ]));
        run(&mut self.gabion(&project, &["sh", "-c", "test -z \"$(find . -name .env)\""]));
        let mut status = git(&project);
        status.arg("status");
        table(
            "A project of 100,000 files",
            ["git status", "gabion"],
            medians([status, self.gabion(&project, &["/bin/true"])], 5),
        );
    }

    /// What an overlay adds to work that looks at each file once.
    fn first_walk(&self) {
        let project = self.project("walk");
        for index in 0..10_000 {
            let directory = project.join(format!("d{}", index / 10));
            fs::create_dir_all(&directory).unwrap();
            fs::write(directory.join(format!("f{index}")), "").unwrap();
        }
        let walk = ["find", ".", "-size", "+1"];
        let mut outside = Command::new(walk[0]);
        outside.args(&walk[1..]).current_dir(&project);
        table(
            "A walk of 10,000 files",
            ["no sandbox", "gabion"],
            medians([outside, self.gabion(&project, &walk)], 3),
        );
    }

    /// Writes 1 GiB in files of 16 MiB, as fast as it can.
    fn disk_overshoot(&self) {
        let project = self.project("disk");
        fs::write(project.join("gabion.toml"), "disk = '256m'").unwrap();
        let fill = "for i in $(seq 64); do dd if=/dev/zero of=$i bs=1M count=16 status=none; done";
        let overshoot = |_| {
            let status = self.gabion(&project, &["sh", "-c", fill]).stderr(Stdio::null()).status().unwrap();
            assert_eq!(status.code(), Some(137));
            let state = self.scratch.path().join("state");
            let used = Command::new("du").arg("-sm").arg(state.join("sandboxes")).output().unwrap().stdout;
            run(Command::new(GABION)
                .args(["prune", "--force"])
                .env("GABION_HOME", state)
                .stderr(Stdio::null()));
            String::from_utf8_lossy(&used).split_whitespace().next().unwrap().parse::<i64>().unwrap() - 256
        };
        println!(
            "\nOvershoot of a 256 MiB disk limit: at most {} MiB",
            (0..ROUNDS).map(overshoot).max().unwrap()
        );
    }

    fn idle_memory(&self) {
        let project = self.project("idle");
        let mut run = self.gabion(&project, &["cat"]).stdin(Stdio::piped()).spawn().unwrap();
        std::thread::sleep(Duration::from_secs(3));
        println!("\nProportional memory of one idle sandbox");
        let (mut process, mut total) = (run.id().to_string(), 0);
        for role in ["command line", "supervisor", "guest"] {
            let rollup = fs::read_to_string(format!("/proc/{process}/smaps_rollup"))
                .expect("the guest's memory needs root");
            let size: u64 = rollup
                .lines()
                .find_map(|line| line.strip_prefix("Pss:")?.split_whitespace().next()?.parse().ok())
                .unwrap();
            println!("  {role:22} {size:7} KiB");
            total += size;
            process = fs::read_to_string(format!("/proc/{process}/task/{process}/children"))
                .unwrap()
                .trim()
                .to_owned();
        }
        println!("  {:22} {total:7} KiB", "in all");
        drop(run.stdin.take());
        run.wait().unwrap();
    }
}

fn git(project: &Path) -> Command {
    let mut git = Command::new("git");
    git.current_dir(project).env("GIT_CONFIG_GLOBAL", "/dev/null").args(["-c", "gc.auto=0"]);
    git
}

fn run(command: &mut Command) -> Duration {
    let began = Instant::now();
    let status = command.stdin(Stdio::null()).stdout(Stdio::null()).status();
    assert!(
        status.is_ok_and(|status| status.success()),
        "{command:?} failed; are bubblewrap, runc and git installed?"
    );
    began.elapsed()
}

/// The commands take turns, each with `repeats` runs back to back. So each pays for the clean-up that it
/// leaves to the background, and all meet the same noise.
fn medians<const N: usize>(mut commands: [Command; N], repeats: usize) -> [Duration; N] {
    let mut samples: [Vec<Duration>; N] = std::array::from_fn(|_| Vec::new());
    for _ in 0..ROUNDS {
        for (command, samples) in commands.iter_mut().zip(&mut samples) {
            run(command);
            samples.extend((0..repeats).map(|_| run(command)));
        }
    }
    samples.map(|mut samples| *samples.select_nth_unstable(ROUNDS * repeats / 2).1)
}

fn table<const N: usize>(title: &str, names: [&str; N], medians: [Duration; N]) {
    println!("\n{title}: the median, and its ratio to {}", names[0]);
    for (name, median) in names.iter().zip(medians) {
        println!(
            "  {name:22} {:7.2} ms  {:5.2}",
            median.as_secs_f64() * 1000.0,
            median.div_duration_f64(medians[0])
        );
    }
}

fn main() {
    let bench = Bench { scratch: tempfile::tempdir_in("/var/tmp").unwrap() };
    let only = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let parts = [
        ("start", Bench::start as fn(&Bench)),
        ("memory", Bench::idle_memory),
        ("large", Bench::large_project),
        ("disk", Bench::disk_overshoot),
        ("walk", Bench::first_walk),
    ];
    for (_, part) in parts.into_iter().filter(|(name, _)| only.as_deref().is_none_or(|only| only == *name)) {
        part(&bench);
    }
}
