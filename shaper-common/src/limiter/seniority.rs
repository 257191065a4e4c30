//! Ranks a source by how long a defended pool has known it.
//!
//! Each source has one word: who it is, when it was last seen, and how often. It counts *visits*,
//! which are the quarters of a second in which it has sent anything, so sending harder earns nothing.
//! Only one visit a second counts towards being established, so a flood fills the pool sooner than that.
//! All visits count towards being long-standing, so a few forged packets in advance do not earn that.
//!
//! A word is safe for a time that grows with the source's rank. Until then no other source can take
//! it, and a stranger that finds no room is not recorded. So a flood cannot wash a client out.

use crate::abi::{
    defence::{Rank, SourceSet},
    time::Ticks,
    word::{Word, unbounded},
};

/// From the top: bits of the source's hash, its visits in peacetime, the time of its last visit, bits
/// of that visit's ports, the seconds with such a visit, and its returns.
#[derive(Clone, Copy)]
struct Record(u64);

/// Time counts in steps of 268 ms here.
const STEP_SHIFT: u32 = 32;
const STEPS_A_SECOND: u64 = 4;
const TIME: u64 = (1 << 24) - 1;
const TAG: u64 = !0 << 42;
/// A visit counts as a return within 6.4 s, since a resolver tries again after 5.
const RETURNS_WITHIN: u64 = 24;
const REGULAR_FROM: u64 = 3;
const ESTABLISHED_FROM: u64 = 4;
const LONG_STANDING_FROM: u64 = 15;

impl Record {
    fn new(hash: u64, step: u64, ports: u64, [visits, seconds]: [u64; 2], returns: u64) -> Self {
        let counts = visits.min(LONG_STANDING_FROM) << 38
            | seconds.min(ESTABLISHED_FROM) << 3
            | returns.min(REGULAR_FROM);
        Self(unbounded(tag(hash) | (step & TIME) << 14 | (ports & 0xff) << 6 | counts))
    }

    fn returns(self) -> u64 {
        self.0 & 7
    }

    fn peacetime_visits(self) -> u64 {
        self.0 >> 38 & 15
    }

    fn peacetime_seconds(self) -> u64 {
        self.0 >> 3 & 7
    }

    fn is_established(self) -> bool {
        self.peacetime_seconds() >= ESTABLISHED_FROM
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
            _ if self.is_established() && self.peacetime_visits() >= LONG_STANDING_FROM => {
                Rank::LongStanding
            }
            _ if self.is_established() => Rank::Established,
            0 => Rank::Stranger,
            REGULAR_FROM.. => Rank::Regular,
            _ => Rank::Returning,
        }
    }

    /// For how many steps it has been free for the taking.
    fn overdue(self, step: u64) -> u64 {
        // A stranger's record outlasts the second after which TCP sends its SYN again.
        let safe_for = match self.returns() {
            _ if self.0 == 0 => return TIME,
            _ if self.is_established() => 2240,
            REGULAR_FROM.. => RETURNS_WITHIN,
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
        if let Some(word) = first.find(hash).or_else(|| second.find(hash)) {
            let seen = Record(word.get());
            let next = seen.after_visit(hash, step, ports, is_flooded);
            if next.0 != seen.0 && seen.0 & TAG == tag(hash) {
                word.replace(seen.0, next.0);
            }
            return next.rank();
        }
        let record = Record::new(hash, step, ports, [(!is_flooded).into(); 2], 0);
        if !first.admit(record, step) {
            second.admit(record, step);
        }
        Rank::Stranger
    }
}

impl SourceSet {
    fn find(&self, hash: u64) -> Option<&Word> {
        let way = self.0.iter().position(|word| word.get() & TAG == tag(hash))?;
        Some(&self.0[unbounded(way as u64) as usize % self.0.len()])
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
        let peacetime = match is_flooded {
            true if self.is_established() => [self.peacetime_visits(), ESTABLISHED_FROM],
            true => [0; 2],
            false => {
                let is_new_second = age > step % STEPS_A_SECOND;
                [self.peacetime_visits() + 1, self.peacetime_seconds() + u64::from(is_new_second)]
            }
        };
        Self::new(hash, step, ports, peacetime, returns)
    }
}
