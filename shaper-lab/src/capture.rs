//! Writes captures. Packets are given as nanoseconds and bytes.

use std::net::IpAddr;

use crate::frame::{Frame, TCP};

pub const ETHERNET: u32 = 1;

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// Keeps the first `snap` bytes of each packet.
pub fn pcap(link: u32, snap: usize, packets: impl IntoIterator<Item = (u64, Vec<u8>)>) -> Vec<u8> {
    let mut file = words(&[0xa1b2_3c4d, 4 << 16 | 2, 0, 0, snap as u32, link]);
    for (ns, bytes) in packets {
        let kept = &bytes[..bytes.len().min(snap)];
        file.extend(words(&[
            (ns / 1_000_000_000) as u32,
            (ns % 1_000_000_000) as u32,
            kept.len() as u32,
            bytes.len() as u32,
        ]));
        file.extend(kept);
    }
    file
}

/// With one interface, and the usual kind of block.
pub fn pcapng(
    link: u32,
    outbound: bool,
    packets: impl IntoIterator<Item = (u64, Vec<u8>)>,
) -> Vec<u8> {
    Pcapng { link, outbound, ..Pcapng::default() }.section(packets)
}

#[derive(Clone, Copy, Default)]
pub enum PacketBlock {
    Obsolete = 2,
    Simple = 3,
    #[default]
    Enhanced = 6,
}

/// How to write a section of a pcapng file.
#[derive(Clone, Copy, Default)]
pub struct Pcapng {
    pub link: u32,
    pub outbound: bool,
    pub big_endian: bool,
    pub block: PacketBlock,
    /// Added to the time of each packet.
    pub offset_seconds: u64,
}

impl Pcapng {
    pub fn section(self, packets: impl IntoIterator<Item = (u64, Vec<u8>)>) -> Vec<u8> {
        let start = self.numbers(&[(4, 0x1a2b_3c4d), (2, 1), (2, 0), (8, u64::MAX)]);
        let interface = [
            self.numbers(&[(2, self.link.into()), (2, 0), (4, 0)]),
            self.option(9, (1, 9)), // Times are in nanoseconds.
            self.option(14, (8, self.offset_seconds)),
            vec![0; 4],
        ];
        let mut file = [self.framed(0x0a0d_0d0a, &[start]), self.framed(1, &interface)].concat();
        for (ns, bytes) in packets {
            let len = (4, bytes.len() as u64);
            let body = match self.block {
                PacketBlock::Simple => vec![self.numbers(&[len]), bytes],
                PacketBlock::Obsolete | PacketBlock::Enhanced => vec![
                    self.numbers(&[(4, 0), (4, ns >> 32), (4, ns), len, len]),
                    bytes,
                    self.option(2, (4, 1 + u64::from(self.outbound))),
                    vec![0; 4],
                ],
            };
            file.extend(self.framed(self.block as u64, &body));
        }
        file
    }

    /// Each is a width in bytes, and a value.
    fn numbers(self, numbers: &[(usize, u64)]) -> Vec<u8> {
        let bytes = |&(width, value): &(usize, u64)| match self.big_endian {
            true => value.to_be_bytes()[8 - width..].to_vec(),
            false => value.to_le_bytes()[..width].to_vec(),
        };
        numbers.iter().flat_map(bytes).collect()
    }

    fn option(self, code: u64, value: (usize, u64)) -> Vec<u8> {
        self.numbers(&[(2, code), (2, value.0 as u64), value])
    }

    fn framed(self, kind: u64, parts: &[Vec<u8>]) -> Vec<u8> {
        let mut body = Vec::new();
        for part in parts {
            body.extend(part);
            body.resize(body.len().next_multiple_of(4), 0);
        }
        let len = (4, body.len() as u64 + 12);
        [self.numbers(&[(4, kind), len]), body, self.numbers(&[len])].concat()
    }
}

/// Two seconds at a DNS server: a few clients, a busy resolver, a flood and an SSH session.
pub fn sample() -> Vec<u8> {
    const START: u64 = 1_767_225_600_000_000_000;
    let mut random = fastrand::Rng::with_seed(1);
    let query = |src: &str| {
        let dst =
            if src.parse::<IpAddr>().unwrap().is_ipv4() { "192.0.2.53" } else { "2001:db8::53" };
        Frame::between(src, dst).to_port(53).sized(90)
    };
    let ssh = Frame { proto: TCP, ..query("198.51.100.7").to_port(22).sized(130) };
    let senders = [
        (query("198.51.100.20"), 10),
        (query("2001:db8:1::9"), 30),
        (query("2001:db8:2::1"), 300),
        (query("203.0.113.66"), 2000),
        (ssh, 20),
    ];
    let mut packets = Vec::new();
    for (frame, count) in senders {
        packets.extend((0..count).map(|_| (START + random.u64(..2_000_000_000), frame.bytes())));
    }
    packets.sort();
    pcap(ETHERNET, 64, packets)
}
