//! Delays what a device receives. A routing rule sends it out through a tun device, and a thread
//! writes it back there when its time has come.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    fs::File,
    io::{Read, Write},
    net::IpAddr,
    os::fd::AsRawFd,
    ptr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle, sleep},
    time::{Duration, Instant},
};

use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    libc,
    sys::time::TimeSpec,
};

use crate::{net::Namespace, raw::open_tun, traffic::pin_to_cpu};

const TUN: &str = "delay0";
/// A busy relay works in rounds this far apart, which costs less than waking for each packet.
const ROUND: Duration = Duration::from_micros(100);
/// The most that a round reads, so that a flood does not hold up what is due.
const BATCH: usize = 512;
/// How soon an idle relay sees that it should stop.
const IDLE: Duration = Duration::from_millis(20);

pub struct Relay {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    /// By a packet's source.
    delays: Mutex<HashMap<IpAddr, Duration>>,
    is_stopped: AtomicBool,
}

impl Relay {
    pub fn start(host: &Namespace, device: &str, delay: Duration, cpu: usize) -> Self {
        let tun = open_tun(host, TUN);
        fcntl(&tun, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
        host.ip(&format!("link set {TUN} txqueuelen 20000"));
        // The new rule comes even before the one for local addresses.
        let rules = format!(
            "route add default dev {TUN} table 1; rule add pref 2 lookup local;
             rule add pref 1 iif {device} lookup 1; rule delete pref 0"
        );
        for family in ["-4", "-6"] {
            host.batch(&["ip", family], &rules);
        }
        let shared = Arc::<Shared>::default();
        let for_thread = shared.clone();
        let thread = thread::spawn(move || {
            pin_to_cpu(cpu);
            run_before_other_threads();
            relay(&tun, delay, &for_thread);
        });
        Self { shared, thread: Some(thread) }
    }

    pub fn set_delay(&self, source: IpAddr, delay: Duration) {
        self.shared.delays.lock().unwrap().insert(source, delay);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, Ordering::Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}

fn relay(mut tun: &File, usual_delay: Duration, shared: &Shared) {
    let mut held = BinaryHeap::new();
    let mut buffer = [0; 1 << 16];
    // It keeps the packets of one round in order.
    let mut serial = 0u64;
    while !shared.is_stopped.load(Ordering::Relaxed) {
        let (now, first_serial) = (Instant::now(), serial);
        let delays = shared.delays.lock().unwrap();
        for _ in 0..BATCH {
            let Ok(len) = tun.read(&mut buffer) else { break };
            let delay = delays.get(&source(&buffer)).unwrap_or(&usual_delay);
            held.push(Reverse((now + *delay, serial, buffer[..len].to_vec())));
            serial += 1;
        }
        drop(delays);
        while let Some(Reverse((_, _, packet))) = held.peek().filter(|it| it.0.0 <= now) {
            tun.write_all(packet).unwrap();
            held.pop();
        }
        if serial == first_serial {
            let next = held.peek().map(|it| it.0.0.saturating_duration_since(Instant::now()));
            wait_for_packet(tun, next.unwrap_or(IDLE).min(IDLE));
        } else {
            sleep(ROUND.saturating_sub(now.elapsed()));
        }
    }
}

fn source(packet: &[u8]) -> IpAddr {
    const IPV4_SOURCE: usize = 12;
    const IPV6_SOURCE: usize = 8;
    match packet[0] >> 4 {
        4 => IpAddr::from(*packet[IPV4_SOURCE..].first_chunk::<4>().unwrap()),
        _ => IpAddr::from(*packet[IPV6_SOURCE..].first_chunk::<16>().unwrap()),
    }
}

/// Where that is refused, a busy machine adds milliseconds to the delay.
fn run_before_other_threads() {
    // SAFETY: it has only numbers. musl's has more of them than glibc's.
    let mut lowest: libc::sched_param = unsafe { std::mem::zeroed() };
    lowest.sched_priority = 1;
    // SAFETY: the pointer is to a whole `sched_param`.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &raw const lowest) };
}

fn wait_for_packet(tun: &File, limit: Duration) {
    let mut wanted = libc::pollfd { fd: tun.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointers are to one `pollfd` and one `timespec`.
    unsafe { libc::ppoll(&raw mut wanted, 1, TimeSpec::from(limit).as_ref(), ptr::null()) };
}
