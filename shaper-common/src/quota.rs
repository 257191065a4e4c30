//! Allowances: so many bytes or packets for each key and period.
//!
//! **Problem.** Use must be exact on all CPUs, must survive a flood of other keys, and must start
//! again with each period even if no daemon is running.
//!
//! **Approach.** A [`Usage`] knows when its period ends, on the kernel's steady clock, and the first
//! packet after that renews it. Keys live in a table that evicts nothing, but where a slot whose
//! period is over is free. A new key takes the emptier of its two shelves, which keeps shelves from
//! overflowing until the whole table is nearly full. Only the keys of rules that observe give way.
//!
//! **Limits.** Two CPUs that renew or enter a key at the same moment may leave one packet uncounted.

use bytemuck::{Pod, Zeroable};

use crate::{
    abi::{key::Key, time::Ticks, word::Word},
    flows::{Label, Tag},
    parse::Packet,
};

pub const SLOTS: usize = 8;
pub const KNOWN_ENDS: usize = 32;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Allowance {
    /// Zero where the rule has no quota.
    pub amount: u64,
    pub per_byte: u32,
    pub per_segment: u32,
    /// That of a period; for a calendar, roughly.
    pub length: Ticks,
    /// A fingerprint of how the periods fall, above the flags of a [`Usage`].
    pub schedule: u64,
    /// Of the next calendar periods. Zeros where a period starts with a key's first packet.
    pub ends: [Ticks; KNOWN_ENDS],
}

impl Allowance {
    #[inline(always)]
    pub fn units(&self, packet: &Packet) -> u64 {
        u64::from(packet.bytes) * u64::from(self.per_byte)
            + u64::from(packet.segments) * u64::from(self.per_segment)
    }

    /// When the period ends that starts now, given the end of the key's last one.
    #[inline(always)]
    pub fn next_end(&self, now: Ticks, last_end: Ticks) -> Ticks {
        let furthest = self.ends[KNOWN_ENDS - 1];
        if furthest == 0 {
            return now + self.length;
        }
        // Stepping the wall clock moves the calendar. That must not make for a short extra period.
        let after = if last_end == 0 { now } else { now.max(last_end + self.length / 2) };
        let beyond = || furthest + ((after - furthest) / self.length.max(1) + 1) * self.length;
        self.ends.iter().copied().find(|end| *end > after).unwrap_or_else(beyond)
    }
}

#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Usage {
    pub ends_at: Word,
    pub used: Word,
    /// On top of the allowance, for this period.
    pub granted: Word,
    /// That of the allowance, with [`Usage::SPENT`].
    pub schedule: Word,
}

impl Usage {
    /// It has been reported as spent.
    pub const SPENT: u64 = 1;
    pub const IN_PACKETS: u64 = 1 << 1;
    pub const OBSERVED: u64 = 1 << 2;
    pub const FLAG_BITS: u32 = 3;

    /// Whether what it has counted still counts. Bytes cannot be turned into packets.
    #[inline(always)]
    pub fn is_running(&self, allowance: &Allowance, now: Ticks) -> bool {
        now < self.ends_at.get()
            && (self.schedule.get() ^ allowance.schedule) & Self::IN_PACKETS == 0
    }

    #[inline(always)]
    pub fn is_on_schedule(&self, allowance: &Allowance) -> bool {
        (self.schedule.get() ^ allowance.schedule) & !(Self::SPENT | Self::OBSERVED) == 0
    }

    #[inline(always)]
    fn observed(&self) -> u64 {
        self.schedule.get() / Self::OBSERVED % 2
    }

    /// Starts a new period if the last is over, and follows a change of schedule.
    #[inline(always)]
    pub fn refresh(&self, allowance: &Allowance, now: Ticks) {
        // In this order: a CPU that finds the period over holds a `used` from before any renewal.
        let used = self.used.get();
        let ends_at = self.ends_at.get();
        if now < ends_at && self.schedule.get() & !Self::SPENT == allowance.schedule {
            return;
        }
        if !self.is_running(allowance, now) && self.used.compare_and_swap(used, 0) == used {
            self.granted.set(0);
        }
        let is_on_schedule = self.is_on_schedule(allowance);
        if ends_at <= now || !is_on_schedule {
            self.ends_at.set(allowance.next_end(now, if is_on_schedule { ends_at } else { 0 }));
        }
        self.schedule.set(allowance.schedule);
    }

    #[inline(always)]
    pub fn total(&self, allowance: &Allowance) -> u64 {
        allowance.amount + self.granted.get()
    }

    /// Takes `units` if they are left of `total`, and gives what was used before.
    #[inline(always)]
    pub fn take(&self, units: u64, total: u64) -> Option<u64> {
        let before = self.used.fetch_add(units);
        if before + units > total {
            self.used.add(units.wrapping_neg());
            return None;
        }
        Some(before)
    }

    /// Tells whether this is news.
    #[inline(always)]
    pub fn flag_spent(&self) -> bool {
        let seen = self.schedule.get();
        seen & Self::SPENT == 0 && self.schedule.compare_and_swap(seen, seen | Self::SPENT) == seen
    }
}

#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct QuotaSet {
    pub tags: [Word; SLOTS],
    pub usages: [Usage; SLOTS],
    pub labels: [Label; SLOTS],
}

/// The two shelves that a key may be on, in a table of `1 << order`.
#[inline(always)]
pub fn shelves_of(tag: Tag, order: u32) -> [u32; 2] {
    [(tag.0 >> 32) as u32, tag.0 as u32 >> 4]
        .map(|bits| bits & 1u32.wrapping_shl(order).wrapping_sub(1))
}

/// Starts at a slot that the verifier cannot know, so that it need not follow each one apart.
#[inline(always)]
fn slots(tag: Tag) -> impl Iterator<Item = usize> {
    (0..SLOTS).map(move |step| ((tag.0 >> 1) as usize + step) % SLOTS)
}

#[inline(always)]
pub fn find(shelves: [&QuotaSet; 2], tag: Tag) -> Option<&Usage> {
    shelves[0].find(tag).or_else(|| shelves[1].find(tag))
}

/// Gives a new key a slot, unless both of its shelves are full.
#[inline(always)]
pub fn enter(
    [first, second]: [&QuotaSet; 2],
    tag: Tag,
    label: impl FnOnce() -> Key,
    now: Ticks,
    observes: bool,
) -> Option<&Usage> {
    let shelf = if second.load(now) < first.load(now) { second } else { first };
    let slot = shelf.vacancy(tag, now, observes)?;
    let holder = shelf.tags[slot].get();
    let winner = shelf.tags[slot].compare_and_swap(holder, tag.0);
    if winner == holder && holder != tag.0 {
        shelf.usages[slot].ends_at.set(0);
        shelf.labels[slot].set(&label());
    }
    (winner == holder || winner == tag.0).then_some(&shelf.usages[slot])
}

impl QuotaSet {
    #[inline(always)]
    pub fn find(&self, tag: Tag) -> Option<&Usage> {
        slots(tag).find(|slot| self.tags[*slot].get() == tag.0).map(|slot| &self.usages[slot])
    }

    #[inline(always)]
    fn vacancy(&self, tag: Tag, now: Ticks, observes: bool) -> Option<usize> {
        let free = slots(tag).find(|slot| self.usages[*slot].ends_at.get() <= now);
        if free.is_some() || observes {
            return free;
        }
        slots(tag).find(|slot| self.usages[*slot].observed() != 0)
    }

    /// The slots in use, of which one that is enforced outweighs all that are observed. It goes by
    /// the sign of a difference, since a branch for each slot would be 256 paths to verify.
    #[inline(always)]
    fn load(&self, now: Ticks) -> u64 {
        let is_used = |usage: &Usage| now.wrapping_sub(usage.ends_at.get()) >> 63;
        self.usages.iter().map(|usage| is_used(usage) << (4 - 4 * usage.observed())).sum()
    }
}
