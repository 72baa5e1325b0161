//! The tree of a sandbox's programs, in which each is under the one that started it, or that it replaced by `exec`. A parent
//! always comes before its children, so a tree of any depth can be walked with plain loops and no recursion.

use std::collections::HashMap;
use std::num::NonZeroU32;

/// The process id of the guest, which starts every command.
const GUEST_PID: u32 = 1;

/// Identifies a program by its position in [`ProgramTree::programs`], which is the order of their starts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ProgramId(NonZeroU32);

impl ProgramId {
    fn from_index(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index as u32))
    }

    pub fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

pub struct Program {
    /// The number of its `exec` event.
    pub event: u32,
    pub parent: Option<ProgramId>,
    pub depth: u32,
}

#[derive(Default)]
pub struct ProgramTree {
    pub programs: Vec<Program>,
    /// By process id.
    processes: HashMap<u32, Process>,
    /// The latest program that has no parent in the tree.
    latest_command: Option<ProgramId>,
}

struct Process {
    latest_program: ProgramId,
    ppid: u32,
}

/// A program that is listed, with the number of listed programs under it.
pub struct OutlineRow {
    pub program: ProgramId,
    pub descendants: u32,
}

impl ProgramTree {
    /// Adds the program that the `exec` event with this number started.
    pub fn add(&mut self, event: usize, pid: u32, ppid: u32) {
        let id = ProgramId::from_index(self.programs.len());
        let parent = self.find_parent(pid, ppid);
        let depth = parent.map_or(0, |parent| self.programs[parent.index()].depth + 1);
        self.programs.push(Program { event: event as u32, parent, depth });
        self.processes.insert(pid, Process { latest_program: id, ppid });
        if parent.is_none() {
            self.latest_command = Some(id);
        }
    }

    /// Returns the program that a new one in this process replaces, or else the one that started the process.
    fn find_parent(&self, pid: u32, ppid: u32) -> Option<ProgramId> {
        if let Some(process) = self.processes.get(&pid)
            && process.ppid == ppid
        {
            return Some(process.latest_program);
        }
        if ppid <= GUEST_PID {
            return None;
        }
        // A parent that ran no program of its own, such as a subshell, most likely belongs to the latest command.
        self.program_of(ppid).or(self.latest_command)
    }

    /// Returns the latest program of the process.
    pub fn program_of(&self, pid: u32) -> Option<ProgramId> {
        self.processes.get(&pid).map(|process| process.latest_program)
    }

    /// After a restart, the same ids are other processes.
    pub fn forget_processes(&mut self) {
        self.processes.clear();
        self.latest_command = None;
    }

    /// Lists the `wanted` programs and their ancestors, depth first. It leaves out those under a program whose `exec` event is in
    /// `folded`.
    pub fn outline(&self, wanted: impl Iterator<Item = ProgramId>, folded: &[u32]) -> Vec<OutlineRow> {
        let sizes = self.subtree_sizes(wanted);
        let order = self.depth_first_order(&sizes);
        let mut rows = Vec::new();
        let mut position = 0;
        while position < order.len() {
            let index = order[position] as usize;
            rows.push(OutlineRow { program: ProgramId::from_index(index), descendants: sizes[index] - 1 });
            let is_folded = sizes[index] > 1 && folded.contains(&self.programs[index].event);
            position += if is_folded { sizes[index] as usize } else { 1 };
        }
        rows
    }

    /// Returns for each program how many rows it and its descendants take, which is 0 if none of them is wanted.
    fn subtree_sizes(&self, wanted: impl Iterator<Item = ProgramId>) -> Vec<u32> {
        let mut sizes = vec![0_u32; self.programs.len()];
        for program in wanted {
            sizes[program.index()] = 1;
        }
        for (index, program) in self.programs.iter().enumerate().rev() {
            if let Some(parent) = program.parent
                && sizes[index] > 0
            {
                sizes[parent.index()] = sizes[parent.index()].max(1) + sizes[index];
            }
        }
        sizes
    }

    /// Returns the indices of the programs that take any rows, in the order of those rows.
    fn depth_first_order(&self, sizes: &[u32]) -> Vec<u32> {
        let mut order = vec![0_u32; sizes.iter().filter(|size| **size > 0).count()];
        let mut next_root_row = 0;
        let mut next_child_row = vec![0_u32; sizes.len()];
        for (index, program) in self.programs.iter().enumerate() {
            if sizes[index] == 0 {
                continue;
            }
            let next_row = match program.parent {
                Some(parent) => &mut next_child_row[parent.index()],
                None => &mut next_root_row,
            };
            let row = *next_row;
            *next_row += sizes[index];
            order[row as usize] = index as u32;
            next_child_row[index] = row + 1;
        }
        order
    }
}
