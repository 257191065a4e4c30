//! The maps, and the decision's clock and memory backed by them.
//!
//! Values are declared as plain words: the layouts belong to `shaper-common`, and BTF for atomics
//! would only give the kernel something to reject.

use core::arch::asm;

use aya_ebpf::{
    Global,
    bindings::{BPF_F_INNER_MAP, BPF_F_MMAPABLE, BPF_F_NO_PREALLOC},
    btf_maps::{Array, ArrayOfMaps, HashMap},
    helpers::generated::{bpf_get_smp_processor_id, bpf_jiffies64, bpf_ktime_get_ns},
    macros::btf_map,
};
use shaper_common::{
    abi::{
        ban::{Ban, FILTER_WORDS, Network, Origin, Prefix, STRIKE_PAGES},
        compiled_policy::{
            BLOCKS_PER_PAGE, Block, CompiledPolicy, Generation, MAX_POLICY_PAGES, Slice,
        },
        connection::{CONNECTION_SETS_PER_PAGE, ConnectionSet, MAX_CONNECTION_PAGES},
        counters::{CounterLine, MAX_PLANES},
        cpu::CpuState,
        defence::{Defender, FloodTables, MAX_SOURCE_PAGES, SOURCE_SETS_PER_PAGE, SourceSet},
        flows::{Set, Tag},
        key::Address,
        measurement::Ring,
        notice::{Notice, Topic},
        quota::QuotaSet,
        state::{
            FRAGMENT_SLOTS, FragmentSlot, HostState, MAX_NODE_PAGES, MAX_PAGES, MAX_POOL_PAGES,
            NODE_SETS_PER_PAGE, NodeSet, POOLS_PER_PAGE, PoolState, RuleState, SLOTS_PER_PAGE,
        },
        time::{TICKS_PER_NS, Ticks},
        trie::TrieNode,
        word::Word,
    },
    bypass::BypassTable,
    classify,
    classify::{Cell, MatchCache},
    features::Features,
    machine::Machine,
};

use crate::{records::shared, runtime::bounded_loop, testing};

const MAPPED: usize = BPF_F_MMAPABLE as usize;
const ANY_LENGTH: usize = BPF_F_INNER_MAP as usize;
const SIZED_BY_LOADER: usize = 1;
const MAX_INTERFACES: usize = 1 << 14;

/// An array of records that the daemon maps into its memory.
macro_rules! records {
    ($record:ty; $len:expr) => { Array<[u64; size_of::<$record>() / 8], { $len as usize }, MAPPED> };
}

// What grows lies in pages, since a lookup in a map of any length is a call.
type PolicyPage = records![Block; BLOCKS_PER_PAGE];
type RulePage = records![RuleState; SLOTS_PER_PAGE];
type CounterPage = records![CounterLine; SLOTS_PER_PAGE];
type PoolPage = records![PoolState; POOLS_PER_PAGE];
type DefenderPage = records![Defender; POOLS_PER_PAGE];
type NodePage = records![NodeSet; NODE_SETS_PER_PAGE];
type ConnectionPage = records![ConnectionSet; CONNECTION_SETS_PER_PAGE];
type SourcePage = records![SourceSet; SOURCE_SETS_PER_PAGE];
type BanTable = HashMap<[u64; 3], [u64; 5], 1, { BPF_F_NO_PREALLOC as usize }>;
type QuotaTable = Array<[u64; size_of::<QuotaSet>() / 8], 1, { MAPPED | ANY_LENGTH }>;

#[btf_map]
static GENERATION: Array<u64, 1> = Array::new();
#[btf_map]
static POLICIES: ArrayOfMaps<PolicyPage, { MAX_POLICY_PAGES as usize }> = ArrayOfMaps::new();
#[btf_map]
static RULES: ArrayOfMaps<RulePage, { MAX_PAGES as usize }> = ArrayOfMaps::new();
/// By plane, and then by page.
#[btf_map]
static COUNTERS: ArrayOfMaps<CounterPage, { (MAX_PLANES * MAX_PAGES) as usize }> =
    ArrayOfMaps::new();
#[btf_map]
static POOLS: ArrayOfMaps<PoolPage, { MAX_POOL_PAGES as usize }> = ArrayOfMaps::new();
#[btf_map]
static DEFENDERS: ArrayOfMaps<DefenderPage, { MAX_POOL_PAGES as usize }> = ArrayOfMaps::new();
/// It is made when a policy first needs it.
#[btf_map]
static FLOODS: ArrayOfMaps<records![FloodTables; 1], 1> = ArrayOfMaps::new();
/// Likewise.
#[btf_map]
static MEASUREMENTS: ArrayOfMaps<records![Ring; 1], 1> = ArrayOfMaps::new();
#[btf_map]
static NODES: ArrayOfMaps<NodePage, { MAX_NODE_PAGES as usize }> = ArrayOfMaps::new();
#[btf_map]
static CONNECTIONS: ArrayOfMaps<ConnectionPage, { MAX_CONNECTION_PAGES as usize }> =
    ArrayOfMaps::new();
/// By the order of their size. A table is made when a policy first needs it.
#[btf_map]
static QUOTAS: ArrayOfMaps<QuotaTable, 32> = ArrayOfMaps::new();
#[btf_map]
static SOURCES: ArrayOfMaps<SourcePage, { (MAX_SOURCE_PAGES + STRIKE_PAGES) as usize }> =
    ArrayOfMaps::new();
/// By origin.
#[btf_map]
static BANS: ArrayOfMaps<BanTable, 2> = ArrayOfMaps::new();
#[btf_map]
static FILTERS: ArrayOfMaps<records![Word; 2 * FILTER_WORDS], 2> = ArrayOfMaps::new();
#[btf_map]
static FLOWS: records![Set; SIZED_BY_LOADER] = Array::new();
#[btf_map]
static CPUS: records![CpuState; SIZED_BY_LOADER] = Array::new();
#[btf_map]
static HOST: records![HostState; 1] = Array::new();
#[btf_map]
static BYPASS: records![BypassTable; 1] = Array::new();
#[btf_map]
static FRAGMENTS: records![FragmentSlot; FRAGMENT_SLOTS] = Array::new();
#[btf_map]
static MATCHES: Array<[u64; 2], SIZED_BY_LOADER> = Array::new();
#[btf_map]
static INTERFACES: HashMap<u32, u32, MAX_INTERFACES, { BPF_F_NO_PREALLOC as usize }> =
    HashMap::new();
/// By the index of an interface.
#[btf_map]
static NETWORKS: HashMap<u32, [u32; 2], MAX_INTERFACES, { BPF_F_NO_PREALLOC as usize }> =
    HashMap::new();

/// The lengths of `FLOWS` and `MATCHES`. They belong to the programs and not to the policy, so that
/// a take-over can change them while old and new programs run side by side.
#[unsafe(no_mangle)]
static SET_COUNT: Global<u32> = Global::new(1);
#[unsafe(no_mangle)]
static MATCH_COUNT: Global<u32> = Global::new(1);

/// In a section of its own, so that the loader can give each program another value.
#[unsafe(no_mangle)]
#[unsafe(link_section = ".rodata.features")]
static FEATURES: Global<u64> = Global::new(Features::ALWAYS.0);

/// The loader makes these stand for the one value of `GENERATION` and of `HOST`. Reaching a global
/// takes one instruction, where a lookup takes ten.
#[unsafe(no_mangle)]
#[unsafe(link_section = ".bss.GENERATION")]
static mut GENERATION_VALUE: [u64; 1] = [0];
#[unsafe(no_mangle)]
#[unsafe(link_section = ".bss.HOST")]
static mut HOST_VALUE: [u64; size_of::<HostState>() / 8] = [0; _];

/// The compiler leaves out all features but the `POSSIBLE` ones, and the verifier those of them
/// that the program is not loaded with.
pub struct Kernel<const POSSIBLE: u64 = { u64::MAX }>;
pub const KERNEL: Kernel = Kernel;

/// Looks a record up in an array, or in the pages of one.
macro_rules! record {
    ($array:ident[$index:expr]) => {
        // SAFETY: every record of the machine consists of atomic words.
        unsafe { shared($array.get_ptr_mut($index)) }
    };
    ($pages:ident[$page:expr][$index:expr]) => {{
        let page = $pages.get($page)?;
        record!(page[$index])
    }};
}

pub fn bypass_table() -> Option<&'static BypassTable> {
    record!(BYPASS[0])
}

impl<const POSSIBLE: u64> Machine for Kernel<POSSIBLE> {
    fn features(&self) -> Features {
        let features: u64;
        // SAFETY: it reads a constant. Unlike a volatile load, it is left out where nothing needs it.
        // Unlike a plain one, it is made again after a store, and not kept on the stack.
        unsafe {
            asm!("{0} = *(u64 *)({1} + 0)", out(reg) features, in(reg) &raw const FEATURES, options(pure, readonly, nostack))
        };
        Features(features & POSSIBLE)
    }

    fn now(&self) -> Ticks {
        // SAFETY: the helper takes no arguments.
        testing::clock(0).unwrap_or_else(|| unsafe { bpf_ktime_get_ns() }) * TICKS_PER_NS
    }

    fn tick(&self) -> u64 {
        match testing::clock(1) {
            Some(length) => self.now() / TICKS_PER_NS / length.max(1),
            // SAFETY: the helper takes no arguments. The kernel replaces its call with a load.
            None => unsafe { bpf_jiffies64() },
        }
    }

    fn batch_time(&self, cpu: &CpuState) -> Ticks {
        cpu.clock.read(self.tick(), || self.now())
    }

    fn cpu(&self) -> u32 {
        // SAFETY: the helper takes no arguments.
        unsafe { bpf_get_smp_processor_id() }
    }

    fn generation(&self) -> Option<Generation> {
        // SAFETY: only the daemon writes it, and whole.
        let generation = unsafe { (&raw const GENERATION_VALUE[0]).read_volatile() };
        (generation != 0).then_some(Generation(generation))
    }

    fn policy(&self, generation: Generation) -> impl CompiledPolicy {
        PolicyBuffer(generation)
    }

    fn flows(&self, tag: Tag) -> Option<&Set> {
        record!(FLOWS[tag.set_among(SET_COUNT.load())])
    }

    fn nodes(&self, index: u32) -> Option<&NodeSet> {
        record!(NODES[index / NODE_SETS_PER_PAGE][index % NODE_SETS_PER_PAGE])
    }

    fn connections(&self, index: u32) -> Option<&ConnectionSet> {
        record!(CONNECTIONS[index / CONNECTION_SETS_PER_PAGE][index % CONNECTION_SETS_PER_PAGE])
    }

    fn quotas(&self, order: u32, index: u32) -> Option<&QuotaSet> {
        record!(QUOTAS[order][index])
    }

    fn sources(&self, index: u32) -> Option<&SourceSet> {
        record!(SOURCES[index / SOURCE_SETS_PER_PAGE][index % SOURCE_SETS_PER_PAGE])
    }

    fn strikes(&self, index: u32) -> Option<&SourceSet> {
        self.sources(MAX_SOURCE_PAGES * SOURCE_SETS_PER_PAGE + index)
    }

    fn ban(&self, origin: Origin, prefix: &Prefix) -> Option<&Ban> {
        // A copy, since Linux 6.1 takes no key from the job.
        let key: [u64; 3] = bytemuck::cast(*prefix);
        record!(BANS[origin as u32][key])
    }

    fn ban_filter(&self, origin: Origin, index: u32) -> Option<&Word> {
        record!(FILTERS[origin as u32][index])
    }

    fn add_ban(&self, prefix: &Prefix, ban: [u64; 5]) -> bool {
        let key: [u64; 3] = bytemuck::cast(*prefix);
        let table = BANS.get(Origin::Automatic as u32);
        let is_added = table.is_some_and(|table| table.insert(key, ban, 0).is_ok());
        if is_added && !crate::new_bans::report(prefix, &ban) {
            self.host_state().inspect(|host| host.bans.unreported.add(1));
        }
        is_added
    }

    fn fragments(&self, index: u32) -> Option<&FragmentSlot> {
        record!(FRAGMENTS[index])
    }

    fn match_cache(&self, hash: u64) -> Option<&[Word; 2]> {
        record!(MATCHES[MatchCache::index(hash, MATCH_COUNT.load())])
    }

    fn rule_state(&self, slot: u32) -> Option<&RuleState> {
        record!(RULES[slot / SLOTS_PER_PAGE][slot % SLOTS_PER_PAGE])
    }

    fn pool_state(&self, slot: u32) -> Option<&PoolState> {
        record!(POOLS[slot / POOLS_PER_PAGE][slot % POOLS_PER_PAGE])
    }

    fn defender(&self, slot: u32) -> Option<&Defender> {
        record!(DEFENDERS[slot / POOLS_PER_PAGE][slot % POOLS_PER_PAGE])
    }

    fn flood_tables(&self) -> Option<&FloodTables> {
        record!(FLOODS[0][0])
    }

    fn measurements(&self) -> Option<&Ring> {
        record!(MEASUREMENTS[0][0])
    }

    fn cpu_state(&self, cpu: u32) -> Option<&CpuState> {
        record!(CPUS[cpu])
    }

    fn host_state(&self) -> Option<&HostState> {
        // SAFETY: it consists of atomic words.
        unsafe { shared(Some(&raw mut HOST_VALUE)) }
    }

    fn counters(&self, plane: u32, slot: u32) -> Option<&CounterLine> {
        record!(COUNTERS[plane * MAX_PAGES + slot / SLOTS_PER_PAGE][slot % SLOTS_PER_PAGE])
    }

    fn interface_id(&self, index: u32) -> u32 {
        // SAFETY: the value is copied at once, and RCU keeps it alive until then.
        unsafe { INTERFACES.get(index) }.map_or(0, |id| *id)
    }

    fn network_of(&self, interface: u32) -> Option<&Network> {
        // SAFETY: no value is changed in place, and RCU keeps each alive until the program returns.
        unsafe { NETWORKS.get(interface) }.map(bytemuck::cast_ref)
    }

    fn descend(
        &self,
        generation: Generation,
        nodes: Slice<TrieNode>,
        child: u32,
        [high, low]: Address,
    ) -> Cell {
        Cell(descend_trie(generation.0, nodes.first_block, child, high, low))
    }

    fn pause(&self) {
        spin();
    }

    fn repeat(times: u32, step: impl FnMut(u32) -> bool) {
        bounded_loop(times, step);
    }

    fn send(&self, topic: Topic, notice: impl FnOnce() -> Notice) {
        crate::notices::send(topic, self.now(), notice);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn descend_trie(generation: u64, nodes: u32, child: u32, high: u64, low: u64) -> u64 {
    classify::descend(PolicyBuffer(Generation(generation)), Slice::at(nodes), child, [high, low]).0
}

/// BPF has no instruction that waits, but a reading of the clock takes some 20 ns.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn spin() -> u32 {
    // SAFETY: the helper takes no arguments.
    (0..256).fold(0, |_, _| unsafe { bpf_ktime_get_ns() } as u32)
}

/// Stays valid until the program returns, even if the daemon swaps in another.
#[derive(Clone, Copy)]
struct PolicyBuffer(Generation);

impl CompiledPolicy for PolicyBuffer {
    fn block(&self, index: u32) -> Option<&Block> {
        let (page, offset) = self.0.place_of(index);
        POLICIES.get(page)?.get(offset)
    }
}
