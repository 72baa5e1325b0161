//! The start of a git push: the refs that it would change. `gitprotocol-pack(5)` has the format.

use gabion_policy::RefUpdate;
use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Frame};

const LARGEST_START: usize = 1 << 20;
/// A refusal gives its reason for this many refs.
const MOST_EXPLAINED: usize = 32;
const MALFORMED: &str = "it is not a push as git sends one";

#[derive(Default)]
pub struct Push {
    pub updates: Vec<RefUpdate>,
    capabilities: Vec<String>,
}

impl Push {
    /// Also returns what it has read of `body`. The error says why the push cannot be judged.
    pub async fn read(body: &mut (impl Body<Data = Bytes> + Unpin)) -> Result<(Self, Bytes), &'static str> {
        let (mut push, mut start, mut parsed) = (Self::default(), Vec::new(), 0);
        loop {
            match packet(&start[parsed..])? {
                Some(None) => break,
                Some(Some(line)) => parsed += push.take(line).map(|()| 4 + line.len())?,
                None if start.len() > LARGEST_START => return Err("its list of refs is over 1 MiB"),
                None => {
                    let frame = body.frame().await.and_then(Result::ok).ok_or(MALFORMED)?;
                    start.extend(frame.into_data().map_err(|_| MALFORMED)?);
                }
            }
        }
        // Git sends an empty push to try its login. A server could read on after it.
        if push.updates.is_empty() && (start.len() > parsed + 4 || body.frame().await.is_some_and(has_data)) {
            return Err(MALFORMED);
        }
        Ok((push, start.into()))
    }

    fn take(&mut self, line: &[u8]) -> Result<(), &'static str> {
        let line = std::str::from_utf8(line.strip_suffix(b"\n").unwrap_or(line)).map_err(|_| MALFORMED)?;
        let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        if capabilities.contains("push-options") {
            return Err("push options can make a server merge, so they are not passed on");
        }
        if self.updates.is_empty() {
            self.capabilities = capabilities.split(' ').map(str::to_owned).collect();
        }
        let is_id =
            |id: &str| [40, 64].contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        match command.split(' ').collect::<Vec<_>>()[..] {
            ["push-cert"] => Err("a signed push cannot be checked"),
            ["shallow", id] if is_id(id) && command == line => Ok(()),
            [old, new, name] if is_id(old) && is_id(new) && old.len() == new.len() && is_ref(name) => {
                self.updates.push(RefUpdate {
                    name: name.to_owned(),
                    is_deletion: new.bytes().all(|digit| digit == b'0'),
                });
                Ok(())
            }
            _ => Err(MALFORMED),
        }
    }

    /// The report with which a server would refuse it, and which git shows. `None` if it wants none.
    pub fn rejection(&self, reason: &str) -> Option<Vec<u8>> {
        let has = |start: &str| self.capabilities.iter().any(|capability| capability.starts_with(start));
        let framed = |bytes: &[u8]| [format!("{:04x}", bytes.len() + 4).as_bytes(), bytes].concat();
        let refusals = self.updates.iter().enumerate().map(|(index, update)| {
            format!(
                "ng {} gabion: {}\n",
                update.name,
                if index < MOST_EXPLAINED { reason } else { "likewise" }
            )
        });
        let lines = std::iter::once("unpack ok\n".to_owned()).chain(refusals);
        let mut report: Vec<u8> = lines.flat_map(|line| framed(line.as_bytes())).chain(*b"0000").collect();
        if has("side-band") {
            report = report
                .chunks(995)
                .flat_map(|piece| framed(&[&[1], piece].concat()))
                .chain(*b"0000")
                .collect();
        }
        has("report-status").then_some(report)
    }
}

fn has_data<E>(frame: Result<Frame<Bytes>, E>) -> bool {
    frame.map_or(true, |frame| frame.data_ref().is_none_or(|data| !data.is_empty()))
}

fn is_ref(name: &str) -> bool {
    let is_part = |part: &str| !part.is_empty() && !part.starts_with('.');
    name.starts_with("refs/")
        && name.len() <= 1024
        && name.split('/').all(is_part)
        && !name.contains("..")
        && !name.contains(|character: char| character.is_control() || "~^:?*[\\".contains(character))
}

/// `None` until it is whole, and then `None` for the packet that ends a list.
fn packet(bytes: &[u8]) -> Result<Option<Option<&[u8]>>, &'static str> {
    let Some(digits) = bytes.first_chunk::<4>() else { return Ok(None) };
    let length = digits
        .iter()
        .try_fold(0, |length, digit| Some(length * 16 + char::from(*digit).to_digit(16)? as usize));
    match length.ok_or(MALFORMED)? {
        0 => Ok(Some(None)),
        1..=4 => Err(MALFORMED),
        length => Ok(bytes.get(4..length).map(Some)),
    }
}
