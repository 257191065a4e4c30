//! Ranks a source by how long a defended pool has known it.
//!
//! Each source has one word: who it is, when it was last seen, and how often. It counts *visits*,
//! which are the quarters of a second in which it has sent anything, so sending harder earns nothing.
//! Only one visit a second counts towards being established, so a flood fills the pool sooner than that.
//!
//! A word is safe for a time that grows with the source's rank. Until then no other source can take
//! it, and a stranger that finds no room is not recorded. So a flood cannot wash a client out.

use crate::abi::{
    defence::{Rank, SourceSet},
    time::Ticks,
    word::unbounded,
};

/// From the top: bits of the source's hash, the time of its last visit, bits of that visit's ports,
/// its visits in calm times, and its returns.
#[derive(Clone, Copy)]
struct Record(u64);

/// Time counts in steps of 268 ms here.
const STEP_SHIFT: u32 = 32;
const STEPS_A_SECOND: u64 = 4;
const TIME: u64 = (1 << 28) - 1;
const TAG: u64 = !0 << 42;
/// A visit counts as a return within 6.4 s, since a resolver tries again after 5.
const RETURNS_WITHIN: u64 = 24;
const REGULAR_FROM: u64 = 3;
const ESTABLISHED_FROM: u64 = 4;

impl Record {
    fn new(hash: u64, step: u64, ports: u64, calm_visits: u64, returns: u64) -> Self {
        let counts = calm_visits.min(ESTABLISHED_FROM) << 3 | returns.min(REGULAR_FROM);
        Self(tag(hash) | (step & TIME) << 14 | (ports & 0xff) << 6 | counts)
    }

    fn returns(self) -> u64 {
        self.0 & 7
    }

    fn calm_visits(self) -> u64 {
        self.0 >> 3 & 7
    }

    fn has_ports(self, ports: u64) -> bool {
        (self.0 >> 6 ^ ports) & 0xff == 0
    }

    /// Another CPU's clock may be one step ahead.
    fn age(self, step: u64) -> u64 {
        ((step + 1).wrapping_sub(self.0 >> 14) & TIME).saturating_sub(1)
    }

    fn rank(self) -> Rank {
        match self.returns() {
            _ if self.calm_visits() >= ESTABLISHED_FROM => Rank::Established,
            0 => Rank::Stranger,
            REGULAR_FROM.. => Rank::Regular,
            _ => Rank::Returning,
        }
    }

    /// For how many steps it has been free for the taking.
    fn overdue(self, step: u64) -> u64 {
        // A stranger's record outlasts the second after which TCP sends its SYN again.
        let safe_for = match self.rank() {
            _ if self.0 == 0 => return TIME,
            Rank::Established => 2240,
            Rank::Regular => RETURNS_WITHIN,
            _ => 4,
        };
        self.age(step).saturating_sub(safe_for)
    }
}

/// Never zero. The upper half of the hash has chosen the set.
fn tag(hash: u64) -> u64 {
    (hash | 1) << 42
}

/// The words that a source may take. One set alone would by chance have no room for some clients,
/// even in a table that is mostly empty.
pub struct SetPair<'a>(pub [&'a SourceSet; 2]);

impl SetPair<'_> {
    /// Notes a packet, and gives its source's rank. Of two CPUs that write one word, one is ignored.
    pub fn visit(&self, hash: u64, ports: u64, is_flooded: bool, now: Ticks) -> Rank {
        let (step, [first, second]) = (now >> STEP_SHIFT, self.0);
        // One loop for both would not be unrolled, and the verifier could not tell where it ends.
        if let Some(rank) = first.revisit(hash, step, ports, is_flooded) {
            return rank;
        }
        if let Some(rank) = second.revisit(hash, step, ports, is_flooded) {
            return rank;
        }
        let record = Record::new(hash, step, ports, (!is_flooded).into(), 0);
        if !first.admit(record, step) {
            second.admit(record, step);
        }
        Rank::Stranger
    }
}

impl SourceSet {
    fn revisit(&self, hash: u64, step: u64, ports: u64, is_flooded: bool) -> Option<Rank> {
        for word in &self.0 {
            let seen = Record(word.get());
            if seen.0 & TAG == tag(hash) {
                let next = seen.after_visit(hash, step, ports, is_flooded);
                if next.0 != seen.0 {
                    word.replace(seen.0, next.0);
                }
                return Some(next.rank());
            }
        }
        None
    }

    /// Takes the word that has been free the longest, and tells whether it could.
    fn admit(&self, record: Record, step: u64) -> bool {
        let (mut victim, mut victims_word, mut longest) = (0, 0, 0);
        for (way, word) in self.0.iter().enumerate() {
            let seen = Record(word.get());
            let overdue = unbounded(seen.overdue(step));
            if overdue > longest {
                (victim, victims_word, longest) = (way, seen.0, overdue);
            }
        }
        let victim = unbounded(victim as u64) as usize % self.0.len();
        unbounded(longest) > 0 && self.0[victim].replace(victims_word, record.0)
    }
}

impl Record {
    fn after_visit(self, hash: u64, step: u64, ports: u64, is_flooded: bool) -> Self {
        let age = self.age(step);
        let returns = match age {
            0 => return self,
            _ if age > RETURNS_WITHIN => 0,
            _ if self.has_ports(ports) => REGULAR_FROM,
            _ => self.returns() + 1,
        };
        // A newcomer starts over with each flood, so one that comes in pulses never gets established.
        let starts_over = is_flooded && self.rank() != Rank::Established;
        let calm_visits = self.calm_visits() + u64::from(age > step % STEPS_A_SECOND);
        Self::new(hash, step, ports, if starts_over { 0 } else { calm_visits }, returns)
    }
}
