//! The router's two links. The demo carries each packet, to give it a delay or to lose it.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{Read, Write},
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::customers::WITH_BAD_WIFI;

const TICK: Duration = Duration::from_millis(1);
/// These two are one way.
const TO_THE_INTERNET: Duration = Duration::from_millis(8);
const TO_A_HOME: Duration = Duration::from_millis(2);
const WIFI_DELAY_MS: Range<u64> = 35..70;
const WIFI_LOSS: f64 = 0.03;
/// Of an IPv4 header.
const ADDRESSES: Range<usize> = 12..20;

pub struct Link {
    ends: [File; 2],
    /// How long a packet takes, or `None` if it is lost.
    fate: fn(&[u8]) -> Option<Duration>,
}

impl Link {
    pub fn to_the_internet(ends: [File; 2]) -> Self {
        Self { ends, fate: |_| Some(TO_THE_INTERNET) }
    }

    pub fn to_the_customers(ends: [File; 2]) -> Self {
        let fate = |packet: &[u8]| {
            let mut addresses = packet.get(ADDRESSES)?.chunks(4);
            match addresses.any(|it| it == WITH_BAD_WIFI.address().octets()) {
                true if fastrand::f64() < WIFI_LOSS => None,
                true => Some(Duration::from_millis(fastrand::u64(WIFI_DELAY_MS))),
                false => Some(TO_A_HOME),
            }
        };
        Self { ends, fate }
    }
}

/// For as long as the process lives.
pub fn carry(links: [Link; 2]) -> Result<()> {
    // By when they are due, and then by the order in which they were sent.
    let mut under_way = BTreeMap::<(Instant, u64), (&File, Vec<u8>)>::new();
    let (mut sent, mut buffer) = (0, [0; 2048]);
    // Wi-Fi keeps packets in order, however long each takes.
    let mut last_slow = [Instant::now(); 2];
    loop {
        thread::sleep(TICK);
        let now = Instant::now();
        for (Link { ends, fate }, from) in links.iter().flat_map(|it| [(it, 0), (it, 1)]) {
            while let Ok(len) = (&ends[from]).read(&mut buffer) {
                let Some(delay) = fate(&buffer[..len]) else { continue };
                let mut due = now + delay;
                if delay > TO_THE_INTERNET {
                    due = due.max(last_slow[from]);
                    last_slow[from] = due;
                }
                sent += 1;
                under_way.insert((due, sent), (&ends[1 - from], buffer[..len].into()));
            }
        }
        while let Some(entry) = under_way.first_entry().filter(|it| it.key().0 <= now) {
            let (mut to, packet) = entry.remove();
            to.write_all(&packet)?;
        }
    }
}
