//! Fetches over TCP. The client connects, and a request is the number of bytes that it wants.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{SocketAddrV4, TcpListener, TcpStream},
    os::fd::AsRawFd,
    thread,
    time::Duration,
};

use nix::{
    libc,
    sys::{
        socket::{
            self, AddressFamily, MsgFlags, SockFlag, SockType, SockaddrIn, setsockopt, sockopt,
        },
        time::TimeVal,
    },
};
use shaper_lab::{
    path::{Path, SERVER, client_address},
    traffic::pin_to_cpu,
};

use super::{Clock, DRAINING, Effort, Fetches, Flow, Record, TICK, Transport};

/// A full frame over its payload, with timestamps.
const OVERHEAD: f64 = 1514.0 / 1448.0;
const BLOCK: usize = 1 << 16;

/// The server sends from `cpu`.
pub fn run(path: &Path, flow: &Flow, fetches: Fetches, cpu: usize, clock: Clock) -> Record {
    let listener = path.server.within(|| TcpListener::bind((SERVER, 0)).unwrap());
    // Before it connects: a socket that has started under BBR goes on pacing under any other.
    setsockopt(&listener, sockopt::TcpCongestion, &fetches.congestion.into()).unwrap();
    // Closing a connection discards what it has not sent.
    setsockopt(&listener, sockopt::Linger, &libc::linger { l_onoff: 1, l_linger: 0 }).unwrap();
    setsockopt(&listener, sockopt::ReceiveTimeout, &time_value(TICK)).unwrap();
    let port = listener.local_addr().unwrap().port();
    let end = Deadline { clock, time: flow.during.end };
    thread::scope(|scope| {
        let server = scope.spawn(move || {
            pin_to_cpu(cpu);
            let mut efforts = Vec::new();
            while let Some((stream, _)) = end.retry(|| listener.accept()) {
                serve(stream, end, &mut efforts);
            }
            efforts
        });
        let mut record = Record::default();
        // A little longer, so that the server closes first.
        let end = Deadline { time: end.time + DRAINING, ..end };
        path.clients.within(|| fetch_all(flow, fetches, port, end, &mut record));
        Record { efforts: server.join().unwrap(), ..record }
    })
}

#[derive(Clone, Copy)]
struct Deadline {
    clock: Clock,
    time: f64,
}

impl Deadline {
    /// Repeats a call that times out. Gives nothing if the time is up, or the peer has gone.
    fn retry<T>(self, mut call: impl FnMut() -> io::Result<T>) -> Option<T> {
        while self.clock.now() < self.time {
            match call().map_err(|error| error.kind()) {
                Ok(result) => return Some(result),
                Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Err(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => break,
                Err(error) => panic!("{error}"),
            }
        }
        None
    }
}

fn time_value(time: Duration) -> TimeVal {
    TimeVal::new(time.as_secs() as _, time.subsec_micros().into())
}

fn serve(mut stream: TcpStream, end: Deadline, efforts: &mut Vec<Effort>) {
    stream.set_nodelay(true).unwrap();
    stream.set_write_timeout(Some(TICK)).unwrap();
    let (counted, mut before, mut next) = (stream.try_clone().unwrap(), [0; 2], 0.0);
    let mut note_effort = |is_last: bool| {
        let time = end.clock.now();
        if is_last || time >= next {
            let now = bytes_sent_and_resent(&counted);
            let [bytes, resent_bytes] = [0, 1].map(|index| now[index] - before[index]);
            efforts.push(Effort { time, bytes, resent_bytes });
            (before, next) = (now, time + TICK.as_secs_f64());
        }
    };
    let mut owed = 0;
    let mut step = || {
        note_effort(false);
        if owed > 0 {
            owed -= stream.write(&[0; BLOCK][..owed.min(BLOCK as u64) as usize])? as u64;
        } else {
            let mut request = [0; 8];
            if stream.read(&mut request)? == 0 {
                return Err(ErrorKind::ConnectionReset.into());
            }
            owed = u64::from_be_bytes(request);
        }
        Ok(())
    };
    while end.retry(&mut step).is_some() {}
    note_effort(true);
}

fn bytes_sent_and_resent(stream: &TcpStream) -> [u64; 2] {
    // The places of `tcpi_bytes_sent` and `tcpi_bytes_retrans`, which libc's `tcp_info` lacks.
    const SENT: usize = 25;
    const RESENT: usize = 26;
    let mut info = [0u64; RESENT + 1];
    let (fd, mut len) = (stream.as_raw_fd(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: `len` is the size of the buffer.
    let result = unsafe {
        libc::getsockopt(fd, libc::SOL_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &raw mut len)
    };
    assert_eq!(result, 0);
    [info[SENT], info[RESENT]]
}

/// Stops where the time is up.
fn fetch_all(
    flow: &Flow,
    fetches: Fetches,
    port: u16,
    end: Deadline,
    record: &mut Record,
) -> Option<()> {
    let (clock, mut buffer) = (end.clock, vec![0; 16 * BLOCK]);
    let lasting = match fetches.over {
        Transport::FreshTcp => None,
        _ => Some(connect(flow, port, end)?),
    };
    for time in fetches.times(&flow.during) {
        clock.sleep_until(time);
        let (begun, mut missing) = (clock.now(), fetches.bytes);
        let mut stream = match &lasting {
            Some(stream) => stream.try_clone().unwrap(),
            None => connect(flow, port, end)?,
        };
        end.retry(|| stream.write_all(&missing.to_be_bytes()))?;
        while missing > 0 {
            // The flag discards the bytes with no copy.
            let discard =
                || Ok(socket::recv(stream.as_raw_fd(), &mut buffer, MsgFlags::MSG_TRUNC)?);
            let len = end.retry(discard).filter(|len| *len > 0)?;
            record.arrivals.push((clock.now(), len as f64 * OVERHEAD));
            missing -= len as u64;
        }
        record.trips.push((begun, clock.now() - begun));
    }
    Some(())
}

fn connect(flow: &Flow, port: u16, end: Deadline) -> Option<TcpStream> {
    let socket =
        socket::socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None);
    let stream = TcpStream::from(socket.unwrap());
    let [own, server] = [(client_address(flow.subscriber), 0), (SERVER, port)]
        .map(|(address, port)| SockaddrIn::from(SocketAddrV4::new(address, port)));
    socket::bind(stream.as_raw_fd(), &own).unwrap();
    stream.set_read_timeout(Some(TICK)).unwrap();
    // This bounds `connect` too.
    let left = Duration::try_from_secs_f64(end.time - end.clock.now()).ok()?;
    stream.set_write_timeout(Some(left + TICK)).unwrap();
    socket::connect(stream.as_raw_fd(), &server).ok().map(|()| stream)
}
