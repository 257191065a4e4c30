//! Builds the [trie](shaper_common::abi::trie) of a step function.

use bytemuck::Zeroable;
use shaper_common::abi::{
    compiled_policy::NONE,
    key::Address,
    trie::{TableLine, TrieNode},
};

use crate::{
    model::steps::Steps,
    syntax::ranges::{halves, point_of},
};

const MOST_CELLS: usize = 1 << 22;
/// A smaller trie stays in the cache.
const FILTERED_FROM: usize = 1 << 13;
const BITS_FOR_AN_EDGE: usize = 8;

/// Its root comes first. It is empty if the function is.
#[derive(Default)]
pub struct Trie(pub Vec<TrieNode>);

impl Trie {
    pub fn of(steps: &Steps) -> Self {
        Self::build(steps, false)
    }

    /// It has a table if it is long, which doubles its size.
    pub fn of_list(steps: &Steps) -> Self {
        Self::build(steps, true)
    }

    fn build(steps: &Steps, may_have_table: bool) -> Self {
        let mut trie = Self::default();
        if let Some((_zero, edges)) = steps.starts.split_first() {
            trie.add_filter(edges, &steps.values);
            if let Some(filter) = trie.0.first().filter(|_| may_have_table) {
                trie.add_table(steps, filter.cells[0]);
            }
            trie.add(edges, &steps.values);
        }
        trie
    }

    /// Adds a table of the prefixes that have the most common length, and another value than the
    /// `usual`. Its child is the node that is added next.
    fn add_table(&mut self, steps: &Steps, usual: u32) {
        let spans =
            steps.starts.windows(2).zip(&steps.values).filter(|(_, value)| **value != usual);
        let prefixes = spans.filter_map(|(ends, value)| {
            let (start, size) = (point_of(ends[0]), point_of(ends[1]) - point_of(ends[0]));
            (size.is_power_of_two() && start % size == 0).then_some((size.ilog2(), ends[0], *value))
        });
        let mut counts = [0; u128::BITS as usize];
        prefixes.clone().for_each(|(width, ..)| counts[width as usize] += 1);
        let (width, count) = (0..).zip(counts).max_by_key(|(_, count)| *count).unwrap_or_default();
        let mut lines = vec![TableLine::zeroed(); count * 3 / 4 + 1];

        const PER_LINE: usize = size_of::<TableLine>() / size_of::<TrieNode>();
        let (start, [high, base]) = ((self.0.len() + 1).div_ceil(PER_LINE), halves(!0 << width));
        let child = TrieNode::FIRST_CHILD + ((start + lines.len()) * PER_LINE) as u32;
        let cells = [start as u32, lines.len() as u32, child];
        let table = TrieNode { high, base, shape: TrieNode::TABLE, cells };
        for (_, key, value) in prefixes.filter(|it| it.0 == width) {
            let TableLine { keys, values, len } = &mut lines[table.line_of(key).1 as usize - start];
            if let Some(free) = keys.get_mut(*len as usize) {
                (*free, values[*len as usize]) = (key, value);
                *len += 1;
            }
        }
        self.0.resize(start * PER_LINE, table);
        self.0.extend_from_slice(bytemuck::cast_slice(&lines));
    }

    /// Adds none unless it would rule out most points. Its child is the node that is added next.
    fn add_filter(&mut self, edges: &[Address], values: &[u32]) {
        if edges.len() < FILTERED_FROM {
            return;
        }
        let mut root = grid(edges, BITS_FOR_AN_EDGE * edges.len());
        let last = root.last_cell();
        let cell_of = |edge: Option<&Address>| edge.map(|[high, low]| root.cell_of(*high, *low));
        let cells = |step: usize| {
            let start = step.checked_sub(1).and_then(|it| edges.get(it));
            cell_of(start).unwrap_or(0)..cell_of(edges.get(step)).unwrap_or(last) + 1
        };
        let usual =
            (0..values.len()).max_by_key(|step| cells(*step).len()).map_or(NONE, |it| values[it]);
        let bytes = (TrieNode::bit_of(last).0 as usize + 1) * size_of::<u32>();
        let mut filter = vec![TrieNode::zeroed(); bytes.div_ceil(size_of::<TrieNode>())];
        let (words, mut marked) = (bytemuck::cast_slice_mut::<_, u32>(&mut filter), 0);
        for step in (0..values.len()).filter(|step| values[*step] != usual) {
            for cell in cells(step) {
                let (word, bit) = TrieNode::bit_of(cell);
                words[word as usize] |= bit;
                marked += 1;
            }
            if marked > last / 4 {
                return;
            }
        }
        root.shape |= TrieNode::FILTER;
        root.cells = [usual, TrieNode::FIRST_CHILD + filter.len() as u32, filter[0].cells[2]];
        filter[0] = root;
        self.0 = filter;
    }

    /// Adds a node and all below it, and gives its number. Each edge lies between two `values`.
    fn add(&mut self, edges: &[Address], values: &[u32]) -> u32 {
        let (mut node, number) = (grid(edges, edges.len()), self.0.len() as u32);
        let last = node.last_cell();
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

/// A node with about so many cells, or with fewer if every edge then starts one.
fn grid(edges: &[Address], cells: usize) -> TrieNode {
    let [first, last] = [edges.first(), edges.last()].map(|it| it.copied().unwrap_or_default());
    let half = usize::from(first[0] == last[0]);
    let last_cell = |shift: u32| ((last[half] >> shift) - (first[half] >> shift)).saturating_add(1);
    let budget = (cells + 4).next_power_of_two().min(MOST_CELLS) as u64;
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
    use shaper_common::classify::descend;

    use super::*;
    use crate::compile::ImageBuilder;

    /// Compares the trie with a binary search around each point, and gives its size in bytes.
    fn check(points: impl IntoIterator<Item = u128>, random: &mut Rng) -> usize {
        let (points, mut steps) = (BTreeSet::from_iter(points), Steps::default());
        for point in &points {
            let values = [NONE, random.u32(..1000), random.u32(TrieNode::FIRST_CHILD..)];
            steps.set_from(*point, values[[0, 1, 1, 1, 2][random.usize(..4 + points.len() % 2)]]);
        }
        size_of_val(&compare(&steps, points, random).0[..])
    }

    fn compare(steps: &Steps, points: BTreeSet<u128>, random: &mut Rng) -> Trie {
        let (trie, mut builder) = (Trie::of_list(steps), ImageBuilder::default());
        let axis = builder.axis(&trie);
        for point in points.into_iter().chain([0]) {
            let near = [0, 1, u128::MAX, 1 << 64, !0 << 64, random.u128(..) >> random.u32(..128)];
            for point in near.map(|offset| point.wrapping_add(offset)) {
                let (image, point_in_halves) = (&builder.0[..], halves(point));
                let root = axis.root(image, point_in_halves, None);
                let value =
                    root.resolve(|child| descend(image, axis.nodes, child, point_in_halves));
                assert_eq!(value, steps.at(point));
            }
        }
        trie
    }

    #[test]
    fn a_filter_and_a_table_hide_no_address_of_a_long_list() {
        let random = &mut Rng::with_seed(3);
        for (shift, width, rest) in [(96, 96, NONE), (96, 104, 7), (64, 0, NONE), (0, 0, 3)] {
            let starts = (0..FILTERED_FROM).map(|_| {
                u128::from(random.u32(1 << 24..u32::MAX << 24)) << shift >> width << width
            });
            let (starts, mut steps) = (BTreeSet::from_iter(starts), Steps::default());
            steps.set_from(0, 4);
            steps.set_from(1 << width, rest);
            for start in &starts {
                steps.set_from(*start, random.u32(..5));
                steps.set_from(start + (1 << width), rest);
            }
            let edges = starts.iter().flat_map(|start| [*start, start + (1 << width)]).collect();
            assert_ne!(compare(&steps, edges, random).0[0].shape & TrieNode::FILTER, 0);
        }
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
