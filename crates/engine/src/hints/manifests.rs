//! Reads what packages' manifests say of other directories. A manifest is untrusted, and one that is not valid says nothing.

use std::path::Path;

use serde_json::Value;

/// A family of package managers that share a manifest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ecosystem {
    Cargo,
    Node,
    Go,
    Python,
}

/// What one package's manifest says.
#[derive(Default)]
pub struct Manifest {
    /// The paths that it depends on, as they are written.
    pub paths: Vec<String>,
    /// Whether it takes something from a workspace, so that it cannot be built without that.
    pub needs_workspace: bool,
}

impl Ecosystem {
    pub const ALL: [Self; 4] = [Self::Cargo, Self::Node, Self::Go, Self::Python];

    /// Returns the ecosystem whose manifest has the name of `path`.
    pub fn of_manifest(path: &Path) -> Option<Self> {
        Self::ALL.into_iter().find(|ecosystem| path.ends_with(ecosystem.manifest_name()))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Cargo => "Cargo",
            Self::Node => "Node",
            Self::Go => "Go",
            Self::Python => "uv",
        }
    }

    pub fn manifest_name(self) -> &'static str {
        match self {
            Self::Cargo => "Cargo.toml",
            Self::Node => "package.json",
            Self::Go => "go.mod",
            Self::Python => "pyproject.toml",
        }
    }

    /// Returns the names of the files that can make a directory the root of a workspace.
    pub fn workspace_files(self) -> &'static [&'static str] {
        match self {
            Self::Cargo => &["Cargo.toml"],
            Self::Node => &["pnpm-workspace.yaml", "package.json"],
            Self::Go => &["go.work"],
            Self::Python => &["pyproject.toml"],
        }
    }

    /// Whether a program of this name reads the manifests, or runs code that needs their packages.
    pub fn is_used_by(self, program: &str) -> bool {
        let names: &[&str] = match self {
            Self::Cargo => &["cargo"],
            Self::Node => &["bun", "node", "npm", "npx", "pnpm", "yarn"],
            Self::Go => &["go"],
            Self::Python => &["pdm", "pip", "poetry", "pytest", "python", "uv"],
        };
        names.contains(&program.trim_end_matches(|last: char| last.is_ascii_digit() || last == '.'))
    }

    /// Returns what the tools say, in lower case, when they lack a package that a workspace could have supplied.
    pub fn missing_package_phrases(self) -> &'static [&'static str] {
        match self {
            // A member that takes nothing from its workspace builds alone.
            Self::Cargo => &[],
            Self::Node => &["cannot find module", "cannot find package", "not found"],
            Self::Go => {
                &["provides package", "providing package", "is not in std", "is not in goroot", "go.sum"]
            }
            Self::Python => &["no module named"],
        }
    }

    pub fn parse_manifest(self, text: &str) -> Manifest {
        let mut manifest = Manifest::default();
        match self {
            Self::Cargo | Self::Python => read_toml_value(&parse_toml(text), false, &mut manifest),
            Self::Node => read_package_json(&serde_json::from_str(text).unwrap_or_default(), &mut manifest),
            Self::Go => manifest.paths = go_replacements(text),
        }
        manifest
    }

    /// Returns the patterns for the members of a workspace, or `None` if the file `name` defines no workspace.
    pub fn parse_members(self, name: &str, text: &str) -> Option<Vec<String>> {
        match self {
            Self::Cargo => Some(strings(&parse_toml(text).get("workspace")?["members"])),
            Self::Python => Some(strings(&parse_toml(text).pointer("/tool/uv/workspace")?["members"])),
            Self::Node if name == "package.json" => {
                let manifest: Value = serde_json::from_str(text).ok()?;
                let workspaces = manifest.get("workspaces")?;
                Some(strings(workspaces.get("packages").unwrap_or(workspaces)))
            }
            // In YAML and in `go.work`, the members are among the words. No other word is a project's directory.
            Self::Node | Self::Go => {
                let code = text.lines().map(without_comment);
                let words = code.flat_map(|line| line.split([' ', '\t', '"', '\'', ',', '[', ']', '(', ')']));
                Some(words.filter(|word| !word.is_empty()).map(str::to_owned).collect())
            }
        }
    }
}

fn parse_toml(text: &str) -> Value {
    toml::from_str(text).unwrap_or_default()
}

fn strings(list: &Value) -> Vec<String> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).map(str::to_owned).collect()
}

fn without_comment(line: &str) -> &str {
    let end = [line.find('#'), line.find("//")].into_iter().flatten().min();
    &line[..end.unwrap_or(line.len())]
}

/// Reads a part of a `Cargo.toml` or a `pyproject.toml`. Cargo, uv and Poetry all write a dependency as a table with a
/// `path`, and a Python requirement may be `NAME @ file:PATH`. The parser has limited the depth.
fn read_toml_value(value: &Value, is_dependency: bool, manifest: &mut Manifest) {
    match value {
        Value::Object(table) => {
            for (key, value) in table {
                match (key.as_str(), value) {
                    ("path", Value::String(path)) if is_dependency => manifest.paths.push(path.clone()),
                    ("workspace", Value::Bool(true)) => manifest.needs_workspace = true,
                    _ => {
                        let lists_dependencies = key.ends_with("dependencies")
                            || ["dependency-groups", "patch", "sources"].contains(&key.as_str());
                        read_toml_value(value, is_dependency || lists_dependencies, manifest);
                    }
                }
            }
        }
        Value::Array(values) => {
            for value in values {
                read_toml_value(value, is_dependency, manifest);
            }
        }
        Value::String(requirement) if is_dependency => {
            if let Some((_, url)) = requirement.split_once('@')
                && let Some(path) = url.trim_start().strip_prefix("file:")
            {
                manifest.paths.extend(path.split_whitespace().next().map(str::to_owned));
            }
        }
        _ => {}
    }
}

fn read_package_json(package: &Value, manifest: &mut Manifest) {
    for section in ["dependencies", "devDependencies", "optionalDependencies"] {
        let Some(dependencies) = package[section].as_object() else { continue };
        for version in dependencies.values().filter_map(Value::as_str) {
            match version.split_once(':') {
                Some(("file" | "link" | "portal", path)) => manifest.paths.push(path.to_owned()),
                Some(("workspace" | "catalog", _)) => manifest.needs_workspace = true,
                None if version.starts_with(['.', '/']) => manifest.paths.push(version.to_owned()),
                _ => {}
            }
        }
    }
}

/// Returns the directories of a `go.mod`'s `replace` directives. Go takes only what starts with a dot or a slash for one.
fn go_replacements(text: &str) -> Vec<String> {
    let replacements = text.lines().filter_map(|line| without_comment(line).split_once("=>"));
    let targets = replacements.map(|(_, target)| target.trim().trim_matches('"'));
    targets.filter(|target| target.starts_with(['.', '/'])).map(str::to_owned).collect()
}

/// Whether a pattern for members matches `directory`, which is relative to the root. A name may have one `*` in it.
pub fn is_member(pattern: &str, directory: &Path) -> bool {
    let mut names = directory.iter().map(|name| name.to_str().unwrap_or_default());
    for part in pattern.split('/').filter(|part| !matches!(*part, "" | ".")) {
        if part == "**" {
            return true;
        }
        let Some(name) = names.next() else { return false };
        let matches = match part.split_once('*') {
            Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
            None => name == part,
        };
        if !matches {
            return false;
        }
    }
    names.next().is_none()
}
