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

use bytemuck::Zeroable;

use crate::abi::{
    compiled_policy::{Chunk, Header, Image, NONE, TERMS_PER_CHUNK, axis},
    key::{Field, Key},
    word::Word,
};

/// An index into [`Header::entries`] and a side, or [`Match::NOTHING`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match(u32);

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

/// A [`Match`] below the upper bits of the hash that it is for, so it is read and written whole.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Answer(pub u64);

impl Answer {
    #[inline(always)]
    pub fn new(hash: u64, found: Match) -> Self {
        Self(hash >> Match::BITS << Match::BITS | u64::from(found.0))
    }

    #[inline(always)]
    pub fn to(self, hash: u64) -> Option<Match> {
        ((self.0 ^ hash) >> Match::BITS == 0).then_some(Match(self.0 as u32 & Match::NOTHING.0))
    }
}

/// The two latest [`Answer`]s for one value of the hash's low bits.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct MatchCache([Word; 2]);

impl MatchCache {
    pub const MAX_COUNT: u32 = 1 << Match::BITS;

    /// `count` is a power of two.
    #[inline(always)]
    pub fn index(hash: u64, count: u32) -> u32 {
        hash as u32 & count.wrapping_sub(1)
    }

    #[inline(always)]
    pub fn recall(&self, hash: u64, search: impl FnOnce() -> Option<Match>) -> Option<Match> {
        self.0.iter().find_map(|word| Answer(word.get()).to(hash)).or_else(|| {
            let found = search()?;
            self.0[1].set(self.0[0].get());
            self.0[0].set(Answer::new(hash, found).0);
            Some(found)
        })
    }
}

/// Packets with the same question get the same answer, under one image.
#[inline(always)]
pub fn question(header: &Header, key: &Key) -> u64 {
    header.secret.hash(key, &header.tested, header.memo_salt)
}

#[inline(never)]
pub fn search<I: Image>(image: I, header: &Header, key: &Key) -> Match {
    match first_rule(image, header, key) {
        NONE if header.subscribers == 0 => Match::NOTHING,
        NONE => subscriber(image, header, key),
        entry => Match::new(entry, key.is_egress()),
    }
}

#[inline(always)]
fn first_rule<I: Image>(image: I, header: &Header, key: &Key) -> u32 {
    let family = key.get(Field::FAMILY) as u32;
    // Hidden from the optimiser, which would hold each row twice on a stack of 512 bytes.
    let mut rows = [NONE; 2 + axis::FIELDS.len()];
    let (rows, key) = black_box((&mut rows, key));
    rows[0] = value(image, header, axis::SRC + family, key.src[0], key.src[1]);
    rows[1] = value(image, header, axis::DST + family, key.dst[0], key.dst[1]);
    for ((row, field), axis) in rows[2..].iter_mut().zip(axis::FIELDS).zip(axis::FIRST_FIELD..) {
        *row = value(image, header, axis, 0, key.get(field));
    }

    let mut term = NONE;
    let (found, rows) = (&mut term, &*rows);
    I::repeat(header.chunks_per_row, move |column| {
        let mut shared: Chunk = [u64::MAX; 8];
        for &row in rows {
            if row != NONE && !intersect(image, header, row + column, &mut shared) {
                return true;
            }
        }
        let Some(bit) = lowest_bit(&shared) else { return true };
        *found = column * TERMS_PER_CHUNK + bit;
        false
    });
    if term == NONE {
        return NONE;
    }
    header.terms.get(&image, term).map_or(NONE, |entry| *entry)
}

/// Tells whether any bit is left.
#[inline(always)]
fn intersect(image: impl Image, header: &Header, cell: u32, shared: &mut Chunk) -> bool {
    let chunk = header.rows.get(&image, cell).and_then(|chunk| header.chunks.get(&image, *chunk));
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
fn subscriber(image: impl Image, header: &Header, key: &Key) -> Match {
    let files = value(image, header, axis::FILES, 0, key.get(Field::INTERFACE));
    let owners = axis::OWNER + key.get(Field::FAMILY) as u32;
    for upload in [!key.is_egress(), key.is_egress()] {
        let [high, low] = if upload { key.src } else { key.dst };
        let owner = value(image, header, owners, high, low);
        if owner != NONE && files.wrapping_shr(owner >> axis::OWNER_FILE_SHIFT) & 1 != 0 {
            return Match::new(owner % (1 << axis::OWNER_FILE_SHIFT), upload);
        }
    }
    Match::NOTHING
}

/// The value of an axis at a point, by binary search.
#[inline(never)]
fn value<I: Image>(image: I, header: &Header, axis: u32, high: u64, low: u64) -> u32 {
    let Some(axis) = header.axes.get(&image, axis).filter(|axis| axis.steps != 0) else {
        return NONE;
    };
    // The step is one of `count` from `first` on.
    let mut span = (0, axis.steps);
    let (first, count) = (&mut span.0, &mut span.1);
    I::repeat(u32::BITS, move |_| {
        let half = *count / 2;
        if let Some(start) = axis.starts.get(&image, *first + half)
            && (start[0], start[1]) <= (high, low)
        {
            *first += half;
        }
        *count -= half;
        *count > 1
    });
    axis.values.get(&image, span.0).map_or(NONE, |value| *value)
}
