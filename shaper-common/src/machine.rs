//! The clock and the memory that a decision runs on.

use crate::{
    abi::{
        ban::{Ban, Network, Origin, Prefix},
        compiled_policy::{CompiledPolicy, Generation, Slice},
        connection::{ConnectionSet, connection_sets},
        counters::{COUNTERS_PER_LINE, Counter, CounterLine, HostCounter},
        cpu::CpuState,
        defence::{Defender, FloodTables, Gauge, SAMPLES, Sample, SourceSet},
        flows::{Set, Tag},
        key::{Address, Key},
        measurement::Ring,
        notice::{Notice, Topic},
        quota::QuotaSet,
        state::{FragmentSlot, HostState, NodeSet, PoolState, RuleState},
        tally::Tally,
        time::Ticks,
        trie::TrieNode,
        word::Word,
    },
    classify::{self, Cell},
    features::Features,
    parse::Packet,
};

/// The kernel, or its stand-in in user space. A lookup gives `None` only to satisfy the verifier.
pub trait Machine {
    fn now(&self) -> Ticks;
    fn cpu(&self) -> u32;
    /// Names the policy in force, which stays readable until the decision is made.
    fn generation(&self) -> Option<Generation>;
    fn policy(&self, generation: Generation) -> impl CompiledPolicy;

    fn flows(&self, tag: Tag) -> Option<&Set>;
    fn nodes(&self, index: u32) -> Option<&NodeSet>;
    fn connections(&self, index: u32) -> Option<&ConnectionSet>;
    fn quotas(&self, order: u32, index: u32) -> Option<&QuotaSet>;
    fn sources(&self, index: u32) -> Option<&SourceSet>;
    fn strikes(&self, index: u32) -> Option<&SourceSet>;
    fn ban(&self, origin: Origin, prefix: &Prefix) -> Option<&Ban>;
    /// Adds an automatic ban from the words of a [`Ban`], and tells whether there was room.
    fn add_ban(&self, prefix: &Prefix, ban: [u64; 5]) -> bool;
    fn fragments(&self, index: u32) -> Option<&FragmentSlot>;
    fn match_cache(&self, hash: u64) -> Option<&[Word; 2]>;

    fn rule_state(&self, slot: u32) -> Option<&RuleState>;
    fn pool_state(&self, slot: u32) -> Option<&PoolState>;
    fn defender(&self, slot: u32) -> Option<&Defender>;
    fn flood_tables(&self) -> Option<&FloodTables>;
    fn measurements(&self) -> Option<&Ring>;
    fn cpu_state(&self, cpu: u32) -> Option<&CpuState>;
    fn host_state(&self) -> Option<&HostState>;
    fn counters(&self, plane: u32, slot: u32) -> Option<&CounterLine>;

    /// An id that follows an interface's name when the interface is made again.
    fn interface_id(&self, index: u32) -> u32;
    /// That of a VLAN or tunnel device, whose packets have lost the header that told it.
    fn network_of(&self, interface: u32) -> Option<&Network>;

    /// Those that the program has been loaded with.
    fn features(&self) -> Features {
        Features::OF_POLICIES
    }

    /// [`classify::descend`], which the kernel runs as a function of its own.
    fn descend(
        &self,
        generation: Generation,
        nodes: Slice<TrieNode>,
        child: u32,
        point: Address,
    ) -> Cell {
        classify::descend(self.policy(generation), nodes, child, point)
    }

    /// Lets a few microseconds pass at most, while another CPU finishes a few instructions.
    fn pause(&self) {
        core::hint::spin_loop();
    }

    /// Calls `step` with 0, 1, … until it gives `false`, at most `times` times. The verifier could
    /// not follow a plain loop of that length.
    fn repeat(times: u32, step: impl FnMut(u32) -> bool) {
        (0..times).all(step);
    }

    /// A number that changes every few milliseconds at least, and is cheaper to read than the time.
    fn tick(&self) -> u64 {
        self.now()
    }

    /// The time for a packet, which on a busy CPU is that of its [batch](crate::limiter::batch).
    fn batch_time(&self, _cpu: &CpuState) -> Ticks {
        self.now()
    }

    /// A word of the filter in front of a table of bans. With no filter, each ban is looked up.
    fn ban_filter(&self, _origin: Origin, _index: u32) -> Option<&Word> {
        None
    }

    /// Tells the daemon, unless it has heard too much of this kind lately.
    fn send(&self, _topic: Topic, _notice: impl FnOnce() -> Notice) {}

    fn notify(&self, topic: Topic, subject: u64, side: u32, key: &Key) {
        // Read afresh. Left to itself, the optimiser keeps a copy on a stack of 512 bytes.
        self.send(topic, || Notice {
            topic: topic as u32,
            side,
            subject,
            key: *core::hint::black_box(key),
        });
    }

    fn connections_of(&self, tag: Tag, node_sets: u32) -> Option<&ConnectionSet> {
        self.connections(tag.set_among(connection_sets(node_sets)))
    }

    fn gauge(&self, index: usize) -> Option<&Gauge> {
        self.flood_tables()?.gauges.get(index)
    }

    fn reply_budget(&self, index: usize) -> Option<&Word> {
        self.flood_tables()?.reply_budgets.get(index)
    }

    fn challenging_until(&self) -> Option<&Word> {
        Some(&self.flood_tables()?.challenging_until)
    }

    /// Takes the place of the oldest.
    fn next_sample(&self) -> Option<&Sample> {
        let tables = self.flood_tables()?;
        Some(&tables.samples[tables.samples_taken.fetch_add(1) as usize % SAMPLES])
    }

    fn tally(&self, slot: u32, counter: Counter) -> Option<&Tally> {
        let (plane, index) = counter.place();
        Some(&self.counters(plane, slot)?.0[index % COUNTERS_PER_LINE as usize])
    }

    fn count_for_host(&self, counter: HostCounter, packet: &Packet) {
        if let Some(tally) = self.tally(self.cpu(), counter.into()) {
            tally.add_unshared(packet.segments.into(), packet.bytes.into());
        }
    }
}
