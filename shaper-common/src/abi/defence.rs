//! What defended pools know of their sources, and of floods.

use bytemuck::{Pod, Zeroable};

use super::{
    flows::Label,
    tally::PackedTally,
    word::{Packed, Word},
};

pub const SOURCE_SETS_PER_PAGE: u32 = 16_384;
pub const MAX_SOURCE_PAGES: u32 = 256;
pub const SIGNATURES: usize = 4;
pub const SAMPLES: usize = 4096;
pub const GAUGES: usize = 16_384;
pub const REPLY_BUDGETS: usize = 16_384;
/// Enough for Ethernet, two tags, IPv6 and TCP with the options of a SYN.
pub const HEADER_WORDS: usize = 15;

/// One cache line, with a word for each source.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct SourceSet(pub [Word; 8]);

/// The order in which a flooded limit serves packets, the last first.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// A stranger whose packet has the flood's signature.
    Suspect = 1,
    /// The same for a source that has been seen before.
    ReturningSuspect,
    Stranger,
    /// It has come back once or twice, from other ports.
    Returning,
    /// It has come back from the same port, or often.
    Regular,
    /// It was there before the flood.
    Established,
    /// The same, and it has come often.
    LongStanding,
    /// Its handshake has finished, the other end has sent to it, or it has answered a challenge.
    Proven,
}

impl Rank {
    pub const ALL: [Self; 8] = [
        Self::Suspect,
        Self::ReturningSuspect,
        Self::Stranger,
        Self::Returning,
        Self::Regular,
        Self::Established,
        Self::LongStanding,
        Self::Proven,
    ];
}

/// What one side of a pool has of the defence, if it is defended or lies below one that is.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct FloodState {
    pub gauge: Gauge,
    /// Only in a defended pool.
    pub signatures: [Signature; SIGNATURES],
}

/// Tells whether one limit is [flooded](crate::limiter::flood). All but the first are leaky buckets.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Gauge {
    pub flooded_until: Word,
    /// Filled by unproven packets.
    pub unproven: Word,
    /// The parts of the limit that are reserved for regular sources, and for established ones.
    pub reserves: [Word; 2],
    /// ef0bfcf has left counts here.
    pub unused: [Word; 2],
    /// Filled by all packets but those of proven TCP.
    pub demand: Word,
    /// Filled by what passes, where the limit has no other bucket: it is learned, or only observed.
    pub admitted: Word,
}

/// What the packets of a flood have in common. The daemon writes it, and it ends by itself.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Signature {
    pub until: Word,
    /// The lowest and highest length of a frame.
    pub sizes: [Word; 2],
    /// It holds for the sources of one [group](Rank::group).
    pub group: Word,
    /// The words of a [`Key`](super::key::Key).
    pub mask: [Word; 6],
    pub value: [Word; 6],
}

/// What a defended pool has met. Each class has a tally of what passed, and one of what did not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Unproven, with no flood on its way.
    Peacetime,
    /// Unproven, at a limit that is flooded.
    Flood,
    Proven,
}

impl Class {
    pub const ALL: [Self; 3] = [Self::Peacetime, Self::Flood, Self::Proven];
    pub const TALLIES: usize = 2 * Self::ALL.len();

    pub const fn tally(self, is_refused: bool) -> usize {
        2 * self as usize + is_refused as usize
    }
}

/// The unproven traffic that a pool with no rate has a limit for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// That to each destination address.
    Address,
    /// That to each /24 or /48.
    Prefix,
    Total,
}

impl Reach {
    pub const ALL: [Self; 3] = [Self::Address, Self::Prefix, Self::Total];
}

/// One side of a defended pool, in the slot of that pool. It counts for all limits below it.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Defender {
    /// By [`Class::tally`].
    pub tallies: [PackedTally; Class::TALLIES],
    /// A leaky bucket for its challenges.
    pub challenges: Word,
    pub reserved: [Word; 3],
    /// The daemon keeps each in step with its tally. Zero for the default.
    pub sample_one_in: [Word; Class::TALLIES],
    /// By [`Reach`]: what a packet costs at the learned limit. Zero until the daemon has set it.
    pub learned_costs: [Word; Reach::ALL.len()],
    pub spare: [Word; 7],
}

/// What all defended pools share.
#[repr(C)]
#[derive(Debug, Zeroable)]
pub struct FloodTables {
    /// For buckets and destinations, by their hashes. Those that meet in one count as one.
    pub gauges: [Gauge; GAUGES],
    /// Leaky buckets for the challenges to each network, by its hash.
    pub reply_budgets: [Word; REPLY_BUDGETS],
    /// Until when an answer to a challenge may come, or be of use.
    pub challenging_until: Word,
    pub reserved: [Word; 7],
    /// A ring, and how many have been written to it.
    pub samples: [Sample; SAMPLES],
    pub samples_taken: Word,
}

/// A packet of a defended pool. One that is torn is one more odd packet among many.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Sample {
    pub key: Label,
    pub taken_at: Word,
    pub origin: Packed<SampleOrigin>,
    pub shape: Packed<SampleShape>,
    pub headers: [Word; HEADER_WORDS],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct SampleOrigin {
    /// That of its [`Defender`].
    pub slot: u32,
    pub tally: u16,
    /// The [group](Rank::group) of its source.
    pub group: u8,
    /// Not zero if its rule only observes.
    pub is_observed: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct SampleShape {
    pub frame_len: u32,
    pub ip_offset: u16,
    /// How many bytes of its headers the sample has.
    pub captured: u16,
}
