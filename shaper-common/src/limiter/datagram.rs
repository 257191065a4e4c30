//! The table of datagrams: what the fragments of one have left for each other.
//!
//! A record is a few words in slots that lie in a row. Each word has a check of its own, so one that
//! is torn, or is another datagram's by now, is never believed.

use crate::{
    abi::{
        counters::Verdict,
        key::{Field, Key, Mask, scramble},
        state::FRAGMENT_SLOTS,
        time::Ticks,
    },
    classify::Metadata,
    machine::Machine,
    parse::Vni,
};

/// What became of the first fragment. From the top: bits of the rule's id, how many more fragments may
/// follow, whether it showed a tunnel's inner packet, the verdict, and the protocol and the ports.
#[derive(Clone, Copy)]
pub struct Fate(u64);

impl Fate {
    const FIELDS: u64 = Mask::FLOW.fields[0] & !Mask::ADDRESSES.fields[0];
    const VERDICT_SHIFT: u32 = Self::FIELDS.count_ones();
    const TUNNELLED: u64 = 16 << Self::VERDICT_SHIFT;
    const ONE_MORE: u64 = 2 * Self::TUNNELLED;
    const MORE: u64 = 127 * Self::ONE_MORE;
    const RULE: u64 = !(Self::MORE | (Self::ONE_MORE - 1));

    pub fn new(rule: u64, verdict: Verdict, is_tunnelled: bool, key: &Key) -> Self {
        let tunnelled = if is_tunnelled { Self::TUNNELLED } else { 0 };
        let verdict = (verdict as u64) << Self::VERDICT_SHIFT;
        Self(rule & Self::RULE | Self::MORE | tunnelled | verdict | key.fields[0] & Self::FIELDS)
    }

    pub fn verdict(self) -> Verdict {
        Verdict::from_number(((self.0 % Self::TUNNELLED) >> Self::VERDICT_SHIFT) as u32)
    }

    pub fn is_tunnelled(self) -> bool {
        self.0 & Self::TUNNELLED != 0
    }

    /// Gives a later fragment the protocol and the ports.
    pub fn complete(self, key: &mut Key) {
        key.fields[0] = key.fields[0] & !Self::FIELDS | self.0 & Self::FIELDS;
    }

    /// What it is once one more fragment has followed, if one may that has met this rule.
    pub fn followed_under(self, rule: u64) -> Option<Self> {
        let may_follow = (self.0 ^ rule) & Self::RULE == 0 && self.0 & Self::MORE != 0;
        may_follow.then(|| Self(self.0 - Self::ONE_MORE))
    }
}

/// Twenty bits that stand for a bucket or a rule.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Payer(u32);

impl Payer {
    pub const NOBODY: Self = Self(0);
    /// None of whom has paid in full.
    pub const SEVERAL: Self = Self(2);

    pub fn new(id: u64) -> Self {
        Self((scramble(id) >> 44) as u32 | 1)
    }
}

/// Who has been charged for the later fragments.
#[derive(Clone, Copy)]
pub struct Ledger {
    pub payer: Payer,
    /// The bytes that have passed, and how many more the payer's first fragment has announced.
    pub passed: u16,
    pub expected: u16,
}

impl Ledger {
    pub fn add_payer(&mut self, payer: Payer) {
        self.payer = if self.passed == 0 || self.payer == payer { payer } else { Payer::SEVERAL };
    }

    pub fn add_bytes(&mut self, bytes: u32) {
        self.passed = (u32::from(self.passed) + bytes).min(u16::MAX.into()) as u16;
        self.expected = u32::from(self.expected).saturating_sub(bytes) as u16;
    }
}

pub struct Datagram<'a, M> {
    machine: &'a M,
    hash: u64,
    /// The time, in twelve bits that count steps of 4.3 s.
    epoch: u64,
}

impl<'a, M: Machine> Datagram<'a, M> {
    /// The words of a record. The last five have a tunnel's inner packet.
    const FATE: u64 = 0;
    const LEDGER: u64 = 1;
    const ADDRESSES: u64 = 2;
    const REST: u64 = 6;

    const EPOCHS: u64 = 1 << 12;
    /// A receiver waits a minute at most for the rest of a datagram. Then its id may be used again.
    const LIFETIME: u64 = 15;

    pub fn new(machine: &'a M, hash: u64, now: Ticks) -> Self {
        Self { machine, hash, epoch: (now >> 36) % Self::EPOCHS }
    }

    pub fn fate(&self) -> Option<Fate> {
        self.read(Self::FATE).filter(|fate| *fate != 0 && !self.has_expired()).map(Fate)
    }

    pub fn set_fate(&self, fate: Fate) {
        self.write(Self::FATE, fate.0);
    }

    pub fn ledger(&self) -> Ledger {
        let word = self.read(Self::LEDGER).filter(|word| self.is_fresh(*word)).unwrap_or(0);
        Ledger {
            payer: Payer((word >> 44) as u32),
            passed: (word >> 28) as u16,
            expected: (word >> 12) as u16,
        }
    }

    pub fn set_ledger(&self, Ledger { payer, passed, expected }: Ledger) {
        if self.has_expired() {
            self.write(Self::FATE, 0);
        }
        let bytes = u64::from(passed) << 16 | u64::from(expected);
        self.write(Self::LEDGER, u64::from(payer.0) << 44 | bytes << 12 | self.epoch);
    }

    pub fn write_inner(&self, key: &Key, vni: Vni) {
        self.write(Self::ADDRESSES, key.src[0]);
        self.write(Self::ADDRESSES + 1, key.src[1]);
        self.write(Self::ADDRESSES + 2, key.dst[0]);
        self.write(Self::ADDRESSES + 3, key.dst[1]);
        self.write(Self::REST, vni.0 << 16 | key.get(Field::DSCP) << 8 | key.get(Field::FAMILY));
    }

    /// Changes nothing unless all of it is there.
    pub fn read_inner(&self, key: &mut Key, metadata: &mut Metadata) -> Option<()> {
        let rest = self.read(Self::REST)?;
        let src = [self.read(Self::ADDRESSES)?, self.read(Self::ADDRESSES + 1)?];
        let dst = [self.read(Self::ADDRESSES + 2)?, self.read(Self::ADDRESSES + 3)?];
        (key.src, key.dst) = (src, dst);
        key.replace(Field::DSCP, rest >> 8 & Field::DSCP.all_ones());
        key.replace(Field::FAMILY, rest & Field::FAMILY.all_ones());
        metadata.enter_tunnel(Some(Vni(rest >> 16)));
        Some(())
    }

    fn has_expired(&self) -> bool {
        self.read(Self::LEDGER).is_some_and(|word| !self.is_fresh(word))
    }

    /// Another CPU may have a later time.
    fn is_fresh(&self, ledger: u64) -> bool {
        (self.epoch + 1).wrapping_sub(ledger) % Self::EPOCHS <= Self::LIFETIME + 1
    }

    fn read(&self, word: u64) -> Option<u64> {
        let place = self.hash.wrapping_add(word);
        let slot = self.machine.fragments(place as u32 % FRAGMENT_SLOTS)?;
        let value = slot.value.get();
        (slot.check.get() ^ value == place).then_some(value)
    }

    fn write(&self, word: u64, value: u64) {
        let place = self.hash.wrapping_add(word);
        if let Some(slot) = self.machine.fragments(place as u32 % FRAGMENT_SLOTS) {
            slot.value.set(value);
            slot.check.set(place ^ value);
        }
    }
}
