//! Pausing: for the user until `resume`, and for a client that needs the files to stay as they are.

use std::time::{Duration, Instant};

use gabion_audit::Event;
use gabion_base::{Error, Result};
use gabion_guest::protocol::ToGuest;

use super::clients::Role;
use super::serve::Running;
use crate::limits::Resource;
use crate::news::News;

const PAUSE_PATIENCE: Duration = Duration::from_secs(12);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stillness {
    Moving,
    Asked(Instant),
    Still,
}

impl Stillness {
    pub fn time_left(self) -> Option<Duration> {
        if let Self::Asked(since) = self {
            Some(PAUSE_PATIENCE.saturating_sub(since.elapsed()))
        } else {
            None
        }
    }
}

impl Running<'_> {
    pub fn is_held(&self) -> bool {
        self.clients.values().any(|client| matches!(client.role, Role::Holding | Role::Pausing { .. }))
    }

    pub fn pause(&mut self, client: u32, holds: bool) {
        self.set_role(client, Role::Pausing { holds });
        if self.stillness == Stillness::Still {
            return self.hear_paused(true);
        }
        self.begin_pausing();
    }

    pub fn begin_pausing(&mut self) {
        self.stillness = Stillness::Asked(Instant::now());
        self.tell_guest(&ToGuest::Pause);
    }

    pub fn hear_paused(&mut self, is_still: bool) {
        if self.stillness == Stillness::Moving {
            return;
        }
        let failure = || {
            Error::new(format!("cannot hold {}'s processes still", self.sandbox.name)).fix(format!(
                "it may be at its limit of processes; stop it first: gabion stop {}",
                self.sandbox.name
            ))
        };
        let mut outcome = if is_still { Ok(()) } else { Err(failure()) };
        self.stillness = Stillness::Still;
        for client in self.clients_in(|role| matches!(role, Role::Pausing { holds: false })) {
            outcome = outcome.and_then(|()| self.note_paused(true));
            self.dismiss(client, &outcome.clone().map_or_else(News::Failed, |()| News::Done));
        }
        for client in self.clients_in(|role| matches!(role, Role::Pausing { .. })) {
            match outcome.clone() {
                Ok(()) => {
                    // What is about to be applied would afterwards be no change.
                    self.log_files_now();
                    self.tell(client, &News::Done);
                    self.set_role(client, Role::Holding);
                }
                Err(error) => self.dismiss(client, &News::Failed(error)),
            }
        }
        if !is_still && self.is_paused_for_good() {
            return self.hit(Resource::Timeout, true);
        }
        if !is_still {
            let _ = self.note_paused(false);
        }
        self.go_on_unless_held();
    }

    pub fn resume(&mut self, client: u32) -> Result<()> {
        self.note_paused(false)?;
        self.dismiss(client, &News::Done);
        self.go_on_unless_held();
        Ok(())
    }

    pub fn note_paused(&mut self, paused: bool) -> Result<()> {
        if std::mem::replace(&mut self.record.paused, paused) == paused {
            return Ok(());
        }
        self.log.record(Event::lifecycle(
            if paused { "paused" } else { "resumed" },
            &self.sandbox.name,
            None,
        ));
        // On a full disk it can still be resumed.
        self.sandbox.save(&self.record).or_else(|error| {
            if paused {
                self.record.paused = false;
                Err(error)
            } else {
                Ok(())
            }
        })
    }

    pub fn go_on_unless_held(&mut self) {
        if !self.is_held() && !self.record.paused && self.stillness != Stillness::Moving {
            self.stillness = Stillness::Moving;
            self.tell_guest(&ToGuest::Resume);
        }
        for id in self.clients_in(|role| matches!(role, Role::Deferred(_))) {
            let role =
                self.clients.get_mut(&id).map(|client| std::mem::replace(&mut client.role, Role::Greeted));
            match role {
                Some(Role::Deferred(ask)) => self.answer(id, *ask),
                other => other.into_iter().for_each(|role| self.set_role(id, role)),
            }
        }
    }
}
