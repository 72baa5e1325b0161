//! What the supervisor remembers of a sandbox's doings, for its summary. A sandbox cannot make this grow without bound.

use std::collections::BTreeSet;
use std::path::Path;

use gabion_base::{Error, text};
use gabion_guest::protocol::Exec;
use gabion_net::Blocked;
use gabion_policy::{Host, Preset};

/// How many hosts are remembered as reached, and how many destinations as blocked.
const MAX_HOSTS: usize = 1000;
/// How many paths or errors of one kind a summary names.
const MAX_EXAMPLES: usize = 3;

#[derive(Default)]
pub(super) struct Activity {
    /// How many processes the first job left running, which the guest then killed.
    pub orphans: u64,
    /// How many programs have been run.
    pub exec_count: usize,
    /// The package managers that ran, whose presets may be the remedy for a blocked host.
    pub package_managers: Vec<Preset>,
    pub hosts_reached: BTreeSet<Host>,
    /// The first blocked destination that a rule could have allowed.
    pub first_blocked: Refusals,
}

impl Activity {
    pub fn note_exec(&mut self, exec: &Exec) {
        self.exec_count += 1;
        // Looking at three words also finds `python -m pip` and `node /usr/bin/npm`.
        for word in exec.argv.iter().take(3) {
            if let Some(manager) = package_manager(Path::new(word))
                && !self.package_managers.contains(&manager)
            {
                self.package_managers.push(manager);
            }
        }
    }

    pub fn note_reached(&mut self, host: Host) {
        if self.hosts_reached.len() < MAX_HOSTS {
            self.hosts_reached.insert(host);
        }
    }

    pub fn note_blocked(&mut self, blocked: &Blocked) {
        if blocked.remedy.is_some() && self.first_blocked.blocked.is_empty() {
            self.first_blocked.note_blocked(blocked);
        }
    }
}

/// Returns the preset for `program`, if that is a package manager. A version at the end, as in `pip3.12`, is ignored.
fn package_manager(program: &Path) -> Option<Preset> {
    let name = program.file_name()?.to_str()?;
    match name.trim_end_matches(|last: char| last.is_ascii_digit() || last == '.') {
        "apk" => Some(Preset::Apk),
        "apt" | "apt-get" => Some(Preset::Apt),
        "cargo" => Some(Preset::Cargo),
        "composer" | "composer.phar" => Some(Preset::Composer),
        "conda" | "mamba" | "micromamba" => Some(Preset::Conda),
        "dnf" | "microdnf" | "yum" => Some(Preset::Dnf),
        "go" => Some(Preset::Go),
        "gradle" | "gradlew" => Some(Preset::Gradle),
        "hf" | "huggingface-cli" => Some(Preset::HuggingFace),
        "mvn" | "mvnw" => Some(Preset::Maven),
        "bun" | "npm" | "npm-cli.js" | "npx" | "pnpm" => Some(Preset::Npm),
        "dotnet" | "nuget" => Some(Preset::NuGet),
        "pip" | "pipx" | "poetry" | "uv" | "uvx" => Some(Preset::Pip),
        "bundle" | "bundler" | "gem" => Some(Preset::RubyGems),
        "corepack" | "yarn" | "yarn.js" => Some(Preset::Yarn),
        _ => None,
    }
}

/// What the gateway blocked, and what it could not do, while a command ran. Each is there once.
#[derive(Default)]
pub(super) struct Refusals {
    pub blocked: Vec<Blocked>,
    pub troubles: Vec<Error>,
}

impl Refusals {
    pub fn note_blocked(&mut self, blocked: &Blocked) {
        let is_same = |known: &Blocked| {
            known.host == blocked.host && known.port == blocked.port && known.request == blocked.request
        };
        if self.blocked.len() < MAX_HOSTS && !self.blocked.iter().any(is_same) {
            self.blocked.push(blocked.clone());
        }
    }

    pub fn note_trouble(&mut self, trouble: &Error) {
        if self.troubles.len() < MAX_EXAMPLES && !self.troubles.contains(trouble) {
            self.troubles.push(trouble.clone());
        }
    }
}

/// Returns the shortest few of `paths`, escaped, and how many there are in all.
pub(super) fn examples_and_count<'a>(paths: impl Iterator<Item = &'a Path>) -> (Vec<String>, usize) {
    let mut paths: Vec<&Path> = paths.collect();
    paths.sort_by_key(|path| path.as_os_str().len());
    let examples = paths.iter().take(MAX_EXAMPLES).map(|path| text::path(path)).collect();
    (examples, paths.len())
}
