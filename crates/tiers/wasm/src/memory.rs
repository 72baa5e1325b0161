//! Keeps the memory of all instances together within the sandbox's `--memory`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use gabion_light::Process;
use wasmtime::{ResourceLimiter, Result};

/// Counts one instance's memories and tables against the sandbox's limit, until it is dropped.
pub struct MemoryLimiter {
    pub process: Arc<Process>,
    used_by_all: Arc<AtomicU64>,
    used: u64,
}

impl MemoryLimiter {
    pub fn new(process: &Arc<Process>, used_by_all: &Arc<AtomicU64>) -> Self {
        Self { process: process.clone(), used_by_all: used_by_all.clone(), used: 0 }
    }

    /// Decides whether a memory or a table may grow. Its sizes are in elements of `unit` bytes. Growth past
    /// its own `maximum` only fails, but growth past the sandbox's limit ends the command, as Linux would.
    fn grow(&mut self, current: usize, desired: usize, maximum: Option<usize>, unit: usize) -> Result<bool> {
        if maximum.is_some_and(|maximum| desired > maximum) {
            return Ok(false);
        }
        let more = desired.saturating_sub(current).saturating_mul(unit) as u64;
        let limit = self.process.sandbox.config.memory;
        let add = |used: u64| used.checked_add(more).filter(|total| *total <= limit);
        if self.used_by_all.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_err() {
            return Err(self.process.end_for_memory().into());
        }
        self.used += more;
        Ok(true)
    }
}

impl ResourceLimiter for MemoryLimiter {
    fn memory_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> Result<bool> {
        self.grow(current, desired, maximum, 1)
    }

    fn table_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> Result<bool> {
        self.grow(current, desired, maximum, size_of::<usize>())
    }

    /// Limits the number of memories, because each takes 4 GiB of the address space that all commands share.
    fn memories(&self) -> usize {
        32
    }
}

impl Drop for MemoryLimiter {
    fn drop(&mut self) {
        self.used_by_all.fetch_sub(self.used, Ordering::Relaxed);
    }
}
