//! Copies the starts of packets as they pass the devices of this namespace, as tcpdump does.

use std::{
    io::IoSliceMut,
    net::IpAddr,
    os::fd::{AsRawFd, OwnedFd},
    time::Instant,
};

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use nix::{
    errno::Errno,
    libc::{self, BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, sock_filter},
    sys::{
        socket::{
            AddressFamily, LinkAddr, MsgFlags, SockFlag, SockProtocol, SockType, recvmsg,
            setsockopt, socket, sockopt,
        },
        time::TimeVal,
    },
};
use shaper_common::parse::{Envelope, ether_type};

const BUFFER_BYTES: usize = 8 << 20;
const HEADER_BYTES: usize = 256;
/// A longer filter would cost every packet of the host more than it saves.
const MOST_PREFIXES: usize = 32;

pub struct Tap(OwnedFd);

impl Tap {
    /// With `nets`, the kernel holds back most packets that are neither from nor to them.
    pub fn open(nets: &[IpNet]) -> Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC;
        let socket = match socket(
            AddressFamily::Packet,
            SockType::Datagram,
            flags,
            SockProtocol::EthAll,
        ) {
            Err(Errno::EPERM | Errno::EAFNOSUPPORT) => {
                bail!("the daemon may not open a packet socket: it needs CAP_NET_RAW and AF_PACKET")
            }
            socket => socket.context("cannot open a packet socket")?,
        };
        if (1..=MOST_PREFIXES).contains(&nets.len()) {
            attach(&socket, &mut filter(nets)).context("cannot filter the packets")?;
        }
        setsockopt(&socket, sockopt::RcvBufForce, &BUFFER_BYTES)?;
        setsockopt(&socket, sockopt::ReceiveTimeout, &TimeVal::new(0, 20_000))?;
        Ok(Self(socket))
    }

    /// What `read` makes of the start of the next frame, or `None` once the time is up.
    pub fn next<T>(
        &self,
        until: Instant,
        read: impl FnOnce(&[u8], &Envelope) -> T,
    ) -> Result<Option<T>> {
        let mut start = [0; HEADER_BYTES];
        while Instant::now() < until {
            let mut buffers = [IoSliceMut::new(&mut start)];
            let received =
                recvmsg::<LinkAddr>(self.0.as_raw_fd(), &mut buffers, None, MsgFlags::MSG_TRUNC);
            let (len, link) = match received {
                Err(Errno::EAGAIN | Errno::EINTR) => continue,
                received => received.map(|it| (it.bytes, it.address))?,
            };
            let Some(link) = link else { continue };
            let envelope = Envelope {
                len: len as u32,
                interface: link.ifindex() as u32,
                egress: link.pkttype() == libc::PACKET_OUTGOING,
                bare: Some(u16::from_be(link.protocol())),
                ..Envelope::default()
            };
            return Ok(Some(read(&start[..len.min(HEADER_BYTES)], &envelope)));
        }
        Ok(None)
    }
}

/// Classic BPF: each block compares some words, and accepts the packet or falls to the next block.
fn filter(nets: &[IpNet]) -> Vec<sock_filter> {
    const ETHER_TYPE: u32 = (libc::SKF_AD_OFF + libc::SKF_AD_PROTOCOL) as u32;
    const WHOLE: u32 = u32::MAX;
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut program = Vec::new();
    let mut block = |comparisons: &[[u32; 3]], verdict| {
        for (done, [offset, mask, value]) in comparisons.iter().enumerate() {
            let rest = 3 * (comparisons.len() - done) as u8 - 2;
            program.push(step(BPF_LD | BPF_ABS, *offset, 0));
            program.push(step(BPF_ALU | BPF_AND, *mask, 0));
            program.push(step(BPF_JMP | BPF_JEQ, *value, rest));
        }
        program.push(step(BPF_RET, verdict, 0));
    };
    for net in nets {
        let (protocol, ends) = match net {
            IpNet::V4(_) => (ether_type::IPV4, [12, 16]),
            IpNet::V6(_) => (ether_type::IPV6, [8, 24]),
        };
        for first in ends {
            let mut comparisons = vec![[ETHER_TYPE, WHOLE, protocol.into()]];
            let words = (first..).step_by(4).zip(words(net.netmask())).zip(words(net.network()));
            comparisons.extend(words.map(|((offset, mask), value)| [offset, mask, value]));
            block(&comparisons, WHOLE);
        }
    }
    for protocol in [ether_type::IPV4, ether_type::IPV6] {
        block(&[[ETHER_TYPE, WHOLE, protocol.into()]], 0);
    }
    // Only the parser finds the addresses within PPPoE, MPLS or further VLAN tags.
    block(&[], WHOLE);
    program
}

fn words(address: IpAddr) -> Vec<u32> {
    match address {
        IpAddr::V4(address) => vec![address.to_bits()],
        IpAddr::V6(address) => {
            [96, 64, 32, 0].map(|shift| (address.to_bits() >> shift) as u32).into()
        }
    }
}

fn attach(socket: &OwnedFd, filter: &mut [sock_filter]) -> nix::Result<()> {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let (level, option, len) =
        (libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, size_of_val(&program) as u32);
    // SAFETY: `program` has the size that `len` gives, and points to as many steps as it says.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const program).cast(), len)
    };
    Errno::result(result).map(drop)
}
