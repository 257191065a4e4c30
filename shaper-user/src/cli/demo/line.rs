//! A line to a distant server: two tun devices, between which the demo carries each packet.
//!
//! TCP behaves otherwise over a veth, where a round trip takes only microseconds.

use std::{
    collections::VecDeque,
    fs::File,
    io::{Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use super::{testbed::in_new_namespace, tun};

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
    /// The client is in the calling thread's namespace, and the server listens in a new one.
    pub fn new(ports: &[u16]) -> Result<Self> {
        let (server, listeners) = in_new_namespace(|| {
            let end = tun::open(DEVICE, &[SERVER])?;
            let listeners = ports.iter().map(|port| TcpListener::bind((SERVER, *port)));
            Ok((end, listeners.collect::<Result<_, _>>()?))
        })?;
        Ok(Self {
            ends: [tun::open(DEVICE, &[CLIENT])?, server],
            under_way: Default::default(),
            listeners,
        })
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
