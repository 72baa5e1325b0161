//! Writes the layer of a `COPY`, an `ADD` or a `WORKDIR`. That is done from outside any sandbox, and runs nothing.
//!
//! A path with no symbolic links left in it is called `real` here.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::{Path, PathBuf};

use gabion_base::ids::{IdMap, Ids};
use gabion_base::{Context, Error, Result, Time, text, tree};
use gabion_policy::paths::{self, normalize};
use gabion_store::RootFilesystem;

use super::source::SelectedPath;
use super::{CopySource, Ignore, parse_mode};
use crate::blobs::BUFFER_SIZE;
use crate::layer::{Archive, Kind, Member, Packer, decompressed};

/// One of the things that a step copies.
pub enum CopyInput<'a> {
    /// The files of a tree that a path or a pattern stands for.
    Files(&'a CopySource, String),
    /// The name and the text of a here-document.
    Text(String, String),
    /// The name of a download, and the file on the host that holds it.
    Download(String, PathBuf),
}

/// One `COPY`, `ADD` or `WORKDIR`, with its arguments expanded.
pub struct CopyStep<'a> {
    /// The image so far.
    pub image: &'a RootFilesystem,
    /// How the owners of the image's files are mapped on the host.
    pub map: IdMap,
    /// What to copy. With nothing, the step only makes the destination as a directory.
    pub origins: Vec<CopyInput<'a>>,
    /// An absolute path in the image.
    pub destination: PathBuf,
    /// Whether the destination was written as a directory, as with a slash at its end.
    pub is_into_directory: bool,
    /// The value of `--chown`.
    pub owner: Option<Ids>,
    /// The value of `--chmod`.
    pub mode: Option<String>,
    /// The patterns of `--exclude`.
    pub excluded: Ignore,
    /// Whether the step has `--parents`.
    pub keeps_parents: bool,
    /// Whether the step unpacks the archives among files, and whether it unpacks those among downloads.
    pub unpacks: (bool, bool),
    /// How many bytes the layer's files may add up to.
    pub limit: u64,
}

impl CopyStep<'_> {
    /// Writes the layer as a plain archive. Without `has_times`, the same files always give the same archive.
    pub fn write(&self, out: &mut dyn Write, has_times: bool) -> Result<()> {
        let packer = Packer::new(out, self.limit);
        let destination = self.image.resolve(&self.destination).cannot_on("follow", &self.destination)?;
        let is_into_directory =
            self.is_into_directory || self.origins.len() > 1 || self.image.is_directory(&destination);
        let mut writer = LayerWriter {
            step: self,
            destination: &destination,
            is_into_directory,
            packer,
            written: HashSet::new(),
            has_times,
        };
        if self.origins.is_empty() {
            writer.ensure_directory(&destination)?;
        }
        for input in &self.origins {
            match input {
                CopyInput::Text(name, text) => {
                    writer.add_new_file(name, 0o644, text.len() as u64, &mut text.as_bytes())?;
                }
                CopyInput::Download(name, path) => writer.add_download(name, path)?,
                CopyInput::Files(source, word) => writer.add_selection(source, word)?,
            }
        }
        writer.packer.finish()
    }
}

/// The layer of one step, as it is being written.
struct LayerWriter<'a, W: Write> {
    step: &'a CopyStep<'a>,
    /// The real path of the step's destination.
    destination: &'a Path,
    /// Whether a file goes into the destination, and does not become it.
    is_into_directory: bool,
    packer: Packer<W>,
    /// The directories and symbolic links that the layer has so far.
    written: HashSet<PathBuf>,
    has_times: bool,
}

impl<W: Write> LayerWriter<'_, W> {
    /// Returns where a file of this name goes in the image. `is_one_of_many` says that a pattern matched others too.
    fn target_of(&self, name: &Path, is_one_of_many: bool) -> PathBuf {
        if self.is_into_directory || is_one_of_many {
            self.destination.join(name.file_name().unwrap_or_default())
        } else {
            self.destination.to_owned()
        }
    }

    fn add_download(&mut self, name: &str, path: &Path) -> Result<()> {
        let (_, unpacks_downloads) = self.step.unpacks;
        if unpacks_downloads {
            let was_archive = self.try_unpack(File::open(path).cannot("read a download")?)?;
            if was_archive {
                return Ok(());
            }
        }
        let mut file = File::open(path).cannot("read a download")?;
        let size = file.metadata().cannot("read a download")?.len();
        self.add_new_file(name, 0o600, size, &mut file)
    }

    /// Adds a regular file that comes from no tree, and so has no metadata of its own.
    fn add_new_file(&mut self, name: &str, mode: u32, size: u64, content: &mut dyn Read) -> Result<()> {
        let path = self.target_of(name.as_ref(), false);
        let member = self.apply_options(Member {
            kind: Kind::File(size),
            mode,
            ..Member::directory(path, Ids::ROOT)
        })?;
        self.packer.add(&member, Some(content))
    }

    /// Adds all that a path or a pattern stands for.
    fn add_selection(&mut self, source: &CopySource, word: &str) -> Result<()> {
        let (unpacks_files, _) = self.step.unpacks;
        let selected = source.select(word)?;
        for SelectedPath { named, real } in &selected {
            if self.step.excluded.covers(named.file_name().unwrap_or_default().as_ref()) {
                continue;
            }
            let opened = source.root.open(real);
            if self.step.keeps_parents {
                let target = paths::join(self.destination, &path_with_parents(word, named));
                self.add_entry(source, real, &target, Path::new(""))?;
                continue;
            }
            if source.root.is_directory(real) {
                self.add_top_directory(source, real)?;
                continue;
            }
            let was_archive = match opened {
                Ok(file) if unpacks_files => self.try_unpack(file)?,
                _ => false,
            };
            if !was_archive {
                self.add_entry(source, real, &self.target_of(named, selected.len() > 1), Path::new(""))?;
            }
        }
        Ok(())
    }

    /// Copies what is in a directory that the step names into the destination. If that is new, it gets the directory's
    /// own metadata, and otherwise it stays as it is.
    fn add_top_directory(&mut self, source: &CopySource, real: &Path) -> Result<()> {
        let target = self.destination;
        let is_either_a_root = real.file_name().is_none() || target.file_name().is_none();
        if !is_either_a_root && !self.step.image.has(target) && !self.written.contains(target) {
            return self.add_entry(source, real, target, Path::new(""));
        }
        self.ensure_directory(target)?;
        self.add_contents(source, real, target, Path::new(""))
    }

    /// Copies what is in the directory `real` into `target`. `relative` is the directory's path from what the step
    /// named, which is what `--exclude` is matched against.
    fn add_contents(
        &mut self,
        source: &CopySource,
        real: &Path,
        target: &Path,
        relative: &Path,
    ) -> Result<()> {
        if relative.iter().count() > tree::MAX_DEPTH {
            return Err(Error::new(format!("{} is nested over {} deep", text::path(real), tree::MAX_DEPTH)));
        }
        for name in source.root.names(real).cannot_on("read", real)? {
            let child = real.join(&name);
            let child_relative = relative.join(&name);
            if !self.step.excluded.covers(&child_relative) && source.visit(&child) {
                self.add_entry(source, &child, &target.join(&name), &child_relative)?;
            }
        }
        Ok(())
    }

    /// Copies the entry `real` to `target`, with all that is in it. A device or a socket is skipped.
    fn add_entry(&mut self, source: &CopySource, real: &Path, target: &Path, relative: &Path) -> Result<()> {
        let found = source
            .root
            .with(real, |slot, stat| (Member::from_disk(slot, stat, target.to_owned(), source.map), *stat));
        let Some((described, stat)) = found else { return Ok(()) };
        let Some((member, mut content)) = described.cannot_on("read", real)? else { return Ok(()) };
        // The image's top directory is never a member.
        if target.file_name().is_none() {
            return self.add_contents(source, real, target, relative);
        }
        let member = self.apply_options(member)?;
        match (&member.kind, source.withheld.get(real)) {
            (Kind::Directory, _) => {
                self.packer.add(&member, None)?;
                self.add_contents(source, real, &member.path, relative)
            }
            (Kind::File(_), Some(Some(scrubbed))) => {
                let member = Member { kind: Kind::File(scrubbed.len() as u64), ..member };
                self.packer.add(&member, Some(&mut scrubbed.as_slice()))
            }
            _ => self.packer.add_file(member, &stat, content.as_mut().map(|file| file as _)),
        }
    }

    /// Unpacks an archive into the destination. Returns false, having added nothing, if the file is no archive.
    fn try_unpack(&mut self, file: File) -> Result<bool> {
        let Ok(plain) = decompressed(file) else { return Ok(false) };
        let mut archive = Archive::new(BufReader::with_capacity(BUFFER_SIZE, plain), self.step.limit);
        let Ok(Some(first)) = archive.next_member() else { return Ok(false) };
        self.ensure_directory(self.destination)?;
        self.add_archive_member(first, &mut archive)?;
        while let Some(member) = archive.next_member()? {
            self.add_archive_member(member, &mut archive)?;
        }
        Ok(true)
    }

    fn add_archive_member(&mut self, mut member: Member, content: &mut dyn Read) -> Result<()> {
        if let Kind::Link(target) = &mut member.kind {
            let in_image = self.destination.join(&target);
            *target = self.step.image.resolve_parent(&in_image).cannot_on("follow", &target)?;
        }
        if member.kind == Kind::Device || member.path.file_name().is_none() {
            return Ok(());
        }
        member.path = self.destination.join(&member.path);
        let member = self.apply_options(member)?;
        self.packer.add(&member, Some(content))
    }

    /// Adds a directory and those above it to the layer, as the image has them, or else as new ones. Other tools would
    /// give to root any directory that the layer does not describe.
    fn ensure_directory(&mut self, real: &Path) -> Result<()> {
        let Some(parent) = real.parent() else { return Ok(()) };
        if self.written.contains(real) {
            return Ok(());
        }
        self.ensure_directory(parent)?;
        let CopyStep { image, map, owner, .. } = self.step;
        let in_image = image.with(real, |slot, stat| Member::from_disk(slot, stat, real.to_owned(), *map));
        let member = match in_image.transpose().cannot_on("read", real)?.flatten() {
            Some((member, _)) => member,
            None => Member::directory(real.to_owned(), owner.unwrap_or_default()),
        };
        if member.kind != Kind::Directory {
            return Err(Error::new(format!("/{} is not a directory in the image", text::path(real)))
                .fix("choose another destination"));
        }
        let member = self.prepare_to_add(member)?;
        self.packer.add(&member, None)
    }

    /// Gives a member the step's owner and mode, and its real path in the image, and then prepares to add it.
    fn apply_options(&mut self, mut member: Member) -> Result<Member> {
        let CopyStep { image, owner, mode, .. } = self.step;
        let is_directory = member.kind == Kind::Directory;
        member.owner = owner.unwrap_or(member.owner);
        if let Some(mode) = mode
            && !matches!(member.kind, Kind::Symlink(_))
        {
            member.mode = parse_mode(mode, member.mode, is_directory)?;
        }
        member.path = match image.resolve(&member.path) {
            // A directory goes where a link to a directory leads, as `/lib` often is. Anything else replaces the link.
            Ok(real) if is_directory && real.file_name().is_some() && image.is_directory(&real) => real,
            _ => image.resolve_parent(&member.path).cannot_on("follow", &member.path)?,
        };
        self.prepare_to_add(member)
    }

    /// Adds the member's parents to the layer, notes it as written, and clears its time if the layer has no times.
    fn prepare_to_add(&mut self, mut member: Member) -> Result<Member> {
        if let Some(parent) = member.path.parent() {
            self.ensure_directory(parent)?;
        }
        if matches!(member.kind, Kind::Directory | Kind::Symlink(_)) {
            self.written.insert(member.path.clone());
        }
        if !self.has_times {
            member.modified = Time::default();
        }
        Ok(member)
    }
}

/// Returns the part of a path that `--parents` keeps: all of it, or what follows a `/./` in the word that selected it.
fn path_with_parents(word: &str, named: &Path) -> PathBuf {
    let before_pivot = word.rsplit_once("/./").map_or("", |(before, _)| before);
    let dropped_parts = normalize(&Path::new("/").join(before_pivot)).iter().count() - 1;
    named.iter().skip(dropped_parts).collect()
}
