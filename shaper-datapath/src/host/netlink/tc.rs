//! Qdiscs and filters, as the kernel lists them.

use std::io;

use nix::libc::{TCA_KIND, TCA_OPTIONS, TCA_STATS};
use rtnetlink::{
    packet_core::{DefaultNla, Emitable, NetlinkMessage, Parseable},
    packet_route::{
        RouteNetlinkMessage as Message,
        tc::{TcAttribute, TcHandle, TcHeader, TcMessage, TcStats},
    },
};

use super::socket::{self, Attributes};

const TCA_CHAIN: u16 = 11;
const TCA_BPF_NAME: u16 = 7;

/// Every shaper gives its filters this name.
pub const FILTER_NAME: &str = "shaper";

/// A qdisc or a filter.
#[derive(Clone, Debug)]
pub struct TcObject {
    pub header: TcHeader,
    pub kind: String,
    pub stats: Option<TcStats>,
    /// Packets start in the filters of chain 0.
    pub chain: u32,
    /// Only a `bpf` filter can have one.
    pub name: Option<String>,
    options: Option<DefaultNla>,
}

pub fn tc_message(device: u32, parent: TcHandle, handle: TcHandle, kind: &str) -> TcMessage {
    let header = TcHeader { index: device as i32, parent, handle, ..TcHeader::default() };
    TcMessage::from_parts(header, vec![TcAttribute::Kind(kind.into())])
}

impl TcObject {
    pub(super) fn parse(payload: &[u8]) -> io::Result<Self> {
        let header = TcHeader::parse(payload).map_err(io::Error::other)?;
        let attributes = Attributes(&payload[header.buffer_len()..]);
        let options = attributes.whole(TCA_OPTIONS).next().map(|it| DefaultNla::parse(&it));
        let kind = attributes.get(TCA_KIND).unwrap_or_default().text();
        let of_bpf = attributes.get(TCA_OPTIONS).filter(|_| kind == "bpf");
        Ok(Self {
            header,
            kind,
            chain: attributes.number(TCA_CHAIN).unwrap_or_default(),
            name: of_bpf.and_then(|options| options.get(TCA_BPF_NAME)).map(Attributes::text),
            stats: attributes.get(TCA_STATS).and_then(|stats| TcStats::parse(stats.0).ok()),
            options: options.transpose().map_err(io::Error::other)?,
        })
    }

    /// Whether it is a filter of this daemon or of another.
    pub fn is_shapers(&self) -> bool {
        self.name.as_deref() == Some(FILTER_NAME)
    }

    /// The body of a request to delete it.
    pub fn address(&self) -> TcMessage {
        TcMessage::from_parts(self.header.clone(), Vec::new())
    }

    /// The body of a request for a qdisc like this one.
    pub fn replica(&self) -> TcMessage {
        let TcHeader { index, parent, handle, .. } = self.header;
        let mut qdisc = tc_message(index as u32, parent, handle, &self.kind);
        qdisc.attributes.extend(self.options.clone().map(TcAttribute::Other));
        qdisc
    }

    /// A qdisc as a whole netlink message.
    pub fn to_bytes(&self) -> Vec<u8> {
        socket::encode(NetlinkMessage::from(Message::NewQueueDiscipline(self.replica())))
    }

    /// `None` for no bytes.
    pub fn from_bytes(bytes: &[u8]) -> io::Result<Option<Self>> {
        socket::split(bytes)?.first().map(|message| Self::parse(&message.payload)).transpose()
    }
}
