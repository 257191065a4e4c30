//! A capture of a server's ordinary day, with both directions and no attack.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::{
    capture,
    frame::{Frame, Segment},
    site::{DNS, GAME, WEB},
};

/// The server's addresses.
pub const LOCAL: [&str; 2] = ["192.0.2.2", "2001:db8::2"];
const MS: u64 = 1_000_000;

/// Every minute has ten players, five of them behind one NAT, with visitors, resolvers, scanners and the
/// server's own lookups. Every fifth also has a crowd of 300 visitors a second, a rush of queries, and a
/// download and an upload of 100 Mbit/s.
pub fn capture(minutes: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    let seconds = (0..60 * minutes).flat_map(|number| {
        let mut second = Second { number, random: &mut random, packets: Vec::new() };
        second.fill();
        second.packets.sort_by_key(|it| it.0);
        second.packets
    });
    capture::pcap(capture::ETHERNET, 96, seconds)
}

/// Even hosts use IPv4. Each has a network of its own.
fn from(host: u32, sport: u16, dport: u16) -> Frame {
    let (src, frame): (IpAddr, _) = match host % 2 {
        0 => (Ipv4Addr::from_bits((11 << 24) + (host << 8) + 1).into(), Frame::default()),
        _ => (Ipv6Addr::from_bits(0x2a00 << 112 | u128::from(host) << 80 | 1).into(), Frame::v6()),
    };
    Frame { src, sport, dport, ..frame }
}

struct Second<'a> {
    number: u64,
    random: &'a mut fastrand::Rng,
    packets: Vec<(u64, Vec<u8>)>,
}

impl Second<'_> {
    fn fill(&mut self) {
        let at = self.number % 300;
        for player in 0..10 {
            let frame = from(player.max(4), 40_000 + player as u16, GAME);
            (0..20).for_each(|tick| self.exchange(&frame, tick * 50 * MS));
        }
        for _ in 0..if (100..110).contains(&at) { 300 } else { 5 } {
            let port = if self.random.u8(..20) == 0 { 22 } else { WEB };
            let (visitor, start) =
                (from(self.random.u32(1000..1 << 20), self.port(), port), self.start());
            self.connection(&visitor, start, 1);
        }
        for _ in 0..if (150..155).contains(&at) { 1500 } else { 30 } {
            let (query, start) = (from(self.random.u32(100..400), self.port(), DNS), self.start());
            self.exchange(&query, start);
        }
        for _ in 0..10 {
            let (scan, start) =
                (from(self.random.u32(1 << 20..2 << 20), self.port(), self.port()), self.start());
            self.add(start, scan.carrying(&Segment { flags: Segment::SYN, ..Segment::default() }));
        }
        let (lookup, start) = (from(50, DNS, self.port()).reversed(), self.start());
        self.exchange(&lookup, start);
        match at {
            200 => self.connection(&from(60, 50_000, WEB), 0, 8000),
            250 => self.download(&from(61, 443, 50_000), 8000),
            _ => {}
        }
    }

    fn port(&mut self) -> u16 {
        self.random.u16(32_768..)
    }

    fn start(&mut self) -> u64 {
        self.random.u64(..900 * MS)
    }

    fn add(&mut self, ns: u64, bytes: Vec<u8>) {
        self.packets.push((self.number * 1000 * MS + ns, bytes));
    }

    fn exchange(&mut self, frame: &Frame, start: u64) {
        self.add(start, frame.bytes());
        self.add(start + MS, frame.reversed().sized(200).bytes());
    }

    fn handshake(&mut self, client: &Frame, start: u64) {
        let segment = |flags, sequence, acknowledged| Segment {
            flags,
            sequence,
            acknowledged,
            window: 60_000,
            ..Segment::default()
        };
        self.add(start, client.carrying(&segment(Segment::SYN, 0, 0)));
        self.add(
            start + MS,
            client.reversed().carrying(&segment(Segment::SYN | Segment::ACK, 0, 1)),
        );
        self.add(start + 20 * MS, client.carrying(&segment(Segment::ACK, 1, 1)));
    }

    fn data(&mut self, sender: &Frame, start: u64, segments: u32) {
        for number in 0..segments {
            let (sequence, flags) = (1 + 1400 * number, Segment::ACK);
            let data =
                Segment { flags, sequence, acknowledged: 1, payload: 1400, ..Segment::default() };
            self.add(start + 21 * MS + u64::from(number) * 115_000, sender.carrying(&data));
        }
    }

    fn connection(&mut self, client: &Frame, start: u64, segments: u32) {
        self.handshake(client, start);
        self.data(client, start, segments);
    }

    fn download(&mut self, mirror: &Frame, segments: u32) {
        self.handshake(&mirror.reversed(), 0);
        self.data(mirror, 0, segments);
    }
}
