//! Cuts frames into IP fragments.

use super::{checksum, put};

const IP_OFFSET: usize = 14;

/// `frame` has no tags and no IPv4 options. Each fragment has up to `len` bytes of all that follows
/// the IP header, extension headers included.
pub fn fragments(frame: &[u8], id: u16, len: usize) -> Vec<Vec<u8>> {
    const FRAGMENT: u8 = 44;
    assert!(len.is_multiple_of(8));
    let is_v4 = frame[IP_OFFSET] >> 4 == 4;
    let (headers, payload) = frame.split_at(IP_OFFSET + if is_v4 { 20 } else { 40 });
    let fragment = |(index, piece): (usize, &[u8])| {
        let (offset, more) = ((index * len) as u16, u16::from((index + 1) * len < payload.len()));
        let (mut bytes, len) = (headers.to_vec(), piece.len() as u16);
        let ip = &mut bytes[IP_OFFSET..];
        if is_v4 {
            let words = [20 + len, id, (offset / 8) | (more << 13)].map(u16::to_be_bytes);
            ip[2..8].copy_from_slice(words.as_flattened());
            ip[10..12].fill(0);
            let sum = checksum(ip);
            ip[10..12].copy_from_slice(&sum.to_be_bytes());
        } else {
            ip[4..6].copy_from_slice(&(8 + len).to_be_bytes());
            let next = std::mem::replace(&mut ip[6], FRAGMENT);
            put(&mut bytes, &[u16::from(next) << 8, offset | more, 0, id]);
        }
        [&bytes, piece].concat()
    };
    payload.chunks(len).enumerate().map(fragment).collect()
}
