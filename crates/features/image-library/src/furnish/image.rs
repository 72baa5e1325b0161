//! Lists the files that an existing image lacks: the account, its home, the right to use `sudo`, and a login's `PATH`.

use std::path::Path;

use gabion_base::accounts::{Account, MAX_ACCOUNT_FILE_SIZE};
use gabion_base::ids::Ids;
use gabion_store::RootFilesystem;

use super::files::LayerFiles;
use super::{HOME, SUDO_PATH, USER};

pub(super) fn add_missing_files(files: &mut LayerFiles, root: &RootFilesystem) {
    let owner = find_or_add_account(files, root);
    if !root.has(Path::new(HOME)) {
        files.add_home(owner);
    }
    if root.has(Path::new("/usr/bin/sudo")) {
        files.add_file("etc/sudoers.d/gabion", 0o440, format!("{USER} ALL=(ALL:ALL) NOPASSWD: ALL\n"));
    } else {
        files.add_link("usr/bin/sudo", SUDO_PATH);
    }
    // Commands run in a login shell, and the profile of most systems would throw the image's PATH away.
    let profile = read_from_etc(root, "profile");
    if !profile.is_empty() && !root.has(Path::new("/etc/profile.d/00-gabion.sh")) {
        files.add_file("etc/profile", 0o644, prepend("gabion_path=$PATH\n", &profile));
        files.add_file(
            "etc/profile.d/00-gabion.sh",
            0o644,
            "PATH=${gabion_path:-$PATH}\nunset gabion_path\n",
        );
    }
}

/// Returns the ids of [`USER`], and adds the account if the image has none of that name.
fn find_or_add_account(files: &mut LayerFiles, root: &RootFilesystem) -> Ids {
    let users = read_from_etc(root, "passwd");
    let groups = read_from_etc(root, "group");
    if let Ok(account) = Account::find(USER, &users, &groups) {
        return account.ids;
    }
    let shadow = read_from_etc(root, "shadow");
    let shell = if root.has(Path::new("/bin/bash")) { "/bin/bash" } else { "/bin/sh" };
    // The new lines come first, so that id 1000 has this name even if the image has another user with that id.
    files.add_file("etc/passwd", 0o644, prepend(&format!("{USER}:x:1000:1000::{HOME}:{shell}\n"), &users));
    files.add_file("etc/group", 0o644, prepend(&format!("{USER}:x:1000:\n"), &groups));
    files.add_file("etc/shadow", 0o600, prepend(&format!("{USER}:*:19000:0:99999:7:::\n"), &shadow));
    Ids::ORDINARY
}

fn read_from_etc(root: &RootFilesystem, name: &str) -> Vec<u8> {
    root.read(Path::new("etc").join(name), MAX_ACCOUNT_FILE_SIZE)
}

fn prepend(line: &str, content: &[u8]) -> Vec<u8> {
    [line.as_bytes(), content].concat()
}
