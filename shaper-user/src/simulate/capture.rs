//! Streams the frames of a pcap or pcapng file.

use std::io::{Cursor, Read};

use anyhow::{Result, anyhow, bail};
use jiff::Timestamp;
use pcap_parser::{
    Block, EnhancedPacketBlock, Linktype, PcapBlockOwned, PcapError, create_reader,
    traits::PcapNGPacketBlock,
};
use shaper_common::parse::{Envelope, ether_type};

/// Holds the largest frame that any capture tool writes, several times over.
const BUFFER: usize = 4 << 20;
const NS_PER_SECOND: i128 = 1_000_000_000;

pub struct Frame<'a> {
    pub ns: i128,
    /// What was captured, which may be less than `envelope.len`.
    pub bytes: &'a [u8],
    pub envelope: Envelope,
    /// The length of a link header that the capture has left out.
    pub lost_header: u32,
}

struct Tap {
    link: Linktype,
    units_per_second: i128,
    offset_seconds: i128,
}

/// Tells whether the file ends in the middle of a frame, as when the capture was killed.
pub fn read(mut input: impl Read + Send, mut take: impl FnMut(Frame)) -> Result<bool> {
    // The parser wants the file's whole header from its first read, which a pipe need not give.
    let mut start = Vec::new();
    input.by_ref().take(BUFFER as u64 / 4).read_to_end(&mut start)?;
    let unknown = |_| anyhow!("it is no pcap or pcapng file (unpack one that is compressed)");
    let mut reader = create_reader(BUFFER, Cursor::new(start).chain(input)).map_err(unknown)?;
    let mut taps = Vec::new();
    loop {
        match reader.next() {
            Ok((len, block)) => {
                frame(&block, &mut taps)?.map(&mut take);
                reader.consume_noshift(len);
            }
            Err(PcapError::Incomplete(_)) => {
                reader.consume(0);
                reader.refill().map_err(|_| anyhow!("reading it failed"))?;
            }
            Err(PcapError::Eof) => return Ok(false),
            Err(PcapError::UnexpectedEof) => return Ok(true),
            Err(_) => bail!("it is damaged after byte {}", reader.consumed()),
        }
    }
}

fn frame<'a>(block: &'a PcapBlockOwned, taps: &mut Vec<Tap>) -> Result<Option<Frame<'a>>> {
    let tap = |index: u32| {
        taps.get(index as usize).ok_or_else(|| anyhow!("a packet names an interface that it lacks"))
    };
    match block {
        PcapBlockOwned::LegacyHeader(header) => {
            let units_per_second =
                if header.is_nanosecond_precision() { NS_PER_SECOND } else { 1_000_000 };
            // The upper bits tell of a checksum.
            taps.push(Tap {
                link: Linktype(header.network.0 & 0xffff),
                units_per_second,
                offset_seconds: 0,
            });
        }
        PcapBlockOwned::NG(Block::SectionHeader(_)) => taps.clear(),
        PcapBlockOwned::NG(Block::InterfaceDescription(interface)) => {
            let (base, power) = if interface.if_tsresol < 0x80 {
                (10i128, interface.if_tsresol)
            } else {
                (2, interface.if_tsresol & 0x7f)
            };
            let units_per_second = base.saturating_pow(power.into());
            taps.push(Tap {
                link: interface.linktype,
                units_per_second,
                offset_seconds: interface.if_tsoffset.into(),
            });
        }
        PcapBlockOwned::Legacy(packet) => {
            let tap = tap(0)?;
            let time =
                i128::from(packet.ts_sec) * tap.units_per_second + i128::from(packet.ts_usec);
            return tap.frame(time, packet.data, packet.origlen, false).map(Some);
        }
        PcapBlockOwned::NG(Block::EnhancedPacket(packet)) => {
            let time = i128::from(packet.ts_high) << 32 | i128::from(packet.ts_low);
            return tap(packet.if_id)?
                .frame(time, packet.packet_data(), packet.origlen, is_outbound(packet))
                .map(Some);
        }
        PcapBlockOwned::NG(Block::SimplePacket(_)) => bail!("its packets have no times"),
        PcapBlockOwned::NG(_) => {}
    }
    Ok(None)
}

fn is_outbound(packet: &EnhancedPacketBlock) -> bool {
    const FLAGS: u16 = 2;
    const OUTBOUND: u32 = 2;
    let flags = packet
        .options
        .iter()
        .find(|option| option.code.0 == FLAGS)
        .and_then(|option| option.as_u32_le().ok());
    flags.is_some_and(
        |flags| if packet.big_endian() { flags.swap_bytes() } else { flags } & 3 == OUTBOUND,
    )
}

impl Tap {
    fn frame<'a>(&self, time: i128, bytes: &'a [u8], len: u32, egress: bool) -> Result<Frame<'a>> {
        const DLT_RAW: Linktype = Linktype(12);
        let mut frame = Frame {
            ns: time * NS_PER_SECOND / self.units_per_second + self.offset_seconds * NS_PER_SECOND,
            bytes,
            lost_header: 0,
            envelope: Envelope {
                len: len.clamp(bytes.len() as u32, BUFFER as u32),
                egress,
                ..Envelope::default()
            },
        };
        match self.link {
            Linktype::ETHERNET => {}
            Linktype::RAW | DLT_RAW | Linktype::IPV4 | Linktype::IPV6 => {
                let is_v6 = bytes.first().is_some_and(|first| first >> 4 == 6);
                frame.envelope.bare = Some(if is_v6 { ether_type::IPV6 } else { ether_type::IPV4 });
            }
            Linktype::LINUX_SLL => {
                Cooked { len: 16, direction: 1, device: 2, protocol: 14 }.unwrap(&mut frame)
            }
            Linktype::LINUX_SLL2 => {
                Cooked { len: 20, direction: 10, device: 8, protocol: 0 }.unwrap(&mut frame)
            }
            Linktype(other) => bail!(
                "its link type is {other}, and only Ethernet, raw IP and Linux cooked captures can be read"
            ),
        }
        Ok(frame)
    }
}

/// The header that Linux puts in place of a device's own: its length, and where its fields are.
struct Cooked {
    len: usize,
    direction: usize,
    device: usize,
    protocol: usize,
}

impl Cooked {
    fn unwrap(&self, frame: &mut Frame) {
        const OUTGOING: u8 = 4;
        const ETHERNET_AND_LOOPBACK: [u16; 2] = [1, 772];
        const ETHERNET_HEADER_LEN: u32 = 14;
        let Some((header, rest)) = frame.bytes.split_at_checked(self.len) else {
            return frame.bytes = &[];
        };
        let number = |at: usize| u16::from_be_bytes([header[at], header[at + 1]]);
        frame.bytes = rest;
        frame.envelope.len -= self.len as u32;
        frame.envelope.bare = Some(number(self.protocol));
        frame.envelope.egress = header[self.direction] == OUTGOING;
        if ETHERNET_AND_LOOPBACK.contains(&number(self.device)) {
            frame.lost_header = ETHERNET_HEADER_LEN;
        }
    }
}

/// The time of the first packet, which places calendar quotas, with the whole capture still to read.
pub fn peek_start(mut input: impl Read + Send) -> Result<(Timestamp, impl Read + Send)> {
    let (mut head, mut first) = (Vec::new(), None);
    input.by_ref().take(BUFFER as u64 / 4).read_to_end(&mut head)?;
    read(head.as_slice(), |frame| first = first.or(Some(frame.ns)))?;
    let start = first
        .filter(|ns| (0..1 << 63).contains(ns))
        .and_then(|ns| Timestamp::from_nanosecond(ns).ok());
    Ok((start.unwrap_or_default(), Cursor::new(head).chain(input)))
}
