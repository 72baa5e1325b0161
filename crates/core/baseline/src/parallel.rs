//! Spreads work on many files over a few threads.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

const MAX_THREADS: usize = 8;

/// Calls `work` on each of `items`, and returns the results in the same order. It stops at the first error.
///
/// It starts one thread for each `items_per_thread` beyond the first, so that a small project starts none. The flag that
/// `work` gets is true on the calling thread.
pub(crate) fn map<T: Sync, R: Send, E: Send>(
    items: &[T],
    items_per_thread: usize,
    work: impl Fn(&T, bool) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let threads = (items.len() / items_per_thread).min(MAX_THREADS);
    if threads < 2 {
        return items.iter().map(|item| work(item, true)).collect();
    }
    let cores = rustix::thread::sched_getaffinity(None).map_or(1, |cores| cores.count() as usize);
    let next = AtomicUsize::new(0);
    let has_failed = AtomicBool::new(false);
    let work_until_done = |is_caller: bool| {
        let mut done = Vec::new();
        while !has_failed.load(Ordering::Relaxed) {
            let position = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(position) else { break };
            let result = work(item, is_caller);
            has_failed.fetch_or(result.is_err(), Ordering::Relaxed);
            done.push((position, result));
        }
        done
    };
    let mut done = std::thread::scope(|scope| {
        let mut helpers = Vec::new();
        for _ in 1..threads.min(cores) {
            // If a thread cannot be started, the others do its share.
            if let Ok(helper) = std::thread::Builder::new().spawn_scoped(scope, || work_until_done(false)) {
                helpers.push(helper);
            }
        }
        let mut done = work_until_done(true);
        for helper in helpers {
            match helper.join() {
                Ok(results) => done.extend(results),
                Err(panic) => std::panic::resume_unwind(panic),
            }
        }
        done
    });
    done.sort_unstable_by_key(|(position, _)| *position);
    done.into_iter().map(|(_, result)| result).collect()
}
