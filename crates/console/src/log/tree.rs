//! Each program under the one that started it, or that it replaced. A parent always comes before its children, so
//! plain loops do for a tree of any depth.

use std::collections::HashMap;
use std::num::NonZeroU32;

/// The guest, which starts every command.
const INIT: u32 = 1;

/// A program's place in the order of their starts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Node(NonZeroU32);

impl Node {
    fn at(place: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(place as u32))
    }

    pub fn place(self) -> usize {
        self.0.get() as usize - 1
    }
}

pub struct Program {
    /// The number of its `exec`.
    pub event: u32,
    pub parent: Option<Node>,
    pub depth: u32,
}

#[derive(Default)]
pub struct Tree {
    pub programs: Vec<Program>,
    /// The latest program of each process, and that process's parent.
    latest: HashMap<u32, (Node, u32)>,
    latest_command: Option<Node>,
}

/// A program that is listed, with how many are under it.
pub struct Branch {
    pub node: Node,
    pub descendants: u32,
}

impl Tree {
    pub fn add(&mut self, event: usize, pid: u32, ppid: u32) {
        let node = Node::at(self.programs.len());
        let replaced = self.latest.get(&pid).filter(|(_, parent)| *parent == ppid).map(|(node, _)| *node);
        // A parent that ran no program of its own, such as a subshell, is most likely the latest command's.
        let starter = || self.program_of(ppid).or(self.latest_command).filter(|_| ppid > INIT);
        let parent = replaced.or_else(starter);
        let depth = parent.map_or(0, |parent| self.programs[parent.place()].depth + 1);
        self.programs.push(Program { event: event as u32, parent, depth });
        self.latest.insert(pid, (node, ppid));
        if parent.is_none() {
            self.latest_command = Some(node);
        }
    }

    pub fn program_of(&self, pid: u32) -> Option<Node> {
        self.latest.get(&pid).map(|(node, _)| *node)
    }

    /// After a restart, the same ids are other processes.
    pub fn forget_processes(&mut self) {
        self.latest.clear();
        self.latest_command = None;
    }

    /// The `wanted` programs and their ancestors from top to bottom, but none under one whose `exec` is `folded`.
    pub fn outline(&self, wanted: impl Iterator<Item = Node>, folded: &[u32]) -> Vec<Branch> {
        // Of each program, how many rows it and those under it take.
        let mut sizes = vec![0_u32; self.programs.len()];
        wanted.for_each(|node| sizes[node.place()] = 1);
        for (place, program) in self.programs.iter().enumerate().rev() {
            if let Some(parent) = program.parent.filter(|_| sizes[place] > 0) {
                sizes[parent.place()] = sizes[parent.place()].max(1) + sizes[place];
            }
        }
        let (mut order, mut next_root) = (vec![0_u32; sizes.iter().filter(|size| **size > 0).count()], 0);
        let mut next_child = vec![0_u32; sizes.len()];
        for (place, program) in self.programs.iter().enumerate().filter(|(place, _)| sizes[*place] > 0) {
            let next = program.parent.map_or(&mut next_root, |parent| &mut next_child[parent.place()]);
            let row = std::mem::replace(next, *next + sizes[place]);
            (order[row as usize], next_child[place]) = (place as u32, row + 1);
        }
        let (mut branches, mut row) = (Vec::new(), 0);
        while let Some(place) = order.get(row).map(|place| *place as usize) {
            branches.push(Branch { node: Node::at(place), descendants: sizes[place] - 1 });
            let is_folded = sizes[place] > 1 && folded.contains(&self.programs[place].event);
            row += if is_folded { sizes[place] as usize } else { 1 };
        }
        branches
    }
}
