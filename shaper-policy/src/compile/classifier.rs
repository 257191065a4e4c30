//! Builds the tables that `shaper_common::classify` searches.
//!
//! One sweep along each axis flips a term's bit where its ranges start and end. Terms with the same
//! ranges flip together, so the work grows with the number of ranges in distinct sets.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, binary_heap::PeekMut},
    hash::Hash,
    sync::Arc,
};

use foldhash::HashMap;
use shaper_common::abi::{
    compiled_policy::{Chunk, NONE, TERMS_PER_CHUNK, axis, summary_shift},
    key::Field,
};
use xxhash_rust::xxh3::xxh3_128;

use super::host::Host;
use crate::{
    model::{
        conditions::{AXES, Conditions, Term, axis_of},
        meta,
        meta::Meta,
        steps::Steps,
    },
    syntax::ranges::Ranges,
};

const PER_CHUNK: usize = TERMS_PER_CHUNK as usize;

#[derive(Default)]
pub struct Classifier {
    pub axes: [Steps; AXES],
    pub rows: Vec<u32>,
    pub chunks: Vec<Chunk>,
    pub chunks_per_row: usize,
    /// The rule of each term, or `NONE` where a column is not filled.
    pub terms: Vec<u32>,
    /// For each axis, the summary of the columns whose terms ask about it.
    pub asked_by: [u32; AXES],
    /// The mask of each axis that tests the firewall mark.
    pub masks: Vec<u32>,
    /// For each axis, the row of the terms that ask nothing of it.
    indifferent: [Vec<Chunk>; AXES],
}

impl Classifier {
    /// With no `host`, conditions on the interface, the cgroup and the mark are left out, and the
    /// terms stay in the order of their rules.
    pub fn build(rules: &[Arc<Conditions>], host: Option<&Host>) -> Self {
        let (owners, terms) = terms(rules, host);
        let chunks_per_row = terms.len().div_ceil(PER_CHUNK);
        let mut classifier =
            Self { chunks_per_row, terms: owners, masks: masks(rules), ..Self::default() };
        let mut numbers = Numbers::default();
        for axis in 0..AXES {
            let groups = Group::all(&terms, axis);
            let indifferent = &mut classifier.indifferent[axis];
            indifferent.resize(chunks_per_row, Chunk::default());
            for (column, bits) in
                groups.iter().filter(|it| it.is_indifferent()).flat_map(|it| &it.bits)
            {
                indifferent[*column] = *bits;
            }
            let asking = groups.iter().filter(|it| !it.is_indifferent()).flat_map(|it| &it.bits);
            let shift = summary_shift(chunks_per_row as u32);
            classifier.asked_by[axis] =
                asking.fold(0, |all, (column, _)| all | 1 << (column >> shift));
            sweep(&groups, chunks_per_row, &mut numbers, |found| {
                match found {
                    Found::Chunk(chunk) => classifier.chunks.push(*chunk),
                    Found::Row(row) => classifier.rows.extend(row),
                    Found::Step(point, row) => classifier.axes[axis].set_from(point, row),
                }
                true
            });
        }
        classifier
    }

    /// The rules that may cover `term`, in order: those with a term that accepts its lowest corner,
    /// and asks nothing where it does not.
    pub fn candidates(&self, term: &Term) -> impl Iterator<Item = usize> {
        let corners = self.axes.iter().zip(&term.0).filter(|(steps, _)| !steps.starts.is_empty());
        let rows: Vec<_> = corners
            .filter_map(|(steps, ranges)| Some(steps.at(ranges.as_ref()?.iter().next()?.0)))
            .collect();
        let words = (0..self.chunks_per_row).flat_map(move |column| {
            let chunks =
                rows.iter().map(|row| self.chunks[self.rows[*row as usize + 1 + column] as usize]);
            let open = self.indifferent.iter().zip(&term.0).filter(|(_, ranges)| ranges.is_none());
            chunks.chain(open.map(|(row, _)| row[column])).fold([u64::MAX; 8], |shared, chunk| {
                std::array::from_fn(|word| shared[word] & chunk[word])
            })
        });
        words.enumerate().filter(|(_, word)| *word != 0).flat_map(move |(index, word)| {
            let bits = (0..64).filter(move |bit| word >> bit & 1 != 0);
            bits.map(move |bit| self.terms[index * 64 + bit] as usize)
        })
    }
}

/// How many items each of a [`Classifier`]'s tables has.
#[derive(Default)]
pub struct Lengths {
    pub axes: [usize; AXES],
    pub rows: usize,
    pub chunks: usize,
    pub terms: usize,
}

impl Lengths {
    /// A quick upper bound.
    pub fn at_most(rules: &[Arc<Conditions>]) -> Self {
        let (_, terms) = terms(rules, Some(&Host::default()));
        let mut lengths = Self { terms: terms.len(), chunks: 1, ..Self::default() };
        for axis in 0..AXES {
            for group in Group::all(&terms, axis) {
                let edges = group.ranges.map_or(1, |ranges| 2 * ranges.len()) + 1;
                lengths.axes[axis] += edges;
                lengths.rows += edges * (1 + terms.len().div_ceil(PER_CHUNK));
                lengths.chunks += edges * group.bits.len();
            }
        }
        lengths
    }

    /// Sweeps while `go_on` allows, and keeps nothing. Interfaces would add a few rows.
    pub fn count(rules: &[Arc<Conditions>], go_on: impl Fn(&Self) -> bool) -> Self {
        let (_, terms) = terms(rules, Some(&Host::default()));
        let mut lengths = Self { terms: terms.len(), ..Self::default() };
        let (mut numbers, columns) = (Numbers::default(), terms.len().div_ceil(PER_CHUNK));
        for axis in 0..AXES {
            sweep(&Group::all(&terms, axis), columns, &mut numbers, |found| {
                match found {
                    Found::Chunk(_) => lengths.chunks += 1,
                    Found::Row(row) => lengths.rows += row.len(),
                    Found::Step(..) => lengths.axes[axis] += 1,
                }
                go_on(&lengths)
            });
        }
        lengths
    }
}

fn masks(rules: &[Arc<Conditions>]) -> Vec<u32> {
    meta::masks(rules.iter().map(|rule| &rule.meta))
}

/// The rule of each term, and the terms.
fn terms(rules: &[Arc<Conditions>], host: Option<&Host>) -> (Vec<u32>, Vec<Option<Term>>) {
    let masks = masks(rules);
    let of_rule = |(rule, conditions): (u32, &Arc<Conditions>)| {
        let terms =
            host.map_or_else(|| conditions.terms.clone(), |it| on_host(conditions, it, &masks));
        terms.into_iter().map(move |term| (rule, Some(term)))
    };
    let rules = (0..).zip(rules).filter(|(_, it)| host.is_none() || !it.is_unconditional());
    let terms = Vec::from_iter(rules.flat_map(of_rule));
    if host.is_some() { in_columns(terms) } else { terms }.into_iter().unzip()
}

/// Gives terms that ask about the same axes columns of their own, so that one axis can rule a whole
/// column out. Within a column they stay in the order of their rules.
fn in_columns(mut terms: Vec<(u32, Option<Term>)>) -> Vec<(u32, Option<Term>)> {
    let kind = |(_, term): &(u32, Option<Term>)| {
        term.as_ref().map(|term| term.0.each_ref().map(|it| Some(it.as_ref()?.is_empty())))
    };
    terms.sort_by_cached_key(kind);
    let kinds = terms.chunk_by(|a, b| kind(a) == kind(b)).map(<[_]>::len);
    let (lengths, mut terms) = (Vec::from_iter(kinds), terms.into_iter());
    let mut columns = Vec::with_capacity(terms.len());
    let mut follows_a_common_kind = false;
    for len in lengths {
        // Rare kinds share columns, or most of each would be empty.
        let is_common = len > PER_CHUNK / 2;
        if is_common || follows_a_common_kind {
            columns.resize(columns.len().next_multiple_of(PER_CHUNK), (NONE, None));
        }
        follows_a_common_kind = is_common;
        columns.extend(terms.by_ref().take(len));
    }
    columns.chunks_mut(PER_CHUNK).for_each(|column| column.sort_by_key(|(rule, _)| *rule));
    columns
}

fn on_host(conditions: &Conditions, host: &Host, masks: &[u32]) -> Vec<Term> {
    let Conditions { interfaces, meta: meta @ Meta { marks, .. }, terms, .. } = conditions;
    let ids = |named: &[(u32, String)], includes: &dyn Fn(&str) -> bool| {
        Arc::new(Ranges::of_points(named.iter().filter(|it| includes(&it.1)).map(|it| it.0.into())))
    };
    let indices =
        interfaces.0.is_some().then(|| ids(&host.interfaces, &|it| interfaces.include(it)));
    let cgroups = meta.asks_for_cgroup().then(|| ids(&host.cgroups, &|it| meta.includes(it)));
    let terms = terms.iter().cloned().map(|mut term| {
        term.0[axis_of(Field::INTERFACE)].clone_from(&indices);
        term.0[axis::CGROUP as usize].clone_from(&cgroups);
        if conditions.takes_unread { term.with_unread() } else { term }
    });
    let Some(marks) = marks else { return terms.collect() };
    let by_axis =
        (axis::FIRST_MARK..axis::FIRST_MARK + axis::MARK_MASKS).zip(masks).map(|(axis, mask)| {
            let values = marks.0.iter().filter(|it| it.mask == *mask).map(|it| it.value.into());
            (axis as usize, Arc::new(Ranges::of_points(values)))
        });
    let by_axis = by_axis.filter(|(_, values)| !values.is_empty());
    let on_axis = |(axis, values): (usize, Arc<Ranges>)| {
        terms.clone().map(move |mut term| {
            term.0[axis] = Some(values.clone());
            term
        })
    };
    by_axis.flat_map(on_axis).collect()
}

/// The terms that ask the same of an axis.
struct Group<'a> {
    ranges: Option<&'a Ranges>,
    /// Their bits in each column that has any.
    bits: Vec<(usize, Chunk)>,
}

impl<'a> Group<'a> {
    fn all(terms: &'a [Option<Term>], axis: usize) -> Vec<Self> {
        let mut groups = HashMap::default();
        for (index, term) in terms.iter().enumerate().filter_map(|it| Some((it.0, it.1.as_ref()?)))
        {
            let bits: &mut Vec<(usize, Chunk)> = groups.entry(term.0[axis].as_deref()).or_default();
            let (column, bit) = (index / PER_CHUNK, index % PER_CHUNK);
            if bits.last().is_none_or(|last| last.0 != column) {
                bits.push((column, Chunk::default()));
            }
            bits.last_mut().expect("the column is there").1[bit / 64] |= 1 << (bit % 64);
        }
        let mut groups =
            Vec::from_iter(groups.into_iter().map(|(ranges, bits)| Self { ranges, bits }));
        // Sort, so that the same policy always compiles to the same bytes.
        groups.sort_unstable_by_key(|group| group.bits[0]);
        groups
    }

    fn is_indifferent(&self) -> bool {
        self.ranges.is_none()
    }

    /// The points where its bits flip, in order.
    fn edge(&self, index: usize) -> Option<u128> {
        self.ranges.map_or((index == 0).then_some(0), |ranges| ranges.edge(index))
    }
}

/// What a sweep comes upon: a chunk or a row for the first time, or a point and where its row starts.
enum Found<'a> {
    Chunk(&'a Chunk),
    Row(&'a [u32]),
    Step(u128, u32),
}

/// Numbers the distinct chunks and rows by their digests, so that they need not be kept.
#[derive(Default)]
struct Numbers {
    chunks: HashMap<[u32; 4], u32>,
    rows: HashMap<[u32; 4], u32>,
}

/// Gives the number of `content`, and whether it is new.
fn number(known: &mut HashMap<[u32; 4], u32>, content: &[u8]) -> (u32, bool) {
    let next = known.len() as u32;
    let number = *known.entry(bytemuck::cast(xxh3_128(content))).or_insert(next);
    (number, number == next)
}

/// Ends early once `tell` gives `false` for a step.
fn sweep(
    groups: &[Group],
    columns: usize,
    numbers: &mut Numbers,
    mut tell: impl FnMut(Found) -> bool,
) {
    if groups.iter().all(Group::is_indifferent) {
        return;
    }
    let first_edges =
        groups.iter().enumerate().filter_map(|(group, it)| Some((it.edge(0)?, group)));
    let mut edges = BinaryHeap::from_iter(first_edges.map(Reverse));
    let mut passed = vec![0; groups.len()];
    let (mut bits, mut row) = (vec![Chunk::default(); columns], vec![0; 1 + columns]);
    let (mut point, mut changed) = (0, Vec::from_iter(0..columns));
    loop {
        while let Some(mut edge) = edges.peek_mut().filter(|edge| edge.0.0 == point) {
            let Reverse((_, group)) = *edge;
            for (column, flips) in &groups[group].bits {
                bits[*column].iter_mut().zip(flips).for_each(|(word, flip)| *word ^= flip);
                changed.push(*column);
            }
            passed[group] += 1;
            match groups[group].edge(passed[group]) {
                Some(next) => *edge = Reverse((next, group)),
                None => drop(PeekMut::pop(edge)),
            }
        }
        changed.sort_unstable();
        changed.dedup();
        for column in changed.drain(..) {
            let (chunk, is_new) = number(&mut numbers.chunks, bytemuck::bytes_of(&bits[column]));
            row[1 + column] = chunk;
            let shift = summary_shift(columns as u32);
            let mut summarised = bits.iter().skip(column >> shift << shift).take(1 << shift);
            let has_any = summarised.any(|chunk| *chunk != Chunk::default());
            row[0] = row[0] & !(1 << (column >> shift)) | u32::from(has_any) << (column >> shift);
            if is_new {
                tell(Found::Chunk(&bits[column]));
            }
        }
        let (index, is_new) = number(&mut numbers.rows, bytemuck::cast_slice(&row));
        if is_new {
            tell(Found::Row(&row));
        }
        match (tell(Found::Step(point, index * row.len() as u32)), edges.peek()) {
            (true, Some(Reverse((next, _)))) => point = *next,
            _ => return,
        }
    }
}

/// A list that holds each item once.
pub struct Interner<T> {
    pub items: Vec<T>,
    indices: HashMap<T, u32>,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self { items: Vec::new(), indices: HashMap::default() }
    }
}

impl<T: Clone + Eq + Hash> Interner<T> {
    pub fn index_of(&mut self, item: &T) -> u32 {
        self.indices.get(item).copied().unwrap_or_else(|| {
            let index = self.items.len() as u32;
            self.indices.insert(item.clone(), index);
            self.items.push(item.clone());
            index
        })
    }
}
