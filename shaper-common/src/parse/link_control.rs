//! Tells the packets that keep a link working from those that only look like them.

use self::port::{DHCP_CLIENT, DHCP_SERVER, DHCPV6_CLIENT, DHCPV6_SERVER};
use super::{
    cursor::{Bytes, Parser},
    packet::Packet,
};
use crate::abi::key::{Address, Field};

/// Beyond the IP headers. Solicitations and neighbour advertisements have a few short options.
const LONGEST: u32 = 1024;
const LONGEST_SOLICITATION: u32 = 256;

const ROUTER_SOLICITATION: u8 = 133;
const ROUTER_ADVERTISEMENT: u8 = 134;
const NEIGHBOUR_SOLICITATION: u8 = 135;
const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
const REDIRECT: u8 = 137;
const MLD_QUERY: u8 = 130;
const MLD_DONE: u8 = 132;
const MLD_REPORT_2: u8 = 143;

pub mod port {
    pub const DHCP_SERVER: u16 = 67;
    pub const DHCP_CLIENT: u16 = 68;
    pub const DHCPV6_CLIENT: u16 = 546;
    pub const DHCPV6_SERVER: u16 = 547;
}

headers! {
    struct Neighbour { icmp: u64, target: [u64; 2] }
}

impl<B: Bytes + ?Sized> Parser<'_, B> {
    pub fn icmpv6(&mut self, hop_limit: u8, room: u32) -> Option<()> {
        self.icmp_type(room)?;
        // No router forwards a hop limit of 1, nor leaves one at 255.
        if !matches!(hop_limit, 1 | u8::MAX) || room == 0 {
            return Some(());
        }
        if B::AT_A_GLANCE {
            return None;
        }
        let kind = self.packet.key.get(Field::KIND) as u8;
        let (src, dst) = (self.packet.key.src, self.packet.key.dst);
        if hop_limit == 1 {
            let is_mld = matches!(kind, MLD_QUERY..=MLD_DONE | MLD_REPORT_2);
            let is_plausible = is_multicast(dst) && (is_link_local(src) || src[0] | src[1] == 0);
            return self.link_control(is_mld && is_plausible && room <= LONGEST, 0);
        }
        let stays_on_link = is_link_local(src) || has_link_scope(dst);
        let is_plausible = match kind {
            ROUTER_ADVERTISEMENT | REDIRECT => stays_on_link && room <= LONGEST,
            _ if room > LONGEST_SOLICITATION => false,
            ROUTER_SOLICITATION => stays_on_link,
            NEIGHBOUR_SOLICITATION => stays_on_link || self.is_about(dst),
            NEIGHBOUR_ADVERTISEMENT => stays_on_link || self.is_about(src),
            _ => false,
        };
        self.link_control(is_plausible, Packet::NEIGHBOUR_DISCOVERY)
    }

    /// Between global addresses, a neighbour is asked about itself and answers for itself.
    fn is_about(&mut self, address: Address) -> bool {
        let Some(Neighbour { target, .. }) = self.peek() else { return false };
        (u64::from_be(target[0]) ^ address[0]) | (u64::from_be(target[1]) ^ address[1]) == 0
    }

    pub fn dhcp(&mut self, sport: u16, dport: u16, room: u32) -> Option<()> {
        if dport > DHCPV6_SERVER
            || !matches!(dport, DHCP_SERVER | DHCP_CLIENT | DHCPV6_CLIENT | DHCPV6_SERVER)
        {
            return Some(());
        }
        if B::AT_A_GLANCE {
            return None;
        }
        // Renewals in IPv4, and relays in both, may come from anywhere.
        let is_plausible = match (self.packet.key.is_v6(), sport, dport) {
            (false, DHCP_CLIENT | DHCP_SERVER, DHCP_SERVER) | (false, DHCP_SERVER, DHCP_CLIENT) => {
                true
            }
            (true, DHCPV6_SERVER, DHCPV6_SERVER) => true,
            (true, _, DHCPV6_CLIENT | DHCPV6_SERVER) => has_link_scope(self.packet.key.dst),
            _ => false,
        };
        self.link_control(is_plausible && room <= LONGEST, 0)
    }

    fn link_control(&mut self, is_plausible: bool, notes: u8) -> Option<()> {
        const END_OF_SOURCE_MAC: u32 = 8;
        if !is_plausible || self.packet.notes != 0 || self.envelope.is_aggregate {
            return Some(());
        }
        if self.envelope.bare.is_none() {
            self.packet.id = self.frame.at(END_OF_SOURCE_MAC)?;
        }
        self.note(Packet::LINK_CONTROL | notes)
    }
}

fn is_link_local(address: Address) -> bool {
    address[0] >> 54 == 0xfe80 >> 6
}

fn is_multicast(address: Address) -> bool {
    address[0] >> 56 == 0xff
}

pub fn has_link_scope(address: Address) -> bool {
    is_link_local(address) || address[0] >> 48 == 0xff02
}
