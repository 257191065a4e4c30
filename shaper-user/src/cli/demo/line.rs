//! A line to a distant server: two tun devices, between which the demo carries each packet.
//!
//! TCP behaves otherwise over a veth, where a round trip takes only microseconds.

use std::{
    collections::VecDeque,
    fs::File,
    io::{Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::{errno::Errno, libc};
use shaper_datapath::{host, host::netlink::Netlink};

use super::testbed::bring_up;

const TUN: &str = "/dev/net/tun";
/// The name of the device at each end.
pub const DEVICE: &str = "line";
const SERVER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
const CLIENT: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 2);
const DELAY: Duration = Duration::from_millis(10);
const TICK: Duration = Duration::from_millis(1);
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(30);

pub struct Line {
    /// The client's and the server's.
    ends: [File; 2],
    /// What each end has sent, with the time at which it is to arrive.
    under_way: [VecDeque<(Instant, Vec<u8>)>; 2],
    listeners: Vec<TcpListener>,
}

impl Line {
    pub fn lack() -> Option<String> {
        (!Path::new(TUN).exists()).then(|| format!("this host has no {TUN}"))
    }

    /// The client is in the calling thread's namespace, and the server listens in a new one.
    pub fn new(ports: &[u16]) -> Result<Self> {
        let make_server = || {
            let _server = host::enter_new_namespace()?;
            let end = open_end(SERVER)?;
            let listeners = ports.iter().map(|port| TcpListener::bind((SERVER, *port)));
            anyhow::Ok((end, listeners.collect::<Result<_, _>>()?))
        };
        let server = thread::scope(|scope| scope.spawn(make_server).join());
        let (server, listeners) = server.expect("it does not panic")?;
        Ok(Self { ends: [open_end(CLIENT)?, server], under_way: Default::default(), listeners })
    }

    /// For each port: the server's end of a new connection, and the client's.
    pub fn connect(&mut self) -> Result<Vec<(TcpStream, TcpStream)>> {
        let connect = |listener: TcpListener| {
            let client = TcpStream::connect_timeout(&listener.local_addr()?, LONGEST_HANDSHAKE)?;
            let (server, _) = listener.accept()?;
            [&server, &client].iter().try_for_each(|end| end.set_nonblocking(true))?;
            Ok((server, client))
        };
        let listeners = std::mem::take(&mut self.listeners);
        let connecting = thread::spawn(move || listeners.into_iter().map(connect).collect());
        let deadline = Instant::now() + LONGEST_HANDSHAKE;
        while !connecting.is_finished() {
            ensure!(Instant::now() < deadline, "the demo failed: a connection was not opened");
            self.carry()?;
        }
        connecting.join().expect("it does not panic")
    }

    /// Waits for a moment, takes what each end has sent, and delivers what is due.
    pub fn carry(&mut self) -> Result<()> {
        thread::sleep(TICK);
        let (now, mut buffer) = (Instant::now(), [0; 2048]);
        for (from, packets) in self.under_way.iter_mut().enumerate() {
            while let Ok(len) = self.ends[from].read(&mut buffer) {
                packets.push_back((now + DELAY, buffer[..len].into()));
            }
            while let Some((_, packet)) = packets.pop_front_if(|(due, _)| *due <= now) {
                self.ends[1 - from].write_all(&packet)?;
            }
        }
        Ok(())
    }
}

/// The device goes when the file is closed.
fn open_end(address: Ipv4Addr) -> Result<File> {
    let file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(TUN);
    let file = file.with_context(|| format!("cannot open {TUN}"))?;
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..DEVICE.len()].copy_from_slice(DEVICE.as_bytes());
    let flags = (libc::IFF_TUN | libc::IFF_NO_PI) as i16;
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the request has the size and layout of an `ifreq`.
    let made = unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    Errno::result(made).context("cannot make a tun device")?;
    bring_up(&Netlink::open()?, DEVICE, &[address])?;
    Ok(file)
}
