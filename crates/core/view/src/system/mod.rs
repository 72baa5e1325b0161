//! Shares the system's programs, and builds an `/etc` that has what they need and says nothing about the host.
//!
//! `packages` asks the package manager what it installed, `selection` chooses what of that is shown, and `package_files` keeps a
//! copy of it and puts that into the view.

pub(crate) mod package_files;
mod packages;
mod selection;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gabion_base::{digest, tree};
use gabion_jail::Kernel;
use gabion_jail::network::{OWN_ADDRESS, RESOLVER};
use gabion_policy::paths::is_within;
use rustix::fs::FileType;

use crate::host_list::{HOST_LIST, matches_any};
use crate::links::LinkResolver;
use crate::{Request, Role, Share, View};

const FALLBACK_USER: &str = "user";
const PROGRAM_DIRECTORIES: [&str; 8] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store"];

/// The links that every sandbox with the host's system has. Nothing of the host's `/run` is shown, since it has the services'
/// sockets.
const USUAL_LINKS: [(&str, &str); 7] = [
    ("/etc/mtab", "/proc/self/mounts"),
    ("/run/lock", "/tmp"),
    ("/run/shm", "/dev/shm"),
    ("/var/lib/dbus/machine-id", "/etc/machine-id"),
    ("/var/lock", "/tmp"),
    ("/var/run", "/run"),
    ("/var/tmp", "/tmp"),
];
/// This directory tells programs how many cores there are, and how they are laid out.
const CPU_DIRECTORY: &str = "/sys/devices/system/cpu";

/// Adds as much of the host's system as the sandbox's tier and image need.
pub(crate) fn add(view: &mut View, request: &Request<'_>) {
    if !request.runs_linux_programs() {
        view.user = if request.additions.is_served { FALLBACK_USER.to_owned() } else { user_name() };
        return;
    }
    share_if_present(view, CPU_DIRECTORY.into());
    match request.image {
        Some(base) if base.has_host_tools => share_programs(view),
        Some(_) => {}
        None => {
            share_programs(view);
            share_listed(view, &HOST_LIST.system_paths);
            generate_files(view, request);
        }
    }
}

/// Returns the parts of `/etc` that the host's programs need, as sources and targets, and the links that they need.
pub fn system_settings() -> (Vec<(PathBuf, PathBuf)>, BTreeMap<PathBuf, PathBuf>) {
    let mut view = View::default();
    share_programs(&mut view);
    share_listed(&mut view, &HOST_LIST.system_paths);
    share_listed(&mut view, &HOST_LIST.copied_paths);
    let shares = view.shares.into_iter().filter(|share| is_within(&share.target, Path::new("/etc")));
    (shares.map(|share| (share.source, share.target)).collect(), view.symlinks)
}

fn share_programs(view: &mut View) {
    for path in PROGRAM_DIRECTORIES.map(Path::new) {
        if let Ok(target) = std::fs::read_link(path) {
            view.symlinks.insert(path.to_owned(), target);
        } else if path.is_dir() {
            view.shares.push(Share::at_same_path(path.to_owned(), true, Role::System));
        }
    }
}

/// Shares those of the `listed` paths that the host has. Only the entries of `/etc` itself can be given by a pattern.
fn share_listed(view: &mut View, listed: &[&str]) {
    let etc = Path::new("/etc");
    let mut names_in_etc = Vec::new();
    for path in listed {
        match path.strip_prefix("/etc/") {
            Some(name) if !name.contains('/') => names_in_etc.push(name),
            _ => share_if_present(view, path.into()),
        }
    }
    for (name, file_type) in tree::open_root(etc).and_then(tree::entries).unwrap_or_default() {
        if matches_any(&names_in_etc, &name) {
            share_configuration(view, etc.join(name), file_type);
        }
    }
}

/// Whether every sandbox that has the host's programs sees this path, which must have no link in it.
fn is_in_program_directory(path: &Path) -> bool {
    PROGRAM_DIRECTORIES.iter().any(|directory| is_within(path, Path::new(directory)))
}

fn share_if_present(view: &mut View, path: PathBuf) {
    if let Ok(stat) = rustix::fs::lstat(&path) {
        share_configuration(view, path, tree::kind(&stat));
    }
}

/// Shares a file or directory. A link into the system's programs stays a link, and any other is replaced by what it leads to.
fn share_configuration(view: &mut View, path: PathBuf, file_type: FileType) {
    match file_type {
        FileType::Directory | FileType::RegularFile => {
            view.shares.push(Share::at_same_path(
                path,
                file_type == FileType::Directory,
                Role::Configuration,
            ));
        }
        FileType::Symlink => {
            let Ok(resolved) = LinkResolver::UNRESTRICTED.resolve(&path) else { return };
            if is_in_program_directory(&resolved.path) {
                view.symlinks.insert(path, resolved.path);
            } else {
                let share = Share::at_same_path(path, resolved.path.is_dir(), Role::Configuration);
                view.shares.push(Share { source: resolved.path, ..share });
            }
        }
        _ => {}
    }
}

/// Returns the caller's name, unless that is root's or could break a line of `/etc/passwd`.
fn user_name() -> String {
    let is_plain =
        |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.@".contains(&byte));
    match std::env::var("USER").ok().or_else(name_from_passwd) {
        Some(name) if !name.is_empty() && name != "root" && is_plain(&name) => name,
        _ => FALLBACK_USER.to_owned(),
    }
}

fn name_from_passwd() -> Option<String> {
    let passwd = std::fs::read_to_string("/etc/passwd").ok()?;
    let uid = rustix::process::geteuid().as_raw().to_string();
    let line = passwd.lines().find(|line| line.split(':').nth(2) == Some(&uid))?;
    line.split(':').next().map(str::to_owned)
}

/// Returns the files that set up name resolution, each with its name in `/etc`.
pub(crate) fn network_files(request: &Request<'_>) -> [(&'static str, String); 3] {
    let name = request.name;
    let mut resolv_conf = format!("nameserver {}\n", RESOLVER.ip());
    if request.identity.kernel == Kernel::Vm {
        // Docker can run in a microVM. It leaves out the first address for its containers, which could not reach it.
        resolv_conf.push_str(&format!("nameserver {OWN_ADDRESS}\n"));
    }
    [
        ("hostname", format!("{name}\n")),
        ("hosts", format!("127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.0.1 {name}\n")),
        ("resolv.conf", resolv_conf),
    ]
}

/// Generates the accounts, the network's files and the usual links, for a sandbox that has no image.
fn generate_files(view: &mut View, request: &Request<'_>) {
    view.user = user_name();
    let user = &view.user;
    let ids = request.identity.inside;
    let home = request.home.to_string_lossy().replace([':', '\n'], "_");
    let files = [
        ("group", format!("root:x:0:\n{user}:x:{}:\nnogroup:x:65534:\n", ids.gid)),
        // The host's id would tell one user's machine from another's. See machine-id(5) for the format.
        ("machine-id", format!("{}\n", &digest(request.name.as_bytes())[..32])),
        ("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n".to_owned()),
        (
            "passwd",
            format!(
                "root:x:0:0:root:/root:/bin/sh\n{user}:x:{}:{}:{user}:{home}:/bin/sh\n\
                 nobody:x:65534:65534:nobody:/nonexistent:/bin/false\n",
                ids.uid, ids.gid
            ),
        ),
    ];
    for (name, content) in files.into_iter().chain(network_files(request)) {
        view.files.insert(Path::new("/etc").join(name), content.into_bytes());
    }
    for (link, target) in USUAL_LINKS {
        view.symlinks.insert(link.into(), target.into());
    }
}
