//! Keeps the size of a directory within a limit while uploads write to it, whoever else writes to it meanwhile.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use gabion_base::lock;
use gabion_engine::disk_charge_of;
use gabion_http::{Failure, Outcome};
use gabion_policy::units::show_size;

/// A directory is measured again after this many bytes at most.
const MAX_CREDIT: u64 = 256 << 20;

/// The credit of each directory: how many bytes its uploads may write together before it is measured again.
#[derive(Default)]
pub struct Meters(Mutex<HashMap<PathBuf, Weak<Mutex<u64>>>>);

/// Meters one upload.
pub struct Meter {
    directory: PathBuf,
    limit: u64,
    /// What the directory is called in the message of a refusal.
    what: &'static str,
    credit: Arc<Mutex<u64>>,
}

impl Meters {
    /// Starts to meter an upload. It refuses at once if `expected` more bytes would not fit.
    pub fn open(&self, directory: &Path, limit: u64, what: &'static str, expected: u64) -> Outcome<Meter> {
        let credit = {
            let mut all = lock(&self.0);
            all.retain(|_, credit| credit.strong_count() > 0);
            let credit = all.get(directory).and_then(Weak::upgrade).unwrap_or_default();
            all.insert(directory.to_owned(), Arc::downgrade(&credit));
            credit
        };
        let meter = Meter { directory: directory.to_owned(), limit, what, credit };
        tokio::task::block_in_place(|| meter.measure(&mut lock(&meter.credit), expected))?;
        Ok(meter)
    }
}

impl Meter {
    /// Measures the directory and renews the credit. It fails if `needed` more bytes would not fit.
    fn measure(&self, credit: &mut u64, needed: u64) -> Outcome<()> {
        let room = self.limit.checked_sub(disk_charge_of(std::slice::from_ref(&self.directory)));
        *credit = room.unwrap_or(0).min(MAX_CREDIT);
        if room.is_none_or(|room| room < needed) {
            return Err(Failure::no_space(format!("{} would be over {}", self.what, show_size(self.limit))));
        }
        Ok(())
    }

    /// Calls `write` to add `length` bytes, if they fit. It may block on the disk.
    pub fn spend(&self, length: usize, write: impl FnOnce() -> Outcome<()>) -> Outcome<()> {
        let mut credit = lock(&self.credit);
        if *credit < length as u64 {
            self.measure(&mut credit, length as u64)?;
        }
        *credit = credit.saturating_sub(length as u64);
        write()
    }
}
