//! The path of a packet from its headers to its verdict.

use bytemuck::{Pod, Zeroable};

use crate::{
    abi::{
        compiled_policy::{CompiledAction, CompiledEntry, Header, Image},
        counters::{Account, HostCounter, Verdict},
        key::{Field, Key},
        tally::Tally,
        time::Ticks,
    },
    classify::{self, Match, MatchCache},
    flows::{Set, Tag},
    meter::Meter,
    parse::Packet,
    quota::QuotaSet,
};

/// The clock and the memory that a decision runs on.
pub trait Machine {
    /// Without them a rule with [`CompiledAction::STAGED`] only polices, and the program is much smaller.
    const HAS_STAGES: bool = true;

    fn now(&self) -> Ticks;
    fn cpu(&self) -> u32;
    fn set(&self, tag: Tag) -> Option<&Set>;
    fn account(&self, index: u32) -> Option<&Account>;
    fn memo(&self, hash: u64) -> Option<&MatchCache>;
    fn shelf(&self, order: u32, index: u32) -> Option<&QuotaSet>;
    /// An id that follows an interface's name when the interface is made again.
    fn interface_id(&self, index: u32) -> u32;

    /// A cheaper time, which is never later than `now`.
    #[inline(always)]
    fn lately(&self) -> Ticks {
        self.now()
    }

    #[inline(always)]
    fn notify(&self, _topic: Topic, _notice: impl FnOnce() -> Notice) {}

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
pub enum Topic {
    Limited,
    Shedding,
    QuotaLow,
    QuotaSpent,
}

impl Topic {
    pub const ALL: [Self; 4] = [Self::Limited, Self::Shedding, Self::QuotaLow, Self::QuotaSpent];
}

/// Something that the daemon would like to hear of, with the packet that brought it about.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Notice {
    pub topic: u32,
    pub side: u32,
    /// The id of a rule or subscriber, or the first account of a pool.
    pub subject: u64,
    pub key: Key,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ruling {
    pub verdict: Verdict,
    /// The rule only observes, so the packet passes whatever the verdict.
    pub observed: bool,
    /// It is to carry an ECN mark.
    pub mark: bool,
    /// When it is to leave; zero unless its rule delays.
    pub departure: Ticks,
}

impl From<Verdict> for Ruling {
    #[inline(always)]
    fn from(verdict: Verdict) -> Self {
        Self { verdict, observed: false, mark: false, departure: 0 }
    }
}

impl Ruling {
    #[inline(always)]
    pub fn passes(&self) -> bool {
        self.verdict == Verdict::Pass || self.observed
    }
}

/// Decides about a packet, charges it and counts it. `None` means that it has done none of that,
/// because the machine put the search off.
#[inline(always)]
pub fn decide<M: Machine>(machine: &M, image: impl Image, packet: &Packet) -> Option<Ruling> {
    let header = image.header()?;
    if packet.notes & Packet::EXEMPT != 0 {
        return remark(machine, HostCounter::Exempt, packet);
    }
    let Some(side) = Side::of(machine, &image, header, &packet.key)? else {
        remark_if_malformed(machine, packet);
        return remark(machine, HostCounter::Unmatched, packet);
    };
    remark_if_malformed(machine, packet);

    // One kind of pointer to the plan, and not two, halves what there is to verify of the stages.
    let side =
        if M::HAS_STAGES { Side::new(&image, header, &side.entry, side.index)? } else { side };
    let shared = side.plan.has(CompiledAction::SUBSCRIBER);
    let account = machine.account(side.first_account + if shared { 0 } else { machine.cpu() })?;
    let count = |tally: &Tally| if shared { tally.add(packet) } else { tally.add_unshared(packet) };

    let meter = Meter { machine, header, side, account, packet, now: 0.into() };
    let mut ruling = if M::HAS_STAGES && side.plan.has(CompiledAction::STAGED) {
        meter.staged(header.stages.get(&image, side.plan.stages)?)
    } else if side.plan.limits.rate.capacity != 0 {
        meter.plain().into()
    } else {
        Ruling::from(if side.plan.has(CompiledAction::DROP) {
            Verdict::Denied
        } else {
            Verdict::Pass
        })
    };
    ruling.observed = ruling.verdict != Verdict::Pass && side.plan.has(CompiledAction::OBSERVE);
    if ruling.observed {
        count(&account.would_drop);
    } else if ruling.mark {
        count(&account.marked);
    }
    count(&account.tallies[if ruling.observed { Verdict::Pass } else { ruling.verdict } as usize]);
    Some(ruling)
}

/// One direction of a rule, or a subscriber's download or upload.
#[derive(Clone, Copy, Debug)]
pub struct Side<'a> {
    pub entry: CompiledEntry,
    pub index: u32,
    pub plan: &'a CompiledAction,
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
        let index = usize::from(key.is_egress());
        if header.catch_all[index].id != 0 {
            return Some(Some(Self::with(
                header,
                &header.catch_all[index],
                index as u32,
                &header.catch_all_plans[index],
            )));
        }
        let question = classify::question(header, key);
        let search = || machine.search(*image, header, key, question);
        let found = machine.memo(question)?.recall(question, search)?;
        if found == Match::NOTHING {
            return Some(None);
        }
        Self::new(image, header, header.entries.get(image, found.entry())?, found.side()).map(Some)
    }

    #[inline(always)]
    pub fn new(
        image: &'a impl Image,
        header: &Header,
        entry: &CompiledEntry,
        index: u32,
    ) -> Option<Self> {
        Some(Self::with(header, entry, index, header.plans.get(image, entry.plan + index)?))
    }

    #[inline(always)]
    fn with(header: &Header, entry: &CompiledEntry, index: u32, plan: &'a CompiledAction) -> Self {
        let stride = if plan.has(CompiledAction::SUBSCRIBER) { 1 } else { header.cpus };
        Self { entry: *entry, index, plan, first_account: entry.account + index * stride }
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

    /// What is kept beside a tag, so that the daemon can tell whose it is.
    #[inline(always)]
    pub fn label(&self, flow: &Key) -> Key {
        let mut label = self.plan.scope.apply(flow);
        label.mark(Field::OWNER, self.entry.id & Field::OWNER.all_ones());
        label
    }

    #[inline(always)]
    pub fn tag(&self, header: &Header, flow: &Key) -> Tag {
        let salt = (self.entry.id ^ self.plan.scope_salt).wrapping_add(self.index.into());
        Tag::new(
            header.secret.hash(flow, &self.plan.scope, salt),
            self.plan.has(CompiledAction::OBSERVE),
        )
    }

    /// Unlike that of a bucket, it is the same for both sides and whether the rule observes or not.
    #[inline(always)]
    pub fn quota_tag(&self, header: &Header, flow: &Key) -> Tag {
        Tag(header.secret.hash(flow, &self.plan.scope, self.entry.id ^ self.plan.scope_salt))
    }
}

#[inline(always)]
fn remark_if_malformed(machine: &impl Machine, packet: &Packet) {
    if packet.notes & Packet::MALFORMED != 0 {
        remark(machine, HostCounter::Malformed, packet);
    }
}

/// Counts a packet for the host. None of this is a reason to drop it.
#[inline(always)]
pub(crate) fn remark(
    machine: &impl Machine,
    remark: HostCounter,
    packet: &Packet,
) -> Option<Ruling> {
    machine.account(machine.cpu())?.tallies[remark as usize].add_unshared(packet);
    Some(Verdict::Pass.into())
}
