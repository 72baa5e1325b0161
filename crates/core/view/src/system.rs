//! Shares the system's programs, and builds an `/etc` that has what they need and says nothing about the host.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gabion_base::tree;
use gabion_jail::Kernel;
use gabion_jail::network::{OWN_ADDRESS, RESOLVER};
use gabion_policy::paths::is_within;
use rustix::fs::FileType;

use crate::links::LinkResolver;
use crate::{Request, Role, Share, View};

const FALLBACK_USER: &str = "user";
const PROGRAM_DIRECTORIES: [&str; 8] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store"];

/// The entries of `/etc` that are shared. A star stands for a version.
#[rustfmt::skip]
const ETC_ENTRIES: &[&str] = &[
    "R", "alternatives", "bash.bashrc", "ca-certificates", "crypto-policies", "debian_version", "fonts", "inputrc",
    "java*", "ld.so.cache", "ld-musl-*", "localtime", "lsb-release", "magic", "manpath.config", "maven", "mime.types",
    "os-release", "php", "protocols", "python3*", "redhat-release", "services", "timezone", "vim",
];
/// Directories of `/etc` of which only these entries are shared, because the machine's private keys lie beside them.
const CERTIFICATE_ENTRIES: [(&str, &[&str]); 2] = [
    ("ssl", &["ca-bundle.pem", "cert.pem", "certs", "openssl.cnf"]),
    ("pki", &["ca-trust", "java", "tls/cert.pem", "tls/certs", "tls/openssl.cnf"]),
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
            share_etc(view);
            generate_files(view, request);
        }
    }
}

/// Returns the parts of `/etc` that the host's programs need, as sources and targets, and the links that they need.
pub fn system_settings() -> (Vec<(PathBuf, PathBuf)>, BTreeMap<PathBuf, PathBuf>) {
    let mut view = View::default();
    share_programs(&mut view);
    share_etc(&mut view);
    let shares = view.shares.into_iter().filter(|share| share.role == Role::Configuration);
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

fn share_etc(view: &mut View) {
    let etc = Path::new("/etc");
    for (name, file_type) in tree::open_root(etc).and_then(tree::entries).unwrap_or_default() {
        let Some(name) = name.to_str() else { continue };
        if is_shared_etc_entry(name) {
            share_configuration(view, etc.join(name), file_type);
        }
        if let Some((_, entries)) = CERTIFICATE_ENTRIES.iter().find(|(directory, _)| *directory == name) {
            for entry in *entries {
                share_if_present(view, etc.join(name).join(entry));
            }
        }
    }
}

fn is_shared_etc_entry(name: &str) -> bool {
    ETC_ENTRIES.iter().any(|entry| match entry.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix),
        None => name == *entry,
    })
}

fn share_if_present(view: &mut View, path: PathBuf) {
    if let Ok(stat) = rustix::fs::lstat(&path) {
        share_configuration(view, path, tree::kind(&stat));
    }
}

/// Shares a file or directory. A link into `/usr` stays a link, and any other is replaced by what it leads to.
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
            if is_within(&resolved.path, Path::new("/usr")) {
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
    view.symlinks.insert("/etc/mtab".into(), "/proc/self/mounts".into());
    view.symlinks.insert("/var/tmp".into(), "/tmp".into());
}
