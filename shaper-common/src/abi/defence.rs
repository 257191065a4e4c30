//! What a defended pool knows of its sources, and of a flood.

use bytemuck::Zeroable;

use super::{flows::Label, tally::PackedTally, word::Word};

pub const SOURCE_SETS_PER_PAGE: u32 = 16_384;
pub const MAX_SOURCE_PAGES: u32 = 256;
pub const SIGNATURES: usize = 4;
pub const SAMPLES: usize = 1024;

/// One cache line, with a word for each source.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct SourceSet(pub [Word; 8]);

/// The order in which a flooded pool serves packets, the last first.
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
    /// It was a client before the flood.
    Established,
}

impl Rank {
    pub const ALL: [Self; 6] = [
        Self::Suspect,
        Self::ReturningSuspect,
        Self::Stranger,
        Self::Returning,
        Self::Regular,
        Self::Established,
    ];
}

/// The state of one side of a defended pool. A *newcomer* is a source that is not established.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct FloodState {
    pub flooded_until: Word,
    /// A leaky bucket that newcomers fill while they overload the pool.
    pub excess: Word,
    /// A leaky bucket for the part of the pool that is reserved for regular newcomers.
    pub reserve: Word,
    /// The daemon keeps it in step with the flood. Zero for the default.
    pub sample_one_in: Word,
    /// What newcomers have offered during floods.
    pub offered: PackedTally,
    pub reserved: [Word; 2],
    pub signatures: [Signature; SIGNATURES],
}

/// What the packets of a flood have in common. The daemon writes it, and it ends by itself.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Signature {
    pub until: Word,
    /// The lowest and highest length of a frame.
    pub sizes: [Word; 2],
    /// Not zero if it is for returning sources, and zero if for strangers.
    pub returning: Word,
    /// The words of a [`Key`](super::key::Key).
    pub mask: [Word; 6],
    pub value: [Word; 6],
}

/// A packet of a newcomer to a flooded pool. One that is torn is one more odd packet among many.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Sample {
    pub key: Label,
    /// The slot of the pool, above [`Sample::RETURNING`], above the length of the frame.
    pub about: Word,
    pub taken_at: Word,
}

impl Sample {
    pub const RETURNING: u64 = 1 << 31;
}
