//! The floods that defended pools have met.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use shaper_policy::syntax::values::{Net, Proto};

use super::Count;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Attacks {
    pub attacks: Vec<Attack>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Attack {
    pub pool: String,
    pub direction: String,
    pub active: bool,
    pub started_at: Timestamp,
    pub seconds: f64,
    /// All of `signatures`, in words.
    pub signature: String,
    /// The heaviest first.
    pub signatures: Vec<SignatureReport>,
    /// What sources that were not there before have sent, and the means of that.
    pub offered: Count,
    pub packets_per_second: f64,
    pub bytes_per_second: f64,
    pub peak_packets_per_second: f64,
    /// What the pool has dropped.
    pub dropped: Count,
}

/// What a part of a flood has in common. A field that is missing varies.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SignatureReport {
    pub src: Option<Net>,
    pub dst: Option<Net>,
    pub proto: Option<Proto>,
    pub sport: Option<u64>,
    pub dport: Option<u64>,
    pub tcp_syn: bool,
    pub fragment: bool,
    /// The shortest and the longest frame.
    pub size: [u32; 2],
    /// Whether sources send more than once, which spoofed ones mostly do not.
    pub sources_repeat: bool,
    /// Its part of the flood.
    pub share: f64,
}

impl Attack {
    pub fn new(pool: &str, direction: &str, started_at: Timestamp) -> Self {
        let (pool, direction, signature) =
            (pool.into(), direction.into(), "nothing in common".into());
        Self { pool, direction, active: true, started_at, signature, ..Self::default() }
    }

    pub fn measure(&mut self, offered: Count, dropped: Count, seconds: f64) {
        [self.packets_per_second, self.bytes_per_second] =
            [offered.packets, offered.bytes].map(|it| (it as f64 / seconds).round());
        (self.offered, self.dropped, self.seconds) =
            (offered, dropped, (seconds * 100.0).round() / 100.0);
    }

    pub fn describe(&mut self, signatures: Vec<SignatureReport>) {
        self.signature = Vec::from_iter(signatures.iter().map(ToString::to_string)).join("; ");
        self.signatures = signatures;
    }
}

impl fmt::Display for SignatureReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let words = [
            self.proto.map(|it| it.to_string()),
            self.tcp_syn.then(|| "SYN".into()),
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
