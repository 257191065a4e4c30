//! Builds frames from descriptions.

mod fragments;
mod segment;
mod tunnel;

use std::net::IpAddr;

pub use self::{fragments::fragments, segment::Segment, tunnel::Tunnel};

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const SENDER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const RECEIVER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];

#[derive(Clone, Debug)]
pub struct Frame {
    /// The control fields of the VLAN tags, the outer one first.
    pub tags: Vec<u16>,
    pub pppoe: bool,
    pub src: IpAddr,
    pub dst: IpAddr,
    pub dscp: u8,
    pub ecn: u8,
    /// Words of IPv4 options, or IPv6 extension headers.
    pub options: u8,
    pub later_fragment: bool,
    pub proto: u8,
    pub sport: u16,
    pub dport: u16,
    pub syn: bool,
    /// It is made longer if its headers need that.
    pub len: usize,
    /// A frame inside a tunnel, which then decides the protocol, the ports and the length.
    pub inner: Option<(Tunnel, Box<Frame>)>,
}

impl Default for Frame {
    fn default() -> Self {
        Self::between("192.0.2.1", "192.0.2.2")
    }
}

impl Frame {
    /// 100 bytes of UDP.
    pub fn between(src: &str, dst: &str) -> Self {
        Self {
            tags: Vec::new(),
            pppoe: false,
            src: src.parse().unwrap(),
            dst: dst.parse().unwrap(),
            dscp: 0,
            ecn: 0,
            options: 0,
            later_fragment: false,
            proto: UDP,
            sport: 4000,
            dport: 5000,
            syn: false,
            len: 100,
            inner: None,
        }
    }

    pub fn v6() -> Self {
        Self::between("2001:db8::1", "2001:db8::2")
    }

    /// From the `number`th address of 10.0.0.0/8.
    pub fn from_source(number: u32) -> Self {
        Self { src: IpAddr::V4((0x0a00_0000 + number).into()), ..Self::default() }
    }

    pub fn sized(self, len: usize) -> Self {
        Self { len, ..self }
    }

    pub fn to_port(self, dport: u16) -> Self {
        Self { dport, ..self }
    }

    pub fn ip_offset(&self) -> usize {
        14 + 4 * self.tags.len() + if self.pppoe { 8 } else { 0 }
    }

    pub fn transport_offset(&self) -> usize {
        let options = usize::from(self.options);
        self.ip_offset()
            + if self.src.is_ipv4() {
                20 + 4 * options
            } else {
                40 + 8 * (options + usize::from(self.later_fragment))
            }
    }

    pub fn bytes(&self) -> Vec<u8> {
        if let Some((tunnel, inner)) = &self.inner {
            return tunnel.wrap(1, self, inner);
        }
        let len = self.len.max(self.transport_offset() + if self.proto == TCP { 20 } else { 8 });
        let mut bytes = [RECEIVER_MAC, SENDER_MAC].concat();
        let ip_len = (len - self.ip_offset()) as u16;
        for (depth, control) in self.tags.iter().enumerate() {
            put(&mut bytes, &[if depth + 1 < self.tags.len() { 0x88a8 } else { 0x8100 }, *control]);
        }
        match (self.pppoe, self.src.is_ipv4()) {
            (true, v4) => {
                put(&mut bytes, &[0x8864, 0x1100, 1, ip_len + 2, if v4 { 0x21 } else { 0x57 }])
            }
            (false, v4) => put(&mut bytes, &[if v4 { 0x0800 } else { 0x86dd }]),
        }
        let class = u16::from(self.dscp << 2 | self.ecn);
        match (self.src, self.dst) {
            (IpAddr::V4(src), IpAddr::V4(dst)) => {
                self.ipv4(&mut bytes, class, ip_len, [src.octets(), dst.octets()])
            }
            (IpAddr::V6(src), IpAddr::V6(dst)) => {
                self.ipv6(&mut bytes, class, ip_len, [src.octets(), dst.octets()])
            }
            _ => panic!("the addresses are of two families"),
        }
        // Whatever the protocol, and in later fragments too, bytes that look like ports follow.
        put(&mut bytes, &[self.sport, self.dport]);
        match self.proto {
            TCP => put(&mut bytes, &[0, 0, 0, 0, 0x5000 | if self.syn { 0x02 } else { 0x12 }]),
            _ => put(&mut bytes, &[(len - self.transport_offset()) as u16]),
        }
        bytes.resize(len, 0);
        bytes
    }

    fn ipv4(&self, bytes: &mut Vec<u8>, class: u16, len: u16, addresses: [[u8; 4]; 2]) {
        const NO_OPERATION: u8 = 1;
        let (start, words) = (bytes.len(), 5 + u16::from(self.options));
        let fragment = if self.later_fragment { 185 } else { 0 };
        put(
            bytes,
            &[0x4000 | words << 8 | class, len, 0, fragment, 64 << 8 | u16::from(self.proto), 0],
        );
        bytes.extend(addresses.as_flattened());
        bytes.resize(self.transport_offset(), NO_OPERATION);
        let sum = checksum(&bytes[start..]);
        bytes[start + 10..start + 12].copy_from_slice(&sum.to_be_bytes());
    }

    fn ipv6(&self, bytes: &mut Vec<u8>, class: u16, len: u16, addresses: [[u8; 16]; 2]) {
        const FRAGMENT: u8 = 44;
        const DESTINATION_OPTIONS: u8 = 60;
        let mut chain = vec![DESTINATION_OPTIONS; self.options.into()];
        chain.extend(self.later_fragment.then_some(FRAGMENT));
        chain.push(self.proto);
        put(bytes, &[0x6000 | class << 4, 0, len - 40, u16::from(chain[0]) << 8 | 64]);
        bytes.extend(addresses.as_flattened());
        for pair in chain.windows(2) {
            put(
                bytes,
                &[
                    u16::from(pair[1]) << 8,
                    if pair[0] == FRAGMENT { 185 << 3 } else { 0x0104 },
                    0,
                    0,
                ],
            );
        }
    }
}

fn put(bytes: &mut Vec<u8>, words: &[u16]) {
    bytes.extend(words.iter().flat_map(|word| word.to_be_bytes()));
}

/// Zero over a header whose own checksum is right.
pub fn checksum(header: &[u8]) -> u16 {
    let sum: u32 = header
        .chunks(2)
        .map(|pair| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0)))
        .sum();
    let folded = (sum >> 16) + (sum & 0xffff);
    !((folded >> 16) + folded) as u16
}
