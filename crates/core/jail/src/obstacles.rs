//! Finds what on this host keeps the walls from being built. Each obstacle is looked for separately, so that
//! one answer has every fix.

use std::path::Path;

use gabion_base::ids::Ids;
use gabion_base::{Error, text};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags};
use rustix::process::{self, WaitOptions};
use rustix::thread::{self, CapabilitySet, UnshareFlags};

use crate::mount_table::MountTable;
use crate::{id_maps, sys};

/// The kernel refuses these filesystems as an overlay's upper layer, or they lose the overlay's marks.
const UNFIT_FILESYSTEMS: [&str; 11] =
    ["9p", "ceph", "cifs", "ecryptfs", "exfat", "fuse", "nfs", "overlay", "smb3", "vfat", "virtiofs"];

/// The kind of container that Gabion is running in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Container {
    Docker,
    Podman,
    Kubernetes,
}

impl Container {
    /// Returns the kind of container that this process is in, if any.
    pub fn detect() -> Option<Self> {
        Self::detect_with(&MountTable::read().ok()?)
    }

    fn detect_with(mounts: &MountTable) -> Option<Self> {
        // A machine that was made from an image can have the marker files too, but only a runtime mounts this
        // file.
        if !mounts.0.iter().any(|mount| mount.point == Path::new("/etc/hostname")) {
            return None;
        }
        if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
            Some(Self::Kubernetes)
        } else if Path::new("/.dockerenv").exists() {
            Some(Self::Docker)
        } else if Path::new("/run/.containerenv").exists() {
            Some(Self::Podman)
        } else {
            None
        }
    }
}

/// One reason why the walls cannot be built on this host.
pub struct Obstacle {
    /// The short name of the check that found it.
    pub name: &'static str,
    /// What is wrong.
    pub detail: String,
    /// What the user can do about it.
    pub fix: String,
    /// The flags of `docker run` or `podman run` that remove it, in such a container.
    pub flags: Option<&'static str>,
}

/// Reads a file of `/proc`. One that cannot be read counts as empty.
fn read_setting(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim_end_matches(['\n', '\0']).to_owned()
}

fn has_sys_admin() -> bool {
    thread::capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::SYS_ADMIN))
}

/// Returns whether the seccomp filter on this process lets a child make namespaces and use them.
fn filter_allows_namespaces() -> bool {
    match sys::fork(UnshareFlags::NEWUSER) {
        Ok(None) => sys::exit(if probe_namespace_calls().is_ok() { 0 } else { 1 }),
        Ok(child) => match process::waitpid(child, WaitOptions::empty()) {
            Ok(Some((_, status))) => status.exit_status() == Some(0),
            _ => false,
        },
        Err(error) => !matches!(Errno::from_io_error(&error), Some(Errno::PERM | Errno::NOSYS)),
    }
}

/// Makes the calls that a launch needs. This runs in a child, which has a user namespace of its own.
fn probe_namespace_calls() -> std::io::Result<()> {
    // A call that fails on its empty path has got past the filter.
    let require_lookup = |result| if result == Err(Errno::NOENT) { Ok(()) } else { Err(Errno::PERM) };
    sys::unshare(UnshareFlags::NEWNS | UnshareFlags::NEWUTS)?;
    rustix::system::sethostname(b"probe")?;
    require_lookup(mount::mount("", "", "tmpfs", MountFlags::empty(), c""))?;
    require_lookup(process::pivot_root("", ""))?;
    Ok(())
}

/// Returns the command that lets `program`, or whatever is started under the AppArmor profile `name`, make
/// user namespaces.
fn command_to_load_profile(name: &str, program: Option<&Path>) -> String {
    let attachment = program.map(|program| format!("{program:?} ")).unwrap_or_default();
    let profile = format!("abi <abi/4.0>, profile {name} {attachment}flags=(unconfined) {{ userns, }}");
    let file = format!("/etc/apparmor.d/{name}");
    format!("echo {} | sudo tee {file} && sudo apparmor_parser -r {file}", text::word(profile))
}

fn supports_attributes(path: &Path) -> bool {
    rustix::fs::getxattr(path, "user.gabion", &mut [0; 1]) != Err(Errno::OPNOTSUPP)
}

/// Fails if the state directory has no extended attributes. Without them the kernel still mounts an overlay,
/// which then cannot delete or replace a directory.
pub fn check_attributes(state: &Path) -> Result<(), Error> {
    if !supports_attributes(state) {
        return Err(Error::new("the state directory has no extended attributes"));
    }
    Ok(())
}

/// Collects the obstacles that its checks find.
struct ObstacleSearch {
    container: Option<Container>,
    found: Vec<Obstacle>,
}

impl ObstacleSearch {
    /// Records an obstacle. In a container its fix is `flags`, and `fix` is for where there are no flags to
    /// give.
    fn add(&mut self, name: &'static str, detail: impl Into<String>, flags: Option<&'static str>, fix: &str) {
        let mut obstacle = Obstacle { name, detail: detail.into(), fix: fix.to_owned(), flags: None };
        match (self.container, flags) {
            (Some(Container::Kubernetes), Some(_)) => {
                obstacle.fix = "give the pod the settings of deploy/nodes.yaml".into();
            }
            (Some(_), Some(flags)) => {
                obstacle.fix = format!("start the container with {flags}");
                obstacle.flags = Some(flags);
            }
            _ => {}
        }
        self.found.push(obstacle);
    }

    fn check_namespaces(&mut self) {
        if read_setting("/proc/sys/user/max_user_namespaces") == "0" {
            let fix = "on the host, run: sudo sysctl user.max_user_namespaces=16384";
            self.add("namespaces", "user namespaces are switched off", None, fix);
        } else if read_setting("/proc/sys/kernel/unprivileged_userns_clone") == "0" && !has_sys_admin() {
            let fix = "on the host, run: sudo sysctl kernel.unprivileged_userns_clone=1";
            self.add("namespaces", "user namespaces are for root alone", None, fix);
        } else if read_setting("/proc/self/status").contains("Seccomp:\t2") && !filter_allows_namespaces() {
            let detail = "a seccomp filter forbids namespaces or their use";
            let flags = "--security-opt seccomp=unconfined";
            self.add("seccomp", detail, Some(flags), "run Gabion outside the sandbox or service that set it");
        }
    }

    fn check_apparmor(&mut self) {
        let labels = ["/proc/self/attr/apparmor/current", "/proc/self/attr/current"].map(read_setting);
        let label = labels.iter().find(|label| !label.is_empty()).map_or("unconfined", String::as_str);
        let restricts_namespaces =
            read_setting("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1";
        // The second label is the one that a process gets once it has made a namespace.
        let lacks_profile =
            (label == "unconfined" && !has_sys_admin()) || label.starts_with("unprivileged_userns");
        let detail = if restricts_namespaces && lacks_profile {
            "AppArmor keeps user namespaces for the programs that it has a profile for".to_owned()
        } else if self.container.is_some()
            && let Some(profile) = label.strip_suffix(" (enforce)")
        {
            format!("the AppArmor profile {} forbids mounts", text::escape(profile))
        } else {
            return;
        };
        if !restricts_namespaces {
            self.add("apparmor", detail, Some("--security-opt apparmor=unconfined"), "");
            return;
        }
        let program = std::env::current_exe().unwrap_or_default();
        let fix = format!("run: {}", command_to_load_profile("gabion", Some(&program)));
        self.add("apparmor", detail, Some("--security-opt apparmor=gabion-container"), &fix);
        // The flag names a profile, which the container's host has to load first.
        if let Some(Obstacle { fix, flags: Some(_), .. }) = self.found.last_mut() {
            *fix +=
                &format!(", once the host has run: {}", command_to_load_profile("gabion-container", None));
        }
    }

    /// The kernel gives a new `/proc` only to whoever can see the whole of the old one.
    fn check_proc(&mut self, mounts: &MountTable) {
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

    fn check_user(&mut self) {
        if !has_sys_admin() && Ids::of_caller().uid == 0 && id_maps::can_remap() == Ok(true) {
            let detail =
                "root lacks CAP_SYS_ADMIN, without which it cannot lend its files to a sandbox's user";
            self.add("user", detail, Some("--user 1000"), "run Gabion as an ordinary user");
        }
    }

    fn check_state_directory(&mut self, state: &Path, mounts: &MountTable) {
        let Some(kind) = mounts.holding(state).map(|mount| mount.filesystem.as_str()) else { return };
        if !supports_attributes(state) || UNFIT_FILESYSTEMS.iter().any(|unfit| kind.starts_with(unfit)) {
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

/// Returns every obstacle on this host. The state directory is checked too, if one is given.
pub fn find(state: Option<&Path>) -> Vec<Obstacle> {
    let mounts = MountTable::read().unwrap_or(MountTable(Vec::new()));
    let mut search = ObstacleSearch { container: Container::detect_with(&mounts), found: Vec::new() };
    search.check_namespaces();
    search.check_apparmor();
    search.check_proc(&mounts);
    search.check_user();
    if let Some(state) = state {
        search.check_state_directory(state, &mounts);
    }
    search.found
}

/// Returns all the flags that a container needs. Returns `None` if it needs none, or if flags are not enough.
pub fn flags_for(obstacles: &[Obstacle]) -> Option<String> {
    let flags: Vec<&str> = obstacles.iter().map(|obstacle| obstacle.flags).collect::<Option<_>>()?;
    if flags.is_empty() { None } else { Some(flags.join(" ")) }
}

/// Adds to a failure to build the walls its cause on this host, which the kernel does not tell.
pub fn explain(error: Error, state: Option<&Path>) -> Error {
    let obstacles = find(state);
    let fix = match (&obstacles[..], flags_for(&obstacles)) {
        ([], _) => return error,
        ([Obstacle { detail, fix, .. }], _) => format!("{detail}; {fix}"),
        (_, Some(flags)) => format!("start the container with {flags} (`gabion doctor` says why)"),
        _ => "`gabion doctor` has the fixes for this host".to_owned(),
    };
    // The light tiers need no namespaces, so they work under such a filter.
    let is_filtered = obstacles.iter().any(|obstacle| obstacle.name == "seccomp");
    error.fix(if is_filtered { format!("{fix}; or use --isolation wasm or simulated") } else { fix })
}

/// Returns the error for a user namespace that could not be made, with its likely cause on this host.
pub(crate) fn user_namespace_error(cause: std::io::Error) -> Error {
    let error = Error::cannot("make a user namespace", &cause)
        .fix("check that this is not a chroot, and the limits in /proc/sys/user");
    explain(error, None)
}
