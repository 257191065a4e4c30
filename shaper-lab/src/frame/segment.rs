//! Transport headers with their checksums, for tests that follow a connection or reach a socket.

use std::net::IpAddr;

use super::{Frame, TCP, UDP, checksum};

#[derive(Clone, Debug, Default)]
pub struct Segment {
    pub sequence: u32,
    pub acknowledged: u32,
    pub flags: u8,
    pub window: u16,
    /// They are padded to whole words.
    pub options: Vec<u8>,
    pub payload: usize,
}

impl Segment {
    pub const FIN: u8 = 1;
    pub const SYN: u8 = 1 << 1;
    pub const RST: u8 = 1 << 2;
    pub const PSH: u8 = 1 << 3;
    pub const ACK: u8 = 1 << 4;

    pub const TIMESTAMPS: [u8; 12] = [1, 1, 8, 10, 0, 0, 0, 0, 0, 0, 0, 0];

    pub fn timestamps(own: u32, echoed: u32) -> Vec<u8> {
        [&Self::TIMESTAMPS[..4], &own.to_be_bytes(), &echoed.to_be_bytes()].concat()
    }

    /// The option with one block.
    pub fn sack([from, to]: [u32; 2]) -> Vec<u8> {
        [[1, 1, 5, 10], from.to_be_bytes(), to.to_be_bytes()].concat()
    }

    /// The options of Linux's SYN or SYN-ACK, with an MSS of 1460.
    pub fn offer(scale: u8) -> Vec<u8> {
        [&[2, 4, 5, 180, 4, 2], &Self::TIMESTAMPS[2..], &[1, 3, 3, scale]].concat()
    }
}

impl Frame {
    /// The same flow, the other way.
    pub fn reversed(&self) -> Self {
        Self { src: self.dst, dst: self.src, sport: self.dport, dport: self.sport, ..self.clone() }
    }

    /// The frame with this TCP header, and a payload of zeros.
    pub fn carrying(&self, segment: &Segment) -> Vec<u8> {
        let (start, words) = (self.transport_offset(), 5 + segment.options.len().div_ceil(4));
        let len = 4 * words + segment.payload;
        let mut bytes = Self { proto: TCP, len: start + len, ..self.clone() }.bytes();
        let header = [
            &segment.sequence.to_be_bytes()[..],
            &segment.acknowledged.to_be_bytes(),
            &[(words as u8) << 4, segment.flags],
            &segment.window.to_be_bytes(),
            &[0; 4],
            &segment.options,
        ]
        .concat();
        bytes[start + 4..][..header.len()].copy_from_slice(&header);
        let sum = checksum(&[&self.pseudo_header(len), &bytes[start..][..4 * words]].concat());
        bytes[start + 16..][..2].copy_from_slice(&sum.to_be_bytes());
        bytes
    }

    /// For a TCP segment of `len` bytes.
    pub fn pseudo_header(&self, len: usize) -> Vec<u8> {
        self.pseudo_header_of(TCP, len)
    }

    /// A UDP frame that a host accepts. Its payload is padded to the frame's length.
    pub fn datagram(&self, payload: &[u8]) -> Vec<u8> {
        let (mut bytes, start) = (self.bytes(), self.transport_offset());
        bytes[start + 8..][..payload.len()].copy_from_slice(payload);
        let sum =
            checksum(&[&self.pseudo_header_of(UDP, bytes.len() - start), &bytes[start..]].concat());
        bytes[start + 6..][..2].copy_from_slice(&sum.to_be_bytes());
        bytes
    }

    pub fn pseudo_header_of(&self, proto: u8, len: usize) -> Vec<u8> {
        let octets = |address| match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        [octets(self.src), octets(self.dst), vec![0, proto], (len as u16).to_be_bytes().into()]
            .concat()
    }

    /// The window field in the bytes of a frame like this one.
    pub fn window_in(&self, bytes: &[u8]) -> u16 {
        u16::from_be_bytes(*bytes[self.transport_offset() + 14..].first_chunk().unwrap())
    }
}
