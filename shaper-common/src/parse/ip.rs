//! IPv4, and IPv6 with its extension headers.

use super::{
    cursor::{Bytes, Parser, len_of},
    packet::Packet,
};
use crate::abi::key::{Field, family, traits};

pub mod protocol {
    pub const HOP_BY_HOP: u8 = 0;
    pub const ICMP: u8 = 1;
    pub const IPV4: u8 = 4;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const IPV6: u8 = 41;
    pub const ROUTING: u8 = 43;
    pub const FRAGMENT: u8 = 44;
    pub const GRE: u8 = 47;
    pub const AUTHENTICATION: u8 = 51;
    pub const ICMPV6: u8 = 58;
    pub const DESTINATION_OPTIONS: u8 = 60;
}

const ECN_MASK: u8 = 0b11;

headers! {
    struct Ipv4 {
        version_and_words: u8, traffic_class: u8, len: u16, id: u16, fragment: u16,
        ttl: u8, protocol: u8, checksum: u16, src: u32, dst: u32,
    }
    struct Ipv6 {
        version_and_class: u16, label: u16, payload_len: u16, next: u8, hop_limit: u8,
        src: [u64; 2], dst: [u64; 2],
    }
    struct Extension { next: u8, len: u8, fragment: u16 }
}

impl<B: Bytes + ?Sized> Parser<'_, B> {
    /// Where an IP packet ends that claims `len` bytes from the cursor. Padding may follow it.
    fn end(&mut self, len: u16, may_be_zero: bool) -> u32 {
        const LONGEST_CLAIM: u32 = u16::MAX as u32;
        let (end, frame) = (self.packet.headers + u32::from(len), self.envelope.len);
        if end > frame {
            self.note(Packet::MALFORMED);
            if !B::AT_A_GLANCE {
                self.packet.remainder = (end - frame) as u16;
            }
        }
        // An aggregate may leave the field zero, and has to if it is too long for it.
        let is_open = may_be_zero || self.envelope.is_aggregate || frame > LONGEST_CLAIM;
        if len == 0 && is_open { frame } else { end }
    }

    pub fn ipv4(&mut self) -> Option<()> {
        const FRAGMENT_OFFSET_MASK: u16 = 0x1fff;
        const MORE_FRAGMENTS: u16 = 0x2000;
        const WITHOUT_OPTIONS: u8 = 0x45;

        let ip: Ipv4 = self.peek()?;
        let is_fragment = ip.fragment & (FRAGMENT_OFFSET_MASK | MORE_FRAGMENTS).to_be() != 0;
        if B::AT_A_GLANCE && (ip.version_and_words != WITHOUT_OPTIONS || is_fragment) {
            return None;
        }
        self.packet.ecn = ip.traffic_class & ECN_MASK;
        let key = &mut self.packet.key;
        key.src[0] = u64::from(u32::from_be(ip.src)) << 32;
        key.dst[0] = u64::from(u32::from_be(ip.dst)) << 32;
        key.mark(Field::FAMILY, family::V4);
        key.fill(Field::DSCP, (ip.traffic_class >> 2).into());
        key.fill(Field::PROTO, ip.protocol.into());
        key.fill(Field::TTL, ip.ttl.into());
        let is_later = is_fragment && ip.fragment & FRAGMENT_OFFSET_MASK.to_be() != 0;
        if is_later {
            key.mark(Field::TRAITS, traits::LATER_FRAGMENT);
        }
        let end = self.end(u16::from_be(ip.len), false);
        if is_fragment {
            self.packet.note_fragment(u32::from(ip.protocol) << 16 | u32::from(ip.id));
        }

        let header_len = u32::from(ip.version_and_words & 0x0f) * 4;
        self.packet.headers += header_len;
        if ip.version_and_words >> 4 != 4 || header_len < len_of::<Ipv4>() {
            return None;
        }
        let room = end.checked_sub(self.packet.headers)?;
        if is_later { Some(()) } else { self.transport(ip.protocol, room) }
    }

    pub fn ipv6(&mut self) -> Option<()> {
        let ip: Ipv6 = self.take()?;
        let version_and_class = u16::from_be(ip.version_and_class);
        self.packet.ecn = (version_and_class >> 4) as u8 & ECN_MASK;
        let key = &mut self.packet.key;
        key.src = [u64::from_be(ip.src[0]), u64::from_be(ip.src[1])];
        key.dst = [u64::from_be(ip.dst[0]), u64::from_be(ip.dst[1])];
        key.mark(Field::FAMILY, family::V6);
        key.fill(Field::DSCP, (version_and_class >> 6 & 0x3f).into());
        key.fill(Field::TTL, ip.hop_limit.into());
        if version_and_class >> 12 != 6 {
            return None;
        }

        // Linux takes that for a jumbogram, whether or not the option is there.
        let may_be_zero = !B::AT_A_GLANCE && ip.next == protocol::HOP_BY_HOP;
        let end = self.end(u16::from_be(ip.payload_len), may_be_zero);
        let protocol = self.extension_headers(ip.next, end)?;
        self.packet.key.fill(Field::PROTO, protocol.into());
        let room = end.checked_sub(self.packet.headers)?;
        if self.packet.key.is_later_fragment() {
            Some(())
        } else if protocol == protocol::ICMPV6 {
            self.icmpv6(ip.hop_limit, room)
        } else {
            self.transport(protocol, room)
        }
    }

    /// Skips the extension headers and gives the protocol of what follows.
    fn extension_headers(&mut self, mut next: u8, end: u32) -> Option<u8> {
        use protocol::{AUTHENTICATION, DESTINATION_OPTIONS, FRAGMENT, HOP_BY_HOP, ROUTING};
        const FRAGMENT_OFFSET_MASK: u16 = 0xfff8;
        const MORE_FRAGMENTS: u16 = 1;
        const SHORTEST: u32 = 8;

        let is_extension = |next| {
            matches!(next, HOP_BY_HOP | ROUTING | FRAGMENT | AUTHENTICATION | DESTINATION_OPTIONS)
        };
        if !is_extension(next) {
            return Some(next);
        }
        if B::AT_A_GLANCE {
            return None;
        }
        self.skip_chain(|parser| {
            end.checked_sub(parser.packet.headers + SHORTEST)?;
            let header: Extension = parser.peek()?;
            let unit = match next {
                FRAGMENT => 0,
                AUTHENTICATION => 4,
                _ => 8,
            };
            if matches!(next, AUTHENTICATION | ROUTING) {
                parser.note(Packet::SEALED);
            }
            parser.packet.headers += SHORTEST + u32::from(header.len) * unit;
            let fragment = if next == FRAGMENT { u16::from_be(header.fragment) } else { 0 };
            next = header.next;
            if fragment & (FRAGMENT_OFFSET_MASK | MORE_FRAGMENTS) != 0 {
                let datagram = parser.frame.at(parser.packet.headers - len_of::<u32>());
                parser.packet.note_fragment(datagram.unwrap_or(0));
            }
            if fragment & FRAGMENT_OFFSET_MASK != 0 {
                parser.packet.key.mark(Field::TRAITS, traits::LATER_FRAGMENT);
                return Some(false);
            }
            Some(is_extension(next))
        })?;
        Some(next)
    }
}
