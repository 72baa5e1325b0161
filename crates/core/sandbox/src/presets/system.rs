//! What a preset needs of the host or of an image: its variables, its files and its programs.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// A larger file is not read.
const MAX_TEXT_SIZE: u64 = 1 << 20;
const MAX_PROGRAM_SIZE: u64 = 128 << 20;

pub(super) trait System {
    /// Returns a variable's value, unless it is unset or empty.
    fn variable(&self, name: &str) -> Option<String>;

    fn home(&self) -> &Path;

    /// Whether a path lies in the project, whose files must have no say.
    fn is_in_project(&self, path: &Path) -> bool;

    /// Returns the content at `path`, or nothing unless that is a file of at most `limit` bytes.
    fn read_bytes(&self, path: &Path, limit: u64) -> Vec<u8>;

    /// Returns the names in a directory, or none if it cannot be read.
    fn names(&self, directory: &Path) -> Vec<OsString>;

    /// Returns `path` with its symbolic links resolved.
    fn resolve(&self, path: &Path) -> Option<PathBuf>;

    /// Returns where `PATH` has a program.
    fn find_program(&self, name: &str) -> Option<PathBuf>;

    /// Returns a text that changes whenever the program at `path` does.
    fn program_version(&self, path: &Path) -> Option<String>;

    /// Runs a program with these further variables, and returns what it printed, whether or not it succeeded. An
    /// image's programs are never run, so an image returns `None`.
    fn run(&self, program: &str, arguments: &[&str], variables: &[(&str, &str)]) -> Option<String>;

    /// Returns a file's text, which is empty if the file cannot be read.
    fn read(&self, path: &Path) -> String {
        String::from_utf8_lossy(&self.read_bytes(path, MAX_TEXT_SIZE)).into_owned()
    }

    /// Returns the content of a program, whose defaults are among its strings.
    fn read_program(&self, path: &Path) -> Vec<u8> {
        self.read_bytes(path, MAX_PROGRAM_SIZE)
    }

    /// Returns the paths of all that is in a directory, in the order of their names.
    fn list(&self, directory: &Path) -> Vec<PathBuf> {
        let mut names = self.names(directory);
        names.sort();
        names.into_iter().map(|name| directory.join(name)).collect()
    }

    /// Returns the directory that a program is installed in, which is the one above its `bin`, with links resolved.
    fn installation_of(&self, program: &str) -> Option<PathBuf> {
        let real = self.resolve(&self.find_program(program)?)?;
        Some(real.parent()?.parent()?.to_owned())
    }

    /// Returns the path that the first usable one of `places` stands for. A place is an absolute path, or starts with
    /// `~`, or starts with `$NAME` and is usable only if that variable holds an absolute path outside the project.
    fn locate(&self, places: &[&str]) -> Option<PathBuf> {
        for place in places {
            let (first, rest) = place.split_once('/').unwrap_or((place, ""));
            let start = match first.strip_prefix('$') {
                Some(name) => match self.variable(name).map(PathBuf::from) {
                    Some(path) if path.is_absolute() && !self.is_in_project(&path) => path,
                    _ => continue,
                },
                None if first == "~" => self.home().to_owned(),
                None => PathBuf::from("/"),
            };
            return Some(if rest.is_empty() { start } else { start.join(rest) });
        }
        None
    }
}
