//! The rest of a TCP header, which is read only for the table of connections.

use bytemuck::Zeroable;

use super::{cursor::Bytes, packet::Packet};
use crate::abi::connection::option;

const HEADER_LEN: u32 = 20;
/// With timestamps.
const USUAL_LEN: u32 = 32;
/// Two options that do nothing, and then the kind and the length of timestamps. All common systems
/// put them first.
const TIMESTAMPS: u32 = 0x0101_080a;
const DEFAULT_MSS: u16 = 536;
const HIGHEST_SCALE: u8 = 14;

headers! {
    struct Numbers { ports: u32, sequence: u32, acknowledged: u32, words: u8, flags: u8, window: u16 }
    struct Timestamps { start: u32, own: u32, echoed: u32 }
    struct Lengths { version: u16, of_ipv4: u16, of_ipv6_payload: u16 }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Zeroable)]
pub struct Segment {
    pub sequence: u32,
    pub acknowledged: u32,
    /// The end of what its sender has received last, which may lie beyond a hole.
    pub received: u32,
    /// Its own and the one that it echoes. Zero for none.
    pub timestamps: [u32; 2],
    pub payload: u32,
    pub window: u16,
    /// Any of the constants below. Zero if the header could not be read.
    pub flags: u8,
    /// Flags of [`option`], above the window scale.
    pub options: u8,
    pub mss: u16,
    /// While the options are read: where the next one starts, and where they end.
    cursor: [u16; 2],
}

impl Segment {
    pub const FIN: u8 = 1;
    pub const SYN: u8 = 1 << 1;
    pub const RST: u8 = 1 << 2;
    pub const PSH: u8 = 1 << 3;
    pub const ACK: u8 = 1 << 4;
    pub const URG: u8 = 1 << 5;
    /// What Ethernet adds to the shortest segment.
    pub const LONGEST_PADDING: u32 = 6;

    /// Whether it has any of `flags`.
    pub fn has(&self, flags: u8) -> bool {
        self.flags & flags != 0
    }

    pub fn is_read(&self) -> bool {
        self.flags != 0
    }

    /// It says nothing that the next acknowledgement will not say again.
    pub fn is_bare_ack(&self) -> bool {
        self.flags == Self::ACK && self.payload == 0 && !self.has_long_options()
    }

    /// As with SACK blocks.
    pub fn has_long_options(&self) -> bool {
        self.cursor[1] != 0
    }

    pub fn read<B: Bytes + ?Sized>(&mut self, packet: &Packet, frame: &B) -> Option<()> {
        self.flags = 0;
        let start = packet.transport_header()?;
        let (len, tcp) = (packet.transport_len(frame)?, frame.at::<Numbers>(start)?);
        let header_len = u32::from(tcp.words >> 4) * 4;
        self.payload = len.checked_sub(header_len).filter(|_| header_len >= HEADER_LEN)?;
        self.sequence = u32::from_be(tcp.sequence);
        self.acknowledged = u32::from_be(tcp.acknowledged);
        self.window = u16::from_be(tcp.window);
        (self.flags, self.options, self.mss, self.cursor) = (tcp.flags, 0, DEFAULT_MSS, [0; 2]);
        (self.received, self.timestamps) = (self.acknowledged, [0; 2]);
        let mut known_len = HEADER_LEN;
        if header_len >= USUAL_LEN
            && let Some(Timestamps { start, own, echoed }) = frame.at(start + HEADER_LEN)
            && u32::from_be(start) == TIMESTAMPS
        {
            (self.timestamps, known_len) = ([u32::from_be(own), u32::from_be(echoed)], USUAL_LEN);
        }
        if self.has(Self::SYN) || header_len > known_len {
            self.cursor = [(start + HEADER_LEN) as u16, (start + header_len) as u16];
            B::repeat(move || {
                self.option(frame).unwrap_or_else(|| {
                    // Its receiver may read more out of them than we have.
                    self.options |= option::UNTOUCHABLE;
                    false
                })
            });
        }
        Some(())
    }

    /// Takes one option, and tells whether another may follow. Gives `None` for a broken one.
    fn option(&mut self, frame: &(impl Bytes + ?Sized)) -> Option<bool> {
        const END: u8 = 0;
        const NO_OPERATION: u8 = 1;
        const MSS: u8 = 2;
        const WINDOW_SCALE: u8 = 3;
        const SACK_PERMITTED: u8 = 4;
        const SACK: u8 = 5;
        const MD5: u8 = 19;
        const AUTHENTICATION: u8 = 29;
        const MULTIPATH: u8 = 30;

        let [at, end] = self.cursor.map(u32::from);
        let kind = if at < end { frame.at(at)? } else { END };
        if kind <= NO_OPERATION {
            self.cursor[0] += 1;
            return Some(kind != END);
        }
        let len = frame.at::<u8>(at + 1).filter(|len| *len >= 2 && at + u32::from(*len) <= end)?;
        self.cursor[0] += u16::from(len);
        match (kind, len) {
            (MSS, 4) => self.mss = u16::from_be(frame.at(at + 2)?).max(DEFAULT_MSS),
            (WINDOW_SCALE, 3) if self.options & option::HAS_SCALE != 0 => return None,
            (WINDOW_SCALE, 3) => {
                // The other common systems put the scale ahead of SACK.
                let order = if self.options & option::SACK != 0 { option::LINUX } else { 0 };
                self.options |=
                    option::HAS_SCALE | order | frame.at::<u8>(at + 2)?.min(HIGHEST_SCALE);
            }
            (SACK_PERMITTED, 2) => self.options |= option::SACK,
            (SACK, 10..) => self.received = u32::from_be(frame.at(at + 6)?),
            (MD5 | AUTHENTICATION, _) => self.options |= option::UNTOUCHABLE,
            // A client that offers it goes without, unless the server answers in kind.
            (MULTIPATH, _) if self.has(Self::ACK) => self.options |= option::UNTOUCHABLE,
            _ => {}
        }
        Some(true)
    }
}

impl Packet {
    /// Where the TCP or UDP header starts, if it may be edited. A fragment's checksum covers other
    /// fragments too, and a tunnel's covers the inner packet.
    pub fn transport_header(&self) -> Option<u32> {
        let is_whole = !self.is(Self::MALFORMED | Self::FRAGMENT | Self::SEALED);
        (is_whole && self.transport_offset != 0).then_some(self.transport_offset.into())
    }

    /// From that header to the end of the IP packet.
    pub fn transport_len(&self, frame: &(impl Bytes + ?Sized)) -> Option<u32> {
        const IPV6_HEADER_LEN: u32 = 40;
        let ip: Lengths = frame.at(self.ip_offset.into())?;
        let (len, uncounted) = match self.key.is_v6() {
            true => (ip.of_ipv6_payload, IPV6_HEADER_LEN),
            false => (ip.of_ipv4, 0),
        };
        let end = match u32::from(u16::from_be(len)) {
            // An aggregate that is too long for the field.
            0 => self.bytes - self.segments.saturating_sub(1) * self.headers,
            len => u32::from(self.ip_offset) + uncounted + len,
        };
        end.checked_sub(self.transport_offset.into())
    }
}
