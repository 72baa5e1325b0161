//! The link from a child's supervisor to its parent's. For as long as it is open, the child has a share of the parent's
//! resources and follows its policy. When the parent closes it, the child ends.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use gabion_audit::Event;
use gabion_base::channel::{Channel, wait};
use gabion_base::{Context, Error, Result};
use gabion_policy::units::MIB;
use gabion_policy::{NetworkPolicy, Settings};
use gabion_store::{Ancestor, Store};
use rustix::event::PollFlags;

use super::clients::Role;
use super::observed::Interruption;
use super::serve::Running;
use crate::family::{MOST_CHILDREN, open_ancestor};
use crate::limits::{Limits, Resource};
use crate::news::{Adoption, Ask, News, Share};

/// For a child to follow a new policy, or to end.
const PATIENCE: Duration = Duration::from_secs(10);
/// What a parent keeps, beyond what it is using.
const SPARE: Share = Share { memory: 16 * MIB, cpus: 10, pids: 8 };
/// With less, a child could not start.
const LEAST: Share = Share { memory: 4 * MIB, cpus: 10, pids: 2 };
/// Unless it asks, a child gets one part in this many of what is left.
const USUAL_PARTS: u64 = 4;

/// Returns the link, with `limits` lowered to the child's share and `policy` put under the parent's.
pub(super) fn join(
    store: &Store,
    (parent, child): (&Ancestor, Ancestor),
    asked: &Settings,
    limits: &mut Limits,
    policy: &mut NetworkPolicy,
) -> Result<Channel> {
    let (parent, wanted) =
        (open_ancestor(store, parent)?, [asked.memory, asked.cpus, asked.pids, asked.disk]);
    let Some((link, News::Adopted(share, disk, above))) =
        parent.ask(&Ask::Adopt(Adoption { child, wanted }))?
    else {
        return Err(parent.not_running());
    };
    *limits = Limits { memory: share.memory, cpus: share.cpus, pids: share.pids, disk, ..*limits };
    policy.above = above.parse()?;
    Ok(link)
}

impl Running<'_> {
    fn children(&self) -> Vec<u32> {
        self.clients_in(|role| matches!(role, Role::Child(_)))
    }

    pub fn has_children(&self) -> bool {
        self.clients.values().any(|client| matches!(client.role, Role::Child(_)))
    }

    pub fn lent(&self) -> Share {
        let shares = self
            .clients
            .values()
            .filter_map(|client| if let Role::Child(share) = client.role { Some(share) } else { None });
        shares.fold(Share::default(), Share::plus)
    }

    pub fn adopt(
        &mut self,
        client: u32,
        Adoption { child, wanted: [memory, cpus, pids, disk] }: Adoption,
    ) -> Result<()> {
        let (name, own, lent, usage) = (&self.sandbox.name, self.limits, self.lent(), self.watch.usage());
        if !self.run.config.delegates() || self.children().len() >= MOST_CHILDREN {
            return Err(Error::new(format!("{name} can have no more children")).fix("stop one first"));
        }
        // The host's threads for another kernel are many more, and have their own allowance.
        let tasks = if self.machine.is_some() { self.census.tasks } else { usage.tasks };
        let take = |resource: Resource, wanted: Option<u64>, left: u64, least: u64| {
            let (amount, flag) =
                (wanted.unwrap_or((left / USUAL_PARTS / least).max(1) * least), resource.name());
            (amount <= left).then_some(amount).ok_or_else(|| {
                let [amount, left] = [amount, left].map(|amount| resource.show(amount));
                Error::new(format!("--{flag} {amount} is more than the parent has: {name} can spare {left}"))
                    .fix("ask for less, or stop another child")
            })
        };
        let left = |own: u64, taken: [u64; 3]| own.saturating_sub(taken.iter().sum());
        let share = Share {
            memory: take(
                Resource::Memory,
                memory,
                left(own.memory, [lent.memory, usage.memory, SPARE.memory]),
                LEAST.memory,
            )?,
            cpus: take(Resource::Cpus, cpus, left(own.cpus, [lent.cpus, 0, SPARE.cpus]), LEAST.cpus)?,
            pids: take(Resource::Pids, pids, left(own.pids, [lent.pids, tasks, SPARE.pids]), LEAST.pids)?,
        };
        // The parent's own limit covers the whole family's files.
        let disk = take(Resource::Disk, disk.or(Some(own.disk)), own.disk, MIB)?;
        self.watch.lend(lent.plus(share)).cannot("take the child's share from its parent's limits")?;
        self.log.record(Event::Child { name: child.name, id: child.id });
        self.tell(client, &News::Adopted(share, disk, self.gateway.policy().written()));
        self.set_role(client, Role::Child(share));
        Ok(())
    }

    /// False if the child has closed its link, or says nothing in time.
    fn hear_from(&mut self, child: u32, deadline: Instant) -> bool {
        let Some(link) = self.clients.get_mut(&child).map(|client| &mut client.channel) else { return false };
        loop {
            if let Ok(Some(())) = link.take() {
                return true;
            }
            let ready = wait(
                [Some((link.as_fd(), link.interest()))],
                Some(deadline.saturating_duration_since(Instant::now())),
            );
            if ready.is_err()
                || Instant::now() >= deadline
                || !link.flush().and_then(|()| link.fill()).unwrap_or(false)
            {
                return false;
            }
        }
    }

    fn cut_off(&self, child: u32) {
        self.clients
            .get(&child)
            .map(|client| rustix::net::shutdown(&client.channel, rustix::net::Shutdown::Write));
    }

    /// Returns once each child follows the policy, or has been told to end.
    pub fn pass_policy_down(&mut self) {
        let (children, deadline) = (self.children(), Instant::now() + PATIENCE);
        let news = News::Policy(self.gateway.policy().written());
        children.iter().for_each(|child| self.tell(*child, &news));
        for child in children {
            if !self.hear_from(child, deadline) {
                self.cut_off(child);
            }
        }
    }

    pub fn end_children(&mut self) {
        let (children, deadline) = (self.children(), Instant::now() + PATIENCE);
        children.iter().for_each(|child| self.cut_off(*child));
        for child in children {
            while self.hear_from(child, deadline) {}
        }
    }

    pub fn parent_source(&self) -> gabion_base::channel::Source<'_> {
        self.parent.as_ref().map(|link| (link.as_fd(), PollFlags::IN))
    }

    pub fn hear_parent(&mut self) -> Result<()> {
        let is_open = self.parent.as_mut().is_none_or(|link| link.fill().unwrap_or(false));
        while let Some(news) =
            self.parent.as_mut().map(Channel::take).transpose().cannot("hear the parent")?.flatten()
        {
            let News::Policy(above) = news else { continue };
            let policy =
                NetworkPolicy { above: above.parse()?, ..NetworkPolicy::clone(&self.gateway.policy()) };
            if policy.needs_authority() && !self.gateway.has_authority() {
                return Err(Error::new(
                    "its parent has a new rule on requests, and it trusts no CA of Gabion's",
                ));
            }
            self.gateway.set_policy(policy);
            self.pass_policy_down();
            self.log.record(Event::lifecycle(
                "inherited",
                &self.sandbox.name,
                Some("its parent's rules have changed".into()),
            ));
            self.parent.as_mut().map(|link| link.send(&()));
        }
        if !is_open {
            self.observed.interruption.get_or_insert(Interruption::Abandoned);
        }
        Ok(())
    }
}
