//! Tells programs that they have only as many cores as the limit on CPU is worth.
//!
//! `nproc` and most runtimes count the cores in their affinity mask. Narrowing the real mask would tie each sandbox to
//! cores that others may be using while the rest are idle. So the guest answers sched_getaffinity(2) with a narrower
//! mask, and the kernel still runs the threads anywhere.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::caller::Caller;

/// The arguments of a `sched_getaffinity`.
pub struct AffinityRequest {
    /// The thread that is asked about, or 0 for the caller.
    pub thread: i32,
    /// The size of the caller's buffer, in bytes.
    pub size: u32,
    pub buffer: u64,
}

/// Writes the first `count` of the thread's cores to the caller's buffer, and returns how many bytes that took. Returns
/// `None` for a call that is left to the kernel.
pub fn answer(
    caller: &Caller,
    request: &AffinityRequest,
    count: usize,
    is_still_waiting: impl FnOnce() -> bool,
) -> Option<u32> {
    const WORD_BITS: usize = u64::BITS as usize;
    let thread = match request.thread {
        0 => caller.id()?,
        other => Pid::from_raw(other.max(0))?,
    };
    let allowed = sched_getaffinity(Some(thread)).ok()?;
    let cores: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).collect();
    if cores.len() <= count {
        return None;
    }
    let mut words = vec![0_u64; cores.last()? / WORD_BITS + 1];
    for core in &cores[..count] {
        words[core / WORD_BITS] |= 1 << (core % WORD_BITS);
    }
    let mask: Vec<u8> = words.into_iter().flat_map(u64::to_ne_bytes).collect();
    let size = request.size as usize;
    if size < mask.len() || !size.is_multiple_of(size_of::<u64>()) {
        return None;
    }
    // The caller's id could pass to another program at any moment. If the call still waits once the memory is open, that
    // memory is the caller's, as seccomp_unotify(2) explains.
    let memory = File::options().write(true).open(caller.proc_path("mem")).ok()?;
    if !is_still_waiting() {
        return None;
    }
    memory.write_all_at(&mask, request.buffer).ok()?;
    Some(mask.len() as u32)
}
