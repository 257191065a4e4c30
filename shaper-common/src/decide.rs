//! The path of a packet from its headers to its verdict.

use crate::{
    account::{Account, Remark, Tally, Verdict},
    bucket::{Bucket, Ticks},
    classify::{self, Match, Memo},
    flows::{Set, Tag, Vacancy},
    frame::Packet,
    image::{Entry, Header, Image, Plan},
    key::{Field, Key},
};

/// The clock and the memory that a decision runs on.
pub trait Machine {
    fn now(&self) -> Ticks;
    fn cpu(&self) -> u32;
    fn set(&self, tag: Tag) -> Option<&Set>;
    fn account(&self, index: u32) -> Option<&Account>;
    fn memo(&self, hash: u64) -> Option<&Memo>;
    /// An id that follows an interface's name when the interface is made again.
    fn interface_id(&self, index: u32) -> u32;

    /// Answers a question that no memo remembers. A machine may put that off by giving `None`.
    #[inline(always)]
    fn search(
        &self,
        image: impl Image,
        header: &Header,
        key: &Key,
        _question: u64,
    ) -> Option<Match> {
        Some(classify::search(image, header, key))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ruling {
    pub verdict: Verdict,
    /// The rule only observes, so the packet passes whatever the verdict.
    pub observed: bool,
}

impl Ruling {
    const PASS: Self = Self { verdict: Verdict::Pass, observed: false };

    #[inline(always)]
    pub fn passes(&self) -> bool {
        self.verdict == Verdict::Pass || self.observed
    }
}

/// Decides about a packet, charges it and counts it. `None` means that it has done none of that,
/// because the machine put the search off.
#[inline(always)]
pub fn decide(machine: &impl Machine, image: impl Image, packet: &Packet) -> Option<Ruling> {
    let header = image.header()?;
    if packet.notes & Packet::EXEMPT != 0 {
        return remark(machine, Remark::Exempt, packet);
    }
    let side = Side::of(machine, &image, header, &packet.key)?;
    if packet.notes & Packet::MALFORMED != 0 {
        remark(machine, Remark::Malformed, packet);
    }
    let Some(side) = side else {
        return remark(machine, Remark::Unmatched, packet);
    };

    let shared = side.plan.has(Plan::SUBSCRIBER);
    let account = machine.account(side.first_account + if shared { 0 } else { machine.cpu() })?;
    let count = |tally: &Tally| if shared { tally.add(packet) } else { tally.add_unshared(packet) };

    let verdict = if side.plan.has(Plan::POLICE) {
        Case { machine, header, side, account, packet }.police()?
    } else if side.plan.has(Plan::DROP) {
        Verdict::Denied
    } else {
        Verdict::Pass
    };
    let observed = verdict != Verdict::Pass && side.plan.has(Plan::OBSERVE);
    if observed {
        count(&account.would_drop);
    }
    count(&account.tallies[if observed { Verdict::Pass } else { verdict } as usize]);
    Some(Ruling { verdict, observed })
}

/// One direction of a rule, or a subscriber's download or upload.
#[derive(Clone, Copy, Debug)]
pub struct Side<'a> {
    pub entry: &'a Entry,
    pub index: u32,
    pub plan: &'a Plan,
    pub first_account: u32,
}

impl<'a> Side<'a> {
    /// The side that a packet matches, if any, unless the machine puts the search off.
    #[inline(always)]
    pub fn of(
        machine: &impl Machine,
        image: &'a impl Image,
        header: &'a Header,
        key: &Key,
    ) -> Option<Option<Self>> {
        let mut index = u32::from(key.is_egress());
        let mut entry = &header.catch_all[index as usize];
        if entry.id == 0 {
            let question = classify::question(header, key);
            let search = || machine.search(*image, header, key, question);
            let found = machine.memo(question)?.recall(question, search)?;
            if found == Match::NOTHING {
                return Some(None);
            }
            (entry, index) = (header.entries.get(image, found.entry())?, found.side());
        }
        Self::new(image, header, entry, index).map(Some)
    }

    #[inline(always)]
    pub fn new(
        image: &'a impl Image,
        header: &Header,
        entry: &'a Entry,
        index: u32,
    ) -> Option<Self> {
        let plan = header.plans.get(image, entry.plan + index)?;
        let stride = if plan.has(Plan::SUBSCRIBER) { 1 } else { header.cpus };
        Some(Self { entry, index, plan, first_account: entry.account + index * stride })
    }

    /// The packet's key with the interface named as flows name it.
    #[inline(always)]
    pub fn flow_of(&self, machine: &impl Machine, packet: &Key) -> Key {
        let mut key = *packet;
        if self.plan.scope.keeps(Field::INTERFACE) {
            let id = machine.interface_id(key.get(Field::INTERFACE) as u32);
            key.replace(Field::INTERFACE, id.into());
        }
        key
    }

    #[inline(always)]
    pub fn tag(&self, header: &Header, flow: &Key) -> Tag {
        let hash = header.secret.hash(flow, &self.plan.scope, self.entry.id ^ self.plan.scope_salt);
        Tag::new(hash, self.plan.has(Plan::OBSERVE))
    }
}

/// A packet that has found its rule.
struct Case<'a, M> {
    machine: &'a M,
    header: &'a Header,
    side: Side<'a>,
    /// This CPU's account of that side.
    account: &'a Account,
    packet: &'a Packet,
}

impl<'a, M: Machine> Case<'a, M> {
    #[inline(always)]
    fn police(&self) -> Option<Verdict> {
        let Self { machine, side, packet, .. } = *self;
        let own_bucket = || {
            let bucket = &machine.account(side.first_account)?.bucket;
            Some((bucket, bucket.tag.get()))
        };
        let now;
        let ((bucket, tag), refusal) = if side.plan.has(Plan::PER_FLOW) {
            let flow = side.flow_of(machine, &packet.key);
            let tag = side.tag(self.header, &flow);
            let set = machine.set(tag)?;
            let known = set.find(tag);
            now = machine.now();
            match known.ok_or(()).or_else(|()| self.enrol(set, tag, &flow, now)) {
                Ok(bucket) => ((bucket, tag.0), Verdict::Overflow),
                Err(Vacancy::Crowded) => (own_bucket()?, Verdict::TableFull),
                Err(_) => return Some(Verdict::Pass),
            }
        } else {
            now = machine.now();
            (own_bucket()?, Verdict::Overflow)
        };
        Some(if bucket.offer(tag, &side.plan.limits, packet, now) {
            Verdict::Pass
        } else {
            refusal
        })
    }

    /// Finds a slot for a new flow, or counts its packet as untracked.
    #[inline(always)]
    fn enrol(&self, set: &'a Set, tag: Tag, flow: &Key, now: Ticks) -> Result<&'a Bucket, Vacancy> {
        let vacancy = set.vacancy(tag, now, self.account.untracked.packets.get());
        if let Vacancy::Free(way) | Vacancy::Evict(way) = vacancy {
            if vacancy == Vacancy::Evict(way) {
                remark(self.machine, Remark::Evicted, self.packet);
            }
            let mut label = self.side.plan.scope.apply(flow);
            label.mark(Field::OWNER, self.side.entry.id & Field::OWNER.all_ones());
            if let Some(bucket) = set.claim(way, tag, &label) {
                return Ok(bucket);
            }
        }
        self.account.untracked.add_unshared(self.packet);
        Err(vacancy)
    }
}

/// Counts a packet for the host. None of this is a reason to drop it.
#[inline(always)]
fn remark(machine: &impl Machine, remark: Remark, packet: &Packet) -> Option<Ruling> {
    machine.account(machine.cpu())?.tallies[remark as usize].add_unshared(packet);
    Some(Ruling::PASS)
}
