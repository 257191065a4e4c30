//! Reads a frame's headers into a [`Packet`].
//!
//! Every read goes through [`Bytes::at`], the one bounds check. A frame that ends early or
//! contradicts itself keeps the fields read so far and is marked malformed.

use core::hint::black_box;

pub use bytemuck::Pod as Plain;

use crate::abi::key::{Field, Key, family, traits};

/// A frame, of which perhaps only the start can be read.
pub trait Bytes {
    /// The parser reads only headers at fixed offsets, and leaves a note on a packet with any other.
    /// That is most packets, on a few paths that the verifier can follow far.
    const AT_A_GLANCE: bool = false;

    fn at<T: Plain>(&self, offset: u32) -> Option<T>;
}

impl Bytes for [u8] {
    #[inline]
    fn at<T: Plain>(&self, offset: u32) -> Option<T> {
        let bytes = self.get(offset as usize..)?.get(..size_of::<T>())?;
        Some(bytemuck::pod_read_unaligned(bytes))
    }
}

/// What the hook knows about a frame without reading it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Envelope {
    pub len: u32,
    pub interface: u32,
    pub egress: bool,
    /// The EtherType, for a frame with no link header.
    pub bare: Option<u16>,
    /// The control field of an outer VLAN tag that was taken out of the frame.
    pub stripped_tag: Option<u16>,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Packet {
    pub key: Key,
    /// On the wire, over all segments.
    pub bytes: u32,
    pub segments: u32,
    /// The length of the headers that every segment repeats.
    pub headers: u32,
    /// Any of [`Packet::EXEMPT`] and [`Packet::MALFORMED`].
    pub notes: u8,
    /// The ECN field.
    pub ecn: u8,
    /// Where the IP header starts.
    pub ip_offset: u16,
}

pub mod ether_type {
    pub const IPV4: u16 = 0x0800;
    pub const IPV6: u16 = 0x86dd;
    pub const VLAN: u16 = 0x8100;
    pub const SERVICE_VLAN: u16 = 0x88a8;
    pub const PPPOE_SESSION: u16 = 0x8864;
}

pub mod protocol {
    pub const HOP_BY_HOP: u8 = 0;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const ROUTING: u8 = 43;
    pub const FRAGMENT: u8 = 44;
    pub const AUTHENTICATION: u8 = 51;
    pub const ICMPV6: u8 = 58;
    pub const DESTINATION_OPTIONS: u8 = 60;
}

const MAX_VLAN_TAGS: u32 = 2;
const MAX_EXTENSION_HEADERS: u32 = 8;

const MAC_ADDRESSES_LEN: u32 = 12;
const VLAN_TAG_LEN: u32 = 4;
const VLAN_ID_MASK: u16 = 0x0fff;
const ECN_MASK: u8 = 0b11;
const UDP_HEADER_LEN: u32 = 8;

/// Declares a header as it lies on the wire, big-endian.
macro_rules! headers {
    ($(struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
        struct $name { $($field: $type),* }
    )*};
}

headers! {
    struct VlanTag { control: u16, ether_type: u16 }
    struct Pppoe { version_and_code: u16, session: u16, len: u16, protocol: u16 }
    struct Ipv4 {
        version_and_words: u8, traffic_class: u8, len: u16, id: u16, fragment: u16,
        ttl: u8, protocol: u8, checksum: u16, src: u32, dst: u32,
    }
    struct Ipv6 {
        version_and_class: u16, label: u16, payload_len: u16, next: u8, hop_limit: u8,
        src: [u64; 2], dst: [u64; 2],
    }
    struct Extension { next: u8, len: u8, fragment: u16 }
    struct Ports { src: u16, dst: u16 }
    struct Tcp { ports: u32, seq: u32, ack: u32, words: u8, flags: u8, window: u16 }
}

const fn len_of<T>() -> u32 {
    size_of::<T>() as u32
}

impl Packet {
    /// No rule applies: it carries no IP, or IPv6 cannot work without it.
    pub const EXEMPT: u8 = 1;
    pub const MALFORMED: u8 = 2;

    #[inline(always)]
    pub fn is_markable(&self) -> bool {
        self.ecn != 0 && self.notes == 0
    }

    #[inline(always)]
    pub fn parse(frame: &(impl Bytes + ?Sized), envelope: &Envelope) -> Self {
        let mut packet = Self::default();
        packet.read(frame, envelope);
        packet
    }

    /// Parses in place. On BPF a packet that is returned takes its room on the stack twice.
    #[inline(always)]
    pub fn read(&mut self, frame: &(impl Bytes + ?Sized), envelope: &Envelope) {
        *self = Self::default();
        let mut parser = Parser { frame, len: envelope.len, packet: self };
        let packet = &mut parser.packet;
        packet.bytes = envelope.len;
        packet.segments = 1;
        packet.key.mark(Field::INTERFACE, envelope.interface.into());
        if envelope.egress {
            packet.key.mark(Field::TRAITS, traits::EGRESS);
        }
        let ether_type = parser.link(envelope);
        parser.packet.ip_offset = parser.packet.headers as u16;
        let whole = match ether_type {
            Some(ether_type::IPV4) => parser.ipv4(),
            Some(ether_type::IPV6) => parser.ipv6(),
            _ => parser.exempt(),
        };
        if whole.is_none() {
            parser.packet.notes |= Self::MALFORMED;
        }
    }

    /// Makes a GSO or GRO aggregate count as the frames it stands for. `known_segments` is zero
    /// where the kernel has not counted them, as behind a tap.
    #[inline(always)]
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

/// A cursor: `packet.headers` is the offset of the next header. Methods give `None` for a header
/// that is cut short or wrong.
struct Parser<'a, B: ?Sized> {
    frame: &'a B,
    len: u32,
    packet: &'a mut Packet,
}

impl<B: Bytes + ?Sized> Parser<'_, B> {
    #[inline(always)]
    fn peek<T: Plain>(&mut self) -> Option<T> {
        // The verifier knows nothing of what is read back, so all paths to a header become one.
        if cfg!(target_arch = "bpf") && !B::AT_A_GLANCE {
            black_box(&mut *self.packet);
        }
        self.frame.at(self.packet.headers)
    }

    #[inline(always)]
    fn take<T: Plain>(&mut self) -> Option<T> {
        let header = self.peek()?;
        self.packet.headers += len_of::<T>();
        Some(header)
    }

    #[inline(always)]
    fn exempt(&mut self) -> Option<()> {
        self.packet.notes |= Packet::EXEMPT;
        Some(())
    }

    /// Skips the link headers and gives the EtherType of what follows.
    #[inline(always)]
    fn link(&mut self, envelope: &Envelope) -> Option<u16> {
        const PPP_IPV4: u16 = 0x0021;
        const PPP_IPV6: u16 = 0x0057;

        let mut next = match envelope.bare {
            Some(ether_type) => ether_type,
            None => {
                self.packet.headers = MAC_ADDRESSES_LEN;
                u16::from_be(self.take()?)
            }
        };
        for depth in 0..MAX_VLAN_TAGS {
            let control = if let (0, Some(control)) = (depth, envelope.stripped_tag) {
                self.packet.bytes += VLAN_TAG_LEN;
                control
            } else if !B::AT_A_GLANCE && matches!(next, ether_type::VLAN | ether_type::SERVICE_VLAN)
            {
                let tag: VlanTag = self.take()?;
                next = u16::from_be(tag.ether_type);
                u16::from_be(tag.control)
            } else {
                break;
            };
            if depth == 0 {
                self.packet.key.fill(Field::VLAN, (control & VLAN_ID_MASK).into());
            }
        }
        if B::AT_A_GLANCE || next != ether_type::PPPOE_SESSION {
            return Some(next);
        }
        match u16::from_be(self.take::<Pppoe>()?.protocol) {
            PPP_IPV4 => Some(ether_type::IPV4),
            PPP_IPV6 => Some(ether_type::IPV6),
            _ => None,
        }
    }

    /// Where an IP packet ends that claims `len` bytes from the cursor. Padding may follow it.
    #[inline(always)]
    fn end(&mut self, len: u16) -> u32 {
        const LONGEST_CLAIM: u32 = u16::MAX as u32;
        let end = self.packet.headers + u32::from(len);
        if end > self.len {
            self.packet.notes |= Packet::MALFORMED;
        }
        // An aggregate too long for the field leaves it zero.
        if len == 0 && self.len > LONGEST_CLAIM { self.len } else { end }
    }

    #[inline(always)]
    fn ipv4(&mut self) -> Option<()> {
        const FRAGMENT_OFFSET_MASK: u16 = 0x1fff;
        const WITHOUT_OPTIONS: u8 = 0x45;

        let ip: Ipv4 = self.peek()?;
        if B::AT_A_GLANCE && ip.version_and_words != WITHOUT_OPTIONS {
            return None;
        }
        self.packet.ecn = ip.traffic_class & ECN_MASK;
        let key = &mut self.packet.key;
        key.src[0] = u64::from(u32::from_be(ip.src)) << 32;
        key.dst[0] = u64::from(u32::from_be(ip.dst)) << 32;
        key.mark(Field::FAMILY, family::V4);
        key.fill(Field::DSCP, (ip.traffic_class >> 2).into());
        key.fill(Field::PROTO, ip.protocol.into());
        let later_fragment = u16::from_be(ip.fragment) & FRAGMENT_OFFSET_MASK != 0;
        if later_fragment {
            key.mark(Field::TRAITS, traits::LATER_FRAGMENT);
        }

        let header_len = u32::from(ip.version_and_words & 0x0f) * 4;
        let end = self.end(u16::from_be(ip.len));
        self.packet.headers += header_len;
        if ip.version_and_words >> 4 != 4 || header_len < len_of::<Ipv4>() {
            return None;
        }
        let room = end.checked_sub(self.packet.headers)?;
        if later_fragment { Some(()) } else { self.transport(ip.protocol, room) }
    }

    #[inline(always)]
    fn ipv6(&mut self) -> Option<()> {
        const NEIGHBOUR_DISCOVERY: core::ops::RangeInclusive<u8> = 133..=137;

        let ip: Ipv6 = self.take()?;
        let version_and_class = u16::from_be(ip.version_and_class);
        self.packet.ecn = (version_and_class >> 4) as u8 & ECN_MASK;
        let key = &mut self.packet.key;
        key.src = [u64::from_be(ip.src[0]), u64::from_be(ip.src[1])];
        key.dst = [u64::from_be(ip.dst[0]), u64::from_be(ip.dst[1])];
        key.mark(Field::FAMILY, family::V6);
        key.fill(Field::DSCP, (version_and_class >> 6 & 0x3f).into());
        if version_and_class >> 12 != 6 {
            return None;
        }

        let end = self.end(u16::from_be(ip.payload_len));
        let protocol = self.extension_headers(ip.next, end)?;
        self.packet.key.fill(Field::PROTO, protocol.into());
        let room = end.checked_sub(self.packet.headers)?;
        if self.packet.key.get(Field::TRAITS) & traits::LATER_FRAGMENT != 0 {
            return Some(());
        }
        // No router forwards a hop limit of 255, so only a neighbour can claim this exemption.
        if protocol == protocol::ICMPV6 && ip.hop_limit == u8::MAX && room > 0 {
            let kind: u8 = self.peek()?;
            return if NEIGHBOUR_DISCOVERY.contains(&kind) { self.exempt() } else { Some(()) };
        }
        self.transport(protocol, room)
    }

    /// Skips the extension headers and gives the protocol of what follows.
    #[inline(always)]
    fn extension_headers(&mut self, mut next: u8, end: u32) -> Option<u8> {
        use protocol::{AUTHENTICATION, DESTINATION_OPTIONS, FRAGMENT, HOP_BY_HOP, ROUTING};
        const FRAGMENT_OFFSET_MASK: u16 = 0xfff8;
        const SHORTEST: u32 = 8;

        let is_extension = |next| {
            matches!(next, HOP_BY_HOP | ROUTING | FRAGMENT | AUTHENTICATION | DESTINATION_OPTIONS)
        };
        for _ in 0..MAX_EXTENSION_HEADERS {
            if !is_extension(next) {
                return Some(next);
            }
            if B::AT_A_GLANCE || self.packet.headers + SHORTEST > end {
                return None;
            }
            let header: Extension = self.peek()?;
            let unit = match next {
                FRAGMENT => 0,
                AUTHENTICATION => 4,
                _ => 8,
            };
            self.packet.headers += SHORTEST + u32::from(header.len) * unit;
            if next == FRAGMENT && u16::from_be(header.fragment) & FRAGMENT_OFFSET_MASK != 0 {
                self.packet.key.mark(Field::TRAITS, traits::LATER_FRAGMENT);
                return Some(header.next);
            }
            next = header.next;
        }
        (!is_extension(next)).then_some(next)
    }

    /// Reads the ports of TCP and UDP from the `room` bytes that the IP packet has left.
    #[inline(always)]
    fn transport(&mut self, protocol: u8, room: u32) -> Option<()> {
        const SYN: u8 = 0x02;
        const ACK: u8 = 0x10;

        if protocol != protocol::TCP && protocol != protocol::UDP {
            return Some(());
        }
        room.checked_sub(len_of::<Ports>())?;
        let ports: Ports = self.peek()?;
        self.packet.key.fill(Field::SPORT, u16::from_be(ports.src).into());
        self.packet.key.fill(Field::DPORT, u16::from_be(ports.dst).into());
        if protocol == protocol::UDP {
            self.packet.headers += UDP_HEADER_LEN;
            return (room >= UDP_HEADER_LEN).then_some(());
        }
        room.checked_sub(len_of::<Tcp>())?;
        let tcp: Tcp = self.peek()?;
        self.packet.headers += u32::from(tcp.words >> 4) * 4;
        if tcp.flags & (SYN | ACK) == SYN {
            self.packet.key.mark(Field::TRAITS, traits::OPENING_SYN);
        }
        Some(())
    }
}
