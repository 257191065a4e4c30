//! Blocking requests to the kernel's routing netlink, in the namespace where it was opened.

mod bridge;
mod card;
mod device;
mod device_list;
mod events;
mod netfilter;
mod socket;
mod tc;
mod xdp;

use std::{cell::OnceCell, collections::BTreeMap, io, net::Ipv4Addr};

use ethtool::EthtoolHandle;
use nix::libc::{ENODEV, RTA_OIF};
use rtnetlink::{
    Handle, LinkUnspec,
    packet_core::Emitable,
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Message,
        link::LinkMessage,
        route::{RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage},
        tc::{TcHandle, TcMessage},
    },
    sys::protocols::NETLINK_ROUTE,
};
use tokio::runtime::{Builder, Runtime};

use self::socket::{Attributes, Socket};
pub use self::{
    device::{Device, Framing},
    events::watch,
    netfilter::active_chains,
    tc::{FILTER_NAME, TcObject, tc_message},
    xdp::{XdpFeatures, xdp_features},
};

pub struct Netlink {
    socket: Socket,
    /// By device. The kernel lists only those of all devices at once.
    qdiscs: OnceCell<BTreeMap<u32, Vec<TcObject>>>,
    /// By device, for those whose driver tells.
    channels: OnceCell<BTreeMap<u32, u32>>,
    runtime: Runtime,
    route: Handle,
    ethtool: EthtoolHandle,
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
        Ok(Self {
            socket: Socket::open(NETLINK_ROUTE, &[])?,
            qdiscs: OnceCell::new(),
            channels: OnceCell::new(),
            runtime,
            route: route.1,
            ethtool: ethtool.1,
        })
    }

    /// Runs requests that are built with rtnetlink's own builders.
    pub fn with<T>(&self, requests: impl AsyncFnOnce(&Handle) -> T) -> T {
        self.runtime.block_on(requests(&self.route))
    }

    pub fn change(&self, message: Message, flags: u16) -> io::Result<()> {
        self.socket.request(message, flags).map(drop)
    }

    /// `name` is no longer than a primary name can be.
    pub fn device_named(&self, name: &str) -> io::Result<Option<Device>> {
        self.device(LinkUnspec::new_with_name(name).build())
    }

    pub fn is_gone(&self, device: u32) -> bool {
        matches!(self.device_at(device), Ok(None))
    }

    pub fn device_at(&self, index: u32) -> io::Result<Option<Device>> {
        self.device(LinkUnspec::new_with_index(index).build())
    }

    fn device(&self, query: LinkMessage) -> io::Result<Option<Device>> {
        match self.socket.request(Message::GetLink(query), 0) {
            Err(error) if error.raw_os_error() == Some(ENODEV) => Ok(None),
            replies => replies?.first().map(|reply| Device::parse(&reply.payload)).transpose(),
        }
    }

    /// As they were at the first call since [`Self::forget_queues`].
    pub fn qdiscs(&self, device: u32) -> io::Result<&[TcObject]> {
        let all = match self.qdiscs.get() {
            Some(all) => all,
            None => {
                let all = self.current_qdiscs()?;
                self.qdiscs.get_or_init(|| all)
            }
        };
        Ok(all.get(&device).map_or(&[], Vec::as_slice))
    }

    /// By device.
    pub fn current_qdiscs(&self) -> io::Result<BTreeMap<u32, Vec<TcObject>>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for qdisc in self.list(Message::GetQueueDiscipline(TcMessage::default()))? {
            all.entry(qdisc.header.index as u32).or_default().push(qdisc);
        }
        Ok(all)
    }

    pub fn forget_queues(&mut self) {
        self.qdiscs.take();
        self.channels.take();
    }

    /// In the order in which they run, within each chain.
    pub fn filters(&self, device: u32, parent: TcHandle) -> io::Result<Vec<TcObject>> {
        let mut query = TcMessage::with_index(device as i32);
        query.header.parent = parent;
        self.list(Message::GetTrafficFilter(query))
    }

    fn list(&self, query: Message) -> io::Result<Vec<TcObject>> {
        self.socket.dump(query)?.iter().map(|reply| TcObject::parse(&reply.payload)).collect()
    }

    /// The device that packets to an address leave by, if a route other than the default says so.
    pub fn specific_route(&self, to: Ipv4Addr) -> Option<u32> {
        let mut query = RouteMessage::default();
        (query.header.address_family, query.header.flags) =
            (AddressFamily::Inet, RouteFlags::FibMatch);
        query.attributes.push(RouteAttribute::Destination(RouteAddress::Inet(to)));
        let route = self.socket.request(Message::GetRoute(query), 0).ok()?.pop()?.payload;
        let header = RouteHeader::parse(&route).ok()?;
        let device = Attributes(&route[header.buffer_len()..]).number(RTA_OIF);
        device.filter(|_| header.destination_prefix_length > 0)
    }
}
