//! Builds the [trie](shaper_common::abi::trie) of a step function.

use bytemuck::Zeroable;
use shaper_common::abi::{key::Address, trie::TrieNode};

use crate::model::steps::Steps;

const MOST_CELLS: usize = 1 << 22;

/// Its root comes first. It is empty if the function is.
#[derive(Default)]
pub struct Trie(pub Vec<TrieNode>);

impl Trie {
    pub fn of(steps: &Steps) -> Self {
        let mut trie = Self::default();
        if let Some((_zero, edges)) = steps.starts.split_first() {
            trie.add(edges, &steps.values);
        }
        trie
    }

    /// Adds a node and all below it, and gives its number. Each edge lies between two `values`.
    fn add(&mut self, edges: &[Address], values: &[u32]) -> u32 {
        let (mut node, number) = (grid(edges), self.0.len() as u32);
        let last = node.shape >> TrieNode::LAST_CELL_SHIFT;
        let words = TrieNode::word_of(number, last + 1) as usize;
        self.0.resize((words * size_of::<u32>()).div_ceil(size_of::<TrieNode>()), node);
        let (mut passed, mut is_leaf) = (0, true);
        for cell in 0..=last {
            let ahead = edges[passed..].iter();
            let within = ahead.take_while(|[high, low]| node.cell_of(*high, *low) == cell).count();
            let first = passed + usize::from(within > 0 && starts_a_cell(&node, edges[passed]));
            passed += within;
            let is_plain = edges.is_empty() || !TrieNode::looks_like_a_child(values[first]);
            let content = if first == passed && is_plain {
                values[first]
            } else {
                is_leaf = false;
                TrieNode::FIRST_CHILD + self.add(&edges[first..passed], &values[first..=passed])
            };
            bytemuck::cast_slice_mut(&mut self.0)[TrieNode::word_of(number, cell) as usize] =
                content;
        }
        node.shape |= if is_leaf { TrieNode::LEAF } else { 0 };
        self.0[number as usize].shape = node.shape;
        number
    }
}

/// A node with about a cell for each edge, or with fewer if every edge then starts one.
fn grid(edges: &[Address]) -> TrieNode {
    let [first, last] = [edges.first(), edges.last()].map(|it| it.copied().unwrap_or_default());
    let half = usize::from(first[0] == last[0]);
    let last_cell = |shift: u32| ((last[half] >> shift) - (first[half] >> shift)).saturating_add(1);
    let budget = (edges.len() + 4).next_power_of_two().min(MOST_CELLS) as u64;
    let finest = edges.iter().fold(1 << 63, |any, edge| any | edge[half]).trailing_zeros();
    let shift = (finest..u64::BITS).find(|it| last_cell(*it) < budget).expect("two cells fit");
    let flags = if half == 1 { TrieNode::LOW } else { 0 };
    TrieNode {
        high: first[0],
        base: first[half] >> shift << shift,
        shape: (last_cell(shift) as u32) << TrieNode::LAST_CELL_SHIFT | flags | shift,
        ..TrieNode::zeroed()
    }
}

fn starts_a_cell(node: &TrieNode, [high, low]: Address) -> bool {
    let is_on_the_grid = |half: u64| half.trailing_zeros() >= node.shape % u64::BITS;
    if node.shape & TrieNode::LOW == 0 {
        low == 0 && is_on_the_grid(high)
    } else {
        is_on_the_grid(low)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use fastrand::Rng;
    use shaper_common::{abi::compiled_policy::NONE, classify::descend};

    use super::*;
    use crate::{compile::ImageBuilder, syntax::ranges::halves};

    /// Compares the trie with a binary search around each point, and gives its size in bytes.
    fn check(points: impl IntoIterator<Item = u128>, random: &mut Rng) -> usize {
        let (points, mut steps) = (BTreeSet::from_iter(points), Steps::default());
        for point in &points {
            let values = [NONE, random.u32(..1000), random.u32(TrieNode::FIRST_CHILD..)];
            steps.set_from(*point, values[[0, 1, 1, 1, 2][random.usize(..4 + points.len() % 2)]]);
        }
        let (trie, mut builder) = (Trie::of(&steps), ImageBuilder::default());
        let axis = builder.axis(&trie);
        for point in points.into_iter().chain([0]) {
            let near = [0, 1, u128::MAX, 1 << 64, !0 << 64, random.u128(..) >> random.u32(..128)];
            for point in near.map(|offset| point.wrapping_add(offset)) {
                let root = TrieNode::FIRST_CHILD;
                let value = descend(&builder.0[..], axis.nodes, root, halves(point));
                assert_eq!(value, steps.at(point));
            }
        }
        size_of_val(&trie.0[..])
    }

    #[test]
    fn a_trie_has_the_values_of_its_steps_however_they_lie() {
        let random = &mut Rng::with_seed(1);
        for _ in 0..400 {
            let mut points = Vec::new();
            for _ in 0..random.u8(1..6) {
                let (base, grain) = (random.u128(..) >> random.u32(..128), random.u32(..128));
                let spread = random.u32(..128);
                let cluster =
                    (0..random.u8(1..60)).map(|_| (base ^ random.u128(..) >> spread) << grain);
                points.extend(Vec::from_iter(cluster));
            }
            check(points, random);
        }
        // The deepest tries: steps that crowd ever closer around one point.
        for centre in [0u128, u128::MAX, 0x2001_0db8 << 96, random.u128(..)] {
            let around = |bit: u32| [centre.wrapping_add(1 << bit), centre.wrapping_sub(1 << bit)];
            check((0..128).flat_map(around), random);
        }
    }

    #[test]
    fn a_list_takes_little_room() {
        const HOSTS: usize = 20_000;
        let random = &mut Rng::with_seed(2);
        let scattered = Vec::from_iter((0..HOSTS).map(|_| u128::from(random.u32(..u32::MAX))));
        let edges = scattered.iter().flat_map(|host| [host << 96, (host + 1) << 96]);
        assert!(check(edges, random) < 64 * HOSTS);
        let in_a_row = (0..HOSTS as u128).map(|number| 0x2001_0db8 << 96 | number << 64);
        assert!(check(in_a_row, random) < 5 * HOSTS);
    }
}
