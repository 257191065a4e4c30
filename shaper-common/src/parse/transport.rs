//! The ports of TCP and UDP, the flags of TCP and the type of ICMP.

use super::{
    cursor::{Bytes, Parser, len_of},
    ip::protocol::{ICMP, TCP, UDP},
    packet::Packet,
};
use crate::abi::key::{Field, traits};

const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

headers! {
    struct Ports { src: u16, dst: u16 }
    struct Udp { ports: u32, len: u16, checksum: u16 }
    struct Tcp { ports: u32, seq: u32, ack: u32, words: u8, flags: u8, window: u16 }
}

impl<B: Bytes + ?Sized> Parser<'_, B> {
    /// The IP packet has `room` bytes left.
    pub fn transport(&mut self, protocol: u8, room: u32) -> Option<()> {
        if protocol != TCP && protocol != UDP {
            return if protocol == ICMP { self.icmp_type(room) } else { Some(()) };
        }
        room.checked_sub(len_of::<Ports>())?;
        let ports: Ports = self.peek()?;
        self.packet.transport_offset = self.packet.headers as u16;
        let (src, dst) = (u16::from_be(ports.src), u16::from_be(ports.dst));
        self.packet.key.fill(Field::SPORT, src.into());
        self.packet.key.fill(Field::DPORT, dst.into());
        if protocol == UDP {
            if !B::AT_A_GLANCE && self.packet.is(Packet::FRAGMENT) {
                self.measure_datagram()?;
            }
            self.packet.headers += len_of::<Udp>();
            room.checked_sub(len_of::<Udp>())?;
            return self.dhcp(src, dst, room);
        }
        room.checked_sub(len_of::<Tcp>())?;
        let tcp: Tcp = self.peek()?;
        self.packet.headers += u32::from(tcp.words >> 4) * 4;
        self.packet.key.fill(Field::KIND, tcp.flags.into());
        if tcp.flags & (SYN | ACK) == SYN {
            self.packet.key.mark(Field::TRAITS, traits::OPENING_SYN);
        }
        Some(())
    }

    pub fn icmp_type(&mut self, room: u32) -> Option<()> {
        if room != 0 {
            let kind: u8 = self.peek()?;
            self.packet.key.fill(Field::KIND, kind.into());
        }
        Some(())
    }

    /// UDP says how long the whole datagram is, unless it is a jumbogram.
    fn measure_datagram(&mut self) -> Option<()> {
        if let len @ 1.. = u16::from_be(self.peek::<Udp>()?.len) {
            let end = self.packet.headers + u32::from(len);
            self.packet.remainder = end.saturating_sub(self.envelope.len) as u16;
        }
        Some(())
    }
}
