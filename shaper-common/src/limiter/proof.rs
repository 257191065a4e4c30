//! What the [table of connections](super::connection_table) proves of a packet.
//!
//! A forger can send anything, but gets nothing back. So a TCP packet is proven by a handshake that
//! has finished, or that it answers. Any other flow is an *exchange*, as is TCP whose handshake was
//! missed. Its packet is proven while the other end has sent on it too.

use super::connection_table::{Connection, FAST_OPEN, IDLE_AFTER, seconds};
use crate::{
    abi::{
        connection::{Entry, Exchange, Status},
        time::Ticks,
    },
    parse::Segment,
};

/// In about seconds: how long the last packets of a closed connection may take, and how long an
/// exchange may be silent before it gives way like an unanswered one.
const CLOSING: u16 = 8;
const SILENT_AFTER: u16 = 16;

impl Status {
    pub fn as_exchange(self) -> Option<Exchange> {
        (self.phase & Self::EXCHANGE != 0).then_some(bytemuck::cast(self))
    }

    pub fn is_completed(self) -> bool {
        self.phase & Self::COMPLETED != 0
    }
}

impl Exchange {
    /// Whether that end has sent lately.
    pub fn has_sent(self, is_higher: bool, now: Ticks) -> bool {
        let at = if is_higher { self.higher_at } else { self.lower_at };
        // Another CPU's clock may be ahead.
        self.flags & Self::SENT << u8::from(is_higher) != 0
            && seconds(now).wrapping_add(1).wrapping_sub(at) <= IDLE_AFTER
    }

    /// On the scale of [`Status::dispensability`]. A forged query that gets an answer goes no further,
    /// and so cannot push a player out.
    pub(super) fn dispensability(self, age: u16) -> u32 {
        let class = match age {
            IDLE_AFTER.. => 2,
            ..SILENT_AFTER if self.flags & Self::CONTINUED != 0 => 0,
            _ => 1,
        };
        class << 16 | u32::from(age)
    }

    fn after_packet(mut self, from_higher: bool, now: Ticks) -> Self {
        const BOTH: u8 = Exchange::SENT | Exchange::SENT << 1;
        if self.flags & BOTH == BOTH {
            self.flags |= Self::CONTINUED;
        }
        self.flags |= Self::SENT << u8::from(from_higher);
        self.seen = seconds(now);
        *(if from_higher { &mut self.higher_at } else { &mut self.lower_at }) = self.seen;
        self
    }
}

impl Entry {
    /// Makes it an exchange if it is none yet, with these `flags`. Each end writes once a second.
    pub fn note_exchange(&self, from_higher: bool, flags: u8, now: Ticks) {
        let blank =
            Exchange { flags, phase: Status::SYN_SENT | Status::EXCHANGE, ..Exchange::default() };
        // The other end may write at the same moment, and then not again for a second.
        for _ in 0..2 {
            let status = self.status.get();
            let next = status.as_exchange().unwrap_or(blank).after_packet(from_higher, now);
            let words: [u64; 2] = [bytemuck::cast(status), bytemuck::cast(next)];
            if words[0] == words[1] || self.status.replace(status, bytemuck::cast(next)) {
                return;
            }
        }
    }
}

impl Connection<'_> {
    /// For any packet but an opening SYN. `segment` need not have been read.
    pub fn proves(&self, segment: &Segment, now: Ticks) -> bool {
        let status = self.entry.status.get();
        if let Some(exchange) = status.as_exchange() {
            return exchange.has_sent(!self.from_higher, now);
        }
        if status.is_completed() {
            return status.phase() != Status::CLOSED || status.age(now) <= CLOSING;
        }
        segment.has(Segment::ACK)
            && match status.phase() {
                Status::SYN_SENT => status.follows_syn(segment.acknowledged, !self.from_higher),
                Status::SYN_RECEIVED => {
                    let start = self.backward.handshake.get().start;
                    segment.acknowledged.wrapping_sub(start) < FAST_OPEN
                }
                _ => false,
            }
    }
}
