//! How each other sandbox runs `/bin/true`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::{Bench, run};

/// What a sandbox needs to be of any use.
pub const USABLE: &str = "--ro-bind /usr /usr --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64 \
    --dev /dev --proc /proc --tmpfs /tmp --bind . /project";

pub fn bubblewrap(project: &Path, arguments: &str) -> Command {
    let mut bubblewrap = Command::new("bwrap");
    bubblewrap.arg("--unshare-all").args(arguments.split(' ')).arg("/bin/true").current_dir(project);
    bubblewrap
}

fn system_directories() -> impl Iterator<Item = &'static str> {
    ["/usr", "/bin", "/lib", "/lib64"].into_iter().filter(|path| Path::new(path).exists())
}

impl Bench {
    /// An OCI bundle with an empty root, and the host's programs bound into it.
    fn bundle(&self) -> PathBuf {
        let bundle = self.scratch.path().join("bundle");
        if bundle.exists() {
            return bundle;
        }
        fs::create_dir_all(bundle.join("rootfs")).unwrap();
        let rootless = (!rustix::process::geteuid().is_root()).then_some("--rootless");
        run(Command::new("runc").arg("spec").args(rootless).current_dir(&bundle));
        let mut spec: serde_json::Value =
            serde_json::from_slice(&fs::read(bundle.join("config.json")).unwrap()).unwrap();
        spec["process"]["terminal"] = false.into();
        spec["process"]["args"] = ["/bin/true"].into();
        for system in system_directories() {
            let mount =
                serde_json::json!({ "destination": system, "source": system, "options": ["rbind", "ro"] });
            spec["mounts"].as_array_mut().unwrap().push(mount);
        }
        fs::write(bundle.join("config.json"), spec.to_string()).unwrap();
        bundle
    }

    pub fn runc(&self) -> Command {
        let mut runc = Command::new("runc");
        runc.arg("--root")
            .arg(self.scratch.path().join("runc"))
            .args(["run", "gabion-bench"])
            .current_dir(self.bundle());
        runc
    }

    /// With no overlay, cgroup, network or audit.
    pub fn runsc(&self) -> Command {
        let mut runsc = Command::new("runsc");
        runsc.arg("--root").arg(self.scratch.path().join("runsc")).current_dir(self.bundle());
        runsc.args(["--ignore-cgroups", "--network=none", "--overlay2=none", "run", "gabion-bench"]);
        runsc
    }

    /// With no image, cgroup or network, which is the least that it can do.
    pub fn podman(&self) -> Command {
        let (top, mut podman) = (self.scratch.path().join("podman"), Command::new("podman"));
        for flag in ["root", "runroot", "tmpdir"] {
            podman.arg(format!("--{flag}")).arg(top.join(flag));
        }
        let flags = "--runtime=crun --storage-driver=vfs --cgroup-manager=cgroupfs --events-backend=none \
            run --rm --cgroups=disabled --network=none --ulimit=nofile=1024 --ulimit=nproc=1024 --rootfs";
        podman.args(flags.split_whitespace());
        podman.args(system_directories().map(|path| format!("--volume={path}:{path}:ro")));
        podman.arg(self.bundle().join("rootfs")).arg("/bin/true").stderr(Stdio::null());
        podman
    }

    /// Anthropic's, with a project that it can write to, one hidden file and no network.
    pub fn sandbox_runtime(&self, project: &Path) -> Command {
        let (file, mut srt) = (self.scratch.path().join("srt.json"), Command::new("srt"));
        let settings = serde_json::json!({
            "network": { "allowedDomains": [], "deniedDomains": [] },
            "filesystem": { "allowWrite": ["."], "denyRead": [".env"], "denyWrite": [] },
        });
        fs::write(&file, settings.to_string()).unwrap();
        srt.arg("--settings").arg(file).arg("/bin/true").current_dir(project);
        srt
    }
}
