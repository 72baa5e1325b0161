//! Lists the files of an image that lies over the host's `/usr`, and so needs the rest of a system.

use std::collections::VecDeque;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gabion_base::ids::Ids;
use gabion_view::system_settings;

use super::files::LayerFiles;
use super::{HOME, SUDO_PATH, USER};

const MAX_SETTING_SIZE: u64 = 8 << 20;
/// How many directories of the host's `/usr/local` the layer repeats.
const MAX_LOCAL_DIRECTORIES: usize = 400;
/// How many components the path of such a directory may have, counting the root.
const MAX_LOCAL_DEPTH: usize = 6;
const OTHERS_READ: u32 = 0o004;
const OTHERS_SEARCH: u32 = 0o001;
const STANDARD_DIRECTORIES: [&str; 13] = [
    "mnt",
    "opt",
    "run",
    "srv",
    "usr/bin",
    "usr/include",
    "usr/lib",
    "usr/local/bin",
    "usr/local/lib",
    "usr/share",
    "var/cache",
    "var/lib",
    "var/log",
];
const PROFILE: &str =
    "for script in /etc/profile.d/*.sh; do\n  [ -r \"$script\" ] && . \"$script\"\ndone\nunset script\n";

/// These rules let only root switch users with `su` and `runuser`.
const PAM_RULES: &str =
    "auth required pam_rootok.so\naccount required pam_permit.so\nsession required pam_permit.so\n";

pub(super) fn add_system_files(files: &mut LayerFiles) {
    let (settings, links) = system_settings();
    for (from, to) in &settings {
        copy_public_files(files, from, to);
    }
    for (link, target) in links {
        files.add_link(link, target);
    }
    add_local_directories(files);
    for path in STANDARD_DIRECTORIES {
        files.add_directory(path, 0o755);
    }
    files.add_directory("root", 0o700);
    files.add_directory("tmp", 0o1777);
    files.add_directory("var/tmp", 0o1777);
    files.add_link("usr/bin/sudo", SUDO_PATH);
    if !Path::new("/usr/bin/python").exists() && Path::new("/usr/bin/python3").exists() {
        files.add_link("opt/gabion/bin/python", "/usr/bin/python3");
    }
    add_login_files(files);
}

/// Copies the host's file or tree `from`, but only the parts that every user of the host may read.
fn copy_public_files(files: &mut LayerFiles, from: &Path, to: &Path) {
    let Ok(metadata) = from.symlink_metadata() else { return };
    if metadata.mode() & OTHERS_READ == 0 {
        return;
    }
    if metadata.is_dir() && metadata.mode() & OTHERS_SEARCH != 0 {
        files.add_directory(to, 0o755);
        let Ok(entries) = std::fs::read_dir(from) else { return };
        for entry in entries.flatten() {
            copy_public_files(files, &entry.path(), &to.join(entry.file_name()));
        }
    } else if let Ok(target) = std::fs::read_link(from) {
        files.add_link(to, target);
    } else if metadata.is_file()
        && metadata.len() <= MAX_SETTING_SIZE
        && let Ok(content) = std::fs::read(from)
    {
        files.add_file(to, metadata.mode() & 0o755, content);
    }
}

/// Repeats the directories of the host's `/usr/local`, breadth first, because a sandbox cannot add anything to a
/// directory that only the host has.
fn add_local_directories(files: &mut LayerFiles) {
    let mut queue = VecDeque::from([PathBuf::from("/usr/local")]);
    let mut count = 0;
    while count < MAX_LOCAL_DIRECTORIES
        && let Some(path) = queue.pop_front()
    {
        if !is_public_directory(&path) {
            continue;
        }
        for child in sorted_children(&path) {
            if child.iter().count() <= MAX_LOCAL_DEPTH && !child.ends_with("local/etc") {
                queue.push_back(child);
            }
        }
        files.add_directory(path, 0o755);
        count += 1;
    }
}

fn is_public_directory(path: &Path) -> bool {
    let Ok(metadata) = path.symlink_metadata() else { return false };
    let public = OTHERS_READ | OTHERS_SEARCH;
    metadata.is_dir() && metadata.mode() & public == public
}

fn sorted_children(directory: &Path) -> Vec<PathBuf> {
    let Ok(entries) = std::fs::read_dir(directory) else { return Vec::new() };
    let mut children: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
    children.sort_unstable();
    children
}

/// Adds the accounts, the user's home, and the settings that a login reads.
fn add_login_files(files: &mut LayerFiles) {
    let users = format!(
        "root:x:0:0:root:/root:/bin/bash\n{USER}:x:1000:1000::{HOME}:/bin/bash\nnobody:x:65534:65534::/nonexistent:/bin/false\n"
    );
    files.add_file("etc/passwd", 0o644, users);
    files.add_file("etc/group", 0o644, format!("root:x:0:\n{USER}:x:1000:\nnogroup:x:65534:\n"));
    files.add_file("etc/nsswitch.conf", 0o644, "passwd: files\ngroup: files\nhosts: files dns\n");
    files.add_file("etc/profile", 0o644, PROFILE);
    files.add_file("etc/pam.d/other", 0o644, PAM_RULES);
    files.add_home(Ids::ORDINARY);
}
