//! What the router knows of its nodes, and where a new sandbox goes. No request looks at more than a few of them, except
//! when the cluster is all but full.

mod roster;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gabion_base::lock;
use gabion_protocol::ids::is_id;
use gabion_protocol::wire::{self, Count, Heartbeat, Status};

use crate::node::Node;
use roster::{Member, Roster, Tally};

/// A new sandbox goes to the least full of this many nodes, which are drawn at random.
const SAMPLE_SIZE: usize = 8;
/// A pod that takes longer to be replaced counts as lost.
const RESTART_TIMEOUT: Duration = Duration::from_secs(120);

/// A node's pod, as Kubernetes lists it.
pub struct NodePod {
    pub name: String,
    pub address: SocketAddr,
    /// The node is being drained or scaled away.
    pub is_leaving: bool,
    /// The pod is being deleted.
    pub is_terminating: bool,
}

/// All of the cluster's nodes. Its methods name a node by its tag, and a key by its name.
#[derive(Default)]
pub struct Fleet(Mutex<Roster>);

/// Room for sandboxes that are being made. They count towards that node and that key until this is dropped.
pub struct Reservation<'a> {
    fleet: &'a Fleet,
    pub tag: String,
    key: String,
    count: usize,
}

/// How many nodes are in each state, and what they hold, for the metrics.
#[derive(Default)]
pub struct Census {
    pub open: usize,
    pub full: usize,
    pub draining: usize,
    pub silent: usize,
    pub sandboxes: usize,
    pub capacity: usize,
}

/// Draws `SAMPLE_SIZE` tags at random. If there are no more than that, it yields all of them from a random one on, so that routers
/// break ties differently.
fn sample(tags: &[String]) -> impl Iterator<Item = &String> {
    let count = tags.len();
    let first = fastrand::usize(..count.max(1));
    (0..count.min(SAMPLE_SIZE)).map(move |step| {
        let index = if count <= SAMPLE_SIZE { (first + step) % count } else { fastrand::usize(..count) };
        &tags[index]
    })
}

impl Fleet {
    /// Brings the fleet into line with the pods that Kubernetes lists. Returns the nodes that are new, which include those whose
    /// address has changed.
    pub fn reconcile(&self, listed: Vec<NodePod>) -> Vec<Arc<Node>> {
        let listed: BTreeMap<String, NodePod> =
            listed.into_iter().map(|pod| (wire::tag_of(&pod.name), pod)).collect();
        let roster = &mut *lock(&self.0);
        let is_listed = |member: &Member| {
            listed.get(&member.node.tag).is_some_and(|pod| pod.address == member.node.address)
        };
        let gone: Vec<Arc<Node>> = roster
            .members
            .values()
            .filter(|member| !is_listed(member))
            .map(|member| member.node.clone())
            .collect();
        for node in gone {
            roster.remove_member(&node.tag);
            node.set_lost(true);
        }
        roster.tags = listed.keys().cloned().collect();
        let mut new = Vec::new();
        for (tag, pod) in listed {
            let member = roster.members.entry(tag).or_insert_with(|| {
                let node = Node::new(pod.name, pod.address);
                new.push(node.clone());
                Member::new(node)
            });
            member.is_leaving = pod.is_leaving;
            member.is_terminating = pod.is_terminating;
            if pod.is_terminating && !pod.is_leaving && member.status.is_some() {
                roster.restarts.insert(member.node.tag.clone(), Instant::now());
            }
        }
        new
    }

    pub fn has(&self, node: &Arc<Node>) -> bool {
        lock(&self.0).member_mut(node).is_some()
    }

    /// Whether every node has answered a heartbeat, or has failed to.
    pub fn has_asked_all(&self) -> bool {
        lock(&self.0).members.values().all(|member| member.has_been_asked)
    }

    pub fn heartbeat_for(&self, node: &Arc<Node>) -> Heartbeat {
        let mut roster = lock(&self.0);
        let holdings =
            roster.holdings.get(&node.tag).map(|holdings| holdings.version.clone()).unwrap_or_default();
        Heartbeat { leaves: roster.member_mut(node).is_some_and(|member| member.is_leaving), holdings }
    }

    /// Takes in a node's answer to a heartbeat.
    pub fn record_status(&self, node: &Arc<Node>, mut status: Status) {
        let roster = &mut *lock(&self.0);
        let tag = &node.tag;
        let as_of = status.as_of;
        let counts = std::mem::take(&mut status.sandboxes);
        let holdings = status.holdings.take();
        let Some(member) = roster.member_mut(node) else { return };
        let is_ending = member.is_terminating || !status.is_open;
        let is_starting = status.keys.is_empty();
        member.status = Some(status);
        member.has_been_asked = true;
        if is_ending && !member.is_leaving {
            roster.restarts.insert(tag.clone(), Instant::now());
        } else if !is_starting {
            roster.restarts.remove(tag);
        }
        for key in roster.keys_on(tag).iter().chain(counts.keys()) {
            roster.record_count(tag, key, Count(as_of, counts.get(key).copied().unwrap_or(0)));
        }
        if let Some(holdings) = holdings {
            roster.record_holdings(tag, holdings);
        }
    }

    /// Records that a node has not answered a heartbeat, so that it gets no new sandboxes.
    pub fn record_silence(&self, node: &Arc<Node>) {
        if let Some(member) = lock(&self.0).member_mut(node) {
            member.status = None;
            member.has_been_asked = true;
        }
    }

    /// Records that a node is lost. Its sandboxes no longer count against their keys.
    pub fn record_loss(&self, node: &Node) {
        let mut roster = lock(&self.0);
        for key in roster.keys_on(&node.tag) {
            roster.adjust_tally(&node.tag, &key, |tally| {
                *tally = Tally { pending: tally.pending, ..Tally::default() }
            });
        }
    }

    /// Whether the node's pod is being replaced, so that it should soon be back.
    pub fn is_restarting(&self, tag: &str) -> bool {
        lock(&self.0).restarts.get(tag).is_some_and(|since| since.elapsed() < RESTART_TIMEOUT)
    }

    pub fn record_count(&self, tag: &str, key: &str, count: Count) {
        lock(&self.0).record_count(tag, key, count);
    }

    pub fn node(&self, tag: &str) -> Option<Arc<Node>> {
        lock(&self.0).members.get(tag).map(|member| member.node.clone())
    }

    /// Returns the nodes that have answered their latest heartbeat.
    pub fn answering(&self) -> Vec<Arc<Node>> {
        let roster = lock(&self.0);
        roster
            .members
            .values()
            .filter(|member| member.status.is_some())
            .map(|member| member.node.clone())
            .collect()
    }

    /// Returns the names of the nodes that take sandboxes, or would if they had room.
    pub fn staying(&self) -> Vec<String> {
        lock(&self.0)
            .members
            .values()
            .filter(|member| member.is_staying())
            .map(|member| member.node.name.clone())
            .collect()
    }

    /// Returns the tag of the node that has the sandbox, if any has. That is the node that it has moved to, or else the one that
    /// made it, whose tag is part of its id.
    pub fn locate(&self, id: &str) -> Option<String> {
        let maker = wire::tag_in(id)?;
        if !is_id(id) {
            return None;
        }
        let roster = lock(&self.0);
        let hosts = roster.moved_sandboxes.holders(id);
        let host = hosts.iter().rfind(|tag| roster.members.contains_key(*tag)).or(hosts.last());
        Some(host.map_or(maker, String::as_str).to_owned())
    }

    /// Returns the tags of the nodes that say that this sandbox has moved to them.
    pub fn hosts_of(&self, id: &str) -> Vec<String> {
        let roster = lock(&self.0);
        roster
            .moved_sandboxes
            .holders(id)
            .iter()
            .filter(|tag| roster.members.contains_key(*tag))
            .cloned()
            .collect()
    }

    /// Returns the tag of the node that changes a key's named templates. Routers that see the same nodes agree on it.
    pub fn home_of(&self, key: &str) -> Option<String> {
        let roster = lock(&self.0);
        let staying = roster.ring(key).find(|member| member.is_staying());
        staying
            .or_else(|| roster.ring(key).find(|member| member.status.is_some()))
            .map(|member| member.node.tag.clone())
    }

    /// Returns the two nodes that remember where a create went.
    pub fn witnesses_of(&self, attempt: &str) -> Vec<Arc<Node>> {
        let roster = lock(&self.0);
        roster
            .ring(attempt)
            .filter(|member| member.status.is_some())
            .take(2)
            .map(|member| member.node.clone())
            .collect()
    }

    /// Chooses a node at random, for a call that any node can answer.
    pub fn any_node(&self) -> Option<String> {
        self.home_of(&fastrand::u64(..).to_string())
    }

    /// Returns how many sandboxes the key has on all nodes but this one.
    pub fn count_elsewhere(&self, key: &str, tag: &str) -> usize {
        let roster = lock(&self.0);
        let tally = roster.members.get(tag).and_then(|member| member.tallies.get(key));
        let total = roster.totals.get(key).copied().unwrap_or(0);
        total.saturating_sub(tally.map_or(0, Tally::count))
    }

    /// Chooses a node for a new sandbox, and reserves room on it. It samples the nodes that have the template and then all nodes,
    /// and looks at every node only if none of those has room.
    pub fn place(
        &self,
        key: &str,
        template: Option<&String>,
        excluded: &[String],
    ) -> Option<Reservation<'_>> {
        let mut roster = lock(&self.0);
        let holders = template.map_or(&[][..], |template| roster.templates.holders(template));
        let drawn = roster.least_full(sample(holders).chain(sample(&roster.tags)), template, excluded);
        let tag = drawn.or_else(|| roster.least_full(roster.tags.iter(), template, excluded))?;
        roster.adjust_tally(&tag, key, |tally| tally.pending += 1);
        Some(Reservation { fleet: self, tag, key: key.to_owned(), count: 1 })
    }

    /// Reserves room on a given node, even if it is full, for sandboxes that can be only there.
    pub fn reserve(&self, key: &str, tag: String, count: usize) -> Reservation<'_> {
        lock(&self.0).adjust_tally(&tag, key, |tally| tally.pending += count);
        Reservation { fleet: self, tag, key: key.to_owned(), count }
    }

    /// Chooses a node, other than `excluded`, that has room for `count` more sandboxes.
    pub fn with_room_for(&self, count: usize, excluded: String) -> Option<String> {
        let roster = lock(&self.0);
        let fits = |member: &Member| {
            member.status.as_ref().is_some_and(|status| member.total + count <= status.capacity)
        };
        let fitting = roster.members.iter().filter(|(_, member)| fits(member)).map(|(tag, _)| tag.clone());
        let fitting: Vec<String> = fitting.filter(|tag| *tag != excluded).collect();
        roster
            .least_full(sample(&fitting), None, &[])
            .or_else(|| roster.least_full(fitting.iter(), None, &[]))
    }

    pub fn census(&self) -> Census {
        let mut census = Census::default();
        for member in lock(&self.0).members.values() {
            let count = match &member.status {
                None => &mut census.silent,
                Some(_) if !member.is_staying() => &mut census.draining,
                Some(_) if member.load(0).is_none() => &mut census.full,
                Some(_) => &mut census.open,
            };
            *count += 1;
            census.sandboxes += member.total;
            if let Some(status) = &member.status
                && member.is_staying()
            {
                census.capacity += status.capacity;
            }
        }
        census
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        lock(&self.fleet.0).adjust_tally(&self.tag, &self.key, |tally| {
            tally.pending = tally.pending.saturating_sub(self.count)
        });
    }
}
