//! Blocking requests to the kernel's routing netlink, in the namespace where it was opened.

use std::io;

use ethtool::{EthtoolAttr, EthtoolFeatureAttr, EthtoolHandle};
use futures_util::{StreamExt, TryStreamExt};
use rtnetlink::{
    Handle, MulticastGroup,
    packet_core::{NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload},
    packet_route::{
        RouteNetlinkMessage as Message,
        link::{InfoKind, LinkAttribute, LinkInfo, LinkLayerType, LinkMessage, LinkXdp},
    },
};
use tokio::runtime::{Builder, Runtime};

pub struct Netlink {
    runtime: Runtime,
    route: Handle,
    ethtool: EthtoolHandle,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    /// For sending.
    pub queues: u32,
    /// What kind of software device it is, if it is one.
    pub virtual_kind: Option<String>,
    /// Its frames have no Ethernet header.
    pub bare: bool,
    pub carries_vlans: bool,
    pub has_xdp_program: bool,
    vlan_of: Option<u32>,
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_io().build()?;
        let (route, ethtool) = {
            let _context = runtime.enter();
            (rtnetlink::new_connection()?, ethtool::new_connection()?)
        };
        runtime.spawn(route.0);
        runtime.spawn(ethtool.0);
        Ok(Self { runtime, route: route.1, ethtool: ethtool.1 })
    }

    /// Runs requests that are built with rtnetlink's own builders.
    pub fn with<T>(&self, requests: impl AsyncFnOnce(&Handle) -> T) -> T {
        self.runtime.block_on(requests(&self.route))
    }

    pub fn change(&self, message: Message, flags: u16) -> io::Result<()> {
        self.request(message, flags | NLM_F_ACK).map(drop)
    }

    pub fn dump(&self, message: Message) -> io::Result<Vec<Message>> {
        self.request(message, NLM_F_DUMP)
    }

    fn request(&self, message: Message, flags: u16) -> io::Result<Vec<Message>> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | flags;
        let replies = self.route.clone().request(request).map_err(io::Error::other)?;
        let replies: Vec<_> = self.runtime.block_on(replies.collect());
        let messages = replies.into_iter().filter_map(|reply| match reply.payload {
            NetlinkPayload::InnerMessage(message) => Some(Ok(message)),
            NetlinkPayload::Error(error) if error.code.is_some() => Some(Err(error.to_io())),
            _ => None,
        });
        messages.collect()
    }

    /// In the order of their indices.
    pub fn devices(&self) -> io::Result<Vec<Device>> {
        let links = self.dump(Message::GetLink(LinkMessage::default()))?.into_iter();
        let mut devices = Vec::from_iter(links.filter_map(|message| match message {
            Message::NewLink(link) => Some(Device::from(link)),
            _ => None,
        }));
        devices.sort_by_key(|device| device.index);
        for lower in Vec::from_iter(devices.iter().filter_map(|device| device.vlan_of)) {
            if let Ok(position) = devices.binary_search_by_key(&lower, |device| device.index) {
                devices[position].carries_vlans = true;
            }
        }
        Ok(devices)
    }

    /// The names of the offloads that are on, as `ethtool -k` of a recent version gives them.
    pub fn offloads(&self, device: &str) -> io::Result<Vec<String>> {
        let mut ethtool = self.ethtool.clone();
        let replies: Result<Vec<_>, _> = self.runtime.block_on(async {
            ethtool.feature().get(Some(device)).execute().await?.try_collect().await
        });
        let attributes =
            replies.map_err(io::Error::other)?.into_iter().flat_map(|reply| reply.payload.nlas);
        let bits = attributes.flat_map(|attribute| match attribute {
            EthtoolAttr::Feature(EthtoolFeatureAttr::Active(bits)) => bits,
            _ => Vec::new(),
        });
        Ok(bits.filter(|bit| bit.value).map(|bit| bit.name).collect())
    }
}

impl From<LinkMessage> for Device {
    fn from(link: LinkMessage) -> Self {
        let link_layer = link.header.link_layer_type;
        let mut device = Self {
            index: link.header.index,
            virtual_kind: (link_layer == LinkLayerType::Loopback).then(|| "loopback".into()),
            bare: !matches!(link_layer, LinkLayerType::Ether | LinkLayerType::Loopback),
            ..Self::default()
        };
        let (mut lower, mut is_vlan) = (None, false);
        for attribute in link.attributes {
            match attribute {
                LinkAttribute::IfName(name) => device.name = name,
                LinkAttribute::Mtu(mtu) => device.mtu = mtu,
                LinkAttribute::NumTxQueues(queues) => device.queues = queues,
                LinkAttribute::Link(index) => lower = Some(index),
                LinkAttribute::ParentDevBusName(bus)
                    if ["virtio", "vmbus", "xen"].contains(&bus.as_str()) =>
                {
                    device.virtual_kind = Some(bus);
                }
                LinkAttribute::Xdp(xdp) => {
                    device.has_xdp_program = xdp.iter().any(|it| matches!(it, LinkXdp::ProgId(_)))
                }
                LinkAttribute::LinkInfo(infos) => {
                    for info in infos {
                        if let LinkInfo::Kind(kind) = info {
                            is_vlan = kind == InfoKind::Vlan;
                            device.virtual_kind = Some(kind.to_string());
                        }
                    }
                }
                _ => {}
            }
        }
        Self { vlan_of: lower.filter(|_| is_vlan), ..device }
    }
}

/// Calls `changed` after any change to a device or its qdiscs, and after events were lost. It never says what
/// changed: whoever lists the devices again cannot be misled by a missing event.
pub fn watch(mut changed: impl FnMut() + Send + 'static) -> io::Result<()> {
    let (connection, handle, mut events) =
        rtnetlink::new_multicast_connection(&[MulticastGroup::Link, MulticastGroup::Tc])?;
    tokio::spawn(connection);
    tokio::spawn(async move {
        let _keeps_the_connection = handle;
        while let Some((event, _)) = events.next().await {
            // Checking a filter replaces it, which must not set off the next check.
            if !matches!(
                event.payload,
                NetlinkPayload::InnerMessage(
                    Message::NewTrafficFilter(_)
                        | Message::NewTrafficChain(_)
                        | Message::NewTrafficAction(_)
                )
            ) {
                changed();
            }
        }
    });
    Ok(())
}
