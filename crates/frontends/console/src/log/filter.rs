//! The page's filters, and the rows that each leaves of a log. Those rows are added to as the log grows.

use std::io;
use std::time::Instant;

use gabion_base::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::index::{Entry, EventGroup, Index};
use super::search::Search;
use super::tree::{OutlineRow, ProgramId};

const MAX_SEARCH_LENGTH: usize = 256;
const MAX_FOLDED: usize = 256;
/// How much of the log is filtered between two checks of the deadline.
const BATCH_BYTES: u64 = 256 << 10;

#[derive(Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Filter {
    search: String,
    hidden: Vec<EventGroup>,
    only_refused: bool,
    /// The number of an event. If it is set, only the events of that event's program and of its descendants are kept.
    under: Option<usize>,
    /// Whether to list the programs that have matching events, as a tree, in place of the events.
    is_tree: bool,
    /// The programs whose descendants are left out of the tree, each by the number of its `exec` event.
    folded: Vec<u32>,
}

impl Filter {
    /// Refuses a filter that is over the limits.
    pub fn check(&self) -> Result<()> {
        if self.search.chars().count() > MAX_SEARCH_LENGTH {
            return Err(
                Error::new(format!("the search is over {MAX_SEARCH_LENGTH} characters")).fix("shorten it")
            );
        }
        if self.folded.len() > MAX_FOLDED {
            return Err(Error::new(format!("over {MAX_FOLDED} programs are folded")).fix("unfold some"));
        }
        Ok(())
    }
}

/// A row of the page's timeline. `depth` and `descendants` are 0 unless the rows are a tree.
#[derive(Default, Serialize)]
pub struct Row {
    /// The event's number in the log.
    pub number: usize,
    pub record: Value,
    has_program: bool,
    depth: u32,
    descendants: u32,
}

/// What one filter has matched so far.
pub struct FilteredRows {
    pub filter: Filter,
    search: Option<Search>,
    /// How many events have been looked at.
    examined: usize,
    /// The numbers of the events that match.
    events: Vec<u32>,
    /// For each program, whether it is the one that the filter's `under` chooses, or a descendant of that.
    is_under: Vec<bool>,
    /// The rows, if the filter asks for a tree.
    outline: Vec<OutlineRow>,
}

impl FilteredRows {
    pub fn new(filter: Filter) -> Self {
        let search = Search::new(&filter.search);
        Self { filter, search, examined: 0, events: Vec::new(), is_under: Vec::new(), outline: Vec::new() }
    }

    /// Filters more events until the deadline, and at least one batch. Returns how many it has examined in all.
    pub fn advance(&mut self, index: &Index, deadline: Instant) -> io::Result<usize> {
        self.mark_programs(index);
        let found_before = self.events.len();
        while let Some(first) = index.entries.get(self.examined) {
            let rest = &index.entries[self.examined..];
            let batch = &rest[..rest.partition_point(|entry| entry.offset - first.offset < BATCH_BYTES)];
            let mut bytes = if self.search.is_some() { index.bytes(batch)? } else { Vec::new() };
            bytes.make_ascii_lowercase();
            for (number, entry) in (self.examined as u32..).zip(batch) {
                let line = || &bytes[(entry.offset - first.offset) as usize..][..entry.length as usize];
                if self.admits(entry) && self.search.as_ref().is_none_or(|search| search.matches(line())) {
                    self.events.push(number);
                }
            }
            self.examined += batch.len();
            if Instant::now() >= deadline {
                break;
            }
        }
        if self.filter.is_tree && self.events.len() > found_before {
            let owners = self.events.iter().filter_map(|number| index.entries[*number as usize].owner);
            self.outline = index.tree.outline(owners, &self.filter.folded);
        }
        Ok(self.examined)
    }

    /// Extends `is_under` to the programs that have been indexed since the last call.
    fn mark_programs(&mut self, index: &Index) {
        let Some(top) = self.filter.under.and_then(|number| index.entries.get(number)?.owner) else { return };
        for (position, program) in index.tree.programs.iter().enumerate().skip(self.is_under.len()) {
            self.is_under.push(position == top.index() || self.is_marked(program.parent));
        }
    }

    fn is_marked(&self, program: Option<ProgramId>) -> bool {
        program.is_some_and(|program| self.is_under.get(program.index()) == Some(&true))
    }

    /// Whether the event passes every part of the filter but its search.
    fn admits(&self, entry: &Entry) -> bool {
        !self.filter.hidden.contains(&entry.group)
            && (entry.is_refused || !self.filter.only_refused)
            && (self.filter.under.is_none() || self.is_marked(entry.owner))
    }

    pub fn len(&self) -> usize {
        if self.filter.is_tree { self.outline.len() } else { self.events.len() }
    }

    /// Returns a row, whose record the caller has to fill in. `position` must be less than [`Self::len`].
    pub fn row(&self, index: &Index, position: usize) -> Row {
        if !self.filter.is_tree {
            let number = self.events[position] as usize;
            return Row { number, has_program: index.entries[number].owner.is_some(), ..Row::default() };
        }
        let OutlineRow { program, descendants } = self.outline[position];
        let program = &index.tree.programs[program.index()];
        let number = program.event as usize;
        let depth = program.depth;
        Row { number, has_program: true, depth, descendants, ..Row::default() }
    }
}
