//! Exchanges messages with the kernel, and leaves its replies undecoded.
//!
//! The library builds every request. But its decoder drops a whole message if it dislikes one
//! attribute, such as an alias that is not UTF-8, and the device would then seem to be gone. So
//! readers pick the attributes that they need from [`Attributes`], and ignore all others.

use std::{cell::Cell, io};

use nix::libc::{MSG_PEEK, MSG_TRUNC};
use rtnetlink::{
    packet_core::{
        DefaultNla, Emitable, NLA_HEADER_SIZE, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR,
        NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkHeader, NetlinkMessage,
        NetlinkPayload, NetlinkSerializable, NlaBuffer, NlasIterator, parse_i32, parse_u32,
    },
    sys,
};

/// The most that the kernel puts into one datagram of a dump, unless a single message is longer.
const DATAGRAM_BYTES: usize = 32 << 10;
const DUMP_ATTEMPTS: usize = 10;

pub struct Socket {
    socket: sys::Socket,
    sequence: Cell<u32>,
}

pub struct Reply {
    pub kind: u16,
    pub payload: Vec<u8>,
    flags: u16,
    sequence: u32,
}

impl Socket {
    pub fn open(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        let mut socket = sys::Socket::new(protocol)?;
        socket.bind_auto()?;
        groups.iter().try_for_each(|group| socket.add_membership(*group))?;
        Ok(Self { socket, sequence: Cell::new(0) })
    }

    pub fn request(&self, message: impl NetlinkSerializable, flags: u16) -> io::Result<Vec<Reply>> {
        self.send(message, flags | NLM_F_ACK)?;
        Ok(self.replies()?.0)
    }

    /// A dump that meets a change may skip entries, so it is made again. If changes never pause,
    /// the result is all attempts in a row, and has most entries several times.
    pub fn dump(&self, message: impl NetlinkSerializable + Clone) -> io::Result<Vec<Reply>> {
        let mut attempts = Vec::new();
        for _ in 0..DUMP_ATTEMPTS {
            self.send(message.clone(), NLM_F_DUMP)?;
            match self.replies()? {
                (replies, flags) if flags & NLM_F_DUMP_INTR == 0 => return Ok(replies),
                (replies, _) => attempts.extend(replies),
            }
        }
        Ok(attempts)
    }

    pub fn send(&self, message: impl NetlinkSerializable, flags: u16) -> io::Result<()> {
        let sequence = self.sequence.get().wrapping_add(1);
        self.sequence.set(sequence);
        let mut request =
            NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(message));
        (request.header.flags, request.header.sequence_number) = (NLM_F_REQUEST | flags, sequence);
        self.socket.send(&encode(request), 0).map(drop)
    }

    /// Gives the replies to the last message, and every flag that the kernel has set on the way.
    pub fn replies(&self) -> io::Result<(Vec<Reply>, u16)> {
        let sequence = self.sequence.get();
        let (mut replies, mut flags) = (Vec::new(), 0);
        loop {
            for reply in self.receive()?.into_iter().filter(|reply| reply.sequence == sequence) {
                flags |= reply.flags;
                if matches!(reply.kind, NLMSG_DONE | NLMSG_ERROR) {
                    return reply.status().map(|()| (replies, flags));
                }
                replies.push(reply);
            }
        }
    }

    /// Waits for the next datagram.
    pub fn receive(&self) -> io::Result<Vec<Reply>> {
        let len = self.socket.recv(&mut Vec::new(), MSG_PEEK | MSG_TRUNC)?;
        let mut datagram = Vec::with_capacity(len.max(DATAGRAM_BYTES));
        self.socket.recv(&mut datagram, 0)?;
        split(&datagram)
    }
}

/// A request of a family that the library does not know.
#[derive(Clone)]
pub struct Plain {
    kind: u16,
    payload: Vec<u8>,
}

impl Plain {
    pub fn new(kind: u16, header: [u8; 4]) -> Self {
        Self { kind, payload: header.into() }
    }

    pub fn with(mut self, kind: u16, value: &[u8]) -> Self {
        let (attribute, start) = (DefaultNla::new(kind, value.into()), self.payload.len());
        self.payload.resize(start + attribute.buffer_len(), 0);
        attribute.emit(&mut self.payload[start..]);
        self
    }
}

impl NetlinkSerializable for Plain {
    fn message_type(&self) -> u16 {
        self.kind
    }

    fn buffer_len(&self) -> usize {
        self.payload.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.payload);
    }
}

impl Reply {
    /// The error number that ends an exchange.
    fn status(&self) -> io::Result<()> {
        match parse_i32(self.payload.get(..size_of::<i32>()).unwrap_or_default()) {
            Ok(0) => Ok(()),
            Ok(code) => Err(io::Error::from_raw_os_error(-code)),
            Err(error) => Err(io::Error::other(error)),
        }
    }
}

pub fn encode(mut message: NetlinkMessage<impl NetlinkSerializable>) -> Vec<u8> {
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

pub fn split(mut datagram: &[u8]) -> io::Result<Vec<Reply>> {
    let mut replies = Vec::new();
    while !datagram.is_empty() {
        let message = NetlinkBuffer::new_checked(datagram).map_err(io::Error::other)?;
        replies.push(Reply {
            kind: message.message_type(),
            payload: message.payload().into(),
            flags: message.flags(),
            sequence: message.sequence_number(),
        });
        let next = (message.length() as usize).next_multiple_of(4);
        datagram = datagram.get(next..).unwrap_or_default();
    }
    Ok(replies)
}

/// A run of attributes, or the value of one.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// Each attribute of a kind, with its header.
    pub fn whole(self, kind: u16) -> impl Iterator<Item = NlaBuffer<&'a [u8]>> {
        NlasIterator::new(self.0).map_while(Result::ok).filter(move |it| it.kind() == kind)
    }

    pub fn all(self, kind: u16) -> impl Iterator<Item = Self> {
        self.whole(kind).map(|attribute| {
            let end = attribute.length().into();
            Self(&attribute.into_inner()[NLA_HEADER_SIZE..end])
        })
    }

    pub fn get(self, kind: u16) -> Option<Self> {
        self.all(kind).next()
    }

    pub fn number(self, kind: u16) -> Option<u32> {
        parse_u32(self.get(kind)?.0).ok()
    }

    pub fn text(self) -> String {
        String::from_utf8_lossy(self.0.strip_suffix(b"\0").unwrap_or(self.0)).into_owned()
    }
}
