//! Reads the list of what a sandbox gets of the host: `data/host.txt`, which describes its format, and the user's additions.
//!
//! Every start reads the list, so its format is one that takes microseconds to parse.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use gabion_base::{Context, Error, Result, path_from_env, text};
use gabion_policy::file;

const BUILT_IN: &str = include_str!("../data/host.txt");
const KEYWORDS: [&str; 14] = [
    "cache",
    "copy",
    "flags",
    "inherited",
    "libraries",
    "manager",
    "marker",
    "only",
    "program",
    "sdk",
    "settings",
    "skip",
    "system",
    "variable",
];

/// A variable with one of these endings is passed if it names a toolchain.
const TOOLCHAIN_ENDINGS: [&str; 5] = ["_HOME", "_PATH", "_PREFIX", "_ROOT", "_SDK"];

pub(crate) static HOST_LIST: LazyLock<HostList> = LazyLock::new(HostList::load);

/// The words of the list, by their keywords.
#[derive(Default)]
pub(crate) struct HostList {
    pub managers: Vec<Location>,
    pub caches: Vec<Location>,
    pub markers: Vec<&'static str>,
    pub sdk_variables: Vec<&'static str>,
    pub library_variables: Vec<&'static str>,
    pub program_variables: Vec<&'static str>,
    pub flag_variables: Vec<&'static str>,
    pub plain_variables: Vec<&'static str>,
    pub settings_files: Vec<&'static str>,
    pub inherited_files: Vec<&'static str>,
    pub system_paths: Vec<&'static str>,
    pub copied_paths: Vec<&'static str>,
    pub skipped_paths: Vec<&'static str>,
    /// What is wrong with the user's file. No sandbox starts while there is an error.
    pub error: Option<Error>,
}

/// The directory of a version manager or of a cache.
pub(crate) struct Location {
    /// Where it is unless a variable moves it.
    pub default: &'static str,
    /// The variables that move it, each with the path that leads from its value to the directory.
    pub moved_by: Vec<(&'static str, &'static str)>,
    /// If there are any, the patterns for the only entries that are shared.
    pub only: Vec<&'static str>,
}

impl HostList {
    fn load() -> Self {
        let mut list = Self::default();
        list.error = list.add_lines(BUILT_IN, "host.txt").and_then(|()| list.add_users_file()).err();
        list
    }

    fn add_users_file(&mut self) -> Result<()> {
        let Some(path) = users_file() else { return Ok(()) };
        let bytes = match std::fs::read(&path) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                return Ok(());
            }
            result => result.cannot_on("read", &path)?,
        };
        let name = text::path(&path);
        // The list lasts as long as the process.
        self.add_lines(file::decode(&bytes, &name)?.leak(), &name)
    }

    fn add_lines(&mut self, source: &'static str, file_name: &str) -> Result<()> {
        for (index, line) in source.lines().enumerate() {
            let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
            let Some(keyword) = words.next() else { continue };
            let words: Vec<&'static str> =
                words.map(|word| word.strip_prefix("~/").unwrap_or(word)).collect();
            self.add_line(keyword, words).map_err(|error| error.at(format!("{file_name}:{}", index + 1)))?;
        }
        Ok(())
    }

    fn add_line(&mut self, keyword: &str, words: Vec<&'static str>) -> Result<()> {
        if !KEYWORDS.contains(&keyword) {
            return Err(Error::new(format!("there is no keyword called {}", text::escape(keyword)))
                .fix(format!("start the line with one of: {}", KEYWORDS.join(", "))));
        }
        let Some((first, rest)) = words.split_first() else {
            return Err(Error::new(format!("{keyword} has nothing after it"))
                .fix("add a path or a name, or delete the line"));
        };
        if ["copy", "skip", "system"].contains(&keyword)
            && let Some(relative) = words.iter().find(|word| !word.starts_with('/'))
        {
            return Err(Error::new(format!("{} is not an absolute path", text::escape(relative)))
                .fix(format!("write it in full, as in: {keyword} /etc/example")));
        }
        match keyword {
            "manager" => self.managers.push(Location::new(first, rest)?),
            "cache" => self.caches.push(Location::new(first, rest)?),
            "only" => match self.caches.last_mut() {
                Some(cache) => cache.only.extend(words),
                None => return Err(Error::new("only has no cache above it")),
            },
            "marker" => self.markers.extend(words),
            "sdk" => self.sdk_variables.extend(words),
            "libraries" => self.library_variables.extend(words),
            "program" => self.program_variables.extend(words),
            "flags" => self.flag_variables.extend(words),
            "variable" => self.plain_variables.extend(words),
            "settings" => self.settings_files.extend(words),
            "inherited" => self.inherited_files.extend(words),
            "system" => self.system_paths.extend(words),
            "copy" => self.copied_paths.extend(words),
            _ => self.skipped_paths.extend(words),
        }
        Ok(())
    }

    /// Whether a directory is a toolchain, which needs all of its files.
    pub fn is_toolchain(&self, directory: &Path) -> bool {
        self.markers.iter().any(|marker| directory.join(marker).exists())
    }
}

impl Location {
    fn new(default: &'static str, variables: &[&'static str]) -> Result<Self> {
        let mut moved_by = Vec::new();
        for word in variables {
            let (name, below) = word.split_once('/').unwrap_or((word, ""));
            if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
                return Err(Error::new(format!("{} is not the name of a variable", text::escape(word)))
                    .fix("give each directory a line of its own"));
            }
            moved_by.push((name, below));
        }
        Ok(Self { default, moved_by, only: Vec::new() })
    }

    /// Returns where the directory is, if a variable moves it.
    pub fn moved_path(&self) -> Option<PathBuf> {
        self.moved_by
            .iter()
            .find_map(|(name, below)| Some(path_from_env(name)?.join(below).components().collect()))
    }
}

fn users_file() -> Option<PathBuf> {
    let settings =
        path_from_env("XDG_CONFIG_HOME").or_else(|| Some(path_from_env("HOME")?.join(".config")))?;
    Some(settings.join("gabion/host.txt"))
}

/// Whether `name` matches one of the patterns. A star at the end of a pattern stands for any ending.
pub(crate) fn matches_any(patterns: &[&str], name: impl AsRef<OsStr>) -> bool {
    let name = name.as_ref().as_encoded_bytes();
    patterns.iter().any(|pattern| match pattern.as_bytes() {
        [prefix @ .., b'*'] => name.starts_with(prefix),
        whole => name == whole,
    })
}

/// Whether a variable that no list has names a toolchain, as `SPARK_HOME` does.
pub(crate) fn names_toolchain(name: &str, value: &OsStr) -> bool {
    let path = Path::new(value);
    TOOLCHAIN_ENDINGS.iter().any(|ending| name.ends_with(ending))
        && !name.starts_with("GABION_")
        && !name.starts_with("XDG_")
        && path.is_absolute()
        && !HOST_LIST
            .managers
            .iter()
            .any(|manager| manager.moved_by.iter().any(|(variable, _)| *variable == name))
        && path.is_dir()
        && HOST_LIST.is_toolchain(path)
}
