//! What goes wrong.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::fs::FallocateFlags;
use rustix::process::{Pid, Signal};

use crate::strays::{command_line, processes};
use crate::support::server::Server;
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Client,
    Supervisor,
    Guest,
    Server,
    FullDisk,
}

/// Each with its share of the faults.
const MIX: [(Kind, usize); 5] =
    [(Kind::Client, 10), (Kind::Supervisor, 16), (Kind::Guest, 4), (Kind::Server, 1), (Kind::FullDisk, 1)];

pub struct Faults {
    random: fastrand::Rng,
    /// It is shuffled anew when it runs out, so that even a short run has every kind.
    deck: Vec<Kind>,
    struck: BTreeMap<Kind, usize>,
    /// On a busy machine, what was killed takes a while to end, and a guest's supervisor to follow it.
    dying: Vec<u32>,
}

fn kind_of(pid: u32) -> Option<Kind> {
    match command_line(pid).iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["gabion-guest"] => Some(Kind::Guest),
        [title] if title.starts_with("gabion ") => Some(Kind::Supervisor),
        [program, command, ..] if *GABION == *program && command != "serve" => Some(Kind::Client),
        _ => None,
    }
}

impl Faults {
    pub fn new(seed: u64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            deck: Vec::new(),
            struck: BTreeMap::new(),
            dying: Vec::new(),
        }
    }

    pub fn strike_until(&mut self, is_over: &AtomicBool, world: &World, server: &mut Server<'_>) {
        while !is_over.load(Ordering::Relaxed) {
            std::thread::sleep(Duration::from_millis(self.random.u64(..150)));
            if self.deck.is_empty() {
                self.deck = MIX.iter().flat_map(|(kind, share)| vec![*kind; *share]).collect();
                self.random.shuffle(&mut self.deck);
            }
            let kind = self.deck.pop().unwrap();
            let has_struck = match kind {
                Kind::Server => server.has_ended() || server.end(Signal::KILL).is_none(),
                Kind::FullDisk => self.fill_disk(world),
                _ => self.kill(kind),
            };
            *self.struck.entry(kind).or_default() += usize::from(has_struck);
            self.revive(server);
            self.dying.retain(|pid| !status_of(*pid, "State").is_empty());
        }
        wait_until_gone(&self.dying);
    }

    pub fn revive(&self, server: &mut Server<'_>) {
        if server.has_ended() {
            server.start_again("");
        }
    }

    /// One of the newest, which are the ones at work. This test has started every process in the namespace.
    fn kill(&mut self, kind: Kind) -> bool {
        let newest = processes().into_iter().rev().filter(|pid| kind_of(*pid) == Some(kind)).take(30);
        let Some(victim) = self.random.choice(newest.collect::<Vec<_>>()) else { return false };
        let parent = status_of(victim, "PPid").parse().ok();
        let follower =
            parent.filter(|parent| kind == Kind::Guest && kind_of(*parent) == Some(Kind::Supervisor));
        self.dying.extend(follower.into_iter().chain([victim]));
        rustix::process::kill_process(Pid::from_raw(victim as i32).unwrap(), Signal::KILL).is_ok()
    }

    /// It takes whatever is freed meanwhile too.
    fn fill_disk(&mut self, world: &World) -> bool {
        let ballast: File = tempfile::tempfile_in(&world.root).unwrap();
        let mut size = 0;
        for _ in 0..self.random.u32(5..30) {
            for step in [1 << 26, 1 << 20, 1 << 12] {
                while rustix::fs::fallocate(&ballast, FallocateFlags::empty(), size, step).is_ok() {
                    size += step;
                }
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        size > 0
    }

    pub fn check_that_each_kind_struck(&self) {
        assert!(MIX.iter().all(|(kind, _)| self.struck.get(kind) > Some(&0)), "{self}");
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "faults: {:?}", self.struck)
    }
}
