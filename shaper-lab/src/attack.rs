//! The packets of several kinds of flood.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::frame::{Frame, TCP};

pub const PORT: u16 = 5000;
pub const REFLECTED_PORT: u16 = 123;
/// Of floods and of clients alike.
pub const FRAME_BYTES: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Looks like the clients' traffic, from random addresses.
    Forged,
    /// From one port of 5,000 servers.
    Reflected,
    /// Looks like the clients' traffic, from 2,000 hosts.
    Botnet,
    /// From random addresses.
    Syn,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Forged, Self::Reflected, Self::Botnet, Self::Syn];

    /// Its next frame, for the receiver of a [`Pair`](crate::net::Pair).
    pub fn frame(self, is_v6: bool, random: &mut fastrand::Rng) -> Frame {
        let host = match self {
            Self::Forged | Self::Syn => random.u64(..),
            Self::Reflected => fastrand::Rng::with_seed(random.u64(..5000)).u64(..),
            Self::Botnet => fastrand::Rng::with_seed(random.u64(..2000)).u64(..),
        };
        let frame = match is_v6 {
            true => Frame {
                src: Ipv6Addr::from_bits(1 << 125 | u128::from(host) << 61 | 1).into(),
                ..Frame::v6()
            },
            false => Frame {
                src: Ipv4Addr::from_bits((11 << 24) + host as u32 % (115 << 24)).into(),
                ..Frame::default()
            },
        };
        let frame = Frame { sport: (host >> 48) as u16, dport: PORT, len: FRAME_BYTES, ..frame };
        match self {
            Self::Forged | Self::Botnet => frame,
            Self::Reflected => Frame { sport: REFLECTED_PORT, len: 482, ..frame },
            Self::Syn => Frame { proto: TCP, syn: true, len: 0, ..frame },
        }
    }
}
