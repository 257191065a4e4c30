//! Reads a frame's headers into a [`Packet`].
//!
//! Every read goes through [`Bytes::at`], the one bounds check. The parser fails closed: a frame that
//! may hold IP, and that ends early or contradicts itself, keeps the fields read so far and is marked
//! malformed. It still meets the rules. Tags, labels and extension headers are read to any depth.

/// Declares a header as it lies on the wire, big-endian.
macro_rules! headers {
    ($(struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
        struct $name { $($field: $type),* }
    )*};
}

mod cursor;
mod ip;
mod link;
mod link_control;
mod packet;
mod segment;
mod transport;
mod tunnel;

pub use bytemuck::Pod as Plain;

use self::cursor::Parser;
pub use self::{
    cursor::Bytes,
    ip::protocol,
    link::ether_type,
    link_control::{has_link_scope, port},
    packet::{Envelope, Packet},
    segment::Segment,
    tunnel::Vni,
};
use crate::abi::key::{Field, traits};

impl Packet {
    pub fn parse(frame: &(impl Bytes + ?Sized), envelope: &Envelope) -> Self {
        let mut packet = Self::default();
        packet.read(frame, envelope);
        packet
    }

    /// Parses in place. On BPF a packet that is returned takes its room on the stack twice.
    pub fn read(&mut self, frame: &(impl Bytes + ?Sized), envelope: &Envelope) {
        self.read_from(0, frame, envelope);
    }

    fn read_from<B: Bytes + ?Sized>(&mut self, start: u32, frame: &B, envelope: &Envelope) {
        *self = Self { bytes: envelope.len, segments: 1, headers: start, ..Self::default() };
        self.key.mark(Field::INTERFACE, envelope.interface.into());
        self.key.mark(Field::TRAITS, traits::EGRESS * u64::from(envelope.egress));
        let mut parser = Parser { frame, envelope, packet: self };
        let ether_type = parser.link();
        parser.packet.ip_offset = parser.packet.headers as u16;
        let whole = match ether_type {
            Some(ether_type::IPV4) => parser.ipv4(),
            Some(ether_type::IPV6) => parser.ipv6(),
            Some(ether_type::UNREADABLE) => None,
            _ => parser.note(Self::EXEMPT),
        };
        if whole.is_none() {
            parser.note(Self::MALFORMED);
            if !B::AT_A_GLANCE && self.is(Self::FRAGMENT) && !self.key.is_later_fragment() {
                self.leave_open();
            }
        }
    }

    /// For a first fragment whose headers go on in the next. The receiver will read what is missing
    /// here, so it may be anything.
    fn leave_open(&mut self) {
        self.key.mark(Field::TRAITS, traits::OPENING_SYN);
        if self.key.get(Field::PROTO) == 0 {
            self.key.mark(Field::PROTO, Field::UNREAD);
        }
        if self.key.get(Field::KIND) == 0 {
            self.key.mark(Field::KIND, Field::UNREAD);
        }
        if self.key.get(Field::DPORT) == 0 {
            self.key.mark(Field::SPORT, Field::UNREAD);
            self.key.mark(Field::DPORT, Field::UNREAD);
        }
    }
}
