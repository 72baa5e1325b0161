//! The layer of a `COPY`, an `ADD` or a `WORKDIR`. It is written from outside, and runs nothing.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::{Path, PathBuf};

use gabion_base::ids::{IdMap, Ids};
use gabion_base::{Context, Error, Result, Time, text, tree};
use gabion_policy::paths::{self, normalize};
use gabion_store::Rooted;

use super::{Ignore, Source};
use crate::blobs::PIECE;
use crate::layer::{Archive, Kind, Member, Packer, decompressed};

pub enum Origin<'a> {
    /// A path or a pattern.
    Files(&'a Source, String),
    /// A here-document, with its name.
    Text(String, String),
    /// A file of the host's, with its name.
    Download(String, PathBuf),
}

pub struct Copy<'a> {
    /// The image so far.
    pub image: &'a Rooted,
    pub map: IdMap,
    /// With none, the destination is only made.
    pub origins: Vec<Origin<'a>>,
    /// Absolute.
    pub destination: PathBuf,
    pub is_into_directory: bool,
    pub owner: Option<Ids>,
    /// As for `chmod`.
    pub mode: Option<String>,
    pub excluded: Ignore,
    pub keeps_parents: bool,
    /// Whether it unpacks archives among files, and among downloads.
    pub unpacks: (bool, bool),
    pub limit: u64,
}

/// What `chmod` would make of `mode`.
pub fn parse_mode(written: &str, mut mode: u32, is_directory: bool) -> Result<u32> {
    let unknown =
        || Error::new(format!("`{}` is not a mode", text::escape(written))).fix("write it as 755 or u+x");
    if written.starts_with(|first: char| first.is_ascii_digit()) {
        return u32::from_str_radix(written, 8).ok().filter(|mode| *mode <= 0o7777).ok_or_else(unknown);
    }
    for clause in written.split(',') {
        let (who, what) = clause.split_at(clause.find(['+', '-', '=']).ok_or_else(unknown)?);
        let searchable = if is_directory || mode & 0o111 != 0 { 0o111 } else { 0 };
        let sum = |letters: &str, table: &[(char, u32)]| {
            letters
                .chars()
                .try_fold(0, |sum, letter| Some(sum | table.iter().find(|(known, _)| *known == letter)?.1))
                .ok_or_else(unknown)
        };
        let whose = sum(
            if who.is_empty() { "a" } else { who },
            &[('u', 0o4700), ('g', 0o2070), ('o', 0o1007), ('a', 0o7777)],
        )?;
        let bits = whose
            & sum(
                &what[1..],
                &[('r', 0o444), ('w', 0o222), ('x', 0o111), ('X', searchable), ('s', 0o6000), ('t', 0o1000)],
            )?;
        mode = match &what[..1] {
            "+" => mode | bits,
            "-" => mode & !bits,
            _ => mode & !whose | bits,
        };
    }
    Ok(mode)
}

struct Writer<'a> {
    copy: &'a Copy<'a>,
    packer: Packer<&'a mut dyn Write>,
    /// The directories and links that it has written.
    written: HashSet<PathBuf>,
    has_times: bool,
}

impl Copy<'_> {
    /// Without times, the archive is the same for the same files.
    pub fn write(&self, out: &mut dyn Write, has_times: bool) -> Result<()> {
        let mut writer =
            Writer { copy: self, packer: Packer::new(out, self.limit), written: HashSet::new(), has_times };
        let destination = self.image.resolve(&self.destination).cannot_on("follow", &self.destination)?;
        let is_into =
            self.is_into_directory || self.origins.len() > 1 || self.image.is_directory(&destination);
        let place = |name: &Path, is_into: bool| match is_into {
            true => destination.join(name.file_name().unwrap_or_default()),
            false => destination.clone(),
        };
        if self.origins.is_empty() {
            writer.make_directory(&destination)?;
        }
        for origin in &self.origins {
            match origin {
                Origin::Text(name, text) => writer.plain(
                    place(name.as_ref(), is_into),
                    0o644,
                    text.len() as u64,
                    &mut text.as_bytes(),
                )?,
                Origin::Download(_, path)
                    if self.unpacks.1
                        && writer.unpack(File::open(path).cannot("read a download")?, &destination)? => {}
                Origin::Download(name, path) => {
                    let mut file = File::open(path).cannot("read a download")?;
                    writer.plain(
                        place(name.as_ref(), is_into),
                        0o600,
                        file.metadata().cannot("read a download")?.len(),
                        &mut file,
                    )?;
                }
                Origin::Files(source, written) => {
                    let chosen = source.select(written)?;
                    let pivot = normalize(
                        &Path::new("/").join(written.rsplit_once("/./").map_or("", |(above, _)| above)),
                    );
                    for (named, real) in chosen.iter().filter(|(named, _)| {
                        !self.excluded.covers(named.file_name().unwrap_or_default().as_ref())
                    }) {
                        let archive = source.root.open(real).ok().filter(|_| self.unpacks.0);
                        if self.keeps_parents {
                            let kept: PathBuf = named.iter().skip(pivot.iter().count() - 1).collect();
                            writer.entry(source, real, &paths::join(&destination, &kept), Path::new(""))?;
                        } else if source.root.is_directory(real) {
                            writer.directory(source, real, &destination)?;
                        } else if !archive.map_or(Ok(false), |file| writer.unpack(file, &destination))? {
                            writer.entry(
                                source,
                                real,
                                &place(named, is_into || chosen.len() > 1),
                                Path::new(""),
                            )?;
                        }
                    }
                }
            }
        }
        writer.packer.finish()
    }
}

impl Writer<'_> {
    /// Other tools would give a directory that the layer does not describe to root.
    fn make_directory(&mut self, real: &Path) -> Result<()> {
        let Some(parent) = real.parent().filter(|_| !self.written.contains(real)) else { return Ok(()) };
        self.make_directory(parent)?;
        let Copy { image, map, owner, .. } = self.copy;
        let there = image
            .with(real, |slot, stat| Member::of(slot, stat, real.to_owned(), *map))
            .transpose()
            .cannot_on("read", real)?;
        let member = there.flatten().map_or_else(
            || Member::directory(real.to_owned(), owner.unwrap_or_default()),
            |(member, _)| member,
        );
        if member.kind != Kind::Directory {
            return Err(Error::new(format!("/{} is not a directory in the image", text::path(real)))
                .fix("choose another destination"));
        }
        let member = self.begin(member)?;
        self.packer.add(&member, None)
    }

    fn begin(&mut self, mut member: Member) -> Result<Member> {
        member.path.parent().map_or(Ok(()), |parent| self.make_directory(parent))?;
        self.written
            .extend(matches!(member.kind, Kind::Directory | Kind::Symlink(_)).then(|| member.path.clone()));
        member.modified = if self.has_times { member.modified } else { Time::default() };
        Ok(member)
    }

    /// With the step's owner and mode. A directory goes where a link to one leads, as `/lib` often is.
    fn adjust(&mut self, mut member: Member) -> Result<Member> {
        let (Copy { image, owner, mode, .. }, is_directory) = (self.copy, member.kind == Kind::Directory);
        member.owner = owner.unwrap_or(member.owner);
        if let Some(mode) = mode.as_ref().filter(|_| !matches!(member.kind, Kind::Symlink(_))) {
            member.mode = parse_mode(mode, member.mode, is_directory)?;
        }
        let followed = image
            .resolve(&member.path)
            .ok()
            .filter(|real| is_directory && real.file_name().is_some() && image.is_directory(real));
        member.path = followed
            .map_or_else(|| image.resolve_parent(&member.path), Ok)
            .cannot_on("follow", &member.path)?;
        self.begin(member)
    }

    fn plain(&mut self, path: PathBuf, mode: u32, size: u64, content: &mut dyn Read) -> Result<()> {
        let member =
            self.adjust(Member { kind: Kind::File(size), mode, ..Member::directory(path, Ids::ROOT) })?;
        self.packer.add(&member, Some(content))
    }

    /// What is in it goes to `to`, which stays as it is if the image has it.
    fn directory(&mut self, source: &Source, real: &Path, to: &Path) -> Result<()> {
        if real.file_name().is_some()
            && to.file_name().is_some()
            && !self.copy.image.has(to)
            && !self.written.contains(to)
        {
            return self.entry(source, real, to, Path::new(""));
        }
        self.make_directory(to).and_then(|()| self.contents(source, real, to, Path::new("")))
    }

    /// `inner` is its path from what the step named.
    fn contents(&mut self, source: &Source, real: &Path, to: &Path, inner: &Path) -> Result<()> {
        if inner.iter().count() > tree::MAX_DEPTH {
            return Err(Error::new(format!("{} is nested over {} deep", text::path(real), tree::MAX_DEPTH)));
        }
        let names = source.root.names(real).cannot_on("read", real)?;
        let mut wanted = names
            .iter()
            .filter(|name| !self.copy.excluded.covers(&inner.join(name)) && source.shows(&real.join(name)));
        wanted.try_for_each(|name| self.entry(source, &real.join(name), &to.join(name), &inner.join(name)))
    }

    fn entry(&mut self, source: &Source, real: &Path, to: &Path, inner: &Path) -> Result<()> {
        let found = source.root.with(real, |slot, stat| {
            Member::of(slot, stat, to.to_owned(), source.map).map(|found| found.zip(Some(*stat)))
        });
        let Some(((member, mut content), stat)) = found.transpose().cannot_on("read", real)?.flatten() else {
            return Ok(());
        };
        if to.file_name().is_none() {
            return self.contents(source, real, to, inner);
        }
        let member = self.adjust(member)?;
        match (&member.kind, source.withheld.get(real)) {
            (Kind::Directory, _) => {
                self.packer.add(&member, None).and_then(|()| self.contents(source, real, &member.path, inner))
            }
            (Kind::File(_), Some(Some(scrubbed))) => self
                .packer
                .add(&Member { kind: Kind::File(scrubbed.len() as u64), ..member }, Some(&mut &scrubbed[..])),
            _ => self.packer.add_file(member, &stat, content.as_mut().map(|file| file as _)),
        }
    }

    /// False if it is no archive.
    fn unpack(&mut self, file: File, to: &Path) -> Result<bool> {
        let Ok(plain) = decompressed(file) else { return Ok(false) };
        let mut archive = Archive::new(BufReader::with_capacity(PIECE, plain), self.copy.limit);
        let Ok(mut next @ Some(_)) = archive.next_member() else { return Ok(false) };
        self.make_directory(to)?;
        while let Some(mut member) = next {
            if let Kind::Link(target) = &mut member.kind {
                *target = self.copy.image.resolve_parent(&to.join(&target)).cannot_on("follow", &target)?;
            }
            if member.kind != Kind::Device && member.path.file_name().is_some() {
                let member = self.adjust(Member { path: to.join(&member.path), ..member })?;
                self.packer.add(&member, Some(&mut archive))?;
            }
            next = archive.next_member()?;
        }
        Ok(true)
    }
}
