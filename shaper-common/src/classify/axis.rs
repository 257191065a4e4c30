//! Looks a point up along an axis.

use crate::{
    abi::{
        compiled_policy::{Axis, CompiledPolicy, Generation, NONE, Slice},
        key::Address,
        trie::{MAX_TRIE_DEPTH, TrieNode},
    },
    machine::Machine,
};

impl Axis {
    pub fn value(&self, machine: &impl Machine, generation: Generation, point: Address) -> u32 {
        if self.len == 0 {
            return NONE;
        }
        match cell(machine.policy(generation), self.nodes, 0, point) {
            (child, true) => machine.descend(generation, self.nodes, child, point),
            (value, false) => value,
        }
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

/// The value below a cell that stands for a child.
pub fn descend(
    policy: impl CompiledPolicy,
    nodes: Slice<TrieNode>,
    mut child: u32,
    point: Address,
) -> u32 {
    for _ in 0..MAX_TRIE_DEPTH {
        match cell(policy, nodes, child.wrapping_sub(TrieNode::FIRST_CHILD), point) {
            (next, true) => child = next,
            (value, false) => return value,
        }
    }
    NONE
}

/// The cell of a node in which a point lies, and whether that stands for a child.
fn cell(
    policy: impl CompiledPolicy,
    nodes: Slice<TrieNode>,
    number: u32,
    [high, low]: Address,
) -> (u32, bool) {
    let Some(node) = nodes.get(&policy, number) else { return (NONE, false) };
    let word = TrieNode::word_of(number, node.cell_of(high, low));
    let cell = nodes.cast::<u32>().get(&policy, word).map_or(NONE, |cell| *cell);
    (cell, TrieNode::looks_like_a_child(cell) && node.shape & TrieNode::LEAF == 0)
}
