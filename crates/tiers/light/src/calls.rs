//! Answers the API's file calls. Unlike the other tiers' guest, it supports neither watches nor metadata.

use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use gabion_base::channel::frame;
use gabion_base::confined::normalize_from_root;
use gabion_guest::calls::{Action, Answer, Call, Entry, MAX_LISTED_ENTRIES};
use rustix::io::Errno;

use crate::Process;
use crate::files::{Files, FinalLink, OFlags};

const BUFFER_SIZE: usize = 128 * 1024;

/// The state for answering one call.
struct CallHandler<'a> {
    process: &'a Process,
    files: &'a Files,
    out: BufWriter<&'a Process>,
}

/// Carries out `call`, and writes the answer to the process's standard output.
pub fn answer(process: &Process, call: &Call) -> io::Result<()> {
    let mut handler = CallHandler { process, files: process.files(), out: BufWriter::new(process) };
    let path = handler.resolve(&call.path);
    if let Err(error) = handler.perform(&path, &call.action) {
        // An error without a number cannot be sent as an answer. See `send_file`.
        let Some(errno) = error.raw_os_error() else { return Err(error) };
        handler.send(&Answer::Failed { errno, path: path.to_string_lossy().into_owned() })?;
    }
    handler.out.flush()
}

impl CallHandler<'_> {
    /// Returns the absolute form of a path of the call's.
    fn resolve(&self, path: &str) -> PathBuf {
        let home = &self.process.sandbox.config.usual.directory;
        normalize_from_root(&home.join(Path::new(path).strip_prefix("~").unwrap_or(path.as_ref())))
    }

    fn send(&mut self, answer: &Answer) -> io::Result<()> {
        self.out.write_all(&frame(answer)?)
    }

    fn describe(&self, path: &Path) -> rustix::io::Result<Entry> {
        let info = self.files.stat(path, FinalLink::NoFollow)?;
        let user = &self.process.sandbox.config.user;
        let link = self.files.link_target(path).ok().map(|target| {
            let is_directory = self.files.stat(path, FinalLink::Follow).ok().map(|info| info.is_directory());
            (target.to_string_lossy().into_owned(), is_directory)
        });
        Ok(Entry {
            path: path.to_string_lossy().into_owned(),
            mode: info.kind.as_raw_mode() | info.mode,
            size: info.size,
            owner: user.clone(),
            group: user.clone(),
            modified: info.modified,
            link,
            metadata: Vec::new(),
        })
    }

    fn send_entry(&mut self, path: &Path) -> io::Result<()> {
        self.send(&Answer::Entry(self.describe(path)?))
    }

    fn make_parents(&self, path: &Path) -> rustix::io::Result<()> {
        let Some(parent) = path.parent() else { return Ok(()) };
        match self.files.make_directories(parent) {
            Err(Errno::EXIST) => Err(Errno::NOTDIR),
            result => result,
        }
    }

    fn perform(&mut self, path: &Path, action: &Action) -> io::Result<()> {
        match action {
            Action::Stat => self.send_entry(path)?,
            Action::MakeDirectory => {
                if self.files.stat(path, FinalLink::Follow).is_ok_and(|info| !info.is_directory()) {
                    return Err(Errno::NOTDIR.into());
                }
                self.make_parents(path)?;
                self.files.make_directory(path)?;
                self.send_entry(path)?;
            }
            Action::MoveTo(destination) => {
                let destination = self.resolve(destination);
                self.files.stat(path, FinalLink::NoFollow)?;
                self.make_parents(&destination)?;
                self.files.move_anywhere(path, &destination)?;
                self.send_entry(&destination)?;
            }
            Action::Remove => match self.files.remove_all(path) {
                Err(Errno::NOENT | Errno::NOTDIR) => {}
                removed => removed?,
            },
            Action::List { depth } => {
                let mut found = Vec::new();
                self.walk(path, *depth, &mut found)?;
                // A file may have gone meanwhile, and is then left out.
                let entries: Vec<Entry> = found.iter().filter_map(|path| self.describe(path).ok()).collect();
                for entry in entries {
                    self.send(&Answer::Entry(entry))?;
                }
            }
            Action::Read => return self.send_file(path),
            Action::Write(metadata) if metadata.is_empty() => self.receive_file(path)?,
            Action::Write(_) | Action::Watch { .. } => return Err(Errno::OPNOTSUPP.into()),
        }
        self.send(&Answer::Done)
    }

    /// Adds the paths below `directory` to `found`, down to `depth` levels.
    fn walk(&self, directory: &Path, depth: u32, found: &mut Vec<PathBuf>) -> rustix::io::Result<()> {
        for (name, info) in self.files.list(directory)? {
            if found.len() >= MAX_LISTED_ENTRIES {
                return Err(Errno::TOOBIG);
            }
            found.push(directory.join(&name));
            if info.is_directory() && depth > 1 {
                self.walk(&directory.join(name), depth - 1, found)?;
            }
        }
        Ok(())
    }

    fn send_file(&mut self, path: &Path) -> io::Result<()> {
        let file = self.files.open(path, OFlags::RDONLY)?;
        let size = file.stat()?.size;
        let mut buffer = vec![0; BUFFER_SIZE];
        self.send(&Answer::Entry(Entry { size, ..self.describe(path)? }))?;
        let mut offset = 0;
        while offset < size {
            let length = BUFFER_SIZE.min((size - offset) as usize);
            // The error is wrapped so that it is not sent as an answer, because what follows the entry would
            // be taken for the file's bytes.
            let count = file.read_at(&mut buffer[..length], offset).map_err(io::Error::other)?;
            if count == 0 {
                break;
            }
            offset += count as u64;
            self.out.write_all(&buffer[..count])?;
        }
        Ok(())
    }

    fn receive_file(&mut self, path: &Path) -> io::Result<()> {
        self.make_parents(path)?;
        let file = self.files.open(path, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
        let mut buffer = vec![0; BUFFER_SIZE];
        while let count @ 1.. = Read::read(&mut self.process, &mut buffer)? {
            self.process.end_if_too_large(file.write_all(&buffer[..count], None))?;
        }
        self.send_entry(path)
    }
}
