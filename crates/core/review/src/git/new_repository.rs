//! Builds a repository that the sandbox made and the host lacks, so that it can be applied as files.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, tree};
use gabion_survey::reftable;

use super::import::Import;
use super::scratch::ObjectFiles;
use super::step::RepositoryWriter;
use crate::ReviewedSandbox;

impl Import {
    /// Builds the repository, and returns its git directory, which lies in the scratch directory.
    pub fn build_new(&self, reviewed: ReviewedSandbox<'_>, pack: &ObjectFiles) -> Result<PathBuf> {
        let place = self.git.path("built");
        let writer = RepositoryWriter {
            store: reviewed.store,
            project: &reviewed.record.workspace,
            tag: "new",
            reason: "gabion apply",
        };
        self.initialize(&place, &writer).cannot_on("write", &place)?;
        writer.add_pack(&place, pack)?;
        for step in &self.steps {
            writer.perform(&step.moved_to(&place))?;
        }
        Ok(place)
    }

    /// Writes what `git init` would. The formats are the sandbox's, since its `config` may be applied too.
    fn initialize(&self, place: &Path, writer: &RepositoryWriter<'_>) -> io::Result<()> {
        let head = first_head(self.agreed[1].worktrees.first().map_or("", |worktree| &worktree.head));
        let mut extensions = String::new();
        if self.git.sha256 {
            extensions += "\tobjectformat = sha256\n";
        }
        if self.uses_reftable {
            extensions += "\trefstorage = reftable\n";
        }
        let version = u8::from(!extensions.is_empty());
        let mut config = format!(
            "[core]\n\trepositoryformatversion = {version}\n\tfilemode = true\n\tbare = false\n\tlogallrefupdates = true\n"
        );
        if !extensions.is_empty() {
            config += &format!("[extensions]\n{extensions}");
        }
        std::fs::create_dir_all(place.join("objects/pack"))?;
        std::fs::create_dir(place.join("refs"))?;
        std::fs::write(place.join("config"), config)?;
        if self.git.path("shallow").exists() {
            std::fs::copy(self.git.path("shallow"), place.join("shallow"))?;
        }
        if !self.uses_reftable {
            std::fs::create_dir(place.join("refs/heads"))?;
            std::fs::create_dir(place.join("refs/tags"))?;
            return std::fs::write(place.join("HEAD"), head + "\n");
        }
        // These two make an older git see a repository that it cannot use.
        std::fs::write(place.join("HEAD"), "ref: refs/heads/.invalid\n")?;
        std::fs::write(place.join("refs/heads"), "")?;
        std::fs::create_dir(place.join("reftable"))?;
        std::fs::write(place.join(reftable::LIST), "")?;
        writer.add_table(tree::open_root(place)?.as_fd(), "HEAD", |_| Ok((Some(head), Vec::new())))
    }
}

/// Returns the `HEAD` that a new repository starts with, before any detached `HEAD` of the sandbox's is checked.
pub(super) fn first_head(sandbox_head: &str) -> String {
    if sandbox_head.starts_with("ref: ") { sandbox_head } else { "ref: refs/heads/main" }.to_owned()
}
