//! A signature as a flow specification (RFC 8955 and 8956), in the words of ExaBGP.

use std::fmt;

use shaper_common::parse::Segment;
use shaper_engine::report::attacks::SignatureReport;
use shaper_policy::syntax::headers::FLAG_NAMES;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// All that it matches, but for the length.
    conditions: String,
    lengths: [u32; 2],
}

impl Route {
    /// There is none without a destination, since a provider takes routes only for a customer's own.
    pub fn of(signature: &SignatureReport) -> Option<Self> {
        let dst = signature.dst?.0;
        let protocol = if dst.addr().is_ipv6() { "next-header" } else { "protocol" };
        let conditions = [
            Some(format!("destination {dst}")),
            signature.src.map(|it| format!("source {}", it.0)),
            signature.proto.map(|it| format!("{protocol} ={}", it.0)),
            signature.sport.map(|it| format!("source-port ={it}")),
            signature.dport.map(|it| format!("destination-port ={it}")),
            signature.icmp_type.map(|it| format!("icmp-type ={it}")),
            match signature.tcp_flags {
                Some(flags) => Some(tcp_flags(flags, 0x3f)),
                None => {
                    signature.tcp_syn.then(|| tcp_flags(Segment::SYN, Segment::SYN | Segment::ACK))
                }
            },
            signature.fragment.then(|| "fragment is-fragment".into()),
        ];
        let conditions = Vec::from_iter(conditions.into_iter().flatten()).join("; ");
        Some(Self { conditions, lengths: signature.ip_size })
    }

    /// Whether they differ only in their lengths, and share some of those.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.conditions == other.conditions
            && self.lengths[0] <= other.lengths[1]
            && other.lengths[0] <= self.lengths[1]
    }

    pub fn includes(&self, other: &Self) -> bool {
        self.overlaps(other) && self.widened(other) == *self
    }

    /// It then matches all that either did.
    pub fn widened(&self, other: &Self) -> Self {
        let lengths =
            [self.lengths[0].min(other.lengths[0]), self.lengths[1].max(other.lengths[1])];
        Self { lengths, ..self.clone() }
    }
}

/// Asks for each flag in `mask` to be as in `flags`.
fn tcp_flags(flags: u8, mask: u8) -> String {
    let asked = (0..).zip(FLAG_NAMES).filter(|(bit, _)| mask >> bit & 1 != 0);
    let terms = asked.map(|(bit, name)| {
        let name = match name {
            "psh" => "push",
            "urg" => "urgent",
            name => name,
        };
        format!("{}{name}", if flags >> bit & 1 != 0 { "" } else { "!" })
    });
    format!("tcp-flags [ {} ]", Vec::from_iter(terms).join("&"))
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let length = match self.lengths {
            [shortest, longest] if shortest == longest => format!("={shortest}"),
            [shortest, longest] => format!(">={shortest}&<={longest}"),
        };
        let conditions = &self.conditions;
        write!(
            f,
            "flow route {{ match {{ {conditions}; packet-length {length}; }} then {{ discard; }} }}"
        )
    }
}
