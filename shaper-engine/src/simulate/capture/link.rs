//! Takes off the link headers that the datapath never meets.

use shaper_common::parse::{Envelope, ether_type};

use super::blocks::Record;

pub const KNOWN: &str =
    "Ethernet, raw IP, Linux cooked, BSD loopback, PPP, Cisco HDLC, NFLOG and pflog captures";
pub const ETHERNET_HEADER_LEN: usize = 14;
const LONGEST_FRAME: u32 = 4 << 20;
const NO_IP: u16 = 0;

pub struct Frame<'a> {
    /// `None` where the capture does not say.
    pub ns: Option<i128>,
    /// What was captured, which may be less than `envelope.len`.
    pub bytes: &'a [u8],
    pub envelope: Envelope,
    /// The length of a link header that the capture has left out.
    pub lost_header: u32,
}

#[derive(Clone, Copy)]
pub enum Link {
    Ethernet,
    Raw,
    Loopback,
    Ppp,
    Pppoe,
    CiscoHdlc,
    Nflog,
    Pflog,
    /// The header that Linux puts in place of a device's own: its length, and where its fields are.
    Cooked {
        len: usize,
        direction: usize,
        device: usize,
        protocol: usize,
    },
}

/// What a link header says.
#[derive(Default)]
struct Header {
    len: usize,
    ether_type: u16,
    is_outbound: bool,
    replaces_ethernet: bool,
}

impl Link {
    /// By its number in tcpdump's register of link types.
    pub fn of(number: u16) -> Option<Self> {
        Some(match number {
            1 => Self::Ethernet,
            12 | 14 | 101 | 228 | 229 => Self::Raw,
            0 | 108 => Self::Loopback,
            9 | 50 => Self::Ppp,
            51 => Self::Pppoe,
            104 => Self::CiscoHdlc,
            239 => Self::Nflog,
            117 => Self::Pflog,
            113 => Self::Cooked { len: 16, direction: 1, device: 2, protocol: 14 },
            276 => Self::Cooked { len: 20, direction: 10, device: 8, protocol: 0 },
            _ => return None,
        })
    }

    pub fn is_cooked(self) -> bool {
        matches!(self, Self::Cooked { .. })
    }

    pub fn frame<'a>(self, record: &Record<'a>) -> Frame<'a> {
        let &Record { ns, bytes, len, is_outbound, .. } = record;
        let len = len.min(LONGEST_FRAME).max(bytes.len() as u32);
        let mut envelope = Envelope { len, egress: is_outbound, ..Envelope::default() };
        if let Self::Ethernet = self {
            return Frame { ns, bytes, envelope, lost_header: 0 };
        }
        let Some(header) = self.header(bytes).filter(|header| header.len <= bytes.len()) else {
            return Frame { ns, bytes: &[], envelope, lost_header: 0 };
        };
        envelope.len -= header.len as u32;
        envelope.bare = Some(header.ether_type);
        envelope.egress |= header.is_outbound;
        let lost_header = if header.replaces_ethernet { ETHERNET_HEADER_LEN as u32 } else { 0 };
        Frame { ns, bytes: &bytes[header.len..], envelope, lost_header }
    }

    fn header(self, bytes: &[u8]) -> Option<Header> {
        let number = |at: usize| Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
        let ahead_of = |len, ether_type| Header { len, ether_type, ..Header::default() };
        // Systems differ in their numbers for address families, so the packet is asked instead.
        let ahead_of_ip = |len: usize| {
            let is_v6 = bytes.get(len).is_some_and(|first| first >> 4 == 6);
            ahead_of(len, if is_v6 { ether_type::IPV6 } else { ether_type::IPV4 })
        };
        Some(match self {
            Self::Ethernet => ahead_of(ETHERNET_HEADER_LEN, number(12)?),
            Self::Raw => ahead_of_ip(0),
            Self::Loopback => ahead_of_ip(4),
            Self::Ppp => match bytes {
                [0x0f | 0x8f, 0, ..] => return Self::CiscoHdlc.header(bytes),
                [0xff, 3, ..] => ppp(bytes, 2)?,
                _ => ppp(bytes, 0)?,
            },
            Self::Pppoe => ahead_of(0, ether_type::PPPOE_SESSION),
            Self::CiscoHdlc => ahead_of(4, number(2)?),
            Self::Nflog => ahead_of_ip(nflog_payload(bytes)?),
            Self::Pflog => {
                const DIRECTION: usize = 60;
                const OUT: u8 = 2;
                let len = usize::from(*bytes.first()?).next_multiple_of(4);
                Header { is_outbound: *bytes.get(DIRECTION)? == OUT, ..ahead_of_ip(len) }
            }
            Self::Cooked { len, direction, device, protocol } => {
                const OUTGOING: u8 = 4;
                const ETHERNET_AND_LOOPBACK: [u16; 2] = [1, 772];
                Header {
                    is_outbound: *bytes.get(direction)? == OUTGOING,
                    replaces_ethernet: ETHERNET_AND_LOOPBACK.contains(&number(device)?),
                    ..ahead_of(len, number(protocol)?)
                }
            }
        })
    }
}

/// The protocol field, which starts at `at`, may lack its leading zero.
fn ppp(bytes: &[u8], at: usize) -> Option<Header> {
    let (len, ether_type) = match bytes.get(at..)? {
        [0x21, ..] => (1, ether_type::IPV4),
        [0x57, ..] => (1, ether_type::IPV6),
        [0, 0x21, ..] => (2, ether_type::IPV4),
        [0, 0x57, ..] => (2, ether_type::IPV6),
        _ => (0, NO_IP),
    };
    Some(Header { len: at + len, ether_type, ..Header::default() })
}

/// Where the packet starts, after netlink attributes in the byte order of the host that logged it.
fn nflog_payload(bytes: &[u8]) -> Option<usize> {
    const PAYLOAD: u8 = 9;
    let mut at = 4;
    loop {
        // Every type is below 256, which tells the byte order.
        let (len, kind) = match *bytes.get(at..)?.first_chunk()? {
            [high, low, 0, kind] | [low, high, kind, _] => (u16::from_be_bytes([high, low]), kind),
        };
        if kind == PAYLOAD {
            return Some(at + 4);
        }
        at += usize::from(len).max(4).next_multiple_of(4);
    }
}
