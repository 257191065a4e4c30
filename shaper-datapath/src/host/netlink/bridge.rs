//! What a Linux bridge does with the frames that it forwards.

use std::io;

use nix::libc::{
    IFLA_INFO_DATA, IFLA_INFO_SLAVE_DATA, IFLA_LINKINFO, IFLA_STATS64, NDA_LLADDR, NUD_PERMANENT,
};
use rtnetlink::{
    LinkUnspec,
    packet_core::Emitable,
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Message,
        link::{LinkHeader, Stats64},
        neighbour::{NeighbourHeader, NeighbourMessage},
    },
};

use super::{Netlink, socket::Attributes};

const IFLA_BR_VLAN_FILTERING: u16 = 7;
const IFLA_BR_NF_CALL_IPTABLES: u16 = 36;
const IFLA_BR_NF_CALL_IP6TABLES: u16 = 37;
const IFLA_BR_NF_CALL_ARPTABLES: u16 = 38;
const IFLA_BRPORT_STATE: u16 = 1;
const IFLA_BRPORT_UNICAST_FLOOD: u16 = 9;
const BR_STATE_FORWARDING: u8 = 3;

/// The flags of a port that change what it forwards, as `bridge link` names them.
const PORT_FLAGS: [(u16, &str); 6] = [
    (4, "hairpin"),
    (10, "proxy_arp"),
    (12, "proxy_arp_wifi"),
    (32, "neigh_suppress"),
    (33, "isolated"),
    (39, "locked"),
];

pub struct BridgeSettings {
    pub filters_vlans: bool,
    /// It hands frames to the rules for IPv4, IPv6 and ARP, whatever the namespace's settings are.
    pub calls_netfilter: [bool; 3],
}

pub struct PortSettings {
    pub is_forwarding: bool,
    /// One that makes it more than a wire, such as `isolated on`.
    pub special_flag: Option<String>,
}

impl Netlink {
    pub fn bridge_settings(&self, bridge: u32) -> io::Result<BridgeSettings> {
        self.read_link(bridge, |link| {
            let is_on = |kind| setting(link, IFLA_INFO_DATA, kind).is_some_and(|it| it != 0);
            let calls =
                [IFLA_BR_NF_CALL_IPTABLES, IFLA_BR_NF_CALL_IP6TABLES, IFLA_BR_NF_CALL_ARPTABLES];
            BridgeSettings {
                filters_vlans: is_on(IFLA_BR_VLAN_FILTERING),
                calls_netfilter: calls.map(is_on),
            }
        })
    }

    pub fn port_settings(&self, port: u32) -> io::Result<PortSettings> {
        self.read_link(port, |link| {
            let value = |kind| setting(link, IFLA_INFO_SLAVE_DATA, kind);
            let flag = PORT_FLAGS.iter().find(|(kind, _)| value(*kind).is_some_and(|it| it != 0));
            let no_flood =
                (value(IFLA_BRPORT_UNICAST_FLOOD) == Some(0)).then(|| "flood off".into());
            PortSettings {
                is_forwarding: value(IFLA_BRPORT_STATE) == Some(BR_STATE_FORWARDING),
                special_flag: flag.map(|(_, name)| format!("{name} on")).or(no_flood),
            }
        })
    }

    /// The frames that a device has dropped instead of sending them.
    pub fn unsent_frames(&self, device: u32) -> io::Result<u64> {
        let stats = |link: Attributes| Stats64::parse(link.get(IFLA_STATS64).unwrap_or_default().0);
        Ok(self.read_link(device, stats)?.map_err(io::Error::other)?.tx_dropped)
    }

    /// The unicast addresses whose frames these devices keep for the host: their own, and those of
    /// the macvlans and the like on top of them.
    pub fn local_addresses(&self, devices: &[u32]) -> io::Result<Vec<[u8; 6]>> {
        let mut query = NeighbourMessage::default();
        query.header.family = AddressFamily::Bridge;
        let mut addresses = Vec::new();
        for entry in self.socket.dump(Message::GetNeighbour(query))? {
            let header = NeighbourHeader::parse(&entry.payload).map_err(io::Error::other)?;
            if devices.contains(&header.ifindex) && u16::from(header.state) & NUD_PERMANENT != 0 {
                let address = Attributes(&entry.payload[header.buffer_len()..]).get(NDA_LLADDR);
                let address = address.and_then(|it| <[u8; 6]>::try_from(it.0).ok());
                addresses.extend(address.filter(|it| it[0] & 1 == 0 && *it != [0; 6]));
            }
        }
        Ok(addresses)
    }

    fn read_link<T>(&self, index: u32, read: impl FnOnce(Attributes) -> T) -> io::Result<T> {
        let query = Message::GetLink(LinkUnspec::new_with_index(index).build());
        let link = self.socket.request(query, 0)?.pop().ok_or(io::ErrorKind::NotFound)?.payload;
        Ok(read(Attributes(&link[LinkHeader::default().buffer_len()..])))
    }
}

fn setting(link: Attributes, group: u16, kind: u16) -> Option<u8> {
    link.get(IFLA_LINKINFO)?.get(group)?.get(kind)?.0.first().copied()
}
