//! Finds what the project's manifests need from outside it: dependencies by path, and a workspace above.
//!
//! Only the manifests of a tool that has run are read, as the host has them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gabion_policy::paths::{self, is_within, normalize};
use gabion_sandbox::messages::Clues;
use gabion_view::Visibility;

use super::host::{Found, Host};
use super::manifests::{self, Ecosystem, Manifest};
use super::output::Output;
use super::{Hint, nameable};

const MAX_MANIFEST_SIZE: u64 = 1 << 20;
/// How many packages are followed from dependency to dependency.
const MAX_PACKAGES: usize = 200;
/// The extensions of the files that can be a dependency.
const ARCHIVES: [&str; 5] = ["gz", "tar", "tgz", "whl", "zip"];
/// In an image, `../lib` leads from the project to `/lib`. A mount at any of these would replace a part of the system.
const SYSTEM_DIRECTORIES: [&str; 9] =
    ["/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/sbin", "/sys", "/usr"];

pub fn hints(clues: &Clues, host: &Host<'_>, output: &Output) -> Vec<Hint> {
    let project = &clues.outline.project;
    let mut hints = Vec::new();
    let Some(directory) = clues.outline.path_on_host(&clues.directory) else { return hints };
    if !is_within(&directory, project) || clues.outline.visibility(project) != Visibility::Shown {
        return hints;
    }
    for ecosystem in Ecosystem::ALL {
        if !clues.programs.iter().any(|program| ecosystem.is_used_by(program)) {
            continue;
        }
        let packages = Packages { host, ecosystem };
        let mut in_project = directory.ancestors().take_while(|ancestor| is_within(ancestor, project));
        let Some((package, manifest)) = in_project.find_map(|path| Some((path, packages.manifest(path)?)))
        else {
            continue;
        };
        let Some(root) = packages.needed_workspace(package, &manifest, output) else {
            hints.extend(packages.outside_dependencies(package));
            continue;
        };
        // Only one directory can be the project.
        let directory = paths::below(&directory, &root).unwrap_or(Path::new("")).to_owned();
        return vec![Hint::Workspace { tool: ecosystem.name(), root, directory }];
    }
    hints
}

/// The packages of one ecosystem on the host.
struct Packages<'a> {
    host: &'a Host<'a>,
    ecosystem: Ecosystem,
}

impl Packages<'_> {
    fn read(&self, path: &Path) -> Option<String> {
        let found = self.host.find(path)?;
        if !found.metadata.is_file() || found.metadata.len() > MAX_MANIFEST_SIZE {
            return None;
        }
        std::fs::read_to_string(found.real).ok()
    }

    fn manifest(&self, package: &Path) -> Option<Manifest> {
        Some(self.ecosystem.parse_manifest(&self.read(&package.join(self.ecosystem.manifest_name()))?))
    }

    /// Returns the nearest root of a workspace at or above `package`, with the patterns for its members.
    fn workspace_of<'p>(&self, package: &'p Path) -> Option<(&'p Path, Vec<String>)> {
        for directory in package.ancestors() {
            for name in self.ecosystem.workspace_files() {
                if let Some(text) = self.read(&directory.join(name))
                    && let Some(members) = self.ecosystem.parse_members(name, &text)
                {
                    return Some((directory, members));
                }
            }
        }
        None
    }

    /// Returns the root of a workspace above the project, if the package lacks something from it.
    fn needed_workspace(&self, package: &Path, manifest: &Manifest, output: &Output) -> Option<PathBuf> {
        let lacks_package = output.has_any(self.ecosystem.missing_package_phrases());
        if !manifest.needs_workspace && !lacks_package {
            return None;
        }
        let (root, members) = self.workspace_of(package)?;
        let relative = paths::below(package, root)?;
        let is_member =
            manifest.needs_workspace || members.iter().any(|pattern| manifests::is_member(pattern, relative));
        let found = self.host.find(root)?;
        let may_advise = self.host.outline.visibility(root) == Visibility::Unshared
            && !self.host.is_too_broad(&found)
            && !self.host.may_hold_secret(&found)
            && nameable(package).is_some();
        if is_member && may_advise { Some(root.to_owned()) } else { None }
    }

    /// Returns a hint for each package outside the sandbox that `first` depends on, directly or through others.
    fn outside_dependencies(&self, first: &Path) -> Vec<Hint> {
        let mut hints: Vec<Hint> = Vec::new();
        let mut seen = BTreeSet::from([first.to_owned()]);
        let mut unread = vec![first.to_owned()];
        while let Some(package) = unread.pop() {
            for written in self.manifest(&package).unwrap_or_default().paths {
                let path = normalize(&package.join(&written));
                if seen.len() == MAX_PACKAGES || seen.contains(&path) {
                    continue;
                }
                seen.insert(path.clone());
                let Some(found) = self.find_package(&path) else { continue };
                unread.push(path);
                let is_advised =
                    hints.iter().filter_map(Hint::shared_path).any(|shared| is_within(&found.path, shared));
                if !is_advised && !self.is_shared(&found) {
                    hints.extend(self.dependency_hint(found, Path::new(&written).is_absolute()));
                }
            }
        }
        hints
    }

    /// Finds the directory or archive at `path`, if it really is a package. A manifest could name any path.
    fn find_package(&self, path: &Path) -> Option<Found> {
        let found = self.host.find(path)?;
        let has = |name: &str| self.host.find(&path.join(name)).is_some();
        let is_package = if found.metadata.is_file() {
            found
                .real
                .extension()
                .is_some_and(|extension| ARCHIVES.iter().any(|archive| extension == *archive))
        } else {
            has(self.ecosystem.manifest_name()) || (self.ecosystem == Ecosystem::Python && has("setup.py"))
        };
        if is_package { Some(found) } else { None }
    }

    /// Whether the sandbox has the package, at its own path or at one that the user has chosen.
    fn is_shared(&self, package: &Found) -> bool {
        let outline = self.host.outline;
        outline.visibility(&package.path) != Visibility::Unshared
            || (outline.has_image
                && outline.shares.iter().any(|share| is_within(&package.real, &share.source)))
    }

    fn dependency_hint(&self, mut package: Found, is_absolute: bool) -> Option<Hint> {
        // A package that takes something from a workspace of its own has to come with that.
        if self.manifest(&package.path).is_some_and(|manifest| manifest.needs_workspace)
            && let Some((root, _)) = self.workspace_of(&package.path)
            && let Some(root) = self.host.find(root)
            && !self.host.is_out_of_bounds(&root)
        {
            package = root;
        }
        if self.host.is_out_of_bounds(&package) {
            return None;
        }
        if self.host.may_hold_secret(&package) {
            return Some(Hint::UnsharedSecret(package.path));
        }
        let mount = self.mount_for(&package.path, is_absolute);
        Some(Hint::Dependency { manifest: self.ecosystem.manifest_name(), path: package.path, mount })
    }

    /// Returns the value of the `--mount` that puts `path` where the manifest looks for it.
    fn mount_for(&self, path: &Path, is_absolute: bool) -> Option<String> {
        let outline = self.host.outline;
        let source = nameable(path)?;
        if is_absolute || outline.project_inside == outline.project {
            return Some(source.to_owned());
        }
        // The project has moved, so the way from the project to the path has to be taken again from its new place.
        let mut target = outline.project_inside.clone();
        for ancestor in outline.project.ancestors() {
            if let Some(rest) = paths::below(path, ancestor) {
                target.push(rest);
                break;
            }
            target.pop();
        }
        if SYSTEM_DIRECTORIES.iter().any(|system| target.starts_with(system)) {
            return None;
        }
        Some(format!("{source}:{}", nameable(&target)?))
    }
}
