//! Many sandboxes at once, through the command line and the API, while processes are killed and the disk fills.
//! `tests/soak` gives it a PID namespace and a disk of its own. A seed fixes what is done, but not the timing.
#![allow(clippy::unwrap_used, clippy::panic)]

mod faults;
mod lives;
mod strays;
#[path = "../support/mod.rs"]
mod support;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use faults::Faults;
use lives::Life;
use strays::Baseline;
use support::World;

const AT_A_TIME: u64 = 50;
/// After so many, the faults pause, and all is checked.
const ROUND: u64 = 250;

fn setting(name: &str) -> u64 {
    std::env::var(name).unwrap_or_else(|_| panic!("tests/soak sets {name}")).parse().unwrap()
}

fn in_parallel<T: Send>(count: u64, work: impl Fn(u64) -> T + Sync) -> Vec<T> {
    let next = AtomicU64::new(0);
    let share = || {
        let turns = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        turns.take_while(|turn| *turn < count).map(&work).collect::<Vec<_>>()
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..AT_A_TIME).map(|_| scope.spawn(share)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    })
}

#[test]
fn kills_and_a_full_disk_lose_nothing_acknowledged_and_leave_nothing_behind() {
    let (total, seed) = (setting("GABION_TEST_SANDBOXES"), setting("GABION_TEST_SEED"));
    let (world, began) = (World::new(), Instant::now());
    world.write("README.md", "a project\n");
    let mut server = world.serve("");
    server.api = server.key(&format!("soak --max-sandboxes {ROUND}"));
    let api = server.api.clone();
    let (baseline, mut faults, mut acknowledged) = (Baseline::take(&world, &server), Faults::new(seed), 0);

    for first in (0..total).step_by(ROUND as usize) {
        let is_over = AtomicBool::new(false);
        let lives = std::thread::scope(|scope| {
            scope.spawn(|| faults.strike_until(&is_over, &world, &mut server));
            let lives = scope.spawn(|| {
                in_parallel(ROUND.min(total - first), |turn| Life::live(&world, &api, seed, first + turn))
            });
            let lives = lives.join();
            is_over.store(true, Ordering::Relaxed);
            lives.unwrap()
        });
        faults.revive(&mut server);
        in_parallel(lives.len() as u64, |turn| lives[turn as usize].check(&world));
        acknowledged += lives.iter().map(Life::writes).sum::<usize>();
        baseline.clean_up_and_compare(&world, &server);
        let done = first + lives.len() as u64;
        println!("{done} sandboxes after {:.0?}: {acknowledged} writes checked; {faults}", began.elapsed());
    }
    assert!(acknowledged as u64 > total / 2, "too little got through for the checks to mean much");
    faults.check_that_each_kind_struck();
}
