//! Reads the source of an installed Python package, without running it.

use std::path::{Path, PathBuf};

use super::system::System;

/// Returns the text of `module`, which is a path such as `pip/__init__.py`, or nothing if it is not installed. It is
/// looked for beside each of `programs`, among the user's packages and the system's, and in the Pythons that uv manages.
pub(super) fn read_module(system: &dyn System, programs: &[&str], module: &str) -> String {
    let mut prefixes: Vec<PathBuf> =
        programs.iter().filter_map(|name| system.installation_of(name)).collect();
    prefixes.extend([system.home().join(".local"), "/usr/local".into(), "/usr".into()]);
    if let Some(managed) =
        system.locate(&["$UV_PYTHON_INSTALL_DIR", "$XDG_DATA_HOME/uv/python", "~/.local/share/uv/python"])
    {
        prefixes.extend(system.list(&managed));
    }
    for prefix in prefixes {
        for directory in package_directories(system, &prefix) {
            let text = system.read(&directory.join(module));
            if !text.is_empty() {
                return text;
            }
        }
    }
    String::new()
}

fn package_directories(system: &dyn System, prefix: &Path) -> Vec<PathBuf> {
    let library = prefix.join("lib");
    let mut directories = Vec::new();
    for name in system.names(&library) {
        if name.as_encoded_bytes().starts_with(b"python3") {
            directories.push(library.join(&name).join("site-packages"));
            directories.push(library.join(&name).join("dist-packages"));
        }
    }
    directories
}
