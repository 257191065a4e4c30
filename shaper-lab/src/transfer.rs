//! Random data over a real TCP connection, in the background of a test.

use std::{
    hash::{DefaultHasher, Hasher},
    io::{Read, Write},
    net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream},
    os::fd::{AsRawFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use nix::{
    libc,
    sys::socket::{
        AddressFamily, Backlog, SockFlag, SockType, SockaddrLike, SockaddrStorage, bind, connect,
        listen, setsockopt, socket, sockopt,
    },
};

use crate::{net::Namespace, wait_until};

const LONGEST: Duration = Duration::from_secs(120);
const CHUNK_BYTES: usize = 8192;
/// After each chunk, so that a transfer with no limit leaves the CPUs to other tests.
const PAUSE: Duration = Duration::from_micros(500);
const MOST_CHUNKS: u128 = LONGEST.as_micros() / PAUSE.as_micros();
/// So that little is left to send when a transfer is told to end.
const SEND_BUFFER_BYTES: usize = 64 << 10;
/// So that the receiver's own window stays open while its reader is held up.
const RECEIVE_BUFFER_BYTES: usize = 4 << 20;

/// One end of a connection: a host and one of its addresses.
pub type End<'a> = (&'a Namespace, IpAddr);

pub struct Connection {
    pub client: TcpStream,
    pub server: TcpStream,
}

impl Connection {
    pub fn open(client: End, server: End) -> Self {
        Self::prepared(client, server, |_, _| ())
    }

    /// With TCP-MD5.
    pub fn signed(client: End, server: End) -> Self {
        Self::prepared(client, server, sign)
    }

    /// `prepare` gets each socket before the handshake, with the address of its peer.
    fn prepared(client: End, server: End, prepare: fn(&OwnedFd, IpAddr)) -> Self {
        let [caller, listener] = [(client, server.1), (server, client.1)].map(|(end, peer)| {
            let socket = bound(end);
            prepare(&socket, peer);
            socket
        });
        listen(&listener, Backlog::MAXCONN).unwrap();
        let (client, listener) = (TcpStream::from(caller), TcpListener::from(listener));
        client.set_write_timeout(Some(LONGEST)).unwrap();
        connect(client.as_raw_fd(), &SockaddrStorage::from(listener.local_addr().unwrap()))
            .unwrap();
        Self { client, server: listener.accept().unwrap().0 }
    }

    pub fn download(self) -> Transfer {
        Transfer::start(self.server, self.client, PAUSE)
    }

    /// A download whose server has only about 3 Mbit/s to send.
    pub fn trickle(self) -> Transfer {
        Transfer::start(self.server, self.client, 40 * PAUSE)
    }

    pub fn upload(self) -> Transfer {
        Transfer::start(self.client, self.server, PAUSE)
    }
}

fn bound((host, address): End) -> OwnedFd {
    let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let socket =
        host.within(|| socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None).unwrap());
    setsockopt(&socket, sockopt::SndBufForce, &SEND_BUFFER_BYTES).unwrap();
    setsockopt(&socket, sockopt::RcvBufForce, &RECEIVE_BUFFER_BYTES).unwrap();
    let timeout = nix::sys::time::TimeVal::new(LONGEST.as_secs() as _, 0);
    setsockopt(&socket, sockopt::ReceiveTimeout, &timeout).unwrap();
    bind(socket.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(address, 0))).unwrap();
    socket
}

fn sign(socket: &OwnedFd, peer: IpAddr) {
    /// The kernel's `tcp_md5sig`.
    #[repr(C)]
    struct Key {
        peer: libc::sockaddr_storage,
        flags_and_prefix: u16,
        len: u16,
        device: u32,
        bytes: [u8; 80],
    }
    let peer = SockaddrStorage::from(SocketAddr::new(peer, 0));
    // SAFETY: a `SockaddrStorage` is as large as a `sockaddr_storage`, and is zeroed when it is made.
    let peer = unsafe { *peer.as_ptr().cast() };
    let key = Key { peer, flags_and_prefix: 0, len: 16, device: 0, bytes: [b'k'; 80] };
    let (from, len) = ((&raw const key).cast(), size_of::<Key>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes of the key.
    let result =
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_TCP, libc::TCP_MD5SIG, from, len) };
    assert_eq!(result, 0, "this kernel has no TCP-MD5");
}

/// The number of bytes and their hash.
type Digest = (u64, u64);

pub struct Transfer {
    sender: Arc<TcpStream>,
    receiver: Arc<TcpStream>,
    received: Arc<AtomicU64>,
    is_ending: Arc<AtomicBool>,
    /// The sender's and the receiver's.
    threads: Vec<JoinHandle<Digest>>,
}

impl Transfer {
    fn start(sender: TcpStream, receiver: TcpStream, pause: Duration) -> Self {
        let (sender, receiver) = (Arc::new(sender), Arc::new(receiver));
        let (received, is_ending) = (Arc::default(), Arc::default());
        let (from, flag) = (sender.clone(), Arc::clone(&is_ending));
        let (to, count) = (receiver.clone(), Arc::clone(&received));
        let threads = vec![
            thread::spawn(move || send(&from, pause, &flag)),
            thread::spawn(move || receive(&to, &count)),
        ];
        Self { sender, receiver, received, is_ending, threads }
    }

    /// In bytes.
    pub fn received(&self) -> u64 {
        self.received.load(Relaxed)
    }

    /// The receiver's window as it has reached the sender, in bytes.
    pub fn window(&self) -> u32 {
        self.info().tcpi_snd_wnd
    }

    /// Of its segments, as the sender counts them.
    pub fn share_resent(&self) -> f64 {
        let info = self.info();
        f64::from(info.tcpi_total_retrans) / f64::from(info.tcpi_data_segs_out)
    }

    fn info(&self) -> libc::tcp_info {
        let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: a `tcp_info` has only numbers, and the kernel writes at most `len` bytes of it.
        unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let (socket, to) = (self.sender.as_raw_fd(), (&raw mut info).cast());
            assert_eq!(libc::getsockopt(socket, libc::SOL_TCP, libc::TCP_INFO, to, &mut len), 0);
            info
        }
    }

    /// Ends it, and asserts that just what was sent has arrived.
    #[track_caller]
    pub fn assert_intact(mut self) {
        self.is_ending.store(true, Relaxed);
        wait_until("all has arrived", || self.threads.iter().all(JoinHandle::is_finished));
        let digests = Vec::from_iter(self.threads.drain(..).map(|it| it.join().unwrap()));
        assert_eq!(digests[0], digests[1], "the bytes and their hash, as sent and as received");
        let errors = [&self.sender, &self.receiver].map(|it| it.take_error().unwrap());
        assert!(errors.iter().all(Option::is_none), "{errors:?}");
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.is_ending.store(true, Relaxed);
        for socket in [&self.sender, &self.receiver] {
            socket.shutdown(Shutdown::Both).ok();
        }
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// A chunk that fails counts as sent, so that the digests differ.
fn send(mut socket: &TcpStream, pause: Duration, is_ending: &AtomicBool) -> Digest {
    let (mut random, start) = (fastrand::Rng::new(), Instant::now());
    let (mut bytes, mut hasher, mut chunk) = (0, DefaultHasher::new(), [0; CHUNK_BYTES]);
    for _ in 0..MOST_CHUNKS {
        random.fill(&mut chunk);
        hasher.write(&chunk);
        bytes += CHUNK_BYTES as u64;
        if socket.write_all(&chunk).is_err() || is_ending.load(Relaxed) || start.elapsed() > LONGEST
        {
            break;
        }
        thread::sleep(pause);
    }
    socket.shutdown(Shutdown::Write).ok();
    (bytes, hasher.finish())
}

fn receive(mut socket: &TcpStream, received: &AtomicU64) -> Digest {
    let (mut hasher, mut chunk) = (DefaultHasher::new(), [0; CHUNK_BYTES]);
    while let Ok(len @ 1..) = socket.read(&mut chunk) {
        hasher.write(&chunk[..len]);
        received.fetch_add(len as u64, Relaxed);
    }
    (received.load(Relaxed), hasher.finish())
}
