//! What the router knows of its nodes, and where a new sandbox goes. No request looks at more than a few of them, except
//! when the cluster is all but full.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gabion_api::cluster::wire::{self, Count, Heartbeat, Holdings, Status};
use gabion_api::lock;
use gabion_base::Time;

use crate::node::Node;

/// The least full of this many nodes, drawn at random, gets a sandbox.
const CHOICES: usize = 8;
/// A node that has the template is taken to hold this many sandboxes fewer.
const HEAD_START: usize = 8;
/// A pod that takes longer to be replaced counts as lost.
const RESTART: Duration = Duration::from_secs(120);

/// A node as Kubernetes has it.
pub struct Listed {
    pub name: String,
    pub address: SocketAddr,
    pub leaves: bool,
    pub is_ending: bool,
}

#[derive(Default)]
struct Tally {
    as_of: Time,
    reported: usize,
    /// Creates that this router has under way.
    pending: usize,
}

struct Member {
    node: Arc<Node>,
    leaves: bool,
    is_ending: bool,
    /// `None` unless its latest heartbeat was answered.
    status: Option<Status>,
    has_been_asked: bool,
    /// By key.
    tallies: HashMap<String, Tally>,
    total: usize,
}

/// By a thing, the tags of the nodes that have it, the latest last.
#[derive(Default)]
struct Postings(HashMap<String, Vec<String>>);

#[derive(Default)]
struct Roster {
    /// By tag, which makes it a ring.
    members: BTreeMap<String, Member>,
    tags: Vec<String>,
    /// By key.
    totals: HashMap<String, usize>,
    /// By tag. They outlast a node's pod, as its volume does.
    holdings: HashMap<String, Holdings>,
    templates: Postings,
    guests: Postings,
    /// By tag: when a pod that is being replaced was last seen to work.
    restarts: HashMap<String, Instant>,
}

#[derive(Default)]
pub struct Fleet(Mutex<Roster>);

/// Counts as sandboxes on that node for as long as it is held.
pub struct Ticket<'a> {
    fleet: &'a Fleet,
    pub tag: String,
    key: String,
    count: usize,
}

/// For the metrics.
#[derive(Default)]
pub struct Census {
    pub open: usize,
    pub full: usize,
    pub draining: usize,
    pub silent: usize,
    pub sandboxes: usize,
    pub capacity: usize,
}

impl Postings {
    /// Both lists are sorted.
    fn update(&mut self, tag: &str, before: &[String], now: &[String]) {
        for thing in before.iter().filter(|thing| now.binary_search(thing).is_err()) {
            let holders = self.0.entry(thing.clone()).or_default();
            holders.retain(|holder| holder != tag);
            if holders.is_empty() {
                self.0.remove(thing);
            }
        }
        for thing in now.iter().filter(|thing| before.binary_search(thing).is_err()) {
            self.0.entry(thing.clone()).or_default().push(tag.to_owned());
        }
    }

    fn of(&self, thing: &str) -> &[String] {
        self.0.get(thing).map_or(&[], Vec::as_slice)
    }
}

impl Member {
    fn stays(&self) -> bool {
        !self.leaves && !self.is_ending && self.status.as_ref().is_some_and(|status| status.is_open)
    }

    /// `None` if it has no room.
    fn load(&self, head_start: usize) -> Option<f64> {
        let has_room = |status: &&Status| self.stays() && !status.is_strained && self.total < status.capacity;
        let status = self.status.as_ref().filter(has_room)?;
        Some((self.total as f64 - head_start as f64) / status.capacity as f64 + status.memory_used)
    }
}

impl Roster {
    fn own(&mut self, node: &Arc<Node>) -> Option<&mut Member> {
        self.members.get_mut(&node.tag).filter(|member| Arc::ptr_eq(&member.node, node))
    }

    fn adjust(&mut self, tag: &str, key: &str, change: impl FnOnce(&mut Tally)) {
        let Some(member) = self.members.get_mut(tag) else { return };
        let (tally, total) = (
            member.tallies.entry(key.to_owned()).or_default(),
            self.totals.entry(key.to_owned()).or_default(),
        );
        let before = tally.reported + tally.pending;
        change(tally);
        for sum in [total, &mut member.total] {
            *sum = (*sum + tally.reported + tally.pending).saturating_sub(before);
        }
    }

    /// Replies and heartbeats overtake each other.
    fn report(&mut self, tag: &str, key: &str, Count(as_of, count): Count) {
        self.adjust(tag, key, |tally| {
            if as_of >= tally.as_of {
                (tally.as_of, tally.reported) = (as_of, count);
            }
        });
    }

    fn keys_on(&self, tag: &str) -> Vec<String> {
        self.members.get(tag).iter().flat_map(|member| member.tallies.keys().cloned()).collect()
    }

    /// From the place of `thing` on.
    fn ring(&self, thing: &str) -> impl Iterator<Item = &Member> {
        let place = wire::tag_of(thing);
        self.members.range(place.clone()..).chain(self.members.range(..place)).map(|(_, member)| member)
    }

    fn least_full<'a>(
        &self,
        among: impl Iterator<Item = &'a String>,
        template: Option<&String>,
        excluded: &[String],
    ) -> Option<String> {
        let load = |tag: &'a String| {
            let held = self.holdings.get(tag).zip(template);
            let has_it =
                held.is_some_and(|(holdings, template)| holdings.templates.binary_search(template).is_ok());
            Some((self.members.get(tag)?.load(if has_it { HEAD_START } else { 0 })?, tag))
        };
        let loads = among.filter(|tag| !excluded.contains(tag)).filter_map(load);
        loads.min_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, tag)| tag.clone())
    }
}

/// All of them if they are few, from a random one on, so that routers break ties differently.
fn draw(tags: &[String]) -> impl Iterator<Item = &String> {
    let (count, first) = (tags.len(), fastrand::usize(..tags.len().max(1)));
    (0..count.min(CHOICES)).map(move |step| {
        &tags[if count <= CHOICES { (first + step) % count } else { fastrand::usize(..count) }]
    })
}

impl Fleet {
    /// Returns the nodes that are new.
    pub fn reconcile(&self, listed: Vec<Listed>) -> Vec<Arc<Node>> {
        let listed: BTreeMap<String, Listed> =
            listed.into_iter().map(|pod| (wire::tag_of(&pod.name), pod)).collect();
        let (mut roster, mut new) = (lock(&self.0), Vec::new());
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
            for key in roster.keys_on(&node.tag) {
                roster.adjust(&node.tag, &key, |tally| *tally = Tally::default());
            }
            roster.members.remove(&node.tag);
            node.set_lost(true);
        }
        roster.tags = listed.keys().cloned().collect();
        for (tag, Listed { name, address, leaves, is_ending }) in listed {
            let member = roster.members.entry(tag).or_insert_with(|| {
                let node = Node::new(name, address);
                new.push(node.clone());
                Member {
                    node,
                    leaves,
                    is_ending,
                    status: None,
                    has_been_asked: false,
                    tallies: HashMap::new(),
                    total: 0,
                }
            });
            (member.leaves, member.is_ending) = (leaves, is_ending);
            let restarts = (is_ending && !leaves && member.status.is_some()).then(|| member.node.tag.clone());
            roster.restarts.extend(restarts.map(|tag| (tag, Instant::now())));
        }
        new
    }

    pub fn has(&self, node: &Arc<Node>) -> bool {
        lock(&self.0).own(node).is_some()
    }

    pub fn has_asked_all(&self) -> bool {
        lock(&self.0).members.values().all(|member| member.has_been_asked)
    }

    pub fn heartbeat_for(&self, node: &Arc<Node>) -> Heartbeat {
        let mut roster = lock(&self.0);
        let holdings =
            roster.holdings.get(&node.tag).map(|holdings| holdings.version.clone()).unwrap_or_default();
        Heartbeat { leaves: roster.own(node).is_some_and(|member| member.leaves), holdings }
    }

    pub fn note_status(&self, node: &Arc<Node>, mut status: Status) {
        let (roster, tag) = (&mut *lock(&self.0), &node.tag);
        let (as_of, counts, holdings) =
            (status.as_of, std::mem::take(&mut status.sandboxes), status.holdings.take());
        let Some(member) = roster.own(node) else { return };
        let (is_ending, is_starting) = (member.is_ending || !status.is_open, status.keys.is_empty());
        (member.status, member.has_been_asked) = (Some(status), true);
        if is_ending && !member.leaves {
            roster.restarts.insert(tag.clone(), Instant::now());
        } else if !is_starting {
            roster.restarts.remove(tag);
        }
        for key in roster.keys_on(tag).iter().chain(counts.keys()) {
            roster.report(tag, key, Count(as_of, counts.get(key).copied().unwrap_or(0)));
        }
        if let Some(now) = holdings {
            let before = roster.holdings.remove(tag).unwrap_or_default();
            roster.templates.update(tag, &before.templates, &now.templates);
            roster.guests.update(tag, &before.guests, &now.guests);
            roster.holdings.insert(tag.clone(), now);
        }
    }

    pub fn note_silence(&self, node: &Arc<Node>) {
        if let Some(member) = lock(&self.0).own(node) {
            (member.status, member.has_been_asked) = (None, true);
        }
    }

    /// Its sandboxes no longer count against their keys.
    pub fn note_loss(&self, node: &Node) {
        let mut roster = lock(&self.0);
        for key in roster.keys_on(&node.tag) {
            roster.adjust(&node.tag, &key, |tally| {
                *tally = Tally { pending: tally.pending, ..Tally::default() }
            });
        }
    }

    pub fn is_restarting(&self, tag: &str) -> bool {
        lock(&self.0).restarts.get(tag).is_some_and(|since| since.elapsed() < RESTART)
    }

    pub fn note_count(&self, tag: &str, key: &str, count: Count) {
        lock(&self.0).report(tag, key, count);
    }

    pub fn node(&self, tag: &str) -> Option<Arc<Node>> {
        lock(&self.0).members.get(tag).map(|member| member.node.clone())
    }

    pub fn answering(&self) -> Vec<Arc<Node>> {
        let roster = lock(&self.0);
        roster
            .members
            .values()
            .filter(|member| member.status.is_some())
            .map(|member| member.node.clone())
            .collect()
    }

    /// The names of those that take sandboxes, or would if they had room.
    pub fn staying(&self) -> Vec<String> {
        lock(&self.0)
            .members
            .values()
            .filter(|member| member.stays())
            .map(|member| member.node.name.clone())
            .collect()
    }

    /// The tag of the node that has the sandbox, if any does.
    pub fn locate(&self, id: &str) -> Option<String> {
        let (maker, roster) = (wire::tag_in(id).filter(|_| gabion_api::is_id(id))?, lock(&self.0));
        let hosts = roster.guests.of(id);
        let host = hosts.iter().rfind(|tag| roster.members.contains_key(*tag)).or(hosts.last());
        Some(host.map_or(maker, String::as_str).to_owned())
    }

    pub fn hosts_of(&self, id: &str) -> Vec<String> {
        let roster = lock(&self.0);
        roster.guests.of(id).iter().filter(|tag| roster.members.contains_key(*tag)).cloned().collect()
    }

    /// The node that changes a key's named templates. Routers that see the same nodes agree on it.
    pub fn home_of(&self, key: &str) -> Option<String> {
        let roster = lock(&self.0);
        let staying = roster.ring(key).find(|member| member.stays());
        staying
            .or_else(|| roster.ring(key).find(|member| member.status.is_some()))
            .map(|member| member.node.tag.clone())
    }

    /// The two nodes that remember where a create went.
    pub fn witnesses_of(&self, attempt: &str) -> Vec<Arc<Node>> {
        let roster = lock(&self.0);
        roster
            .ring(attempt)
            .filter(|member| member.status.is_some())
            .take(2)
            .map(|member| member.node.clone())
            .collect()
    }

    /// For a call that any node can answer.
    pub fn any(&self) -> Option<String> {
        self.home_of(&fastrand::u64(..).to_string())
    }

    /// How many sandboxes the key has on all nodes but this one.
    pub fn others(&self, key: &str, tag: &str) -> usize {
        let roster = lock(&self.0);
        let own = roster.members.get(tag).and_then(|member| member.tallies.get(key));
        roster
            .totals
            .get(key)
            .unwrap_or(&0)
            .saturating_sub(own.map_or(0, |tally| tally.reported + tally.pending))
    }

    pub fn place(&self, key: &str, template: Option<&String>, excluded: &[String]) -> Option<Ticket<'_>> {
        let mut roster = lock(&self.0);
        let holders = template.map_or(&[][..], |template| roster.templates.of(template));
        let drawn = roster.least_full(draw(holders).chain(draw(&roster.tags)), template, excluded);
        let tag = drawn.or_else(|| roster.least_full(roster.tags.iter(), template, excluded))?;
        roster.adjust(&tag, key, |tally| tally.pending += 1);
        Some(Ticket { fleet: self, tag, key: key.to_owned(), count: 1 })
    }

    /// For sandboxes that can be on only one node.
    pub fn reserve(&self, key: &str, tag: String, count: usize) -> Ticket<'_> {
        lock(&self.0).adjust(&tag, key, |tally| tally.pending += count);
        Ticket { fleet: self, tag, key: key.to_owned(), count }
    }

    pub fn with_room_for(&self, count: usize, excluded: String) -> Option<String> {
        let roster = lock(&self.0);
        let fits = |member: &Member| {
            member.status.as_ref().is_some_and(|status| member.total + count <= status.capacity)
        };
        let fitting = roster.members.iter().filter(|(_, member)| fits(member)).map(|(tag, _)| tag.clone());
        let fitting: Vec<String> = fitting.filter(|tag| *tag != excluded).collect();
        roster.least_full(draw(&fitting), None, &[]).or_else(|| roster.least_full(fitting.iter(), None, &[]))
    }

    pub fn census(&self) -> Census {
        let mut census = Census::default();
        for member in lock(&self.0).members.values() {
            let count = match &member.status {
                None => &mut census.silent,
                Some(_) if !member.stays() => &mut census.draining,
                Some(_) if member.load(0).is_none() => &mut census.full,
                Some(_) => &mut census.open,
            };
            *count += 1;
            census.sandboxes += member.total;
            census.capacity +=
                member.status.as_ref().filter(|_| member.stays()).map_or(0, |status| status.capacity);
        }
        census
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        lock(&self.fleet.0)
            .adjust(&self.tag, &self.key, |tally| tally.pending = tally.pending.saturating_sub(self.count));
    }
}
