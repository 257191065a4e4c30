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
    fn set(&self, index: u32) -> Option<&Set>;
    fn account(&self, index: u32) -> Option<&Account>;
    fn memo(&self, index: u32) -> Option<&Memo>;
    /// An id that follows an interface's name when the interface is made again.
    fn interface_id(&self, index: u32) -> u32;
}

/// Decides about a packet, charges it and counts it. `None` means that the maps do not fit the
/// image, which the daemon never lets happen.
#[inline(always)]
pub fn decide(machine: &impl Machine, image: impl Image, packet: &Packet) -> Option<Verdict> {
    let header = image.header()?;
    if packet.notes & Packet::EXEMPT != 0 {
        return remark(machine, Remark::Exempt, packet);
    }
    if packet.notes & Packet::MALFORMED != 0 {
        remark(machine, Remark::Malformed, packet);
    }
    let Some(side) = Side::of(machine, &image, header, &packet.key) else {
        return remark(machine, Remark::Unmatched, packet);
    };

    let shared = side.plan.has(Plan::SUBSCRIBER);
    let account = machine.account(side.first_account + if shared { 0 } else { machine.cpu() })?;
    let count = |tally: &Tally| if shared { tally.add(packet) } else { tally.add_unshared(packet) };

    let mut verdict = if side.plan.has(Plan::POLICE) {
        police(machine, header, &side, account, packet)?
    } else if side.plan.has(Plan::DROP) {
        Verdict::Denied
    } else {
        Verdict::Pass
    };
    if verdict != Verdict::Pass && side.plan.has(Plan::OBSERVE) {
        count(&account.would_drop);
        verdict = Verdict::Pass;
    }
    count(&account.tallies[verdict as usize]);
    Some(verdict)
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
    /// The side that a packet matches.
    #[inline(always)]
    pub fn of(
        machine: &impl Machine,
        image: &'a impl Image,
        header: &'a Header,
        key: &Key,
    ) -> Option<Self> {
        let mut index = u32::from(key.is_egress());
        let mut entry = &header.catch_all[index as usize];
        if entry.id == 0 {
            let hash = header.secret.hash(key, &header.tested, header.memo_salt);
            let memo = machine.memo(hash as u32 & header.memo_mask)?;
            let found = memo.recall(hash, || classify::search(*image, header, key));
            if found == Match::NOTHING {
                return None;
            }
            (entry, index) = (header.entries.get(image, found.entry())?, found.side());
        }
        Self::new(image, header, entry, index)
    }

    #[inline(always)]
    pub fn new(image: &'a impl Image, header: &Header, entry: &'a Entry, index: u32) -> Option<Self> {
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

#[inline(always)]
fn police(
    machine: &impl Machine,
    header: &Header,
    side: &Side,
    account: &Account,
    packet: &Packet,
) -> Option<Verdict> {
    let own_bucket = || {
        let bucket = &machine.account(side.first_account)?.bucket;
        Some((bucket, bucket.tag.get()))
    };
    let now;
    let ((bucket, tag), refusal) = if side.plan.has(Plan::PER_FLOW) {
        let flow = side.flow_of(machine, &packet.key);
        let tag = side.tag(header, &flow);
        let set = machine.set(tag.set_among(header.sets))?;
        let known = set.find(tag);
        now = machine.now();
        match known.ok_or(()).or_else(|()| enrol(machine, set, tag, side, &flow, account, packet, now)) {
            Ok(bucket) => ((bucket, tag.0), Verdict::Overflow),
            Err(Vacancy::Crowded) => (own_bucket()?, Verdict::TableFull),
            Err(_) => return Some(Verdict::Pass),
        }
    } else {
        now = machine.now();
        (own_bucket()?, Verdict::Overflow)
    };
    Some(if bucket.offer(tag, &side.plan.limits, packet, now) { Verdict::Pass } else { refusal })
}

/// Finds a slot for a new flow, or counts its packet as untracked.
#[inline(always)]
#[expect(clippy::too_many_arguments)]
fn enrol<'a>(
    machine: &impl Machine,
    set: &'a Set,
    tag: Tag,
    side: &Side,
    flow: &Key,
    account: &Account,
    packet: &Packet,
    now: Ticks,
) -> Result<&'a Bucket, Vacancy> {
    let vacancy = set.vacancy(tag, now, account.untracked.packets.get());
    if let Vacancy::Free(way) | Vacancy::Evict(way) = vacancy {
        if vacancy == Vacancy::Evict(way) {
            remark(machine, Remark::Evicted, packet);
        }
        let mut label = side.plan.scope.apply(flow);
        label.mark(Field::OWNER, side.entry.account.into());
        if let Some(bucket) = set.claim(way, tag, &label) {
            return Ok(bucket);
        }
    }
    account.untracked.add_unshared(packet);
    Err(vacancy)
}

/// Counts a packet for the host. None of this is a reason to drop it.
#[inline(always)]
fn remark(machine: &impl Machine, remark: Remark, packet: &Packet) -> Option<Verdict> {
    machine.account(machine.cpu())?.tallies[remark as usize].add_unshared(packet);
    Some(Verdict::Pass)
}
