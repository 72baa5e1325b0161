//! The tool `tar`, which keeps links, modes and times.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use bashkit::async_trait;
use clap::{ArgGroup, Parser};
use gabion_base::Time;
use gabion_light::files::{Files, FinalLink};
use rustix::fs::FileType;
use tar::{Archive, Builder, EntryType, Header};

use super::compress::Format;
use super::{Tool, ToolCall, ToolResult};

const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// Make, list or unpack an archive
#[derive(Parser)]
#[command(name = "tar", group(ArgGroup::new("action").required(true)))]
pub struct Tar {
    #[arg(short, long, group = "action")]
    create: bool,
    #[arg(short = 'x', long, group = "action")]
    extract: bool,
    #[arg(short = 't', long, group = "action", conflicts_with = "verbose")]
    list: bool,
    #[arg(short, long, default_value = "-")]
    file: String,
    #[arg(short = 'z', long)]
    gzip: bool,
    #[arg(short = 'j', long)]
    bzip2: bool,
    #[arg(short, long)]
    verbose: bool,
    #[arg(short = 'C', long, default_value = ".")]
    directory: String,
    #[arg(short = 'O', long)]
    to_stdout: bool,
    #[arg(long, default_value = "0")]
    strip_components: usize,
    #[arg(long)]
    exclude: Vec<glob::Pattern>,
    names: Vec<String>,
}

impl Tar {
    /// Returns whether `--exclude` covers `name`. A pattern may match any run of the name's components.
    fn excludes(&self, name: &Path) -> bool {
        for ancestor in name.ancestors().map(Path::to_string_lossy) {
            let starts = std::iter::once(0).chain(ancestor.match_indices('/').map(|(at, _)| at + 1));
            for start in starts {
                if self.exclude.iter().any(|pattern| pattern.matches(&ancestor[start..])) {
                    return true;
                }
            }
        }
        false
    }

    /// Prints a member's name if the options ask for that.
    fn report(&self, call: &mut ToolCall<'_>, name: &str) {
        let is_output_taken = self.to_stdout || (self.create && self.file == "-");
        if self.list || (self.verbose && !is_output_taken) {
            call.print_line(name);
        }
    }

    fn pack(&self, call: &mut ToolCall<'_>, root: &Path) -> io::Result<Vec<u8>> {
        let files = call.process.files();
        let mut builder = Builder::new(Vec::new());
        // This has the first name of each file, to which its other names become hard links.
        let mut first_names: HashMap<(u64, u64), String> = HashMap::new();
        let mut pending: Vec<String> = self.names.iter().rev().cloned().collect();
        while let Some(typed) = pending.pop() {
            if self.excludes(Path::new(&typed)) {
                continue;
            }
            let path = root.join(&typed);
            let found = files.stat(&path, FinalLink::NoFollow);
            let info = found.map_err(|errno| {
                io::Error::other(format!("{typed}: {}", crate::files::describe_errno(errno)))
            })?;
            let mut name = typed.trim_matches('/').to_owned();
            let mut content = Vec::new();
            let mut header = Header::new_gnu();
            header.set_mode(info.mode);
            header.set_mtime((info.modified.0 / NANOS_PER_SECOND).max(0) as u64);
            header.set_uid(0);
            header.set_gid(0);
            let mut target = None;
            if info.is_directory() {
                let mut inner: Vec<_> = files.list(&path)?.into_iter().map(|(name, _)| name).collect();
                inner.sort();
                for inner in inner.iter().rev() {
                    pending.push(format!("{}/{}", typed.trim_end_matches('/'), inner.to_string_lossy()));
                }
                name.push('/');
                header.set_entry_type(EntryType::Directory);
            } else if info.kind == FileType::Symlink {
                target = Some(files.link_target(&path)?);
                header.set_entry_type(EntryType::Symlink);
            } else if info.links > 1
                && let Some(first) = first_names.get(&info.identity)
            {
                target = Some(first.into());
                header.set_entry_type(EntryType::Link);
            } else {
                first_names.insert(info.identity, name.clone());
                content = files.read(&path, call.process.sandbox.config.memory)?;
                header.set_entry_type(EntryType::Regular);
            }
            header.set_size(content.len() as u64);
            append(&mut builder, header, &name, target.as_deref(), &content)?;
            self.report(call, &name);
        }
        let archive = builder.into_inner()?;
        if self.gzip {
            Format::Gzip.compress(&archive)
        } else if self.bzip2 {
            Format::Bzip2.compress(&archive)
        } else {
            Ok(archive)
        }
    }

    fn unpack(&self, call: &mut ToolCall<'_>, root: &Path, archive: &[u8]) -> io::Result<()> {
        let files = call.process.files();
        let mut archive = Archive::new(archive);
        let mut unmatched: Vec<&String> = self.names.iter().collect();
        let mut directories = Vec::new();
        for entry in archive.entries()? {
            let mut entry = entry?;
            let name = entry.path()?.into_owned();
            let kind = entry.header().entry_type();
            let is_named = self.names.is_empty() || self.names.iter().any(|wanted| name.starts_with(wanted));
            if kind == EntryType::XGlobalHeader || !is_named || self.excludes(&name) {
                continue;
            }
            unmatched.retain(|wanted| !name.starts_with(wanted));
            self.report(call, &name.to_string_lossy());
            if self.list {
                continue;
            }
            let mut content = Vec::new();
            entry.read_to_end(&mut content)?;
            if self.to_stdout {
                call.output.extend(content);
                continue;
            }
            let Some(path) = self.destination(root, &name)? else { continue };
            let time = Time((entry.header().mtime()? as i64).saturating_mul(NANOS_PER_SECOND));
            let mode = entry.header().mode()? & 0o755;
            if kind == EntryType::Directory {
                files.make_directories(&path)?;
                directories.push((path, mode, time));
            } else {
                let target = entry.link_name()?.unwrap_or_default();
                make_way_for(files, &path)?;
                match kind {
                    EntryType::Symlink => files.make_symlink(&target, &path)?,
                    EntryType::Link => files.make_link(
                        &self.destination(root, &target)?.unwrap_or_default(),
                        FinalLink::NoFollow,
                        &path,
                    )?,
                    EntryType::Regular => {
                        files.write(&path, &content)?;
                        files.set_mode(&path, mode)?;
                    }
                    _ => return Err(io::Error::other(format!("{} is a special file", name.display()))),
                }
                files.set_modified(&path, FinalLink::NoFollow, time)?;
            }
        }
        // Directories get their times last, because making their files changes those.
        for (path, mode, time) in directories {
            files.set_mode(&path, mode)?;
            files.set_modified(&path, FinalLink::Follow, time)?;
        }
        if let Some(name) = unmatched.first() {
            return Err(io::Error::other(format!("{name}: not found in archive")));
        }
        Ok(())
    }

    /// Returns the path to which a member is unpacked, or `None` if `--strip-components` leaves nothing of
    /// its name.
    fn destination(&self, root: &Path, name: &Path) -> io::Result<Option<PathBuf>> {
        if name.components().any(|component| component == Component::ParentDir) {
            return Err(io::Error::other(format!("the name {} has '..' in it", name.display())));
        }
        let components = name.components().filter(|component| *component != Component::RootDir);
        let rest: PathBuf = components.skip(self.strip_components).collect();
        Ok(if rest.as_os_str().is_empty() { None } else { Some(root.join(rest)) })
    }
}

fn append(
    builder: &mut Builder<Vec<u8>>,
    mut header: Header,
    name: &str,
    target: Option<&Path>,
    content: &[u8],
) -> io::Result<()> {
    // Names that fit are put in the header directly. The library would drop the `./` that GNU's tar keeps, and by
    // which a member is named afterwards.
    let target_fits = match target {
        Some(target) => header.set_link_name_literal(target.as_os_str().as_encoded_bytes()).is_ok(),
        None => true,
    };
    if target_fits && let Some(field) = header.as_old_mut().name.get_mut(..name.len()) {
        field.copy_from_slice(name.as_bytes());
        header.set_cksum();
        return builder.append(&header, content);
    }
    match target {
        Some(target) => builder.append_link(&mut header, name, target),
        None => builder.append_data(&mut header, name, content),
    }
}

/// Removes the file at `path`, or makes its parents if there is none.
fn make_way_for(files: &Files, path: &Path) -> io::Result<()> {
    if files.stat(path, FinalLink::NoFollow).is_ok() {
        return Ok(files.remove_file(path)?);
    }
    if let Some(parent) = path.parent() {
        files.make_directories(parent)?;
    }
    Ok(())
}

#[async_trait]
impl Tool for Tar {
    const USAGE_STATUS: i32 = 2;

    async fn run(self, call: &mut ToolCall<'_>) -> ToolResult {
        let failed = |message: String| (2, message);
        let (root, _) = call
            .on_file(&self.directory, |files, path| files.real_path(path, FinalLink::Follow))
            .map_err(failed)?;
        if self.create {
            if self.names.is_empty() {
                return Err(failed("it has no files to put in the archive".to_owned()));
            }
            let archive = self.pack(call, &root).map_err(|cause| failed(cause.to_string()))?;
            call.write(&self.file, &archive).await.map_err(failed)?;
            return Ok(0);
        }
        let mut archive = call.read(&self.file).await.map_err(failed)?;
        if let Some(format) = Format::detect(&archive) {
            let limit = call.process.sandbox.config.memory;
            archive = format.decompress(&archive, limit).map_err(|cause| failed(cause.to_string()))?;
        }
        self.unpack(call, &root, &archive).map_err(|cause| failed(cause.to_string()))?;
        Ok(0)
    }
}
