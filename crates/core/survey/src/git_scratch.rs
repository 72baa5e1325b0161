//! Makes a temporary repository in which git can be trusted: it has Gabion's settings, no hooks and no remotes.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gabion_base::{Context, Error, ErrorKind, Result, entry, text, tree};
use gabion_policy::paths::is_within;
use gabion_store::{ScratchDirectory, Store};
use rustix::fs::FileType;

use crate::git_refs;

/// A temporary bare repository, which is deleted when the value is dropped.
pub struct ScratchRepository {
    program: PathBuf,
    scratch: ScratchDirectory,
    /// Whether its objects are named by SHA-256.
    pub sha256: bool,
}

/// Finds git, but never in the project, where a sandbox may have put one.
pub fn find_program(project: &Path) -> Result<PathBuf> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let directories = ["/usr/local/bin", "/usr/bin"]
        .map(PathBuf::from)
        .into_iter()
        .chain(std::env::split_paths(&search_path));
    let is_usable = |program: &PathBuf| {
        program.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.mode() & 0o111 != 0)
            && (program.starts_with("/usr") || !is_within(program, project))
    };
    let mut programs =
        directories.filter(|path| path.is_absolute()).filter_map(|path| path.join("git").canonicalize().ok());
    programs.find(is_usable).ok_or_else(|| Error::new("git is not installed").fix("install it"))
}

impl ScratchRepository {
    /// Makes an empty repository like the one that has these `config` and `shallow` files.
    pub fn new(store: &Store, project: &Path, config: &[u8], shallow: &[u8]) -> Result<Self> {
        let sha256 = git_refs::uses_sha256(config);
        let repository = Self { program: find_program(project)?, scratch: store.scratch()?, sha256 };
        repository.fill(shallow).cannot_on("write", &repository.scratch.0)?;
        Ok(repository)
    }

    /// Makes a repository in which git can read the objects of the one at `common`, and nothing else of it.
    pub fn for_objects_of(store: &Store, project: &Path, common: &Path) -> Result<Self> {
        let directory = tree::open_absolute(common).cannot_on("read", common)?;
        let read = |name: &str| git_refs::read_list(&directory, name);
        let scratch = Self::new(store, project, &read("config"), &read("shallow"))?;
        scratch.borrow("project", &common.join("objects"))?;
        Ok(scratch)
    }

    fn fill(&self, shallow: &[u8]) -> io::Result<()> {
        for directory in ["refs", "objects/info", "objects/pack"] {
            std::fs::create_dir_all(self.path(directory))?;
        }
        std::fs::write(self.path("HEAD"), "ref: refs/heads/none\n")?;
        let mut config = "[core]\n\trepositoryformatversion = 1\n\tbare = true\n".to_owned();
        if self.sha256 {
            config += "[extensions]\n\tobjectformat = sha256\n";
        }
        std::fs::write(self.path("config"), config + "[protocol]\n\tallow = never\n")?;
        let shallow = String::from_utf8_lossy(shallow);
        let ids: String =
            shallow.lines().filter(|id| git_refs::is_object_id(id)).map(|id| format!("{id}\n")).collect();
        if !ids.is_empty() {
            std::fs::write(self.path("shallow"), ids)?;
        }
        Ok(())
    }

    /// Lets git read the objects in another directory. Git reaches it through a link called `name`, so that the path,
    /// which may have any byte, needs no quoting in the list of alternates.
    pub fn borrow(&self, name: &str, objects: &Path) -> Result<()> {
        let alternates = self.path("objects/info/alternates");
        let existing = std::fs::read_to_string(&alternates).unwrap_or_default();
        std::os::unix::fs::symlink(objects, self.path(name)).cannot_on("write", self.path(name))?;
        std::fs::write(&alternates, format!("{existing}../{name}\n")).cannot_on("write", &alternates)
    }

    /// Returns the path of a file in this repository's git directory.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.scratch.0.join(name)
    }

    /// Prepares a git command that sees neither the caller's environment nor any settings but this repository's.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.args(arguments).env_clear().current_dir(&self.scratch.0).stdin(Stdio::null());
        command.env("GIT_DIR", &self.scratch.0).env("HOME", &self.scratch.0).env("GIT_CONFIG_NOSYSTEM", "1");
        command.env("LC_ALL", "C").env("PATH", "/usr/bin:/bin").env("GIT_NO_LAZY_FETCH", "1");
        command
    }

    /// Runs git, and returns its standard output.
    pub fn run(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        output_of(&mut self.command(arguments))
    }

    /// Returns a file with `bytes` in it, for a command's standard input.
    pub fn input(&self, bytes: &[u8]) -> Result<File> {
        let path = self.path("input");
        std::fs::write(&path, bytes).and_then(|()| File::open(&path)).cannot_on("write", &path)
    }

    /// Runs git with `input` as its standard input, and returns its standard output.
    pub fn run_with_input(&self, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        output_of(self.command(arguments).stdin(self.input(input)?))
    }

    /// Like [`Self::run_with_input`], for output that is too long to keep. An error from `visit` ends the command.
    pub fn for_each_line(
        &self,
        arguments: &[&str],
        input: &[u8],
        visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let errors = self.path("errors");
        let mut command = self.command(arguments);
        command.stdin(self.input(input)?).stdout(Stdio::piped());
        command.stderr(File::create(&errors).cannot_on("write", &errors)?);
        let mut child = command.spawn().cannot("run git")?;
        let output = child.stdout.take().ok_or_else(|| Error::new("cannot talk to git"))?;
        let visited = visit_lines(output, visit);
        if visited.is_err() {
            let _ = child.kill();
        }
        let status = child.wait().cannot("run git")?;
        visited?;
        if !status.success() {
            return Err(git_error(&std::fs::read(errors).unwrap_or_default()));
        }
        Ok(())
    }

    /// Makes a copy of the index in the git directory `directory` the one that git uses here.
    pub fn copy_index_of(&self, directory: &Path) -> Result<()> {
        let _ = std::fs::remove_file(self.path("index"));
        let Ok(source) = tree::open_absolute(directory) else { return Ok(()) };
        let Ok(target) = tree::open_root(&self.path("")) else { return Ok(()) };
        for (name, file_type) in tree::entries(&source).cannot_on("read", directory)? {
            let is_index = name == "index" || name.as_bytes().starts_with(b"sharedindex.");
            if is_index && file_type == FileType::RegularFile && !self.path(&name).exists() {
                entry::copy((source.as_fd(), &name), (target.as_fd(), &name))
                    .cannot_on("read", directory.join(&name))?;
            }
        }
        Ok(())
    }

    /// Sets entries of the index to a mode and an id, such as `100644 ID`, or with `None` removes them.
    pub fn update_index<'e>(
        &self,
        edits: impl Iterator<Item = (&'e Path, Option<&'e String>)>,
    ) -> Result<()> {
        let mut edits: Vec<_> = edits.collect();
        // A removal may make room for a directory.
        edits.sort_by_key(|(_, item)| item.is_some());
        let removal = format!("0 {}", "0".repeat(if self.sha256 { 64 } else { 40 }));
        let mut records = Vec::new();
        for (path, item) in edits {
            records.extend(
                [item.unwrap_or(&removal).as_bytes(), b"\t", path.as_os_str().as_bytes(), b"\0"].concat(),
            );
        }
        self.run_with_input(&["update-index", "--no-split-index", "-z", "--index-info"], &records)?;
        Ok(())
    }
}

fn visit_lines(output: impl io::Read, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    for line in BufReader::new(output).split(b'\n') {
        visit(&line.cannot("hear git")?)?;
    }
    Ok(())
}

/// Parses the output of `ls-files --stage -z` or `ls-tree -z`. Each record has `N` words, a tab and a path.
pub fn parse_listing<const N: usize>(output: &[u8]) -> impl Iterator<Item = (PathBuf, [&str; N])> {
    output.split(|byte| *byte == 0).filter_map(|record| {
        let (fields, path) = record.split_at(record.iter().position(|byte| *byte == b'\t')?);
        let words: Vec<&str> = std::str::from_utf8(fields).ok()?.split_whitespace().collect();
        Some((PathBuf::from(OsStr::from_bytes(&path[1..])), words.try_into().ok()?))
    })
}

/// Runs a git command. If that fails, the error has the first line that it printed.
pub fn output_of(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output().cannot("run git")?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    Err(git_error(&output.stderr))
}

fn git_error(errors: &[u8]) -> Error {
    let errors = String::from_utf8_lossy(errors);
    let first: String = errors.lines().next().unwrap_or("it was killed").chars().take(300).collect();
    // Git reports a full disk only in its text, and is asked to speak English.
    let is_full =
        ["No space left on device", "Disk quota exceeded"].iter().any(|words| first.contains(words));
    let kind = if is_full { ErrorKind::OutOfSpace } else { ErrorKind::Other };
    Error::new(format!("git says: {}", text::escape(first))).with_kind(kind)
}
