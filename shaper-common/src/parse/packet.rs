//! What is known of a packet before it is parsed, and after.

use bytemuck::{Pod, Zeroable};

use super::protocol;
use crate::abi::key::{Field, Key, traits};

pub(super) const VLAN_TAG_LEN: u32 = 4;

/// What the hook knows about a frame without reading it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Envelope {
    pub len: u32,
    pub interface: u32,
    pub egress: bool,
    /// It is a GSO or GRO aggregate.
    pub is_aggregate: bool,
    /// The EtherType, for a frame with no link header.
    pub bare: Option<u16>,
    /// The control field of an outer VLAN tag that was taken out of the frame.
    pub stripped_tag: Option<u16>,
}

impl Envelope {
    /// To read a packet again, with the interface and the direction that it has.
    pub fn at_place_of(self, packet: &Packet) -> Self {
        let interface = packet.key.get(Field::INTERFACE) as u32;
        Self { interface, egress: packet.key.is_egress(), ..self }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Packet {
    pub key: Key,
    /// On the wire, over all segments.
    pub bytes: u32,
    pub segments: u32,
    /// The length of the headers that every segment repeats.
    pub headers: u32,
    /// Any of the constants below. Most packets have none.
    pub notes: u8,
    /// The ECN field.
    pub ecn: u8,
    /// Where the IP header starts.
    pub ip_offset: u16,
    /// What tells it from others with its addresses. For a fragment that is the id of its datagram,
    /// mixed with those of its interface and its tunnel. For link control it is the end of the
    /// sender's MAC address, or the id of its tunnel.
    pub id: u32,
    /// For a first fragment: the most bytes of its datagram that the others can have.
    pub remainder: u16,
    /// Where the TCP or UDP header starts. Zero if there is none, or if it lies in a tunnel.
    pub transport_offset: u16,
}

impl Packet {
    /// No rule applies, since it carries no IP.
    pub const EXEMPT: u8 = 1;
    pub const MALFORMED: u8 = 1 << 1;
    /// The first fragment of a datagram, or a later one.
    pub const FRAGMENT: u8 = 1 << 2;
    /// Plausible neighbour discovery, MLD, DHCP or DHCPv6, or a frame like ARP inside a tunnel.
    pub const LINK_CONTROL: u8 = 1 << 3;
    /// Of those, neighbour discovery.
    pub const NEIGHBOUR_DISCOVERY: u8 = 1 << 4;
    /// A fragment inside a tunnel, whose own packet is a fragment too.
    pub const FRAGMENTED_TWICE: u8 = 1 << 5;
    /// IPsec has signed it, or its checksum goes by an address in a routing header.
    pub const SEALED: u8 = 1 << 6;

    /// Whether it has any of `notes`.
    pub fn is(&self, notes: u8) -> bool {
        self.notes & notes != 0
    }

    pub fn is_tcp(&self) -> bool {
        self.key.get(Field::PROTO) == Field::PROTO.present(protocol::TCP.into())
    }

    pub fn is_icmp(&self) -> bool {
        let proto = self.key.get(Field::PROTO);
        proto == Field::PROTO.present(protocol::ICMP.into())
            || proto == Field::PROTO.present(protocol::ICMPV6.into())
    }

    pub fn is_opening_syn(&self) -> bool {
        self.key.get(Field::TRAITS) & traits::OPENING_SYN != 0
    }

    /// For a TCP packet.
    pub fn tcp_flags(&self) -> u8 {
        self.key.get(Field::KIND) as u8
    }

    pub fn is_markable(&self) -> bool {
        self.ecn != 0 && !self.is(Self::EXEMPT | Self::MALFORMED)
    }

    pub(super) fn note_fragment(&mut self, id: u32) {
        (self.id, self.remainder, self.notes) = (id, u16::MAX, self.notes | Self::FRAGMENT);
        self.place_datagram(self.key.get(Field::INTERFACE) as u32);
    }

    /// Tells a datagram from those with its addresses and its id in another place.
    pub(super) fn place_datagram(&mut self, place: u32) {
        const GOLDEN_RATIO: u32 = 0x9e37_79b9;
        self.id = self.id.wrapping_mul(GOLDEN_RATIO) ^ place;
    }

    /// The length of one segment.
    pub fn frame_len(&self) -> u32 {
        if self.segments > 1 { self.bytes / self.segments } else { self.bytes }
    }

    /// Makes a GSO or GRO aggregate count as the frames it stands for. `known_segments` is zero
    /// where the kernel has not counted them, as behind a tap.
    pub fn split(&mut self, envelope: &Envelope, segment_size: u32, known_segments: u32) {
        let payload = envelope.len.saturating_sub(self.headers);
        let mut headers = self.headers;
        if known_segments == 0 {
            self.segments = payload.div_ceil(segment_size.max(1)).max(1);
        } else {
            self.segments = known_segments;
            // What the segments cannot hold is header too: the inner headers of a tunnel.
            headers += payload.saturating_sub(known_segments.wrapping_mul(segment_size));
        }
        let tag = if envelope.stripped_tag.is_some() { VLAN_TAG_LEN } else { 0 };
        self.bytes += (self.segments - 1) * (headers + tag);
    }
}
