//! Finds the first rule, or else the subscriber, that a packet matches.
//!
//! **Problem.** Trying ten thousand rules in turn neither verifies nor runs at line rate.
//!
//! **Approach.** The daemon turns each rule into terms: plain conjunctions, with a set of values
//! on each axis. A trie for each axis gives a row with a bit for each term that accepts the packet's
//! value, and the first rule among the bits that all rows share is the match. Rows are cut into
//! columns, and equal chunks are stored once.
//!
//! Terms that ask about the same axes share columns, and each row starts with a summary of the
//! columns in which it has any bit. So the summaries alone rule most columns out, and often all.
//! The answer is remembered under a hash of the fields that the policy tests. A rule with no
//! condition has no term, or it would leave a column open for every packet.
//!
//! **Limits.** A flood that varies a tested field pays for a search with every packet.

use core::hint::black_box;

use bytemuck::Zeroable;

use super::score::Score;
use crate::{
    abi::{
        compiled_policy::{
            Chunk, CompiledPolicy, Header, NONE, TERMS_PER_CHUNK, axis, summary_shift,
        },
        key::{Field, Key},
        word::Word,
    },
    features::Features,
    machine::Machine,
    stages::job::Job,
    steps::{Lookup, SlowSteps},
};

/// An index into [`Header::entries`] and a side, or [`Match::NOTHING`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match(pub u32);

impl Match {
    const BITS: u32 = 21;
    pub const NOTHING: Self = Self((1 << Self::BITS) - 1);
    pub const MAX_ENTRIES: u32 = Self::NOTHING.entry();

    const fn new(entry: u32, side: bool) -> Self {
        Self(entry << 1 | side as u32)
    }

    pub const fn entry(self) -> u32 {
        self.0 >> 1
    }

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
    pub fn index(hash: u64, count: u32) -> u32 {
        hash as u32 & count.wrapping_sub(1)
    }

    pub fn recall(&self, hash: u64) -> Option<Match> {
        let word = self.0.iter().map(Word::get).find(|word| (word ^ hash) >> Match::BITS == 0)?;
        Some(Match(word as u32 & Match::NOTHING.0))
    }

    pub fn remember(&self, hash: u64, found: Match) {
        let [latest, earlier] = self.0;
        earlier.set(latest.get());
        latest.set(hash >> Match::BITS << Match::BITS | u64::from(found.0));
    }
}

/// Packets with the same question get the same answer, under one policy. `digest` is a hash of their metadata.
pub fn question(header: &Header, key: &Key, digest: u64) -> u64 {
    header.secret.hash(key, &header.tested, header.cache_salt ^ digest)
}

const ROWS_OF_KEY: usize = 2 + axis::FIELDS.len();
const ROWS: usize = ROWS_OF_KEY + (axis::OF_RULES - axis::VNI) as usize;

/// A search under way. It lies in the job, since the stack has no room for it.
#[repr(C)]
#[derive(Debug, Zeroable)]
pub struct Search {
    /// These outlast the search. The filters are those of the source and of the destination.
    pub cache_score: Score,
    filter_scores: [Score; 2],
    /// What the packet leads to along each axis of rules: its addresses, its fields and its metadata.
    rows: [u32; ROWS],
    /// The columns in which all of them have a bit.
    summary: u32,
    /// The next of those to look at, and what the rows share there.
    column: u32,
    shared: Chunk,
    /// The first of the rules that have matched.
    entry: u32,
}

pub fn search(machine: &impl SlowSteps, header: &Header, job: &mut Job) -> Match {
    // A hook that a change takes away keeps its old program until that change is in force.
    if !machine.features().has(Features::METADATA) && header.flags & Header::METADATA != 0 {
        return Match::NOTHING;
    }
    if header.chunks_per_row != 0 {
        if machine.find_rows(job) {
            machine.find_first_rule(job);
        }
        if job.search.entry != NONE {
            return Match::new(job.search.entry, job.packet.key.is_egress());
        }
    }
    if header.subscribers == 0 { Match::NOTHING } else { machine.find_subscriber(job) }
}

/// Whether a program that reads no metadata is past its last row.
fn is_past_end(machine: &impl Machine, row: usize) -> bool {
    row == ROWS_OF_KEY && !machine.features().has(Features::METADATA)
}

/// Tells whether their summaries leave any column. It starts the search at the rule with no condition.
pub fn find_rows(machine: &impl Machine, job: &mut Job) -> Lookup<bool> {
    job.search.entry = NONE;
    let policy = machine.policy(job.generation);
    let header = policy.header()?;
    let (axes, direction) = (header.axes.get(&policy, 0)?, [0, job.packet.key.is_egress().into()]);
    job.search.entry = axes[axis::DEFAULTS as usize].value(machine, job.generation, direction);
    // The row of each field starts as its point.
    for (row, field) in job.search.rows[2..].iter_mut().zip(axis::FIELDS) {
        *row = job.packet.key.get(field) as u32;
    }
    job.search.summary = u32::MAX;
    for index in 0..ROWS {
        if is_past_end(machine, index) {
            break;
        }
        // Read afresh. Left to itself, the optimiser keeps every point on the stack.
        let Job { packet, generation, metadata, search, .. } = black_box(&mut *job);
        let (key, Search { rows, summary, filter_scores, .. }) = (&packet.key, search);
        let number = match index as u32 {
            0 => axis::SRC + key.get(Field::FAMILY) as u32,
            1 => axis::DST + key.get(Field::FAMILY) as u32,
            later => axis::FIRST_FIELD + later - 2,
        };
        let axis = &axes[axis::place(number) as usize % axes.len()];
        if *summary & axis.asked_by == 0 {
            rows[index] = NONE;
            continue;
        }
        let point = match index {
            0 => key.src,
            1 => key.dst,
            2..ROWS_OF_KEY => [0, rows[index].into()],
            _ => [0, metadata.point(packet, number, axis.mask)],
        };
        rows[index] = axis.value_by(machine, *generation, point, filter_scores.get_mut(index));
        if rows[index] != NONE {
            *summary &= header.rows.get(&machine.policy(*generation), rows[index])?;
            if *summary == 0 {
                return Some(false);
            }
        }
    }
    Some(true)
}

pub fn find_first_rule<M: Machine>(machine: &M, job: &mut Job) -> Lookup {
    let policy = machine.policy(job.generation);
    let header = policy.header()?;
    job.search.column = next_column(header, job.search.summary, 0);
    let step = &mut *job;
    M::repeat(header.chunks_per_row, move |_| {
        let policy = machine.policy(step.generation);
        let Search { rows, summary, column, shared, entry, .. } = &mut step.search;
        *shared = [u64::MAX; 8];
        if intersect_all(machine, policy, header, rows, *column, shared)
            && let Some(bit) = lowest_bit(shared)
            // The verifier cannot bound the sum as the optimiser does.
            && let Some(found) = header.terms.get(&policy, black_box(*column * TERMS_PER_CHUNK + bit))
        {
            *entry = *found.min(entry);
        }
        *column = next_column(header, *summary, *column + 1);
        *column < header.chunks_per_row
    });
    Some(())
}

/// The first from `column` on that the summary leaves open, or one past the end.
fn next_column(header: &Header, summary: u32, column: u32) -> u32 {
    let shift = summary_shift(header.chunks_per_row);
    let open = u64::from(summary) & u64::MAX.wrapping_shl(column >> shift) | 1 << u32::BITS;
    column.max(zeros_below(open) << shift)
}

/// Tells whether any bit is left.
fn intersect_all(
    machine: &impl Machine,
    policy: impl CompiledPolicy,
    header: &Header,
    rows: &[u32; ROWS],
    column: u32,
    shared: &mut Chunk,
) -> bool {
    for (index, &row) in rows.iter().enumerate() {
        if is_past_end(machine, index) {
            break;
        }
        if row != NONE && !intersect(policy, header, row + 1 + column, shared) {
            return false;
        }
    }
    true
}

fn intersect(policy: impl CompiledPolicy, header: &Header, cell: u32, shared: &mut Chunk) -> bool {
    // Read afresh. Left to itself, the optimiser keeps a copy on the stack.
    let shared = black_box(shared);
    let chunk = header.rows.get(&policy, cell).and_then(|chunk| header.chunks.get(&policy, *chunk));
    for (word, other) in shared.iter_mut().zip(chunk.into_iter().flatten()) {
        *word &= other;
    }
    shared.iter().fold(0, |any, word| any | word) != 0
}

fn lowest_bit(chunk: &Chunk) -> Option<u32> {
    let (word, index) = chunk.iter().zip(0..).find(|(word, _)| **word != 0)?;
    Some(index * u64::BITS + zeros_below(*word))
}

/// Unlike `trailing_zeros` on BPF, this needs no lookup table.
fn zeros_below(word: u64) -> u32 {
    u64::BITS - (word | word.wrapping_neg()).count_ones()
}

/// Between two subscribers, a packet is the sender's upload on its way in, and the receiver's
/// download on its way out.
pub fn find_subscriber(machine: &impl Machine, job: &mut Job) -> Lookup<Match> {
    let (generation, key, policy) =
        (job.generation, &job.packet.key, machine.policy(job.generation));
    let axes = policy.header()?.axes.get(&policy, 0)?;
    let files =
        axes[axis::FILES as usize].value(machine, generation, [0, key.get(Field::INTERFACE)]);
    let owners = &axes[(axis::OWNER as usize + key.get(Field::FAMILY) as usize) % axes.len()];
    for upload in [!key.is_egress(), key.is_egress()] {
        let owner = owners.value(machine, generation, if upload { key.src } else { key.dst });
        if owner != NONE && files.wrapping_shr(owner >> axis::OWNER_FILE_SHIFT) & 1 != 0 {
            let download = 1 << u32::from(key.is_egress() != upload);
            let seen = &machine.host_state()?.download_directions;
            if seen.get() & download == 0 {
                seen.set_bits(download);
            }
            return Some(Match::new(owner % (1 << axis::OWNER_FILE_SHIFT), upload));
        }
    }
    Some(Match::NOTHING)
}
