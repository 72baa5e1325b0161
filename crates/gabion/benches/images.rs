//! A start in an image beside one without, a pull beside podman's, and the memory that a large layer takes.
//! `GABION_TEST_DEBIAN` is a root filesystem from `tests/debian-image`.
#![allow(clippy::unwrap_used)]

mod support;

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use support::*;

const PULLS: usize = 5;

struct Registry(Child, String);

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn shell(script: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]);
    shell
}

impl Bench {
    /// The images `one` and `thirty`, by their layers.
    fn with_images(&self, name: &str) -> std::path::PathBuf {
        let project = self.project(name);
        let steps: String = (2..=30)
            .map(|step| format!("RUN echo {step} | tee /etc/{step} /usr/bin/{step} /usr/lib/{step}\n"))
            .collect();
        std::fs::write(project.join("Dockerfile"), format!("FROM one\n{steps}")).unwrap();
        run(self.command(&project, "image import -t one").arg(std::env::var("GABION_TEST_DEBIAN").unwrap()));
        run(&mut self.command(&project, "image build -t thirty"));
        project
    }

    fn registry(&self) -> Registry {
        let address = std::net::TcpListener::bind("127.0.0.1:0")
            .and_then(|free| free.local_addr())
            .unwrap()
            .to_string();
        let (settings, top) = (self.scratch.path().join("registry.yml"), self.scratch.path().display());
        std::fs::write(&settings, format!("version: 0.1\nstorage: {{filesystem: {{rootdirectory: {top}/registry}}}}\nhttp: {{addr: '{address}'}}")).unwrap();
        let child = Command::new("docker-registry")
            .arg("serve")
            .arg(settings)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        let registry = Registry(child.unwrap(), address);
        while std::net::TcpStream::connect(&registry.1).is_err() {
            std::thread::sleep(Duration::from_millis(10));
        }
        registry
    }

    fn start(&self) {
        let project = self.with_images("started");
        let start = |flags: &str| self.command(&project, &format!("run -q{flags} -- /bin/true"));
        let mut bare = start("");
        bare.env_clear().env("GABION_HOME", self.state()).env("HOME", self.scratch.path().join("empty"));
        let commands = [start(""), bare, start(" --image one"), start(" --image thirty")];
        table(
            "Start of /bin/true",
            ["the host's tools", "no toolchains", "1 layer", "30 layers"],
            medians(commands, 20),
        );
    }

    /// The seconds and the peak memory in KiB of a pull into an empty store.
    fn cold_pull(&self, is_podman: bool, name: &str) -> (f64, u64) {
        let (top, gabion) = (self.scratch.path().display(), env!("CARGO_BIN_EXE_gabion"));
        let podman = format!(
            "podman --root {top}/podman --runroot {top}/podman-run --storage-driver overlay --events-backend none"
        );
        let (pull, remove) = match is_podman {
            true => (format!("{podman} pull -q --tls-verify=false {name}"), format!("{podman} rmi --all")),
            false => (format!("{gabion} image pull -q {name}"), format!("{gabion} image rm {name}")),
        };
        let script = format!(
            "export GABION_HOME={top}/pulled; sync; /usr/bin/time -o {top}/took -f '%e %M' {pull}; {remove}"
        );
        run(&mut shell(&script));
        let took = std::fs::read_to_string(self.scratch.path().join("took")).unwrap();
        took.trim()
            .split_once(' ')
            .map(|(seconds, memory)| (seconds.parse().unwrap(), memory.parse().unwrap()))
            .unwrap()
    }

    fn push(&self, project: &Path, registry: &Registry, image: &str) -> String {
        let name = format!("{}/{image}", registry.1);
        run(&mut self.command(project, &format!("image push {image} {name}")));
        name
    }

    fn pull(&self) {
        let (project, registry) = (self.with_images("pushed"), self.registry());
        for image in ["one", "thirty"] {
            let name = self.push(&project, &registry, image);
            let rounds: Vec<[f64; 2]> = (0..PULLS)
                .map(|_| [true, false].map(|is_podman| self.cold_pull(is_podman, &name).0))
                .collect();
            let median = |index: usize| {
                let mut times: Vec<Duration> =
                    rounds.iter().map(|round| Duration::from_secs_f64(round[index])).collect();
                *times.select_nth_unstable(PULLS / 2).1
            };
            table(&format!("Pull and unpack of {image}"), ["podman", "gabion"], [median(0), median(1)]);
        }
    }

    fn memory(&self) {
        let (project, registry) = (self.project("large"), self.registry());
        println!("\nPeak memory of a pull");
        for mebibytes in [64, 2048] {
            run(shell(&format!("head -c {mebibytes}m /dev/urandom > data; tar -cf layer.tar data; rm data"))
                .current_dir(&project));
            run(&mut self.command(&project, "image import layer.tar -t large"));
            let (seconds, memory) = self.cold_pull(false, &self.push(&project, &registry, "large"));
            println!("  a layer of {mebibytes:4} MiB   {:5.1} MiB, in {seconds} s", memory as f64 / 1024.0);
        }
    }
}

fn main() {
    Bench::run_parts(&[("start", Bench::start), ("pull", Bench::pull), ("memory", Bench::memory)]);
}
