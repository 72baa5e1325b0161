//! Holds all instances together to the sandbox's `--memory`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use gabion_light::Process;
use wasmtime::{ResourceLimiter, Result};

pub struct Allowance {
    pub process: Arc<Process>,
    used_by_all: Arc<AtomicU64>,
    used: u64,
}

impl Allowance {
    pub fn new(process: &Arc<Process>, used_by_all: &Arc<AtomicU64>) -> Self {
        Self { process: process.clone(), used_by_all: used_by_all.clone(), used: 0 }
    }

    /// What a memory's own type forbids only fails. What the sandbox's limit does ends the command, as Linux would.
    fn grow(
        &mut self,
        (current, desired, maximum): (usize, usize, Option<usize>),
        unit: usize,
    ) -> Result<bool> {
        if maximum.is_some_and(|maximum| desired > maximum) {
            return Ok(false);
        }
        let (more, limit) =
            (desired.saturating_sub(current).saturating_mul(unit) as u64, self.process.sandbox.brief.memory);
        let fits = |used: u64| used.checked_add(more).filter(|total| *total <= limit);
        self.used_by_all
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, fits)
            .map_err(|_| self.process.end_for_memory())?;
        self.used += more;
        Ok(true)
    }
}

impl ResourceLimiter for Allowance {
    fn memory_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> Result<bool> {
        self.grow((current, desired, maximum), 1)
    }

    fn table_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> Result<bool> {
        self.grow((current, desired, maximum), size_of::<usize>())
    }

    /// Each takes 4 GiB of the addresses that all commands share.
    fn memories(&self) -> usize {
        32
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.used_by_all.fetch_sub(self.used, Ordering::Relaxed);
    }
}
