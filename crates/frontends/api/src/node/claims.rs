//! Remembers which node each create went to, so that a retry goes there too. The claims are also in a file, one on
//! each line, so that they survive a restart.

use std::collections::HashMap;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use gabion_base::{Time, lock};
use gabion_protocol::wire::Claim;
use gabion_store::Store;

use crate::records::json_table;

/// A claim lasts as long as a node remembers its reply.
pub const CLAIMED_FOR: Duration = Duration::from_secs(600);
const MAX_CLAIMS: usize = 100_000;

pub struct Claims {
    path: PathBuf,
    /// By attempt: the tag of the node, and the time of the claim.
    all: Mutex<HashMap<String, (String, Time)>>,
}

fn format_line(attempt: &str, tag: &str, since: Time) -> String {
    format!("{attempt} {tag} {}\n", since.0)
}

impl Claims {
    pub fn load(store: &Store) -> Self {
        let directory = store.serve_path().join("cluster");
        let _ = json_table::make_directory(&directory);
        let path = directory.join("claims");
        let parse = |line: &str| {
            let (attempt, rest) = line.split_once(' ')?;
            let (tag, since) = rest.split_once(' ')?;
            Some((attempt.to_owned(), (tag.to_owned(), Time(since.parse().ok()?))))
        };
        let all = std::fs::read_to_string(&path).unwrap_or_default().lines().filter_map(parse).collect();
        let claims = Self { path, all: Mutex::new(all) };
        claims.expire(&mut lock(&claims.all), CLAIMED_FOR);
        claims
    }

    /// Drops the claims that are older than `age`, and rewrites the file.
    fn expire(&self, all: &mut HashMap<String, (String, Time)>, age: Duration) {
        let now = Time::now();
        all.retain(|_, (_, since)| now.since(*since) < age);
        let text: String =
            all.iter().map(|(attempt, (tag, since))| format_line(attempt, tag, *since)).collect();
        let _ = gabion_store::write_atomically(&self.path, text.as_bytes());
    }

    /// Returns the node that an earlier attempt went to, unless that has refused it. Otherwise it records the
    /// proposed node.
    pub fn settle(&self, Claim { attempt, proposed, refused }: Claim) -> Option<String> {
        let mut all = lock(&self.all);
        let now = Time::now();
        if all.len() >= MAX_CLAIMS {
            let oldest = all.values().map(|(_, since)| now.since(*since)).max().unwrap_or_default();
            self.expire(&mut all, CLAIMED_FOR.min(oldest / 2));
        }
        let earlier = all.get(&attempt).map(|(tag, _)| tag.clone()).filter(|tag| !refused.contains(tag));
        if earlier.is_none() && !proposed.is_empty() {
            // A failure to write is ignored, since the other witness has the claim too.
            if let Ok(mut file) = std::fs::File::options().append(true).open(&self.path) {
                let _ = file.write_all(format_line(&attempt, &proposed, now).as_bytes());
            }
            all.insert(attempt, (proposed, now));
        }
        earlier
    }
}
