//! What it takes to [measure](crate::limiter::meter) a stream, and the ring that brings the results
//! to the daemon.

use bytemuck::{Pod, Zeroable};

use super::{
    side::Side,
    word::{Packed, Word},
};

/// The sender's packets write all of it. The receiver's only end the timer.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Meter {
    pub newest: Packed<Newest>,
    pub timer: Packed<Timer>,
    pub holes: Packed<Holes>,
    /// [`Segments`] that have not been reported yet.
    pub segments: Word,
}

/// For whom a stream is measured, and where.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Watch {
    pub owner: Owner,
    /// An interface's index, above a bit for the direction. Zero until it is measured.
    pub hook: u16,
    /// The shortest round trip to its receiver, in about 16ths of a millisecond.
    pub least: u16,
}

/// One side of a rule or a subscriber: its kind, above its first slot, above the side.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Owner(pub u32);

impl Owner {
    pub const NONE: Self = Self(0);
    const KIND_SHIFT: u32 = 30;

    pub fn new(slot: u32, side: Side, is_subscriber: bool) -> Self {
        Self((1 + u32::from(is_subscriber)) << Self::KIND_SHIFT | slot << 1 | side as u32)
    }

    /// A subscriber comes before a rule, and that before nobody.
    pub fn outranks(self, other: Self) -> bool {
        self.0 >> Self::KIND_SHIFT > other.0 >> Self::KIND_SHIFT
    }

    pub fn slot_and_side(self) -> Option<(u32, Side)> {
        let slot = (self.0 % (1 << Self::KIND_SHIFT)) >> 1;
        (self != Self::NONE).then_some((slot, Side::from_bit(self.0)))
    }
}

/// The segment that reaches furthest.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Newest {
    pub end: u32,
    /// When it went on, in about microseconds. The lowest bit is [`Self::LAST`].
    pub at: u32,
}

impl Newest {
    /// It seems to be all that its sender has had to send.
    pub const LAST: u32 = 1;
}

/// Times one round trip to a stream's receiver.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Timer {
    /// The sequence number or the timestamp that has to come back.
    pub number: u32,
    /// In about microseconds: when it started, or when the next may. The two lowest bits are one of
    /// the constants below.
    pub at: u32,
}

impl Timer {
    pub const IDLE: u32 = 0;
    pub const DATA: u32 = 1;
    pub const HANDSHAKE: u32 = 2;
    pub const TIMESTAMP: u32 = 3;
    pub const KIND: u32 = 3;
}

/// The segments that have not gone on from here, and so are still to come.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Holes {
    /// Those that shaper has dropped, and those that it has not seen.
    pub dropped: u16,
    pub missing: u16,
    /// The latest run of holes: where it starts, in 256 bytes, and when, in about 8ths of a millisecond.
    pub start: u16,
    pub at: u16,
}

/// What a data segment turns out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    New,
    /// It is resent since shaper has dropped it.
    Dropped,
    /// It is resent, and was lost on the sender's side or on the receiver's.
    LostBefore,
    LostBeyond,
    /// It was sent once, and others have overtaken it.
    Reordered,
}

/// A count for each [`Fate`], below a flag.
#[derive(Clone, Copy, Debug, Default)]
pub struct Segments(pub u64);

impl Segments {
    /// The sender has had nothing to send for a while.
    pub const IDLED: u64 = 1 << 60;
    const BITS: u32 = 12;
    const HALF_FULL: u64 = 0x0800_8008_0080_0800;
    /// Half of a count. No aggregate of ordinary segments has more.
    pub const MOST_AT_ONCE: u32 = 1 << (Self::BITS - 1);

    pub fn plus(self, fate: Fate, segments: u32) -> Self {
        Self(self.0 + (u64::from(segments) << (fate as u32 * Self::BITS)))
    }

    pub fn is_half_full(self) -> bool {
        self.0 & Self::HALF_FULL != 0
    }

    pub fn get(self, fate: Fate) -> u64 {
        (self.0 >> (fate as u32 * Self::BITS)) % (1 << Self::BITS)
    }
}

/// A round trip to a stream's receiver, or a count of its segments.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Measurement {
    /// Those of the stream, and of the one that comes back.
    pub owners: [Owner; 2],
    /// A [`RoundTrip`] or [`Segments`].
    pub value: u64,
    /// For a round trip: a hash of the receiver's address, and the time in about microseconds.
    pub peer: u32,
    pub at: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct RoundTrip {
    /// In about microseconds.
    pub time: u32,
    /// That of the [`Watch`].
    pub least: u16,
    /// Any of the constants below.
    pub flags: u16,
}

impl RoundTrip {
    /// The receiver may have waited before it answered.
    pub const AT_MOST: u16 = 1;
    /// It tells the value from [`Segments`].
    pub const MARK: u16 = 1 << 15;
}

pub const RING_LEN: usize = 1 << 15;

/// Each measurement takes the place of the oldest, so with no daemon nothing piles up.
#[repr(C)]
#[derive(Debug, Zeroable)]
pub struct Ring {
    pub written: Word,
    pub reserved: [Word; 7],
    /// What the daemon adds to the pause between a stream's samples, in ticks.
    pub extra_pause: Word,
    pub spare: [Word; 7],
    /// A [`Measurement`], and then its words and its number combined by XOR. That shows a reader
    /// whether it is whole.
    pub records: [[Word; 4]; RING_LEN],
}

impl Ring {
    pub fn write(&self, measurement: Measurement) {
        let (number, [a, b, c]) = (self.written.fetch_add(1), bytemuck::cast(measurement));
        let [first, second, third, check] = &self.records[number as usize % RING_LEN];
        first.set(a);
        second.set(b);
        third.set(c);
        check.set(!number ^ a ^ b ^ c);
    }

    /// Gives `None` for one that is being written, or has been overwritten.
    pub fn read(&self, number: u64) -> Option<Measurement> {
        let [a, b, c, check] = self.records[number as usize % RING_LEN].each_ref().map(Word::get);
        (check == !number ^ a ^ b ^ c).then(|| bytemuck::cast([a, b, c]))
    }
}
