//! Plays a guest that sends random messages, and checks what must hold whatever a guest says.
//!
//! `GABION_TEST_SEEDS` sets the number of seeds, each of which plays a few hundred guests.

use std::collections::HashSet;
use std::mem::discriminant;

use fastrand::Rng;
use gabion_guest::protocol::{FromGuest, ToGuest};
use gabion_policy::Isolation;

use super::fixture::{Fixture, null_descriptors, received, with_scratch_store};
use super::no_extensions::NoExtensions;
use crate::config::Config;
use crate::messages::SupervisorReply;
use crate::supervisor::{Past, Run};

const KINDS_OF_MESSAGE: u8 = 21;
const GUESTS_PER_SEED: u64 = 200;
const MESSAGES_PER_GUEST: usize = 60;

/// Decodes random bytes until they make a message. Most numbers are small, so that they name jobs that exist, and some
/// are as large as their type allows.
fn random_message(rng: &mut Rng) -> FromGuest {
    loop {
        let mut bytes = vec![rng.u8(..KINDS_OF_MESSAGE)];
        while bytes.len() < 64 {
            match rng.u8(..12) {
                0 => bytes.extend([0xff, 0xff, 0xff, 0xff, 0x0f]),
                1 => bytes.extend([0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01]),
                2 => bytes.push(rng.u8(..)),
                3 => bytes.extend(b"\x06a.test"),
                // This is the id of a request for sockets that the attached client could have made.
                4 => bytes.extend([0x82, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x01]),
                _ => bytes.push(rng.u8(..4)),
            }
        }
        if let Ok((message, _)) = postcard::take_from_bytes(&bytes) {
            return message;
        }
    }
}

#[test]
fn no_guest_crashes_the_supervisor_gets_a_connection_or_damages_the_log() {
    let seeds: u64 = std::env::var("GABION_TEST_SEEDS").map_or(2, |seeds| seeds.parse().unwrap());
    let run = Run::lasting(Config::empty(&NoExtensions), None, None, Past::None);
    with_scratch_store(|store| {
        let mut kinds = HashSet::new();
        let mut refused_connections = 0;
        for guest in 0..seeds * GUESTS_PER_SEED {
            let mut rng = Rng::with_seed(guest);
            let tier = rng.choice([Isolation::Process, Isolation::Gvisor, Isolation::Simulated]).unwrap();
            let mut fixture = Fixture::new(store, &run, tier);
            let (_, mut client) = fixture.add_attached_job();
            fixture.add_detached_job();
            let mut ids_of_allocations = HashSet::new();
            for _ in 0..MESSAGES_PER_GUEST {
                let message = random_message(&mut rng);
                kinds.insert(discriminant(&message));
                if let FromGuest::Allocate { id, .. } = message {
                    ids_of_allocations.insert(id);
                }
                // An error would end the sandbox. Going on after it reaches more states, and must be as safe.
                let _ = fixture.send_with(&message, null_descriptors(rng.usize(..4)));
                fixture.supervisor.read_inbox();
                for answer in received::<ToGuest>(&mut fixture.guest) {
                    if let ToGuest::Verdict { id, refusal } = answer
                        && !ids_of_allocations.contains(&id)
                    {
                        assert!(refusal.is_some(), "guest {guest} was allowed to connect");
                        refused_connections += 1;
                    }
                }
                for reply in received::<SupervisorReply>(&mut client) {
                    let was_not_asked_for =
                        matches!(reply, SupervisorReply::Sockets(_) | SupervisorReply::Carried(_));
                    assert!(
                        !was_not_asked_for,
                        "guest {guest} reached a client with something that it had not asked for"
                    );
                }
            }
            assert!(fixture.supervisor.sessions.count() <= 2, "guest {guest} made up a job");
            // This parses each line of the log.
            fixture.logged_types();
            let sandbox = &fixture.supervisor.storage.sandbox;
            store.discard_sandbox(sandbox).unwrap().delete().unwrap();
        }
        assert_eq!(kinds.len(), usize::from(KINDS_OF_MESSAGE));
        assert!(refused_connections > 0);
    });
}
