//! Ethernet, and all that may stand between it and IP: VLAN tags, SNAP, PPPoE and MPLS.

use self::ether_type::{
    IPV4, IPV6, MPLS, MPLS_MULTICAST, PPPOE_SESSION, SERVICE_VLAN, UNREADABLE, VLAN,
};
use super::{
    cursor::{Bytes, Parser},
    packet::VLAN_TAG_LEN,
};
use crate::abi::key::Field;

pub mod ether_type {
    pub const IPV4: u16 = 0x0800;
    pub const IPV6: u16 = 0x86dd;
    pub const VLAN: u16 = 0x8100;
    pub const SERVICE_VLAN: u16 = 0x88a8;
    pub const PPPOE_SESSION: u16 = 0x8864;
    pub const MPLS: u16 = 0x8847;
    pub const MPLS_MULTICAST: u16 = 0x8848;
    /// A whole Ethernet frame, in a tunnel.
    pub const ETHERNET: u16 = 0x6558;
    /// A reserved one, which here stands for a frame that may hold IP where the parser cannot follow.
    pub const UNREADABLE: u16 = 0xffff;
}

const MAC_ADDRESSES_LEN: u32 = 12;
const VLAN_ID_MASK: u16 = 0x0fff;
/// A number up to this is the length of an 802.3 frame, and no EtherType.
const LONGEST_LLC_FRAME: u16 = 1500;

headers! {
    struct VlanTag { control: u16, ether_type: u16 }
    struct Snap { llc_and_vendor: [u8; 6], ether_type: u16 }
    struct Pppoe { version_and_code: u16, session: u16, len: u16 }
    struct Label { label: u16, class_and_bottom: u8, ttl: u8 }
}

impl<B: Bytes + ?Sized> Parser<'_, B> {
    /// Skips the link headers and gives the EtherType of what follows.
    pub fn link(&mut self) -> Option<u16> {
        let mut next = match self.envelope.bare {
            Some(ether_type) => ether_type,
            None => {
                self.packet.headers += MAC_ADDRESSES_LEN;
                u16::from_be(self.take()?)
            }
        };
        if let Some(control) = self.envelope.stripped_tag {
            self.packet.bytes += VLAN_TAG_LEN;
            self.packet.key.fill(Field::VLAN, (control & VLAN_ID_MASK).into());
        }
        if B::AT_A_GLANCE {
            return Some(next);
        }
        if matches!(next, VLAN | SERVICE_VLAN) {
            next = self.vlan_tags()?;
        }
        if next <= LONGEST_LLC_FRAME {
            next = self.snap()?;
        }
        if next == PPPOE_SESSION {
            next = self.ppp()?;
        }
        match next {
            MPLS | MPLS_MULTICAST => self.labels(),
            VLAN | SERVICE_VLAN => Some(UNREADABLE),
            _ => Some(next),
        }
    }

    fn vlan_tags(&mut self) -> Option<u16> {
        let mut next = 0;
        self.skip_chain(|parser| {
            let tag: VlanTag = parser.take()?;
            let key = &mut parser.packet.key;
            // The id 0 only gives a priority, and Linux goes on to the next tag.
            if key.get(Field::VLAN) <= Field::VLAN.present(0) {
                key.fill(Field::VLAN, (u16::from_be(tag.control) & VLAN_ID_MASK).into());
            }
            next = u16::from_be(tag.ether_type);
            Some(matches!(next, VLAN | SERVICE_VLAN))
        })?;
        Some(next)
    }

    fn snap(&mut self) -> Option<u16> {
        let Snap { llc_and_vendor: [0xaa, 0xaa, 3, 0, 0, 0], ether_type } = self.take()? else {
            return None;
        };
        Some(u16::from_be(ether_type))
    }

    fn ppp(&mut self) -> Option<u16> {
        self.take::<Pppoe>()?;
        // The field ends with its first odd byte, since a leading zero may be left out.
        let mut protocol = u16::from(self.take::<u8>()?);
        if protocol & 1 == 0 {
            protocol = protocol << 8 | u16::from(self.take::<u8>()?);
        }
        match protocol {
            0x21 => Some(IPV4),
            0x57 => Some(IPV6),
            0x281 | 0x283 => Some(MPLS),
            // Compressed, encrypted or in pieces. From 0x8000 on there is only PPP's own control.
            ..0x8000 => Some(UNREADABLE),
            _ => None,
        }
    }

    fn labels(&mut self) -> Option<u16> {
        self.skip_chain(|parser| Some(parser.take::<Label>()?.class_and_bottom & 1 == 0))?;
        self.ip_by_version()
    }

    /// MPLS and GTP do not say what they carry. Like Linux, this goes by the version of an IP header.
    pub fn ip_by_version(&mut self) -> Option<u16> {
        match self.peek::<u8>()? >> 4 {
            4 => Some(IPV4),
            6 => Some(IPV6),
            _ => None,
        }
    }
}
