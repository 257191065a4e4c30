//! Notices packets that a capture has twice, as `tcpdump -i any` has those that a host forwards.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{
    blocks::Record,
    link::{ETHERNET_HEADER_LEN, Frame},
};

const REMEMBERED: usize = 4096;

/// Recent packets, by their content.
pub struct Repeats(Vec<Option<Sighting>>);

/// A packet that was seen lately, as hashes.
#[derive(Clone, Copy)]
struct Sighting {
    /// Some of what neither routing nor NAT changes.
    content: u64,
    addresses: [u64; 2],
    /// The interface and the direction.
    point: u64,
}

impl Default for Repeats {
    fn default() -> Self {
        Self(vec![None; REMEMBERED])
    }
}

impl Repeats {
    pub fn has_seen(&mut self, record: &Record, frame: &Frame) -> bool {
        let Some(new) = Sighting::of(record, frame) else { return false };
        let slot = &mut self.0[new.content as usize % REMEMBERED];
        // NAT changes one address. An echo, which has the same content too, changes both.
        let is_repeat = slot.is_some_and(|old| {
            old.content == new.content
                && old.point != new.point
                && (old.addresses[0] == new.addresses[0] || old.addresses[1] == new.addresses[1])
        });
        *slot = (!is_repeat).then_some(new);
        is_repeat
    }
}

impl Sighting {
    fn of(record: &Record, frame: &Frame) -> Option<Self> {
        let link_header = if frame.envelope.bare.is_some() { 0 } else { ETHERNET_HEADER_LEN };
        let packet = frame.bytes.get(link_header..)?;
        let (length_and_id, src, dst, header_len) = match packet.first()? {
            first @ 0x45..=0x4f => (2..8, 12..16, 16..20, usize::from(first & 0xf) * 4),
            0x60..=0x6f => (4..7, 8..24, 24..40, 40),
            _ => return None,
        };
        // Between the checksums of UDP and of TCP.
        let payload = packet.get(header_len..)?;
        let sample = payload.get(8..payload.len().min(16)).unwrap_or_default();
        let cooked_header = &record.bytes[..record.bytes.len() - frame.bytes.len()];
        let point = u64::from(record.interface) << 1 | u64::from(frame.envelope.egress);
        Some(Self {
            content: xxh3_64_with_seed(sample, xxh3_64(&packet[length_and_id])),
            addresses: [src, dst].map(|address| xxh3_64(&packet[address])),
            point: xxh3_64_with_seed(cooked_header, point),
        })
    }
}
