//! The records of the [table of connections](crate::limiter::connection_table).
//!
//! What has to be read together shares a word, so no CPU ever sees half of a change.

use bytemuck::{Pod, Zeroable};

use super::{
    flows::WAYS,
    measurement::{Meter, Watch},
    state::{MAX_NODE_PAGES, NODE_SETS_PER_PAGE},
    word::{Packed, Word},
};

/// The table has a page for each page of nodes, and so a slot for each of `max_flows`.
pub const CONNECTION_SETS_PER_PAGE: u32 = connection_sets(NODE_SETS_PER_PAGE);
pub const MAX_CONNECTION_PAGES: u32 = MAX_NODE_PAGES;

pub const fn connection_sets(node_sets: u32) -> u32 {
    2 * node_sets
}

#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct ConnectionSet {
    /// One cache line, and all that a packet of an unknown connection touches.
    pub entries: [Entry; WAYS],
    /// For each entry, the stream from the lower address and that from the higher one.
    pub streams: [[Stream; 2]; WAYS],
    /// Likewise.
    pub meters: [[Meter; 2]; WAYS],
}

#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Entry {
    /// The same for both directions. Zero for a slot that was never used.
    pub tag: Word,
    pub status: Packed<Status>,
}

/// How far a connection has come, and what its last SYN has offered.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Status {
    /// When it was last used, in about seconds.
    pub seen: u16,
    /// The upper half of the SYN's sequence number.
    pub sequence: u16,
    pub mss: u16,
    /// Flags of [`option`], above the window scale.
    pub options: u8,
    /// One of the first four constants below, and any of the rest.
    pub phase: u8,
}

impl Status {
    pub const CLOSED: u8 = 0;
    pub const SYN_SENT: u8 = 1;
    pub const SYN_RECEIVED: u8 = 2;
    pub const ESTABLISHED: u8 = 3;
    pub const PHASE: u8 = 3;
    /// The SYN has had no answer yet. It may be a stray one for a connection that goes on.
    pub const UNANSWERED: u8 = 1 << 2;
    /// It came from the higher address.
    pub const FROM_HIGHER: u8 = 1 << 3;
    /// Its handshake has finished, whatever has come of it since.
    pub const COMPLETED: u8 = 1 << 4;
    /// The word is an [`Exchange`].
    pub const EXCHANGE: u8 = 1 << 5;
}

/// The status of a flow with no handshake.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Exchange {
    pub seen: u16,
    /// When the lower and the higher address have last sent, in about seconds.
    pub lower_at: u16,
    pub higher_at: u16,
    /// Any of the constants below.
    pub flags: u8,
    pub phase: u8,
}

impl Exchange {
    /// The lower address has sent. The next bit is for the higher one.
    pub const SENT: u8 = 1;
    /// It has gone on after its first answer.
    pub const CONTINUED: u8 = 1 << 2;
    /// It is TCP that began with a SYN, whose answer has taken another way.
    pub const ONE_WAY: u8 = 1 << 3;
}

/// What the options of a SYN or a SYN-ACK say.
pub mod option {
    pub const SCALE: u8 = 0x0f;
    pub const HAS_SCALE: u8 = 1 << 4;
    pub const SACK: u8 = 1 << 5;
    /// The segment is signed, or its window is shared with other paths.
    pub const UNTOUCHABLE: u8 = 1 << 6;
    /// They are in the order of Linux.
    pub const LINUX: u8 = 1 << 7;
}

/// One direction of a connection: a sender's data, and its receiver's acknowledgements.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Stream {
    pub handshake: Packed<Handshake>,
    /// These two are written for the data.
    pub pace: Packed<Pace>,
    pub review: Packed<Review>,
    /// The rest is written for the acknowledgements.
    pub sequence: Packed<Sequence>,
    pub window: Packed<Window>,
    pub probe: Packed<Probe>,
    /// The time up to which the right edge has moved at the pace.
    pub granted_until: Word,
    /// It lies here, so that a connection that nobody measures touches no [`Meter`].
    pub watch: Packed<Watch>,
}

/// What the two ends have agreed on for one stream.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Handshake {
    /// The sequence number after that of the sender's SYN.
    pub start: u32,
    pub mss: u16,
    /// Flags of [`option`], above the receiver's window scale.
    pub options: u8,
    /// The longest segment that the receiver takes, in 256 bytes. `mss` is the longest that is to be expected.
    pub longest: u8,
}

impl Handshake {
    /// Among its options, in place of [`option::HAS_SCALE`]: the sender has sent a FIN.
    pub const ENDED: u8 = option::HAS_SCALE;
}

/// How fast the limits on its way let the data go.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Pace {
    /// The ticks that 256 bytes of payload take. Zero while no limit clamps the stream.
    pub cost: u32,
    /// The level of the last bucket on its way, without its bursts.
    pub level: u16,
    /// What a round trip may multiply the window by.
    pub growth: u8,
    /// Any of the constants below.
    pub flags: u8,
}

impl Pace {
    /// The sender has to stop for a while: through a small window, or through a missing acknowledgement.
    pub const PAUSE: u8 = 1;
    pub const WITHHOLD: u8 = 1 << 2;
    /// More has passed than the rate allows, and may be waiting further on.
    pub const BACKLOG: u8 = 1 << 1;
    /// A rate on its way has been lowered to follow its link.
    pub const CUT: u8 = 1 << 3;
    /// A bucket on its way holds less than its round trip.
    pub const SHALLOW: u8 = 1 << 4;

    /// The growth that leaves a window as it is.
    pub const EVEN_GROWTH: u8 = 64;

    /// Whether it has any of `flags`.
    pub fn has(self, flags: u8) -> bool {
        self.flags & flags != 0
    }
}

/// When and where the pace was set.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Review {
    /// In about microseconds.
    pub at: u32,
    /// An interface's index, above a bit for the direction.
    pub hook: u16,
    /// The part of its share that the stream has yet to claim since it last began to send, in 65,535ths.
    pub unclaimed: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Sequence {
    pub acknowledged: u32,
    /// The right edge of the window, as the sender knows it.
    pub edge: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Window {
    /// The most bytes that may be in flight. Zero until the stream is clamped.
    pub limit: u32,
    /// In about 16ths of a millisecond. Zero until it is known.
    pub round_trip: u16,
    /// How long the sender's last pause took, in about 4 ms. Zero until it is known.
    pub pause: u8,
    /// Any of the constants below.
    pub flags: u8,
}

impl Window {
    /// The last acknowledgement had its window lowered.
    pub const LOWERED: u8 = 1;
    /// So far that the sender stops.
    pub const PAUSED: u8 = 1 << 1;
    /// Its least window is more than its pace allows.
    pub const TOO_NEAR: u8 = 1 << 2;
    /// The last acknowledgement was not passed on.
    pub const WITHHELD: u8 = 1 << 3;
    /// One of the round trips in a row that have seemed far longer than the last. The count has two bits.
    pub const OUTLIER: u8 = 1 << 6;

    /// Whether it has any of `flags`.
    pub fn has(self, flags: u8) -> bool {
        self.flags & flags != 0
    }
}

/// Times a round trip, from moving the right edge until data beyond the old one is acknowledged.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Probe {
    pub edge: u32,
    /// In about microseconds. Zero for no probe.
    pub at: u32,
}
