//! The system's programs, and an `/etc` that has what they need and nothing about the host.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gabion_base::tree;
use gabion_jail::Kernel;
use gabion_jail::network::{OWN_ADDRESS, RESOLVER};
use gabion_policy::paths::is_within;
use rustix::fs::FileType;

use super::links::{self, Links};
use super::{Request, Role, Share, View};

const PROGRAM_DIRECTORIES: [&str; 8] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store"];

/// Entries of `/etc`. A star stands for a version.
#[rustfmt::skip]
const ETC: &[&str] = &[
    "R", "alternatives", "bash.bashrc", "ca-certificates", "crypto-policies", "debian_version", "fonts", "inputrc",
    "java*", "ld.so.cache", "ld-musl-*", "localtime", "lsb-release", "magic", "manpath.config", "maven", "mime.types",
    "os-release", "php", "protocols", "python3*", "redhat-release", "services", "timezone", "vim",
];
/// Beside these are the machine's private keys.
const CERTIFICATES: [(&str, &[&str]); 2] = [
    ("ssl", &["ca-bundle.pem", "cert.pem", "certs", "openssl.cnf"]),
    ("pki", &["ca-trust", "java", "tls/cert.pem", "tls/certs", "tls/openssl.cnf"]),
];
/// How many cores there are, and how they are laid out.
const PROCESSORS: &str = "/sys/devices/system/cpu";

pub(super) fn add(view: &mut View, request: &Request<'_>) {
    if request.is_light() {
        return view.user = if request.additions.is_served { "user".to_owned() } else { user_name() };
    }
    add_if_present(view, PROCESSORS.into());
    match request.image {
        Some(base) if base.has_host_tools => add_programs(view),
        Some(_) => {}
        None => {
            add_programs(view);
            add_settings(view);
            add_generated(view, request);
        }
    }
}

/// The parts of `/etc` that the host's programs need, each with its place, and the links that they need.
pub fn settings() -> (Vec<(PathBuf, PathBuf)>, BTreeMap<PathBuf, PathBuf>) {
    let mut view = View::default();
    add_programs(&mut view);
    add_settings(&mut view);
    let shares = view.shares.into_iter().filter(|share| share.role == Role::Configuration);
    (shares.map(|share| (share.source, share.target)).collect(), view.symlinks)
}

fn add_programs(view: &mut View) {
    for path in PROGRAM_DIRECTORIES.map(Path::new) {
        match std::fs::read_link(path) {
            Ok(target) => drop(view.symlinks.insert(path.to_owned(), target)),
            Err(_) if path.is_dir() => view.shares.push(Share::in_place(path.to_owned(), true, Role::System)),
            Err(_) => {}
        }
    }
}

fn add_settings(view: &mut View) {
    let etc = Path::new("/etc");
    for (name, file_type) in tree::open_root(etc).and_then(tree::entries).unwrap_or_default() {
        let Some(name) = name.to_str() else { continue };
        if ETC
            .iter()
            .any(|known| known.strip_suffix('*').map_or(name == *known, |start| name.starts_with(start)))
        {
            add_configuration(view, etc.join(name), file_type);
        }
        let inner =
            CERTIFICATES.iter().filter(|(directory, _)| *directory == name).flat_map(|(_, inner)| *inner);
        inner.for_each(|inner| add_if_present(view, etc.join(name).join(inner)));
    }
}

fn add_if_present(view: &mut View, path: PathBuf) {
    if let Ok(stat) = rustix::fs::lstat(&path) {
        add_configuration(view, path, tree::kind(&stat));
    }
}

fn add_configuration(view: &mut View, path: PathBuf, file_type: FileType) {
    match file_type {
        FileType::Directory | FileType::RegularFile => {
            view.shares.push(Share::in_place(path, file_type == FileType::Directory, Role::Configuration));
        }
        FileType::Symlink => match (Links { workspace: None }).resolve(&path) {
            Ok(links::Resolved { path: source, .. }) if is_within(&source, Path::new("/usr")) => {
                view.symlinks.insert(path, source);
            }
            Ok(links::Resolved { path: source, .. }) => {
                let is_directory = source.is_dir();
                view.shares
                    .push(Share { source, ..Share::in_place(path, is_directory, Role::Configuration) });
            }
            Err(_) => {}
        },
        _ => {}
    }
}

/// The caller's name, unless that is root's or could break a line of `/etc/passwd`.
fn user_name() -> String {
    let is_plain =
        |name: &String| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.@".contains(&byte));
    let listed = || {
        let (users, uid) =
            (std::fs::read_to_string("/etc/passwd").ok()?, rustix::process::geteuid().as_raw().to_string());
        users.lines().find(|line| line.split(':').nth(2) == Some(&uid))?.split(':').next().map(str::to_owned)
    };
    let name = std::env::var("USER")
        .ok()
        .or_else(listed)
        .filter(|name| !name.is_empty() && name != "root")
        .filter(is_plain);
    name.unwrap_or_else(|| "user".to_owned())
}

/// By their names in `/etc`.
pub(super) fn network_files(request: &Request<'_>) -> [(&'static str, String); 3] {
    // Docker leaves out the first for its containers, which could not reach it.
    let (name, second) = (request.name, (request.identity.kernel == Kernel::Vm).then_some(OWN_ADDRESS));
    let resolvers = [*RESOLVER.ip()].into_iter().chain(second);
    [
        ("hostname", format!("{name}\n")),
        ("hosts", format!("127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.0.1 {name}\n")),
        ("resolv.conf", resolvers.map(|address| format!("nameserver {address}\n")).collect()),
    ]
}

fn add_generated(view: &mut View, request: &Request<'_>) {
    view.user = user_name();
    let (user, ids) = (&view.user, request.identity.inside);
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
    view.files.extend(
        files
            .into_iter()
            .chain(network_files(request))
            .map(|(file, content)| (Path::new("/etc").join(file), content.into_bytes())),
    );
    let symlinks = [("/etc/mtab", "/proc/self/mounts"), ("/var/tmp", "/tmp")];
    view.symlinks.extend(symlinks.map(|(link, target)| (link.into(), target.into())));
}
