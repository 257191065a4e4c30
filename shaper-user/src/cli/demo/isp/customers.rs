//! The customers, and the server that they download from over real TCP.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream},
    os::fd::AsRawFd,
    thread,
    time::Duration,
};

use anyhow::Result;
use nix::{
    sched::{CloneFlags, setns},
    sys::socket::{
        AddressFamily, SockFlag, SockType, SockaddrIn, bind, connect, setsockopt, socket, sockopt,
    },
};

use self::Habit::{Browses, Downloads, IsAway, Streams};
use super::SERVER;

const PORT: u16 = 443;
/// After which a line that is dead, as under a suspension, is tried afresh.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Customer {
    number: u8,
    circuit: &'static str,
    plan: &'static str,
    pool: &'static str,
    habit: Habit,
}

#[derive(Clone, Copy)]
enum Habit {
    Downloads,
    Streams,
    Browses,
    IsAway,
}

pub const WITH_BAD_WIFI: Customer = customer(30, "Old mill", "home", "lake-mast", Downloads);

pub const CUSTOMERS: [Customer; 12] = [
    customer(10, "Bakery", "home", "town", Browses),
    customer(11, "Library", "business", "town", Streams),
    customer(12, "School", "business", "town", Downloads),
    customer(13, "Station Road 4", "basic", "town", Streams),
    customer(14, "Station Road 9", "basic", "town", IsAway),
    customer(20, "Hill farm", "home", "hill-mast", Downloads),
    customer(21, "Observatory", "home", "hill-mast", Downloads),
    customer(22, "Ski hut", "home", "hill-mast", Downloads),
    customer(23, "Quarry office", "basic", "hill-mast", Browses),
    WITH_BAD_WIFI,
    customer(31, "Boat house", "basic", "lake-mast", Streams),
    customer(32, "Camp site", "home", "lake-mast", Browses),
];

const fn customer(
    number: u8,
    circuit: &'static str,
    plan: &'static str,
    pool: &'static str,
    habit: Habit,
) -> Customer {
    Customer { number, circuit, plan, pool, habit }
}

impl Customer {
    pub const fn address(&self) -> Ipv4Addr {
        Ipv4Addr::new(100, 64, 0, self.number)
    }

    /// Its part of the policy.
    pub fn section(&self) -> String {
        let (Self { number, circuit, plan, pool, .. }, address) = (self, self.address());
        format!(
            "[[subscriber]]\nname = 'c10{number}'\ncircuit_name = '{circuit}'\naddresses = '{address}'\n\
             devices = ['02:00:5e:10:00:{number}']\nplan = '{plan}'\npool = '{pool}'\n"
        )
    }

    /// Asks for one piece after another, until the connection fails.
    fn surf(&self) -> Result<()> {
        let socket = socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
        bind(socket.as_raw_fd(), &SockaddrIn::from(SocketAddrV4::new(self.address(), 0)))?;
        let mut stream = TcpStream::from(socket);
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        connect(stream.as_raw_fd(), &SockaddrIn::from(SocketAddrV4::new(SERVER, PORT)))?;
        loop {
            let (bytes, pause_ms) = match self.habit {
                Downloads => (1 << 30, 0),
                Streams => (fastrand::u64(150_000..300_000), fastrand::u64(300..600)),
                Browses => (fastrand::u64(20_000..400_000), fastrand::u64(500..4000)),
                IsAway => (1000, 600_000),
            };
            stream.write_all(&u64::to_be_bytes(bytes))?;
            io::copy(&mut (&stream).take(bytes), &mut io::sink())?;
            thread::sleep(Duration::from_millis(pause_ms));
        }
    }
}

/// Gives each customer a thread in their namespace.
pub fn start(namespace: &File) -> Result<()> {
    for customer in &CUSTOMERS {
        let namespace = namespace.try_clone()?;
        super::keep_running(move || {
            setns(namespace, CloneFlags::CLONE_NEWNET)?;
            loop {
                customer.surf().ok();
                thread::sleep(Duration::from_secs(1));
            }
        });
    }
    Ok(())
}

pub fn listen() -> Result<TcpListener> {
    let listener = TcpListener::bind((SERVER, PORT))?;
    // The host's default may be BBR, which bad Wi-Fi hardly slows.
    setsockopt(&listener, sockopt::TcpCongestion, &"reno".into())?;
    Ok(listener)
}

pub fn serve(listener: &TcpListener) -> Result<()> {
    loop {
        let (stream, _) = listener.accept()?;
        thread::spawn(move || answer(stream));
    }
}

fn answer(mut stream: TcpStream) -> io::Result<()> {
    stream.set_write_timeout(Some(6 * PATIENCE))?;
    loop {
        let mut bytes = [0; 8];
        stream.read_exact(&mut bytes)?;
        io::copy(&mut io::repeat(0).take(u64::from_be_bytes(bytes)), &mut stream)?;
    }
}
