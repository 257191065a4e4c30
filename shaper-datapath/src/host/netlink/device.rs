//! What shaper needs to know of a network device.

use std::{io, iter};

use nix::libc::{
    IFLA_BROADCAST, IFLA_CARRIER_CHANGES, IFLA_IFNAME, IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINK,
    IFLA_LINK_NETNSID, IFLA_LINKINFO, IFLA_MASTER, IFLA_MTU, IFLA_NUM_TX_QUEUES, IFLA_XDP,
};
use rtnetlink::{
    packet_core::Emitable,
    packet_route::link::{LinkFlags, LinkHeader, LinkLayerType},
};
use shaper_common::abi::ban::Network;

use super::socket::Attributes;

const IFLA_PROP_LIST: u16 = 52;
const IFLA_ALT_IFNAME: u16 = 53;
const IFLA_PARENT_DEV_BUS_NAME: u16 = 57;
const IFLA_XDP_PROG_ID: u16 = 4;

/// The kinds that hand the same IP packet to their parent. A tunnel hands over another one.
const PASS_TO_PARENT: [&str; 5] = ["vlan", "macvlan", "macvtap", "ipvlan", "ipvtap"];
const VIRTUAL_BUSES: [&str; 3] = ["virtio", "vmbus", "xen"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    pub index: u32,
    pub name: String,
    pub alternative_names: Vec<String>,
    pub mtu: u32,
    pub is_up: bool,
    pub carrier_changes: u32,
    /// For sending. Its driver may use far fewer.
    pub allocated_queues: u32,
    /// What kind of software device it is, if it is one.
    pub virtual_kind: Option<String>,
    pub framing: Framing,
    pub has_xdp_program: bool,
    /// The bridge, bond or the like of which it is a port.
    pub master: Option<u32>,
    /// The device in this namespace of which it is a VLAN, macvlan or the like.
    pub parent: Option<u32>,
    /// The other end of a veth, by its index in the namespace where that is.
    pub peer: Option<u32>,
    /// The VLAN or the VNI that it stands for.
    pub network: Option<Network>,
}

/// What a TC program finds at the start of a device's frames.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Framing {
    #[default]
    Ethernet,
    Ip,
    /// IP on the way out. On the way in, the link header that the encrypted packet came with.
    Ipsec,
    /// Another header, on a device that is described here.
    Other(String),
}

impl Device {
    pub(super) fn parse(payload: &[u8]) -> io::Result<Self> {
        let header = LinkHeader::parse(payload).map_err(io::Error::other)?;
        let link = Attributes(&payload[header.buffer_len()..]);
        let nested = |kind| link.get(kind).unwrap_or_default();
        let kind = nested(IFLA_LINKINFO).get(IFLA_INFO_KIND).map(Attributes::text);
        let bus = link.get(IFLA_PARENT_DEV_BUS_NAME).map(Attributes::text);
        let has_parent = kind.as_deref().is_some_and(|kind| PASS_TO_PARENT.contains(&kind))
            && link.get(IFLA_LINK_NETNSID).is_none();
        let is_veth = kind.as_deref() == Some("veth");
        let is_loopback = header.link_layer_type == LinkLayerType::Loopback;
        let alternative_names = nested(IFLA_PROP_LIST).all(IFLA_ALT_IFNAME).map(Attributes::text);
        Ok(Self {
            index: header.index,
            name: nested(IFLA_IFNAME).text(),
            alternative_names: alternative_names.collect(),
            mtu: link.number(IFLA_MTU).unwrap_or_default(),
            is_up: header.flags.contains(LinkFlags::Up),
            carrier_changes: link.number(IFLA_CARRIER_CHANGES).unwrap_or_default(),
            allocated_queues: link.number(IFLA_NUM_TX_QUEUES).unwrap_or_default(),
            network: network_of(kind.as_deref(), nested(IFLA_LINKINFO).get(IFLA_INFO_DATA)),
            framing: Framing::of(&header, kind.as_deref(), nested(IFLA_BROADCAST).0),
            virtual_kind: kind
                .or(bus.filter(|bus| VIRTUAL_BUSES.contains(&bus.as_str())))
                .or(is_loopback.then(|| "loopback".into())),
            has_xdp_program: nested(IFLA_XDP).get(IFLA_XDP_PROG_ID).is_some(),
            master: link.number(IFLA_MASTER),
            parent: link.number(IFLA_LINK).filter(|_| has_parent),
            peer: link.number(IFLA_LINK).filter(|_| is_veth),
        })
    }

    /// The primary name comes first.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        iter::once(&self.name).chain(&self.alternative_names).map(String::as_str)
    }

    pub fn is_a(&self, kind: &str) -> bool {
        self.virtual_kind.as_deref() == Some(kind)
    }

    pub fn is_ethernet(&self) -> bool {
        self.framing == Framing::Ethernet
    }
}

/// A device that serves many ids, as an `external` one does, has the id 0.
fn network_of(kind: Option<&str>, settings: Option<Attributes>) -> Option<Network> {
    /// `IFLA_VLAN_ID`, `IFLA_VXLAN_ID` and `IFLA_GENEVE_ID`.
    const ID: u16 = 1;
    const IFLA_GRE_IKEY: u16 = 4;
    let bytes = |attribute| Some(settings?.get(attribute)?.0);
    let (kind, id) = match kind? {
        "vlan" => (Network::VLAN, u16::from_ne_bytes(*bytes(ID)?.first_chunk()?).into()),
        "vxlan" | "geneve" => (Network::VNI, settings?.number(ID)?),
        "gre" | "gretap" | "ip6gre" | "ip6gretap" => {
            (Network::VNI, u32::from_be_bytes(*bytes(IFLA_GRE_IKEY)?.first_chunk()?))
        }
        _ => return None,
    };
    (id != 0).then_some(Network { kind, id })
}

impl Framing {
    /// A tunnel gives its remote end as its `broadcast` address.
    fn of(header: &LinkHeader, kind: Option<&str>, broadcast: &[u8]) -> Self {
        use LinkLayerType as Type;
        let has_one_peer =
            broadcast.iter().any(|byte| *byte != 0) && !header.flags.contains(LinkFlags::Broadcast);
        match header.link_layer_type {
            _ if matches!(kind, Some("xfrm" | "vti" | "vti6")) => Self::Ipsec,
            Type::Ether | Type::Loopback => Self::Ethernet,
            Type::Ipgre | Type::Ip6gre if has_one_peer => Self::Ip,
            // These keep the outer IP header as their link header.
            Type::Ipgre | Type::Ip6gre => Self::Other("a multipoint GRE tunnel".into()),
            Type::Infiniband => Self::Other("an IPoIB device".into()),
            Type::None | Type::Void | Type::Rawip | Type::Ppp | Type::Pimreg => Self::Ip,
            Type::Tunnel | Type::Tunnel6 | Type::Sit => Self::Ip,
            Type::Slip | Type::Cslip | Type::Slip6 | Type::Cslip6 => Self::Ip,
            other => Self::Other(format!("a device of link type {other}")),
        }
    }
}
