//! Reads single objects through a scratch repository.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Stdio};

use gabion_base::{Context, Error, Result};

use crate::git_scratch::ScratchRepository;

const MAX_SIZE: u64 = 64 << 20;

/// One of git's objects.
pub struct Object {
    pub is_blob: bool,
    pub content: Vec<u8>,
}

/// One run of git that reads any number of objects.
pub struct ObjectReader {
    child: Child,
    requests: ChildStdin,
    responses: BufReader<ChildStdout>,
}

impl ObjectReader {
    /// Reads the file at `path` in a commit, or `None` if it has none there.
    pub fn read_file(&mut self, commit: &str, path: &Path) -> Result<Option<Vec<u8>>> {
        Ok(self.read_path(commit, path)?.filter(|object| object.is_blob).map(|object| object.content))
    }

    /// Whether a commit has a directory at `path`.
    pub fn has_directory(&mut self, commit: &str, path: &Path) -> Result<bool> {
        Ok(self.read_path(commit, path)?.is_some_and(|object| !object.is_blob))
    }

    fn read_path(&mut self, commit: &str, path: &Path) -> Result<Option<Object>> {
        let path = path.as_os_str().as_encoded_bytes();
        // Git reads one name from each line.
        if path.contains(&b'\n') || path.ends_with(b"\r") {
            return Ok(None);
        }
        self.request(&[commit.as_bytes(), b":", path].concat()).cannot("read a committed file")
    }

    /// Returns `None` for an object that is missing, as in a blobless clone, or too large to read.
    pub fn read(&mut self, id: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.read_object(id)?.map(|object| object.content))
    }

    /// Like [`Self::read`], but also returns `None` for an object that is no blob, and after an error.
    pub fn read_blob(&mut self, id: &str) -> Option<Vec<u8>> {
        let object = self.read_object(id).ok()??;
        if object.is_blob { Some(object.content) } else { None }
    }

    pub fn read_object(&mut self, id: &str) -> Result<Option<Object>> {
        self.request(id.as_bytes()).cannot(&format!("read the git object {id}"))
    }

    fn request(&mut self, name: &[u8]) -> io::Result<Option<Object>> {
        let mut header = Vec::new();
        self.requests.write_all(&[name, b"\n"].concat())?;
        self.responses.read_until(b'\n', &mut header)?;
        if header.ends_with(b" missing\n") || header.ends_with(b" submodule\n") {
            return Ok(None);
        }
        let header = String::from_utf8_lossy(&header);
        let (kind, size) = header.trim_end().split_once(' ').unwrap_or_default();
        let size: u64 = size.parse().map_err(|_| io::Error::other("it is damaged"))?;
        // A line break follows the content.
        let mut content = self.responses.by_ref().take(size + 1);
        if size > MAX_SIZE {
            io::copy(&mut content, &mut io::sink())?;
            return Ok(None);
        }
        let mut bytes = vec![0; size as usize + 1];
        content.read_exact(&mut bytes)?;
        bytes.pop();
        Ok(Some(Object { is_blob: kind == "blob", content: bytes }))
    }
}

/// One run of git that tells the sizes of objects, without reading them.
pub(crate) struct ObjectSizes(ObjectReader);

impl ObjectSizes {
    /// Returns `None` for an object that is missing or is no blob, and after an error.
    pub fn of_blob(&mut self, id: &str) -> Option<u64> {
        let mut answer = String::new();
        self.0.requests.write_all(format!("{id}\n").as_bytes()).ok()?;
        self.0.responses.read_line(&mut answer).ok()?;
        answer.strip_prefix("blob ")?.trim_end().parse().ok()
    }
}

impl Drop for ObjectReader {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl ScratchRepository {
    /// Starts a run of git that reads this repository's objects.
    pub fn objects(&self) -> Result<ObjectReader> {
        self.start_cat_file("--batch=%(objecttype) %(objectsize)")
    }

    /// Starts a run of git that tells the sizes of this repository's objects.
    pub(crate) fn object_sizes(&self) -> Result<ObjectSizes> {
        Ok(ObjectSizes(self.start_cat_file("--batch-check=%(objecttype) %(objectsize)")?))
    }

    fn start_cat_file(&self, mode: &str) -> Result<ObjectReader> {
        let mut command = self.command(&["cat-file", mode]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().cannot("run git")?;
        let (Some(requests), Some(responses)) = (child.stdin.take(), child.stdout.take()) else {
            return Err(Error::new("cannot talk to git"));
        };
        Ok(ObjectReader { child, requests, responses: BufReader::new(responses) })
    }
}
