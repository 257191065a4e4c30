//! Changes a frame's headers as a [`Ruling`](crate::ruling::Ruling) asks, and keeps its checksums right.
//!
//! Methods give `None` where the frame lacks the header.

use bytemuck::{Pod, Zeroable};

use crate::{
    abi::key::{Field, Key},
    limiter::challenge,
    parse::{Bytes, Packet, Plain, Segment},
    ruling::Edits,
};

const IPV4_CHECKSUM: u32 = 10;
const IPV4_ADDRESSES: u32 = 12;
const IPV6_ADDRESSES: u32 = 8;
const TCP_SEQUENCE: u32 = 4;
const TCP_WINDOW: u32 = 14;
const TCP_CHECKSUM: u32 = 16;
const TCP_URGENT_POINTER: u32 = 18;
const UDP_CHECKSUM: u32 = 6;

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
        let is_in_doubt = !B::KNOWS_OFFLOADS && self.unfinished_checksum(frame).is_some();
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
        if !B::KNOWS_OFFLOADS
            && let Some(checksum) = self.unfinished_checksum(frame)
        {
            checksum.finish(frame)?;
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

    /// The checksum of TCP or UDP, if its field holds just the sum of the pseudo-header, as it does until
    /// a card finishes it. One finished checksum in 65,536 looks the same, and to finish that changes nothing.
    pub fn unfinished_checksum(&self, frame: &(impl Bytes + ?Sized)) -> Option<Checksum> {
        let (start, len) = (self.transport_header()?, self.transport_len(frame)?);
        let field = start + if self.is_tcp() { TCP_CHECKSUM } else { UDP_CHECKSUM };
        let Key { src, dst, .. } = &self.key;
        let halves = |word: u64| (word >> 32) + (word & 0xffff_ffff);
        let sum = halves(src[0]) + halves(src[1]) + halves(dst[0]) + halves(dst[1]);
        let sum = sum + u64::from(len) + u64::from(self.key.get(Field::PROTO) as u8);
        let checksum = Checksum { len, start: start as u16, field: field as u16 };
        (folded(sum) == u16::from_be(frame.at(field)?)).then_some(checksum)
    }
}

/// The bytes of a frame that a checksum covers, and where its field is.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Checksum {
    len: u32,
    start: u16,
    field: u16,
}

impl Checksum {
    pub const NONE: Self = Self { len: 0, start: 0, field: 0 };

    /// Does what a card would.
    pub fn finish<B: BytesMut + ?Sized>(self, frame: &mut B) -> Option<()> {
        let (mut sum, mut next) = (0, u32::from(self.start));
        let (bytes, end) = (&*frame, next + self.len);
        B::repeat(|| {
            let part = match end - next {
                0 => None,
                1 => bytes.at(next).map(|last| (u16::from_ne_bytes([last, 0]).into(), 1)),
                2..32 => bytes.at::<u16>(next).map(|word| (word.into(), 2)),
                _ => bytes.at::<[u32; 8]>(next).map(|it| (it.map(u64::from).iter().sum(), 32)),
            };
            part.inspect(|(part, len): &(u64, u32)| (sum, next) = (sum + part, next + len))
                .is_some()
        });
        // UDP has no checksum of zero, and spells it with ones.
        let checksum = if folded(sum) == u16::MAX { u16::MAX } else { !folded(sum) };
        (next == end).then(|| frame.put(self.field.into(), checksum))?
    }
}

/// A sum in the ones' complement of 16 bits.
fn folded(sum: u64) -> u16 {
    let sum = (sum >> 32) + (sum & 0xffff_ffff);
    (0..3).fold(sum, |sum, _| (sum >> 16) + (sum & 0xffff)) as u16
}

/// Swaps two fields that follow each other.
fn swap<T: Plain>(frame: &mut (impl BytesMut + ?Sized), offset: u32) -> Option<()> {
    let [first, second]: [T; 2] = frame.at(offset)?;
    frame.put(offset, [second, first])
}

/// An Internet checksum after one word has changed, as in RFC 1624. Any byte order will do.
fn adjusted(checksum: u16, old: u16, new: u16) -> u16 {
    !folded(u64::from(!checksum) + u64::from(!old) + u64::from(new))
}
