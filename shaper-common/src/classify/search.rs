//! Finds the first rule, or else the subscriber, that a packet matches.
//!
//! **Problem.** Trying ten thousand rules in turn neither verifies nor runs at line rate.
//!
//! **Approach.** The daemon turns each rule into terms: plain conjunctions, with a set of values
//! on each axis. A binary search along an axis gives a row with a bit for each term that accepts
//! the packet's value, and the lowest bit that all rows share is the match. Rows are cut into
//! chunks, and equal chunks are stored once. The answer is remembered under a hash of the fields
//! that the policy tests, so only a flow's first packet pays for the search.
//!
//! **Limits.** A flood that varies a tested field pays for a search with every packet.

use core::hint::black_box;

use crate::abi::{
    compiled_policy::{Chunk, CompiledPolicy, Header, NONE, TERMS_PER_CHUNK, axis},
    key::{Field, Key},
    word::Word,
};
use crate::machine::Machine;

/// An index into [`Header::entries`] and a side, or [`Match::NOTHING`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match(pub u32);

impl Match {
    const BITS: u32 = 21;
    pub const NOTHING: Self = Self((1 << Self::BITS) - 1);
    pub const MAX_ENTRIES: u32 = Self::NOTHING.entry();

    #[inline(always)]
    const fn new(entry: u32, side: bool) -> Self {
        Self(entry << 1 | side as u32)
    }

    #[inline(always)]
    pub const fn entry(self) -> u32 {
        self.0 >> 1
    }

    #[inline(always)]
    pub const fn side(self) -> u32 {
        self.0 & 1
    }
}

/// The two latest matches for one value of a hash's low bits. Each lies below the upper bits of
/// its hash, so it is read and written whole.
pub struct MatchCache<'a>(pub &'a [Word; 2]);

impl MatchCache<'_> {
    pub const MAX_COUNT: u32 = 1 << Match::BITS;

    /// `count` is a power of two.
    #[inline(always)]
    pub fn index(hash: u64, count: u32) -> u32 {
        hash as u32 & count.wrapping_sub(1)
    }

    #[inline(always)]
    pub fn recall(&self, hash: u64, search: impl FnOnce() -> Match) -> Match {
        let [latest, earlier] = self.0;
        for word in self.0 {
            let word = word.get();
            if (word ^ hash) >> Match::BITS == 0 {
                return Match(word as u32 & Match::NOTHING.0);
            }
        }
        let found = search();
        earlier.set(latest.get());
        latest.set(hash >> Match::BITS << Match::BITS | u64::from(found.0));
        found
    }
}

/// Packets with the same question get the same answer, under one policy. `digest` is that of their metadata.
#[inline(always)]
pub fn question(header: &Header, key: &Key, digest: u64) -> u64 {
    header.secret.hash(key, &header.tested, header.cache_salt ^ digest)
}

/// `more_rows` are those of the packet's metadata, or none.
#[inline(always)]
pub fn search<M: Machine, const N: usize>(
    policy: impl CompiledPolicy,
    header: &Header,
    key: &Key,
    more_rows: &[u32; N],
) -> Match {
    // A hook that a change takes away keeps its old program until that change is in force.
    if N == 0 && header.flags & Header::METADATA != 0 {
        return Match::NOTHING;
    }
    match first_rule::<M, N>(policy, header, key, more_rows) {
        NONE if header.subscribers == 0 => Match::NOTHING,
        NONE => subscriber::<M>(policy, header, key),
        entry => Match::new(entry, key.is_egress()),
    }
}

#[inline(always)]
fn first_rule<M: Machine, const N: usize>(
    policy: impl CompiledPolicy,
    header: &Header,
    key: &Key,
    more_rows: &[u32; N],
) -> u32 {
    let family = key.get(Field::FAMILY) as u32;
    // Hidden from the optimiser, which would hold each row twice on a stack of 512 bytes.
    let mut rows = [NONE; 2 + axis::FIELDS.len()];
    let (rows, key) = black_box((&mut rows, key));
    rows[0] = value::<M>(policy, header, axis::SRC + family, key.src[0], key.src[1]);
    rows[1] = value::<M>(policy, header, axis::DST + family, key.dst[0], key.dst[1]);
    for ((row, field), axis) in rows[2..].iter_mut().zip(axis::FIELDS).zip(axis::FIRST_FIELD..) {
        *row = value::<M>(policy, header, axis, 0, key.get(field));
    }

    let mut term = NONE;
    let (found, rows) = (&mut term, &*rows);
    M::repeat(header.chunks_per_row, move |column| {
        let mut shared: Chunk = [u64::MAX; 8];
        if !intersect_all(policy, header, rows, column, &mut shared)
            || !intersect_all(policy, header, more_rows, column, &mut shared)
        {
            return true;
        }
        let Some(bit) = lowest_bit(&shared) else { return true };
        *found = column * TERMS_PER_CHUNK + bit;
        false
    });
    if term == NONE {
        return NONE;
    }
    header.terms.get(&policy, term).map_or(NONE, |entry| *entry)
}

/// Tells whether any bit is left, as the next does.
#[inline(always)]
fn intersect_all<const N: usize>(
    policy: impl CompiledPolicy,
    header: &Header,
    rows: &[u32; N],
    column: u32,
    shared: &mut Chunk,
) -> bool {
    for &row in rows {
        if row != NONE && !intersect(policy, header, row + column, shared) {
            return false;
        }
    }
    true
}

#[inline(always)]
fn intersect(policy: impl CompiledPolicy, header: &Header, cell: u32, shared: &mut Chunk) -> bool {
    let chunk = header.rows.get(&policy, cell).and_then(|chunk| header.chunks.get(&policy, *chunk));
    for (word, other) in shared.iter_mut().zip(chunk.into_iter().flatten()) {
        *word &= other;
    }
    shared.iter().fold(0, |any, word| any | word) != 0
}

#[inline(always)]
fn lowest_bit(chunk: &Chunk) -> Option<u32> {
    let (word, index) = chunk.iter().zip(0..).find(|(word, _)| **word != 0)?;
    // Counting the zeros below it needs no lookup table, unlike `trailing_zeros` on BPF.
    Some(index * u64::BITS + u64::BITS - (word | word.wrapping_neg()).count_ones())
}

/// Between two subscribers, a packet is the sender's upload on its way in, and the receiver's
/// download on its way out.
#[inline(always)]
fn subscriber<M: Machine>(policy: impl CompiledPolicy, header: &Header, key: &Key) -> Match {
    let files = value::<M>(policy, header, axis::FILES, 0, key.get(Field::INTERFACE));
    let owners = axis::OWNER + key.get(Field::FAMILY) as u32;
    for upload in [!key.is_egress(), key.is_egress()] {
        let [high, low] = if upload { key.src } else { key.dst };
        let owner = value::<M>(policy, header, owners, high, low);
        if owner != NONE && files.wrapping_shr(owner >> axis::OWNER_FILE_SHIFT) & 1 != 0 {
            return Match::new(owner % (1 << axis::OWNER_FILE_SHIFT), upload);
        }
    }
    Match::NOTHING
}

/// The value of an axis at a point, by binary search.
#[inline(never)]
pub(super) fn value<M: Machine>(
    policy: impl CompiledPolicy,
    header: &Header,
    axis: u32,
    high: u64,
    low: u64,
) -> u32 {
    let Some(axis) = header.axes.get(&policy, axis).filter(|axis| axis.steps != 0) else {
        return NONE;
    };
    // The step is one of `count` from `first` on.
    let mut span = (0, axis.steps);
    let (first, count) = (&mut span.0, &mut span.1);
    M::repeat(u32::BITS, move |_| {
        let half = *count / 2;
        if let Some(start) = axis.starts.get(&policy, *first + half)
            && (start[0], start[1]) <= (high, low)
        {
            *first += half;
        }
        *count -= half;
        *count > 1
    });
    axis.values.get(&policy, span.0).map_or(NONE, |value| *value)
}
