//! Shares the Python installation that a virtual environment was made from.
//!
//! A project's environment is untrusted input: its links and its `pyvenv.cfg` can name any path. So a path is shared only if it
//! proves to be a Python by what lies there, and then only the parts that Python needs.

use std::io::Read;
use std::path::{Component, Path, PathBuf};

use gabion_base::tree;
use gabion_survey::Depth;

use super::{is_too_broad, share_tool};
use crate::links::LinkResolver;
use crate::secret_paths::is_in_secret;
use crate::{Request, View, is_in_kernel_directory};

/// Where a project usually has its environment.
const ENVIRONMENT_NAMES: [&str; 3] = [".venv", "env", "venv"];
const MAX_CONFIG_SIZE: u64 = 64 << 10;

pub(super) fn add_for_project(view: &mut View, request: &Request<'_>, resolver: &LinkResolver<'_>) {
    if view.share_showing(request.workspace).is_some() {
        for name in ENVIRONMENT_NAMES {
            add_for_environment(view, resolver, &request.workspace.join(name));
        }
    }
}

/// Does nothing unless `environment` is a virtual environment, with no link in its path.
pub(super) fn add_for_environment(view: &mut View, resolver: &LinkResolver<'_>, environment: &Path) {
    let Ok(directory) = tree::open_absolute(environment) else { return };
    let Ok(config) = tree::read(directory, "pyvenv.cfg", MAX_CONFIG_SIZE) else { return };
    share_interpreter(view, resolver, &environment.join("bin/python"));
    // An environment that has a copy of the interpreter finds the standard library through this key. See PEP 405.
    for line in String::from_utf8_lossy(&config).lines() {
        if let Some((key, value)) = line.split_once('=')
            && key.trim() == "home"
        {
            share_interpreter(view, resolver, &Path::new(value.trim()).join("python3"));
            return;
        }
    }
}

fn share_interpreter(view: &mut View, resolver: &LinkResolver<'_>, named: &Path) {
    // With `..`, a path could pass through any link of the user's on its way to a real Python, and so have that link shown.
    let goes_up = |path: &Path| path.components().any(|component| component == Component::ParentDir);
    if !named.is_absolute() || goes_up(named) {
        return;
    }
    let Ok(resolved) = LinkResolver::UNRESTRICTED.resolve(named) else { return };
    let (untrusted_links, links): (Vec<_>, Vec<_>) =
        resolved.links.into_iter().partition(|(link, _)| resolver.distrusts(link));
    let interpreter = resolved.path;
    if untrusted_links.iter().any(|(_, target)| goes_up(target)) || !is_python(&interpreter) {
        return;
    }
    if links.iter().any(|(link, _)| is_in_kernel_directory(link)) {
        return;
    }
    view.symlinks.extend(links);
    if view.share_showing(&interpreter).is_some() || is_in_secret(&interpreter) {
        return;
    }
    for path in parts_of_installation(&interpreter, &view.home) {
        // The installation may have come with the project's repository, and a link in it could lead anywhere.
        if tree::open_absolute(&path).is_ok() {
            share_tool(view, resolver, &path, Depth::OutsidePackages);
        }
    }
    share_tool(view, resolver, &interpreter, Depth::TopLevel);
}

/// Whether the file is a compiled program with a name such as `python3.13t` or `pypy3`.
fn is_python(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let Some(version) = name.strip_prefix("python").or(name.strip_prefix("pypy")) else { return false };
    if !version.chars().all(|character| character.is_ascii_digit() || ".dmt".contains(character)) {
        return false;
    }
    let Some(Ok(directory)) = path.parent().map(tree::open_absolute) else { return false };
    let Ok(mut file) = tree::open_file(directory, name) else { return false };
    let mut magic = [0; 4];
    file.read_exact(&mut magic).is_ok() && magic == *b"\x7fELF"
}

/// Returns the directories that have the interpreter's standard library and headers.
fn parts_of_installation(interpreter: &Path, home: &Path) -> Vec<PathBuf> {
    let Some(prefix) = interpreter.parent().filter(|bin| bin.ends_with("bin")).and_then(Path::parent) else {
        return Vec::new();
    };
    let libraries = prefix.join("lib");
    let mut standard_libraries = Vec::new();
    for (name, _) in tree::open_root(&libraries).and_then(tree::entries).unwrap_or_default() {
        // Python finds its own library by this file.
        if name.as_encoded_bytes().starts_with(b"py") && libraries.join(&name).join("os.py").is_file() {
            standard_libraries.push(libraries.join(name));
        }
    }
    if standard_libraries.is_empty() || is_too_broad(prefix, home) {
        standard_libraries
    } else {
        vec![libraries, prefix.join("include")]
    }
}
