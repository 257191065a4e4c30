//! The floods that defended pools have met, and what those pools have learned.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use shaper_common::abi::counters::HostCounter;
use shaper_policy::syntax::{
    fields::Fields,
    headers::{IcmpType, TcpFlags},
    values::{List, Net, Proto, Span, Switch, Value},
};

use super::Count;
use crate::view::View;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Attacks {
    pub attacks: Vec<Attack>,
    /// How many older ones are stored.
    #[serde(default)]
    pub more: u64,
}

/// It is stored as JSON, so a new field needs a default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Attack {
    pub id: u64,
    pub pool: String,
    pub direction: String,
    pub active: bool,
    /// Its rules only observe, so nothing was dropped.
    pub observe: bool,
    pub started_at: Timestamp,
    /// When it was last seen.
    pub ended_at: Timestamp,
    pub seconds: f64,
    /// All of `signatures`, in words.
    pub signature: String,
    /// What most of it has been, the heaviest first.
    pub signatures: Vec<SignatureReport>,
    pub victims: Vec<Party>,
    pub sources: Vec<Party>,
    /// The unproven traffic that flooded limits have met, and the means of that.
    pub offered: Count,
    pub packets_per_second: f64,
    pub bytes_per_second: f64,
    pub peak_packets_per_second: f64,
    pub peak_bytes_per_second: f64,
    /// What the pool and the shared limits below it have dropped, or would have.
    pub dropped: Count,
    pub would_drop: Count,
    pub clients: Clients,
    /// While it is active: what it sends in a second now, and what that looks like.
    pub present: Count,
    pub present_signatures: Vec<SignatureReport>,
}

/// The proven traffic during an attack.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Clients {
    pub offered: Count,
    pub lost: Count,
}

/// An address or a prefix, with its part of a flood.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Party {
    pub address: Net,
    pub share: f64,
}

/// What a part of a flood has in common. A field that is missing varies.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SignatureReport {
    pub src: Option<Net>,
    pub dst: Option<Net>,
    pub proto: Option<Proto>,
    pub sport: Option<u16>,
    pub dport: Option<u16>,
    pub tcp_syn: bool,
    /// The byte of the header.
    pub tcp_flags: Option<u8>,
    pub icmp_type: Option<u8>,
    pub ttl: Option<u8>,
    pub fragment: bool,
    /// The shortest and the longest frame, and the same for the IP packet in it.
    pub size: [u32; 2],
    pub ip_size: [u32; 2],
    /// Whether sources send more than once, which spoofed ones mostly do not.
    pub sources_repeat: bool,
    /// Its part of the flood.
    pub share: f64,
    /// The part of the proven traffic that a filter with this signature would stop.
    pub clients_share: f64,
}

/// What one side of a pool with no rate takes for normal. Its limits count unproven packets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Learned {
    pub pool: String,
    pub direction: String,
    pub normal_packets_per_second: f64,
    pub limit_packets_per_second: f64,
    pub limit_for_each_prefix: f64,
    pub limit_for_each_address: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DefenceStatus {
    pub learned: Vec<Learned>,
    /// Why the last save of attacks, or of what was learned, has failed.
    pub save_error: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Challenges {
    pub sent: u64,
    pub answered: u64,
}

impl Challenges {
    pub fn read(view: &View) -> Self {
        let [sent, answered] =
            [HostCounter::Challenge, HostCounter::Proof].map(|it| view.host_count(it).packets);
        Self { sent, answered }
    }
}

/// To two decimals.
pub fn rounded(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}

impl Attack {
    pub fn new(pool: &str, direction: &str, started_at: Timestamp) -> Self {
        let (pool, direction) = (pool.into(), direction.into());
        Self { pool, direction, active: true, started_at, ..Self::default() }
    }

    pub fn describe(&mut self, signatures: Vec<SignatureReport>) {
        self.signature = match &signatures[..] {
            [] => "nothing in common".into(),
            all => Vec::from_iter(all.iter().map(ToString::to_string)).join("; "),
        };
        self.signatures = signatures;
    }

    pub fn end(&mut self) {
        (self.active, self.present, self.present_signatures) = Default::default();
    }
}

impl SignatureReport {
    /// Those of a rule that takes its packets.
    pub fn conditions(&self) -> Fields {
        fn one<T>(value: T) -> List<T> {
            List(vec![value])
        }
        fn point<const MAX: u32>(value: impl Into<u32> + Copy) -> List<Span<MAX>> {
            one(Span { first: value.into(), last: value.into() })
        }
        let [first, last] = self.size.map(|it| it.min(u16::MAX.into()));
        Fields {
            src: self.src.map(one),
            dst: self.dst.map(one),
            proto: self.proto.map(one),
            sport: self.sport.map(point),
            dport: self.dport.map(point),
            tcp_syn: (self.tcp_syn && self.tcp_flags.is_none()).then_some(Switch(true)),
            tcp_flags: self.tcp_flags.map(TcpFlags::exactly),
            icmp_type: self.icmp_type.map(|it| one(IcmpType([Some(it); 2]))),
            ttl: self.ttl.map(point),
            fragment: self.fragment.then_some(Switch(true)),
            length: Some(one(Span { first, last })),
            ..Fields::default()
        }
    }
}

impl fmt::Display for SignatureReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let flags = self.tcp_flags.map(|it| TcpFlags::exactly(it).write());
        let flags = flags.as_ref().and_then(|it| it.as_str()).map(|it| it.trim_start_matches('='));
        let words = [
            self.proto.map(|it| it.to_string()),
            if self.tcp_syn { Some("SYN".into()) } else { flags.map(|it| format!("flags {it}")) },
            self.icmp_type.map(|it| format!("type {it}")),
            self.fragment.then(|| "fragments".into()),
            self.src.map(|it| format!("src {it}")),
            self.sport.map(|it| format!("sport {it}")),
            self.dst.map(|it| format!("dst {it}")),
            self.dport.map(|it| format!("dport {it}")),
        ];
        let size = match self.size {
            [shortest, longest] if shortest == longest => format!("{shortest} B"),
            [shortest, longest] => format!("{shortest}-{longest} B"),
        };
        let sources = if self.sources_repeat { "sources that repeat" } else { "ever new sources" };
        write!(
            f,
            "{}, {sources}",
            Vec::from_iter(words.into_iter().flatten().chain([size])).join(" ")
        )
    }
}
