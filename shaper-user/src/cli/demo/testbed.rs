//! Two network namespaces and a veth between them, with the datapath on the receiving side.
//!
//! Nothing here has a name or a pin, so all of it goes with the process, however that ends.

use std::{
    io::IoSlice,
    net::{Ipv4Addr, UdpSocket},
    os::fd::{AsRawFd, RawFd},
    sync::Arc,
    thread,
};

use anyhow::{Context, Result};
use nix::{
    libc::{in_addr, in_pktinfo},
    sys::socket::{ControlMessage, MsgFlags, sendmsg, setsockopt, sockopt},
};
use rtnetlink::{LinkUnspec, LinkVeth};
use shaper_datapath::{Datapath, OnFailure, Options, host, host::netlink::Netlink};
use shaper_engine::view::View;
use shaper_policy::{Source, syntax::files::Missing};

/// The one that is limited.
pub const DEVICE: &str = "receiver";
pub const SENDER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const RECEIVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
/// Forged sources lie in its subnet, or a filter on reverse paths might drop them.
pub const FORGERS_NEIGHBOUR: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const PORTS: [u16; 2] = [5001, 5002];
const BUFFER_BYTES: usize = 16 << 20;

pub struct Testbed {
    pub datapath: Datapath,
    /// For each of [`PORTS`]: a socket that sends to it, and one that receives there.
    pub sockets: Vec<(UdpSocket, UdpSocket)>,
}

impl Testbed {
    /// Moves the calling thread into the receiver's namespace.
    pub fn new() -> Result<Self> {
        host::requirements::check()?;
        let receiver = host::enter_new_namespace()?;
        let senders = in_new_namespace(|| {
            add_veth(DEVICE, receiver.as_raw_fd(), SENDER)?;
            bind(SENDER)
        });
        let senders = senders.context("cannot make a veth")?;
        bring_up(&Netlink::open()?, DEVICE, &[RECEIVER, FORGERS_NEIGHBOUR])?;
        Self::between(senders, bind(RECEIVER)?)
    }

    /// The datapath is in the calling thread's namespace.
    pub fn between(senders: Vec<UdpSocket>, receivers: Vec<UdpSocket>) -> Result<Self> {
        let sockets = senders.into_iter().zip(receivers).map(|(sender, receiver)| {
            sender.connect(receiver.local_addr()?)?;
            receiver.set_nonblocking(true)?;
            setsockopt(&sender, sockopt::IpTransparent, &true)?;
            // A queue holds on to its sender's buffer, and empties into the receiver's in one go.
            setsockopt(&sender, sockopt::SndBufForce, &BUFFER_BYTES)?;
            setsockopt(&receiver, sockopt::RcvBufForce, &BUFFER_BYTES)?;
            Ok((sender, receiver))
        });
        let datapath = Datapath::open(None, None, 1024, Options::default())?;
        Ok(Self { sockets: sockets.collect::<Result<_>>()?, datapath })
    }

    pub fn enforce(&mut self, rules: &str) -> Result<Arc<View>> {
        let text = Arc::new(format!("[[interface]]\nname = '{DEVICE}'\n{rules}").into());
        let (policy, _) = Source { path: "demo".into(), text, files: Default::default() }
            .check(Missing::Refuse)?;
        let view = self.datapath.enforce(&Arc::new(policy), OnFailure::Refuse)?;
        self.datapath.settle()?;
        Ok(view)
    }
}

/// The namespace lasts as long as the devices, sockets and threads that `make` gives it.
pub fn in_new_namespace<T: Send>(make: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let entered = || host::enter_new_namespace().and_then(|_own| make());
    thread::scope(|scope| scope.spawn(entered).join().expect("it does not panic"))
}

/// Makes a veth from here to `peer` in another namespace, and gives the index of this end.
pub fn add_veth(peer: &str, namespace: RawFd, address: Ipv4Addr) -> Result<u32> {
    let netlink = Netlink::open()?;
    netlink.with(async |handle| {
        handle.link().add(LinkVeth::new("own", peer).build()).execute().await?;
        handle
            .link()
            .set(LinkUnspec::new_with_name(peer).setns_by_fd(namespace).build())
            .execute()
            .await
    })?;
    bring_up(&netlink, "own", &[address])
}

pub fn bind(address: Ipv4Addr) -> Result<Vec<UdpSocket>> {
    PORTS.iter().map(|port| Ok(UdpSocket::bind((address, *port))?)).collect()
}

/// Sends from the socket's own address, or from the one with the number `forged`.
pub fn send(socket: &UdpSocket, payload: &[u8], forged: Option<u64>) -> Result<()> {
    let address =
        |number: u64| in_addr { s_addr: (FORGERS_NEIGHBOUR.to_bits() + 1 + number as u32).to_be() };
    let source =
        forged.map(address).map(|it| in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: it, ipi_addr: it });
    let control = source.as_ref().map(ControlMessage::Ipv4PacketInfo);
    sendmsg::<()>(
        socket.as_raw_fd(),
        &[IoSlice::new(payload)],
        control.as_slice(),
        MsgFlags::empty(),
        None,
    )?;
    Ok(())
}

/// Gives its index.
pub fn bring_up(netlink: &Netlink, name: &str, addresses: &[Ipv4Addr]) -> Result<u32> {
    let index = netlink
        .devices()?
        .into_iter()
        .find(|device| device.name == name)
        .context("the device is gone")?
        .index;
    netlink.with(async |handle| {
        for address in addresses {
            handle.address().add(index, (*address).into(), 15).execute().await?;
        }
        handle.link().set(LinkUnspec::new_with_index(index).up().build()).execute().await
    })?;
    Ok(index)
}
