//! What on this host keeps the walls from being built. Each is looked for apart, so that one answer has every fix.

use std::path::Path;

use gabion_base::{Error, text};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags};
use rustix::process::{self, WaitOptions};
use rustix::thread::{self, CapabilitySet, UnshareFlags};

use crate::mount_table::MountTable;
use crate::{Identity, sys};

/// The kernel refuses these as an upper layer, or they lose its marks.
const UNFIT: [&str; 11] =
    ["9p", "ceph", "cifs", "ecryptfs", "exfat", "fuse", "nfs", "overlay", "smb3", "vfat", "virtiofs"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Container {
    Docker,
    Podman,
    Kubernetes,
}

impl Container {
    pub fn around_us() -> Option<Self> {
        Self::with(&MountTable::read().ok()?)
    }

    fn with(mounts: &MountTable) -> Option<Self> {
        let signs = [("/.dockerenv", Self::Docker), ("/run/.containerenv", Self::Podman)];
        let is_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        let signed = || signs.into_iter().find(|(sign, _)| Path::new(sign).exists()).map(|(_, kind)| kind);
        // A machine that was made from an image can have the sign too.
        let is_managed = mounts.0.iter().any(|mount| mount.point == Path::new("/etc/hostname"));
        is_pod.then_some(Self::Kubernetes).or_else(signed).filter(|_| is_managed)
    }
}

pub struct Obstacle {
    pub name: &'static str,
    pub detail: String,
    pub fix: String,
    /// Of `docker run` or `podman run`.
    pub flags: Option<&'static str>,
}

fn setting(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim_end_matches(['\n', '\0']).to_owned()
}

fn is_administrator() -> bool {
    thread::capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::SYS_ADMIN))
}

/// Whether a child can make namespaces, and gets as far as looking up a path in the calls that use them.
fn filter_lets_through() -> bool {
    let calls = || {
        let is_reached = |outcome| outcome == Err(Errno::NOENT);
        sys::unshare(UnshareFlags::NEWNS | UnshareFlags::NEWUTS).is_ok()
            && rustix::system::sethostname(b"probe").is_ok()
            && is_reached(mount::mount("", "", "tmpfs", MountFlags::empty(), c""))
            && is_reached(process::pivot_root("", ""))
    };
    match sys::fork(UnshareFlags::NEWUSER) {
        Ok(None) => sys::exit((!calls()).into()),
        Ok(child) => process::waitpid(child, WaitOptions::empty())
            .is_ok_and(|ended| ended.is_some_and(|(_, status)| status.exit_status() == Some(0))),
        Err(error) => !matches!(Errno::from_io_error(&error), Some(Errno::PERM | Errno::NOSYS)),
    }
}

/// The command that lets `program`, or whatever is started under the profile, make user namespaces.
fn loading_of_profile(name: &str, program: Option<&Path>) -> String {
    let attachment = program.map(|program| format!("{program:?} ")).unwrap_or_default();
    let profile = format!("abi <abi/4.0>, profile {name} {attachment}flags=(unconfined) {{ userns, }}");
    let file = format!("/etc/apparmor.d/{name}");
    format!("echo {} | sudo tee {file} && sudo apparmor_parser -r {file}", text::word(profile))
}

fn has_attributes(path: &Path) -> bool {
    rustix::fs::getxattr(path, "user.gabion", &mut [0; 1]) != Err(Errno::OPNOTSUPP)
}

/// Without attributes the kernel still mounts an overlay, which then cannot delete or replace a directory.
pub fn check_attributes(state: &Path) -> Result<(), Error> {
    has_attributes(state)
        .then_some(())
        .ok_or_else(|| Error::new("the state directory has no extended attributes"))
}

struct Search {
    container: Option<Container>,
    found: Vec<Obstacle>,
}

impl Search {
    /// `fix` is for where there is no flag to give.
    fn add(&mut self, name: &'static str, detail: impl Into<String>, flags: Option<&'static str>, fix: &str) {
        let (flags, fix) = match (self.container, flags) {
            (Some(Container::Kubernetes), Some(_)) => {
                (None, "give the pod the settings of deploy/nodes.yaml".into())
            }
            (Some(_), Some(flags)) => (Some(flags), format!("start the container with {flags}")),
            _ => (None, fix.to_owned()),
        };
        self.found.push(Obstacle { name, detail: detail.into(), fix, flags });
    }

    fn namespaces(&mut self) {
        if setting("/proc/sys/user/max_user_namespaces") == "0" {
            let fix = "on the host, run: sudo sysctl user.max_user_namespaces=16384";
            self.add("namespaces", "user namespaces are switched off", None, fix);
        } else if setting("/proc/sys/kernel/unprivileged_userns_clone") == "0" && !is_administrator() {
            let fix = "on the host, run: sudo sysctl kernel.unprivileged_userns_clone=1";
            self.add("namespaces", "user namespaces are for root alone", None, fix);
        } else if setting("/proc/self/status").contains("Seccomp:\t2") && !filter_lets_through() {
            let (detail, flags) =
                ("a seccomp filter forbids namespaces or their use", "--security-opt seccomp=unconfined");
            self.add("seccomp", detail, Some(flags), "run Gabion outside the sandbox or service that set it");
        }
    }

    fn apparmor(&mut self) {
        let label = ["/proc/self/attr/apparmor/current", "/proc/self/attr/current"].map(setting);
        let label = label.iter().find(|label| !label.is_empty()).map_or("unconfined", String::as_str);
        let restricts = setting("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1";
        let enforced = label.strip_suffix(" (enforce)").filter(|_| self.container.is_some());
        // The second is what a process becomes once it has made a namespace.
        let lacks_profile =
            (label == "unconfined" && !is_administrator()) || label.starts_with("unprivileged_userns");
        let detail = match enforced {
            _ if restricts && lacks_profile => {
                "AppArmor keeps user namespaces for the programs that it has a profile for".to_owned()
            }
            Some(profile) => format!("the AppArmor profile {} forbids mounts", text::escape(profile)),
            None => return,
        };
        if !restricts {
            return self.add("apparmor", detail, Some("--security-opt apparmor=unconfined"), "");
        }
        let program = std::env::current_exe().unwrap_or_default();
        let fix = format!("run: {}", loading_of_profile("gabion", Some(&program)));
        self.add("apparmor", detail, Some("--security-opt apparmor=gabion-container"), &fix);
        if let Some(Obstacle { fix, flags: Some(_), .. }) = self.found.last_mut() {
            *fix += &format!(", once the host has run: {}", loading_of_profile("gabion-container", None));
        }
    }

    /// The kernel gives a new `/proc` only to whoever can see the whole of the old one.
    fn processes(&mut self, mounts: &MountTable) {
        let is_mask = |point: &Path| {
            point.starts_with("/proc")
                && !["/proc", "/proc/sys/fs/binfmt_misc", "/proc/fs/nfsd"].map(Path::new).contains(&point)
        };
        let flags = match self.container {
            Some(Container::Podman) => "--security-opt 'unmask=/proc/*'",
            _ => "--security-opt systempaths=unconfined",
        };
        if let Some(mask) = mounts.0.iter().find(|mount| is_mask(&mount.point)) {
            let detail = format!("parts of /proc are masked, such as {}", text::path(&mask.point));
            self.add(
                "proc",
                detail,
                Some(flags),
                "unmount it; in a service, turn off ProtectKernelTunables and its like",
            );
        }
    }

    fn user(&mut self) {
        if !is_administrator() && Identity::for_caller().is_ok_and(|identity| identity.remapped.is_some()) {
            let detail =
                "root lacks CAP_SYS_ADMIN, without which it cannot lend its files to a sandbox's user";
            self.add("user", detail, Some("--user 1000"), "run Gabion as an ordinary user");
        }
    }

    fn state(&mut self, state: &Path, mounts: &MountTable) {
        let Some(kind) = mounts.holding(state).map(|mount| mount.filesystem.as_str()) else { return };
        if !has_attributes(state) || UNFIT.iter().any(|unfit| kind.starts_with(unfit)) {
            let detail =
                format!("{} is on {}, which cannot hold an overlay", text::path(state), text::escape(kind));
            // A new volume gets the mode of the directory that it covers, so any user can write to this one.
            let flags = "--volume /var/tmp --env GABION_HOME=/var/tmp/gabion";
            self.add(
                "state",
                detail,
                Some(flags),
                "set GABION_HOME to a new directory on ext4, XFS or Btrfs",
            );
        }
    }
}

pub fn find(state: Option<&Path>) -> Vec<Obstacle> {
    let mounts = MountTable::read().unwrap_or(MountTable(Vec::new()));
    let mut search = Search { container: Container::with(&mounts), found: Vec::new() };
    search.namespaces();
    search.apparmor();
    search.processes(&mounts);
    search.user();
    state.into_iter().for_each(|state| search.state(state, &mounts));
    search.found
}

/// All the flags that a container needs. `None` if it needs none, or something else too.
pub fn flags_for(obstacles: &[Obstacle]) -> Option<String> {
    let flags: Option<Vec<&str>> = obstacles.iter().map(|obstacle| obstacle.flags).collect();
    flags.filter(|flags| !flags.is_empty()).map(|flags| flags.join(" "))
}

/// Gives a failure to build the walls the cause that the kernel does not tell.
pub fn explain(error: Error, state: Option<&Path>) -> Error {
    let obstacles = find(state);
    let fix = match (&obstacles[..], flags_for(&obstacles)) {
        ([], _) => return error,
        ([Obstacle { detail, fix, .. }], _) => format!("{detail}; {fix}"),
        (_, Some(flags)) => format!("start the container with {flags} (`gabion doctor` says why)"),
        _ => "`gabion doctor` has the fixes for this host".to_owned(),
    };
    let is_light_enough = obstacles.iter().any(|obstacle| obstacle.name == "seccomp");
    error.fix(if is_light_enough { format!("{fix}; or use --isolation wasm or simulated") } else { fix })
}
