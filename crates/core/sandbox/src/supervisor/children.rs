//! The link from a child's supervisor to its parent's, from both ends.
//!
//! The child is a client of the parent. For as long as the link is open, the child has a share of the parent's limits and
//! follows the parent's network policy. When the parent closes the link, the child ends.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use gabion_audit::Event;
use gabion_base::channel::{Channel, wait};
use gabion_base::{Context, Error, Result};
use gabion_policy::units::MIB;
use gabion_policy::{NetworkPolicy, SerializedPolicy, Settings};
use gabion_store::{Ancestor, Store};

use super::clients::{ClientId, Clients, Role};
use super::state::Supervisor;
use crate::limits::{Limits, Resource};
use crate::messages::{Adoption, LimitShare, SupervisorReply, SupervisorRequest};
use crate::sandboxes::relatives::{MAX_CHILDREN, open_ancestor};

/// How long children have to follow a new policy, or to end.
const CHILD_TIMEOUT: Duration = Duration::from_secs(10);
/// What a parent keeps, beyond what it is using.
const PARENT_RESERVE: LimitShare = LimitShare { memory: 16 * MIB, cpus: 10, pids: 8 };
/// With less than this, a child could not start.
const MIN_SHARE: LimitShare = LimitShare { memory: 4 * MIB, cpus: 10, pids: 2 };
/// Unless it asks for an amount, a child gets one part in this many of what is left.
const DEFAULT_SHARE_DIVISOR: u64 = 4;

/// Asks the parent's supervisor to adopt `child`, and returns the link.
///
/// `limits` are lowered to the child's share, and `policy` is put under the parent's.
pub(super) fn join_parent(
    store: &Store,
    parent: &Ancestor,
    child: Ancestor,
    settings: &Settings,
    limits: &mut Limits,
    policy: &mut NetworkPolicy,
) -> Result<Channel> {
    let parent = open_ancestor(store, parent)?;
    let wanted = [settings.memory, settings.cpus, settings.pids, settings.disk];
    let answer = parent.ask(&SupervisorRequest::Adopt(Adoption { child, wanted }))?;
    let Some((link, SupervisorReply::Adopted(share, disk, parents_policy))) = answer else {
        return Err(parent.not_running());
    };
    *limits = Limits { memory: share.memory, cpus: share.cpus, pids: share.pids, disk, ..*limits };
    policy.parent = parents_policy.parse()?;
    Ok(link)
}

/// The child's end.
impl Supervisor<'_> {
    /// Handles all that the parent has sent, and ends the sandbox if the parent has closed the link.
    pub fn read_parent(&mut self) -> Result<()> {
        let Some(link) = &mut self.parent else { return Ok(()) };
        let is_open = link.fill().unwrap_or(false);
        while let Some(link) = &mut self.parent {
            match link.take().cannot("hear the parent")? {
                Some(SupervisorReply::Policy(parents_policy)) => {
                    self.follow_parents_policy(parents_policy)?
                }
                Some(_) => {}
                None => break,
            }
        }
        if !is_open {
            self.shutdown.abandon();
        }
        Ok(())
    }

    /// Puts this sandbox and its children under the parent's new policy, and then acknowledges that.
    fn follow_parents_policy(&mut self, parents_policy: SerializedPolicy) -> Result<()> {
        let above = parents_policy.parse()?;
        let policy = NetworkPolicy { parent: above, ..NetworkPolicy::clone(&self.network.gateway.policy()) };
        if !self.network.can_enforce(&policy) {
            return Err(Error::new("its parent has a new rule on requests, and it trusts no CA of Gabion's"));
        }
        self.network.gateway.set_policy(policy);
        self.clients.send_policy_to_children(&self.network.gateway.policy());
        self.log_lifecycle("inherited", Some("its parent's rules have changed".into()));
        if let Some(link) = &mut self.parent {
            let _ = link.send(&());
        }
        Ok(())
    }
}

/// The parent's end.
impl Supervisor<'_> {
    /// Lends a new child its share of the limits, and sends it the policy.
    pub fn adopt_child(&mut self, client: ClientId, adoption: Adoption) -> Result<()> {
        let Adoption { child, wanted: [memory, cpus, pids, disk] } = adoption;
        let name = self.storage.name();
        let spare = self.spare_share();
        if !self.run.config.delegates() || self.clients.children().len() >= MAX_CHILDREN {
            return Err(Error::new(format!("{name} can have no more children")).fix("stop one first"));
        }
        let memory = memory.unwrap_or(default_amount(spare.memory, MIN_SHARE.memory));
        let cpus = cpus.unwrap_or(default_amount(spare.cpus, MIN_SHARE.cpus));
        let pids = pids.unwrap_or(default_amount(spare.pids, MIN_SHARE.pids));
        // Disk is not lent, since the parent's own limit covers the whole family's files.
        let parents_disk = self.resources.limits.disk;
        let disk = disk.unwrap_or(parents_disk);
        check_amount(name, Resource::Memory, memory, spare.memory)?;
        check_amount(name, Resource::Cpus, cpus, spare.cpus)?;
        check_amount(name, Resource::Pids, pids, spare.pids)?;
        check_amount(name, Resource::Disk, disk, parents_disk)?;

        let share = LimitShare { memory, cpus, pids };
        let lent = self.clients.lent_to_children().plus(share);
        self.resources.watcher.set_lent(lent).cannot("take the child's share from its parent's limits")?;
        self.log.record(Event::Child { name: child.name, id: child.id });
        self.clients
            .send(client, &SupervisorReply::Adopted(share, disk, self.network.gateway.policy().written()));
        self.clients.set_role(client, Role::Child(share));
        Ok(())
    }

    /// Returns how much of its limits the sandbox could lend now.
    fn spare_share(&self) -> LimitShare {
        let limits = self.resources.limits;
        let lent = self.clients.lent_to_children();
        let usage = self.resources.watcher.usage();
        // The host's threads for another kernel are many more, and have their own allowance.
        let tasks = if self.guest.capabilities.own_kernel { self.guest.census.tasks } else { usage.tasks };
        LimitShare {
            memory: limits.memory.saturating_sub(lent.memory + usage.memory + PARENT_RESERVE.memory),
            cpus: limits.cpus.saturating_sub(lent.cpus + PARENT_RESERVE.cpus),
            pids: limits.pids.saturating_sub(lent.pids + tasks + PARENT_RESERVE.pids),
        }
    }
}

/// Returns what a child gets of `spare` if it asks for no amount. That is a multiple of `minimum`, and never zero.
fn default_amount(spare: u64, minimum: u64) -> u64 {
    (spare / DEFAULT_SHARE_DIVISOR / minimum).max(1) * minimum
}

fn check_amount(parent: &str, resource: Resource, amount: u64, spare: u64) -> Result<()> {
    if amount <= spare {
        return Ok(());
    }
    let flag = resource.name();
    let amount = resource.show(amount);
    let spare = resource.show(spare);
    Err(Error::new(format!("--{flag} {amount} is more than the parent has: {parent} can spare {spare}"))
        .fix("ask for less, or stop another child"))
}

impl Clients {
    fn children(&self) -> Vec<ClientId> {
        self.with_role(|role| matches!(role, Role::Child(_)))
    }

    pub fn has_children(&self) -> bool {
        self.roles().any(|role| matches!(role, Role::Child(_)))
    }

    /// Returns the sum of the children's shares.
    pub fn lent_to_children(&self) -> LimitShare {
        let mut lent = LimitShare::default();
        for role in self.roles() {
            if let Role::Child(share) = role {
                lent = lent.plus(*share);
            }
        }
        lent
    }

    /// Returns once each child follows `policy`, or has been told to end.
    pub fn send_policy_to_children(&mut self, policy: &NetworkPolicy) {
        let children = self.children();
        let deadline = Instant::now() + CHILD_TIMEOUT;
        let news = SupervisorReply::Policy(policy.written());
        for &child in &children {
            self.send(child, &news);
        }
        for child in children {
            let has_acknowledged = self.wait_for_acknowledgement(child, deadline);
            if !has_acknowledged {
                self.close_link(child);
            }
        }
    }

    /// Tells each child to end, and returns once all have ended or their time is up.
    pub fn end_children(&mut self) {
        let children = self.children();
        let deadline = Instant::now() + CHILD_TIMEOUT;
        for &child in &children {
            self.close_link(child);
        }
        for child in children {
            // Late acknowledgements are skipped, until the child closes its end.
            while self.wait_for_acknowledgement(child, deadline) {}
        }
    }

    /// Returns false if the child has closed its link, or says nothing in time.
    fn wait_for_acknowledgement(&mut self, child: ClientId, deadline: Instant) -> bool {
        let Some(client) = self.get_mut(child) else { return false };
        let link = &mut client.channel;
        loop {
            if let Ok(Some(())) = link.take() {
                return true;
            }
            let time_left = deadline.saturating_duration_since(Instant::now());
            let waited = wait([Some((link.as_fd(), link.interest()))], Some(time_left));
            if waited.is_err() || Instant::now() >= deadline {
                return false;
            }
            let is_open = link.flush().and_then(|()| link.fill()).unwrap_or(false);
            if !is_open {
                return false;
            }
        }
    }

    /// Shuts the parent's side of a link, which tells the child to end.
    fn close_link(&self, child: ClientId) {
        if let Some(client) = self.get(child) {
            let _ = rustix::net::shutdown(&client.channel, rustix::net::Shutdown::Write);
        }
    }
}
