//! Changes a frame's headers as a [`Ruling`](crate::ruling::Ruling) asks, and keeps its checksums right.
//!
//! Methods give `None` where the frame lacks the header.

use crate::{
    abi::key::Key,
    limiter::challenge,
    parse::{Bytes, Packet, Plain, Segment, protocol},
    ruling::Edits,
};

const IPV4_CHECKSUM: u32 = 10;
const IPV4_ADDRESSES: u32 = 12;
const IPV6_ADDRESSES: u32 = 8;
const TCP_SEQUENCE: u32 = 4;
const TCP_WINDOW: u32 = 14;
const TCP_CHECKSUM: u32 = 16;
const TCP_URGENT_POINTER: u32 = 18;

/// A frame that can be written to. Words stay in the byte order of the wire.
pub trait BytesMut: Bytes {
    /// Its [`Self::put_transport`] knows whether a card has yet to finish the checksum.
    const KNOWS_OFFLOADS: bool = false;

    fn put<T: Plain>(&mut self, offset: u32, value: T) -> Option<()>;

    /// Replaces a word of the transport header, and mends that header's checksum.
    fn put_transport(&mut self, offset: u32, [old, new]: [u16; 2], checksum: u32) -> Option<()> {
        self.put(offset, new)?;
        self.put(checksum, adjusted(self.at(checksum)?, old, new))
    }
}

impl BytesMut for [u8] {
    fn put<T: Plain>(&mut self, offset: u32, value: T) -> Option<()> {
        let bytes = self.get_mut(offset as usize..)?.get_mut(..size_of::<T>())?;
        bytes.copy_from_slice(bytemuck::bytes_of(&value));
        Some(())
    }
}

impl Packet {
    pub fn edit(&self, frame: &mut (impl BytesMut + ?Sized), edits: Edits) {
        if edits.marks_congestion() {
            self.mark_congestion(frame);
        }
        if edits.window() != 0 {
            self.lower_window(frame, edits.window());
        }
    }

    fn mark_congestion(&self, frame: &mut (impl BytesMut + ?Sized)) -> Option<()> {
        const EXPERIENCED: u16 = 0b11;
        let header = u32::from(self.ip_offset);
        let old: u16 = frame.at(header)?;
        // The key may be that of a packet inside this header.
        if u16::from_be(old) >> 12 == 6 {
            return frame.put(header, old | (EXPERIENCED << 4).to_be());
        }
        let (new, checksum) = (old | EXPERIENCED.to_be(), header + IPV4_CHECKSUM);
        frame.put(header, new)?;
        frame.put(checksum, adjusted(frame.at(checksum)?, old, new))
    }

    fn lower_window<B: BytesMut + ?Sized>(&self, frame: &mut B, window: u16) -> Option<()> {
        let header = self.transport_header().filter(|_| self.is_tcp())?;
        let old: u16 = frame.at(header + TCP_WINDOW)?;
        let new = u16::from_be(old).min(window).to_be();
        // The urgent pointer means nothing without its flag. A change there that makes up for ours
        // suits a finished checksum and an unfinished one alike.
        let is_in_doubt = !B::KNOWS_OFFLOADS && self.looks_unfinished(frame, header)?;
        let balance = if is_in_doubt { TCP_URGENT_POINTER } else { TCP_CHECKSUM };
        frame.put_transport(header + TCP_WINDOW, [old, new], header + balance)
    }

    /// Turns a SYN with no data into its challenge, which acknowledges `number`.
    ///
    /// Our own sequence number is free. It is chosen so that the header adds up as before, which suits
    /// a finished checksum, an unfinished one and the sum that a card has taken of the frame.
    pub fn challenge<B: BytesMut + ?Sized>(&self, frame: &mut B, number: u32) -> Option<()> {
        let header = self.transport_header().filter(|_| self.is_tcp())?;
        let old @ [_, _, control] = frame.at::<[u32; 3]>(header + TCP_SEQUENCE)?.map(u32::from_be);
        let flags = u32::from(Segment::SYN | Segment::ACK);
        let control = control & 0xf000_0000 | flags << 16 | u32::from(challenge::WINDOW);
        let sum = [old[0], old[1], old[2], !number, !control].map(u64::from).iter().sum::<u64>();
        let new = [(sum % u64::from(u32::MAX)) as u32, number, control];
        frame.put(header + TCP_SEQUENCE, new.map(u32::to_be))?;
        // No card will finish it now.
        if !B::KNOWS_OFFLOADS && self.looks_unfinished(frame, header)? {
            finish_checksum(frame, header, control >> 28)?;
        }
        self.turn_around(frame)
    }

    /// Addresses a TCP packet to its sender. A swap changes no checksum.
    fn turn_around(&self, frame: &mut (impl BytesMut + ?Sized)) -> Option<()> {
        let (network, transport) = (u32::from(self.ip_offset), self.transport_header()?);
        // With no link header, IP comes first.
        if network != 0 {
            swap::<[u16; 3]>(frame, 0)?;
        }
        if self.key.is_v6() {
            swap::<[u64; 2]>(frame, network + IPV6_ADDRESSES)?;
        } else {
            swap::<u32>(frame, network + IPV4_ADDRESSES)?;
        }
        swap::<u16>(frame, transport)
    }

    /// Whether the checksum field holds just the sum of the pseudo-header, as it does in a packet that
    /// a card has yet to finish. One finished checksum in 65,536 looks the same.
    fn looks_unfinished(&self, frame: &(impl BytesMut + ?Sized), header: u32) -> Option<bool> {
        let Key { src, dst, .. } = &self.key;
        let halves = |word: u64| (word >> 32) + (word & 0xffff_ffff);
        let sum = halves(src[0]) + halves(src[1]) + halves(dst[0]) + halves(dst[1]);
        let sum = sum + u64::from(self.transport_len(frame)?) + u64::from(protocol::TCP);
        Some(sum % 0xffff == u64::from(u16::from_be(frame.at(header + TCP_CHECKSUM)?)) % 0xffff)
    }
}

/// For a TCP segment that is a header of so many words, and has the sum of its pseudo-header.
fn finish_checksum(frame: &mut (impl BytesMut + ?Sized), header: u32, words: u32) -> Option<()> {
    const MOST_WORDS: u32 = 15;
    let mut sum = 0;
    for word in 0..MOST_WORDS {
        if word >= words {
            break;
        }
        sum += u64::from(frame.at::<u32>(header + 4 * word)?);
    }
    frame.put(header + TCP_CHECKSUM, ((0xffff - sum % 0xffff) % 0xffff) as u16)
}

/// Swaps two fields that follow each other.
fn swap<T: Plain>(frame: &mut (impl BytesMut + ?Sized), offset: u32) -> Option<()> {
    let [first, second]: [T; 2] = frame.at(offset)?;
    frame.put(offset, [second, first])
}

/// An Internet checksum after one word has changed, as in RFC 1624. Any byte order will do.
fn adjusted(checksum: u16, old: u16, new: u16) -> u16 {
    let sum = u32::from(!checksum) + u32::from(!old) + u32::from(new);
    let sum = (sum & 0xffff) + (sum >> 16);
    !((sum + (sum >> 16)) as u16)
}
