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

pub fn pcapng(
    link: u32,
    outbound: bool,
    packets: impl IntoIterator<Item = (u64, Vec<u8>)>,
) -> Vec<u8> {
    let block = |kind: u32, body: Vec<u8>| {
        let len = body.len() as u32 + 12;
        [words(&[kind, len]), body, words(&[len])].concat()
    };
    let mut file = block(0x0a0d_0d0a, words(&[0x1a2b_3c4d, 1, u32::MAX, u32::MAX]));
    let in_nanoseconds = [1 << 16 | 9, 9];
    file.extend(block(1, words(&[link, 0, in_nanoseconds[0], in_nanoseconds[1], 0])));
    for (ns, mut bytes) in packets {
        let len = bytes.len() as u32;
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        let flags = words(&[4 << 16 | 2, 1 + u32::from(outbound), 0]);
        file.extend(block(
            6,
            [words(&[0, (ns >> 32) as u32, ns as u32, len, len]), bytes, flags].concat(),
        ));
    }
    file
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
