//! What gets a bucket of its own.

use std::fmt;

use shaper_common::abi::{
    compiled_policy::CompiledAction,
    key::{Field, Mask},
};

use crate::syntax::{
    fields::Fields,
    problems::{Fault, fault},
    ranges::{halves, prefix_mask},
    values::Per,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    /// The parts of a key, sorted. `Flow` is expanded into its five parts, and `All` into none.
    pub parts: Vec<Per>,
    pub prefix4: u32,
    pub prefix6: u32,
}

impl Scope {
    pub const ALL: Self = Self { parts: Vec::new(), prefix4: 32, prefix6: 128 };
    const FLOW: [Per; 5] = [Per::Src, Per::Dst, Per::Sport, Per::Dport, Per::Proto];

    pub fn new(fields: &Fields) -> Result<Self, Fault> {
        let mut parts = match fields.per.as_ref().map(|list| list.0.as_slice()) {
            // A limit on a service is meant for all its traffic together.
            None if fields.cgroup.is_some() || fields.unit.is_some() => Vec::new(),
            None => vec![Per::Flow],
            Some([Per::All]) => Vec::new(),
            Some([]) => fault!("per", "`per` is empty: write `all` for one bucket"),
            Some(parts) if parts.contains(&Per::All) => {
                fault!("per", "`all` means one bucket, and goes with no other key");
            }
            Some(parts) => parts.to_vec(),
        };
        if parts.contains(&Per::Flow) {
            parts.retain(|part| *part != Per::Flow);
            parts.extend(Self::FLOW);
        }
        parts.sort();
        parts.dedup();
        // Interface, VNI and cgroup share one field of a key.
        if let [.., one @ (Per::Interface | Per::Vni), other] = parts[..] {
            fault!("per", "`per` takes `{one}` or `{other}`, but not both");
        }
        Ok(Self {
            parts,
            prefix4: fields.prefix4.map_or(Self::ALL.prefix4, |bits| bits.0),
            prefix6: fields.prefix6.map_or(Self::ALL.prefix6, |bits| bits.0),
        })
    }

    /// Whether each bucket has the packets of one flow only.
    pub fn is_one_flow(&self) -> bool {
        let is_whole = (self.prefix4, self.prefix6) == (Self::ALL.prefix4, Self::ALL.prefix6);
        is_whole && Self::FLOW.iter().all(|part| self.parts.contains(part))
    }

    /// The flags that this scope needs in a [`CompiledAction`].
    pub fn flags(&self) -> u32 {
        match self.parts.last() {
            None => 0,
            Some(Per::Vni) => CompiledAction::PER_FLOW | CompiledAction::PER_VNI,
            Some(Per::Cgroup) => CompiledAction::PER_FLOW | CompiledAction::PER_CGROUP,
            Some(_) => CompiledAction::PER_FLOW,
        }
    }

    pub fn mask(&self) -> Mask {
        let ([v4, _], v6) = (halves(prefix_mask(self.prefix4)), halves(prefix_mask(self.prefix6)));
        let mut mask = Mask::default();
        for part in &self.parts {
            match part {
                Per::Src => (mask.v4, mask.src6) = (mask.v4 | v4, v6),
                Per::Dst => (mask.v4, mask.dst6) = (mask.v4 | v4 >> 32, v6),
                Per::Vni => mask.keep(Field::HAS_VNI),
                _ => {}
            }
            mask.keep(match part {
                Per::Src | Per::Dst | Per::Flow | Per::All => Field::FAMILY,
                Per::Sport => Field::SPORT,
                Per::Dport => Field::DPORT,
                Per::Proto => Field::PROTO,
                Per::Vlan => Field::VLAN,
                Per::Interface | Per::Vni | Per::Cgroup => Field::INTERFACE,
            });
        }
        mask
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let names: Vec<_> = self.parts.iter().map(Per::to_string).collect();
        match self.parts.as_slice() {
            [] => return write!(f, "one bucket for all"),
            parts if parts == Self::FLOW => write!(f, "a bucket per flow ({})", names.join(", "))?,
            _ => write!(f, "a bucket per {}", names.join(" + "))?,
        }
        let has_address = self.parts.iter().any(|part| matches!(part, Per::Src | Per::Dst));
        if has_address && (self.prefix4, self.prefix6) != (Self::ALL.prefix4, Self::ALL.prefix6) {
            write!(f, ", by /{} and /{}", self.prefix4, self.prefix6)?;
        }
        Ok(())
    }
}
