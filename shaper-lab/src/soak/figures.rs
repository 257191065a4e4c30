//! What a soak has done, and how near it has come to each bound.

use std::{collections::BTreeMap, fmt};

#[derive(Default)]
pub struct Figures {
    pub seconds: u64,
    pub kills: u64,
    pub kills_in_a_start: u64,
    pub upgrades: u64,
    pub changes_acknowledged: u64,
    pub changes_refused: u64,
    pub changes_unanswered: u64,
    pub link_events: u64,
    pub full_disks: u64,
    pub packets_sent: u64,
    pub packets_arrived: u64,
    pub packets_bypassed: u64,
    /// For each limit, the largest ratio of what has arrived to what its bound allows.
    pub worst: BTreeMap<&'static str, f64>,
}

impl Figures {
    pub(super) fn hold_to_bound(&mut self, limit: &'static str, ratio: f64) {
        assert!(ratio <= 1.0, "`{limit}` has let {ratio:.6} times its bound pass");
        let worst = self.worst.entry(limit).or_default();
        *worst = worst.max(ratio);
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (name, count) in [
            ("seconds", self.seconds),
            ("kills", self.kills),
            ("  during a start", self.kills_in_a_start),
            ("upgrades", self.upgrades),
            ("changes acknowledged", self.changes_acknowledged),
            ("  refused on a full disk", self.changes_refused),
            ("  cut off by a kill", self.changes_unanswered),
            ("link events", self.link_events),
            ("full disks", self.full_disks),
            ("packets sent", self.packets_sent),
            ("  arrived", self.packets_arrived),
            ("  through a bypass", self.packets_bypassed),
        ] {
            writeln!(out, "{name:<26}{count:>10}")?;
        }
        writeln!(out, "worst ratio to the bound")?;
        self.worst.iter().try_for_each(|(limit, ratio)| writeln!(out, "  {limit:<24}{ratio:>10.3}"))
    }
}
