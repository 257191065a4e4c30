//! VXLAN, Geneve, GRE, IP in IP and GTP-U.

use bytemuck::Zeroable;

use super::{
    cursor::{Bytes, Parser},
    ip::protocol,
    link::ether_type::{ETHERNET, IPV4, IPV6, UNREADABLE},
    packet::{Envelope, Packet},
};
use crate::abi::{
    compiled_policy::tunnel,
    key::{Field, family},
};

/// With a VLAN tag and padding.
const LONGEST_ARP: u32 = 64;

headers! {
    struct Vxlan { flags: u8, reserved: [u8; 2], next: u8, vni: u32 }
    struct Geneve { version_and_words: u8, flags: u8, ether_type: u16, vni: u32 }
    struct Gre { flags: u16, ether_type: u16 }
    struct Gtp { flags: u8, kind: u8, len: u16, teid: u32 }
    struct GtpOptions { sequence: u16, number: u8, next: u8 }
}

/// The id of a tunnel, below a bit that tells that there is one.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Zeroable)]
pub struct Vni(pub u64);

impl Vni {
    pub const NONE: Self = Self(0);

    pub const fn new(id: u32) -> Self {
        Self(1 << 32 | id as u64)
    }
}

impl Packet {
    /// Becomes the packet that it carries in a [`tunnel`] of this `kind`. If that has no IP header it
    /// stays as it is, and still belongs to the tunnel if there is an id. `inner` is room to work in.
    pub fn enter_tunnel(
        &mut self,
        inner: &mut Self,
        kind: u32,
        frame: &(impl Bytes + ?Sized),
        envelope: &Envelope,
    ) -> Option<Vni> {
        inner.headers = self.headers;
        let (mut parser, mut vni) = (Parser { frame, envelope, packet: &mut *inner }, Vni::NONE);
        let ether_type = match kind {
            tunnel::VXLAN => parser.vxlan(&mut vni),
            tunnel::GENEVE => parser.geneve(&mut vni),
            tunnel::GRE => parser.gre(&mut vni),
            tunnel::GTP => parser.gtp(&mut vni),
            _ if self.key.optional(Field::PROTO) == Some(protocol::IPV4.into()) => Some(IPV4),
            _ => Some(IPV6),
        };
        let (start, ether_type) = (inner.headers, ether_type.unwrap_or(UNREADABLE));
        let bare = (ether_type != ETHERNET).then_some(ether_type);
        inner.read_from(start, frame, &Envelope { bare, stripped_tag: None, ..*envelope });

        if inner.key.get(Field::FAMILY) == family::UNKNOWN {
            let is_like_arp = inner.is(Self::EXEMPT) && envelope.len <= start + LONGEST_ARP;
            if is_like_arp && self.notes & !Self::SEALED == 0 && vni != Vni::NONE {
                (self.notes, self.id) = (Self::LINK_CONTROL, vni.0 as u32);
            }
            return (vni != Vni::NONE).then_some(vni);
        }
        let has_no_ports = inner.key.get(Field::DPORT) == 0 && !inner.key.is_later_fragment();
        if self.is(Self::FRAGMENT) && has_no_ports {
            inner.leave_open();
        }
        inner.key.replace(Field::VLAN, self.key.get(Field::VLAN));
        inner.place_datagram(vni.0 as u32);
        // The length stays that of the frame. An ECN mark goes into the outer header, which no
        // checksum of the tunnel covers. What keeps another link up is an ordinary packet here.
        (self.key, self.headers, self.id) = (inner.key, inner.headers, inner.id);
        (self.remainder, self.transport_offset) = (inner.remainder, 0);
        self.notes = match (self.is(Self::FRAGMENT), inner.is(Self::FRAGMENT)) {
            (false, _) => inner.notes & (Self::FRAGMENT | Self::MALFORMED),
            (true, false) => Self::FRAGMENT,
            (true, true) => Self::FRAGMENT | Self::FRAGMENTED_TWICE,
        };
        Some(vni)
    }
}

/// Each skips a tunnel's headers, and gives the EtherType of what follows.
impl<B: Bytes + ?Sized> Parser<'_, B> {
    fn vxlan(&mut self, vni: &mut Vni) -> Option<u16> {
        const HAS_VNI: u8 = 0x08;
        /// A flag of the generic protocol extension (VXLAN-GPE).
        const HAS_NEXT: u8 = 0x04;

        let header = self.take::<Vxlan>().filter(|it| it.flags & HAS_VNI != 0)?;
        *vni = Vni::new(u32::from_be(header.vni) >> 8);
        match header.next {
            _ if header.flags & HAS_NEXT == 0 => Some(ETHERNET),
            1 => Some(IPV4),
            2 => Some(IPV6),
            3 => Some(ETHERNET),
            _ => None,
        }
    }

    fn geneve(&mut self, vni: &mut Vni) -> Option<u16> {
        let header = self.take::<Geneve>().filter(|it| it.version_and_words >> 6 == 0)?;
        *vni = Vni::new(u32::from_be(header.vni) >> 8);
        self.packet.headers += u32::from(header.version_and_words) * 4;
        Some(u16::from_be(header.ether_type))
    }

    fn gre(&mut self, vni: &mut Vni) -> Option<u16> {
        const HAS_CHECKSUM: u16 = 0x8000;
        const HAS_KEY: u16 = 0x2000;
        const HAS_SEQUENCE: u16 = 0x1000;
        const ROUTING_AND_VERSION: u16 = 0x4007;

        let header: Gre = self.take()?;
        let has = |flags: u16| header.flags & flags.to_be() != 0;
        self.packet.headers += 4 * u32::from(has(HAS_CHECKSUM));
        if has(HAS_KEY) {
            *vni = Vni::new(u32::from_be(self.take()?));
        }
        self.packet.headers += 4 * u32::from(has(HAS_SEQUENCE));
        (!has(ROUTING_AND_VERSION)).then_some(u16::from_be(header.ether_type))
    }

    fn gtp(&mut self, vni: &mut Vni) -> Option<u16> {
        const VERSION: u8 = 1;
        const USER_DATA: u8 = 0xff;
        const HAS_EXTENSION: u8 = 0x04;
        const HAS_ANY_OPTION: u8 = 0x07;

        let header =
            self.take::<Gtp>().filter(|it| it.flags >> 5 == VERSION && it.kind == USER_DATA)?;
        *vni = Vni::new(u32::from_be(header.teid));
        if header.flags & HAS_ANY_OPTION != 0 {
            let options: GtpOptions = self.take()?;
            if header.flags & HAS_EXTENSION != 0 && options.next != 0 {
                self.gtp_extensions()?;
            }
        }
        self.ip_by_version()
    }

    /// Each starts with its length in words, and ends with the type of the next.
    fn gtp_extensions(&mut self) -> Option<()> {
        self.skip_chain(|parser| {
            parser.packet.headers += (u32::from(parser.peek::<u8>()?) * 4).checked_sub(1)?;
            Some(parser.take::<u8>()? != 0)
        })
    }
}
