//! Reads a `multipart/form-data` body as it arrives. The usual library is not used, because it puts no bound on a
//! part's headers, or on how much it buffers.

use gabion_http::{Failure, Outcome, Request};
use memchr::memmem;

const MAX_HEAD_SIZE: usize = 16 * 1024;

/// A form that is being read. Call [`Self::next_part`], and then [`Self::chunk`] until that part ends.
pub struct Form<'a> {
    request: &'a mut Request,
    /// The boundary, with the line break before it.
    boundary: Vec<u8>,
    unread: Vec<u8>,
    is_in_part: bool,
}

pub struct Part {
    pub name: String,
    pub file_name: Option<String>,
}

fn malformed(reason: &str) -> Failure {
    Failure::invalid(format!("the form is malformed: {reason}"))
}

/// Returns the value of a parameter in a header such as `form-data; name="file"`.
fn parameter(header: &str, wanted: &str) -> Option<String> {
    let mut rest = header.split_once(';')?.1;
    loop {
        let (name, after) = rest.split_once('=')?;
        let mut value = String::new();
        if let Some(quoted) = after.strip_prefix('"') {
            let mut characters = quoted.chars();
            loop {
                match characters.next()? {
                    '"' => break,
                    // Browsers' encoders leave a backslash as it is, and others double it.
                    '\\' if characters.as_str().starts_with('\\') => value.extend(characters.next()),
                    character => value.push(character),
                }
            }
            rest = characters.as_str();
        } else {
            let end = after.find(';').unwrap_or(after.len());
            value = after[..end].trim().to_owned();
            rest = &after[end..];
        }
        if name.trim_matches([';', ' ', '\t']).eq_ignore_ascii_case(wanted) {
            return Some(value);
        }
    }
}

impl<'a> Form<'a> {
    pub fn new(request: &'a mut Request) -> Outcome<Self> {
        let boundary = request.header("content-type").and_then(|kind| parameter(kind, "boundary"));
        let boundary = boundary
            .filter(|text| (1..=200).contains(&text.len()))
            .ok_or_else(|| malformed("it has no boundary"))?;
        Ok(Self {
            request,
            boundary: format!("\r\n--{boundary}").into_bytes(),
            unread: b"\r\n".to_vec(),
            is_in_part: true,
        })
    }

    async fn read_more(&mut self) -> Outcome<()> {
        let chunk = self.request.chunk().await?.ok_or_else(|| malformed("it ends early"))?;
        self.unread.extend(chunk);
        Ok(())
    }

    /// Moves on to the next part, and returns `None` at the end of the form.
    pub async fn next_part(&mut self) -> Outcome<Option<Part>> {
        let mut skipped = 0;
        while let Some(chunk) = self.chunk().await? {
            skipped += chunk.len();
            if skipped > MAX_HEAD_SIZE {
                return Err(malformed("it does not start with its boundary"));
            }
        }
        loop {
            if self.unread.starts_with(b"--") {
                return Ok(None);
            }
            let mut headers = [httparse::EMPTY_HEADER; 16];
            let head = self.unread.get(2..).unwrap_or_default();
            let parsed = httparse::parse_headers(head, &mut headers)
                .map_err(|_| malformed("a part has a bad header"))?;
            if let httparse::Status::Complete((length, headers)) = parsed {
                let disposition =
                    headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-disposition"));
                let disposition = disposition
                    .map(|header| String::from_utf8_lossy(header.value).into_owned())
                    .unwrap_or_default();
                let unescape =
                    |name: String| name.replace("%22", "\"").replace("%0A", "\n").replace("%0D", "\r");
                self.unread.drain(..2 + length);
                self.is_in_part = true;
                let name = parameter(&disposition, "name").unwrap_or_default();
                return Ok(Some(Part { name, file_name: parameter(&disposition, "filename").map(unescape) }));
            }
            if self.unread.len() > MAX_HEAD_SIZE {
                return Err(malformed("a part's headers are over 16 KiB"));
            }
            self.read_more().await?;
        }
    }

    /// Returns the next chunk of the current part, or `None` at its end.
    pub async fn chunk(&mut self) -> Outcome<Option<Vec<u8>>> {
        while self.is_in_part {
            let boundary_start = memmem::find(&self.unread, &self.boundary);
            let length = boundary_start.unwrap_or(self.unread.len().saturating_sub(self.boundary.len()));
            if length > 0 {
                let rest = self.unread.split_off(length);
                return Ok(Some(std::mem::replace(&mut self.unread, rest)));
            }
            if boundary_start.is_some() {
                self.unread.drain(..self.boundary.len());
                self.is_in_part = false;
            } else {
                self.read_more().await?;
            }
        }
        Ok(None)
    }
}
