//! Looks a point up along an axis.

use super::score::Score;
use crate::{
    abi::{
        compiled_policy::{Axis, CompiledPolicy, Generation, NONE, Slice},
        key::Address,
        trie::{MAX_TRIE_DEPTH, TableLine, TrieNode},
        word::opaque,
    },
    machine::Machine,
};

/// The verifier follows each turn of a loop, so a call goes down only so far.
const LEVELS_AT_ONCE: u32 = 8;

/// What a cell of a trie holds: a value, or above that a bit which makes it a child.
#[derive(Clone, Copy)]
pub struct Cell(pub u64);

impl Cell {
    const fn new(content: u32, is_child: bool) -> Self {
        Self((is_child as u64) << 32 | content as u64)
    }

    const fn is_child(self) -> bool {
        self.0 >> 32 != 0
    }

    /// The value below it. `descend` is [`descend`], for one trie and one point.
    pub fn resolve(mut self, descend: impl Fn(u32) -> Self) -> u32 {
        let mut calls = 0;
        while self.is_child() && calls <= (MAX_TRIE_DEPTH / LEVELS_AT_ONCE) as usize {
            // The optimiser would count in half a word of the stack, where the verifier cannot follow.
            (self, calls) = (descend(self.0 as u32), opaque(calls + 1));
        }
        self.0 as u32
    }
}

impl Axis {
    pub fn value(&self, machine: &impl Machine, generation: Generation, point: Address) -> u32 {
        self.value_by(machine, generation, point, None)
    }

    /// The same. `score` is that of its filter, if it has one.
    pub fn value_by(
        &self,
        machine: &impl Machine,
        generation: Generation,
        point: Address,
        score: Option<&mut Score>,
    ) -> u32 {
        let root = self.root(machine.policy(generation), point, score);
        root.resolve(|child| machine.descend(generation, self.nodes, child, point))
    }

    /// The cell of the root in which a point lies.
    pub fn root(
        &self,
        policy: impl CompiledPolicy,
        [high, low]: Address,
        mut score: Option<&mut Score>,
    ) -> Cell {
        if self.len == 0 {
            return Cell::new(NONE, false);
        }
        let Some(root) = self.nodes.get(&policy, 0) else { return Cell::new(NONE, false) };
        let cell = root.cell_of(high, low);
        if root.shape & TrieNode::FILTER == 0 {
            return content(policy, self.nodes, (0, root), cell);
        }
        if score.as_mut().is_none_or(|it| it.is_worth_asking()) {
            let (word, bit) = TrieNode::bit_of(cell);
            let is_ruled_out = word_at(policy, self.nodes, word) & bit == 0;
            score.into_iter().for_each(|it| it.note(is_ruled_out));
            if is_ruled_out {
                return Cell::new(root.cells[0], false);
            }
        }
        Cell::new(root.cells[1], true)
    }
}

/// The value of one of [`axis`](crate::abi::compiled_policy::axis) at a point.
pub fn value(
    machine: &impl Machine,
    generation: Generation,
    axis: u32,
    point: Address,
) -> Option<u32> {
    let policy = machine.policy(generation);
    let axis = policy.header()?.axes.get(&policy, 0)?.get(axis as usize)?;
    Some(axis.value(machine, generation, point)).filter(|value| *value != NONE)
}

/// Goes down from a child, until it finds a value or has gone [`LEVELS_AT_ONCE`] deep.
pub fn descend(
    policy: impl CompiledPolicy,
    nodes: Slice<TrieNode>,
    child: u32,
    point @ [high, low]: Address,
) -> Cell {
    let (mut cell, mut level) = (Cell::new(child, true), 0);
    while cell.is_child() && level < LEVELS_AT_ONCE as usize {
        let number = (cell.0 as u32).wrapping_sub(TrieNode::FIRST_CHILD);
        let Some(node) = nodes.get(&policy, number) else { return Cell::new(NONE, false) };
        cell = if level == 0 && node.shape & TrieNode::TABLE != 0 {
            let (key, line) = node.line_of(point);
            let value = nodes.cast::<TableLine>().get(&policy, line).and_then(|it| it.get(key));
            Cell::new(value.unwrap_or(node.cells[2]), value.is_none())
        } else {
            content(policy, nodes, (number, node), node.cell_of(high, low))
        };
        level = opaque(level + 1);
    }
    cell
}

fn content(
    policy: impl CompiledPolicy,
    nodes: Slice<TrieNode>,
    (number, node): (u32, &TrieNode),
    cell: u32,
) -> Cell {
    let content = word_at(policy, nodes, TrieNode::word_of(number, cell));
    Cell::new(content, TrieNode::looks_like_a_child(content) && node.shape & TrieNode::LEAF == 0)
}

fn word_at(policy: impl CompiledPolicy, nodes: Slice<TrieNode>, index: u32) -> u32 {
    // The optimiser could bound it in ways that the verifier cannot.
    nodes.cast::<u32>().get(&policy, opaque(index as usize) as u32).map_or(NONE, |word| *word)
}
