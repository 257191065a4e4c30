//! Finds the packets, and their times, among the blocks of a capture.

use anyhow::{Context, Result};
use pcap_parser::{Block, InterfaceDescriptionBlock, PcapBlockOwned};

const NS_PER_SECOND: i128 = 1_000_000_000;
/// The obsolete Packet Block, whose type the parser gives in the file's byte order.
const PACKET_BLOCK: [u32; 2] = [2, 2u32.swap_bytes()];

/// A packet as the file has it, link header and all.
pub struct Record<'a> {
    pub interface: u32,
    pub link: u16,
    pub ns: Option<i128>,
    pub bytes: &'a [u8],
    /// On the wire.
    pub len: u32,
    pub is_outbound: bool,
}

/// What the blocks so far say about those to come.
#[derive(Default)]
pub struct Section {
    is_pcapng: bool,
    is_big_endian: bool,
    interfaces: Vec<Interface>,
}

struct Interface {
    link: u16,
    /// Zero for no limit.
    snap_len: u32,
    units_per_second: i128,
    offset_seconds: i64,
}

impl Section {
    pub fn has_several_interfaces(&self) -> bool {
        self.interfaces.len() > 1
    }

    /// Whether the next block is too short for its own type and lengths. The parser panics on some.
    pub fn is_too_short(&self, next: &[u8]) -> bool {
        self.is_pcapng && next.get(4..8).is_some_and(|len| self.number(len) < 12)
    }

    pub fn packet<'a>(&mut self, block: &'a PcapBlockOwned) -> Result<Option<Record<'a>>> {
        match block {
            PcapBlockOwned::LegacyHeader(header) => self.interfaces.push(Interface {
                // The upper bits tell of a checksum.
                link: header.network.0 as u16,
                snap_len: header.snaplen,
                units_per_second: 10i128.pow(if header.is_nanosecond_precision() { 9 } else { 6 }),
                offset_seconds: 0,
            }),
            PcapBlockOwned::NG(Block::SectionHeader(header)) => {
                let is_big_endian = header.big_endian();
                *self = Self { is_pcapng: true, is_big_endian, interfaces: Vec::new() };
            }
            PcapBlockOwned::NG(Block::InterfaceDescription(block)) => self.describe(block),
            PcapBlockOwned::Legacy(packet) => {
                let seconds = i128::from(packet.ts_sec) * self.interface(0)?.units_per_second;
                let time = seconds + i128::from(packet.ts_usec);
                return self.record(0, Some(time), packet.data, packet.origlen).map(Some);
            }
            PcapBlockOwned::NG(Block::EnhancedPacket(packet)) => {
                let time = Some(joined(packet.ts_high, packet.ts_low));
                let bytes = &packet.data[..packet.data.len().min(packet.caplen as usize)];
                let record = self.record(packet.if_id, time, bytes, packet.origlen)?;
                let mut options = packet.options.iter();
                let is_outbound = options.any(|it| self.says_outbound(it.code.0, it.value()));
                return Ok(Some(Record { is_outbound, ..record }));
            }
            PcapBlockOwned::NG(Block::SimplePacket(packet)) => {
                let kept = match self.interface(0)?.snap_len {
                    0 => packet.origlen,
                    snap_len => packet.origlen.min(snap_len),
                };
                let bytes = &packet.data[..packet.data.len().min(kept as usize)];
                return self.record(0, None, bytes, packet.origlen).map(Some);
            }
            PcapBlockOwned::NG(Block::Unknown(it)) if PACKET_BLOCK.contains(&it.block_type) => {
                return self.obsolete_packet(it.data).map(Some);
            }
            PcapBlockOwned::NG(_) => {}
        }
        Ok(None)
    }

    fn describe(&mut self, block: &InterfaceDescriptionBlock) {
        let base: i128 = if block.if_tsresol < 0x80 { 10 } else { 2 };
        // The parser takes the offset for little-endian in any file.
        let offset = block.if_tsoffset;
        self.interfaces.push(Interface {
            link: block.linktype.0 as u16,
            snap_len: block.snaplen,
            units_per_second: base.saturating_pow((block.if_tsresol & 0x7f).into()),
            offset_seconds: if self.is_big_endian { offset.swap_bytes() } else { offset },
        });
    }

    fn obsolete_packet<'a>(&self, body: &'a [u8]) -> Result<Record<'a>> {
        const DAMAGED: &str = "a packet is longer than its block";
        let (header, rest) = body.split_at_checked(20).context(DAMAGED)?;
        let [high, low, kept, len] = [4, 8, 12, 16].map(|at| self.number(&header[at..at + 4]));
        let bytes = rest.get(..kept as usize).context(DAMAGED)?;
        let mut record =
            self.record(self.number(&header[..2]), Some(joined(high, low)), bytes, len)?;
        let mut options = rest.get(bytes.len().next_multiple_of(4)..).unwrap_or_default();
        while let Some((head, rest)) = options.split_at_checked(4) {
            let (code, len) = (self.number(&head[..2]), self.number(&head[2..]) as usize);
            let Some((value, rest)) = rest.split_at_checked(len.next_multiple_of(4)) else { break };
            record.is_outbound |= self.says_outbound(code as u16, value);
            options = rest;
        }
        Ok(record)
    }

    fn says_outbound(&self, option: u16, value: &[u8]) -> bool {
        const FLAGS: u16 = 2;
        const OUTBOUND: u32 = 2;
        option == FLAGS && value.len() == 4 && self.number(value) & 3 == OUTBOUND
    }

    fn number(&self, bytes: &[u8]) -> u32 {
        let append = |number: u32, byte: &u8| number << 8 | u32::from(*byte);
        if self.is_big_endian {
            bytes.iter().fold(0, append)
        } else {
            bytes.iter().rfold(0, append)
        }
    }

    fn interface(&self, index: u32) -> Result<&Interface> {
        self.interfaces.get(index as usize).context("a packet names an interface that it lacks")
    }

    fn record<'a>(
        &self,
        interface: u32,
        time: Option<i128>,
        bytes: &'a [u8],
        len: u32,
    ) -> Result<Record<'a>> {
        let &Interface { link, units_per_second, offset_seconds, .. } =
            self.interface(interface)?;
        let offset = i128::from(offset_seconds) * NS_PER_SECOND;
        let ns = time.map(|time| time * NS_PER_SECOND / units_per_second + offset);
        Ok(Record { interface, link, ns, bytes, len, is_outbound: false })
    }
}

fn joined(high: u32, low: u32) -> i128 {
    i128::from(high) << 32 | i128::from(low)
}
