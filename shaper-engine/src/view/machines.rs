//! Runs the kernel's decision in user space, on a view.

use std::cell::{Cell, Ref, RefCell};

use bytemuck::Zeroable;
use foldhash::HashMap;
use shaper_common::{
    abi::{
        ban::{Ban, Network, Origin, Prefix},
        compiled_policy::{CompiledPolicy, Generation},
        connection::ConnectionSet,
        counters::CounterLine,
        cpu::CpuState,
        defence::{Defender, FloodTables, Gauge, SourceSet},
        flows::{Set, Tag},
        key::{Field, Key},
        measurement::Ring,
        quota::QuotaSet,
        state::{FragmentSlot, HostState, NodeSet, PoolState, RuleState},
        time::Ticks,
        word::Word,
    },
    classify::{Hook, MatchCache, Matched, Metadata, Tunnel},
    machine::Machine,
    parse::{Envelope, Packet},
    pipeline,
    ruling::Ruling,
    stages::job::Job,
    steps::SlowSteps,
};

use super::whole::View;
use crate::memory::{bans::BanReading, region::Words};

/// It has one CPU, and a clock that its user sets.
pub struct InProcess<'a> {
    view: &'a View,
    pub now: Cell<Ticks>,
    matches: Vec<[Word; 2]>,
    job: RefCell<Job>,
    /// Those that it has made, or has copied from the kernel. None is ever removed.
    bans: RefCell<HashMap<(Origin, Prefix), Box<Ban>>>,
    /// Only in a dry run.
    copies: Option<RefCell<Copies>>,
}

/// The job comes with its metadata, and with the TCP segment of the frame that was parsed last.
#[derive(Clone, Copy)]
struct Given;

impl Hook for Given {}

/// A copy of each record that has been looked up, by the original's address.
type Copies = Vec<(usize, Vec<Word>)>;

impl<'a> InProcess<'a> {
    /// Charges the view's own memory. `matches` is a power of two.
    pub fn replay(view: &'a View, matches: u32) -> Self {
        let (matches, job) = (bytemuck::zeroed_vec(matches as usize), Job::zeroed().into());
        Self { view, now: Cell::new(0), matches, job, bans: RefCell::default(), copies: None }
    }

    /// Works on copies of what it touches, and so charges nothing.
    pub fn dry_run(view: &'a View, now: Ticks) -> Self {
        Self { now: now.into(), copies: Some(RefCell::default()), ..Self::replay(view, 1) }
    }

    /// A frame tells of its tunnel, but of no mark and no cgroup.
    pub fn parse(&self, frame: &[u8], envelope: &Envelope) -> (Packet, Metadata) {
        let job = &mut *self.job.borrow_mut();
        job.packet.read(frame, envelope);
        job.metadata = Metadata::default();
        if let tunnel @ Tunnel(kind) = self.find_tunnel(job)
            && tunnel != Tunnel::NONE
        {
            let vni = job.packet.enter_tunnel(&mut job.inner, kind, frame, envelope);
            job.metadata.enter_tunnel(vni);
        }
        job.tcp.segment.read(&job.packet, frame);
        (job.packet, job.metadata)
    }

    /// A fragment gets what the others of its datagram have left for it.
    pub fn decide(&self, packet: &mut Packet, metadata: &mut Metadata) -> Ruling {
        let job = &mut *self.job.borrow_mut();
        (job.packet, job.metadata) = (*packet, *metadata);
        let ruling = pipeline::decide(self, Given, job).expect("a view has a policy");
        // Its rule may have put a tunnel's id or a cgroup there.
        job.packet.key.replace(Field::INTERFACE, packet.key.get(Field::INTERFACE));
        (*packet, *metadata) = (job.packet, job.metadata);
        ruling
    }

    /// Calls `read` with the side that a packet matches, if there is one, and with its flow there.
    pub fn with_side<T>(
        &self,
        packet: &Packet,
        metadata: &Metadata,
        read: impl FnOnce(Matched, Key) -> T,
    ) -> Option<T> {
        let (policy, mut flow) = (self.view.compiled(), packet.key);
        let mut job = Job { packet: *packet, metadata: *metadata, ..Job::zeroed() };
        let side = Matched::of(self, &policy, self.view.header(), &mut job)?;
        metadata.complete(&mut flow, side.action);
        Some(read(side, side.flow_of(self, &flow)))
    }

    /// The job of the last packet.
    pub fn last_job(&self) -> Ref<'_, Job> {
        self.job.borrow()
    }

    /// Those that a replay has made, ended or not.
    pub fn bans(&self) -> Vec<(Prefix, BanReading)> {
        let read = |ban: &Ban| {
            bytemuck::cast(std::array::from_fn::<_, 5, _>(|index| ban.words()[index].get()))
        };
        self.bans.borrow().iter().map(|((_, prefix), ban)| (*prefix, read(ban))).collect()
    }

    fn put_ban(&self, origin: Origin, prefix: Prefix, words: [u64; 5]) {
        let mut bans = self.bans.borrow_mut();
        let ban = bans.entry((origin, prefix)).or_default();
        ban.words().iter().zip(words).for_each(|(word, value)| word.set(value));
    }

    fn record<'r, T: Words>(&'r self, original: Option<&'r T>) -> Option<&'r T> {
        let Some((copies, original)) = self.copies.as_ref().zip(original) else { return original };
        let (mut copies, address) = (copies.borrow_mut(), (&raw const *original).addr());
        let index = copies.iter().position(|copy| copy.0 == address).unwrap_or_else(|| {
            let words = bytemuck::zeroed_vec::<Word>(original.words().len());
            words.iter().zip(original.words()).for_each(|(to, from)| to.set(from.get()));
            copies.push((address, words));
            copies.len() - 1
        });
        // SAFETY: the words make up a `T`, and stay where they are for as long as `self` lives.
        Some(unsafe { &*copies[index].1.as_ptr().cast() })
    }
}

impl Machine for InProcess<'_> {
    fn now(&self) -> Ticks {
        self.now.get()
    }

    fn cpu(&self) -> u32 {
        0
    }

    fn generation(&self) -> Option<Generation> {
        Some(Generation(0))
    }

    fn policy(&self, _: Generation) -> impl CompiledPolicy {
        self.view.compiled()
    }

    fn flows(&self, tag: Tag) -> Option<&Set> {
        self.record(Some(self.view.memory.flow_set(tag)))
    }

    fn nodes(&self, index: u32) -> Option<&NodeSet> {
        self.record(self.view.memory.nodes.get(index))
    }

    fn connections(&self, index: u32) -> Option<&ConnectionSet> {
        self.record(self.view.memory.connections.get(index))
    }

    fn quotas(&self, _: u32, index: u32) -> Option<&QuotaSet> {
        self.record(self.view.memory.quotas.as_ref()?.get(index as usize))
    }

    fn sources(&self, index: u32) -> Option<&SourceSet> {
        self.record(self.view.memory.sources.get(index))
    }

    fn strikes(&self, index: u32) -> Option<&SourceSet> {
        self.record(self.view.memory.strikes.get(index))
    }

    fn ban(&self, origin: Origin, prefix: &Prefix) -> Option<&Ban> {
        if let Some(ban) = self.view.memory.bans.as_ref().and_then(|it| it.get(origin, *prefix)) {
            self.put_ban(origin, *prefix, bytemuck::cast(ban));
        }
        let ban: *const Ban = &**self.bans.borrow().get(&(origin, *prefix))?;
        // SAFETY: its box stays where it is for as long as `self` lives, and changes only through atomics.
        Some(unsafe { &*ban })
    }

    fn add_ban(&self, prefix: &Prefix, ban: [u64; 5]) -> bool {
        self.put_ban(Origin::Automatic, *prefix, ban);
        true
    }

    fn fragments(&self, index: u32) -> Option<&FragmentSlot> {
        self.record(self.view.memory.fragments.get(index as usize))
    }

    fn match_cache(&self, hash: u64) -> Option<&[Word; 2]> {
        self.matches.get(MatchCache::index(hash, self.matches.len() as u32) as usize)
    }

    fn rule_state(&self, slot: u32) -> Option<&RuleState> {
        self.record(self.view.memory.rules.get(slot))
    }

    fn pool_state(&self, slot: u32) -> Option<&PoolState> {
        self.record(self.view.memory.pools.get(slot))
    }

    fn defender(&self, slot: u32) -> Option<&Defender> {
        self.record(self.view.memory.defenders.get(slot))
    }

    /// They are too large to copy, so a dry run copies each record that it uses.
    fn flood_tables(&self) -> Option<&FloodTables> {
        self.view.memory.floods.get(0).filter(|_| self.copies.is_none())
    }

    fn measurements(&self) -> Option<&Ring> {
        self.view.memory.measurements.get(0).filter(|_| self.copies.is_none())
    }

    fn gauge(&self, index: usize) -> Option<&Gauge> {
        self.record(self.view.memory.floods.get(0)?.gauges.get(index))
    }

    fn challenging_until(&self) -> Option<&Word> {
        self.record(Some(&self.view.memory.floods.get(0)?.challenging_until))
    }

    fn cpu_state(&self, cpu: u32) -> Option<&CpuState> {
        self.record(self.view.memory.cpus.get(cpu as usize))
    }

    fn host_state(&self) -> Option<&HostState> {
        self.record(self.view.memory.host.first())
    }

    fn counters(&self, plane: u32, slot: u32) -> Option<&CounterLine> {
        self.record(self.view.memory.counters.get(plane as usize)?.get(slot))
    }

    fn interface_id(&self, index: u32) -> u32 {
        self.view.interface_id(index)
    }

    fn network_of(&self, interface: u32) -> Option<&Network> {
        self.view.host.networks.get(&interface)
    }
}

impl SlowSteps for InProcess<'_> {}
