//! The data behind the fleet's lock: each node's latest status, how many sandboxes each key has on it, and what it holds.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use gabion_base::Time;
use gabion_protocol::wire::{self, Count, Holdings, Status};

use crate::node::Node;

/// In choosing a node, one that has the template is taken to hold this many sandboxes fewer.
const TEMPLATE_BONUS: usize = 8;

/// How many sandboxes one key has on one node.
#[derive(Default)]
pub struct Tally {
    /// When the node counted `reported`.
    pub as_of: Time,
    pub reported: usize,
    /// The sandboxes of creates that this router has under way.
    pub pending: usize,
}

/// A node that has a pod, with what the router knows of it.
pub struct Member {
    pub node: Arc<Node>,
    /// It is being drained or scaled away.
    pub is_leaving: bool,
    /// Its pod is being deleted.
    pub is_terminating: bool,
    /// It is `None` unless the latest heartbeat was answered.
    pub status: Option<Status>,
    pub has_been_asked: bool,
    /// By the key's name.
    pub tallies: HashMap<String, Tally>,
    /// The sum of the tallies.
    pub total: usize,
}

/// For the id of each template or sandbox, the tags of the nodes that have it. The node that got it most recently comes last.
#[derive(Default)]
pub struct HolderIndex(HashMap<String, Vec<String>>);

#[derive(Default)]
pub struct Roster {
    /// By tag. Tags are digests, so this order is also a ring for consistent hashing.
    pub members: BTreeMap<String, Member>,
    /// The members' tags, as a list to draw from at random.
    pub tags: Vec<String>,
    /// By the key's name, its sandboxes on all nodes.
    pub totals: HashMap<String, usize>,
    /// By tag, what each node holds. This outlasts a node's pod, as its volume does.
    pub holdings: HashMap<String, Holdings>,
    pub templates: HolderIndex,
    /// The sandboxes that are on another node than the one that made them.
    pub moved_sandboxes: HolderIndex,
    /// By tag, when a pod that is being replaced was last seen to work.
    pub restarts: HashMap<String, Instant>,
}

impl Tally {
    pub fn count(&self) -> usize {
        self.reported + self.pending
    }
}

impl HolderIndex {
    /// Records that a node which held `before` holds `now`. Both lists must be sorted.
    fn update(&mut self, tag: &str, before: &[String], now: &[String]) {
        for id in before.iter().filter(|id| now.binary_search(id).is_err()) {
            let holders = self.0.entry(id.clone()).or_default();
            holders.retain(|holder| holder != tag);
            if holders.is_empty() {
                self.0.remove(id);
            }
        }
        for id in now.iter().filter(|id| before.binary_search(id).is_err()) {
            self.0.entry(id.clone()).or_default().push(tag.to_owned());
        }
    }

    pub fn holders(&self, id: &str) -> &[String] {
        self.0.get(id).map_or(&[], Vec::as_slice)
    }
}

impl Member {
    pub fn new(node: Arc<Node>) -> Self {
        Self {
            node,
            is_leaving: false,
            is_terminating: false,
            status: None,
            has_been_asked: false,
            tallies: HashMap::new(),
            total: 0,
        }
    }

    /// Whether the node takes sandboxes, or would if it had room.
    pub fn is_staying(&self) -> bool {
        !self.is_leaving && !self.is_terminating && self.status.as_ref().is_some_and(|status| status.is_open)
    }

    /// Returns how full the node is, as if it had `bonus` sandboxes fewer, or `None` if it cannot take another.
    pub fn load(&self, bonus: usize) -> Option<f64> {
        let status = self.status.as_ref()?;
        if !self.is_staying() || status.is_strained || self.total >= status.capacity {
            return None;
        }
        Some((self.total as f64 - bonus as f64) / status.capacity as f64 + status.memory_used)
    }
}

impl Roster {
    /// Returns `None` if the node has been removed, even if a new pod has taken its tag.
    pub fn member_mut(&mut self, node: &Arc<Node>) -> Option<&mut Member> {
        self.members.get_mut(&node.tag).filter(|member| Arc::ptr_eq(&member.node, node))
    }

    /// Changes a key's tally on a node, and keeps the totals of both in step with it.
    pub fn adjust_tally(&mut self, tag: &str, key: &str, change: impl FnOnce(&mut Tally)) {
        let Some(member) = self.members.get_mut(tag) else { return };
        let tally = member.tallies.entry(key.to_owned()).or_default();
        let key_total = self.totals.entry(key.to_owned()).or_default();
        let before = tally.count();
        change(tally);
        *key_total = (*key_total + tally.count()).saturating_sub(before);
        member.total = (member.total + tally.count()).saturating_sub(before);
    }

    /// Records a node's count of a key's sandboxes, unless a later one is known. Replies and heartbeats can overtake each other.
    pub fn record_count(&mut self, tag: &str, key: &str, count: Count) {
        let Count(as_of, reported) = count;
        self.adjust_tally(tag, key, |tally| {
            if as_of >= tally.as_of {
                tally.as_of = as_of;
                tally.reported = reported;
            }
        });
    }

    pub fn record_holdings(&mut self, tag: &str, now: Holdings) {
        let before = self.holdings.remove(tag).unwrap_or_default();
        self.templates.update(tag, &before.templates, &now.templates);
        self.moved_sandboxes.update(tag, &before.guests, &now.guests);
        self.holdings.insert(tag.to_owned(), now);
    }

    /// Takes a node out, and no longer counts its sandboxes against their keys.
    pub fn remove_member(&mut self, tag: &str) {
        for key in self.keys_on(tag) {
            self.adjust_tally(tag, &key, |tally| *tally = Tally::default());
        }
        self.members.remove(tag);
    }

    /// Returns the names of the keys that have a tally on the node.
    pub fn keys_on(&self, tag: &str) -> Vec<String> {
        match self.members.get(tag) {
            Some(member) => member.tallies.keys().cloned().collect(),
            None => Vec::new(),
        }
    }

    /// Goes once around the ring of members, from the position that `name` hashes to.
    pub fn ring(&self, name: &str) -> impl Iterator<Item = &Member> {
        let start = wire::tag_of(name);
        self.members.range(start.clone()..).chain(self.members.range(..start)).map(|(_, member)| member)
    }

    fn has_template(&self, tag: &str, template: &String) -> bool {
        self.holdings.get(tag).is_some_and(|holdings| holdings.templates.binary_search(template).is_ok())
    }

    /// Returns the tag of the least full candidate that has room. The first wins a tie.
    pub fn least_full<'a>(
        &self,
        candidates: impl Iterator<Item = &'a String>,
        template: Option<&String>,
        excluded: &[String],
    ) -> Option<String> {
        let with_load = |tag: &'a String| {
            let has_template = template.is_some_and(|template| self.has_template(tag, template));
            let bonus = if has_template { TEMPLATE_BONUS } else { 0 };
            Some((self.members.get(tag)?.load(bonus)?, tag))
        };
        let loads = candidates.filter(|tag| !excluded.contains(tag)).filter_map(with_load);
        loads.min_by(|(one, _), (other, _)| one.total_cmp(other)).map(|(_, tag)| tag.clone())
    }
}
