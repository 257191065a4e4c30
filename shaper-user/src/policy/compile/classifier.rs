//! Builds the tables that `shaper_common::classify` searches.
//!
//! One sweep along each axis flips a term's bit where its ranges start and end. Each flip makes at
//! most one new chunk and one new row, so the work grows with the number of ranges.

use std::{hash::Hash, sync::Arc};

use foldhash::HashMap;
use shaper_common::abi::{
    compiled_policy::{Chunk, TERMS_PER_CHUNK},
    key::Field,
};

use crate::policy::{
    model::{
        conditions::{AXES, Conditions, Term, axis_of},
        steps::Steps,
    },
    syntax::ranges::Ranges,
};

#[derive(Default)]
pub struct Classifier {
    pub axes: [Steps; AXES],
    pub rows: Vec<u32>,
    pub chunks: Vec<Chunk>,
    pub chunks_per_row: usize,
    /// The rule of each term.
    pub terms: Vec<u32>,
    /// For each axis, the row of the terms that ask nothing of it.
    indifferent: [Vec<Chunk>; AXES],
}

impl Classifier {
    /// With no `interfaces` to match them against, conditions on the interface are left out.
    pub fn build(rules: &[Arc<Conditions>], interfaces: Option<&[(u32, String)]>) -> Self {
        let mut classifier = Self::default();
        let mut terms = Vec::new();
        for (rule, conditions) in (0..).zip(rules) {
            let indices = conditions.interfaces.0.as_ref().and(interfaces).map(|interfaces| {
                let included =
                    interfaces.iter().filter(|(_, name)| conditions.interfaces.include(name));
                Arc::new(Ranges::of_points(included.map(|(index, _)| (*index).into())))
            });
            for mut term in conditions.terms.iter().cloned() {
                term.0[axis_of(Field::INTERFACE)].clone_from(&indices);
                terms.push(term);
                classifier.terms.push(rule);
            }
        }
        classifier.chunks_per_row = terms.len().div_ceil(TERMS_PER_CHUNK as usize);
        let (mut chunks, mut rows) = (Interner::default(), Interner::default());
        classifier.axes = std::array::from_fn(|axis| sweep(&terms, axis, &mut chunks, &mut rows));
        classifier.indifferent = std::array::from_fn(|axis| {
            let chunk = |terms: &[Term]| {
                let word = |word: usize| {
                    (0..64)
                        .filter(|bit: &usize| {
                            terms.get(word * 64 + bit).is_some_and(|it| it.0[axis].is_none())
                        })
                        .map(|bit| 1u64 << bit)
                        .sum()
                };
                std::array::from_fn(word)
            };
            terms.chunks(TERMS_PER_CHUNK as usize).map(chunk).collect()
        });
        classifier.chunks = chunks.items;
        classifier.rows = rows.items.concat();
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
                rows.iter().map(|row| self.chunks[self.rows[*row as usize + column] as usize]);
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

fn sweep(
    terms: &[Term],
    axis: usize,
    chunks: &mut Interner<Chunk>,
    rows: &mut Interner<Vec<u32>>,
) -> Steps {
    let mut steps = Steps::default();
    if terms.iter().all(|term| term.0[axis].is_none()) {
        return steps;
    }
    let mut flips = Vec::new();
    for (index, term) in terms.iter().enumerate() {
        match &term.0[axis] {
            None => flips.push((0, index)),
            Some(ranges) => {
                let edges =
                    ranges.iter().flat_map(|(first, last)| [Some(first), last.checked_add(1)]);
                flips.extend(edges.flatten().map(|point| (point, index)));
            }
        }
    }
    flips.sort_unstable();

    let per_chunk = TERMS_PER_CHUNK as usize;
    let mut bits = vec![Chunk::default(); terms.len().div_ceil(per_chunk)];
    let mut row = vec![chunks.index_of(&Chunk::default()); bits.len()];
    let mut step =
        |point, row: &Vec<u32>| steps.set_from(point, rows.index_of(row) * row.len() as u32);
    step(0, &row);
    for at_point in flips.chunk_by(|a, b| a.0 == b.0) {
        for in_chunk in at_point.chunk_by(|a, b| a.1 / per_chunk == b.1 / per_chunk) {
            let column = in_chunk[0].1 / per_chunk;
            for (_, term) in in_chunk {
                bits[column][term % per_chunk / 64] ^= 1 << (term % 64);
            }
            row[column] = chunks.index_of(&bits[column]);
        }
        step(at_point[0].0, &row);
    }
    steps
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
