//! The rule or subscriber that a packet has matched, and on which side.

use super::search::{Match, MatchCache, question, search};
use crate::{
    abi::{
        compiled_policy::{CompiledAction, CompiledEntry, CompiledPolicy, Header},
        counters::Counter,
        flows::Tag,
        key::{Field, Key},
        quota::QuotaSet,
        side::Side,
    },
    features::Features,
    machine::Machine,
    parse::Packet,
    stages::job::Job,
    steps::SlowSteps,
};

#[derive(Clone, Copy, Debug)]
pub struct Matched<'a> {
    pub entry: CompiledEntry,
    pub side: Side,
    pub action: &'a CompiledAction,
    /// The slot of its state, and of its counters on the first CPU.
    pub slot: u32,
}

impl<'a> Matched<'a> {
    /// What the job's packet matches, if anything.
    pub fn of(
        machine: &impl SlowSteps,
        policy: &'a impl CompiledPolicy,
        header: &'a Header,
        job: &mut Job,
    ) -> Option<Self> {
        let direction = job.packet.key.direction();
        let (entry, action) = (&header.catch_all[direction], &header.catch_all_actions[direction]);
        if entry.id != 0 {
            return Some(Self::with(header, entry, direction.into(), action));
        }
        let found = recall_or_search(machine, header, job)?;
        if found == Match::NOTHING {
            return None;
        }
        Self::new(
            policy,
            header,
            header.entries.get(policy, found.entry())?,
            Side::from_bit(found.side()),
        )
    }

    pub fn new(
        policy: &'a impl CompiledPolicy,
        header: &Header,
        entry: &CompiledEntry,
        side: Side,
    ) -> Option<Self> {
        Some(Self::with(
            header,
            entry,
            side,
            header.actions.get(policy, entry.action + side as u32)?,
        ))
    }

    fn with(
        header: &Header,
        entry: &CompiledEntry,
        side: Side,
        action: &'a CompiledAction,
    ) -> Self {
        let stride = if action.has(CompiledAction::SUBSCRIBER) { 1 } else { header.rule_slots };
        Self { entry: *entry, side, action, slot: entry.slot + side as u32 * stride }
    }

    pub fn count(&self, machine: &impl Machine, counter: Counter, packet: &Packet) -> Option<()> {
        let (packets, bytes) = (packet.segments.into(), packet.bytes.into());
        if self.action.has(CompiledAction::SUBSCRIBER) {
            machine.tally(self.slot, counter)?.add(packets, bytes);
        } else {
            machine.tally(self.slot + machine.cpu(), counter)?.add_unshared(packets, bytes);
        }
        Some(())
    }

    /// The packet's key with the interface named as flows name it.
    pub fn flow_of(&self, machine: &impl Machine, packet: &Key) -> Key {
        let mut fields = packet.fields;
        if self.action.scope.keeps(Field::INTERFACE)
            && !self.action.has(CompiledAction::PER_VNI | CompiledAction::PER_CGROUP)
        {
            let id = machine.interface_id(packet.get(Field::INTERFACE) as u32);
            let mut key = *packet;
            key.replace(Field::INTERFACE, id.into());
            fields = key.fields;
        }
        // The addresses are read only now, or they would wait on the stack during the lookup.
        Key { fields, ..*packet }
    }

    /// What is kept beside a tag, so that the daemon can tell whose it is.
    pub fn label(&self, flow: &Key) -> Key {
        let mut label = self.action.scope.apply(flow);
        label.mark(Field::OWNER, self.entry.id & Field::OWNER.all_ones());
        label
    }

    pub fn tag(&self, header: &Header, flow: &Key) -> Tag {
        let salt = (self.entry.id ^ self.action.scope_salt).wrapping_add(self.side as u64);
        Tag::new(
            header.secret.hash(flow, &self.action.scope, salt),
            self.action.has(CompiledAction::OBSERVE),
        )
    }

    /// The tag of a packet's bucket. A rule with one bucket gets a fixed tag for each side.
    pub fn bucket_tag(&self, machine: &impl Machine, header: &Header, packet: &Key) -> Tag {
        if self.action.has(CompiledAction::PER_FLOW) {
            self.tag(header, &self.flow_of(machine, packet))
        } else {
            Tag(self.entry.id.wrapping_add((self.side as u64) << 16))
        }
    }

    /// Unlike a bucket's tag, this is the same for both sides and whether the rule observes or not.
    pub fn quota_tag(&self, header: &Header, flow: &Key) -> Tag {
        let salt = self.entry.id ^ self.action.scope_salt;
        Tag(header.secret.hash(flow, &self.action.scope, salt) & !QuotaSet::ENTERING)
    }

    /// Fifteen bits, never zero, that tell this side from all with nearby slots and from those of
    /// other daemons.
    pub fn charged_mark(&self, header: &Header) -> u16 {
        ((self.slot + (header.secret.0[0][0] >> 49) as u32) % 0x7fff + 1) as u16
    }
}

fn recall_or_search(machine: &impl SlowSteps, header: &Header, job: &mut Job) -> Option<Match> {
    let mut place = None;
    if job.search.cache_score.is_worth_asking() {
        let has_metadata = machine.features().has(Features::METADATA);
        let digest = if has_metadata { job.metadata.digest(header, &job.packet) } else { 0 };
        let question = question(header, &job.packet.key, digest);
        let cache = MatchCache(machine.match_cache(question)?);
        let known = cache.recall(question);
        job.search.cache_score.note(known.is_some());
        if known.is_some() {
            return known;
        }
        place = Some((cache, question));
    }
    let found = search(machine, header, job);
    place.inspect(|(cache, question)| cache.remember(*question, found));
    Some(found)
}
