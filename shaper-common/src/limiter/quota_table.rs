//! The table of quotas: one slot for each key, and no key is ever evicted.
//!
//! **Problem.** Several CPUs may meet a new key in the same instant, and must all give it the same
//! slot. A flood of keys under one rule must leave room for those of other rules.
//!
//! **Approach.** A key may be in either of two sets, and takes a slot in the emptier one, which keeps
//! sets from overflowing. Whoever has chosen a slot proposes it in the key's first set. A CPU that
//! finds a proposal for its key there follows it, so all agree before any takes a slot.
//!
//! The table has over twice the slots that it promises. Any rule may add keys until that number is
//! reached, and beyond it only up to an equal part of it. The daemon frees slots and counts them
//! again. With no daemon, a rule's new keys take the slots of its own whose periods have ended.
//!
//! **Limits.** A key that returns in the very instant in which its ended slot is taken away has
//! that one packet left uncounted.

use crate::abi::{
    flows::Tag,
    key::{Field, Key},
    quota::{QuotaSet, SLOTS},
    time::Ticks,
    word::unbounded,
};

/// The two sets that a key may be in, in a table of `1 << order`.
pub fn sets_of(tag: Tag, order: u32) -> [u32; 2] {
    let mask = 1u32.wrapping_shl(order).wrapping_sub(1);
    [(tag.0 >> 32) as u32 & mask, tag.0 as u32 >> 4 & mask]
}

/// The order of a table that is sure to have room for so many keys.
pub fn order_for(keys: u32) -> u32 {
    (keys / 2 * 5).div_ceil(SLOTS as u32).next_power_of_two().ilog2()
}

/// A key that has no slot yet.
pub struct Newcomer {
    pub tag: Tag,
    /// The bits of its rule's id that a label keeps.
    pub owner: u64,
    /// Whether its rule may hold one more slot than it does.
    pub may_grow: bool,
    pub now: Ticks,
}

/// One of the slots of a key's two sets, numbered through both.
pub type Position = usize;
pub const POSITIONS: usize = 2 * SLOTS;

/// What came of an attempt to enter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// Another CPU has entered the key.
    Found,
    /// The slot is ours, and was free or another rule's. [`QuotaSet::admit`] has to follow.
    Grown,
    /// The same, but it was this rule's already.
    Recycled,
    /// Another key was quicker, and another attempt may succeed.
    Contended,
    Full,
}

/// The set and the slot in it.
pub fn locate(sets: [&QuotaSet; 2], position: Position) -> (&QuotaSet, usize) {
    (if position < SLOTS { sets[0] } else { sets[1] }, position % SLOTS)
}

pub fn find(sets: [&QuotaSet; 2], tag: Tag) -> Option<Position> {
    sets[0].find(tag).or_else(|| Some(SLOTS + sets[1].find(tag)?))
}

impl Newcomer {
    pub fn enter(&self, sets: [&QuotaSet; 2]) -> (Entry, Position) {
        let position = self.agree_on_a_slot(sets);
        if position >= POSITIONS {
            return (Entry::Full, 0);
        }
        let (set, slot) = locate(sets, position);
        let (holder, is_own) = (set.tags[slot].get(), self.owns(set, slot));
        let is_ours = |holder: u64| holder & !QuotaSet::ENTERING == self.tag.0;
        let entry = if is_ours(holder) {
            Entry::Found
        } else if self.may_take(set, slot) != 0
            && set.tags[slot].replace(holder, self.tag.0 | QuotaSet::ENTERING)
        {
            if is_own != 0 { Entry::Recycled } else { Entry::Grown }
        } else if is_ours(set.tags[slot].get()) {
            Entry::Found
        } else {
            Entry::Contended
        };
        (entry, position)
    }

    /// Gives [`POSITIONS`] if there is none.
    fn agree_on_a_slot(&self, sets: [&QuotaSet; 2]) -> Position {
        const POSITION: u64 = POSITIONS as u64 - 1;
        let is_for_us = |proposal: u64| (proposal ^ self.tag.0) & !POSITION == 0;
        // Read ahead of the slots: whoever enters the key after we have looked must change this.
        let seen = sets[0].proposal.get();
        let (ours, open) = self.survey(sets);
        let proposed = (seen & POSITION) as Position;
        if ours != 0 || open == 0 {
            return lowest_bit(ours);
        }
        if is_for_us(seen) && open >> proposed & 1 != 0 {
            return proposed;
        }
        let (first, second) = (open & 0xff, open & 0xff00);
        let choice =
            lowest_bit(if second.count_ones() > first.count_ones() { second } else { first });
        let standing =
            sets[0].proposal.compare_and_swap(seen, self.tag.0 & !POSITION | choice as u64);
        if standing != seen && is_for_us(standing) {
            (standing & POSITION) as Position
        } else {
            choice
        }
    }

    /// A bit for each position that holds this key, and for each that it may take.
    fn survey(&self, sets: [&QuotaSet; 2]) -> (u64, u64) {
        let (mut ours, mut open) = (0, 0);
        for position in 0..POSITIONS {
            let (set, slot) = locate(sets, position);
            // In this order, a slot that the key gets meanwhile shows in one of the two.
            open |= self.may_take(set, slot) << position;
            ours |= is_zero(set.tags[slot].get() & !QuotaSet::ENTERING ^ self.tag.0) << position;
        }
        (ours, open)
    }

    /// These give 1 or 0 with no branch, since one for each slot would be too many paths to verify.
    fn may_take(&self, set: &QuotaSet, slot: usize) -> u64 {
        let is_settled = !set.tags[slot].get() & QuotaSet::ENTERING;
        let has_ended = !self.now.wrapping_sub(set.usages[slot].period().end()) >> 63;
        is_settled & has_ended & (unbounded(self.may_grow.into()) | self.owns(set, slot))
    }

    fn owns(&self, set: &QuotaSet, slot: usize) -> u64 {
        !is_zero(set.tags[slot].get()) & is_zero(set.labels[slot].field(Field::OWNER) ^ self.owner)
    }
}

impl QuotaSet {
    pub fn find(&self, tag: Tag) -> Option<usize> {
        // It starts at a slot that the verifier cannot know, so that it need not follow each apart.
        let mut slots = (0..SLOTS).map(|step| ((tag.0 >> 1) as usize + step) % SLOTS);
        slots.find(|slot| self.tags[*slot].get() & !Self::ENTERING == tag.0)
    }

    /// Completes an entry. The key's period must have begun, or the slot would look free.
    pub fn admit(&self, slot: usize, tag: Tag, label: &Key) {
        self.labels[slot % SLOTS].set(label);
        self.tags[slot % SLOTS].set(tag.0);
    }
}

fn is_zero(word: u64) -> u64 {
    // Hidden from the optimiser, which would turn this back into a comparison, and that into a branch.
    !core::hint::black_box(word | word.wrapping_neg()) >> 63
}

/// 64 if there is none.
fn lowest_bit(word: u64) -> usize {
    // Counting the zeros below it needs no lookup table, unlike `trailing_zeros` on BPF.
    (u64::BITS - (word | word.wrapping_neg()).count_ones()) as usize
}
