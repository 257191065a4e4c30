//! Honest clients. Each opens its sockets in the namespace of the thread that calls it.

use std::{
    io::{Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    ops::Range,
    os::fd::AsRawFd,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use nix::sys::{
    socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, setsockopt, sockopt},
    time::TimeVal,
};

use super::DNS;

/// For the address of `example`.
pub const QUERY: &[u8] = b"\0\x01\0\0\0\x01\0\0\0\0\0\0\x07example\0\0\x01\0\x01";
const PATIENCE: Duration = Duration::from_secs(3);
/// For the last answers.
const GRACE: Duration = Duration::from_millis(300);
/// The first byte of a player's packet, which says whether that is counted. A flood has zeros.
const EARLY: u8 = 1;
const COUNTED: u8 = 2;

/// The times of so many events a second. Each comes when it is due.
pub fn ticks(per_second: u32, during: Range<Instant>) -> impl Iterator<Item = Instant> {
    let all = (0..).map(move |number| during.start + Duration::from_secs(number) / per_second);
    let due = all.take_while(move |it| *it < during.end);
    due.inspect(|it| sleep(it.saturating_duration_since(Instant::now())))
}

pub fn resolves_locally() -> bool {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(GRACE)).unwrap();
    socket.send_to(QUERY, ("127.0.0.1", DNS)).is_ok() && socket.recv(&mut [0; 512]).is_ok()
}

/// Takes the players' packets until `end`, and gives how many of the counted ones have come.
pub fn host_game(address: SocketAddr, answers: bool, end: Instant) -> u32 {
    let (socket, mut packet, mut counted) = (UdpSocket::bind(address).unwrap(), [0; 64], 0);
    socket.set_read_timeout(Some(GRACE / 10)).unwrap();
    setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20)).unwrap();
    while Instant::now() < end + GRACE {
        let Ok((len, player)) = socket.recv_from(&mut packet) else { continue };
        counted += u32::from(packet[0] == COUNTED);
        if answers && [EARLY, COUNTED].contains(&packet[0]) {
            socket.send_to(&packet[..len], player).ok();
        }
    }
    counted
}

/// Each sends 50 frames of 100 bytes a second. Gives how many they have sent from `counted_from` on.
pub fn play(
    players: &[IpAddr],
    game: SocketAddr,
    during: Range<Instant>,
    counted_from: Instant,
) -> u32 {
    let sockets = Vec::from_iter(players.iter().map(|it| UdpSocket::bind((*it, 0)).unwrap()));
    let (mut packet, mut counted) = (vec![0; if game.is_ipv6() { 38 } else { 58 }], 0);
    for (due, socket) in ticks(50 * players.len() as u32, during).zip(sockets.iter().cycle()) {
        packet[0] = if due < counted_from { EARLY } else { COUNTED };
        counted += u32::from(packet[0] == COUNTED);
        socket.send_to(&packet, game).ok();
    }
    counted
}

/// Asks once from each new port. Gives the share that is answered, from `counted_from` on.
pub fn query(
    sources: &[IpAddr],
    server: SocketAddr,
    times: impl Iterator<Item = Instant>,
    counted_from: Instant,
) -> f64 {
    let mut sockets = Vec::from_iter(times.zip(sources.iter().cycle()).map(|(due, source)| {
        let socket = UdpSocket::bind((*source, 0)).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket.send_to(QUERY, server).ok();
        (due, socket)
    }));
    sockets.retain(|it| it.0 >= counted_from);
    sleep(GRACE);
    sockets.iter().filter(|it| it.1.recv(&mut [0; 512]).is_ok()).count() as f64
        / sockets.len() as f64
}

/// Each fetches a page. Gives how long that took, for those who got it.
pub fn visit(
    visitors: impl Iterator<Item = IpAddr>,
    server: SocketAddr,
    times: impl Iterator<Item = Instant>,
) -> Vec<Option<Duration>> {
    let fetch = move |visitor| {
        let (start, mut page) = (Instant::now(), String::new());
        let mut stream = connect(visitor, server)?;
        stream
            .write_all(b"GET / HTTP/1.0\r\n\r\n")
            .and_then(|()| stream.read_to_string(&mut page))
            .ok()?;
        Some(start.elapsed()).filter(|it| page.ends_with("hello") && *it < PATIENCE)
    };
    let all = Vec::from_iter(
        times.zip(visitors).map(|(_, visitor)| thread::spawn(move || fetch(visitor))),
    );
    all.into_iter().map(|it| it.join().unwrap()).collect()
}

/// Takes one upload, and gives its bytes.
pub fn take_upload(listener: &TcpListener) -> u64 {
    setsockopt(listener, sockopt::ReceiveTimeout, &TimeVal::new(PATIENCE.as_secs() as _, 0))
        .unwrap();
    let Ok((mut stream, _)) = listener.accept() else { return 0 };
    let mut block = vec![0; 1 << 16];
    std::iter::from_fn(|| stream.read(&mut block).ok().filter(|len| *len > 0)).sum::<usize>() as u64
}

/// Sends 200 Mbit/s, if it can. A veth is no limit, and an upload at its speed would take both CPUs.
pub fn upload(client: IpAddr, server: SocketAddr, during: Range<Instant>) -> Option<()> {
    let (mut stream, end, block) = (connect(client, server)?, during.end, vec![0; 25_000]);
    setsockopt(&stream, sockopt::SndBuf, &(128 << 10)).unwrap();
    ticks(1000, during)
        .take_while(|_| Instant::now() < end)
        .try_for_each(|_| stream.write_all(&block).ok())
}

fn connect(from: IpAddr, to: SocketAddr) -> Option<TcpStream> {
    let family = if from.is_ipv6() { AddressFamily::Inet6 } else { AddressFamily::Inet };
    let stream = socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None).unwrap();
    socket::bind(stream.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(from, 0))).unwrap();
    let patience = TimeVal::new(PATIENCE.as_secs() as _, 0);
    setsockopt(&stream, sockopt::SendTimeout, &patience).unwrap();
    setsockopt(&stream, sockopt::ReceiveTimeout, &patience).unwrap();
    socket::connect(stream.as_raw_fd(), &SockaddrStorage::from(to)).ok()?;
    Some(stream.into())
}
