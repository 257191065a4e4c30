//! Wraps frames in tunnels.

use super::{Frame, UDP, put};

const ETHERNET: u16 = 0x6558;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tunnel {
    Vxlan,
    /// With the generic protocol extension, and no inner Ethernet header.
    VxlanGpe,
    /// With so many words of options.
    Geneve(u8),
    /// With none of its optional fields.
    Gre,
    /// With a checksum, a key, a sequence number and an inner Ethernet header.
    GreTap,
    Ipip,
    /// With so many extension headers.
    Gtp(u8),
}

impl Tunnel {
    pub const ALL: [Self; 10] = [
        Self::Vxlan,
        Self::VxlanGpe,
        Self::Geneve(0),
        Self::Geneve(63),
        Self::Gre,
        Self::GreTap,
        Self::Ipip,
        Self::Gtp(0),
        Self::Gtp(1),
        Self::Gtp(20),
    ];

    pub fn has_id(self) -> bool {
        !matches!(self, Self::Gre | Self::Ipip)
    }

    /// `outer` gives the addresses and the wrapping.
    pub fn wrap(self, id: u32, outer: &Frame, inner: &Frame) -> Vec<u8> {
        self.wrap_bytes(id, outer, &inner.bytes(), inner.ip_offset())
    }

    /// The same, for a frame of any kind.
    pub fn wrap_bytes(self, id: u32, outer: &Frame, bytes: &[u8], ip_offset: usize) -> Vec<u8> {
        let (ip, id) = (&bytes[ip_offset..], [(id >> 16) as u16, id as u16]);
        let is_v4 = ip[0] >> 4 == 4;
        let vni = [id[0] << 8 | id[1] >> 8, id[1] << 8];
        let (proto, dport, words, payload) = match self {
            Self::Vxlan => (UDP, 4789, vec![0x0800, 0, vni[0], vni[1]], bytes),
            Self::VxlanGpe => {
                (UDP, 4789, vec![0x0c00, if is_v4 { 1 } else { 2 }, vni[0], vni[1]], ip)
            }
            Self::Geneve(options) => {
                let header = [u16::from(options) << 8, ETHERNET, vni[0], vni[1]];
                (UDP, 6081, [&header[..], &vec![0; 2 * usize::from(options)]].concat(), bytes)
            }
            Self::Gre => (47, 0, vec![0, if is_v4 { 0x0800 } else { 0x86dd }], ip),
            Self::GreTap => (47, 0, vec![0xb000, ETHERNET, 0, 0, id[0], id[1], 0, 1], bytes),
            Self::Ipip => (if is_v4 { 4 } else { 41 }, 0, Vec::new(), ip),
            Self::Gtp(extensions) => (UDP, 2152, gtp(id, extensions, ip.len()), ip),
        };
        let start = outer.transport_offset() + if proto == UDP { 8 } else { 0 };
        let len = start + 2 * words.len() + payload.len();
        let mut frame = Frame { proto, dport, len, inner: None, ..outer.clone() }.bytes();
        frame.truncate(start);
        put(&mut frame, &words);
        frame.extend(payload);
        frame
    }
}

fn gtp(id: [u16; 2], extensions: u8, payload: usize) -> Vec<u16> {
    const SESSION_CONTAINER: u16 = 0x85;
    let mut options = Vec::new();
    if extensions > 0 {
        options.extend([0, SESSION_CONTAINER]);
        options.extend(
            (0..extensions)
                .rev()
                .flat_map(|left| [0x0110, SESSION_CONTAINER * u16::from(left > 0)]),
        );
    }
    let flags = if extensions > 0 { 0x34ff } else { 0x30ff };
    [vec![flags, (2 * options.len() + payload) as u16, id[0], id[1]], options].concat()
}
